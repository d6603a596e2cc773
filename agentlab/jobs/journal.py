"""A job's journal: a recording that also holds tool results, answers and started calls."""

import asyncio
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from uuid import uuid4

from filelock import FileLock, Timeout

from agentlab.errors import JournalMismatch, RecordingError, TrialError
from agentlab.jobs.composite_calls import CompositeCalls, is_composite_row
from agentlab.plain import compute_digest, digest_value, to_data
from agentlab.replay.clock import Clock
from agentlab.replay.cursor import RecordingCursor
from agentlab.replay.interface import Request
from agentlab.replay.recording import Recording, Row
from agentlab.statuses import INFRASTRUCTURE
from agentlab.trace import Span

_IN_DOUBT_MESSAGE = "The run was interrupted during this call, so it may have taken effect."
_MARGIN_SECONDS = 1.0  # seconds by which a resumed branch may be later than it first was
_KIND_DESCRIPTIONS = {
    "model": "a model call",
    "tool": "a tool call",
    "human": "a question",
    "value": "a value",
}


class Journal(RecordingCursor):
    """The `ReplayCursor` of a job. It locks the file at `path`, which must match `job_input`."""

    stores_everything = True

    def __init__(self, path: Path, job_input: object) -> None:
        self._lock = FileLock(path.with_name(f".{path.name}.lock"), blocking=False)
        try:
            self._lock.acquire()
            path.touch(0o600)  # It holds tool results and people's answers.
        except Timeout:
            raise RecordingError(f"{path} is in use by a job in another process.") from None
        except OSError as error:
            self.close()
            raise RecordingError(f"Cannot write the journal {path}: {error}") from None
        try:
            header = {"journal": uuid4().hex, "input": digest_value(job_input), "rules": "2"}
            recording = Recording(path, header, self._lock)
            # An unrelated one-line file would be parsed as a truncated journal and overwritten.
            lacks_header = (
                recording.header.get("journal") == header["journal"] and path.stat().st_size
            )
            if lacks_header or "journal" not in recording.header:
                raise RecordingError(f"{path} is not a journal. Give each job a file of its own.")
            input_digests = [header["input"]]
            if "rules" not in recording.header:  # The first release stored a lossy digest.
                input_digests.append(compute_digest(to_data(job_input)))
            if recording.header["input"] not in input_digests:
                raise JournalMismatch(f"{path} is the journal of another input. Nothing was done.")
            recording.open()
        except BaseException:
            self.close()
            raise
        super().__init__(recording, "record", "job", 0, recording.header["journal"])
        self._previous_rows = [row for row in recording.rows.values() if not is_composite_row(row)]
        self.composite_calls = CompositeCalls(recording)
        self.is_closing = False  # If set, no new work starts.
        self.has_blocked_step = False
        self._has_caught_up = not self._previous_rows

    def close(self) -> None:
        """Release the file lock."""
        self._lock.release()

    def create_request(self, span: Span, stored: bool, producer: object = None) -> Request:
        request = super().create_request(span, stored, producer)
        while request.key in self.composite_calls.skipped_keys:
            request = replace(
                super().create_request(span, stored, producer), previous=request.previous
            )
        self.composite_calls.register_step(span, request.key)
        return request

    def find_result(self, request: Request) -> Row | None:
        if (row := self.recording.rows.get(request.key)) is None:
            return None
        self.recording.used.add(row.key)
        # Later rows depend on a failure, so only a failure that ended the run is retried.
        is_retryable = row.kind != "tool" or row.status in INFRASTRUCTURE
        failed = is_retryable and row.error and not row.usage
        retry = failed and not any(_started_after(other, row) for other in self._previous_rows)
        return None if retry or row.status == "waiting" else row

    async def prepare_execution(self, request: Request, span: Span, clock: Clock) -> None:
        if self.is_closing:
            self.has_blocked_step = True
            await asyncio.Event().wait()  # `Job.close` cancels this.
        if not self._has_caught_up:
            if self._get_unused_rows():  # parallel branches may yet reach those entries
                end = max(row.ended for row in self._previous_rows) + _MARGIN_SECONDS
                await clock.skip(max(0.0, end - clock.get_elapsed()), end)
            self._check_all_rows_used(f"now comes to {_KIND_DESCRIPTIONS[span.kind]} ({span.name})")
            self._has_caught_up = True

    def mark_started(self, request: Request, span: Span) -> None:
        if span.kind == "tool":
            if request.key in self.recording.rows:  # The previous execution was cancelled.
                raise TrialError("in_doubt", _IN_DOUBT_MESSAGE)
            self.save_result(request, replace(span, status="in_doubt", error=_IN_DOUBT_MESSAGE))
        elif span.kind == "human":
            self.save_result(request, replace(span, status="waiting"))

    def save_result(self, request: Request, span: Span) -> None:
        self.recording.add(self._create_row(request, span), durable=True)

    def finish(self, seconds: float, completed: bool) -> None:
        """Check that every row was replayed, at `seconds` into the run.

        If `completed`, store an end marker, so that code added later cannot continue the job.
        """
        now = datetime.now(UTC)
        end = Row(
            case="job", repeat=0, kind="trial", request="end", at=now, ended=seconds, seconds=0
        )
        self.recording.used.add(end.key)
        self._check_all_rows_used("now ends")
        if completed and end.key not in self.recording.rows:
            self.recording.add(end, durable=True)

    def _get_unused_rows(self) -> list[Row]:
        return [row for row in self._previous_rows if row.key not in self.recording.used]

    def _check_all_rows_used(self, action: str) -> None:
        """Raise `JournalMismatch` if a row is unused. `action` is what the code does instead."""
        if unused_rows := self._get_unused_rows():
            entry_number = self._previous_rows.index(unused_rows[0]) + 1
            description = _KIND_DESCRIPTIONS.get(unused_rows[0].kind, "the end")
            raise JournalMismatch(
                f"The code no longer matches {self.recording.path}: entry {entry_number} is "
                f"{description}, and the code {action} without it. "
                "Nothing was done. Resume with the earlier code, prompts and model."
            )


def _started_after(later: Row, row: Row) -> bool:
    gap = later.at - row.at - timedelta(seconds=row.waited + row.seconds)
    # A row's seconds exclude the time during which the run's clock was paused.
    overlaps = later.ended - later.waited - later.seconds < row.ended - 1e-5
    return gap.total_seconds() > (_MARGIN_SECONDS if overlaps else 0)
