"""What a `Run` is made of: one shared state, and immutable options for each view of it."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple, Self, TypeVar

from agentlab.models.model import Model
from agentlab.replay.clock import Clock
from agentlab.replay.interface import ReplayCursor
from agentlab.run.budget import Budget, Meter
from agentlab.run.questions import Person, ScriptedPerson
from agentlab.run.study import Study
from agentlab.trace import Message, Span, Trace

_UNLIMITED = Budget(**dict.fromkeys(Budget.model_fields, 2**53))
_CANCEL_TIMEOUT_SECONDS = 5

ContextType = TypeVar("ContextType", bound="RunContext")


@dataclass(eq=False, slots=True)
class RunState:
    """The mutable state that all views of one run share.

    Args:
        identity: The seed of the run's idempotency keys. A resumed job keeps its first one.
        default_model: The model that the run was created with.
        person: Answers `run.human` and `run.reply_to_user`.
        cursor: Finds and stores results. A standalone run has none.
        study: The comparison or job that the run belongs to. A standalone run has none.
    """

    identity: str
    trace: Trace
    default_model: Model
    person: Person | ScriptedPerson
    world: Any
    cursor: ReplayCursor | None = None
    study: Study | None = None
    clock: Clock = field(default_factory=Clock)
    span_ids: Iterator[int] = field(default_factory=count)
    idempotency_keys: set[str] = field(default_factory=set)  # those that are in use
    active_tasks: set[asyncio.Task[Any] | None] = field(default_factory=set)  # inside an effect
    deferred_calls: list[Callable[[], Awaitable[None]]] = field(default_factory=list)
    user_messages: list[Message] = field(default_factory=list)  # tasks of loops with a history
    is_closed: bool = False
    has_timed_out: bool = False

    @property
    def loop(self) -> asyncio.AbstractEventLoop | None:
        """The event loop that the run's effects must use, or None for a standalone run."""
        return self.study.ended.get_loop() if self.study else None

    @property
    def is_stopped(self) -> bool:
        """Whether the comparison or job that the run belongs to has ended."""
        return bool(self.study and self.study.ended.done())

    @property
    def is_journaled(self) -> bool:
        """Whether every result is stored, as in a job, rather than only those that are paid for."""
        return bool(self.cursor and self.cursor.stores_everything)

    def measure_latency(self) -> float:
        """Return the seconds so far, without those in which the run only waited to retry."""
        return round(self.clock.get_elapsed() - self.trace.get_idle_seconds(), 6)

    def use_clock(self) -> AbstractContextManager[None]:
        """Schedule timers on the run's clock. In a study they already are."""
        return nullcontext() if self.study else self.clock.running()

    async def defer_call(self, call: Callable[[], Awaitable[None]]) -> None:
        """Run `call` after the variant has ended, or at once in a standalone run."""
        if self.study:
            self.deferred_calls.append(call)
        else:
            with self.clock.paused():
                await call()

    async def run_deferred_calls(self) -> None:
        while self.deferred_calls:
            await self.deferred_calls.pop(0)()

    async def close(self) -> None:
        """Cancel the effects that the variant left running, so that none goes unbilled."""
        self.is_closed = True
        cancelled = [task for task in self.active_tasks if task and task.cancel()]
        if cancelled:
            await asyncio.wait(cancelled, timeout=_CANCEL_TIMEOUT_SECONDS)


class RunOptions(NamedTuple):
    """What can differ between views of one run."""

    model: Model
    model_name: str  # in traces and recordings
    budget: Budget
    meter: Meter
    settings: Mapping[str, Any] = {}  # request fields
    labels: Mapping[str, Any] = {}  # request fields that are not part of a recording key
    span: Span | None = None  # the parent of new spans
    tool_scope: frozenset[str] | None = None  # the only tools that may be called
    is_shadow: bool = False  # only read-only tools are executed
    is_setup: bool = False
    is_timed: bool = False  # a step's time limit applies, so nothing may block the event loop
    step_policy: Any = None  # a `loops.step_policy.StepPolicy`, which proposes steps of `react`


class RunContext:
    """A view of a run, which is all that the runtime's internals need of it."""

    def __init__(self, state: RunState, options: RunOptions) -> None:
        self.state = state
        self.options = options

    @classmethod
    def from_state(cls, state: RunState, options: RunOptions) -> Self:
        """Return a view of `state` with `options`. For agentlab's own use."""
        view = cls.__new__(cls)
        RunContext.__init__(view, state, options)
        return view

    def with_options(self, **changes: Any) -> Self:
        """Return a view with `changes` to its `RunOptions`. For agentlab's own use."""
        return self.from_state(self.state, self.options._replace(**changes))


def has_ended(run: RunContext) -> bool:
    """Return whether `run` may start no further effect."""
    state = run.state
    return state.is_closed or state.is_stopped or bool(state.study and run.options.meter.reached)


def select_model(run: ContextType, model: Model) -> ContextType:
    """Return a view of `run` that calls `model`, and register that model with the study."""
    default = run.state.default_model
    name = model.name
    if (name, model.origin, model.price) != (default.name, default.origin, default.price):
        if not model.weights:
            name = f"{name} at {model.host}"  # Two servers can use the same model name.
        study = run.state.study
        registered = study.models.setdefault(name, model) if study else model
        is_same = (registered.origin, registered.price) == (model.origin, model.price)
        if name == default.name or not is_same:
            raise ValueError(f"Two models are called {name}, with different addresses or prices.")
    return run.with_options(model=model, model_name=name)


def limit_run(run: ContextType, budget: Budget, step_name: str) -> ContextType:
    """Return a view of `run` that is also limited by the fields that were set in `budget`."""
    limits = _UNLIMITED.model_copy(update=budget.model_dump(exclude_unset=True))
    run_budget = run.options.budget
    if limits.call_output_tokens < run_budget.call_output_tokens:
        run_budget = run_budget.model_copy(update={"call_output_tokens": limits.call_output_tokens})
    meter = Meter(limits, owner=f"The step {step_name}", outer=run.options.meter)
    return run.with_options(meter=meter, budget=run_budget, is_timed=True)
