"""The `ToolCall` and `ToolResult` types."""

import json
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import accumulate, takewhile
from typing import Any

from agentlab.errors import describe_error
from agentlab.plain import to_text
from agentlab.tools.tool import ToolOptions


@dataclass(frozen=True)
class ToolCall:
    """A request to call the tool `name` with `arguments`. `id` is the API's call ID."""

    name: str
    arguments: str  # JSON text, which may be invalid if a model wrote it.
    id: str = ""
    # Part of a sequence of writes that the model has sent before.
    is_resent: bool = field(default=False, compare=False, repr=False)

    @property
    def data(self) -> Any:
        """The parsed arguments, or their text if it is not valid JSON."""
        with suppress(ValueError, RecursionError):
            return json.loads(self.arguments)
        return self.arguments

    def __str__(self) -> str:
        return f"{self.name}({self.arguments})"


@dataclass(frozen=True)
class ToolResult:
    """The outcome of a tool call.

    Args:
        success: Whether the call succeeded.
        data: The complete return value, which is never truncated.
        error: The error message of a failed call.
        note: Additional text for the model.
        status: The status of the call, such as "ok" or "tool_timeout".
        short: The summary or prefix that `text()` uses instead of `data` or `error`.
    """

    success: bool
    data: Any = None
    error: str | None = None
    note: str | None = None
    status: str = field(default="ok", compare=False)
    short: Any = field(default=None, repr=False)

    def text(self) -> str:
        """Return the JSON text that is sent to the model."""
        key = "data" if self.success else "error"
        full_value = self.data if self.success else self.error
        shown = {"success": self.success, key: full_value if self.short is None else self.short}
        return to_text(shown | {"note": self.note} if self.note else shown)

    def add_note(self, note: str) -> "ToolResult":
        """Return a copy with `note` appended to the existing note."""
        return replace(self, note=f"{self.note} {note}" if self.note else note)

    def shorten_text(self, options: ToolOptions) -> "ToolResult":
        """Return a result whose text is summarised or truncated to `options.max_chars`."""
        result = self
        limit = options.max_chars
        shown = self.data if self.success else self.error
        text = to_text(shown)
        if len(text) > limit and self.success and options.summarise:
            try:
                shown = options.summarise(self.data)
            except Exception as error:  # The tool has run, so its result must be returned.
                result = self.add_note(f"Summarising failed ({describe_error(error)[:200]}).")
            else:
                note = f"A summary. The whole result has {len(text):,} characters."
                text = to_text(shown)
                result = replace(self, short=text if shown is None else shown).add_note(note)
        if len(text) <= limit:
            return result
        prefix, note = _truncate_items(shown, limit) or _truncate_text(text, limit)
        return replace(result, short=prefix).add_note(note)


def _truncate_items(data: Any, limit: int) -> tuple[Any, str] | None:
    if not isinstance(data, list):
        return None
    lengths = accumulate(len(to_text([item])) for item in data)
    kept_count = len(list(takewhile(lambda length: length <= limit, lengths)))
    return (
        (data[:kept_count], f"Cut to the first {kept_count:,} of {len(data):,} items.")
        if kept_count
        else None
    )


def _truncate_text(text: str, limit: int) -> tuple[Any, str]:
    # JSON escaping lengthens the text, so scale the limit by the same ratio.
    kept_count = limit * limit // (len(json.dumps(text[:limit], ensure_ascii=False)) - 2)
    return text[:kept_count], f"Cut to the first {kept_count:,} of {len(text):,} characters."
