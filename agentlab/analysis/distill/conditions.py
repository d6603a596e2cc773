"""Fitting of the conditions of rules: the familiar messages, and the allowed facts."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from agentlab.analysis.distill.episodes import Episode, Step
from agentlab.analysis.patterns.candidates import MIN_CASE_COUNT
from agentlab.loops.rule_conditions import (
    Allowed,
    Between,
    Vocabulary,
    has_unused_value,
    is_allowed,
    is_number,
    split_clauses,
    split_message,
)
from agentlab.loops.rules import CallRule, Match

_MIN_WORD_CASES = 2
_MIN_CLAUSE_CASES = 2
_MAX_WORDS = 2_000
_MIN_KNOWN_FRACTION = 0.25
_UNFAMILIAR_QUANTILE = 0.1
_LENGTH_FACTOR = 1.5
_MIN_CUE_PRECISION = 0.8
_MAX_CUES_PER_TOOL = 12
_MAX_UNUSED_FRACTION = 0.15
_MIN_OPEN_FRACTION = 0.5
_MIN_RELATIVE_PRECISION = 0.8


def fit_vocabulary(episodes: Sequence[Episode], patterns: Iterable[Match]) -> Vocabulary:
    """Return the vocabulary of `episodes`. `patterns` find the arguments in their messages."""
    histories = [step.history for item in episodes for step in item.steps if step.reply]
    value_patterns = [
        pattern
        for pattern in dict.fromkeys(patterns)
        if sum(has_unused_value(pattern, history) for history in histories)
        <= _MAX_UNUSED_FRACTION * len(histories)
    ]
    words = {episode: split_message(episode.message, value_patterns) for episode in episodes}
    cases_by_word: dict[str, set[str]] = defaultdict(set)
    for episode in episodes:
        for word in words[episode]:
            cases_by_word[word].add(episode.case)
    ranked = sorted(cases_by_word, key=lambda word: (-len(cases_by_word[word]), word))
    known = [word for word in ranked[:_MAX_WORDS] if len(cases_by_word[word]) >= _MIN_WORD_CASES]
    # Leave-one-out: a word counts only if it would be known without the message's own case.
    known_to_others = {word for word in known if len(cases_by_word[word]) > _MIN_WORD_CASES}
    fractions = sorted(
        sum(word in known_to_others for word in message) / len(message) if message else 1.0
        for message in words.values()
    )
    quantile = fractions[int(_UNFAMILIAR_QUANTILE * len(fractions))]
    return Vocabulary(
        " ".join(sorted(known)),
        max(_MIN_KNOWN_FRACTION, int(quantile * 100) / 100),
        int(_LENGTH_FACTOR * max(len(episode.message) for episode in episodes)),
        _find_cues(episodes, {word: cases_by_word[word] for word in known}),
        value_patterns,
    )


def _find_cues(episodes: Sequence[Episode], cases_by_word: dict[str, set[str]]) -> dict[str, str]:
    """Return, by tool, the first words of `cases_by_word` whose cases nearly all call it."""
    cases_by_tool: dict[str, set[str]] = defaultdict(set)
    for episode in episodes:
        for event in episode.conversation.events:
            if event.tool:
                cases_by_tool[event.tool].add(episode.case)
    cues = {}
    for tool, tool_cases in sorted(cases_by_tool.items()):
        words = [
            word
            for word, cases in cases_by_word.items()
            if len(cases & tool_cases) >= max(MIN_CASE_COUNT, _MIN_CUE_PRECISION * len(cases))
        ]
        if words:
            cues[tool] = " ".join(words[:_MAX_CUES_PER_TOOL])
    return cues


def fit_clauses(
    action: CallRule, supporting: Sequence[Step], steps: Sequence[Step], vocabulary: Vocabulary
) -> tuple[list[str], list[list[str]] | None]:
    """Return the `clauses` and `requests` of the write `action`, which `supporting` steps took.

    A request omits the clauses, such as greetings, that also occur in the rest of `steps`.
    """
    clauses_by_step = {
        step: frozenset(split_clauses(action, step.history, vocabulary.value_patterns))
        for step in steps
    }
    pairs = {(clause, step.case) for step in supporting for clause in clauses_by_step[step]}
    counts = Counter(clause for clause, _ in pairs)
    known = {clause for clause, count in counts.items() if count >= _MIN_CLAUSE_CASES}
    others = clauses_by_step.keys() - set(supporting)
    shared = {clause for step in others for clause in clauses_by_step[step]}
    messages = (clauses_by_step[step] for step in supporting)
    requests = {message - shared or message for message in messages if message <= known}
    if requests == {frozenset([clause]) for clause in known}:
        return sorted(known), None  # Every clause is a request by itself.
    return sorted(known), sorted(map(sorted, requests))


def find_open_facts(steps: Iterable[Step]) -> set[str]:
    """Return the facts that are names or free text: most of their values occur in one case."""
    values_by_name = _group_values(steps)
    open_facts = set()
    for name, cases_by_value in values_by_name.items():
        counts = [len(cases) for value, cases in cases_by_value.items() if isinstance(value, str)]
        if counts.count(1) >= max(MIN_CASE_COUNT, _MIN_OPEN_FRACTION * sum(counts)):
            open_facts.add(name)
    return open_facts


def fit_facts(
    steps: Sequence[Step], open_facts: Collection[str], quoted_facts: Collection[str] = ()
) -> dict[str, Allowed]:
    """Return the values of each fact in `steps`, which are the steps that support one rule.

    A field in `open_facts` may be any text. A fact in `quoted_facts` is part of the reply, so it
    may be any positive number, or any text if it is in `open_facts`.
    """
    facts: dict[str, Allowed] = {}
    for name, cases_by_value in _group_values(steps).items():
        values = list(cases_by_value)
        is_quoted = name in quoted_facts
        is_unbounded = all(is_allowed(value, ...) for value in values)
        if all(map(is_number, values)):
            facts[name] = ... if is_quoted and is_unbounded else Between(min(values), max(values))
        elif name in open_facts and is_unbounded and (is_quoted or "." in name):
            facts[name] = ...
        else:
            facts[name] = sorted(values, key=repr)
    return facts


def remove_doubtful_values(
    allowed: Allowed, name: str, supporting: Sequence[Step], opposing: Sequence[Step]
) -> Allowed:
    """Return `allowed` without the values of the fact `name` for which a rule is much less precise.

    `supporting` and `opposing` are the steps in which the rule applies, and is right or wrong.
    """
    if not isinstance(allowed, list):
        return allowed
    right = Counter(fact for step in supporting for fact in set(step.facts))
    wrong = Counter(fact for step in opposing for fact in set(step.facts))
    rates = [right[name, value] / (right[name, value] + wrong[name, value]) for value in allowed]
    min_rate = _MIN_RELATIVE_PRECISION * len(supporting) / (len(supporting) + len(opposing))
    return [value for value, rate in zip(allowed, rates, strict=True) if rate >= min_rate]


def _group_values(steps: Iterable[Step]) -> dict[str, dict[Any, set[str]]]:
    """Return the cases of each value of each fact in `steps`."""
    groups: dict[str, dict[Any, set[str]]] = defaultdict(lambda: defaultdict(set))
    for step in steps:
        for name, value in step.facts:
            groups[name][value].add(step.case)
    return groups
