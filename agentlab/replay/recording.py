"""A recording: one JSON Lines file for each model and variant, with replies but no prompts."""

import json
import os
import re
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from filelock import BaseFileLock, FileLock
from pydantic import BaseModel, ConfigDict

from agentlab.errors import RecordingError
from agentlab.files import write_atomic
from agentlab.garbage_collection import pause_garbage_collector
from agentlab.plain import compute_digest, to_json_line
from agentlab.statuses import INFRASTRUCTURE
from agentlab.trace import Span, Usage

FORMAT = 2
OVERLAY_SUFFIX = "+2.jsonl"  # for rows added to a format 1 file. No variant's name gives a "+".
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)")
RowKey = tuple[str, int, str, int]  # case, repeat, request digest, occurrence index
_APPEND_FLAGS = os.O_RDWR | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0)
_CONFLICT_MARKERS = (b"<<<<<<<", b"|||||||", b"=======", b">>>>>>>")


class Row(BaseModel):
    """One line of a recording: the stored result of an effect, or the latency of a trial."""

    model_config = ConfigDict(extra="forbid")

    case: str
    repeat: int
    kind: Literal["model", "tool", "human", "value", "trial"]
    request: str
    occurrence: int = 0
    at: datetime
    ended: float  # seconds into the trial, which orders parallel branches
    seconds: float
    waited: float = 0.0
    retries: int = 0
    status: str = "ok"
    error: str | None = None
    usage: Usage | None = None
    output: Any = None
    extends: str | None = None  # the request whose messages come before these
    messages: list[str] = []
    sent: bool = True
    error_details: dict[str, Any] | None = None
    loop_delay: float | None = None
    source: str = ""  # a digest of the server, or of the code and values, that gave the result
    options: str = ""  # of a failure: a digest of the options that could have prevented it
    case_digest: str = ""  # of the case's input
    adopted: bool = False  # copied from another variant or case

    @classmethod
    def from_span(cls, span: Span, **fields: Any) -> "Row":
        """Return the result and timing of `span` as a row. `fields` supplies the other fields."""
        fields.update(
            kind=span.kind,
            at=span.at,
            ended=round(span.start + span.waited + span.seconds, 6),
            seconds=span.seconds,
            waited=span.waited,
            retries=span.retries,
            status=span.status,
            error=span.error,
            usage=span.usage,
            output=span.output,
            sent=span.sent,
            error_details=span.error_details,
            loop_delay=span.loop_delay,
        )
        return cls.model_validate(fields)

    @property
    def key(self) -> RowKey:
        """The case, the repeat, the request digest and the occurrence index."""
        return self.case, self.repeat, self.request + self.source, self.occurrence

    @property
    def is_reply(self) -> bool:
        """Whether this is a successful model call."""
        return self.kind == "model" and self.status == "ok"

    def to_line(self) -> bytes:
        """Return the row as one JSON line, without default values."""
        data = self.model_dump(mode="json", exclude_defaults=True, exclude={"output"})
        return to_json_line(data if self.output is None else data | {"output": self.output})


# Rows that could not be written (as on a full disk). The next run in this process retries them.
_unsaved_rows: dict[tuple[Path, str | None], dict[RowKey, Row]] = {}


def to_file_name(name: str) -> str:
    """Return a portable file name that is unique to `name`, even if case is ignored."""
    safe = _get_format_1_name(name)
    return f"_{safe}-{compute_digest(name, 6)}" if _WINDOWS_DEVICE.match(safe) else safe


def _get_format_1_name(name: str) -> str:
    safe = re.sub(r"[^a-z0-9_.-]+", "-", name.lower()).strip(".-")[:60]
    return safe if safe == name else f"{safe}-{compute_digest(name, 6)}".lstrip("-")


class Recording:
    """The rows of one file, which several processes may append to.

    Args:
        path: The file, which need not exist.
        header: The first line of a new file.
        lock: The lock for rewrites. The default is one lock per directory.
    """

    def __init__(
        self, path: Path, header: dict[str, str] | None = None, lock: BaseFileLock | None = None
    ) -> None:
        self.path = path
        self.header: dict[str, Any] = {"format": FORMAT, **(header or {})}
        self.rows = self._read_rows()
        self.used: set[RowKey] = set()
        # The case and repeat of each trial whose rows a fresh run must not replace.
        self.preserved_trials: set[tuple[str, int]] = set()
        self._lock = lock or FileLock(path.with_name(".lock"))
        self._unsaved_key = (path, self.header.get("journal"))
        self._added_rows = dict(_unsaved_rows.get(self._unsaved_key, {}))
        self.rows |= self._added_rows
        # By the hash of their lines, which a rewrite need not parse or serialize again.
        self._appended_rows: dict[int, Row] = {}
        self._inode: int | None = None
        self._is_open = False
        self.base: Recording | None = None  # a format 1 file, which is read but not written
        self.adopted_from: dict[Path, set[RowKey]] = {}  # the originals of adopted rows
        self._protected_keys: set[RowKey] = set()
        self._deferred_rows: dict[RowKey, Row] = {}

    @classmethod
    def open_variant(cls, directory: Path, model: str, variant: str) -> "Recording":
        """Open the recording of `model` and `variant` in `directory`.

        A format 1 file is never modified: new rows go to an overlay file.
        """
        header = {"model": model, "variant": variant}
        path = directory / to_file_name(model) / f"{to_file_name(variant)}.jsonl"
        overlay_path = path.with_name(path.stem + OVERLAY_SUFFIX)
        old_path = directory / _get_format_1_name(model) / f"{_get_format_1_name(variant)}.jsonl"
        base = cls(old_path if os.path.isfile(old_path) else path, header)
        if base.path == path and base.header["format"] == FORMAT and not overlay_path.exists():
            return base
        overlay = cls(overlay_path, header)
        overlay.base = base
        overlay.rows = base.rows | overlay.rows
        return overlay

    @cached_property
    def servers(self) -> set[str]:
        """The `source` values of the model rows, as of the first use."""
        return {row.source for row in self.rows.values() if row.kind == "model" and row.source}

    @cached_property
    def format_1_cases(self) -> set[str]:
        """The ids of the cases that have format 1 rows, as of the first use."""
        return {row.case for row in self.rows.values() if not row.case_digest}

    def defer_replacements(self) -> None:
        """Hold each new row that supersedes an existing one in memory, until it is committed."""
        self._protected_keys = set(self.rows)

    def commit_replacements(self, failed_trials: set[tuple[str, int]]) -> None:
        """Accept the deferred rows, except those of `failed_trials` (case and repeat)."""
        skipped = failed_trials | self.preserved_trials
        self._added_rows |= {
            key: row for key, row in self._deferred_rows.items() if key[:2] not in skipped
        }

    def update(self, row: Row) -> None:
        """Set `row` in memory. `close` writes it."""
        key = row.key
        self.rows[key] = row
        self.used.add(key)
        if self._protected_keys and not self._protected_keys.isdisjoint(
            [key, (row.case, row.repeat, row.request, row.occurrence)]
        ):
            self._deferred_rows[key] = row
        else:
            self._added_rows[key] = row

    def open(self) -> None:
        """Create the file, so that a write error is raised before a reply is paid for."""
        if self._is_open:
            return
        with self._convert_write_errors(), self._lock, self.path.open("ab") as file:
            if not file.tell():
                file.write(to_json_line(self.header))
        if self._unsaved_key in _unsaved_rows:
            self._rewrite_file()
        self._is_open = True

    def add(self, row: Row, durable: bool = False) -> None:
        """Append `row` to the file. With `durable`, also call fsync."""
        self.update(row)
        if self._deferred_rows and row.key in self._deferred_rows:
            return
        try:
            self.open()
            if not self._append_row(row, durable):
                self._rewrite_file()  # a writer was killed in mid-line
        except (OSError, RecordingError) as error:
            _unsaved_rows.setdefault(self._unsaved_key, {})[row.key] = row
            raise self._create_write_error(error.__cause__ or error) from None

    def _append_row(self, row: Row, durable: bool) -> bool:
        """Return False if the file ends in a partial line, or `row` was partly written."""
        line = row.to_line()
        self._appended_rows[hash(line)] = row
        # One append needs no lock. A new inode means a concurrent rewrite, which may lose rows.
        descriptor = os.open(self.path, _APPEND_FLAGS, 0o666)
        try:
            status = os.fstat(descriptor)
            if self._inode not in (None, status.st_ino):
                lost_keys = self._added_rows.keys() - self._read_rows().keys()
                line = b"".join(self._added_rows[key].to_line() for key in lost_keys) + line
            self._inode = status.st_ino
            os.lseek(descriptor, max(0, status.st_size - 1), os.SEEK_SET)
            if os.read(descriptor, 1) != b"\n" or os.write(descriptor, line) != len(line):
                return False
            if durable:
                os.fsync(descriptor)
            return True
        finally:
            os.close(descriptor)

    def close(self) -> None:
        """Rewrite the file in sorted order, for small diffs, if it was opened for writing."""
        if self._is_open or self._added_rows:
            self._rewrite_file()

    def remove(self, keys: set[RowKey]) -> None:
        """Delete the rows with `keys` from the file, and the file if no row remains."""
        self._rewrite_file(keys)

    @pause_garbage_collector()
    def _rewrite_file(self, removed_keys: Container[RowKey] = ()) -> None:
        with self._convert_write_errors(), self._lock:
            # Read again: another process may have added rows.
            own_lines: dict[int, bytes] = {}
            merged = _merge_rows(chain(self._iter_rows(own_lines), self._added_rows.values()))
            rows = [row for key, row in merged.items() if key not in removed_keys]
            rows.sort(key=lambda row: (row.case, row.repeat, row.ended, row.at))
            if rows:
                lines = (own_lines.get(id(row)) or row.to_line() for row in rows)
                write_atomic(self.path, chain([to_json_line(self.header)], lines))
            else:
                self.path.unlink(missing_ok=True)
        _unsaved_rows.pop(self._unsaved_key, None)

    @contextmanager
    def _convert_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._create_write_error(error) from error

    def _create_write_error(self, cause: BaseException) -> RecordingError:
        message = f"Cannot write the recording {self.path}: {cause}."
        if reply_count := sum(
            row.is_reply for rows in _unsaved_rows.values() for row in rows.values()
        ):
            message += (
                f" Replies that are paid for and only in memory: {reply_count}. To save them,"
                " fix this error and run again without restarting Python."
            )
        return RecordingError(message)

    @pause_garbage_collector()
    def _read_rows(self) -> dict[RowKey, Row]:
        return _merge_rows(self._iter_rows())

    def _iter_rows(self, own_lines: dict[int, bytes] | None = None) -> Iterator[Row]:
        """Yield the file's rows. Lines that this object appended go to `own_lines`, by row id."""
        try:
            lines = self.path.read_bytes().splitlines(keepends=True)
        except FileNotFoundError:
            return
        except OSError as error:
            raise RecordingError(f"Cannot read the recording {self.path}: {error}") from None
        # A study's rows are independent, so both sides of a merge conflict are valid. A journal's
        # rows are one sequence.
        is_repairable = "journal" not in self.header
        in_base = False
        for number, line in enumerate(lines, 1):
            if is_repairable and line.startswith(_CONFLICT_MARKERS):
                in_base = line.startswith(b"|")  # the conflict's common ancestor
            elif own_lines is not None and (own_row := self._appended_rows.get(hash(line))):
                own_lines[id(own_row)] = line
            elif line.strip() and not in_base:
                try:
                    data = json.loads(line)
                    if number == 1 or "format" in data:
                        self._read_header(data)
                    else:
                        yield self._parse_row(data)
                except (ValueError, KeyError, TypeError) as error:
                    is_truncated = isinstance(error, json.JSONDecodeError | UnicodeDecodeError)
                    if not line.endswith(b"\n") or (
                        is_repairable and is_truncated and _is_row_prefix(line)
                    ):
                        continue  # A crash truncated the row, so its call is made again.
                    raise RecordingError(
                        f"Line {number} of {self.path} is not part of a recording. "
                        "Delete the line, or restore the file."
                    ) from None

    def _parse_row(self, data: object) -> Row:
        row = Row.model_validate(data)
        # Format 1 had no endpoint_timeout status, and had the HTTP status only in the message.
        if row.error and row.kind == "model" and self.header["format"] == 1:
            if row.status == "timeout":
                row.status = "endpoint_timeout"
            if not row.error_details and (match := re.match(r"HTTP (\d{3}):", row.error)):
                row.error_details = {"http_status": int(match[1])}
        return row

    def _read_header(self, header: dict[str, Any]) -> None:
        if header["format"] > FORMAT:
            raise RecordingError(
                f"{self.path} has format {header['format']}, and this agentlab reads up to "
                f"{FORMAT}. Upgrade agentlab."
            )
        self.header = header


def _is_row_prefix(line: bytes) -> bool:
    return b'{"case":'.startswith(line[:8].rstrip())


def _merge_rows(rows: Iterable[Row]) -> dict[RowKey, Row]:
    """Index `rows` by key. The last wins, but an infrastructure failure replaces no reply."""
    merged: dict[RowKey, Row] = {}
    for row in rows:
        key = row.key
        if not (row.status in INFRASTRUCTURE and key in merged and merged[key].is_reply):
            merged[key] = row
    return merged
