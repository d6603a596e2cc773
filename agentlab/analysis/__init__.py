"""Analysis of existing agents: log import, audits and distillation."""
