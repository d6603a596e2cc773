"""Generation of candidate rules: those that would have produced a logged call or reply."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice, product
from typing import Any, TypeVar

from agentlab.analysis.patterns.conversations import Conversation
from agentlab.analysis.patterns.text_patterns import build_vocabulary_source, find_match_sources
from agentlab.loops.rules import (
    Argument,
    CallRule,
    Constant,
    Event,
    Field,
    Match,
    Path,
    ReplyTemplate,
    Rule,
    Source,
    get_list_key,
    get_triggers,
)

R = TypeVar("R", bound=Rule)
MIN_CASE_COUNT = 3  # the fewest cases that can support a rule
_MAX_LEAVES = 1_000
_MAX_DEPTH = 8
_MAX_SOURCES_PER_ARGUMENT = 4
_MAX_RULES_PER_CALL = 32
_MAX_SEARCHED_EVENTS = 30
_MAX_VOCABULARY_SIZE = 100
_MAX_TEMPLATE_CHARACTERS = 2_000
_ENDS_IN_WORD = re.compile(r"(?:[A-Za-z0-9]|\d\.)\Z")
_STARTS_IN_WORD = re.compile(r"[A-Za-z0-9]|\.[1-9]")
SourceIndexes = dict[Source, int]  # the index of the event that each source reads, or -1


def iter_leaves(data: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield the path and value of each string and number in the JSON `data`."""
    if isinstance(data, dict | list):
        if len(path) < _MAX_DEPTH:
            for key, value in data.items() if isinstance(data, dict) else enumerate(data):
                yield from iter_leaves(value, (*path, key))
    elif data is not None and not isinstance(data, bool):
        yield path, data


def generalize_path(path: Path) -> Path:
    """Return `path` with `...` in place of each list index."""
    return tuple(... if isinstance(key, int) else key for key in path)


def select_supported(
    candidates: Iterable[tuple[str, Iterable[R]]], limit_per_group: int
) -> list[R]:
    """Return the rules that at least `MIN_CASE_COUNT` cases support, best supported first.

    Args:
        candidates: Pairs of case id and rules.
        limit_per_group: The most rules to return for each tool and trigger.
    """
    rules_by_case: dict[str, dict[R, None]] = defaultdict(dict)
    for case, rules in candidates:
        rules_by_case[case].update(dict.fromkeys(rules))
    case_counts = Counter(rule for rules in rules_by_case.values() for rule in rules)
    supported = [rule for rule, count in case_counts.items() if count >= MIN_CASE_COUNT]
    group_sizes: Counter[tuple[str, str]] = Counter()
    selected = []
    for rule in sorted(supported, key=lambda rule: (-case_counts[rule], repr(rule))):
        group = (rule.tool if isinstance(rule, CallRule) else "", rule.after)
        group_sizes[group] += 1
        if group_sizes[group] <= limit_per_group:
            selected.append(rule)
    return selected


class CandidateFinder:
    """Finds candidate rules. It caches each conversation's sources for use by several folds."""

    def __init__(self) -> None:
        self._sources: dict[Conversation, list[tuple[int, Event, dict[str, SourceIndexes]]]] = {}
        self._rules: dict[tuple[Any, ...], list[CallRule]] = {}
        self._templates: dict[Conversation, list[ReplyTemplate]] = {}

    def find_call_rules(
        self, conversations: Sequence[Conversation], limit_per_group: int = 6
    ) -> list[CallRule]:
        """Return the supported rules that explain successful calls in `conversations`.

        `limit_per_group` is as in `select_supported`. Each rule is followed by its variant for the
        first call of its tool, if that can apply.
        """
        candidates = self.list_call_candidates(conversations)
        pairs = ((conversation.case, rules) for conversation, _, rules in candidates)
        variants = []
        for rule in select_supported(pairs, limit_per_group):
            variants.append(rule)
            if not _is_triggered_by(rule.after, rule.tool):
                variants.append(replace(rule, when="first"))
        return variants

    def list_call_candidates(
        self, conversations: Sequence[Conversation]
    ) -> list[tuple[Conversation, Event, list[CallRule]]]:
        """Return each successful call of `conversations`, with the rules that may explain it."""
        calls = [
            (conversation, *call)
            for conversation in conversations
            for call in self._get_sources(conversation)
        ]
        cases_by_source: dict[tuple[str, str], dict[Source, set[str]]] = defaultdict(dict)
        vocabularies = _build_vocabularies(
            (conversation.case, call, sources) for conversation, _, call, sources in calls
        )
        calls = [
            (conversation, index, call, _add_vocabularies(call, sources, vocabularies))
            for conversation, index, call, sources in calls
        ]
        for conversation, _, call, sources_by_name in calls:
            for name, sources in sources_by_name.items():
                cases = cases_by_source[call.tool, name]
                for source in sources:
                    cases.setdefault(source, set()).add(conversation.case)
        candidates = []
        for conversation, index, call, sources_by_name in calls:
            choices = {
                name: _select_sources(sources, cases_by_source[call.tool, name])
                for name, sources in sources_by_name.items()
            }
            key = (id(call), *(source for choice in choices.values() for source, _ in choice))
            if key not in self._rules:
                self._rules[key] = _combine_sources(call.tool, choices, conversation.events, index)
            candidates.append((conversation, call, self._rules[key]))
        return candidates

    def find_templates(
        self, conversations: Sequence[Conversation], limit_per_group: int = 12
    ) -> list[ReplyTemplate]:
        """Return the supported templates that explain replies in `conversations`.

        `limit_per_group` is as in `select_supported`.
        """
        for conversation in conversations:
            if conversation not in self._templates:
                self._templates[conversation] = [
                    template
                    for decision in conversation.decisions
                    if decision.reply and decision.index
                    for template in find_reply_candidates(
                        decision.reply.text, conversation.get_history(decision)
                    )
                ]
        candidates = [(item.case, self._templates[item]) for item in conversations]
        return select_supported(candidates, limit_per_group)

    def _get_sources(
        self, conversation: Conversation
    ) -> list[tuple[int, Event, dict[str, SourceIndexes]]]:
        """Return each call's decision index, its event, and the sources of each argument."""
        if conversation not in self._sources:
            search = _SourceSearch(conversation.events)
            self._sources[conversation] = [
                (decision.index, call, search.find_sources(call, decision.index))
                for decision in conversation.decisions
                for call in decision.calls
                if decision.index and call.ok
            ]
        return self._sources[conversation]


class _SourceSearch:
    """Finds the values of a call's arguments in the earlier `events` of one conversation."""

    def __init__(self, events: list[Event]) -> None:
        self._events = events
        self._paths: dict[int, dict[Any, list[Path]]] = {}

    def find_sources(self, call: Event, end: int) -> dict[str, SourceIndexes]:
        """Return the sources of each argument of `call` among the events before `end`."""
        found: dict[str, SourceIndexes] = {}
        for name, value in sorted(call.arguments.items()):
            sources: SourceIndexes = {Constant(value): -1}
            for index in range(end - 1, max(0, end - _MAX_SEARCHED_EVENTS) - 1, -1):
                for source in self._iter_event_sources(value, index):
                    sources.setdefault(source, index)
            found[name] = sources
        return found

    def _iter_event_sources(self, value: Any, index: int) -> Iterator[Source]:
        event = self._events[index]
        if event.kind == "user":
            yield from find_match_sources(value, event.text)
        if event.kind != "tool" or not event.ok:
            return
        for name, earlier_value in event.arguments.items():
            if earlier_value == value:
                yield Argument(event.tool, name)
        if isinstance(event.data, str) and event.data != value:
            yield from find_match_sources(value, event.text, event.tool)
        elif isinstance(value, str | int | float):
            for path in self._get_paths(index).get(value, ()):
                yield Field(event.tool, generalize_path(path))
                if all(key == 0 for key in path if isinstance(key, int)):
                    yield Field(event.tool, path)
        elif value and isinstance(event.data, dict):
            yield from (Field(event.tool, (key,)) for key in event.data if event.data[key] == value)

    def _get_paths(self, index: int) -> dict[Any, list[Path]]:
        if index not in self._paths:
            self._paths[index] = {}
            for path, value in islice(iter_leaves(self._events[index].data), _MAX_LEAVES):
                self._paths[index].setdefault(value, []).append(path)
        return self._paths[index]


def _get_message_index(sources: SourceIndexes) -> int | None:
    """Return the index of the latest user message that contains the value verbatim, if any."""
    indexes = [
        index
        for source, index in sources.items()
        if isinstance(source, Match) and not source.tool and source.convert == "str"
    ]
    return max(indexes, default=None)


def _build_vocabularies(
    calls: Iterable[tuple[str, Event, Mapping[str, SourceIndexes]]],
) -> dict[tuple[str, str], Match]:
    """Return a source for each parameter whose values in messages come from a small set."""
    cases_by_value: dict[tuple[str, str], dict[str, set[str]]] = defaultdict(dict)
    for case, call, sources_by_name in calls:
        for name, sources in sources_by_name.items():
            if _get_message_index(sources) is not None:
                cases_by_value[call.tool, name].setdefault(call.arguments[name], set()).add(case)
    return {
        parameter: build_vocabulary_source(list(cases))
        for parameter, cases in cases_by_value.items()
        if len(cases) <= _MAX_VOCABULARY_SIZE
        and sum(map(len, cases.values())) >= MIN_CASE_COUNT * len(cases)
    }


def _add_vocabularies(
    call: Event,
    sources_by_name: dict[str, SourceIndexes],
    vocabularies: Mapping[tuple[str, str], Match],
) -> dict[str, SourceIndexes]:
    extended = dict(sources_by_name)
    for name, sources in sources_by_name.items():
        vocabulary = vocabularies.get((call.tool, name))
        if vocabulary and (index := _get_message_index(sources)) is not None:
            extended[name] = {vocabulary: index, **sources}
    return extended


def _select_sources(
    sources: SourceIndexes, cases_by_source: Mapping[Source, set[str]]
) -> list[tuple[Source, int]]:
    """Return the best supported `sources` of each type, so that patterns do not displace fields."""
    type_counts: Counter[type] = Counter()
    selected = []
    rows = [(len(cases_by_source[source]), source, index) for source, index in sources.items()]
    for case_count, source, index in sorted(rows, key=lambda row: -row[0]):
        type_counts[type(source)] += 1
        if case_count >= MIN_CASE_COUNT and type_counts[type(source)] <= _MAX_SOURCES_PER_ARGUMENT:
            selected.append((source, index))
    return selected


def _is_triggered_by(trigger: str, tool: str) -> bool:
    return trigger.partition(":")[2] == tool


def _combine_sources(
    tool: str, choices: Mapping[str, list[tuple[Source, int]]], events: list[Event], end: int
) -> list[CallRule]:
    """Return rules for a call of `tool` after the first `end` of `events`.

    A rule fires as soon as its sources are available, or else just before the call.
    """
    # Combinations that read few distinct events are the likeliest to be the model's.
    combinations = sorted(
        islice(product(*choices.values()), 8 * _MAX_RULES_PER_CALL),
        key=lambda combination: len({index for _, index in combination} - {-1}),
    )
    rules = []
    for combination in combinations[:_MAX_RULES_PER_CALL]:
        arguments = tuple(zip(choices, (source for source, _ in combination), strict=True))
        available_index = max([0, *(index for _, index in combination)])
        triggers = [get_triggers(events[available_index])[0], *get_triggers(events[end - 1])]
        has_list = any((key := get_list_key(source)) and key[0] != tool for _, source in arguments)
        for trigger in dict.fromkeys(triggers):
            is_continued = has_list and _is_triggered_by(trigger, tool)
            rules.append(
                CallRule(tool, trigger, arguments, "continues" if is_continued else "always")
            )
    return rules


def find_reply_candidates(reply: str, history: list[Event]) -> list[ReplyTemplate]:
    """Return `reply` as fixed text, and with the values of this turn's calls as sources."""
    if len(reply) > _MAX_TEMPLATE_CHARACTERS:
        return []
    sources: dict[str, list[Source]] = {}
    for event in reversed(history[-_MAX_SEARCHED_EVENTS:]):
        if event.kind != "tool":
            break
        if not event.ok:
            continue
        for path, value in islice(iter_leaves(event.data), _MAX_LEAVES):
            if (text := str(value)) and text in reply:
                sources.setdefault(text, []).append(Field(event.tool, path))
        for name, value in event.arguments.items():
            if isinstance(value, str | int | float) and (text := str(value)) and text in reply:
                sources.setdefault(text, []).append(Argument(event.tool, name))
    trigger = get_triggers(history[-1])[-1]
    parts = _split_at_values(reply, sources)
    # A value that several fields have is ambiguous, so try its first and its last source.
    variants = [
        tuple(sources[part][choice] if index % 2 else part for index, part in enumerate(parts))
        for choice in (0, -1)
    ]
    return [
        ReplyTemplate(trigger, tuple(part for part in variant if part != ""))
        for variant in dict.fromkeys([(reply,), *variants])
    ]


def _split_at_values(text: str, values: Iterable[str]) -> list[str]:
    """Split `text` so that whole occurrences of `values`, longest first, have odd indexes."""
    parts = [text]
    for value in sorted(values, key=len, reverse=True):
        split_parts = []
        for index, part in enumerate(parts):
            split_parts += [part] if index % 2 else _split_at_value(part, value)
        parts = split_parts
    return parts


def _split_at_value(text: str, value: str) -> list[str]:
    first, *pieces = text.split(value)
    parts = [first]
    for piece in pieces:
        if _ENDS_IN_WORD.search(parts[-1][-2:]) or _STARTS_IN_WORD.match(piece):
            parts[-1] += value + piece
        else:
            parts += [value, piece]
    return parts
