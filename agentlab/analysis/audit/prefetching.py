"""Findings for look-ups, from a replay of held-out conversations with the rules in effect."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from statistics import fmean
from typing import Any

from agentlab.analysis.audit import sketches
from agentlab.analysis.audit.ledger import Finding, Ledger, PromptCharges
from agentlab.analysis.patterns.conversations import (
    CallKey,
    Decision,
    estimate_event_tokens,
    get_call_key,
)
from agentlab.analysis.patterns.lookups import CallIndex, Prefetch
from agentlab.loops.rules import MAX_HISTORY_EVENTS, CallRule, Event, get_list_key, propose_calls

_MAX_CALLS_PER_EVENT = 60  # including the calls that those calls trigger
RuleGroup = tuple[str, str, str]  # kind, tool and trigger, which rules of different folds share


@dataclass(frozen=True)
class HeldOutFold:
    """The `rules` from training conversations, and the `indexes` of the held-out ones.

    A log has no result for a call that the model never made, so one of `training_results`, which
    are by tool, stands in for it.
    """

    rules: list[CallRule]
    indexes: list[CallIndex]
    training_results: Mapping[str, list[Event]]


@dataclass(frozen=True, slots=True)
class _Action:
    """A `prefetch` by `rule`, and the event that it adds to the history."""

    rule: CallRule
    prefetch: Prefetch
    call: Event


def find_prefetches(folds: Sequence[HeldOutFold], ledger: Ledger, is_advice: bool) -> list[Finding]:
    """Return a finding for each group of rules in `folds` that saves money.

    The saved calls are removed from `ledger`, unless `is_advice`, which means that the rules'
    tools are not declared read-only.
    """
    while True:
        findings, removed = _evaluate_folds(folds, ledger)
        losing = {key for key, item in findings.items() if item.cost <= 0 or not item.call_count}
        if not losing:
            break
        # Rules trigger each other, so the others are measured again without these.
        folds = [
            replace(fold, rules=[rule for rule in fold.rules if _get_group(rule) not in losing])
            for fold in folds
        ]
    if not is_advice:
        ledger.removed |= removed
    fold_counts = Counter(rule for fold in folds for rule in fold.rules)
    for group, finding in findings.items():
        # The sketch shows the rules of the fold that agrees most with the others.
        alternatives = [[r for r in fold.rules if _get_group(r) == group] for fold in folds]
        rules = max(
            filter(None, alternatives), key=lambda r: fmean(map(fold_counts.__getitem__, r))
        )
        _describe_finding(finding, rules, is_advice)
    return list(findings.values())


def _get_group(rule: CallRule) -> RuleGroup:
    if any(get_list_key(source) for _, source in rule.arguments):
        return "fan_out", rule.tool, rule.after
    return "lookup" if rule.after == "user" else "sequence", rule.tool, rule.after


def _describe_finding(finding: Finding, rules: list[CallRule], is_advice: bool) -> None:
    finding.is_advice = is_advice
    if is_advice:
        finding.statement = (
            f"The arguments of {rules[0].tool} are predictable, but it is not declared read-only. "
            "If it only reads, declare it and audit again."
        )
        finding.sketch = sketches.sketch_declaration(rules[0].tool)
        return
    finding.statement = sketches.describe_call_rule(rules[0])
    finding.sketch = sketches.sketch_rules(rules)
    if unused_count := finding.action_count - finding.correct_count:
        finding.statement += (
            f" {unused_count:,} of its {finding.action_count:,} look-ups go unused, "
            "and their tokens are subtracted."
        )


def _evaluate_folds(
    folds: Sequence[HeldOutFold], ledger: Ledger
) -> tuple[dict[RuleGroup, Finding], set[Decision]]:
    findings: dict[RuleGroup, Finding] = {}
    removed: set[Decision] = set()
    for fold in folds:
        stand_ins = {tool: cycle(calls) for tool, calls in fold.training_results.items()}
        owners = {}
        for rule in fold.rules:
            group = _get_group(rule)
            owners[rule] = findings.setdefault(group, Finding(group[0], "code", rule.tool))
        for index in fold.indexes:
            if actions := _Replay(index, fold.rules, stand_ins).run():
                credited = [(action, owners[action.rule]) for action in actions]
                _credit_actions(index, credited, ledger, removed)
    return findings, removed


def _credit_actions(
    index: CallIndex, actions: list[tuple[_Action, Finding]], ledger: Ledger, removed: set[Decision]
) -> None:
    """Credit the model calls that `actions` replace, and charge for their results in prompts."""
    replaced_counts: Counter[Decision] = Counter()
    for action, finding in actions:
        if action.prefetch.call_index is not None:
            decision = index.get_decision(action.prefetch.call_index)
            replaced_counts[decision] += 1
            if replaced_counts[decision] == len(decision.calls) and decision not in ledger.removed:
                removed.add(decision)
                finding.add_saving(index.conversation, 1, decision.tokens, ledger.costs[decision])
    charges = PromptCharges(ledger, index.conversation, removed)
    for action, finding in actions:
        call_index = action.prefetch.call_index
        finding.count_action(call_index is not None)
        # From the model's own call onwards, the logged prompts include the result.
        stop = -1 if call_index is None else index.decision_indexes[call_index] + 1
        charges.charge_tokens(
            finding, estimate_event_tokens(action.call), action.prefetch.start, stop
        )


class _Replay:
    """Steps through the conversation of `index`, and applies `rules` after every event.

    `stand_ins` supplies the results of unused calls, by tool.
    """

    def __init__(
        self, index: CallIndex, rules: list[CallRule], stand_ins: Mapping[str, Iterator[Event]]
    ) -> None:
        self._index = index
        self._rules = rules
        self._stand_ins = stand_ins
        self._history: list[Event] = []
        self._actions: list[_Action] = []
        self._prefetched_keys: set[CallKey] = set()
        self._replaced_indexes: set[int] = set()
        self._action_limit = 0

    def run(self) -> list[_Action]:
        """Return the calls that the rules make, each before the calls that it triggers."""
        for event_index, event in enumerate(self._index.conversation.events):
            if event_index not in self._replaced_indexes:
                self._history.append(event)
                self._action_limit = len(self._actions) + _MAX_CALLS_PER_EVENT
                self._apply_rules(self._history, event_index + 1)
        return self._actions

    def _apply_rules(self, events: list[Event], end: int, is_logged: bool = True) -> None:
        """Make the calls that follow the last of `events`, after the first `end` logged events.

        Unless that event `is_logged`, it is a stand-in, and the calls are unused.
        """
        proposals = [
            (rule, arguments) for rule in self._rules for arguments in propose_calls(rule, events)
        ]
        # All calls for one event are made together, before any of their results triggers a rule.
        actions = [self._make_call(*proposal, end, is_logged) for proposal in proposals]
        for action in filter(None, actions):
            events = [*self._history[-MAX_HISTORY_EVENTS:], action.call]
            self._apply_rules(events, end, action.prefetch.call_index is not None)

    def _make_call(
        self, rule: CallRule, arguments: dict[str, Any], end: int, is_logged: bool
    ) -> _Action | None:
        key = get_call_key(rule.tool, arguments)
        if key in self._prefetched_keys or len(self._actions) >= self._action_limit:
            return None
        prefetch = self._index.match_prefetch(key, end)
        if prefetch.call_index is None or not is_logged:
            prefetch = replace(prefetch, call_index=None)
            call = replace(next(self._stand_ins[rule.tool]), arguments=arguments)
        elif self._index.decision_indexes[prefetch.call_index] < prefetch.start:
            return None  # The model has already requested it, in a parallel call.
        else:
            call = self._index.conversation.events[prefetch.call_index]
            self._replaced_indexes.add(prefetch.call_index)
        self._prefetched_keys.add(key)
        self._history.append(call)
        self._actions.append(_Action(rule, prefetch, call))
        return self._actions[-1]
