"""Rules that act in place of a model, and the functions that evaluate them on a history.

A rule is data, and its `repr` is Python source in which all text is an escaped literal.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import product
from types import EllipsisType
from typing import Any, Literal

MAX_HISTORY_EVENTS = 100  # Rules read only the latest events, which bounds the time per step.
MAX_CALLS_PER_RULE = 25  # A rule that would make more calls at once makes none.
_MAX_FEATURE_CHARACTERS = 2_000
_MAX_CATEGORY_CHARACTERS = 24
_FEATURE_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W_\u3040-\u30ff\u3400-\u9fff]+")

Path = tuple[str | int | EllipsisType, ...]
Conversion = Literal["str", "int", "float", "upper", "lower"]
_CONVERSIONS: dict[str, Any] = {
    "str": str,
    "int": int,
    "float": float,
    "upper": str.upper,
    "lower": str.lower,
}


@dataclass(frozen=True, slots=True)
class Event:
    """A user's message, a tool call with its result, or a reply to the user.

    Args:
        kind: Which of those it is.
        text: The message, the reply, or the tool's result or error as text.
        tool: The tool's name.
        arguments: The call's arguments, as JSON data.
        data: The tool's result, as JSON data.
        ok: Whether the call succeeded.
    """

    kind: Literal["user", "tool", "reply"]
    text: str = ""
    tool: str = ""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    data: Any = None
    ok: bool = True


@dataclass(frozen=True, slots=True)
class Constant:
    """A fixed `value`. Equality uses its `repr`, since a list is not hashable and 1 == True."""

    value: Any = field(compare=False)
    _key: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_key", repr(self.value))


@dataclass(frozen=True, slots=True)
class Match:
    """Each match of `pattern`, or of its one group, after the conversion `convert`.

    The text is the latest user message that matches, or with `tool`, that tool's latest result.
    """

    pattern: str
    convert: Conversion = "str"
    tool: str = ""


@dataclass(frozen=True, slots=True)
class Field:
    """The value at `path` in the latest result of `tool`. `...` selects each item of a list."""

    tool: str
    path: Path


@dataclass(frozen=True, slots=True)
class Argument:
    """The argument `name` of the latest successful call of `tool`."""

    tool: str
    name: str


Source = Constant | Match | Field | Argument


@dataclass(frozen=True, slots=True)
class CallRule:
    """Calls `tool` after an event with the trigger `after`.

    Args:
        tool: The tool's name.
        after: One of the values of `get_triggers`.
        arguments: Pairs of parameter name and source.
        when: "first" applies only if `tool` has not been called. "continues" applies only if the
            latest call was for one item of a list, and makes the calls for the other items.
    """

    tool: str
    after: str
    arguments: tuple[tuple[str, Source], ...] = ()
    when: Literal["always", "first", "continues"] = "always"


@dataclass(frozen=True, slots=True)
class ReplyTemplate:
    """Replies with `parts`, which are text and sources, after an event with the trigger `after`."""

    after: str
    parts: tuple[str | Source, ...]


Rule = CallRule | ReplyTemplate


@dataclass(frozen=True, slots=True)
class LinearClassifier:
    """Softmax regression. `bias`, and each feature's list in `weights`, has a value per label."""

    labels: Sequence[str]
    bias: Sequence[float]
    weights: Mapping[str, Sequence[float]]


def is_empty(data: Any) -> bool:
    """Return whether the result `data` is None, or an empty string, list or object."""
    return data is None or (isinstance(data, str | list | dict) and not data)


def get_triggers(event: Event) -> tuple[str, ...]:
    """Return the values of a rule's `after` that `event` satisfies, most general first."""
    if event.kind != "tool":
        return (event.kind,)
    if not event.ok:
        return (f"error:{event.tool}",)
    if is_empty(event.data):
        return (f"result:{event.tool}", f"empty:{event.tool}")
    return (f"result:{event.tool}",)


def propose_calls(rule: CallRule, events: Sequence[Event]) -> list[dict[str, Any]]:
    """Return the arguments of each call that `rule` makes after `events`.

    Calls that `events` already contains are omitted.
    """
    if not events or rule.after not in get_triggers(events[-1]):
        return []
    events = events[-MAX_HISTORY_EVENTS:]
    previous_calls = [event.arguments for event in events if event.tool == rule.tool]
    if rule.when == "first" and previous_calls:
        return []
    if rule.when == "continues":
        rows = _find_continued_rows(rule, events)
    else:
        rows = _build_argument_rows(rule, events)
    proposals: list[dict[str, Any]] = []
    for row in rows:
        if row not in previous_calls and row not in proposals:
            proposals.append(row)
    return proposals


def fill_template(template: ReplyTemplate, events: Sequence[Event]) -> str | None:
    """Return the reply of `template` after `events`.

    Return None if the trigger differs, or if a source does not have exactly one scalar value.
    """
    if not events or template.after not in get_triggers(events[-1]):
        return None
    events = events[-MAX_HISTORY_EVENTS:]
    texts = []
    for part in template.parts:
        values = [part] if isinstance(part, str) else read_source(part, events)
        if len(values) != 1 or not isinstance(values[0], str | int | float):
            return None
        texts.append(str(values[0]))
    return "".join(texts)


def read_source(source: Source, events: Sequence[Event]) -> list[Any]:
    """Return the values of `source` after `events`. A missing field of a list item is None."""
    if isinstance(source, Constant):
        return [source.value]
    if isinstance(source, Match) and not source.tool:
        for event in reversed(events):
            if event.kind == "user" and (matches := find_matches(source, event.text)):
                return list(matches)
        return []
    for event in reversed(events):
        if event.tool == source.tool and event.ok:
            if isinstance(source, Match):
                return list(find_matches(source, event.text))
            if isinstance(source, Argument):
                return [event.arguments.get(source.name)]
            return list(_iter_path_values(event.data, source.path))
    return []


def find_matches(source: Match, text: str) -> tuple[Any, ...]:
    """Return the distinct converted matches of `source` in `text`."""
    return _find_converted_matches(source.pattern, source.convert, text)


@lru_cache(maxsize=4_096)  # Each step searches the earlier messages again.
def _find_converted_matches(pattern: str, convert: str, text: str) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(map(_CONVERSIONS[convert], re.findall(pattern, text))))


def _iter_path_values(data: Any, path: Path) -> Iterator[Any]:
    for index, key in enumerate(path):
        if key is ...:
            for item in data if isinstance(data, list) else ():
                yield from _iter_path_values(item, path[index + 1 :])
            return
        if isinstance(key, str) and isinstance(data, dict):
            data = data.get(key)
        elif isinstance(key, int) and isinstance(data, list) and -len(data) <= key < len(data):
            data = data[key]
        else:
            data = None
    yield data


def get_list_key(source: Source) -> tuple[str, Path] | None:
    """Return the tool and path of the list that `source` iterates over, if it does."""
    if not isinstance(source, Field) or ... not in source.path:
        return None
    return source.tool, source.path[: len(source.path) - source.path[::-1].index(...)]


def _build_argument_rows(
    rule: CallRule, events: Sequence[Event], list_event: Event | None = None
) -> list[dict[str, Any]]:
    """Return each combination of argument values. Fields of one list vary together.

    Fields of the tool of `list_event` are read from that event instead of the latest one.
    """
    columns: list[tuple[str, Source, list[Any]]] = []
    for name, source in rule.arguments:
        if list_event and isinstance(source, Field) and source.tool == list_event.tool:
            values = read_source(source, [list_event])
        else:
            values = read_source(source, events)
        if not 0 < len(values) <= MAX_CALLS_PER_RULE:
            return []
        columns.append((name, source, values))
    if all(len(values) == 1 and values[0] is not None for _, _, values in columns):
        return [{name: values[0] for name, _, values in columns}]
    groups: dict[Any, list[dict[str, Any]]] = {}
    for name, source, values in columns:
        group = groups.setdefault(get_list_key(source) or name, [{} for _ in values])
        for partial_row, value in zip(group, values, strict=True):
            partial_row[name] = value
    if math.prod(map(len, groups.values())) > MAX_CALLS_PER_RULE:
        return []
    rows = (
        {name: value for partial_row in partial_rows for name, value in partial_row.items()}
        for partial_rows in product(*groups.values())
    )
    required = [name for name, source in rule.arguments if not isinstance(source, Constant)]
    return [row for row in rows if all(row[name] is not None for name in required)]


def _find_continued_rows(rule: CallRule, events: Sequence[Event]) -> list[dict[str, Any]]:
    """Return the rows of the latest list in `events` that includes the latest call."""
    list_tools = {key[0] for _, source in rule.arguments if (key := get_list_key(source))}
    for event in reversed(events):
        if event.tool in list_tools and event.ok:
            rows = _build_argument_rows(rule, events, event)
            if events[-1].arguments in rows:
                return rows
    return []


def split_feature_words(text: str) -> list[str]:
    """Return the lowercase words of `text` that have no digit. A CJK character is one word."""
    return [word for word in _FEATURE_WORD.findall(text.casefold()) if word.isalpha()]


def extract_features(events: Sequence[Event]) -> list[str]:
    """Return the classifier's features for the decision after `events`.

    They are the trigger and, specific to it, the latest user message's words, the tools called
    since that message, and the short fields of the latest result.
    """
    if not events:
        return []
    trigger = get_triggers(events[-1])[-1]
    names = [""]
    for event in reversed(events[-MAX_HISTORY_EVENTS:]):
        if event.kind == "user":
            words = split_feature_words(event.text[:_MAX_FEATURE_CHARACTERS])
            names += [f"word={word}" for word in words]
            break
        names.append(f"called={event.tool}")
    data = events[-1].data
    for key, value in data.items() if isinstance(data, dict) else [("", data)]:
        if isinstance(value, bool | str) and len(str(value)) <= _MAX_CATEGORY_CHARACTERS:
            names.append(f"field.{key}={value}")
        elif key and is_empty(value):
            names.append(f"empty.{key}")
    return [f"{trigger} {name}" for name in dict.fromkeys(names)]


def predict_label(classifier: LinearClassifier, features: Sequence[str]) -> tuple[str, float]:
    """Return the most probable label for the distinct `features`, and its probability."""
    weights = classifier.weights
    rows = [weights[feature] for feature in features if feature in weights]
    scores = [sum(column) for column in zip(classifier.bias, *rows, strict=True)]
    best_score = max(scores)
    total = sum(math.exp(score - best_score) for score in scores)
    return classifier.labels[scores.index(best_score)], 1 / total
