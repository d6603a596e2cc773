"""Automatic wiring: a step fires, once, when values of all its input types exist."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any, NamedTuple

from agentlab.flows.conditions import describe_condition
from agentlab.flows.engine import (
    CompiledRule,
    Done,
    Flow,
    Rule,
    get_fingerprint_parts,
    record_target,
)
from agentlab.flows.machine import list_type_uses, parse_steps
from agentlab.flows.outcomes import unwrap_outcome
from agentlab.flows.snapshots import take_snapshot
from agentlab.flows.step_calls import Function, create_caller
from agentlab.flows.type_hints import (
    FlowType,
    format_types,
    get_type_names,
    parse_hint,
    require_one_definition,
    validate_input_type,
    validate_result_type,
)
from agentlab.run import Run

Choices = dict[str, FlowType]  # The result that a path requires of each branching step.


class _Step(NamedTuple):
    compiled: CompiledRule
    input_types: frozenset[FlowType]
    output_types: frozenset[FlowType]


@dataclass
class WireState:
    """The state of a wired flow: at most one value of each type."""

    steps: list[_Step]
    consumers: dict[FlowType, list[int]]  # The indexes of the steps that take each type.
    ready_indexes: list[int]
    values: dict[FlowType, Any] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    latest: FlowType | None = None

    def update_data(self, run: Run) -> dict[str, Any]:
        """Add a snapshot of the latest value, shared within `run`, to `data` and return it."""
        assert self.latest
        self.data = self.data | {self.latest.name: take_snapshot(run, self.values[self.latest])}
        return self.data

    def add_value(self, kind: FlowType, value: Any) -> "WireState":
        """Store `value` under `kind`, update the ready steps, and return this state."""
        self.values[kind] = value
        self.latest = kind
        known = self.values.keys()
        steps = self.steps
        enabled = [
            index for index in self.consumers.get(kind, ()) if known >= steps[index].input_types
        ]
        # Skip a step once any of its output types has a value, from any producer.
        self.ready_indexes = sorted(
            n for n in (*self.ready_indexes, *enabled) if known.isdisjoint(steps[n].output_types)
        )
        return self


def wire(
    *steps: Function | Rule, start: Any, goal: Any, name: str = "wire", timeout: float | None = None
) -> Flow:
    """Return a flow that connects steps `f(a: A, b: B) -> C` by their types.

    Args:
        steps: Functions in any order, or `Rule(guard, step)`, where the guard takes the step's
            inputs. A step that returns a union branches.
        start: The input type, or a union.
        goal: The type, or union, that ends the flow.
        name: The name in traces and results.
        timeout: The time limit of one call, in seconds.
    """
    named_rules, types = parse_steps(steps)
    starts = parse_hint(start, "start")
    goals = parse_hint(goal, "goal")
    require_one_definition(list_type_uses(types, starts, goals))
    input_types: dict[str, list[FlowType]] = {}
    for step, hints in types.items():
        input_types[step] = [kind for group in hints.inputs.values() for kind in group]
        if not len(input_types[step]) == len(set(input_types[step])) == len(hints.inputs):
            raise TypeError(f"Each parameter of the step {step} needs one type of its own.")
    output_types = {step: hints.outputs for step, hints in types.items()}
    _validate_graph(
        input_types, output_types, {step for step, rule in named_rules if rule.when}, starts, goals
    )
    produced = {kind for outputs in output_types.values() for kind in outputs}
    for step, hints in types.items():
        if ignored := produced.intersection(hints.defaulted):
            raise TypeError(
                f"The step {step} would never get {format_types(ignored)}: drop its default."
            )
    levels = _rank_types(input_types, output_types)
    named_rules.sort(key=lambda pair: levels[output_types[pair[0]][0]])
    wired = [
        _compile_step(step, rule, input_types[step], output_types[step], goals)
        for step, rule in named_rules
    ]
    unconditional = [index for index, step in enumerate(wired) if not step.input_types]
    consumers: dict[FlowType, list[int]] = defaultdict(list)
    for index, wired_step in enumerate(wired):
        for kind in wired_step.input_types:
            consumers[kind].append(index)

    def create_initial_state(flow_input: Any) -> WireState:
        kind = validate_input_type(flow_input, starts, f"The flow {name}")
        return WireState(wired, consumers, unconditional).add_value(kind, flow_input)

    return Flow(
        name,
        [step.compiled for step in wired],
        get_type_names(starts),
        get_type_names(goals),
        max_steps=len(wired),
        timeout=timeout,
        fingerprint_parts=get_fingerprint_parts(named_rules),
        get_candidates=lambda state: [wired[index].compiled for index in state.ready_indexes],
        create_state=create_initial_state,
        as_data=lambda run, state: state.update_data(run),
        hints=(start, goal),
        joins=True,
    )


def _compile_step(
    step: str,
    rule: Rule,
    input_types: list[FlowType],
    output_types: tuple[FlowType, ...],
    goals: tuple[FlowType, ...],
) -> _Step:
    call = create_caller(rule.then)
    guard = rule.when
    label = f"The step {step}"

    async def execute_step(run: Run, state: WireState) -> Any:
        value = unwrap_outcome(
            await call(run, *(state.values[kind] for kind in input_types)), run.options.span
        )
        kind = validate_result_type(value, output_types, label)
        record_target(run, kind.name)
        return Done(value) if kind in goals else state.add_value(kind, value)

    def evaluate_guard(state: WireState) -> Any:
        return guard and guard(*(state.values[kind] for kind in input_types))

    sources = get_type_names(input_types)
    targets = get_type_names(output_types)
    reason = (
        describe_condition(guard)
        if guard
        else f"there is {' and '.join(sources) or 'nothing to wait for'}"
    )
    compiled = CompiledRule(
        step, reason, evaluate_guard if guard else None, execute_step, sources, targets
    )
    return _Step(compiled, frozenset(input_types), frozenset(output_types))


def _validate_graph(
    input_types: dict[str, list[FlowType]],
    output_types: dict[str, tuple[FlowType, ...]],
    guarded: set[str],
    starts: tuple[FlowType, ...],
    goals: tuple[FlowType, ...],
) -> None:
    producers: dict[FlowType, list[str]] = defaultdict(list)
    for step, outputs in output_types.items():
        for kind in outputs:
            if starts == (kind,):
                raise ValueError(
                    f"The step {step} returns {kind.name}, which is also the start, so the two "
                    "are ambiguous. Give its result a type of its own."
                )
            producers[kind].append(step)
    for step, step_inputs in input_types.items():
        if missing := [
            kind for kind in step_inputs if kind not in producers and kind not in starts
        ]:
            raise ValueError(
                f"The step {step} needs {format_types(missing)}, which no step produces."
            )
        if goal_inputs := [kind for kind in step_inputs if kind in goals]:
            raise ValueError(
                f"The step {step} needs {format_types(goal_inputs)}, at which the flow ends."
            )
    if missing := [kind for kind in goals if kind not in producers]:
        raise ValueError(
            f"The goal {format_types(missing)} cannot be reached: no step produces it."
        )
    paths = _find_branch_choices(input_types, output_types, starts)
    if blocked := [step for step in input_types if step not in paths]:
        raise ValueError(
            f"These steps can never fire, so their results cannot be reached: {', '.join(blocked)}."
            " They wait for each other, or for two results of which a step gives only one."
        )
    for kind, candidates in producers.items():
        for first, second in combinations([step for step in candidates if step not in guarded], 2):
            if _merge_choices([paths[first], paths[second]]) is not None:
                raise ValueError(
                    f"The steps {first} and {second} both produce {kind.name}, which is ambiguous. "
                    "Guard one with Rule(condition, step), or give each a type of its own."
                )
    required = {*goals, *(kind for step_inputs in input_types.values() for kind in step_inputs)}
    for step, outputs in output_types.items():
        if unused := [kind for kind in outputs if kind not in required]:
            raise ValueError(
                f"The step {step} can return {format_types(unused)}, which no step needs, "
                f"so it does not lead to the goal {format_types(goals)}."
            )


def _find_branch_choices(
    input_types: dict[str, list[FlowType]],
    output_types: dict[str, tuple[FlowType, ...]],
    starts: tuple[FlowType, ...],
) -> dict[str, Choices]:
    """Return, for each reachable step, the branch choices common to all paths to it."""
    known: dict[FlowType, Choices] = {kind: {"": kind} for kind in starts}
    while True:
        previous = dict(known)
        paths = {}
        for step, inputs in input_types.items():
            if all(kind in known for kind in inputs):
                if (choices := _merge_choices([known[kind] for kind in inputs])) is None:
                    continue
                paths[step] = choices
                for kind in output_types[step]:
                    path_choices = (
                        choices | {step: kind} if len(output_types[step]) > 1 else choices
                    )
                    known[kind] = dict(path_choices.items() & known.get(kind, path_choices).items())
        if known == previous:
            return paths


def _rank_types(
    input_types: dict[str, list[FlowType]], output_types: dict[str, tuple[FlowType, ...]]
) -> dict[FlowType, int]:
    """Rank each type after the inputs of all its producers, so that no guard is skipped."""
    levels: dict[FlowType, int] = defaultdict(int)
    for _ in input_types:
        previous = dict(levels)
        for step, inputs in input_types.items():
            level = max(
                [*(levels[k] + 1 for k in inputs), *(levels[k] for k in output_types[step])]
            )
            levels |= dict.fromkeys(output_types[step], level)
        if levels == previous:
            break
    return levels


def _merge_choices(all_choices: list[Choices]) -> Choices | None:
    """Return the union of `all_choices`, or None if they conflict."""
    merged = {step: kind for choices in all_choices for step, kind in choices.items()}
    return merged if all(choices.items() <= merged.items() for choices in all_choices) else None
