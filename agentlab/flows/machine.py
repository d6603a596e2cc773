"""A state machine whose states are classes and whose transitions are the steps' type hints."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from agentlab.flows.conditions import describe_condition
from agentlab.flows.engine import (
    CompiledRule,
    Done,
    Flow,
    Rule,
    get_fingerprint_parts,
    record_target,
    sort_rules,
)
from agentlab.flows.outcomes import unwrap_outcome
from agentlab.flows.step_calls import Function, create_caller
from agentlab.flows.type_hints import (
    FlowType,
    StepTypes,
    format_types,
    get_type_names,
    infer_step_types,
    match_type,
    parse_hint,
    require_distinct,
    require_one_definition,
    validate_input_type,
    validate_result_type,
)
from agentlab.run import Run

Edges = dict[FlowType, set[FlowType]]


def machine(
    *steps: Function | Rule,
    start: Any,
    end: Any,
    name: str = "machine",
    max_steps: int = 100,
    timeout: float | None = None,
) -> Flow:
    """Return a state machine of steps `f(state: A) -> B | C`.

    Args:
        steps: Functions, or `Rule(guard, step)`. The one unguarded step of a state fires when no
            guard is true.
        start: The input type, or a union.
        end: The type, or union, that ends the flow.
        name: The name in traces and results.
        max_steps: The maximum number of transitions.
        timeout: The time limit of one call, in seconds.
    """
    named_rules, types = parse_steps(steps)
    starts = parse_hint(start, "start")
    ends = parse_hint(end, "end")
    type_uses = list_type_uses(types, starts, ends)
    require_one_definition(type_uses)
    require_distinct(type_uses)  # Dispatch uses only the runtime class of a state.
    rules_by_source: dict[FlowType, list[CompiledRule]] = defaultdict(list)
    compiled_rules = []
    for step, rule in named_rules:
        if len(types[step].inputs) != 1:
            raise TypeError(f"The step {step} must take one state, after an optional `run`.")
        (sources,) = types[step].inputs.values()
        compiled = _compile_step(step, rule, sources, types[step].outputs, ends)
        compiled_rules.append(compiled)
        for source in sources:
            if rules_by_source[source] and (other := rules_by_source[source][-1]).when is None:
                raise ValueError(
                    f"The steps {other.name} and {step} both take {source.name}, so which comes "
                    "next is ambiguous. Guard one with Rule(condition, step)."
                )
            rules_by_source[source].append(compiled)
    _check_paths(types, starts, ends)
    states = tuple(rules_by_source)
    flow_label = f"The flow {name}"

    def create_initial_state(flow_input: Any) -> Any:
        # Accept any state as input, so that a saved state can resume.
        return (
            Done(flow_input)
            if validate_input_type(flow_input, (*states, *ends), flow_label) in ends
            else flow_input
        )

    def get_candidate_moves(state: Any) -> list[CompiledRule]:
        kind = match_type(state, states, flow_label)
        return rules_by_source[kind] if kind else []

    parts = get_fingerprint_parts(named_rules)
    return Flow(
        name,
        compiled_rules,
        get_type_names(starts),
        get_type_names(ends),
        max_steps,
        timeout,
        parts,
        get_candidate_moves,
        create_initial_state,
        hints=(start, end),
    )


def parse_steps(
    steps: Iterable[Function | Rule],
) -> tuple[list[tuple[str, Rule]], dict[str, StepTypes]]:
    """Return `steps` as named rules, guarded rules first, and their types by name."""
    named_rules = sort_rules(step if isinstance(step, Rule) else Rule(None, step) for step in steps)
    if any(rule.final for _, rule in named_rules):
        raise ValueError("final= is for `rules`. This flow ends on a type.")
    named_rules.sort(key=lambda pair: pair[1].when is None)
    return named_rules, {step: infer_step_types(rule.then, step) for step, rule in named_rules}


def list_type_uses(
    types: dict[str, StepTypes], *others: Iterable[FlowType]
) -> list[tuple[str, FlowType]]:
    """Return each type in `types` and `others`, with its owner's name for error messages."""
    type_uses = [
        (f"The step {step}", kind)
        for step, hints in types.items()
        for group in (*hints.inputs.values(), hints.outputs)
        for kind in group
    ]
    return type_uses + [("The flow", kind) for group in others for kind in group]


def _compile_step(
    step: str,
    rule: Rule,
    sources: tuple[FlowType, ...],
    targets: tuple[FlowType, ...],
    ends: tuple[FlowType, ...],
) -> CompiledRule:
    call = create_caller(rule.then)
    label = f"The step {step}"

    async def execute_step(run: Run, state: Any) -> Any:
        state = unwrap_outcome(await call(run, state), run.options.span)
        kind = validate_result_type(state, targets, label)
        record_target(run, kind.name)
        return Done(state) if kind in ends else state

    reason = describe_condition(rule.when) if rule.when else f"the state is {format_types(sources)}"
    return CompiledRule(
        step, reason, rule.when, execute_step, get_type_names(sources), get_type_names(targets)
    )


def _check_paths(
    types: dict[str, StepTypes], starts: tuple[FlowType, ...], ends: tuple[FlowType, ...]
) -> None:
    forward: Edges = defaultdict(set)
    backward: Edges = defaultdict(set)
    sources = {step: next(iter(hints.inputs.values())) for step, hints in types.items()}
    for step, hints in types.items():
        for source in sources[step]:
            if source in ends:
                raise ValueError(f"The step {step} takes {source.name}, at which the flow ends.")
            forward[source].update(hints.outputs)
            for target in hints.outputs:
                backward[target].add(source)
    reached = _find_reachable(starts, forward)
    can_reach_end = _find_reachable(ends, backward)
    for kind in starts:
        if kind not in forward:
            raise ValueError(f"No step takes {kind.name}, at which the flow starts.")
    for step in types:
        if not reached.intersection(sources[step]):
            raise ValueError(
                f"The step {step} takes {format_types(sources[step])}, which nothing produces "
                "on any path from the start."
            )
    dead_ends = [
        (s, kind)
        for s, hints in types.items()
        for kind in hints.outputs
        if kind not in can_reach_end
    ]
    for step, kind in sorted(dead_ends, key=lambda pair: pair[1] in forward):
        cause = "from which the end cannot be reached" if kind in forward else "which no step takes"
        raise ValueError(
            f"The step {step} can return {kind.name}, {cause} (end: {format_types(ends)})."
        )
    if unreachable_ends := [kind for kind in ends if kind not in reached]:
        raise ValueError(
            f"The end {format_types(unreachable_ends)} cannot be reached: no step returns it."
        )


def _find_reachable(roots: Iterable[FlowType], edges: Edges) -> set[FlowType]:
    pending = list(roots)
    reachable = set(pending)
    while pending:
        discovered = edges.get(pending.pop(), set()) - reachable
        pending += discovered
        reachable |= discovered
    return reachable
