"""CSV and TSV files."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from agentlab.cases.readers.columns import MAX_HEADER_ROWS, ColumnMapping
from agentlab.cases.readers.limits import MAX_BYTES, LocatedError, LocatedRecord, collect_rows
from agentlab.cases.readers.table import Table

_DELIMITER_DECLARATION = re.compile(r'"?sep=([^"\n ])"?[,;\t]*\n', re.IGNORECASE)


def read_table(text: str, suffix: str, mapping: ColumnMapping) -> Table:
    previous_limit = csv.field_size_limit(MAX_BYTES)
    try:
        return _parse_table(text, suffix, mapping)
    finally:
        csv.field_size_limit(previous_limit)


def _parse_table(text: str, suffix: str, mapping: ColumnMapping) -> Table:
    delimiters = "\t,;" if suffix == ".tsv" else ",;\t|"
    if declaration := _DELIMITER_DECLARATION.match(text):
        delimiters = declaration[1]
        text = text[declaration.end() - 1 :]
    sample = text[:1_000_000]

    def find_header(delimiter: str) -> tuple[int, list[str]]:
        rows = list(islice(_iterate_rows(sample, delimiter), MAX_HEADER_ROWS))
        match_count, index = mapping.find_header(rows)
        return match_count, rows[index][1] if rows else []

    headers = {delimiter: find_header(delimiter) for delimiter in delimiters}
    delimiter = max(headers, key=lambda key: (headers[key][0], len(headers[key][1])))
    # Spaces after a delimiter belong to the cell, unless the header is written that way too.
    names = headers[delimiter][1][1:]
    has_leading_spaces = bool(names) and all(name.startswith(" ") for name in names if name)
    rows = collect_rows(
        _iterate_rows(text, delimiter, strict=True, skipinitialspace=has_leading_spaces)
    )
    table = Table.from_rows(rows, mapping)
    table.comma_is_likely_decimal = delimiter == ";"
    width = len(table.header)
    min_width = min((len(cells) for _, cells in table.rows), default=0)
    for location, cells in table.rows:
        if len(cells) > width and (len(cells) > min_width or "".join(cells[width:]).strip()):
            raise LocatedError(
                location,
                f"it has {len(cells)} cells and the header has {width}. "
                f"Put double quotes around text that holds {delimiter!r}.",
            )
    return table


def _iterate_rows(text: str, delimiter: str, **dialect: Any) -> Iterator[LocatedRecord]:
    """Yield the non-empty rows, with their spreadsheet row numbers."""
    row_number = 0
    try:
        for row_number, cells in enumerate(
            csv.reader(io.StringIO(text), delimiter=delimiter, **dialect), 1
        ):
            if "".join(cells).strip():
                yield f"row {row_number}", cells
    except csv.Error as error:
        raise LocatedError(
            f"row {row_number + 1}",
            f"a cell's quotes do not close at its end ({error}). "
            "Put the whole cell in double quotes, and double each one inside it.",
        ) from None
