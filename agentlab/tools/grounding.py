"""Validation that an argument comes from the user or a tool result, not from the model."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from decimal import Decimal
from typing import Any

from pydantic import AfterValidator, ValidationInfo
from pydantic_core import PydanticCustomError

from agentlab.models.messages import to_messages
from agentlab.plain import to_data
from agentlab.trace import Message, Trace

UNGROUNDED = "ungrounded"
_GROUPED_NUMBER = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?!\d)")
_parent_call: ContextVar["tuple[GroundingSources, Any] | None"] = ContextVar(
    "agentlab_caller", default=None
)


class GroundingSources:
    """The user's messages and the tool results in `task`, `trace` and `earlier_messages`."""

    def __init__(self, task: Any, trace: Trace, earlier_messages: Sequence[Message] = ()) -> None:
        self._earlier_messages = earlier_messages
        self._task = task
        self._trace = trace
        self._parent_call = _parent_call.get()

    @contextmanager
    def track_call(self, arguments: Any) -> Iterator[None]:
        """Mark `arguments` as model-generated, so that a sub-agent cannot use them as a source."""
        token = _parent_call.set((self, arguments))
        try:
            yield
        finally:
            _parent_call.reset(token)

    def contains_value(self, value: Any) -> bool:
        """Return whether every string and number in `value` occurs in a source."""
        value = float(value) if isinstance(value, Decimal) else value
        return all(self._contains_leaf(leaf) for leaf in _iter_leaves(to_data(value)))

    def _contains_leaf(self, leaf: Any) -> bool:
        task_contents = [
            message.get("content")
            for message in to_messages(self._task)
            if message["role"] in ("user", "tool")
        ]
        if self._parent_call and _occurs_in(leaf, self._parent_call[1]):
            return self._parent_call[0]._contains_leaf(leaf)
        if _occurs_in(
            leaf, [task_contents, *(span.edited for span in self._trace.spans if span.edited)]
        ):
            return True
        for span in self._trace.spans:
            if (
                span.status == "ok"
                and span.kind in ("human", "tool")
                and _occurs_in(leaf, span.output)
            ):
                # An echoed argument, as in "Nothing found for 9999", is not a source.
                may_echo = span.kind == "tool" and span.decided_by == "model"
                if not (may_echo and _occurs_in(leaf, span.input)):
                    return True
        return _occurs_in_history(leaf, self._earlier_messages)


def is_inside_tool_call() -> bool:
    """Return whether the caller runs inside a tool call that a model requested."""
    return _parent_call.get() is not None


def _occurs_in_history(leaf: Any, messages: Sequence[Message]) -> bool:
    """Return whether `leaf` is in a user message, or in a tool result but not in its call."""
    arguments_by_id = {}
    for message in messages:
        for call in message.get("tool_calls") or ():
            arguments_by_id[call.get("id")] = call.get("function", {}).get("arguments")
        if message["role"] == "user" and _occurs_in(leaf, message.get("content")):
            return True
        if message["role"] == "tool" and _occurs_in(leaf, _parse_json(message.get("content"))):
            arguments = arguments_by_id.get(message.get("tool_call_id"))
            if not _occurs_in(leaf, _parse_json(arguments)):
                return True
    return False


def _parse_json(text: Any) -> Any:
    """Return the data in the JSON `text`, whose escapes would hide a value, or else `text`."""
    with suppress(ValueError, TypeError, RecursionError):
        return json.loads(text)
    return text


def _iter_leaves(data: Any, include_keys: bool = False) -> Iterator[Any]:
    if isinstance(data, dict):
        yield from _iter_leaves([*(data if include_keys else ()), *data.values()], include_keys)
    elif isinstance(data, list):
        for item in data:
            yield from _iter_leaves(item, include_keys)
    elif data is not None and not isinstance(data, bool):
        yield data


def _occurs_in(leaf: Any, data: Any) -> bool:
    """Return whether `leaf` is a whole word or number in `data`: 104 is not in "1042"."""
    text = "\n".join(map(str, _iter_leaves(data, include_keys=True)))
    if isinstance(leaf, str):
        pattern = rf"(?<![a-z0-9]){re.escape(leaf.strip().casefold())}(?![a-z0-9])"
        return bool(leaf.strip() and re.search(pattern, text.casefold()))
    ungrouped_text = _GROUPED_NUMBER.sub(lambda number: number[0].replace(",", ""), text)
    sign = "-" if leaf < 0 else ""
    numbers = re.findall(rf"{sign}(?<!\d)(?<!\d\.)\d+(?:\.\d+)?", ungrouped_text)
    return Decimal(str(leaf)) in map(Decimal, numbers)


def _validate_grounded(value: Any, info: ValidationInfo) -> Any:
    if isinstance(info.context, GroundingSources) and not info.context.contains_value(value):
        raise PydanticCustomError(UNGROUNDED, "must come from the user or an earlier result")
    return value


Grounded = AfterValidator(_validate_grounded)
"""`order_id: Annotated[int, Grounded]`: the user is asked for a value that has no source."""
