"""The log formats. Each module recognizes its rows, and converts them to events."""

from collections.abc import Callable
from typing import NamedTuple

from agentlab.analysis.logs.formats import (
    calls,
    conversations,
    inspect_samples,
    langfuse,
    langsmith,
    litellm,
    spans,
)
from agentlab.analysis.logs.records import Event, Row


class Format(NamedTuple):
    """A log format. `has_free_layout` is whether users name its columns, rather than a tool."""

    matches: Callable[[Row], bool]
    read_events: Callable[[Row], list[Event]]
    has_free_layout: bool = False


# The first match applies, so the formats with the most specific fields come first.
_FORMATS = (
    Format(inspect_samples.matches, inspect_samples.read_events),
    Format(langsmith.matches, langsmith.read_events),
    Format(langfuse.matches, langfuse.read_events),
    Format(litellm.matches, litellm.read_events),
    Format(spans.matches, spans.read_events),
    Format(calls.matches, calls.read_events, has_free_layout=True),
    Format(conversations.matches, conversations.read_events, has_free_layout=True),
)


def find_format(row: Row, only_free_layouts: bool = False) -> Format | None:
    """Return the format of `row`. `only_free_layouts` excludes the formats of tracing tools."""
    for candidate in _FORMATS:
        if (candidate.has_free_layout or not only_free_layouts) and candidate.matches(row):
            return candidate
    return None
