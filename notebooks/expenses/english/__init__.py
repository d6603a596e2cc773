"""The parser of English claims."""
