"""Calling users' functions, plain or async, without blocking the event loop."""

import asyncio
import inspect
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from functools import partial, wraps
from typing import Any, TypeVar, cast

from agentlab import trial_context
from agentlab.errors import UsageError

AsyncFunction = TypeVar("AsyncFunction", bound=Callable[..., Coroutine[Any, Any, Any]])


async def call_function(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Return `function(*args, **kwargs)`. A plain function runs in a new thread."""
    if is_async(function):
        return await await_if_needed(await function(*args, **kwargs))
    future: Future[Any] = Future()
    trial = trial_context.current_context.get()

    def run_function() -> None:
        trial_context.current_context.set(trial)
        if not future.set_running_or_notify_cancel():
            return
        try:
            future.set_result(function(*args, **kwargs))
        except (StopIteration, SystemExit) as error:  # asyncio would hang or exit on these
            future.set_exception(RuntimeError(repr(error)))
        except BaseException as error:
            future.set_exception(error)

    # A daemon thread, because a function that never returns must not keep the process alive.
    threading.Thread(target=run_function, daemon=True).start()
    return await await_if_needed(await asyncio.wrap_future(future))


def is_async(function: Callable[..., Any]) -> bool:
    """Return whether calling `function` only creates a coroutine."""
    while isinstance(function, partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or hasattr(function, "_must_await")


async def await_if_needed(value: Any) -> Any:
    """Return `value`, after awaiting it if it is awaitable."""
    return await value if inspect.isawaitable(value) else value


def must_await(function: AsyncFunction) -> AsyncFunction:
    """Register each coroutine that `function` returns in a trial, for `check_awaited`."""

    @wraps(function)
    def create_coroutine(*args: Any, **kwargs: Any) -> Any:
        coroutine = function(*args, **kwargs)
        trial = trial_context.current_context.get()
        frame = inspect.currentframe()
        if trial and trial.run and frame and (caller := frame.f_back):
            trial.coroutines.append((coroutine, (caller.f_code, caller.f_lasti)))
        return coroutine

    vars(create_coroutine)["_must_await"] = True
    return cast(AsyncFunction, create_coroutine)


async def check_awaited(trial: trial_context.TrialContext) -> None:
    """Raise UsageError if a call site in `trial` had none of its coroutines awaited."""
    registered = trial.coroutines
    trial.coroutines = []
    if not any(_is_unstarted(coroutine) for coroutine, _ in registered):
        return
    await asyncio.sleep(0)  # A task that was just created has not started its coroutine yet.
    awaited_sites = {site for coroutine, site in registered if not _is_unstarted(coroutine)}
    for coroutine, site in registered:
        if site not in awaited_sites:
            coroutine.close()
            name = coroutine.__qualname__.replace("Run.", "run.")
            raise UsageError(
                f"{site[0].co_name} calls {name}(...) without awaiting it. Write: await {name}(...)"
            )


def _is_unstarted(coroutine: Coroutine[Any, Any, Any]) -> bool:
    return inspect.getcoroutinestate(coroutine) == inspect.CORO_CREATED
