"""The driver, which submits trials to Dask and makes their model calls."""

import asyncio
import copy
import pickle
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any
from uuid import uuid4

from distributed import Client, KilledWorker

from agentlab.cases.case import Case
from agentlab.errors import StudyError, TrialError, describe_error
from agentlab.models.model import Model
from agentlab.replay.clock import Clock
from agentlab.replay.recording import Row, RowKey
from agentlab.results.data import Trial
from agentlab.run.effects import measure_span
from agentlab.run.study import release_models
from agentlab.study.dask import worker
from agentlab.study.dask.channel import MessageChannel, Serializer
from agentlab.study.recordings import SETUP_ROLE, Role
from agentlab.study.runner import Attempt, Comparison
from agentlab.trace import Span, Trace

_TrialKey = tuple[Role, str, int]  # role, case, repeat


@dataclass
class _PendingCall:
    """A model call. A trial that restarts after losing its worker gets the same reply."""

    admitted: asyncio.Event
    task: asyncio.Task[tuple[Span, Exception | None]]


class Driver:
    """A context manager that returns a function to run a trial of `comparison` on `client`."""

    def __init__(self, comparison: Comparison, client: object) -> None:
        if not isinstance(client, Client):
            raise TypeError(f"executor must be a dask.distributed Client, not {client!r}.")
        self._comparison = comparison
        self._study = comparison.study
        self._client: Any = client  # Dask has no type annotations.
        self._token = f"agentlab-{uuid4().hex}"
        self._channel = MessageChannel(client)
        self._serializer = Serializer()
        # A trial's entries are dropped when its report arrives.
        self._pending_calls: dict[_TrialKey, dict[RowKey, _PendingCall]] = defaultdict(dict)
        self._values: dict[_TrialKey, dict[RowKey, Row]] = defaultdict(dict)
        self._call_tasks: set[asyncio.Task[Any]] = set()
        self._reply_tasks: dict[str, asyncio.Task[None]] = {}
        self._running_trials: dict[tuple[str, str, int], Trial] = {}
        self._submitted_count = 0
        self._rows: dict[_TrialKey, dict[RowKey, Row]] = defaultdict(dict)
        for role, recording in comparison.recordings.files.items():
            for key, row in recording.rows.items():
                self._rows[role, row.case, row.repeat][key] = row

    async def __aenter__(self) -> Attempt:
        comparison = self._comparison
        setup_recording = comparison.recordings.get_recording(SETUP_ROLE)
        worker_copy = copy.copy(comparison)
        vars(worker_copy).update(study=None, setups=None, trials=[], executor=None)
        worker_copy.setup = replace(comparison.setup, cases=[])
        worker_copy.recordings = copy.copy(comparison.recordings)
        worker_copy.recordings.files = {}
        worker_copy.recordings.setup = worker_copy.setup
        worker_copy.recordings.digest_cache = {}
        worker_copy.recordings.orphans = {
            role: pool
            for role, pool in worker_copy.recordings.orphans.items()
            if role == SETUP_ROLE
        }
        payload = self._serialize(
            (worker_copy, (setup_recording.path, setup_recording.header, setup_recording.rows))
        )
        # Dask recomputes a task's result, unlike scattered data, if its worker is lost.
        self._payload = self._client.submit(bytes, payload, pure=False)
        # The scheduler may take graphs in any order, and cancels one whose input it has not seen.
        await self._channel.call_client(self._payload.exception)
        self._workers = list(await self._channel.call_client(self._client.nthreads))
        self._receiver = asyncio.create_task(self._receive_messages())
        return self._run_trial

    async def __aexit__(self, *_: object) -> None:
        tasks: list[asyncio.Task[Any]] = [self._receiver, *self._reply_tasks.values()]
        tasks += self._call_tasks
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        self._comparison.trials += self._running_trials.values()  # stopped, with their cost so far
        await release_models(self._serializer.models)
        with suppress(Exception):  # The cluster may be closed.
            await self._channel.call_client(
                self._client.run, worker.close_session, self._token, on_error="ignore"
            )
            await self._channel.close()

    def _serialize(self, value: object) -> bytes:
        try:
            return self._serializer.serialize(value)
        except (TypeError, pickle.PicklingError) as error:
            raise TypeError(
                f"The variants, graders, world and cases have to go to the workers: {error}. "
                "Open connections and files inside the variant or its world."
            ) from None

    async def _run_trial(self, name: str, case: Case, repeat: int) -> None:
        try:
            await self._submit_trial(name, case, repeat)
        except Exception as error:
            self._end_study(error)

    async def _submit_trial(self, name: str, case: Case, repeat: int) -> None:
        comparison = self._comparison
        trial_id = (name, case.id, repeat)
        snapshots = {
            role: (recording.path, recording.header, self._rows[role, case.id, repeat])
            for role, recording in comparison.recordings.files.items()
            if role[0] == name
        }
        case_digest = comparison.recordings.case_digests[case.id]
        orphans = {
            role: pool.reserve_trial(snapshots[role][0], case.id, case_digest, repeat)
            for role, pool in comparison.recordings.orphans.items()
            if role in snapshots
        }
        arguments = self._serialize((name, case, repeat, snapshots, orphans))
        self._running_trials[trial_id] = Trial(*trial_id, Trace("/".join(map(str, trial_id))))
        # Assign round-robin: Dask counts a seceded task as no load, and would use one worker.
        self._submitted_count += 1
        address = (
            self._workers[self._submitted_count % len(self._workers)] if self._workers else None
        )
        future = self._client.submit(
            worker.run_trial,
            self._token,
            self._payload,
            self._serializer.cell_sources,
            arguments,
            pure=False,
            workers=address,
            allow_other_workers=bool(address),
        )
        try:
            self._merge_report(pickle.loads(await self._channel.call_client(future.result)))
        except KilledWorker:
            raise StudyError(f"Workers kept dying while {name} ran on {case.id!r}.") from None
        finally:
            future.release()
        del self._running_trials[trial_id]
        for role in snapshots:
            self._values.pop((role, case.id, repeat), None)
            for pending in self._pending_calls.pop((role, case.id, repeat), {}).values():
                pending.task.cancel()  # a late reply must not replace the trial's own row

    def _merge_report(self, report: worker.TrialReport) -> None:
        comparison = self._comparison
        for role, changes in report.recordings.items():
            recording = comparison.recordings.files[role]
            for row in changes.added:
                appended = recording.rows.get(row.key)
                trial_key = (role, row.case, row.repeat)
                was_relayed = any(
                    row.key in table.get(trial_key, ())
                    for table in (self._pending_calls, self._values)
                )
                if was_relayed and appended and appended.status == row.status:
                    recording.update(row)  # only its timing differs
                else:
                    recording.add(row)
            recording.used |= changes.used
            recording.preserved_trials |= changes.preserved_trials
        for name, model in report.models.items():
            self._study.models.setdefault(name, self._serializer.resolve_model(model))
        if trial := report.trial:
            for share, setup in zip(trial.trace.shares, report.setups, strict=True):
                share.setup = comparison.setups.add_remote(*setup)
            comparison.trials.append(trial)
            comparison.finished += trial.latency is not None
        if report.error:
            self._study.end(report.error)

    async def _receive_messages(self) -> None:
        try:
            async for data in self._channel.iter_messages(self._token):
                message: worker.WorkerMessage = pickle.loads(data)
                if message.row is None:
                    if reply_task := self._reply_tasks.get(message.id):
                        reply_task.cancel()
                elif self._is_late(message.role, message.row):
                    continue
                elif message.model:
                    task = asyncio.create_task(
                        self._serve_call(message, message.row, message.model)
                    )
                    self._reply_tasks[message.id] = task
                    task.add_done_callback(partial(self._reply_tasks.pop, message.id))
                else:
                    await self._synchronize_value(message, message.row)
        except Exception as error:
            self._end_study(error)

    def _is_late(self, role: Role, row: Row) -> bool:
        """Return whether the report of the trial that sent `row` has already arrived."""
        return role != SETUP_ROLE and (role[0], row.case, row.repeat) not in self._running_trials

    def _end_study(self, error: Exception) -> None:
        if self._client.status != "running" or isinstance(error, OSError):
            error = StudyError(f"The cluster was lost: {describe_error(error)}")
        self._study.end(error)

    async def _send_reply(self, message: worker.WorkerMessage, value: object) -> None:
        await self._channel.send(message.reply_to, pickle.dumps((message.id, value)))

    async def _synchronize_value(self, message: worker.WorkerMessage, row: Row) -> None:
        """Reply with the first value that any worker sent for the key of `row`."""
        first_row = self._values[message.role, row.case, row.repeat].setdefault(row.key, row)
        if first_row is row:
            self._comparison.recordings.files[message.role].add(row)
        await self._send_reply(message, first_row.output)

    async def _serve_call(self, message: worker.WorkerMessage, draft: Row, model: Model) -> None:
        """Reply twice: with None when the call is admitted, and then with its result."""
        if self._is_late(message.role, draft):
            return
        pending_calls = self._pending_calls[message.role, draft.case, draft.repeat]
        pending = pending_calls.get(draft.key)
        if not pending or pending.task.cancelled():
            admitted = asyncio.Event()
            model = self._serializer.resolve_model(model)
            task = asyncio.create_task(self._call_model(message, draft, model, admitted))
            self._call_tasks.add(task)
            task.add_done_callback(self._call_tasks.discard)
            pending = _PendingCall(admitted, task)
            pending_calls[draft.key] = pending
        try:
            await pending.admitted.wait()
            await self._send_reply(message, None)
            await self._send_reply(message, await pending.task)
        except asyncio.CancelledError:
            pending.task.cancel()
            raise
        except Exception as error:
            self._end_study(error)

    async def _call_model(
        self, message: worker.WorkerMessage, draft: Row, model: Model, admitted: asyncio.Event
    ) -> tuple[Span, Exception | None]:
        span = Span("model", "call", model=model.name, messages=message.request["messages"])
        clock = Clock()
        failure = None

        @contextmanager
        def exclude_queue_time() -> Iterator[None]:
            with clock.paused():
                yield
            admitted.set()

        try:
            self._comparison.recordings.files[message.role].open()
            await self._study.admit(model)
            span.at = datetime.now(UTC)
            if not model.rate_limiter.is_active:
                admitted.set()
            with measure_span(clock, span):
                span.output = await self._study.call(
                    model, message.request, span, exclude_queue_time
                )
        except TrialError as error:
            failure = error
        finally:
            admitted.set()
            self._study.charge(model, span)
        if span.usage or not failure:
            self._save_call(message.role, draft, span)
        return replace(span, messages=[]), failure

    def _save_call(self, role: Role, draft: Row, span: Span) -> None:
        """Store the billed call `span` now, since the report of its trial may never arrive."""
        trial_span = replace(span, at=draft.at, start=draft.ended, waited=0.0)
        self._comparison.recordings.files[role].add(Row.from_span(trial_span, **dict(draft)))
        trial = self._running_trials.get((role[0], draft.case, draft.repeat))
        if trial and role[1] == "variant":
            trial.trace.spans.append(span)
