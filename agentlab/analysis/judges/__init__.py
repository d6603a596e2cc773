"""Validation of a judge against reference labels."""
