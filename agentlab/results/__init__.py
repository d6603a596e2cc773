"""The data of a comparison, and the tables, statistics and files that are made from it."""
