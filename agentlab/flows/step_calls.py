"""Calling a user's step function, with its run parameter, span and timeout."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from types import FunctionType
from typing import Any

from agentlab import threads
from agentlab.callables import takes_run
from agentlab.errors import TrialError
from agentlab.flows.snapshots import take_snapshot
from agentlab.plain import to_data, to_text
from agentlab.run import Run
from agentlab.run.budget import Budget
from agentlab.run.context import limit_run
from agentlab.tools.wrappers import get_function_name
from agentlab.trace import Span

Function = Callable[..., Any]
Caller = Callable[..., Awaitable[Any]]  # (run, *arguments)
_MAX_STATE_LENGTH = 600  # The maximum length of a state in an error message.


def create_caller(function: Function, *, keep_outcome: bool = False) -> Caller:
    """Return `function` as an async function that takes the run first.

    Args:
        function: A step, with or without a run parameter.
        keep_outcome: Make a wrapper such as `step(...)` return its `Outcome`, not only the value.
    """
    # `functools.wraps` copies attributes, so check that this one belongs to `function` itself.
    if keep_outcome and isinstance(function, FunctionType):
        owner, outcome_function = vars(function).get("outcome_function", (None, None))
        if owner is function:
            function = outcome_function
    if not callable(function):
        raise TypeError(f"A step must be a function, not {function!r}.")
    has_run_parameter = takes_run(function)

    async def call_step(run: Run, *args: Any, **keywords: Any) -> Any:
        args = (run, *args) if has_run_parameter else args
        if run.options.is_timed:
            return await threads.call_function(function, *args, **keywords)
        # A thread would cost several times what the rest of a transition does.
        result = function(*args, **keywords)
        return await result if hasattr(result, "__await__") else result

    return call_step


def is_step_open(run: Run, name: str) -> bool:
    """Return whether the current span of `run` is the step `name`."""
    return (
        run.options.span is not None
        and run.options.span.name == name
        and run.options.span.kind == "step"
    )


def open_named_step(run: Run, name: str, *inputs: Any) -> AbstractContextManager[Run]:
    """Open the step `name` of `run` with `inputs`, unless it is already the current span."""
    if is_step_open(run, name):
        return nullcontext(run)
    data = take_snapshot(run, inputs[0] if len(inputs) == 1 else inputs)
    return run.step(Span("step", name, input=data))


def copy_step_metadata(function: Function, wrapper: Function, *parts: Any) -> Function:
    """Give `wrapper` the name and types of `function`, and add `parts` to its fingerprint."""
    wrapper.__name__ = get_function_name(function)
    wrapper.__qualname__ = wrapper.__name__
    wrapper.__doc__ = function.__doc__
    vars(wrapper).update(wrapped_function=function, fingerprint_parts=(function, *parts))
    return wrapper


@asynccontextmanager
async def enforce_timeout(
    run: Run, seconds: float, describe_timeout: Callable[[], str]
) -> AsyncIterator[Run]:
    """Yield a view of `run` that raises `describe_timeout()` as a timeout after `seconds`."""
    # A separate meter stops any task that is still running after the timeout.
    timed_run = limit_run(run, Budget(), "")
    with run.state.use_clock():
        try:
            async with asyncio.timeout(seconds) as deadline:
                yield timed_run
        except TimeoutError:
            if not deadline.expired():
                raise
        expiry_time = deadline.when()
        if deadline.expired() or (expiry_time and asyncio.get_running_loop().time() > expiry_time):
            raise timed_run.meter.end(TrialError("timeout", describe_timeout()))


def format_state(data: Any) -> str:
    """Return `data` as truncated text for an error message."""
    text = to_text(to_data(data))
    return text if len(text) <= _MAX_STATE_LENGTH else f"{text[:_MAX_STATE_LENGTH]}…"


def require_positive(**numbers: float | None) -> None:
    """Raise ValueError unless each of `numbers` is None or greater than 0."""
    for name, number in numbers.items():
        if number is not None and not (isinstance(number, int | float) and number > 0):
            raise ValueError(f"{name} must be a number above zero, not {number!r}.")
