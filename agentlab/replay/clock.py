"""A trial's virtual clock, which skips the wait for a recorded reply.

Trials stay on the caller's event loop, so its locks, sessions and connections work in them. While
a trial runs, the loop's scheduling methods are wrapped to use that trial's clock. Other tasks see
no change, and the loop's previous attributes are restored afterwards.
"""

import asyncio
import heapq
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass
from functools import partial
from itertools import count
from time import monotonic
from typing import Any, NamedTuple

from agentlab import trial_context

_MAX_POLL_ITERATIONS = 1000  # loop iterations granted to a trial that polls without blocking
_BLOCKING_SECONDS = 0.01  # a callback that runs for longer blocks the other trials

# The clock that timers are scheduled on. It is None inside real work, whose timers are real.
_timer_clock: ContextVar["Clock | None"] = ContextVar("agentlab_timer_clock", default=None)
# The clock of the trial that the running code belongs to, also inside real work.
_owner_clock: ContextVar["Clock | None"] = ContextVar("agentlab_owner_clock", default=None)


class _Event(NamedTuple):
    order: float
    serial: int
    due: float
    is_cancelled: Callable[[], bool]
    fire: Callable[[], object]


@dataclass(eq=False)
class _Work:
    """Real work in progress, such as an HTTP request or a tool call."""

    pending_replays: int = 0  # recorded replies that it awaits, as a tool that calls a model does
    initial_lag: float = 0.0  # how far the clock was behind real time when it began


_current_work: ContextVar[_Work | None] = ContextVar("agentlab_work", default=None)
_executor_thread = threading.local()  # `.work` is the work that an executor's thread is doing


class Clock:
    """The time of one run.

    `loop_delay` is the number of seconds by which its elapsed time may be wrong, because other
    trials held the event loop.
    """

    def __init__(self) -> None:
        self.has_branched = False
        self.loop_delay = 0.0
        self._started = monotonic()
        self._offset_seconds = 0.0
        self._timers: list[_Event] = []
        self._replies: list[_Event] = []
        self._serial = count()
        self._active_work: set[_Work] = set()
        self._pause_count = 0
        self._paused_at = 0.0
        self._poll_iterations = 0
        self._has_ready_callbacks = False
        self._has_queued = False
        self._wakeup: asyncio.Handle | None = None
        self._empty_context = Context()
        self._call_soon: Callable[..., asyncio.Handle] = _call_soon_on_running_loop

    def time(self) -> float:
        """Return the virtual equivalent of `time.monotonic()`."""
        real_time = self._paused_at if self._pause_count else monotonic()
        return real_time + self._offset_seconds

    def get_elapsed(self) -> float:
        """Return the virtual seconds since the clock was created."""
        return self.time() - self._started

    def rewind(self, elapsed: float) -> None:
        """Set the clock back to `elapsed` seconds, if it is past them."""
        self._offset_seconds -= max(0.0, self.get_elapsed() - elapsed)

    async def skip(self, seconds: float, order: float) -> None:
        """Advance by `seconds` without waiting. Concurrent skips end by `order`, lowest first."""
        done = asyncio.get_running_loop().create_future()
        fire = partial(done.set_result, None)
        self._add_event(self._replies, order, self.time() + seconds, done.cancelled, fire)
        work = _current_work.get() or _Work()
        work.pending_replays += 1
        try:
            await done
        finally:
            work.pending_replays -= 1

    @contextmanager
    def working(self) -> Iterator[None]:
        """Mark real work: the clock does not skip, and the work's own timers are real."""
        work = _Work(initial_lag=self._get_lag())
        self._active_work.add(work)
        clock_token = _timer_clock.set(None)
        work_token = _current_work.set(work)
        try:
            yield
        finally:
            _timer_clock.reset(clock_token)
            _current_work.reset(work_token)
            self._finish_work(work)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the clock, for a wait that the variant did not cause."""
        if not self._pause_count:
            self._paused_at = monotonic()
        self._pause_count += 1
        with self.working():
            try:
                yield
            finally:
                self._pause_count -= 1
                if not self._pause_count:
                    self._offset_seconds -= monotonic() - self._paused_at
                    self._schedule_advance()

    @contextmanager
    def queued(self) -> Iterator[None]:
        """Stop the clock while the current work waits in a queue. The work begins afterwards."""
        self._has_queued = True
        with self.paused():
            yield
        if work := _current_work.get():
            work.initial_lag = self._get_lag()

    async def add_paused_time(self) -> None:
        """Add the time for which the current work ran while another branch paused the clock."""
        work = _current_work.get()
        if not (self._has_queued and work):
            return
        missing_seconds = self._get_lag() - work.initial_lag
        if missing_seconds > 1e-3:
            await self.skip(missing_seconds, self.get_elapsed() + missing_seconds)

    async def wait_for_event_order(self, ended: float, always: bool) -> None:
        """Resume after real work that `ended` at that time in the order that a replay will use.

        Timers that were due fire first, and branches resume one at a time. Without `always`, a
        run with no branch and no due timer resumes at once.
        """
        has_due_timer = self._timers and self._timers[0].due <= self._started + ended
        if always or self.has_branched or has_due_timer:
            await self.skip(ended - self.get_elapsed(), ended)

    def create_thread_context(self) -> AbstractContextManager[None]:
        """Return a context to enter on the loop while the calling thread only waits for it."""
        return self._run_for_thread(getattr(_executor_thread, "work", None) or _Work())

    @contextmanager
    def _run_for_thread(self, work: _Work) -> Iterator[None]:
        work.pending_replays += 1
        try:
            with self.running():
                yield
        finally:
            work.pending_replays -= 1

    @contextmanager
    def running(self) -> Iterator[None]:
        """Schedule the timers of this task, and of the tasks that it starts, on this clock."""
        with _install_hooks() as hooks:
            is_outermost = self not in hooks.clocks
            hooks.clocks.add(self)
            self._call_soon = hooks.real_call_soon  # The clock's own callbacks need no hook.
            timer_token = _timer_clock.set(self)
            owner_token = _owner_clock.set(self)
            try:
                yield
            finally:
                _timer_clock.reset(timer_token)
                _owner_clock.reset(owner_token)
                self._schedule_advance()
                if is_outermost:
                    hooks.clocks.discard(self)
                    self._call_soon = _call_soon_on_running_loop

    def _get_lag(self) -> float:
        return monotonic() - self.time()

    def _exclude_blocked_time(self, start: float, end: float) -> None:
        """Remove an interval of real time in which another trial blocked the event loop."""
        seconds = end - max(start, self._started)
        if self._pause_count or seconds <= 0:
            return
        self._offset_seconds -= seconds
        for work in self._active_work:
            work.initial_lag += seconds
        # Real I/O progressed meanwhile, by an unknown amount. A recorded reply did not.
        if self._active_work or not self._replies:
            self.loop_delay += seconds

    def _add_event(
        self,
        events: list[_Event],
        order: float,
        due: float,
        is_cancelled: Callable[[], bool],
        fire: Callable[[], object],
    ) -> None:
        heapq.heappush(events, _Event(order, next(self._serial), due, is_cancelled, fire))
        self._schedule_advance()

    def _finish_work(self, work: _Work, _future: object = None) -> None:
        self._active_work.discard(work)
        if self._pause_count:
            self._offset_seconds += 3e-6  # Work that ends during a pause needs an order too.
        if self._replies:
            self._schedule_advance()

    def _schedule_advance(self) -> None:
        if self._wakeup:
            self._wakeup.cancel()
        self._wakeup = self._call_soon(self._advance, context=self._empty_context)

    def _advance(self) -> None:
        """Fire the next event, skipping ahead to it if only recorded replies are awaited."""
        # A branch that is ready to run may start a call that ends before any known event.
        if self._has_ready_callbacks and self._poll_iterations < _MAX_POLL_ITERATIONS:
            self._has_ready_callbacks = False
            self._poll_iterations += 1
            self._schedule_advance()
            return
        self._poll_iterations = 0
        for events in (self._replies, self._timers):
            while events and events[0].is_cancelled():
                heapq.heappop(events)
        pending = [events for events in (self._replies, self._timers) if events]
        if self._pause_count or not pending:
            return
        events = min(pending, key=lambda events: events[0].due)
        delay = events[0].due - self.time()
        if delay > 0:
            if not self._replies or any(not work.pending_replays for work in self._active_work):
                loop = asyncio.get_running_loop()
                self._wakeup = loop.call_later(delay, self._advance, context=self._empty_context)
                return
            self._offset_seconds += delay
        self._schedule_advance()
        heapq.heappop(events).fire()


def _call_soon_on_running_loop(callback: Callable[[], None], context: Context) -> asyncio.Handle:
    return asyncio.get_running_loop().call_soon(callback, context=context)


class _VirtualTimerHandle(asyncio.TimerHandle):
    def cancel(self) -> None:
        # The loop does not hold this timer, so it is not notified.
        asyncio.Handle.cancel(self)


class _LoopHooks:
    """The wrappers of one event loop's methods, and the clocks that are running on it."""

    _METHOD_NAMES = ("time", "call_at", "call_later", "call_soon", "run_in_executor")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.user_count = 0
        self.monitor_count = 0
        self.clocks: set[Clock] = set()
        self._last_block_end = 0.0
        self._previous = {name: vars(loop).get(name) for name in self._METHOD_NAMES}
        self._real = {name: getattr(loop, name) for name in self._METHOD_NAMES}
        self.real_call_soon = loop.call_soon
        for name in self._METHOD_NAMES:
            setattr(loop, name, getattr(self, name))

    def restore(self) -> None:
        for name, previous in self._previous.items():
            if getattr(self.loop, name) != getattr(self, name):
                continue  # The host wrapped this hook meanwhile. It now only forwards calls.
            if previous is None:
                delattr(self.loop, name)
            else:
                setattr(self.loop, name, previous)

    def time(self) -> Any:
        clock = _timer_clock.get()
        return clock.time() if clock else self._real["time"]()

    def call_later(
        self, delay: float, callback: Any, *args: Any, context: Context | None = None
    ) -> Any:
        if clock := _timer_clock.get():
            return self.call_at(clock.time() + delay, callback, *args, context=context)
        return self._real["call_later"](delay, callback, *args, context=context)

    def call_at(
        self, when: float, callback: Any, *args: Any, context: Context | None = None
    ) -> Any:
        clock = _timer_clock.get()
        if not clock:
            return self._real["call_at"](when, callback, *args, context=context)
        if context is None:
            context = copy_context()
        handle = _VirtualTimerHandle(when, callback, args, self.loop, context)
        clock._has_ready_callbacks = True
        fire = partial(context.run, callback, *args)
        clock._add_event(clock._timers, when, when, handle.cancelled, fire)
        return handle

    def call_soon(self, callback: Any, *args: Any, context: Context | None = None) -> Any:
        clock = _timer_clock.get() if context is None else context.get(_timer_clock)
        if clock:
            clock._has_ready_callbacks = True
        if self.monitor_count and (context is None or len(context)):  # Ours have an empty context.
            now = monotonic()
            return self.real_call_soon(self._run_timed, now, callback, args, context=context)
        return self.real_call_soon(callback, *args, context=context)

    def _run_timed(self, scheduled: float, callback: Any, args: tuple[Any, ...]) -> None:
        start = monotonic()
        owner = _owner_clock.get()
        if owner and not owner._pause_count and scheduled > self._last_block_end:
            owner.loop_delay += start - scheduled
        callback(*args)
        end = monotonic()
        if end - start > _BLOCKING_SECONDS:
            self._last_block_end = end
            for clock in self.clocks - {owner, _owner_clock.get()}:
                clock._exclude_blocked_time(start, end)

    def run_in_executor(self, executor: Executor | None, function: Any, *args: Any) -> Any:
        clock = _timer_clock.get()
        trial = trial_context.current_context.get()
        work = _Work()
        if (clock or trial) and isinstance(executor, ThreadPoolExecutor | None):
            function = partial(_run_in_thread, work, trial, function)
        future = self._real["run_in_executor"](executor, function, *args)
        if clock:
            clock._active_work.add(work)
            future.add_done_callback(partial(clock._finish_work, work))
        return future


def _run_in_thread(
    work: _Work, trial: trial_context.TrialContext | None, function: Any, *args: Any
) -> Any:
    _executor_thread.work = work
    token = trial_context.current_context.set(trial)
    try:
        return function(*args)
    finally:
        trial_context.current_context.reset(token)


_hooks_by_loop: dict[asyncio.AbstractEventLoop, _LoopHooks] = {}


@contextmanager
def _install_hooks() -> Iterator[_LoopHooks]:
    loop = asyncio.get_running_loop()
    if loop not in _hooks_by_loop:
        _hooks_by_loop[loop] = _LoopHooks(loop)
    hooks = _hooks_by_loop[loop]
    hooks.user_count += 1
    try:
        yield hooks
    finally:
        hooks.user_count -= 1
        if not hooks.user_count:
            del _hooks_by_loop[loop]
            hooks.restore()


@contextmanager
def monitor_event_loop() -> Iterator[None]:
    """Time the loop's callbacks, so that blocking code in one trial is not another's latency."""
    with _install_hooks() as hooks:
        hooks.monitor_count += 1
        try:
            yield
        finally:
            hooks.monitor_count -= 1
