"""The parser of the expense study, for English and Chinese claims."""
