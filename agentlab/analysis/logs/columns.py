"""The `columns` option, which maps the fields of a conversation or a call to a log's own names."""

from collections.abc import Mapping
from typing import Any

from agentlab.analysis.logs.records import Event, Labels, Row
from agentlab.analysis.logs.values import (
    decode_container,
    get_text,
    parse_number,
    parse_outcome,
    parse_tags,
)

_CONTENT_FIELDS = (
    "messages",
    "request",
    "response",
    "system",
    "tools",
    "model",
    "usage",
    "input_tokens",
    "output_tokens",
    "cost",
    "start",
    "end",
    "latency",
    "error",
)
_LABEL_FIELDS = ("conversation", "variant", "case", "repeat", "passed", "score", "expected", "tags")
FIELDS = _CONTENT_FIELDS + _LABEL_FIELDS
_MISSING = object()


class ColumnMapping:
    """Applies `columns`, which maps a field to a column name or a dotted path."""

    def __init__(self, columns: Mapping[str, str]) -> None:
        if not isinstance(columns, Mapping):
            raise TypeError(f"Expected columns to be a dict; got {type(columns).__name__}.")
        for name, column in columns.items():
            if name not in FIELDS:
                raise ValueError(f"columns has no field {name!r}. The fields: {', '.join(FIELDS)}.")
            if not isinstance(column, str):
                raise TypeError(f"Expected a column name for columns[{name!r}]; got {column!r}.")
        self._columns = columns
        self._unseen = dict(columns)
        self._first_keys: list[str] = []
        self._content_columns = [columns[name] for name in _CONTENT_FIELDS[:3] if name in columns]
        self.maps_content = bool(self._content_columns)

    def has_content(self, row: Row) -> bool:
        """Return whether `row` has a column that is mapped to messages, a request or a response."""
        return any(_find_value(row, column) is not _MISSING for column in self._content_columns)

    def select_labels(self, row: Row) -> Row:
        """Return the fields of the mapped `row` that have a value and describe a whole trial."""
        return {name: row[name] for name in _LABEL_FIELDS if row.get(name) is not None}

    def map_row(self, row: Row) -> Row:
        """Return `row` with the mapped columns added under their field names."""
        self._first_keys = self._first_keys or list(row)
        mapped = {}
        for name, column in self._columns.items():
            value = _find_value(row, column)
            if value is _MISSING:
                value = None
            else:
                self._unseen.pop(name, None)
            mapped[name] = value
        return row | mapped if mapped else row

    def add_labels(self, row: Row, events: list[Event], use_field_names: bool) -> None:
        """Copy the labels of the mapped `row` to `events`.

        `use_field_names` is whether a column that has a field's name counts without a mapping.
        """
        names = _LABEL_FIELDS if use_field_names else self._columns
        values = {name: row[name] for name in names if row.get(name) is not None}
        for name in ("passed", "score"):
            if name in self._columns and name not in values:
                self._select_score(name, events)
        if not values.keys() & _LABEL_FIELDS:
            return
        labels = {
            "variant": get_text(values, "variant"),
            "case": get_text(values, "case"),
            "repeat": self._parse_repeat(values.get("repeat")),
            "passed": parse_outcome(values.get("passed"), self._columns.get("passed", "passed")),
            "score": self._parse_score(values.get("score")),
            "expected": values.get("expected"),
            "tags": parse_tags(values.get("tags")),
        }
        if "conversation" in self._columns or not isinstance(row.get("conversation"), list):
            session = get_text(values, "conversation")
        else:
            session = None
        for event in events:
            event.session = session or event.session
            event.labels = event.labels or Labels()
            for name, value in labels.items():
                if value is not None:
                    setattr(event.labels, name, value)

    def _select_score(self, name: str, events: list[Event]) -> None:
        """Set the label `name` from the score that `columns` names, such as a Langfuse score."""
        column = self._columns[name]
        for labels in (event.labels for event in events):
            if labels and labels.scores and column in labels.scores:
                self._unseen.pop(name, None)
                value = labels.scores[column]
                setattr(labels, name, parse_outcome(value, column) if name == "passed" else value)

    def _parse_score(self, value: Any) -> float | None:
        if "score" in self._columns or isinstance(value, int | float):
            return parse_number(value, self._columns.get("score", "score"))
        return None

    def _parse_repeat(self, value: Any) -> int | None:
        column = self._columns.get("repeat", "repeat")
        number = parse_number(value, column)
        if number is None:
            return None
        if not (number.is_integer() and 0 <= number < 2**53):
            raise ValueError(f"expected an integer >= 0 for {column}; got {value!r}.")
        return int(number)

    def validate_columns(self) -> None:
        """Raise ValueError if a mapped column was in none of the rows."""
        for name, column in self._unseen.items():
            raise ValueError(
                f"No row has the column {column!r}, which columns[{name!r}] names. "
                f"The first row has: {', '.join(self._first_keys):.300}."
            )


def _find_value(source: Any, path: str) -> Any:
    """Return the value at the dotted `path`. A key may itself contain dots."""
    source = decode_container(source)
    if not isinstance(source, dict):
        return _MISSING
    if path in source:
        return source[path]
    for index, character in enumerate(path):
        if character == "." and path[:index] in source:
            value = _find_value(source[path[:index]], path[index + 1 :])
            if value is not _MISSING:
                return value
    return _MISSING
