"""The trial or job that is running, for code that receives no run, such as memories."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet


@dataclass(eq=False)
class TrialContext:
    """The state of one trial, job, shared setup or shadow.

    Args:
        isolated: Whether writes to memories and workspaces stay in `own` and are then discarded.
        inherited: The contexts whose writes are also visible.
        own: This context's private copy of each object that it has written to.
        changed_others: Whether it wrote to an object that existed before it.
        run: The `Run`, while its variant is executing.
        loop: The event loop of `run`.
        coroutines: The coroutines and call sites that `threads.must_await` registered.
    """

    isolated: bool
    inherited: list["TrialContext"] = field(default_factory=list)
    own: dict[Any, Any] = field(default_factory=dict)
    changed_others: bool = False
    run: Any = None
    loop: Any = None
    coroutines: list[tuple[Any, Any]] = field(default_factory=list)


current_context: ContextVar[TrialContext | None] = ContextVar("agentlab_trial", default=None)


@contextmanager
def enter_context(context: TrialContext) -> Iterator[TrialContext]:
    """Make `context` the current context for the enclosed block."""
    token = current_context.set(context)
    try:
        yield context
    finally:
        current_context.reset(token)


def get_isolated_context() -> TrialContext | None:
    """Return the current context if it is isolated."""
    context = current_context.get()
    return context if context and context.isolated else None


class _RunningTrials:
    """The trials in progress in this process, for code on a thread that has no context."""

    def __init__(self) -> None:
        self.thread_by_trial: dict[TrialContext, threading.Thread] = {}
        self.leftover_threads: WeakSet[threading.Thread] = WeakSet()  # started during a trial
        self._initial_threads: list[threading.Thread] = []
        self._lock = threading.Lock()

    @contextmanager
    def track(self, trial: TrialContext) -> Iterator[None]:
        with self._lock:
            if not self.thread_by_trial:
                self._initial_threads = threading.enumerate()
            self.thread_by_trial[trial] = threading.current_thread()
        try:
            yield
        finally:
            with self._lock:
                if len(self.thread_by_trial) == 1:
                    self.leftover_threads |= set(threading.enumerate()) - set(self._initial_threads)
                del self.thread_by_trial[trial]

    def is_new_thread(self) -> bool:
        """Return whether the current thread started while trials ran, and runs none itself."""
        if not self.thread_by_trial:
            return False
        with self._lock:
            known_threads = [*self._initial_threads, *self.thread_by_trial.values()]
        return threading.current_thread() not in known_threads


running_trials = _RunningTrials()
