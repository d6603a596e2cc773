"""NLU++ customer messages (Casanueva, Vulić, Spithourakis and Budzianowski, 2022; CC BY 4.0)."""

import json
import random
from collections.abc import Iterator
from datetime import date
from itertools import product
from typing import Literal

from agentlab import Case
from public_data import fetch

TODAY = date(2022, 3, 15)  # the day that the labels count from
_FOLDS = {"dev": range(6), "test": range(6, 11)}
_DATE_SLOTS = ("date", "date_from", "date_to")


def sample(split: Literal["dev", "test"], size: int, seed: int) -> list[Case]:
    """Messages with exactly one resolved date, which is expected as YYYY-MM-DD."""
    folds = product(("banking", "hotels"), _FOLDS[split])
    cases = [case for domain, fold in folds for case in _cases(domain, fold)]
    return random.Random(seed).sample(cases, size)


def _cases(domain: str, fold: int) -> Iterator[Case]:
    for place, row in enumerate(json.loads(fetch(f"nlupp/{domain}/fold{fold}.json"))):
        slots = row.get("slots", {})
        values = [slots[name].get("value") for name in _DATE_SLOTS if name in slots]
        if len(values) == 1 and isinstance(values[0], dict):  # a few are the text "ambiguous"
            day = date(**values[0])
            yield Case(
                id=f"{domain}-{fold}-{place}",
                input=row["text"],
                expected=day.isoformat(),
                tags=[_distance(day)],
            )


def _distance(day: date) -> str:
    days = abs((day - TODAY).days)
    return "within a day" if days <= 1 else "within two weeks" if days <= 14 else "further off"
