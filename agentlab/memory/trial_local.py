"""Trial-local state: a write is visible only to the trial that made it."""

import copy
import threading
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

from agentlab import trial_context
from agentlab.errors import UsageError

T = TypeVar("T")
# Locks are not attributes, so that a memory can be copied and pickled.
_locks: "WeakKeyDictionary[object, threading.RLock]" = WeakKeyDictionary()
# A pool starts its threads on demand, so those that a trial caused go on to serve other code.
_POOL_THREAD_PREFIXES = ("ThreadPoolExecutor", "asyncio_", "AnyIO", "Dask")


def may_belong_to_trial() -> bool:
    """Return whether the caller has no scope and is on a thread that a trial may be using."""
    thread = threading.current_thread()
    if trial_context.current_context.get() or thread is threading.main_thread():
        return False
    trials = trial_context.running_trials
    if loop_threads := list(trials.thread_by_trial.values()):
        return thread not in loop_threads
    return thread in trials.leftover_threads and not thread.name.startswith(_POOL_THREAD_PREFIXES)


def reject_unscoped_write() -> None:
    """Raise UsageError if a write by the caller could escape the isolation of a trial."""
    if may_belong_to_trial():
        raise UsageError(
            f"Thread {threading.current_thread().name!r} cannot write to a shared memory: it ran "
            "during a comparison and belongs to no trial. In a variant, use asyncio.to_thread or "
            "loop.run_in_executor. Otherwise, write from the thread that called compare."
        )


class TrialLocal(Generic[T]):
    """An immutable `value` that each trial can replace independently."""

    def __init__(self, value: T) -> None:
        self._value = value
        self._creator_trial = trial_context.get_isolated_context()
        self._creator_thread_id = threading.get_ident() if may_belong_to_trial() else None

    def _get_trial(self) -> trial_context.TrialContext | None:
        """Return the caller's trial. For a thread with no scope, the trial that created this."""
        if (
            self._creator_trial in trial_context.running_trials.thread_by_trial
            and may_belong_to_trial()
        ):
            return self._creator_trial
        return trial_context.get_isolated_context()

    @property
    def lock(self) -> "threading.RLock":
        """Hold this from `get` to `set`, so that no other thread's update is lost."""
        return _locks.setdefault(self, threading.RLock())

    def get(self) -> T:
        """Return the value set by the current trial, else by its setups, else the shared value."""
        trial = self._get_trial()
        for context in reversed([*trial.inherited, trial] if trial else []):
            if self in context.own:
                value: T = context.own[self]
                return value
        return self._value

    def set(self, value: T) -> None:
        """Set `value` for the current trial. Outside a trial, set the shared value."""
        if trial := self._get_trial():
            trial.own[self] = value
            trial.changed_others |= trial is not self._creator_trial
        else:
            if threading.get_ident() != self._creator_thread_id:
                reject_unscoped_write()
            self._value = value

    def __deepcopy__(self, memo: dict[int, Any]) -> "TrialLocal[T]":
        return TrialLocal(copy.deepcopy(self.get(), memo))
