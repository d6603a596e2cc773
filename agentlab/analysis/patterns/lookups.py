"""Selection of look-ups that code can make before the model asks for them."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean
from typing import Generic, TypeVar

from agentlab.analysis.patterns.candidates import MIN_CASE_COUNT, CandidateFinder, generalize_path
from agentlab.analysis.patterns.conversations import (
    CallKey,
    Conversation,
    Decision,
    estimate_event_tokens,
    get_call_key,
    interleave_cases,
)
from agentlab.loops.rules import CallRule, Event, Field, Rule, get_triggers, propose_calls

R = TypeVar("R", bound=Rule, covariant=True)
MIN_LOOKUP_PRECISION = 0.5
_MIN_SEQUENCE_PRECISION = 0.8
_MIN_SEQUENCE_LOWER_BOUND = 0.4
_CALL_BONUS_FRACTION = 0.25  # of the mean tokens of a model call
_EARLY_STOP_CASES = 10
_EARLY_STOP_PRECISION = 0.1
_CHANCE_ALPHA = 0.001  # Many candidates are tested, so the usual level would admit some by chance.


@dataclass(frozen=True)
class MinedRule(Generic[R]):
    """A `rule`, and its record on the training conversations.

    Args:
        rule: The rule.
        support: The number of its actions that the model also took.
        precision: `support` as a fraction of all its actions.
        case_count: The number of cases that contribute to `support`.
    """

    rule: R
    support: int
    precision: float
    case_count: int


@dataclass(frozen=True, slots=True)
class Prefetch:
    """A call that a rule makes in a logged conversation.

    Args:
        key: The call's tool and arguments.
        start: The index of the first decision whose prompt would include the result.
        call_index: The event index of the model's own call, or None if the result is unused.
    """

    key: CallKey
    start: int
    call_index: int | None


class CallIndex:
    """The model's calls in `conversation`, indexed to find the one that a prefetch replaces.

    A call of any tool outside `read_only_tools` may change later results.
    """

    def __init__(self, conversation: Conversation, read_only_tools: Collection[str]) -> None:
        self.conversation = conversation
        self.decision_indexes: dict[int, int] = {}  # by the event index of a call
        self.event_indexes: dict[CallKey, list[int]] = defaultdict(list)
        self.trigger_indexes: dict[str, list[int]] = defaultdict(list)
        self._write_indexes: list[int] = []
        self._decision_starts = [decision.index for decision in conversation.decisions]
        for position, decision in enumerate(conversation.decisions):
            for index, call in enumerate(decision.calls, decision.index):
                self.decision_indexes[index] = position
                self.event_indexes[get_call_key(call.tool, call.arguments)].append(index)
        for index, event in enumerate(conversation.events):
            for trigger in get_triggers(event):
                self.trigger_indexes[trigger].append(index)
            if event.kind == "tool" and event.tool not in read_only_tools:
                self._write_indexes.append(index)
        scales = (decision.token_scale for decision in conversation.decisions)
        self.cumulative_scales = [0.0, *accumulate(scales)]

    def get_decision(self, call_index: int) -> Decision:
        """Return the decision that made the call with the event index `call_index`."""
        return self.conversation.decisions[self.decision_indexes[call_index]]

    def match_prefetch(self, key: CallKey, end: int) -> Prefetch:
        """Return the call `key`, made after the first `end` events, with the call it replaces.

        A result is stale, and so unused, once another tool may have written.
        """
        start = bisect_left(self._decision_starts, end)
        indexes = self.event_indexes.get(key, [])
        position = bisect_left(indexes, end)
        if position == len(indexes):
            return Prefetch(key, start, None)
        call_index = indexes[position]
        first_write = bisect_left(self._write_indexes, end)
        writes = self._write_indexes[first_write : bisect_left(self._write_indexes, call_index)]
        is_stale = any(self.conversation.events[index].tool != key[0] for index in writes)
        return Prefetch(key, start, None if is_stale else call_index)

    def find_prefetches(self, rule: CallRule) -> list[Prefetch]:
        """Return the calls that `rule` alone would make in the conversation."""
        prefetches: dict[CallKey, Prefetch] = {}
        for index in self.trigger_indexes.get(rule.after, ()):
            for arguments in propose_calls(rule, self.conversation.get_events_before(index + 1)):
                if (key := get_call_key(rule.tool, arguments)) not in prefetches:
                    prefetches[key] = self.match_prefetch(key, index + 1)
        return list(prefetches.values())


def measure_mean_call_tokens(conversations: Sequence[Conversation]) -> dict[str, float]:
    """Return the mean tokens of a call and its result in `conversations`, by tool."""
    calls: dict[str, list[Event]] = defaultdict(list)
    for conversation in conversations:
        for event in conversation.events:
            if event.kind == "tool":
                calls[event.tool].append(event)
    return {tool: fmean(map(estimate_event_tokens, events)) for tool, events in calls.items()}


Outcomes = list[tuple[CallIndex, Prefetch]]


class LookupMiner:
    """Selects look-up rules. It caches each rule's calls for use by several folds.

    Args:
        read_only_tools: The tools that cannot change the result of another call.
    """

    def __init__(self, read_only_tools: Collection[str]) -> None:
        self._read_only_tools = frozenset(read_only_tools)
        self._finder = CandidateFinder()
        self._indexes: dict[Conversation, CallIndex] = {}
        self._prefetches: dict[CallRule, dict[CallIndex, list[Prefetch]]] = defaultdict(dict)

    def select_rules(
        self,
        conversations: Sequence[Conversation],
        candidates: Sequence[CallRule] | None = None,
        min_precision: float = MIN_LOOKUP_PRECISION,
    ) -> list[MinedRule[CallRule]]:
        """Select rules greedily, by the net tokens that each saves in `conversations`.

        Args:
            conversations: The training conversations.
            candidates: The rules to choose from. The default is all for the read-only tools.
            min_precision: The fraction of a rule's calls that the model must also have made.
        """
        if candidates is None:
            rules = self._finder.find_call_rules(conversations)
            candidates = [rule for rule in rules if rule.tool in self._read_only_tools]
        if not candidates:
            return []
        # Evaluation stops early, and a log may be sorted by topic.
        indexes = list(map(self.get_index, interleave_cases(conversations)))
        chance = _ChanceModel(indexes)
        outcomes: dict[MinedRule[CallRule], Outcomes] = {}
        for rule in candidates:
            rule_outcomes = self._evaluate_rule(rule, indexes)
            mined = _summarize_outcomes(rule, rule_outcomes)
            is_reliable = mined.case_count >= MIN_CASE_COUNT and mined.precision >= min_precision
            if is_reliable and (chance.is_exceeded(rule_outcomes) or _is_sequence(rule_outcomes)):
                outcomes[mined] = rule_outcomes
        if not outcomes:
            return []
        mean_tokens = fmean(
            decision.tokens for item in conversations for decision in item.decisions
        )
        call_bonus = _CALL_BONUS_FRACTION * mean_tokens
        return _select_greedily(outcomes, measure_mean_call_tokens(conversations), call_bonus)

    def get_index(self, conversation: Conversation) -> CallIndex:
        """Return the cached index of `conversation`."""
        if conversation not in self._indexes:
            self._indexes[conversation] = CallIndex(conversation, self._read_only_tools)
        return self._indexes[conversation]

    def _evaluate_rule(self, rule: CallRule, indexes: list[CallIndex]) -> Outcomes:
        """Return the calls of `rule`. Most candidates are far too imprecise, so stop early."""
        cache = self._prefetches[rule]
        outcomes: Outcomes = []
        cases = set()
        used_count = 0
        for index in indexes:
            if index not in cache:
                cache[index] = index.find_prefetches(rule)
            for prefetch in cache[index]:
                outcomes.append((index, prefetch))
                cases.add(index.conversation.case)
                used_count += prefetch.call_index is not None
            if len(cases) >= _EARLY_STOP_CASES and used_count < _EARLY_STOP_PRECISION * len(
                outcomes
            ):
                break
        return outcomes


class _ChanceModel:
    """The frequency of each call in other cases, which a rule that reads nothing would match."""

    def __init__(self, indexes: list[CallIndex]) -> None:
        self._total = len(indexes)
        self._case_sizes = Counter(index.conversation.case for index in indexes)
        self._counts = Counter(key for index in indexes for key in index.event_indexes)
        self._case_counts = Counter(
            (index.conversation.case, key) for index in indexes for key in index.event_indexes
        )

    def is_exceeded(self, outcomes: Outcomes) -> bool:
        """Return whether the precision of `outcomes` is significantly above chance."""
        rates = []
        for index, prefetch in outcomes:
            case = index.conversation.case
            other_count = self._counts[prefetch.key] - self._case_counts[case, prefetch.key]
            rates.append(other_count / (self._total - self._case_sizes[case]))
        hits = [prefetch.call_index is not None for _, prefetch in outcomes]
        return _compute_lower_bound(hits, outcomes) > fmean(rates)


def _compute_lower_bound(hits: list[bool], outcomes: Outcomes) -> float:
    """Return a lower bound for the rate of `hits`, with each case as one observation."""
    from agentlab.results.statistics import compute_completion_interval

    case_count = len({index.conversation.case for index, _ in outcomes})
    return float(compute_completion_interval(fmean(hits), case_count, _CHANCE_ALPHA)[0])


def _is_sequence(outcomes: Outcomes) -> bool:
    """Return whether the calls of `outcomes` are nearly always the model's very next ones."""
    hits = []
    next_starts: dict[tuple[CallIndex, int], int] = {}
    for index, prefetch in outcomes:
        # The calls of one fan-out take consecutive decisions.
        latest_start = next_starts.get((index, prefetch.start), prefetch.start)
        next_starts[index, prefetch.start] = latest_start + 1
        call_index = prefetch.call_index
        hits.append(call_index is not None and index.decision_indexes[call_index] <= latest_start)
    if fmean(hits) < _MIN_SEQUENCE_PRECISION:
        return False
    return _compute_lower_bound(hits, outcomes) > _MIN_SEQUENCE_LOWER_BOUND


def _summarize_outcomes(rule: CallRule, outcomes: Outcomes) -> MinedRule[CallRule]:
    cases = [
        index.conversation.case for index, prefetch in outcomes if prefetch.call_index is not None
    ]
    return MinedRule(rule, len(cases), len(cases) / max(1, len(outcomes)), len(set(cases)))


def _calculate_net_tokens(index: CallIndex, prefetch: Prefetch, call_tokens: float) -> float:
    """Return the tokens that `prefetch` saves, minus its `call_tokens` in each extra prompt."""
    scales = index.cumulative_scales
    if prefetch.call_index is None:
        return -call_tokens * (scales[-1] - scales[prefetch.start])
    position = index.decision_indexes[prefetch.call_index]
    if position < prefetch.start:  # The model had already requested it, in a parallel call.
        return 0.0
    decision = index.conversation.decisions[position]
    extra_tokens = call_tokens * (scales[position] - scales[prefetch.start])
    return decision.tokens / len(decision.calls) - extra_tokens


def _form_fan_out(first: CallRule, second: CallRule) -> bool:
    """Return whether one rule starts a list that the other continues.

    Together they are the unconditional fan-out, which is a candidate with its own cost.
    """
    if first.tool != second.tool or (first.when == "continues") == (second.when == "continues"):
        return False
    first_fields, second_fields = (
        {
            (source.tool, generalize_path(source.path))
            for _, source in rule.arguments
            if isinstance(source, Field)
        }
        for rule in (first, second)
    )
    return bool(first_fields & second_fields)


def _select_greedily(
    outcomes: Mapping[MinedRule[CallRule], Outcomes],
    call_tokens: Mapping[str, float],
    call_bonus: float,
) -> list[MinedRule[CallRule]]:
    """Select rules that each save tokens, given the rules before them.

    A saved model call is also a saved wait, so it adds `call_bonus` tokens to a rule's rank.
    """
    gains = {
        mined: {
            (index, prefetch.key): (
                _calculate_net_tokens(index, prefetch, call_tokens[mined.rule.tool]),
                prefetch.call_index is not None,
            )
            for index, prefetch in rule_outcomes
        }
        for mined, rule_outcomes in outcomes.items()
    }

    def calculate_rank(mined: MinedRule[CallRule]) -> tuple[int, int]:
        value = sum(tokens + call_bonus * is_used for tokens, is_used in gains[mined].values())
        return round(value), -len(repr(mined.rule))  # The shortest rule is the easiest to read.

    def is_beneficial(mined: MinedRule[CallRule]) -> bool:
        calls = gains[mined]
        cases = {index.conversation.case for (index, _), (_, is_used) in calls.items() if is_used}
        return len(cases) >= MIN_CASE_COUNT and sum(tokens for tokens, _ in calls.values()) > 0

    selected = []
    while beneficial := list(filter(is_beneficial, gains)):
        best = max(beneficial, key=calculate_rank)
        selected.append(best)
        covered = gains.pop(best)
        gains = {
            mined: {call: gain for call, gain in calls.items() if call not in covered}
            for mined, calls in gains.items()
            if not _form_fan_out(best.rule, mined.rule)
        }
    return selected
