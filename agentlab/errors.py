"""Exceptions, by what they end: a tool call, a trial, or the whole comparison."""

from typing import Any


class TrialError(Exception):
    """Ends one trial. `status` is the name that the results give the failure.

    `details` holds the fields of a provider's error, such as `http_status` and `code`.
    """

    def __init__(self, status: str, message: str, details: dict[str, Any] | None = None) -> None:
        super().__init__(status, message)
        self.details = details
        self.status = status
        self.message = message

    def __str__(self) -> str:
        return self.message


class ToolError(Exception):
    """A tool declines a call. The model is shown the message, and the call is not retried."""


class _ReportedError(Exception):
    """An error whose message is complete, so that a notebook shows it without a traceback."""

    results: Any = None  # from `compare`: the partial Results

    def _render_traceback_(self) -> list[str]:
        return [f"{type(self).__name__}: {self}"]


class UsageError(_ReportedError, TypeError):
    """The calling code misuses the API. It ends a comparison, and is never scored."""


class StudyError(_ReportedError):
    """Ends a comparison, because further trials would not be valid."""


class ReplayMiss(StudyError):
    """Replay needs something that the recording does not hold."""


class ModelUnavailable(StudyError):
    """The key is wrong or missing, the endpoint cannot be reached, or the model cannot start."""


class Outage(ModelUnavailable):
    """Infrastructure that had worked keeps failing. `compare` returns the finished trials."""


class RecordingError(StudyError):
    """A recording cannot be read or written."""


class JournalMismatch(StudyError):
    """A job's code or input no longer does what its journal says was done."""


class SpendingCapReached(StudyError):
    """`max_cost` or `max_tokens` was reached. `compare` returns the trials that finished."""


def describe_error(error: BaseException) -> str:
    """Return the message of `error`, with its class name unless it is a TrialError."""
    return str(error) if isinstance(error, TrialError) else f"{type(error).__name__}: {error}"


def get_error_status(error: BaseException) -> str:
    """Return the status of a span or trial that `error` ended."""
    if isinstance(error, TrialError):
        return error.status
    return "timeout" if isinstance(error, TimeoutError) else "error"
