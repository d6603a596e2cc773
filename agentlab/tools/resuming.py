"""The job state that tool calls use to avoid repeating a write after a resume."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any, Protocol

from agentlab import threads
from agentlab.run import Run
from agentlab.tools.tool import Tool
from agentlab.trace import Span

_POLL_SECONDS = 0.02


class CallStore(Protocol):
    """Stores the outcomes of tools that take `run` and declare no risk."""

    identity: str | None
    # The journal was created under the first release's rules for call order and repeated writes.
    has_legacy_rules: bool

    async def call_once(
        self, run: Run, tool: Tool, span: Span, execute: Callable[[], Awaitable[Any]]
    ) -> Any:
        """Return the stored outcome of the call in `span`, or else that of `execute()`."""


current_store: ContextVar[CallStore | None] = ContextVar("agentlab_call_store", default=None)
_tool_threads: dict[threading.Thread, CallStore] = {}


def get_call_store(run: Run) -> CallStore | None:
    """Return the call store of the job that `run` belongs to, or None outside a job."""
    store = current_store.get()
    return store if store and store.identity == run.state.identity else None


def has_legacy_rules(run: Run) -> bool:
    """Return whether `run` resumes a journal that the first release created."""
    store = get_call_store(run)
    return store is not None and store.has_legacy_rules


async def call_tool_function(function: Callable[[], Any]) -> Any:
    """Call `function`. In a job, register its thread, which continues after a cancellation."""
    store = current_store.get()
    if store is None or threads.is_async(function):
        return await threads.call_function(function)

    def call_registered() -> Any:
        _tool_threads[threading.current_thread()] = store
        try:
            return function()
        finally:
            del _tool_threads[threading.current_thread()]

    return await threads.call_function(call_registered)


async def wait_for_abandoned_threads(run: Run, timeout: float | None) -> None:
    """Wait up to `timeout` seconds for tool threads of an earlier start of the same journal."""
    current = get_call_store(run)
    abandoned = [
        thread
        for thread, store in _tool_threads.copy().items()
        if store.identity == run.state.identity and store is not current
    ]
    waited_seconds = 0.0
    with run.state.clock.paused():
        while any(thread.is_alive() for thread in abandoned):
            if timeout is not None and waited_seconds >= timeout:
                return
            await asyncio.sleep(_POLL_SECONDS)
            waited_seconds += _POLL_SECONDS
