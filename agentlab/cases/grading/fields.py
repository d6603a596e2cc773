"""Field-by-field comparison of a nested output with the expected value."""

import json
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from agentlab.cases.grading.answers import (
    are_unrelated_records,
    matches,
    normalize_value,
    serialize_key,
)
from agentlab.plain import to_data, to_text

_ABSENT: Any = object()
_MAX_LISTED_FIELDS = 10
_MAX_VALUE_CHARS = 80
_MAX_ASSIGNMENT_SIZE = 200  # unmatched items per list, since the assignment takes quadratic time


@dataclass
class FieldComparison:
    """The number of leaf fields, the number that match, and the (path, output, expected) others."""

    field_count: int = 0
    match_count: int = 0
    differences: list[tuple[str, Any, Any]] = field(default_factory=list)

    @property
    def score(self) -> float:
        """The fraction of the fields that match."""
        return self.match_count / self.field_count if self.field_count else 1.0

    def describe_differences(self) -> str:
        """Return the reason for a failed grade, which names the fields that differ."""
        parts = [
            f"{path or 'output'}: {_describe_difference(output, expected)}"
            for path, output, expected in self.differences[:_MAX_LISTED_FIELDS]
        ]
        if len(self.differences) > len(parts):
            parts.append(f"and {len(self.differences) - len(parts):,} more")
        return f"wrong answer: {'; '.join(parts)}"


def compare_fields(
    output: Any, expected: Any, ignore: Collection[str] = (), ordered: bool = True
) -> FieldComparison:
    """Compare each leaf of `output` with that of `expected`. An absent field equals None.

    Args:
        ignore: Field names, or dotted paths without list indexes, to leave out.
        ordered: Whether list items are paired by index, or else by similarity.
    """
    try:
        return _Comparer(ignore, ordered).compare_values(output, expected, "", "")
    except RecursionError:
        return _compare_leaves(output, expected, "", 1)


@dataclass(frozen=True)
class _Comparer:
    """The options of `compare_fields`. A `pattern` is a `path` without its list indexes."""

    ignore: Collection[str]
    ordered: bool

    def compare_values(
        self, output: Any, expected: Any, path: str, pattern: str
    ) -> FieldComparison:
        output_parts = _parse_container(output, expected)
        expected_parts = _parse_container(expected, output)
        are_dicts = isinstance(output_parts, dict) and isinstance(expected_parts, dict)
        are_lists = isinstance(output_parts, list) and isinstance(expected_parts, list)
        if are_dicts and not are_unrelated_records(output, expected):
            children = self._compare_entries(output_parts, expected_parts, path, pattern)
        elif are_lists and (output_parts or expected_parts):
            children = self._compare_items(output_parts, expected_parts, path, pattern)
        else:
            leaf_count = max(self._count_leaves(side, pattern) for side in (output, expected))
            return _compare_leaves(output, expected, path, leaf_count)
        total = FieldComparison()
        for child in children:
            total.field_count += child.field_count
            total.match_count += child.match_count
            total.differences += child.differences
        return total

    def _select_entries(self, parts: dict[Any, Any], pattern: str) -> dict[str, Any]:
        entries = {serialize_key(key): value for key, value in parts.items()}
        return {
            key: value
            for key, value in entries.items()
            if key not in self.ignore and _join_path(pattern, key) not in self.ignore
        }

    def _compare_entries(
        self, output: dict[Any, Any], expected: dict[Any, Any], path: str, pattern: str
    ) -> Iterable[FieldComparison]:
        output = self._select_entries(output, pattern)
        expected = self._select_entries(expected, pattern)
        for key, value in (expected | output).items():
            if key in expected or value is not None:
                absent = None if expected.get(key) is None else _ABSENT
                yield self.compare_values(
                    output.get(key, absent),
                    expected.get(key, _ABSENT),
                    _join_path(path, key),
                    _join_path(pattern, key),
                )

    def _compare_items(
        self, output: list[Any], expected: list[Any], path: str, pattern: str
    ) -> Iterable[FieldComparison]:
        if not self.ordered:
            output = self._align_items(output, expected, pattern)
        for index, pair in enumerate(zip_longest(output, expected, fillvalue=_ABSENT)):
            yield self.compare_values(pair[0], pair[1], f"{path}[{index}]", pattern)

    def _align_items(self, output: list[Any], expected: list[Any], pattern: str) -> list[Any]:
        """Return `output` with each item at the index of the most similar item of `expected`."""
        from scipy.optimize import linear_sum_assignment

        indexes_by_text: dict[str, list[int]] = {}
        for index, item in enumerate(expected):
            indexes_by_text.setdefault(_serialize_item(item), []).append(index)
        aligned = [_ABSENT] * len(expected)
        unpaired = []
        for item in output:
            if indexes := indexes_by_text.get(_serialize_item(item)):
                aligned[indexes.pop()] = item
            else:
                unpaired.append(item)
        free_indexes = [index for index, item in enumerate(aligned) if item is _ABSENT]
        if not (unpaired and free_indexes):
            return aligned + unpaired
        if len(unpaired) * len(free_indexes) > _MAX_ASSIGNMENT_SIZE**2:
            raise ValueError(
                f"ordered=False pairs at most {_MAX_ASSIGNMENT_SIZE} differing items per list; "
                f"got {len(unpaired):,} in the output and {len(free_indexes):,} expected."
            )
        match_counts = [
            [self.compare_values(item, expected[i], "", pattern).match_count for i in free_indexes]
            for item in unpaired
        ]
        for row, column in zip(*linear_sum_assignment(match_counts, maximize=True), strict=True):
            aligned[free_indexes[column]] = unpaired[row]
            unpaired[row] = _ABSENT
        return aligned + [item for item in unpaired if item is not _ABSENT]

    def _count_leaves(self, value: Any, pattern: str) -> int:
        parts = normalize_value(value)
        if isinstance(parts, dict):
            entries = self._select_entries(parts, pattern).items()
            counts = [self._count_leaves(item, _join_path(pattern, key)) for key, item in entries]
        elif isinstance(parts, list):
            counts = [self._count_leaves(item, pattern) for item in parts]
        else:
            counts = []
        return sum(counts) or 1


def _compare_leaves(output: Any, expected: Any, path: str, leaf_count: int) -> FieldComparison:
    if output is not _ABSENT and expected is not _ABSENT and matches(output, expected):
        return FieldComparison(leaf_count, leaf_count)
    return FieldComparison(leaf_count, 0, [(path, output, expected)])


def _parse_container(value: Any, other: Any) -> Any:
    """Return `value` as a built-in type. JSON text is parsed unless `other` is also text."""
    if isinstance(value, str) and isinstance(normalize_value(other), dict | list):
        with suppress(ValueError):
            return json.loads(value)
    return normalize_value(value)


def _join_path(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key


def _serialize_item(item: Any) -> str:
    return json.dumps(to_data(item), sort_keys=True)


def _describe_difference(output: Any, expected: Any) -> str:
    if are_unrelated_records(output, expected):
        return f"expected {type(expected).__name__}, got {type(output).__name__}"
    return f"expected {_format_value(expected)}, got {_format_value(output)}"


def _format_value(value: Any) -> str:
    if value is _ABSENT:
        return "nothing"
    text = to_text([to_data(value)])[1:-1]  # inside a list, so that a string is quoted
    return text if len(text) <= _MAX_VALUE_CHARS else f"{text[: _MAX_VALUE_CHARS - 1]}…"
