"""Tests of whether a message and its tool results are like those that a rule was mined from."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from types import EllipsisType
from typing import Any

from agentlab.loops.rules import (
    CallRule,
    Event,
    Match,
    find_matches,
    get_triggers,
    split_feature_words,
)
from agentlab.plain import to_text

MAX_FACTS = 200
_IDENTIFIER_KEY = re.compile(r"(?:\A|_)(?:id|ids|number)\Z|[a-z](?:Id|ID)\Z")
_DIGITS = re.compile(r"\d+")
_CLAUSE_END = re.compile(r"[.!,;]+(?:\s+|\Z)|(?<=[?？])\s*|[\n。！，；]")
_PLACEHOLDER = "\N{BULLET}"
Fact = tuple[str, Any]


@dataclass(frozen=True, slots=True)
class Between:
    """The numbers from `low` to `high`, inclusive."""

    low: float
    high: float


# The values that a fact may have. `...` allows any text that is not empty, or positive number.
Allowed = Between | Sequence[Any] | EllipsisType


@dataclass(frozen=True)
class Vocabulary:
    """Describes the messages on which rules may act.

    Args:
        words: The known words, separated by spaces.
        min_known_fraction: The minimum fraction of a message's words that are known.
        max_characters: The maximum length of a message.
        cues: By tool, the words that indicate a request for it, separated by spaces.
        value_patterns: The patterns that find the values of arguments in a message.
    """

    words: str
    min_known_fraction: float
    max_characters: int
    cues: Mapping[str, str] = field(default_factory=dict)
    value_patterns: Sequence[Match] = ()

    @cached_property
    def _known_words(self) -> frozenset[str]:
        return frozenset(self.words.split())

    def is_familiar(self, message: str) -> bool:
        """Return whether `message` is short enough, and enough of its words are known."""
        if len(message) > self.max_characters:
            return False
        words = split_message(message, self.value_patterns)
        if not words:
            return bool(self.value_patterns) and not split_feature_words(message)
        return sum(word in self._known_words for word in words) / len(words) >= (
            self.min_known_fraction
        )

    def has_open_request(self, events: Sequence[Event]) -> bool:
        """Return whether the message has a cue or a value that no call in `events` has served."""
        message = events[0].text
        words = set(split_feature_words(message))
        called_tools = {event.tool for event in events}
        for tool, cues in self.cues.items():
            if tool not in called_tools and words.intersection(cues.split()):
                return True
        return any(has_unused_value(pattern, events) for pattern in self.value_patterns)


def split_message(message: str, value_patterns: Iterable[Match]) -> list[str]:
    """Return the words of `message`, apart from the values that `value_patterns` find."""
    return split_feature_words(_mask_values(message, value_patterns))


def has_unused_value(pattern: Match, events: Sequence[Event]) -> bool:
    """Return whether `pattern` finds a value in the message that no call in `events` has."""
    used = to_text([list(event.arguments.values()) for event in events]).casefold()
    for value in find_matches(pattern, events[0].text):
        text = to_text([value])[1:-1].strip('"').removesuffix(".0").casefold()
        if not re.search(rf"(?<![a-z0-9]){re.escape(text)}(?![a-z0-9])", used):
            return True
    return False


def split_clauses(rule: CallRule, events: Sequence[Event], patterns: Iterable[Match]) -> list[str]:
    """Return the message's clauses in lowercase, with a bullet in place of each argument.

    The arguments are those that `rule` reads, and those of `patterns` that `events` have used.
    """
    sources = [source for _, source in rule.arguments if isinstance(source, Match)]
    sources += [pattern for pattern in patterns if not has_unused_value(pattern, events)]
    masked = _mask_values(events[0].text.replace(_PLACEHOLDER, "*"), sources)
    clauses = (" ".join(clause.casefold().split()) for clause in _CLAUSE_END.split(masked))
    return [clause for clause in clauses if clause]


def _mask_values(message: str, patterns: Iterable[Match]) -> str:
    def mask_match(match: re.Match[str]) -> str:
        start, end = match.span(match.lastindex or 0)
        if match[0] == match.string and " " in match[0].strip():  # a request, not a value in one
            return match[0]
        return match.string[match.start() : start] + _PLACEHOLDER + match.string[end : match.end()]

    for source in patterns:
        if not source.tool:
            message = re.sub(source.pattern, mask_match, message)
    return message


def list_facts(events: Sequence[Event], arguments: Mapping[str, Any]) -> list[Fact]:
    """Return the names and values that describe the calls in `events`, and the next `arguments`.

    Identifiers and echoed arguments are omitted, and each number within text becomes "#". The
    list ends after `MAX_FACTS` + 1 items.
    """

    def iter_facts() -> Iterator[Fact]:
        yield "calls", " ".join(get_triggers(event)[-1] for event in events[1:])
        for name, value in _iter_values("argument", arguments, ()):
            if is_number(value):
                yield name, value
        for event in events[1:]:
            if event.ok:
                yield from _iter_values(event.tool, event.data, list(event.arguments.values()))
            else:
                yield f"{event.tool} error", _mask_text(event.text, event.arguments.values())

    return list(islice(iter_facts(), MAX_FACTS + 1))


def _iter_values(name: str, data: Any, arguments: Sequence[Any]) -> Iterator[Fact]:
    if isinstance(data, Mapping):
        for key, value in data.items():
            is_scalar = isinstance(value, str) or is_number(value)
            is_echo = isinstance(value, str) and value in arguments
            if not (is_scalar and value and (is_echo or _IDENTIFIER_KEY.search(key))):
                yield from _iter_values(f"{name}.{key}", value, arguments)
    elif isinstance(data, list):
        yield f"{name} length", len(data)
        for item in data:
            yield from _iter_values(f"{name}.*", item, arguments)
    else:
        yield name, _mask_text(data, arguments) if isinstance(data, str) else data


def _mask_text(text: str, arguments: Iterable[Any]) -> str:
    for value in arguments:
        if isinstance(value, str) and value and value != text:
            text = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", "#", text)
    return _DIGITS.sub("#", text)


def is_number(value: Any) -> bool:
    """Return whether `value` is an int or a float, and not a bool."""
    return type(value) in (int, float)


def is_allowed(value: Any, allowed: Allowed) -> bool:
    """Return whether `value` is among the `allowed` values."""
    if isinstance(allowed, EllipsisType):
        return value > 0 if is_number(value) else isinstance(value, str) and value != ""
    if isinstance(allowed, Between):
        return is_number(value) and allowed.low <= value <= allowed.high
    return value in allowed


def matches_facts(facts: Sequence[Fact], expected: Mapping[str, Allowed]) -> bool:
    """Return whether `expected` names each of `facts`, and allows its value."""
    return len(facts) <= MAX_FACTS and all(
        is_allowed(value, expected.get(name, ())) for name, value in facts
    )
