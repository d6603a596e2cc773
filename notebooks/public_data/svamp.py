"""SVAMP word problems (Patel, Bhattamishra and Goyal, 2021; MIT licence)."""

import json
import random
import re

from agentlab import Case
from public_data import fetch

WRONG_ANSWER = "chal-680"  # its text and its equation both give another


def sample(size: int, seed: int) -> list[Case]:
    rows = [row for row in json.loads(fetch("svamp/SVAMP.json")) if row["ID"] != WRONG_ANSWER]
    return [
        Case(
            id=row["ID"],
            input=f"{row['Body'].rstrip('. ')}. {row['Question']}",
            expected=row["Answer"],
        )
        for row in random.Random(seed).sample(rows, size)
    ]


def get_complex_ids() -> set[str]:
    """Return the ids of the problems that take two operations, or state an unused number."""
    complex_ids = set()
    for row in json.loads(fetch("svamp/SVAMP.json")):
        operand_count = len(re.findall(r"\d+\.\d+", row["Equation"]))
        stated_count = len(re.findall(r"\d+", f"{row['Body']} {row['Question']}"))
        if operand_count > 2 or stated_count > operand_count:
            complex_ids.add(row["ID"])
    return complex_ids
