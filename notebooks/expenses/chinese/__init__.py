"""The parser of Chinese claims, in simplified or traditional characters."""
