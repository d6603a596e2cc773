"""Cases: their fields, reading them from files, and grading trials against them."""
