"""Read pass or fail labels from a mapping, a DataFrame or a file, and save one label."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from agentlab.cases.readers import delimited, read_records
from agentlab.cases.readers.columns import ColumnMapping
from agentlab.cases.readers.limits import LocatedError, LocatedRecord, read_text
from agentlab.cases.readers.table import InvalidCell, Table, from_frame
from agentlab.files import write_atomic
from agentlab.plain import to_json_line

# The accepted column names of each field, in order of precedence.
_COLUMN_NAMES = {
    "variant": ["variant"],
    "case": ["case", "case_id", "id"],
    "repeat": ["repeat"],
    "label": ["label", "passed", "pass"],
    "digest": ["digest"],
}
_TRIALS_TABLE_COLUMNS = {"status", "calls", "passed"}
_LABEL_VALUES = {
    **dict.fromkeys(["true", "pass", "passed", "yes", "y", "1", "1.0"], True),
    **dict.fromkeys(["false", "fail", "failed", "no", "n", "0", "0.0"], False),
}


class TrialKey(NamedTuple):
    """The identity of a trial within its results."""

    variant: str
    case: str
    repeat: int


@dataclass(frozen=True)
class Label:
    """One label. `digest` identifies the content that was labelled, if the source has it."""

    key: TrialKey
    passed: bool
    digest: str | None
    location: str


def read_labels(
    source: Any,
    variants: list[str],
    columns: Mapping[str, str] | None = None,
    sheet: str | None = None,
) -> list[Label]:
    """Return the distinct labels in `source`, without its rows that have an empty label.

    Args:
        source: A mapping or Series keyed by (variant, case[, repeat]), a DataFrame or a path.
        variants: The variants of the results. With only one, the variant column is optional.
        columns: The column of each field that has none of its own name.
        sheet: The sheet of a workbook.
    """
    if unknown_fields := set(columns or ()) - _COLUMN_NAMES.keys():
        raise ValueError(
            f"columns has no field {min(unknown_fields)!r}. "
            f"Choose from: {', '.join(_COLUMN_NAMES)}."
        )
    is_path = isinstance(source, str | PathLike)
    if is_path:
        source = Path(source).expanduser()
    try:
        table = _read_table(source, columns or {}, sheet)
        return _remove_duplicates(_parse_rows(table, variants, columns or {}))
    except ValueError as error:
        separator = "," if isinstance(error, LocatedError) else ":"
        raise ValueError(f"{source if is_path else 'labels'}{separator} {error}") from None


def save_label(path: Path, key: TrialKey, digest: str, passed: bool) -> None:
    """Add or replace the label of `key` and `digest` in the JSON Lines file `path`.

    The file is read again first, which preserves the rows and fields that others wrote.
    """
    identity = key._asdict() | {"digest": digest}
    records = [record for _, record in _read_documents(path)] if path.exists() else []
    matches = [record for record in records if identity.items() <= record.items()]
    for record in matches:
        record["label"] = passed
    if not matches:
        records.append(key._asdict() | {"label": passed, "digest": digest})
    write_atomic(path, map(to_json_line, records))


def _read_table(source: Any, columns: Mapping[str, str], sheet: str | None) -> Table:
    if isinstance(source, pd.DataFrame):
        return from_frame(source)
    if isinstance(source, Mapping | pd.Series):
        return Table(["variant", "case", "repeat", "label"], list(_iterate_items(source)))
    if not isinstance(source, Path):
        raise TypeError(
            f"Expected a dict, a DataFrame or a path for labels; got {type(source).__name__}."
        )
    # The case readers find the header and the delimiter from the names of these two fields.
    case_names = [columns["case"]] if "case" in columns else _COLUMN_NAMES["case"]
    other_names = ["variant", *_COLUMN_NAMES["label"], *columns.values()]
    mapping = ColumnMapping(("input", "expected"), {"input": case_names, "expected": other_names})
    suffix = source.suffix.lower()
    if suffix in (".xlsx", ".xlsm"):
        from agentlab.cases.readers.excel import read_sheet

        return read_sheet(source, sheet, mapping)
    if suffix in (".csv", ".tsv"):
        return delimited.read_table(read_text(source), suffix, mapping)
    records = _read_documents(source)
    header = list(dict.fromkeys(name for _, record in records for name in record))
    return Table(header, [(where, list(map(record.get, header))) for where, record in records])


def _read_documents(path: Path) -> list[LocatedRecord]:
    """Return the objects in the JSON, JSON Lines or YAML file `path`, with unmapped fields."""
    return read_records(path, ["input"], {}, None, None)


def _iterate_items(labels: Any) -> Iterator[LocatedRecord]:
    for key, value in labels.items():
        location = f"key {key!r:.80}"
        if not (isinstance(key, tuple) and len(key) in (2, 3)):
            raise LocatedError(location, "expected (variant, case) or (variant, case, repeat).")
        yield location, [*(*key, 0)[:3], value]


def _normalize_name(name: Any) -> str:
    return "_".join(str(name).casefold().split())


def _find_columns(header: list[Any], columns: Mapping[str, str]) -> dict[str, int]:
    """Return the index in `header` of each field that it has."""
    names = list(map(_normalize_name, header))
    indexes = {}
    for field, default_names in _COLUMN_NAMES.items():
        candidates = [_normalize_name(columns[field])] if field in columns else default_names
        if name := next((name for name in candidates if name in names), None):
            if names.count(name) > 1:
                raise ValueError(f"{names.count(name)} columns are named {name!r}. Rename one.")
            indexes[field] = names.index(name)
        elif field in ("case", "label", *columns):
            raise ValueError(
                f"there is no column {candidates[0]!r}, only {header!r:.200}. "
                f"Name one with columns={{{field!r}: ...}}."
            )
    if not {"label"} & {*columns, *names} and _TRIALS_TABLE_COLUMNS.issubset(names):
        raise ValueError(
            "in a table of trials, 'passed' is the judge's own verdict. Add a column 'label', "
            "or name the column of labels with columns={'label': ...}."
        )
    return indexes


def _parse_rows(table: Table, variants: list[str], columns: Mapping[str, str]) -> Iterator[Label]:
    if not table.rows:
        return
    indexes = _find_columns(table.header, columns)
    defaults = {"variant": variants[0] if len(variants) == 1 else "", "repeat": "0"}
    for location, cells in table.rows:
        try:
            texts = {field: _get_cell_text(cells, index) for field, index in indexes.items()}
            if texts["label"].strip():
                filled_texts = {field: text for field, text in texts.items() if text.strip()}
                yield _parse_label(defaults | filled_texts, location)
        except ValueError as error:
            raise LocatedError(location, str(error)) from None


def _get_cell_text(cells: list[Any], index: int) -> str:
    cell = cells[index] if index < len(cells) else None
    if isinstance(cell, InvalidCell):
        raise ValueError(cell.cause)
    return "" if pd.isna(cell) is True else str(cell)


def _parse_label(texts: dict[str, str], location: str) -> Label:
    for field in ("variant", "case"):
        if not texts.get(field):
            raise ValueError(f"the label has no {field}.")
    passed = _LABEL_VALUES.get(texts["label"].strip().casefold())
    if passed is None:
        raise ValueError(
            f"expected pass or fail, true or false, yes or no, 1 or 0; got {texts['label']!r:.60}."
        )
    repeat = texts["repeat"].strip().removesuffix(".0")
    if not repeat.isdecimal():
        raise ValueError(f"expected an integer repeat >= 0; got {texts['repeat']!r:.60}.")
    key = TrialKey(texts["variant"], texts["case"], int(repeat))
    return Label(key, passed, texts.get("digest", "").strip() or None, location)


def _remove_duplicates(labels: Iterator[Label]) -> list[Label]:
    distinct: dict[tuple[TrialKey, str | None], Label] = {}
    for label in labels:
        first = distinct.setdefault((label.key, label.digest), label)
        if first.passed != label.passed:
            raise LocatedError(label.location, f"the label contradicts that of {first.location}.")
    return list(distinct.values())
