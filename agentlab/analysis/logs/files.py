"""Reading of rows from JSON, JSON Lines, Parquet and Inspect `.eval` files."""

import gzip
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any, TextIO

from agentlab.analysis.logs.archives import read_eval_rows, read_parquet_rows

# The location of a row within its file, and its data or the error that prevented reading it
LocatedRow = tuple[str, Any]
_SUFFIXES = (".json", ".jsonl", ".ndjson", ".parquet", ".eval")
# pandas marks an empty cell as NaN, which `json.dumps` writes as it is.
_DECODER = json.JSONDecoder(parse_constant=lambda text: None if text == "NaN" else float(text))
_WHITESPACE = re.compile(r"\s*")
_LIST_START = re.compile(r"\[\s*([\[\]{]|$)")
_SNIFFED_LINE_COUNT = 2


def list_files(source: str | PathLike[str] | Iterable[str | PathLike[str]]) -> list[Path]:
    """Return the files of `source`. A directory is searched recursively for log files."""
    if isinstance(source, str | PathLike):
        source = [source]
    if not isinstance(source, Iterable):
        raise TypeError(f"Expected a path or a list of paths; got {type(source).__name__}.")
    files: dict[Path, Path] = {}
    for item in source:
        if not isinstance(item, str | PathLike):
            raise TypeError(f"Expected a path or a list of paths; got {type(item).__name__}.")
        path = Path(item).expanduser()
        found = [path]
        if path.is_dir():
            found = sorted(file for file in path.rglob("*") if _is_log_file(file, path))
            if not found:
                raise ValueError(f"{path} contains no file that ends in {', '.join(_SUFFIXES)}.")
        files |= {file.resolve(): file for file in found}
    return list(files.values())


def _is_log_file(path: Path, directory: Path) -> bool:
    is_hidden = any(part.startswith(".") for part in path.relative_to(directory).parts)
    # A rotated or compressed file has more suffixes, as in calls.jsonl.1.gz.
    name = re.sub(r"(\.[\d_-]+)?(\.gz)?$", "", path.name.lower())
    return name.endswith(_SUFFIXES) and not is_hidden and path.is_file()


def read_rows(path: Path) -> Iterator[LocatedRow]:
    """Yield the rows of the file `path`. An unreadable row is yielded as a ValueError."""
    with path.open("rb") as file:
        signature = file.read(4)
    if signature == b"PAR1":
        yield from read_parquet_rows(path)
    elif signature.startswith(b"PK"):
        yield from read_eval_rows(path)
    else:
        opener = gzip.open if signature.startswith(b"\x1f\x8b") else open
        try:
            # With surrogateescape, an invalid byte damages only its own row.
            with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as text:
                yield from _read_json_rows(text)
        except (EOFError, gzip.BadGzipFile) as error:
            yield "end of the file", ValueError(f"the gzip stream is damaged ({error}).")


def _read_json_rows(file: TextIO) -> Iterator[LocatedRow]:
    head: list[str] = []
    content_lines: list[str] = []
    while len(content_lines) < _SNIFFED_LINE_COUNT and (line := file.readline()):
        head.append(line)
        if line.strip():
            content_lines.append(line.strip())
    if content_lines and _is_document(content_lines):
        yield from _read_documents("".join([*head, file.read()]))
        return
    for number, line in enumerate(chain(head, file), 1):
        if line.strip():
            yield f"line {number}", _decode_line(line)


def _is_document(lines: list[str]) -> bool:
    """Return whether a file that starts with the nonblank `lines` is not JSON Lines."""
    if _LIST_START.match(lines[0]):
        return len(lines) == 1 or not (lines[0].endswith("]") and lines[1].startswith("["))
    return len(lines) > 1 and lines[0].startswith("{") and lines[1].startswith('"')


def _decode_line(line: str) -> Any:
    try:
        _validate_encoding(line)
        return _DECODER.decode(line)
    except (ValueError, RecursionError) as error:
        return _describe_error(error)


def _validate_encoding(text: str) -> None:
    if not text.isascii():
        text.encode()


def _describe_error(error: Exception) -> ValueError:
    if isinstance(error, UnicodeError):
        return ValueError("the text is not UTF-8.")
    cause = error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else error
    return ValueError(f"not valid JSON ({cause}).")


def _read_documents(text: str) -> Iterator[LocatedRow]:
    """Yield the items of a JSON list one at a time, or consecutive indented JSON values."""
    index = _skip_whitespace(text, 0)
    is_list = text.startswith("[", index)
    if is_list:
        index = _skip_whitespace(text, index + 1)
    line_number = 1
    counted_until = 0
    item_number = 0
    while index < len(text) and not (is_list and text[index] == "]"):
        line_number += text.count("\n", counted_until, index)
        counted_until = index
        item_number += 1
        suffix = f" (item {item_number})" if is_list else ""
        try:
            value, end = _DECODER.raw_decode(text, index)
            _validate_encoding(text[index:end])
        except (ValueError, RecursionError) as error:
            location = f"line {getattr(error, 'lineno', line_number)}{suffix}"
            yield location, ValueError(f"{_describe_error(error)} The rest is unreadable.")
            return
        yield f"line {line_number}{suffix}", value
        index = _skip_whitespace(text, end)
        if is_list and text.startswith(",", index):
            index = _skip_whitespace(text, index + 1)
    if is_list and text[index:].strip() != "]":
        line_number += text.count("\n", counted_until, index)
        cause = "text follows the list" if index < len(text) else "the list is not closed"
        yield f"line {line_number}", ValueError(f"not valid JSON ({cause}).")


def _skip_whitespace(text: str, index: int) -> int:
    match = _WHITESPACE.match(text, index)
    return match.end() if match else index
