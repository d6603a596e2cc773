"""The shop's trade customers, suppliers and shipments, for ad hoc questions from its staff."""
