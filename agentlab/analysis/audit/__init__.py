"""The audit: where an agent's money goes, and which of its model calls code could make."""
