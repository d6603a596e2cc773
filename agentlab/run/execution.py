"""Calling a variant on its run's clock, within its time."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from agentlab import threads, trial_context
from agentlab.run.run import Run

Variant = Callable[[Run, Any], Any]


async def execute_variant(variant: Variant, run: Run, variant_input: Any) -> Any:
    """Return `variant(run, variant_input)`, on the clock of `run` and within its budget."""
    context = trial_context.current_context.get() or trial_context.TrialContext(isolated=False)
    with run.state.clock.running(), trial_context.enter_context(context):
        context.run = run
        context.loop = asyncio.get_running_loop()
        try:
            output = await run_within_budget(
                run, lambda: threads.call_function(variant, run, variant_input)
            )
        except (TypeError, AttributeError, ValueError):  # typical of a coroutine used as a value
            await threads.check_awaited(context)
            raise
        finally:
            context.run = None
        await threads.check_awaited(context)
        return output


async def run_within_budget(run: Run, work: Callable[[], Awaitable[Any]]) -> Any:
    """Return `await work()`. If `run` reached a limit, raise it, even if `work` caught it."""
    try:
        async with asyncio.timeout(None) as deadline:
            with _expire_after_budget(run, deadline):
                output = await work()
    except TimeoutError:
        if not deadline.expired():
            raise
    except SystemExit as error:
        raise RuntimeError(repr(error)) from error
    except asyncio.CancelledError as error:
        if run.state.is_stopped or ((task := asyncio.current_task()) and task.cancelling()):
            raise
        cause = RuntimeError("The variant awaited a task that was cancelled.")
        raise run.meter.reached or cause from error
    except ExceptionGroup as group:  # A TaskGroup wraps the error that has the status.
        raise get_first_error(group) from None
    except Exception as error:
        if original := run.meter.reached or _unwrap_client_error(error):
            raise original from None
        raise
    run.meter.check("timeout", "seconds", deadline.expired())
    if run.meter.reached:
        raise run.meter.reached
    return output


@contextmanager
def _expire_after_budget(run: Run, deadline: asyncio.Timeout) -> Iterator[None]:
    """Expire `deadline` after the budget's seconds, not counting failed attempts of requests."""
    loop = asyncio.get_running_loop()
    due = run.state.measure_latency() + run.meter.budget.seconds

    timer: asyncio.TimerHandle

    def check_remaining_time() -> None:
        nonlocal timer
        remaining = due - run.state.measure_latency()
        if remaining > 1e-4:
            timer = loop.call_later(remaining, check_remaining_time)
        else:
            deadline.reschedule(loop.time())

    timer = loop.call_later(run.meter.budget.seconds, check_remaining_time)
    try:
        yield
    finally:
        timer.cancel()


def _unwrap_client_error(error: BaseException) -> Exception | None:
    """Return the TrialError of `run.client()` that a framework wrapped in `error`, if any."""
    for _ in range(10):
        extensions = getattr(getattr(error, "response", None), "extensions", None)
        if isinstance(extensions, dict) and "agentlab" in extensions:
            return extensions["agentlab"]  # type: ignore[no-any-return]
        error = error.__cause__ or error
    return None


def get_first_error(error: Exception) -> Exception:
    """Return `error`, or the first exception inside it if it is a group."""
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    return error
