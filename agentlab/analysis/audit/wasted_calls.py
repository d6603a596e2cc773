"""Findings for calls that tell the model nothing: repeated, always failing or always empty."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from agentlab.analysis.audit.ledger import Finding, Ledger, group_by_fold
from agentlab.analysis.audit.sketches import format_literal
from agentlab.analysis.patterns.conversations import CallKey, Conversation, Decision, get_call_key
from agentlab.analysis.patterns.next_action import MIN_ACTION_PRECISION, is_precise
from agentlab.loops.rules import Event, is_empty

_MAX_VALUE_CHARACTERS = 40


@dataclass(frozen=True, slots=True)
class _Waste:
    """A type of wasted call: its `kind`, its `tool`, and an `argument` name and value literal."""

    kind: str
    tool: str
    argument: tuple[str, str] | None = None


# For one call: each type of waste that it could be, and whether it is.
Observation = tuple[Conversation, Decision, Event, list[tuple[_Waste, bool]]]


def find_wasted_calls(
    conversations: Sequence[Conversation], read_only_tools: Collection[str], ledger: Ledger
) -> list[Finding]:
    """Return the findings for `conversations`, and remove their model calls from `ledger`.

    Tools outside `read_only_tools` get advice.
    """
    folds = [
        [call for conversation in fold for call in _observe_calls(conversation, read_only_tools)]
        for fold in group_by_fold(conversations)
    ]
    is_established = _build_validator(folds)
    findings: dict[_Waste, Finding] = {}
    for fold, observations in enumerate(folds):
        wasted_counts: dict[Decision, int] = defaultdict(int)
        for conversation, decision, call, verdicts in observations:
            for waste, is_wasted in verdicts:
                is_read_only = call.tool in read_only_tools
                # A write that returns nothing is normal.
                if (waste.kind == "empty_result" and not is_read_only) or not is_established(
                    waste, fold
                ):
                    continue
                if waste not in findings:
                    findings[waste] = _create_finding(waste, not is_read_only)
                findings[waste].count_action(is_wasted)
                if is_wasted and is_read_only:
                    wasted_counts[decision] += 1
                is_whole_call = wasted_counts[decision] == len(decision.calls) or not is_read_only
                if is_wasted and is_whole_call:
                    _remove_call(findings[waste], conversation, decision, ledger)
                break
    return list(findings.values())


def _remove_call(
    finding: Finding, conversation: Conversation, decision: Decision, ledger: Ledger
) -> None:
    if finding.kind == "empty_result" and decision not in ledger.removed:
        # The arguments may be reasoning, which the model would write in its next call instead.
        output_cost = ledger.costs[decision] - decision.input_tokens * ledger.get_input_rate(
            decision
        )
        finding.add_saving(conversation, 0, -decision.output_tokens, -output_cost)
    ledger.remove_call(finding, conversation, decision)


def _observe_calls(
    conversation: Conversation, read_only_tools: Collection[str]
) -> Iterator[Observation]:
    decisions = {id(call): item for item in conversation.decisions for call in item.calls}
    results: dict[CallKey, str] = {}
    for call in conversation.events:
        if call.kind != "tool":
            continue
        key = get_call_key(call.tool, call.arguments)
        verdicts = [(_Waste("failing_call", call.tool), not call.ok)]
        for name, value in call.arguments.items():
            if len(literal := format_literal(value)) <= _MAX_VALUE_CHARACTERS:
                verdicts.append((_Waste("failing_call", call.tool, (name, literal)), not call.ok))
        verdicts.append((_Waste("empty_result", call.tool), call.ok and is_empty(call.data)))
        if key in results:
            verdicts.append((_Waste("repeated_call", call.tool), results[key] == call.text))
        if call.tool not in read_only_tools:  # It may have changed any result.
            results.clear()
        results[key] = call.text
        has_result = call.ok or call.text
        if has_result and id(call) in decisions:
            yield conversation, decisions[id(call)], call, verdicts


def _build_validator(folds: list[list[Observation]]) -> Callable[[_Waste, int], bool]:
    """Return a function that tells whether the folds other than a given one establish a waste."""
    outcomes: dict[_Waste, list[tuple[int, str, bool]]] = defaultdict(list)
    for fold, observations in enumerate(folds):
        for conversation, _, _, verdicts in observations:
            for waste, is_wasted in verdicts:
                outcomes[waste].append((fold, conversation.case, is_wasted))
    established = {
        (waste, held_out)
        for waste, rows in outcomes.items()
        if any(is_wasted for _, _, is_wasted in rows)
        for held_out in range(len(folds))
        if is_precise([row[1:] for row in rows if row[0] != held_out], MIN_ACTION_PRECISION)
    }
    return lambda waste, fold: (waste, fold) in established


def _create_finding(waste: _Waste, is_advice: bool) -> Finding:
    tool = format_literal(waste.tool)
    sketch = f"tools = [item for item in tools if item.name != {tool}]"
    if waste.kind == "repeated_call":
        statement = (
            f"The model repeats calls of {waste.tool} whose result it already has. Tell it that "
            "results stay valid, and return a reminder instead of a second copy."
        )
        sketch = (
            f"if tool == {tool} and arguments in calls_since_last_write[tool]:\n"
            "    result = 'You already have this result.'"
        )
    elif waste.kind == "empty_result":
        statement = (
            f"{waste.tool} returns nothing, and each use costs a model call. Remove it. If its "
            "arguments are reasoning, have the model write that with its next action."
        )
    elif waste.argument:
        name, literal = waste.argument
        statement = (
            f"{waste.tool} nearly always fails for one value of {name}. Exclude that value in "
            "the tool's schema or description, or make the tool accept it."
        )
        sketch = f"excluded_values[{tool}, {format_literal(name)}] = [{literal}]"
    else:
        statement = f"Calls of {waste.tool} nearly always fail. Repair the tool, or remove it."
    if is_advice:
        statement += " It is not declared read-only, so these calls may have had an effect."
    return Finding(waste.kind, "waste", waste.tool, statement, sketch, is_advice)
