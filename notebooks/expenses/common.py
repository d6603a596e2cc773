"""The types and helpers that the English and Chinese parsers share."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

Rewrites = list[tuple[str, str | Callable[[re.Match[str]], str]]]

ARITHMETIC_WARNING = "A share, discount or deduction was not applied."
CORRECTION_WARNING = "A correction was not applied."
NUMBER_WARNING = "A number was not explained."
QUANTITY_WARNING = "A unit price has no quantity."


@dataclass
class Item:
    """One purchase in a claim."""

    description: str  # the words beside the price
    context: str  # the description, preceded by the clauses since the previous price
    price: float
    count: float = 1
    is_unit_price: bool = False
    is_excluded: bool = False
    category: str | None = None  # None unless the lexicon is unambiguous
    guessed_category: str | None = None  # from any lexicon word in the context

    @property
    def amount(self) -> float:
        if self.is_unit_price:
            return round(self.price * self.count, 2)
        return round(self.price, 2)


def is_stated_total(value: float, items: Iterable[Item]) -> bool:
    """Return whether `value` only repeats the sum of the included `items`."""
    included = [item for item in items if not item.is_excluded]
    is_sum = len(included) > 1 or any(item.is_unit_price for item in included)
    return is_sum and abs(sum(item.amount for item in included) - value) < 0.005


def join_alternatives(alternatives: str) -> str:
    """Return one regex group for `alternatives`, which are separated by newlines or semicolons."""
    parts = (part.strip() for part in alternatives.replace("\n", ";").split(";"))
    return f"(?:{'|'.join(part for part in parts if part)})"


def apply_rewrites(text: str, rewrites: Rewrites) -> str:
    """Apply each `(pattern, replacement)` of `rewrites` to `text`, in order."""
    for pattern, replacement in rewrites:
        text = re.sub(pattern, replacement, text)
    return text
