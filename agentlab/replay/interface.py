"""The interface between a run and its stored results.

Implementations: `RecordingCursor` (a trial), `Journal` (a job), `ForkCursor` (a fork) and
`RelayCursor` (a trial on a Dask worker).
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from agentlab.replay.clock import Clock
from agentlab.replay.recording import Row, RowKey
from agentlab.trace import Span


@dataclass(frozen=True)
class Request:
    """The identity of one effect.

    Args:
        key: The case, the repeat, `content + source`, and the occurrence index.
        messages: A digest of each message.
        previous: The `content` and `messages` of the trial's previous model call.
        stored: If False, the work runs every time, and only a timeout or cancellation is stored.
        content: A digest of the effect's kind, name, input and messages.
        source: A digest of the server, or of the code and values, that produces the result.
        span: The effect's span.
        producer: The Model, the Tool or the `(function, args)` that produces the result.
    """

    key: RowKey
    messages: list[str]
    previous: tuple[str, list[str]] | None
    stored: bool
    content: str
    source: str
    span: Span
    producer: object


class ReplayCursor(ABC):
    """Finds and stores the results of one run's effects.

    Each effect calls `create_request` and `find_result`. If there is no row to replay, it then
    calls `prepare_execution`, `mark_started`, the work, `synchronize_result` and `save_result`.

    Attributes:
        identity: The seed of the run's idempotency keys, which is stable across restarts.
        stores_everything: Whether every effect is stored, as in a job's journal.
    """

    identity: str | None
    stores_everything: ClassVar[bool] = False

    @abstractmethod
    def create_request(self, span: Span, stored: bool, producer: object = None) -> Request:
        """Return the identity of the effect in `span`. See `Request` for `stored`, `producer`."""

    @abstractmethod
    def find_result(self, request: Request) -> Row | None:
        """Return the row to replay for `request`, or None if the work must be executed."""

    @abstractmethod
    async def prepare_execution(self, request: Request, span: Span, clock: Clock) -> None:
        """Raise a `StudyError` if `request` may not be executed. May wait on `clock`."""

    @abstractmethod
    def mark_started(self, request: Request, span: Span) -> None:
        """Note that the work of `request` starts. `span` is open."""

    @abstractmethod
    async def synchronize_result(self, request: Request, span: Span, clock: Clock) -> None:
        """Replace `span.output` if another process has already stored a result for `request`."""

    @abstractmethod
    def save_result(self, request: Request, span: Span) -> None:
        """Store the closed `span` as the result of `request`, whatever its status."""

    @abstractmethod
    def resolve_latency(
        self, measured: float, code: str, outcome: object, loop_delay: float | None = None
    ) -> tuple[float, float | None]:
        """Return the finished run's latency and event loop delay, in seconds.

        The stored pair is returned if the same `code` fingerprint used the same rows and had the
        same `outcome`. Otherwise `measured` and `loop_delay` are stored and returned.
        """
