"""Extract case fields from a table with a header row."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, time
from typing import Any

from agentlab.cases.readers.columns import (
    EMPTY_INPUT_ERROR,
    ColumnMapping,
    validate_expected_values,
)
from agentlab.cases.readers.limits import LocatedError, LocatedRecord, collect_rows, parse_json

_NUMBER_WITH_COMMA = re.compile(r"-?\d+,\d+|-?\d{1,3}((,\d{3})+(\.\d+)?|(\.\d{3})+,\d+)")
_NUMBER_WITH_AMBIGUOUS_POINT = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_JSON_LIST = re.compile(r"\[\s*(?:[\"'“‘{\[]|\]$|\d+\s*(?:,|\]$))")
_NUMBER_BY_DECIMAL_MARK = {
    ".": re.compile(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?"),
    ",": re.compile(r"-?([1-9]\d{0,2}(\.\d{3})+|\d+)(,\d+)?"),
}


@dataclass(frozen=True)
class InvalidCell:
    """A cell that raises an error only if its column is used."""

    cause: str


@dataclass
class Table:
    header: list[Any]
    rows: list[LocatedRecord]
    location: str = "header"
    comma_is_likely_decimal: bool = False

    @classmethod
    def from_rows(cls, rows: list[LocatedRecord], mapping: ColumnMapping) -> "Table":
        if not rows:
            raise ValueError("There are no cases.")
        _, index = mapping.find_header(rows)
        return cls(rows[index][1], rows[index + 1 :], rows[index][0])


def from_frame(frame: Any) -> Table:
    locations = [f"row {label}" for label in collect_rows(frame.index)]
    if index_names := [name for name in frame.index.names if name and name not in frame.columns]:
        frame = frame.reset_index(index_names)
    rows = frame.astype(object).where(frame.notna(), "").to_numpy().tolist()
    for index, dtype in enumerate(frame.dtypes):
        if dtype.kind == "f" and getattr(dtype, "itemsize", 8) < 8:
            # Widening a float32 of 0.1 gives 0.10000000149, so convert through its shortest text.
            column = frame.iloc[:, index].to_numpy(f"f{dtype.itemsize}", na_value=float("nan"))
            for row, value in zip(rows, column, strict=True):
                if row[index] != "":
                    row[index] = float(str(value))
    cells = ([_convert_pandas_value(value) for value in row] for row in rows)
    return Table(list(frame.columns), list(zip(locations, cells, strict=True)))


def _convert_pandas_value(value: Any) -> Any:
    if isinstance(value, datetime):
        return format_datetime(value)
    if getattr(getattr(value, "dtype", None), "kind", None) == "f":
        value = value.astype(str).astype(float)
    value = value.tolist() if hasattr(value, "tolist") else value
    # One missing value converts an integer column to floats.
    is_integer = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_integer else value


def format_datetime(value: datetime) -> str:
    return str(value.date() if value.time() == time() and not value.tzinfo else value)


def extract_fields(
    table: Table, mapping: ColumnMapping, decimal: str | None
) -> list[LocatedRecord]:
    try:
        column_indices = mapping.find_columns(table.header)
    except ValueError as error:
        raise LocatedError(table.location, str(error)) from None
    records: list[dict[str, Any]] = [{} for _ in table.rows]
    for field, index in column_indices.items():
        if isinstance(index, int):
            values = _read_column(table, index, field, decimal)
        elif field == "user_turns":  # one message in each column, read like the input
            columns = [_read_column(table, column, "input", decimal) for column in index.values()]
            values = [
                [cell for cell in row if cell is not None] or None
                for row in zip(*columns, strict=True)
            ]
        else:
            rows = zip(
                *(_read_column(table, column, field, decimal) for column in index.values()),
                strict=True,
            )
            values = [
                dict(zip(index, row, strict=True))
                if any(cell is not None for cell in row)
                else None
                for row in rows
            ]
        for record, value in zip(records, values, strict=True):
            if value is not None:
                record[field] = value
    located_records = []
    for (location, cells), record in zip(table.rows, records, strict=True):
        if not record:  # The row has text only in unmapped columns.
            continue
        if "input" not in record:
            raise LocatedError(location, EMPTY_INPUT_ERROR)
        if record["input"] in table.header and cells == table.header:
            raise LocatedError(location, "it repeats the header. Remove it.")
        located_records.append((location, record))
    if "expected" in column_indices:
        validate_expected_values(located_records)
    return located_records


def _read_column(table: Table, index: int, field: str, decimal: str | None) -> list[Any]:
    """Return the values of the column at `index`, with None for an empty cell."""
    cells = [row[index] if index < len(row) else "" for _, row in table.rows]
    is_json = field in ("input", "expected") and _is_json_column(cells)
    values = []
    for (location, _), cell in zip(table.rows, cells, strict=True):
        try:
            if isinstance(cell, InvalidCell):
                raise ValueError(cell.cause)
            if not isinstance(cell, str):
                is_single_turn = field == "user_turns" and not isinstance(cell, list | None)
                values.append([cell] if is_single_turn else cell)
            elif not (text := cell.strip()):
                values.append(None)
            elif is_json:
                values.append(_parse_json_cell(text))
            elif field == "expected":
                values.append(
                    _normalize_decimal(text, decimal, table.comma_is_likely_decimal) or cell
                )
            else:
                values.append(cell if field == "input" else _parse_structured_cell(text, field))
        except ValueError as error:
            raise LocatedError(f"{location}, column {table.header[index]!r}", str(error)) from None
    return values


def _is_json_column(cells: list[Any]) -> bool:
    """Decide for the whole column, so that a single cell that is valid JSON stays text."""
    texts = [cell for cell in cells if isinstance(cell, str) and cell.strip()]
    if all(text.lstrip()[0] in "[{" for text in texts):
        for text in texts:
            with suppress(ValueError):
                return parse_json(text) is not None
    return False


def _parse_json_cell(text: str) -> Any:
    try:
        return parse_json(text)
    except ValueError as error:
        raise ValueError(f"{text[:60]!r} is not valid JSON ({error}).") from None


def _parse_structured_cell(text: str, field: str) -> Any:
    if field in ("id", "detours", "user_instructions", "max_turns"):
        return text
    if field == "user_turns" and not _JSON_LIST.match(text):  # "[angry] Where is it?" is a message.
        return [line.strip() for line in text.splitlines() if line.strip()]
    if text[0] in "[{":
        return _parse_json_cell(text)
    if field == "answers":
        return [text]
    names = [name.strip() for name in re.split(r"[,;|\n]", text) if name.strip()]
    return [names] if field == "paths" else names


def _normalize_decimal(text: str, decimal: str | None, comma_is_likely: bool) -> str | None:
    """Return `text` with a decimal point and no group separators, or None if not applicable."""
    if decimal:
        group_separator = "," if decimal == "." else "."
        is_number = _NUMBER_BY_DECIMAL_MARK[decimal].fullmatch(text)
        return text.replace(group_separator, "").replace(decimal, ".") if is_number else None
    if _NUMBER_WITH_COMMA.fullmatch(text) or (
        comma_is_likely and _NUMBER_WITH_AMBIGUOUS_POINT.fullmatch(text)
    ):
        raise ValueError(
            f"{text!r} depends on the decimal mark. Pass decimal=',' or decimal='.' to "
            "load_cases (or --decimal), or write numbers like 1234.5."
        )
    return None
