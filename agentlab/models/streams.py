"""Assembly of a server-sent event stream into one reply."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_REPEATED_FIELDS = ("role", "id", "type", "name", "format")  # Never concatenated across chunks.


def assemble_stream(body: bytes) -> dict[str, Any]:
    """Return the non-streaming form of the stream `body`, without choices if it is truncated."""
    choice: dict[str, Any] = {"message": {"role": "assistant", "content": None}}
    reply: dict[str, Any] = {}
    finished_items = []
    for event in _iter_events(body):
        event_type = event.get("type")
        if event_type == "response.output_item.done":
            finished_items.append(event["item"])
        if event_type in ("response.completed", "response.incomplete", "response.failed"):
            response = dict(event["response"])
            return response | {"output": response.get("output") or finished_items}
        # Each usage is a running total.
        reply["usage"] = event.get("usage") or reply.get("usage")
        reply["service_tier"] = event.get("service_tier") or reply.get("service_tier")
        if event.get("error") or event_type == "error":
            return reply | {"error": event.get("error") or event}
        for choice_chunk in (event.get("choices") or [])[:1]:
            reply["usage"] = choice_chunk.get("usage") or reply["usage"]
            if choice_chunk.get("error"):
                reply["error"] = choice_chunk["error"]
            _merge_delta(
                choice,
                {"message": choice_chunk.get("delta"), "logprobs": choice_chunk.get("logprobs")},
            )
            choice["finish_reason"] = choice_chunk.get("finish_reason") or choice.get(
                "finish_reason"
            )
    for call in choice["message"].get("tool_calls", ()):
        call.pop("index", None)
    is_complete = choice.get("finish_reason") or body.rstrip().endswith(b"[DONE]")
    return reply | {"choices": [choice]} if is_complete and reply else reply


def _iter_events(body: bytes) -> Iterator[dict[str, Any]]:
    """Yield the JSON object of each event, whose data may span several lines."""
    data = b""
    is_error = False
    for line in body.removeprefix(b"\xef\xbb\xbf").splitlines():
        field, _, value = line.partition(b":")
        if not line:
            data = b""
            is_error = False
        elif field == b"event":
            is_error = value.strip() == b"error"
        elif field in (b"data", b"error"):
            data += value
            with suppress(ValueError):
                event = json.loads(data)
                data = b""
                if isinstance(event, dict):
                    yield {"type": "error"} | event if is_error or field == b"error" else event


def _merge_delta(merged: dict[str, Any], delta: dict[str, Any]) -> None:
    for key, addition in delta.items():
        previous = merged.get(key)
        if addition is None:
            continue
        if key == "tool_calls":
            for call in addition:
                _merge_delta(_find_or_add_call(call, merged.setdefault(key, [])), call)
        elif isinstance(addition, dict):
            _merge_delta(merged.setdefault(key, {}), addition)
        elif key == "content" and previous and addition and type(previous) is not type(addition):
            merged[key] = _to_content_parts(previous) + _to_content_parts(
                addition
            )  # Reasoning parts, then plain text.
        elif (
            previous
            and addition
            and isinstance(addition, str | list)
            and key not in _REPEATED_FIELDS
        ):
            merged[key] = previous + addition
        else:
            merged[key] = previous or addition


def _to_content_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _find_or_add_call(delta: dict[str, Any], calls: list[dict[str, Any]]) -> dict[str, Any]:
    # Some servers give every call the same index, or none, so a new id also starts a new call.
    for call in calls[::-1]:
        has_matching_id = delta.get("id") in (None, "", call.get("id"))
        if has_matching_id and call.get("index") == delta.get("index"):
            return call
    calls.append({})
    return calls[-1]
