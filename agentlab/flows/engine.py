"""The flow engine: fire the first rule whose condition is true, until a step returns `Done`."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import pairwise
from typing import Any, Generic, NamedTuple, TypeVar

from agentlab import threads
from agentlab.display import render_object
from agentlab.errors import TrialError
from agentlab.flows.conditions import describe_condition
from agentlab.flows.outcomes import unwrap_outcome
from agentlab.flows.snapshots import take_snapshot
from agentlab.flows.step_calls import (
    Caller,
    Function,
    create_caller,
    enforce_timeout,
    format_state,
    require_positive,
)
from agentlab.run import Run
from agentlab.run.effects import check_deadline
from agentlab.tools.wrappers import get_function_name
from agentlab.trace import Span, Transition

T = TypeVar("T")
END = "end"
ANY_STATE = "state"


@dataclass(frozen=True)
class Done(Generic[T]):
    """The return value with which a rule ends its flow. `output` is the flow's result."""

    output: T


@dataclass(frozen=True)
class Rule:
    """A condition and the step that runs when it is true.

    Args:
        when: The predicate `when(state)`, or None for an unconditional rule.
        then: The step `then(state)` or `then(run, state)`, which returns the next state.
        priority: Higher priorities are tested first. Ties keep their listed order.
        name: The name in traces. The default is the name of `then`.
        final: Whether the result of `then` ends the flow, as if it were wrapped in `Done`.
    """

    when: Function | None
    then: Function
    priority: float = 0
    _: KW_ONLY
    name: str | None = None
    final: bool = False

    def __post_init__(self) -> None:
        if not (self.when is None or callable(self.when)) or not callable(self.then):
            raise TypeError(f"A rule is two functions, not {self.when!r} and {self.then!r}.")


def otherwise(then: Function, *, name: str | None = None, final: bool = False) -> Rule:
    """Return the default rule. `then`, `name` and `final` are as in `Rule`."""
    return Rule(None, then, -math.inf, name=name, final=final)


class CompiledRule(NamedTuple):
    """A compiled rule. `sources` and `targets` are the state names for the diagram."""

    name: str
    why: str
    when: Function | None
    then: Caller
    sources: tuple[str, ...]
    targets: tuple[str, ...]


def sort_rules(unsorted_rules: Iterable[Rule]) -> list[tuple[str, Rule]]:
    """Return `unsorted_rules` in evaluation order, each with a unique name."""
    name_counts: Counter[str] = Counter()
    named_rules = []
    for rule in unsorted_rules:
        name = rule.name or get_function_name(rule.then).replace("<lambda>", "rule")
        name_counts[name] += 1
        named_rules.append(
            (name if name_counts[name] == 1 else f"{name} ({name_counts[name]})", rule)
        )
    if not named_rules:
        raise ValueError("A flow needs at least one rule or step.")
    return sorted(named_rules, key=lambda pair: (-pair[1].priority, pair[1].when is None))


@dataclass(repr=False, eq=False)
class Flow:
    """The result of `rules`, `machine` or `wire`. Call it as `await flow(run, input)`.

    Args:
        name: The name in traces and results.
        compiled_rules: The compiled rules, in evaluation order.
        starts: The names of the initial states.
        ends: The names of the final states.
        max_steps: The maximum number of transitions.
        timeout: The time limit of one call, in seconds.
        fingerprint_parts: The user's functions and settings, for the fingerprint.
        get_candidates: Returns the candidate rules for a state.
        create_state: Converts the input to the initial state.
        as_data: Returns the traced snapshot of a state.
        hints: The input and output types, for use as a step of another flow.
        joins: Whether a step requires all of its sources instead of any one.
    """

    name: str
    compiled_rules: list[CompiledRule]
    starts: tuple[str, ...]
    ends: tuple[str, ...]
    max_steps: int
    timeout: float | None
    fingerprint_parts: tuple[Any, ...]
    get_candidates: Callable[[Any], Sequence[CompiledRule]]
    create_state: Callable[[Any], Any] = lambda value: value
    as_data: Callable[[Run, Any], Any] = take_snapshot
    hints: tuple[Any, Any] = (None, None)
    joins: bool = False

    def __post_init__(self) -> None:
        require_positive(max_steps=self.max_steps, timeout=self.timeout)
        self.__name__ = self.name
        # Every transition lists its unmatched rules, and shares these strings.
        self._descriptions = {
            compiled.name: f"{compiled.name}: {compiled.why}" for compiled in self.compiled_rules
        }

    async def __call__(self, run: Run, given: Any) -> Any:
        if self.timeout is None:
            return await self._run_steps(run, given, [])
        step_spans: list[Span] = []

        def describe_timeout() -> str:
            message = f"The flow {self.name} ran out of its {self.timeout:g} s"
            if not step_spans:
                return f"{message}."
            return (
                f"{message} in {step_spans[-1].name}. State: {format_state(step_spans[-1].input)}"
            )

        async with enforce_timeout(run, self.timeout, describe_timeout) as timed_run:
            return await self._run_steps(timed_run, given, step_spans)

    async def _run_steps(self, run: Run, flow_input: Any, step_spans: list[Span]) -> Any:
        state = self.create_state(flow_input)
        if isinstance(state, Done):
            return state.output
        data = self.as_data(run, state)
        while len(step_spans) < self.max_steps:
            compiled, unmatched = await self._select_rule(state, data)
            transition = Transition(self.name, compiled.why, unmatched)
            span = Span("step", compiled.name, input=data, transition=transition)
            step_spans.append(span)
            with run.step(span) as step_run:
                state = await compiled.then(step_run, state)
                is_done = isinstance(state, Done)
                data = take_snapshot(run, state.output) if is_done else self.as_data(run, state)
                span.output = data
            check_deadline(run)  # Synchronous steps never yield to the timeout callback.
            if is_done:
                return state.output
        recent_names = ", ".join(span.name for span in step_spans[-5:])
        message = (
            f"The flow {self.name} had not ended after {self.max_steps} steps "
            f"(last: {recent_names})."
        )
        raise TrialError("step_limit", f"{message} State: {format_state(data)}")

    async def _select_rule(self, state: Any, data: Any) -> tuple[CompiledRule, list[str]]:
        unmatched: list[str] = []
        for compiled in self.get_candidates(state):
            if compiled.when is None:
                return compiled, unmatched
            is_match = compiled.when(state)
            if is_match is True or (
                is_match is not False and await threads.await_if_needed(is_match)
            ):
                return compiled, unmatched
            unmatched.append(self._descriptions[compiled.name])
        raise TrialError(
            "no_rule",
            f"Nothing in the flow {self.name} matches {type(state).__name__} {format_state(data)}. "
            f"Tried: {format_state('; '.join(unmatched) or 'no step takes it')}.",
        )

    def draw(self, results: Any = None, variant: str | None = None, case: str | None = None) -> Any:
        """Return a diagram of the flow.

        Args:
            results: A trace or results whose paths, tokens and failures are overlaid.
            variant: The variant to select from `results`.
            case: The case to select from `results`.
        """
        return render_object("flow", self, results, variant, case)

    def __repr__(self) -> str:
        return f"Flow({self.name}: {', '.join(compiled.name for compiled in self.compiled_rules)})"

    def _repr_mimebundle_(self, **options: Any) -> Any:
        return self.draw()._repr_mimebundle_(**options)


def record_target(run: Run, target: str) -> None:
    """Record `target` as the destination of the current transition of `run`."""
    assert run.options.span and run.options.span.transition
    run.options.span.transition.target = target


def get_fingerprint_parts(named_rules: list[tuple[str, Rule]]) -> tuple[Any, ...]:
    """Return the parts of `named_rules` that identify a flow in its fingerprint."""
    return tuple((rule.when, rule.then, rule.priority) for _, rule in named_rules)


def rules(
    *given: Rule,
    name: str = "rules",
    max_steps: int = 100,
    timeout: float | None = None,
    start: Any = None,
    end: Any = None,
) -> Flow:
    """Return a flow that repeatedly fires the highest-priority matching rule, until `Done`.

    Args:
        given: The rules.
        name: The name in traces and results.
        max_steps: The maximum number of transitions.
        timeout: The time limit of one call, in seconds.
        start: The input type, required only in a step of `machine` or `wire`.
        end: The output type, required only in a step of `machine` or `wire`.
    """
    for rule in given:
        if not isinstance(rule, Rule):
            raise TypeError(f"rules takes Rule(when, then) and otherwise(then), not {rule!r}.")
    named_rules = sort_rules(given)
    for (first, rule), (second, _) in pairwise(named_rules):
        if rule.when is None:
            raise ValueError(f"The rule {second} can never fire: {first} always does before it.")
    compiled_rules = [_compile_rule(*pair) for pair in named_rules]
    return Flow(
        name,
        compiled_rules,
        (ANY_STATE,),
        (END,),
        max_steps,
        timeout,
        get_fingerprint_parts(named_rules),
        lambda _: compiled_rules,
        hints=(start, end),
    )


def _compile_rule(name: str, rule: Rule) -> CompiledRule:
    call = create_caller(rule.then)

    async def execute_step(run: Run, state: Any) -> Any:
        state = unwrap_outcome(await call(run, state), run.options.span)
        if rule.final and not isinstance(state, Done):
            state = Done(state)
        if state is None:
            raise TypeError(f"The rule {name} returned None. Return the next state, or Done(...).")
        record_target(run, END if isinstance(state, Done) else ANY_STATE)
        return state

    reason = describe_condition(rule.when) if rule.when else "otherwise"
    return CompiledRule(
        name,
        reason,
        rule.when,
        execute_step,
        (ANY_STATE,),
        (END,) if rule.final else (ANY_STATE, END),
    )
