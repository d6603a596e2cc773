"""Size limits for case files, and errors that include a location."""

import json
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

MAX_BYTES = 500_000_000  # also limits a decompressed workbook, and YAML with aliases expanded
MAX_ROWS = 2_000_000
MAX_VALUES = 20_000_000  # cells of a sheet, or values of a YAML file
MAX_DEPTH = 200
DEPTH_ERROR = f"it is nested more than {MAX_DEPTH} levels deep, which is the limit."
LocatedRecord = tuple[str, Any]  # such as ("row 7", its content)
T = TypeVar("T")


class LocatedError(ValueError):
    """An error at one location in a file."""

    def __init__(self, location: str, cause: str) -> None:
        super().__init__(f"{location}: {cause}")


def check_size(size: int, subject: str = "the file") -> None:
    if size > MAX_BYTES:
        raise ValueError(f"{subject} is over the limit of {MAX_BYTES // 10**6} MB.")


def collect_rows(rows: Iterable[T]) -> list[T]:
    collected = list(islice(rows, MAX_ROWS + 1))
    if len(collected) > MAX_ROWS:
        raise ValueError(f"it is over the limit of {MAX_ROWS:,} rows.")
    return collected


def read_text(path: Path) -> str:
    check_size(path.stat().st_size)
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        cause = ""
    else:
        if "\0" not in text:  # UTF-16 with no byte-order mark decodes, but incorrectly
            return text
        line_number = text.count("\n", 0, text.index("\0")) + 1
        cause = " (it holds a NUL character)"
    raise LocatedError(
        f"line {line_number}", f'not UTF-8 text{cause}. Save it as UTF-8 (in Excel, "CSV UTF-8").'
    )


def parse_json(text: str) -> Any:
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError(DEPTH_ERROR) from None
    if text.count("[") + text.count("{") > MAX_DEPTH:
        level = [value]
        for _ in range(MAX_DEPTH):
            children = (
                node.values() if type(node) is dict else node
                for node in level
                if type(node) in (dict, list)
            )
            level = [item for items in children for item in items]
        if any(type(item) in (dict, list) for item in level):
            raise ValueError(DEPTH_ERROR)
    return value
