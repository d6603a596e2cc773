"""Mining of rules from traces, shared by the audit and by distillation."""
