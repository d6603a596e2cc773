"""The primitive under every model call, tool call, question and recorded value.

An effect checks the budget, opens a span, and then either replays a stored result or does the
work and stores its result.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

from agentlab.errors import ReplayMiss, StudyError, TrialError, describe_error, get_error_status
from agentlab.replay.clock import Clock
from agentlab.replay.interface import Request
from agentlab.replay.recording import Row
from agentlab.run.context import RunContext, has_ended
from agentlab.trace import Span, Trace

Work = Callable[[Span], Awaitable[Any]]

_CANCEL_MARGIN_SECONDS = 0.1  # by which a replayed timeout may be later than the recorded one
# The effect whose work is running, if its result will be stored.
_stored_effect: ContextVar[tuple[Trace, Span] | None] = ContextVar("agentlab_stored", default=None)


async def execute_effect(
    run: RunContext, span: Span, work: Work, store: bool = True, producer: object = None
) -> Any:
    """Return the output of `span`, from a stored result or from `await work(span)`.

    Args:
        store: Whether a rerun reuses the result. A job's journal stores every result.
        producer: The Model, Tool or `(function, args)` that the result depends on.
    """
    state = run.state
    admit_effect(run)
    task = asyncio.current_task()
    state.active_tasks.add(task)
    state.clock.has_branched |= len(state.active_tasks) > 1
    try:
        request = row = None
        if state.cursor:
            request = state.cursor.create_request(span, store or state.is_journaled, producer)
            row = state.cursor.find_result(request)
        if not (row and await _replay_result(run, row, span)):
            try:
                await _execute_work(run, request, span, work)
            except TrialError:
                await _wait_for_event_order(run, request, span)
                raise
            await _wait_for_event_order(run, request, span)
    except StudyError as error:
        if state.study is None:
            raise
        # Cancel the trial, so that no `except Exception` can turn this error into a fallback.
        state.study.end(error)
        await asyncio.shield(state.study.ended)
        raise asyncio.CancelledError from None
    finally:
        state.active_tasks.discard(task)
        if span.at:
            span.log(state.trace.task_id)
    return span.output


def admit_effect(run: RunContext) -> None:
    """Count one step against the budget, or raise if `run` may not start an effect."""
    if has_ended(run):
        raise asyncio.CancelledError
    stored = _stored_effect.get()
    if stored and stored[0] is run.state.trace:
        # A replay would skip the outer function, and with it this effect and its cost.
        raise TypeError(
            f"The result of {stored[1].name} is stored, so it cannot use the run. "
            "A tool that needs the run takes it as a parameter named `run`."
        )
    run.options.meter.admit_step()


def can_record(run: RunContext) -> bool:
    """Return False inside work whose own result is stored, since a replay skips that work."""
    stored = _stored_effect.get()
    return not (stored and stored[0] is run.state.trace)


def check_deadline(run: RunContext) -> None:
    """Raise if the time of `run` has passed. For code that may never let a timer fire."""
    has_deadline = run.state.study is not None or _has_standalone_deadline(run)
    seconds = run.options.budget.seconds
    if run.state.has_timed_out or (
        has_deadline
        and run.state.clock.get_elapsed() > seconds
        and run.state.measure_latency() > seconds
    ):
        raise _create_timeout_error(run)


def _has_standalone_deadline(run: RunContext) -> bool:
    # The default does not apply, since a standalone run in a notebook may be idle for hours.
    return run.state.study is None and "seconds" in run.options.budget.model_fields_set


def _create_timeout_error(run: RunContext) -> TrialError:
    return TrialError("timeout", f"The run reached Budget(seconds={run.options.budget.seconds}).")


@contextmanager
def open_span(run: RunContext, span: Span) -> Iterator[None]:
    """Add `span` to the trace, and set its times and status from the enclosed block."""
    parent = run.options.span
    span.id = next(run.state.span_ids)
    span.parent = parent.id if parent else None
    run.state.trace.spans.append(span)
    try:
        with measure_span(run.state.clock, span):
            yield
    except asyncio.CancelledError:
        if run.state.measure_latency() >= run.options.budget.seconds - 1e-4:
            span.error = "The run's time ran out."
        raise


@contextmanager
def measure_span(clock: Clock, span: Span) -> Iterator[None]:
    """Set the times of `span` from `clock`, and its status from the enclosed block."""
    span.start = round(clock.get_elapsed(), 6)
    span.status = "running"
    initial_delay = clock.loop_delay
    try:
        yield
        span.status = "ok"
    except asyncio.CancelledError:
        span.status = "cancelled"
        raise
    except Exception as error:
        span.status = get_error_status(error)
        span.error = describe_error(error)
        if isinstance(error, TrialError):
            span.error_details = error.details
        raise
    finally:
        if span.live and span.at:
            span.loop_delay = round(clock.loop_delay - initial_delay, 2) or None
        span.waited = round(span.waited, 6)
        span.seconds = round(max(0.0, clock.get_elapsed() - span.start - span.waited), 6)


async def _replay_result(run: RunContext, row: Row, span: Span) -> bool:
    """Fill in `span` from `row`. Return False if the work must be done after all."""
    clock = run.state.clock
    seconds = row.waited + row.seconds
    order = row.ended
    was_cancelled = row.status == "cancelled"
    if was_cancelled:  # Wait for the same timeout or competing branch to cancel it again.
        seconds = max(seconds, row.ended - clock.get_elapsed()) + _CANCEL_MARGIN_SECONDS
        order += _CANCEL_MARGIN_SECONDS
    span.live = False
    span.at = row.at
    span.waited = row.waited
    span.retries = row.retries
    span.sent = row.sent
    try:
        with open_span(run, span):
            await clock.skip(seconds, order)
    except asyncio.CancelledError:
        if was_cancelled:
            span.usage = row.usage  # Its reply may have arrived just before the cancellation.
        raise
    if was_cancelled:
        _discard_replayed_span(run, span)
        return False
    span.seconds = row.seconds
    span.usage = row.usage
    span.output = row.output
    span.status = row.status
    span.error = row.error
    span.error_details = row.error_details
    span.loop_delay = row.loop_delay
    clock.loop_delay += row.loop_delay or 0.0
    if row.status != "ok":
        raise TrialError(row.status, row.error or row.status, row.error_details)
    return True


def _discard_replayed_span(run: RunContext, span: Span) -> None:
    """Undo the replay of a cancelled effect that nothing cancelled this time."""
    spans = run.state.trace.spans
    spans.remove(span)
    end_times = [other.start + other.waited + other.seconds for other in spans]
    run.state.clock.rewind(max([span.start, *end_times]))  # The new attempt gets its full time.
    span.live = True
    span.sent = True
    span.waited = 0.0
    if span.kind == "model":
        span.retries = 0


async def _execute_work(run: RunContext, request: Request | None, span: Span, work: Work) -> None:
    state = run.state
    cursor = state.cursor
    if cursor and request:
        await cursor.prepare_execution(request, span, state.clock)
    if span.kind == "model":
        await _connect_model(run, request, span)
    deadline = None
    if _has_standalone_deadline(run) and span.kind != "human":
        check_deadline(run)
        deadline = run.options.budget.seconds - state.clock.get_elapsed()
    span.at = datetime.now(UTC)
    token = _stored_effect.set((state.trace, span) if request and request.stored else None)
    # The time that a person takes is neither latency nor a reason for a timeout.
    timing = state.clock.paused() if span.kind == "human" else state.clock.working()
    try:
        with open_span(run, span), timing:
            if cursor and request:
                cursor.mark_started(request, span)
            if deadline is None:
                span.output = await work(span)
            else:
                async with asyncio.timeout(deadline) as timeout:
                    span.output = await work(span)
            if cursor and request:
                await cursor.synchronize_result(request, span, state.clock)
            # A job's clock may be paused for days, and a question is itself a pause.
            if not state.is_journaled and span.kind != "human":
                await state.clock.add_paused_time()
    except TimeoutError:
        if deadline is not None and timeout.expired():
            state.has_timed_out = True
            span.status = "cancelled"  # as when the time of a trial runs out
            raise _create_timeout_error(run) from None
        raise
    except StudyError:
        state.trace.spans.remove(span)
        request = None
        raise
    finally:
        _stored_effect.reset(token)
        was_interrupted = span.status == "cancelled" and state.is_stopped
        if cursor and request and not was_interrupted:
            cursor.save_result(request, span)


async def _connect_model(run: RunContext, request: Request | None, span: Span) -> None:
    if os.environ.get("AGENTLAB_MODE") == "replay":  # This also applies outside a comparison.
        raise ReplayMiss("AGENTLAB_MODE is replay, and this call is in no recording.")
    state = run.state
    model = run.options.model
    try:
        with nullcontext() if model.is_connected else state.clock.paused():
            await (state.study.admit(model) if state.study else model.get_endpoint())
    except asyncio.CancelledError:
        if state.cursor and request and not state.is_stopped:  # A replay will reach this call too.
            span.at = datetime.now(UTC)
            span.sent = False
            with suppress(asyncio.CancelledError), open_span(run, span):
                raise
            state.cursor.save_result(request, span)
        raise


async def _wait_for_event_order(run: RunContext, request: Request | None, span: Span) -> None:
    """Resume concurrent effects in completion order, to match replay."""
    state = run.state
    if not (state.cursor and request) or state.is_journaled:
        return
    ended = span.start + span.waited + span.seconds
    try:
        # A value may never have yielded, so its competing branches may not have started.
        await state.clock.wait_for_event_order(ended, always=span.kind == "value")
    except asyncio.CancelledError:
        if span.kind == "model" and not state.is_stopped:  # It is paid for, but came too late.
            span.status = "cancelled"
            span.error = None
            state.cursor.save_result(request, span)
        raise
