"""The execution of a comparison's trials on a Dask worker."""

import asyncio
import copy
import linecache
import pickle
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from time import monotonic
from typing import Any
from uuid import uuid4

import cloudpickle
from distributed import get_client, secede

from agentlab.cases.case import Case
from agentlab.models.model import Model
from agentlab.replay.adoption import Orphans
from agentlab.replay.clock import Clock
from agentlab.replay.cursor import RecordingCursor
from agentlab.replay.interface import Request
from agentlab.replay.recording import Recording, Row, RowKey
from agentlab.results.data import Trial
from agentlab.run import Study
from agentlab.run.budget import Spending
from agentlab.study.dask.channel import MessageChannel
from agentlab.study.recordings import SETUP_ROLE, Role
from agentlab.study.runner import Comparison
from agentlab.trace import Span, Trace

RecordingSnapshot = tuple[Path, dict[str, Any], dict[RowKey, Row]]  # path, header, rows


@dataclass
class WorkerMessage:
    """A message to the driver: a model call, a value to store, or a cancellation.

    Args:
        id: The id that replies and a cancellation refer to.
        reply_to: The worker's queue.
        role: The recording that `row` belongs to.
        row: The draft of the row to store. None cancels the call `id`.
        model: The model to call. If None, `row` holds a value that the worker computed.
        request: The request to `model`.
    """

    id: str
    reply_to: str
    role: Role = ("", "")
    row: Row | None = None
    model: Model | None = None
    request: dict[str, Any] = field(default_factory=dict)


@dataclass
class TrialReport:
    """The result of one trial, and its changes to the state of the comparison."""

    trial: Trial | None
    error: Exception | None
    recordings: dict[Role, "MemoryRecording"]
    setups: list[tuple[Trace, float]]  # the trace and seconds for each of the trial's shares
    models: dict[str, Model]


class MemoryRecording(Recording):
    """An in-memory copy of `snapshot` for `role`. Only the driver writes files."""

    def __init__(self, role: Role, snapshot: RecordingSnapshot) -> None:
        self.role = role
        self.path, self.header, self.rows = snapshot
        self.added: list[Row] = []
        self.used = set()
        self.preserved_trials = set()

    def open(self) -> None:
        pass

    def add(self, row: Row, durable: bool = False) -> None:
        self.rows[row.key] = row
        self.added.append(row)

    def pop_changes(self) -> "MemoryRecording":
        """Return the added rows and used keys since the last call, and reset them."""
        changes = copy.copy(self)
        changes.rows = {}
        self.added = []
        self.used = set()
        return changes


@dataclass
class _RelayStudy(Study):
    """A study that sends each model call to the driver, which admits and charges it."""

    channel: MessageChannel = field(kw_only=True)
    token: str = field(kw_only=True)
    name: str = field(default_factory=lambda: f"agentlab-{uuid4().hex}")
    draft_rows: dict[int, tuple[Role, Row]] = field(default_factory=dict)
    _inboxes: dict[str, asyncio.Queue[Any]] = field(default_factory=dict)

    async def admit(self, model: Model) -> None:
        pass

    def charge(self, model: Model, span: Span) -> None:
        pass

    async def receive_replies(self) -> None:
        async for message in self.channel.iter_messages(self.name):
            call_id, answer = pickle.loads(message)
            if call_id in self._inboxes:
                self._inboxes[call_id].put_nowait(answer)

    @asynccontextmanager
    async def send_request(self, *parts: Any) -> AsyncIterator[asyncio.Queue[Any]]:
        call = WorkerMessage(uuid4().hex, self.name, *parts)
        inbox: asyncio.Queue[Any] = asyncio.Queue()
        self._inboxes[call.id] = inbox
        try:
            await self.channel.send(self.token, cloudpickle.dumps(call))
            yield inbox
        except asyncio.CancelledError:
            await self.channel.send(
                self.token, cloudpickle.dumps(WorkerMessage(call.id, self.name))
            )
            raise
        finally:
            del self._inboxes[call.id]

    async def call(
        self,
        model: Model,
        request: dict[str, Any],
        span: Span,
        queueing: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> dict[str, Any]:
        async with AsyncExitStack() as stack:
            with queueing():
                exchange = self.send_request(*self.draft_rows.pop(id(span)), model, request)
                inbox = await stack.enter_async_context(exchange)
                await inbox.get()  # The driver has admitted the call.
            start_time = monotonic()
            remote_span, error = await inbox.get()
        # A restarted trial gets its earlier replies at once, so reproduce their duration.
        await asyncio.sleep(remote_span.seconds - (monotonic() - start_time))
        span.waited += max(
            0.0, monotonic() - start_time - remote_span.seconds
        )  # the relay is not latency
        span.usage = remote_span.usage
        span.retries = remote_span.retries
        if error:
            raise error
        return remote_span.output  # type: ignore[no-any-return]


@dataclass
class RelayCursor(RecordingCursor):
    """The cursor of a trial on a worker, which stores results through `relay`."""

    relay: _RelayStudy = field(kw_only=True)

    def mark_started(self, request: Request, span: Span) -> None:
        if span.kind == "model" and isinstance(self.recording, MemoryRecording):
            self.relay.draft_rows[id(span)] = self.recording.role, self._create_row(request, span)

    async def synchronize_result(self, request: Request, span: Span, clock: Clock) -> None:
        """Use the first value that the driver received, so that all workers and restarts agree."""
        if request.stored and span.kind != "model" and isinstance(self.recording, MemoryRecording):
            row = self._create_row(request, replace(span, status="ok"))
            with clock.queued():
                async with self.relay.send_request(self.recording.role, row) as inbox:
                    span.output = await inbox.get()


class _WorkerSession:
    """The trials of one comparison in this process, on a dedicated event loop."""

    def __init__(self, token: str, payload: bytes, cell_sources: dict[str, Any]) -> None:
        linecache.cache.update(cell_sources)
        self._comparison: Comparison
        self._comparison, snapshot = pickle.loads(payload)
        self._setup_recording = MemoryRecording(SETUP_ROLE, snapshot)
        self._channel = MessageChannel(get_client())
        self._token = token
        ready = threading.Event()
        threading.Thread(target=asyncio.run, args=(self._run_loop(ready),), daemon=True).start()
        ready.wait()

    async def _run_loop(self, ready: threading.Event) -> None:
        self.loop = asyncio.get_running_loop()
        comparison = self._comparison
        self.is_closed = asyncio.Event()
        relay = _RelayStudy(
            Spending(0, 0), self.loop.create_future(), channel=self._channel, token=self._token
        )
        comparison.study = relay
        comparison.recordings.files = {SETUP_ROLE: self._setup_recording}
        comparison.recordings.cursor_factory = lambda *args: RelayCursor(*args, relay=relay)
        comparison.reset_progress()
        receiver = asyncio.create_task(relay.receive_replies())
        ready.set()
        await self.is_closed.wait()
        relay.end()
        await self._channel.close()
        await receiver

    async def run_trial(
        self,
        name: str,
        case: Case,
        repeat: int,
        snapshots: dict[Role, RecordingSnapshot],
        orphans: dict[Role, Orphans],
    ) -> TrialReport:
        comparison = copy.copy(self._comparison)
        study = comparison.study
        recordings = {role: MemoryRecording(role, snapshot) for role, snapshot in snapshots.items()}
        comparison.recordings = copy.copy(comparison.recordings)
        comparison.trials = []
        comparison.recordings.files = dict(recordings)
        comparison.recordings.orphans = orphans
        await asyncio.wait([asyncio.create_task(comparison.attempt(name, case, repeat))])
        trial = comparison.trials[0] if comparison.trials else None
        used = comparison.setups.get_used(trial.trace) if trial else []
        return TrialReport(
            trial,
            study.ended.result() if study.ended.done() else None,
            {
                role: recording.pop_changes()
                for role, recording in (recordings | {SETUP_ROLE: self._setup_recording}).items()
            },
            [(setup.trace, setup.seconds) for setup in used],
            study.models,
        )


_sessions: dict[str, _WorkerSession] = {}
_sessions_lock = threading.Lock()


def run_trial(token: str, payload: bytes, cell_sources: dict[str, Any], trial: bytes) -> bytes:
    """Run one trial, and return its pickled `TrialReport`.

    Args:
        token: The comparison's id, which is also the name of the driver's queue.
        payload: The pickled comparison and setup recording.
        cell_sources: The linecache entries of notebook cells.
        trial: The pickled arguments of `_WorkerSession.run_trial`.
    """
    secede()  # a trial mostly waits, so it should not hold one of the worker's threads
    with _sessions_lock:
        if token not in _sessions:
            _sessions[token] = _WorkerSession(token, payload, cell_sources)
        session = _sessions[token]
    report = asyncio.run_coroutine_threadsafe(
        session.run_trial(*pickle.loads(trial)), session.loop
    ).result()
    return bytes(cloudpickle.dumps(report))


def close_session(token: str) -> None:
    """Stop the event loop of the comparison `token` on this worker."""
    if session := _sessions.pop(token, None):
        session.loop.call_soon_threadsafe(session.is_closed.set)
