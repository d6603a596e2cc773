"""Excel files. Every cell becomes text, so a workbook yields the same cases as its CSV."""

import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing
from datetime import datetime, timedelta
from decimal import Decimal
from functools import cache, lru_cache
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from agentlab.cases.readers import limits
from agentlab.cases.readers.columns import MAX_HEADER_ROWS, ColumnMapping
from agentlab.cases.readers.limits import LocatedRecord
from agentlab.cases.readers.table import InvalidCell, Table, format_datetime

try:
    from openpyxl import load_workbook
except ImportError:
    raise ImportError(
        'Excel files need the `excel` extra: pip install ".[excel]". Or save it as CSV.'
    ) from None

_FORMAT_TOKEN = re.compile(r'"[^"]*"|\[[^\]]*\]|[\\_*].|.')
_NO_VALUE = InvalidCell("the formula has no saved value. Open the file in Excel and save it.")


class _SheetError(ValueError):
    """A sheet selection or size error, as distinct from openpyxl's errors for a corrupt file."""


def read_sheet(path: Path, sheet: str | None, mapping: ColumnMapping) -> Table:
    limits.check_size(path.stat().st_size)
    try:
        with ZipFile(path) as archive:
            size = sum(part.file_size for part in archive.infolist())
        rows = _read_rows(path, sheet, mapping) if size <= limits.MAX_BYTES else []
    except (_SheetError, PermissionError):
        raise
    except Exception as error:
        raise ValueError(
            f"not an Excel workbook, or it is damaged or has a password ({error})."
        ) from None
    limits.check_size(size, "unpacked, the workbook")
    return Table.from_rows(rows, mapping)


def _read_rows(path: Path, sheet: str | None, mapping: ColumnMapping) -> list[LocatedRecord]:
    with ExitStack() as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles, which are not read

        @cache
        def open_workbook(data_only: bool) -> Any:
            file = stack.enter_context(path.open("rb"))
            workbook = load_workbook(file, read_only=True, data_only=data_only, keep_links=False)
            for worksheet in workbook.worksheets:
                worksheet.reset_dimensions()  # Some programs store incorrect dimensions.
            return stack.enter_context(closing(workbook))

        name = _select_sheet(open_workbook(False), sheet, mapping)
        rows = list(_iterate_rows(open_workbook(False)[name]))
        # openpyxl loads formulas or cached values, and reports a missing cached value as empty.
        formulas = {row_number: cells for row_number, cells in rows if _NO_VALUE in cells}
        value_rows = open_workbook(True)[name].rows if formulas else []
        for row_number, value_cells in enumerate(value_rows, 1):
            for index, cell in enumerate(formulas.get(row_number, [])):
                if cell is _NO_VALUE and _has_cached_value(value_cells[index]):
                    formulas[row_number][index] = _format_cell(value_cells[index])
    return [(f"sheet {name!r}, row {row_number}", cells) for row_number, cells in rows]


def _has_cached_value(cell: Any) -> bool:
    return (cell.value, cell.data_type) != (None, "n")


def _select_sheet(workbook: Any, sheet: str | None, mapping: ColumnMapping) -> str:
    names: list[str] = [worksheet.title for worksheet in workbook.worksheets]
    if sheet is not None:
        if sheet not in names:
            raise _SheetError(f"there is no sheet {sheet!r}. Choose from: {', '.join(names)}.")
        return sheet
    leading_rows = {
        name: [("", cells) for _, cells in islice(_iterate_rows(workbook[name]), MAX_HEADER_ROWS)]
        for name in names
        if workbook[name].sheet_state == "visible"
    }
    matching_names = [name for name, rows in leading_rows.items() if mapping.find_header(rows)[0]]
    if len(matching_names) > 1:
        raise _SheetError(
            f"several sheets hold cases: {', '.join(matching_names)}. "
            "Pick one with sheet= or --sheet."
        )
    return (matching_names or [name for name, rows in leading_rows.items() if rows] or names)[0]


def _iterate_rows(worksheet: Any) -> Iterator[tuple[int, list[Any]]]:
    cell_count = 0
    character_count = 0
    for row_number, row in enumerate(worksheet.rows, 1):
        cells = ["" if cell.value is None else _format_cell(cell) for cell in row]
        cell_count += len(cells)
        character_count += sum(len(cell) for cell in cells if isinstance(cell, str))
        if (
            row_number > limits.MAX_ROWS
            or cell_count > limits.MAX_VALUES
            or character_count > limits.MAX_BYTES
        ):
            raise _SheetError(
                f"sheet {worksheet.title!r} is over the limit of {limits.MAX_ROWS:,} rows, "
                f"{limits.MAX_VALUES:,} cells or {limits.MAX_BYTES // 10**6} MB."
            )
        if any(cells):
            yield row_number, cells


def _format_cell(cell: Any) -> str | InvalidCell:
    value = cell.value
    if cell.data_type == "f":
        return _NO_VALUE
    if cell.data_type == "e":
        return InvalidCell(f"the cell holds the error {value}.")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _format_number(value, cell.number_format)
    if isinstance(value, datetime):
        return format_datetime(value)
    if isinstance(value, timedelta):
        return _format_duration(value)
    return "" if value is None else str(value).replace("_x000D_\n", "\n")  # Excel's escape for CR


def _format_duration(value: timedelta) -> str:
    """Return `value` as H:MM:SS, where the hours can exceed 24."""
    minutes, seconds = divmod(abs(value) // timedelta(seconds=1), 60)
    hours, minutes = divmod(minutes, 60)
    fraction = f".{abs(value).microseconds:06}".rstrip("0").rstrip(".")
    sign = "-" if value < timedelta() else ""
    return f"{sign}{hours}:{minutes:02}:{seconds:02}{fraction}"


@lru_cache(maxsize=256)
def _parse_number_format(number_format: str, is_negative: bool) -> tuple[str, bool]:
    """Return the mask of the applicable format section, and whether it is a percentage.

    The mask omits padding, colors and conditions. A quoted or escaped % does not scale the value.
    """
    sections: list[list[str]] = [[]]
    for token in _FORMAT_TOKEN.findall(number_format):
        if token == ";":
            sections.append([])
        elif token[0] not in "_*[":
            sections[-1].append(token)
    tokens = sections[0]
    if is_negative and len(sections) > 1 and {"0", "#"} & set(sections[1]):
        tokens = [token for token in sections[1] if token.strip('\\"') not in ("(", ")", "-")]
    return "".join(tokens).replace("\\", "").replace('"', ""), "%" in tokens


def _format_number(value: float, number_format: str) -> str:
    """Return `value` with the zero padding and percent sign of `number_format`, unrounded."""
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")  # Excel's precision
    mask, is_percentage = _parse_number_format(number_format, value < 0)
    if is_percentage:
        return f"{(number * 100).normalize():f}%"
    if match := re.fullmatch(r"(0+)(?:\.(0+))?", mask):
        integer_part, _, fraction = f"{abs(number):f}".partition(".")
        digits = f"{integer_part.zfill(len(match[1]))}.{fraction.ljust(len(match[2] or ''), '0')}"
        return "-" * (number < 0) + digits.rstrip(".")
    text = f"{number:f}"
    # A code, such as 00000-0000 or INV-000.
    if re.fullmatch(r"[A-Za-z-]*00[0 -]*", mask) and text.isdigit():
        padded_digits = iter(text.zfill(mask.count("0")))
        return "".join(
            next(padded_digits) if character == "0" else character for character in mask
        ) + "".join(padded_digits)
    return text
