"""The default comparison of an output with the expected value."""

import json
import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Set
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from typing import Any
from uuid import UUID

from pydantic import RootModel

from agentlab.cases.grading import parsing
from agentlab.plain import are_equal, to_data
from agentlab.structure import get_fields

_RELATIVE_TOLERANCE = 1e-13
_ZERO_TOLERANCE = 1e-12  # applies only if the expected value is exactly 0
_NUMBER_TYPES = (int, float, Decimal, Fraction)
_PARSERS: tuple[tuple[Any, Callable[[str], Any]], ...] = (
    (bool, parsing.parse_boolean),
    (_NUMBER_TYPES, parsing.parse_number),
    (datetime, parsing.parse_datetime),
    (time, parsing.parse_time),
    (timedelta, parsing.parse_duration),
    (UUID, UUID),
    (dict | list | Set, json.loads),
)


def matches(output: Any, expected: Any) -> bool:
    """Return whether `output` and `expected` are the same value.

    A string is parsed as the type of the other value. Two strings are compared as text, because
    1.10 and 1.1 can be different versions.
    """
    if expected is None and isinstance(output, str):  # An empty cell is loaded as None.
        return not output.strip()
    try:
        return _match_values(output, expected)
    except RecursionError:
        return are_equal(output, expected)


def _match_values(output: Any, expected: Any) -> bool:
    if isinstance(output, Enum) and isinstance(expected, Enum):
        return are_equal(output, expected)
    if isinstance(output, Enum):
        return _match_enum(output, expected)
    if isinstance(expected, Enum):
        return _match_enum(expected, output)
    if are_unrelated_records(output, expected):
        return False
    output = normalize_value(output)
    expected = normalize_value(expected)
    if isinstance(output, str) and isinstance(expected, str):
        return output == expected
    if isinstance(expected, str):
        parsed = _parse_as_type_of(output, expected)
        if parsed is None:
            return _match_serialized(output, expected)
        expected = parsed
    elif isinstance(output, str):
        parsed = _parse_as_type_of(expected, output)
        if parsed is None:
            return _match_serialized(expected, output)
        output = parsed
    return _match_typed(output, expected)


def _match_typed(output: Any, expected: Any) -> bool:
    if isinstance(output, bool) or isinstance(expected, bool):
        return output is expected
    if isinstance(output, _NUMBER_TYPES) and isinstance(expected, _NUMBER_TYPES):
        return _match_numbers(output, expected)
    if isinstance(output, dict) and isinstance(expected, dict):
        return _match_entries(output.items(), expected.items())
    if isinstance(output, list) and isinstance(expected, list):
        return len(output) == len(expected) and all(map(_match_values, output, expected))
    if isinstance(output, list | Set) and isinstance(expected, list | Set):
        with suppress(TypeError):  # unhashable items
            expected = set(expected)
        return _match_entries(
            ((item, None) for item in output), ((item, None) for item in expected)
        )
    return are_equal(output, expected)


def are_unrelated_records(first: Any, second: Any) -> bool:
    """Return whether `first` and `second` are models or dataclasses of unrelated classes."""
    if get_fields(first) is None or get_fields(second) is None:
        return False
    # Classes are compared by name, because rerunning a notebook cell redefines them.
    return not any(
        base.__name__ == type(other).__name__
        for value, other in ((first, second), (second, first))
        for base in type(value).__mro__
    )


def normalize_value(value: Any) -> Any:
    """Convert the top level of `value` to a built-in type. Its children keep their types."""
    if isinstance(value, str):
        return parsing.normalize_text(value)
    if isinstance(value, RootModel):
        root = value.root
        return normalize_value(root.value if isinstance(root, Enum) else root)
    if isinstance(value, date) and not isinstance(value, datetime):
        return datetime.combine(value, time())
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple | deque):
        return list(value)
    if (field_values := get_fields(value)) is not None:
        return _convert_record(value, field_values)
    if hasattr(type(value), "iloc") or hasattr(type(value), "keys"):
        return to_data(value)
    if hasattr(type(value), "tolist"):
        return _convert_array(value)
    return value


def _convert_array(value: Any) -> Any:
    kind = getattr(getattr(value, "dtype", None), "kind", None)
    if kind == "f":  # Through text, so that a float32 of 0.1 stays 0.1.
        value = value.astype(str).astype(float)
    elif kind in ("M", "m"):  # `tolist` returns an int for nanosecond units.
        value = value.astype(f"{kind}8[us]")
    return normalize_value(value.tolist())


def _convert_record(record: Any, field_values: dict[str, Any]) -> Any:
    """Return the serialized fields of `record`, typed unless a custom serializer changed them."""
    data = to_data(record)
    if not isinstance(data, dict):
        return normalize_value(data)
    field_infos = getattr(type(record), "__pydantic_fields__", {})
    for name, value in field_values.items():
        key = getattr(field_infos.get(name), "serialization_alias", None)
        if key not in data:
            key = name
        if key in data and data[key] == to_data(value):
            data[key] = value
    return data


def _parse_as_type_of(value: Any, text: str) -> Any:
    for value_type, parse in _PARSERS:
        if isinstance(value, value_type):
            with suppress(ValueError):
                return parse(text)
    return None


def _match_serialized(value: Any, text: str) -> bool:
    """Compare `text` with the serialized `value`, unless that is only a placeholder."""
    if isinstance(value, dict | list | Set) or hasattr(value, "get_secret_value"):
        return False
    data = to_data(value)
    if not isinstance(data, str) or (data.startswith("<") and not isinstance(value, bytes)):
        return False
    return parsing.normalize_text(data) == text


def _match_enum(member: Enum, other: Any) -> bool:
    """Match by value, or by name if `other` is not the value of any member."""
    if _match_values(member.value, other):
        return True
    members = type(member).__members__
    if not isinstance(other, str) or any(
        _match_values(candidate.value, other) for candidate in members.values()
    ):
        return False
    name = parsing.normalize_text(other).removeprefix(f"{type(member).__name__}.")
    if name in members:
        return members[name] is member
    candidates = {value for key, value in members.items() if key.casefold() == name.casefold()}
    return candidates == {member}


def _match_numbers(output: Any, expected: Any) -> bool:
    with suppress(ArithmeticError, ValueError):  # too large for a float, or a signaling NaN
        if output == expected or (math.isnan(output) and math.isnan(expected)):
            return True
        if not (isinstance(output, float) or isinstance(expected, float)):
            return False
        if expected == 0:
            return bool(abs(output) <= _ZERO_TOLERANCE)
        if math.isinf(output) or output == 0:
            return False
        if abs(output) < 2**53 and output == int(output) and expected == int(expected):
            return False  # Both are exact integers, so the difference is not a rounding error.
        return math.isclose(output, expected, rel_tol=_RELATIVE_TOLERANCE)
    return False


def _match_entries(output: Iterable[tuple[Any, Any]], expected: Iterable[tuple[Any, Any]]) -> bool:
    """Return whether the (key, value) entries can be paired one to one, in any order."""
    buckets: dict[str, list[tuple[Any, Any]]] = {}
    for entry in expected:
        buckets.setdefault(serialize_key(entry[0]), []).append(entry)
    # Entries with the same serialized key are paired first, which takes linear time.
    unpaired = [
        entry
        for entry in output
        if not _remove_match(entry, buckets.get(serialize_key(entry[0]), []))
    ]
    remaining = [entry for bucket in buckets.values() for entry in bucket]
    if len(unpaired) != len(remaining):
        return False
    return all(_remove_match(entry, remaining, skip_same_key=True) for entry in unpaired)


def _remove_match(
    entry: tuple[Any, Any], candidates: list[tuple[Any, Any]], *, skip_same_key: bool = False
) -> bool:
    key, value = entry
    for index, (other_key, other_value) in enumerate(candidates):
        is_same_key = serialize_key(key) == serialize_key(other_key)
        if is_same_key and skip_same_key:  # Comparing again is exponential in the nesting depth.
            continue
        # JSON writes a key such as None or (1, 2) as text.
        is_json_key = is_same_key and isinstance(key, str) != isinstance(other_key, str)
        if (is_json_key or _match_values(key, other_key)) and _match_values(value, other_value):
            del candidates[index]
            return True
    return False


def serialize_key(key: Any) -> str:
    """Return the dict key `key` as JSON would write it."""
    if type(key) is str:
        return parsing.normalize_text(key)
    with suppress(TypeError):  # An item of a list can be unhashable.
        if isinstance(data := to_data({key: None}), dict):
            return parsing.normalize_text(next(iter(data)))
    return ""
