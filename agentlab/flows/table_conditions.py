"""The cells of a decision table, and the partitions into which they divide a column's values."""

import json
import math
import re
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import cached_property
from itertools import pairwise
from numbers import Integral, Rational, Real
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from pydantic import TypeAdapter, ValidationError

from agentlab.flows.coverage import Column, Intervals

_NUMBER = r"-?(?:0|[1-9]\d*)(?:\.\d+)?"
_FRACTIONAL_TYPES = frozenset({float, Decimal, Fraction})
_INFINITIES = (-math.inf, math.inf)


def _to_key(value: Any) -> Any:
    """Return the form in which `value` is compared.

    A float is the decimal number that it prints as, so 49.99 equals `Decimal("49.99")`. A date is
    its midnight. NaN and other missing values are None.
    """
    if type(value) in (str, int):
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real) and not isinstance(value, Rational):
        value = Decimal(float.__repr__(value) if isinstance(value, float) else str(value))
    if isinstance(value, Decimal):
        return None if value.is_nan() else value
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, date) and not isinstance(value, datetime):
        return datetime.combine(value, time())
    return value


@dataclass(frozen=True)
class Between:
    """A cell that accepts a range. `has_low` and `has_high` say whether each bound is inclusive."""

    low: Any
    high: Any
    has_low: bool
    has_high: bool

    def __post_init__(self) -> None:
        low, high = self.bounds
        if low is not None and high is not None and low > high:
            raise ValueError(f"The range from {self.low} to {self.high} is empty.")

    @cached_property
    def bounds(self) -> tuple[Any, Any]:
        """The keys of `low` and `high`."""
        return _to_key(self.low), _to_key(self.high)

    def __contains__(self, value: Any) -> bool:
        key = _to_key(value)
        if key is None:
            return False
        low, high = self.bounds
        if isinstance(key, datetime) and not getattr(low or high, "tzinfo", None):
            key = key.replace(tzinfo=None)  # Bounds without a time zone are in the value's own.
        above = low is None or key > low or (self.has_low and key == low)
        below = high is None or key < high or (self.has_high and key == high)
        return bool(above and below)


class OneOf:
    """A cell that accepts each of `values`."""

    __slots__ = ("keys", "values")

    def __init__(self, values: tuple[Any, ...]) -> None:
        self.values = values
        self.keys = tuple(dict.fromkeys(map(_to_key, values)))

    def __contains__(self, value: Any) -> bool:
        return _to_key(value) in self.keys


Cell = Between | OneOf


class ColumnType:
    """The type of the field `name` of the class `state`, which is `Any` if `state` is None."""

    def __init__(self, name: str, state: type | None) -> None:
        self.name = name
        self.hint = _get_hint(name, state)
        self.members: tuple[Any, ...] = (self.hint,)
        if get_origin(self.hint) in (Union, UnionType):
            self.members = get_args(self.hint)

    @cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.hint)

    def parse_cell(self, value: Any, row_number: int) -> Cell | None:
        """Return the cell that `value` specifies, or None for an empty cell."""
        location = f"Row {row_number}, {self.name}"
        if isinstance(value, str) and {Any, int, *_FRACTIONAL_TYPES}.intersection(self.members):
            value = _parse_range(value.strip()) or value
        if isinstance(value, Between):
            return value
        if isinstance(value, range) and value.step == 1:
            return Between(value.start, value.stop, True, False)
        if hasattr(value, "closed_left"):  # a pandas Interval
            low, high = (
                None if bound in _INFINITIES else bound for bound in (value.left, value.right)
            )
            return Between(low, high, value.closed_left, value.closed_right)
        if callable(value):
            raise TypeError(
                f"{location}: a function cannot be checked for gaps. Use a Rule for it."
            )
        if isinstance(value, set | frozenset):
            value = sorted(value, key=repr)
        if not isinstance(value, list | tuple | range):
            if is_empty(value):
                return None
            value = [value]
        try:
            return OneOf(tuple(map(self._validate_value, value)))
        except ValidationError as error:
            first_error = error.errors()[0]
            raise ValueError(
                f"{location} is never {first_error['input']!r}. {first_error['msg']}."
            ) from None

    def _validate_value(self, value: Any) -> Any:
        if isinstance(value, float) and Fraction in self.members:
            value = Fraction(_to_key(value))
        elif isinstance(value, Fraction) and Decimal in self.members:
            value = Decimal(value.numerator) / value.denominator
        return self._adapter.validate_python(value)


def is_empty(value: Any) -> bool:
    """Return whether `value` is an empty cell of a dict, a DataFrame or a spreadsheet."""
    return _to_key(value) is None or (isinstance(value, str) and not value)


def _get_hint(column: str, state: type | None) -> Any:
    if state is None:
        return Any
    hints = get_type_hints(state)
    if isinstance(computed := getattr(state, column, None), property):
        return get_type_hints(computed.fget).get("return", Any)
    if column not in hints:
        raise ValueError(f"{state.__name__} has no field {column!r}.")
    return hints[column]


def _parse_range(text: str) -> Between | None:
    """Parse a range as a spreadsheet holds it: "<50", ">= 50" or "[0, 50)"."""
    if match := re.fullmatch(rf"([<>])(=?) *({_NUMBER})", text):
        is_inclusive = bool(match[2])
        if match[1] == "<":
            return Between(None, _parse_bound(match[3]), is_inclusive, is_inclusive)
        return Between(_parse_bound(match[3]), None, is_inclusive, is_inclusive)
    if match := re.fullmatch(rf"([\[(])({_NUMBER}|-inf), *({_NUMBER}|inf)([\])])", text):
        low, high = map(_parse_bound, match.group(2, 3))
        return Between(low, high, match[1] == "[", match[4] == "]")
    return None


def _parse_bound(text: str) -> Any:
    if "inf" in text:
        return None
    number = json.loads(text)
    return number if _to_key(number) == Decimal(text) else Decimal(text)


def describe_cell(cell: Cell) -> str:
    """Return the values that `cell` accepts, as text."""
    if isinstance(cell, OneOf):
        return " or ".join(map(_format_value, cell.values))
    sides = [
        ("at least" if cell.has_low else "over", cell.low),
        ("at most" if cell.has_high else "under", cell.high),
    ]
    return (
        " and ".join(f"{side} {bound}" for side, bound in sides if bound is not None)
        or "any number"
    )


def _format_value(value: Any) -> str:
    return value.name if isinstance(value, Enum) else repr(value)


def partition_column(column_type: ColumnType, cells: dict[int, Cell]) -> Column:
    """Divide the values of a column into partitions that none of `cells`, by row index, splits."""
    members = column_type.members
    explicit_values = [
        value for cell in cells.values() if isinstance(cell, OneOf) for value in cell.values
    ]
    has_ranges = any(isinstance(cell, Between) for cell in cells.values())
    if (
        members == (Any,)
        and not has_ranges
        and all(isinstance(value, bool) for value in explicit_values)
    ):
        members = (bool,)
    choices = [_list_choices(member) for member in members]
    enumerated_values = [value for values in choices for value in values]
    if has_ranges and not all(choices):
        return _partition_ranges(
            column_type, cells, explicit_values, None in [*enumerated_values, *explicit_values]
        )
    values: dict[Any, Any] = {}
    for value in enumerated_values if all(choices) else [*explicit_values, *enumerated_values]:
        values.setdefault(_to_key(value), value)
    labels = [_format_value(value) for value in values.values()]
    if not all(choices):
        labels.append("anything else")
    indexes = {key: index for index, key in enumerate(values)}
    intervals = {}
    for row, cell in cells.items():
        keys = cell.keys if isinstance(cell, OneOf) else [key for key in values if key in cell]
        intervals[row] = sorted((indexes[key], indexes[key] + 1) for key in keys if key in indexes)
    return Column(column_type.name, labels, intervals)


def _partition_ranges(
    column_type: ColumnType, cells: dict[int, Cell], explicit_values: list[Any], is_nullable: bool
) -> Column:
    ranges = [cell for cell in cells.values() if isinstance(cell, Between)]
    points: dict[Any, Any] = {}
    for value in [*explicit_values, *(bound for cell in ranges for bound in (cell.low, cell.high))]:
        points.setdefault(_to_key(value), value)
    points.pop(None, None)
    members = set(column_type.members)
    is_discrete = bool({int, date} & members) and not {datetime, *_FRACTIONAL_TYPES} & members
    labels: list[str] = []
    # For each key, the interval of the partition that holds only that key. It can be empty.
    spans: dict[Any, tuple[int, int]] = {}
    for low, high in pairwise([None, *_sort_keys(column_type.name, points), None]):
        if _has_value_between(low, high, is_discrete):
            labels.append(describe_cell(Between(points.get(low), points.get(high), False, False)))
        start = len(labels)
        is_finite = high is not None and high not in _INFINITIES
        if is_finite and (not is_discrete or _to_ordinal(high) % 1 == 0):
            labels.append(repr(points[high]))
        spans[high] = (start, len(labels))
    ordered_count = len(labels)
    if is_nullable:
        labels.append("None")
        spans[None] = (ordered_count, ordered_count + 1)
    intervals: dict[int, Intervals] = {}
    for row, cell in cells.items():
        if isinstance(cell, OneOf):
            accepted = sorted(spans[key] for key in cell.keys)
        else:
            low, high = cell.bounds
            start = 0 if low is None else spans[low][not cell.has_low]
            stop = ordered_count if high is None else spans[high][bool(cell.has_high)]
            accepted = [(start, stop)]
        intervals[row] = [(start, stop) for start, stop in accepted if start < stop]
    return Column(column_type.name, labels, intervals)


def _sort_keys(column: str, points: dict[Any, Any]) -> list[Any]:
    message = (
        f"The column {column} has a range, so it can hold only numbers, or only dates or times."
    )
    if not all(isinstance(key, Rational | Decimal | datetime | time | timedelta) for key in points):
        raise TypeError(message)
    try:
        return sorted(points)
    except TypeError as error:
        raise TypeError(f"{message} Comparing its bounds failed: {error}.") from None


def _has_value_between(low: Any, high: Any, is_discrete: bool) -> bool:
    if low == math.inf or high == -math.inf:
        return False
    if not is_discrete or low in (None, -math.inf) or high in (None, math.inf):
        return True
    return math.floor(_to_ordinal(low)) + 1 < _to_ordinal(high)


def _to_ordinal(key: Any) -> Fraction:
    """Return `key` on a scale on which each int and each date is a whole number."""
    if isinstance(key, datetime):
        return key.toordinal() + Fraction(key.time() != time(), 2)
    return Fraction(key)


def _list_choices(hint: Any) -> list[Any]:
    """Return every value of a finite type, or [] for any other type."""
    if get_origin(hint) is Literal:
        return list(get_args(hint))
    if isinstance(hint, type) and issubclass(hint, Enum):
        return list(hint)
    if hint is bool:
        return [False, True]
    return [None] if hint is NoneType else []
