"""Map the fields of a case to the columns of a file."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from agentlab.cases.readers.limits import LocatedRecord

Columns = Mapping[str, str | Sequence[str] | None]
ColumnIndices = dict[str, int | dict[str, int]]  # a field's column, or its columns by name
_GRADED_FIELDS = ("expected", "paths", "endings")
_MULTI_COLUMN_FIELDS = ("input", "expected", "user_turns")
EMPTY_INPUT_ERROR = "the input is empty. Fill it in, or remove the case."
MAX_HEADER_ROWS = 50  # non-empty rows


def _normalize_name(name: Any) -> str:
    return " ".join(str(name).replace("_", " ").casefold().split())


class ColumnMapping:
    def __init__(self, fields: Collection[str], columns: Columns) -> None:
        for field, names in columns.items():
            if field not in fields:
                raise ValueError(
                    f"columns maps a field to a column, and {field!r} is not a field. "
                    f"Choose from: {', '.join(fields)}."
                )
            if isinstance(names, list | tuple) and not (names and field in _MULTI_COLUMN_FIELDS):
                raise ValueError(f"{field} cannot be read from the columns {names!r}. Name one.")
        self.columns = columns
        self._mapped_keys = {
            _normalize_name(name) for names in columns.values() for name in _list_names(names)
        }
        default_columns = {
            field: field
            for field in fields
            if field == "id" or _normalize_name(field) not in self._mapped_keys
        }
        self._names = {
            field: names
            for field, names in {**default_columns, **columns}.items()
            if names is not None
        }
        if "input" not in self._names:
            raise ValueError("columns must leave a column for input.")
        self._keys = {
            _normalize_name(name) for names in self._names.values() for name in _list_names(names)
        }
        self._inputs = set(map(_normalize_name, _list_names(self._names["input"])))

    def has_input(self, names: Collection[Any]) -> bool:
        """Return whether `names` includes an input column."""
        return not self._inputs.isdisjoint(map(_normalize_name, names))

    def is_mapped(self, name: str) -> bool:
        """Return whether the `columns` argument names the column `name`."""
        return _normalize_name(name) in self._mapped_keys

    def find_header(self, rows: Sequence[LocatedRecord]) -> tuple[int, int]:
        """Return the mapped column count and the index of the most likely header in `rows`."""
        candidate_headers = [
            set(map(_normalize_name, cells)) for _, cells in rows[:MAX_HEADER_ROWS]
        ]
        match_counts = [
            len(keys & self._keys) if keys & self._inputs else 0 for keys in candidate_headers
        ]
        if any(match_counts):
            return max(match_counts), match_counts.index(max(match_counts))
        # Fall back to the widest row, whose names the error message lists.
        widths = [len(keys - {""}) for keys in candidate_headers[:5]] or [0]
        return 0, widths.index(max(widths))

    def find_columns(self, header: Sequence[Any]) -> ColumnIndices:
        keys = list(map(_normalize_name, header))

        def find_column(field: str, name: str) -> int:
            indices = [index for index, key in enumerate(keys) if key == _normalize_name(name)]
            if not indices:
                raise ValueError(
                    f"there is no column {name!r}, only {_quote_names(header)}. "
                    f"Name one with columns={{{field!r}: ...}} or --column {field}=NAME."
                )
            if len(indices) > 1:
                raise ValueError(f"{len(indices)} columns are named {name!r}. Rename one.")
            return indices[0]

        column_indices: ColumnIndices = {}
        for field, names in self._names.items():
            if isinstance(names, list | tuple):
                column_indices[field] = {name: find_column(field, name) for name in names}
            elif field in self.columns or field == "input" or _normalize_name(field) in keys:
                column_indices[field] = find_column(field, str(names))
        unused_columns = [
            name for name, key in zip(header, keys, strict=True) if key and key not in self._keys
        ]
        if unused_columns and "expected" not in column_indices and "expected" not in self.columns:
            raise ValueError(
                "no column is named 'expected', so every trial would pass. If it is one of "
                f"{_quote_names(unused_columns)}, name it with columns={{'expected': ...}} or "
                "--column expected=NAME. If there is none, give None, or no NAME."
            )
        return column_indices


def validate_expected_values(records: list[LocatedRecord]) -> None:
    missing_locations = [
        location for location, record in records if record.keys().isdisjoint(_GRADED_FIELDS)
    ]
    if missing_locations and len(missing_locations) == len(records):
        raise ValueError(
            "the expected column is empty, so every trial would pass. "
            "If that is meant, pass columns={'expected': None}."
        )
    if missing_locations:
        for _, record in records:
            if record.keys().isdisjoint(_GRADED_FIELDS):
                record["expected"] = None
        location_list = ", ".join(missing_locations[:5])
        if len(missing_locations) > 5:
            location_list += f" and {len(missing_locations) - 5} more"
        message = f"Nothing is expected in {location_list}, so only an empty answer passes there."
        warnings.warn(message, stacklevel=5)


def _list_names(names: Any) -> Sequence[Any]:
    if names is None:
        return []
    return names if isinstance(names, list | tuple) else [names]


def _quote_names(names: Sequence[Any]) -> str:
    return ", ".join([repr(str(name)[:60]) for name in names if _normalize_name(name)][:30])
