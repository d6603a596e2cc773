"""Parsing and validation of the body of a successful HTTP response."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from agentlab.models import responses_api, streams
from agentlab.models.failures import parse_json_object
from agentlab.models.responses_api import ITEMS_FIELD
from agentlab.models.usage import read_usage
from agentlab.trace import Usage

_MAX_NESTING_DEPTH = 64  # Copying and serialization are recursive.
_FAILED_FINISH_REASONS = ("error", "abort", "network_error", "insufficient_system_resource")
_STANDARD_FINISH_REASONS = {
    "max_tokens": "length",
    "model_length": "length",
    "model_context_window_exceeded": "length",
    "safety": "content_filter",
    "recitation": "content_filter",
    "prohibited_content": "content_filter",
    "sensitive": "content_filter",
    "refusal": "content_filter",
    "content_filter": "content_filter",
    "length": "length",
}


@dataclass(slots=True)
class ParsedReply:
    """`fields` is the decoded body. `choice` is None if it is malformed or reports an error."""

    fields: dict[str, Any]
    usage: Usage | None = None
    choice: dict[str, Any] | None = None


def parse_reply(body: bytes, content_type: str, is_responses_api: bool) -> ParsedReply:
    """Parse `body`, a JSON object or an event stream, even if `content_type` is wrong.

    `is_responses_api` is whether it has the Responses format instead of Chat Completions.
    """
    reply = ParsedReply({})
    with suppress(AttributeError, LookupError, TypeError, ValueError, RecursionError):
        fields = parse_json_object(body)
        if not fields and (content_type == "text/event-stream" or b"data:" in body):
            fields = streams.assemble_stream(body)
        reply.fields = fields
        usage = responses_api.to_chat_usage(fields) if is_responses_api else fields.get("usage")
        reply.usage = read_usage(usage, fields.get("service_tier"))
        reply.choice = _extract_choice(
            responses_api.to_chat_response(fields) if is_responses_api else fields
        )
    return reply


def _extract_choice(fields: dict[str, Any]) -> dict[str, Any] | None:
    """Return the stored fields of the first choice, or None if it is malformed or failed."""
    choice = fields["choices"][0]
    reason = (choice.get("finish_reason") or "").lower()
    if fields.get("error") or choice.get("error") or reason in _FAILED_FINISH_REASONS:
        return None
    standard_reason = _STANDARD_FINISH_REASONS.get(reason.partition(":")[0])
    message = choice.get("message")
    if message is None and standard_reason:  # Gemini omits it when no text was produced.
        message = {"role": "assistant", "content": None}
    if not isinstance(message, dict) or not _is_message(message):
        return None
    stored: dict[str, Any] = {"message": message}
    if reason:
        stored["finish_reason"] = standard_reason or choice["finish_reason"]
    if choice.get("logprobs"):
        stored["logprobs"] = choice["logprobs"]
    return stored if _is_within_depth(stored) else None


def _is_message(message: dict[str, Any]) -> bool:
    content = message.get("content")
    return (
        _is_optional_text(message.get("refusal") or None)
        and (not isinstance(content, list) or all(isinstance(part, dict) for part in content))
        and _is_list_of(_is_tool_call, message.get("tool_calls") or [])
        and _is_list_of(_is_output_item, message.get(ITEMS_FIELD, []))
    )


def _is_tool_call(call: dict[str, Any]) -> bool:
    function = call.get("function", {})
    return (
        isinstance(call.get("id"), str | int | None)
        and isinstance(function, dict)
        and _is_optional_text(function.get("name"))
    )


def _is_output_item(item: dict[str, Any]) -> bool:
    if item.get("type") == "message":
        return _is_list_of(_is_content_part, item.get("content"))
    if item.get("type") == "function_call":
        return item.keys() >= {"name", "arguments"}
    return isinstance(item.get("type"), str)


def _is_content_part(part: dict[str, Any]) -> bool:
    text = part.get("text", part.get("refusal"))
    return isinstance(part.get("type"), str) and isinstance(text, str)


def _is_optional_text(value: object) -> bool:
    return value is None or isinstance(value, str)


def _is_list_of(is_valid: Callable[[dict[str, Any]], bool], items: object) -> bool:
    return isinstance(items, list) and all(
        isinstance(item, dict) and is_valid(item) for item in items
    )


def _is_within_depth(value: dict[str, Any] | list[Any], depth: int = _MAX_NESTING_DEPTH) -> bool:
    children = value.values() if isinstance(value, dict) else value
    containers = [part for part in children if isinstance(part, dict | list)]
    return not containers or (
        depth > 0 and all(_is_within_depth(part, depth - 1) for part in containers)
    )
