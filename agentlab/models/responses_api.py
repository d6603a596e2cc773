"""Conversion between the Responses API and Chat Completions, which is the internal format."""

import json
from contextlib import suppress
from typing import Any

from agentlab.models.messages import get_message_text
from agentlab.plain import to_text
from agentlab.trace import Message

Item = dict[str, Any]
# The text of a message, and the id, name and arguments of each of its tool calls.
NormalizedMessage = tuple[str, tuple[tuple[Any, Any, str], ...]]
# A message field for output items that Chat Completions cannot represent, such as reasoning.
ITEMS_FIELD = "output_items"
# A request field that groups the parameters that only the Responses API has.
RESPONSES_ONLY_FIELD = "responses"
FINISH_REASON_BY_INCOMPLETE_REASON = {
    "max_output_tokens": "length",
    "content_filter": "content_filter",
}
CHAT_USAGE_NAMES = {
    "input_tokens": "prompt_tokens",
    "output_tokens": "completion_tokens",
    "input_tokens_details": "prompt_tokens_details",
    "output_tokens_details": "completion_tokens_details",
}
NESTED_FIELDS = {"reasoning_effort": ("reasoning", "effort"), "verbosity": ("text", "verbosity")}


def to_responses_request(chat_request: dict[str, Any], output_limit: int) -> dict[str, Any]:
    """Convert `chat_request` to a Responses request. An `output_limit` of 0 means no limit."""
    # Chat Completions does not store replies by default, but this API does.
    request = {"store": False, **chat_request, **chat_request.get(RESPONSES_ONLY_FIELD, {})}
    request.pop(RESPONSES_ONLY_FIELD, None)
    request["input"] = [
        item
        for message in request.pop("messages")
        for item in _drop_unpaired_reasoning(to_input_items(message))
    ]
    if output_limit:
        request["max_output_tokens"] = max(16, output_limit)  # the API's minimum
    if "response_format" in request:
        output_format = _flatten_typed_object(request.pop("response_format"), "json_schema")
        request["text"] = request.get("text", {}) | {"format": output_format}
    for name, (group, nested_name) in NESTED_FIELDS.items():
        if name in request:
            request[group] = request.get(group, {}) | {nested_name: request.pop(name)}
    if request.pop("logprobs", None):
        request["include"] = [*request.get("include", ()), "message.output_text.logprobs"]
    if "tools" in request:  # "strict" defaults to true here, and to false in Chat Completions.
        request["tools"] = [
            {"strict": False} | _flatten_typed_object(tool, "function")
            if "function" in tool
            else tool
            for tool in request["tools"]
        ]
    if isinstance(request.get("tool_choice"), dict):
        request["tool_choice"] = _flatten_typed_object(request["tool_choice"], "function")
    return request


def _drop_unpaired_reasoning(items: list[Item]) -> list[Item]:
    """The API rejects a reasoning item without the output item that followed it."""
    while items and items[-1].get("type") == "reasoning":
        items = items[:-1]
    return items


def _flatten_typed_object(value: dict[str, Any], type_name: str) -> dict[str, Any]:
    return {"type": type_name, **value[type_name]} if type_name in value else value


def to_input_items(message: Message) -> list[Item]:
    """Convert the Chat Completions `message` to Responses input items."""
    role = message["role"]
    content = message.get("content") or ""
    if role == "assistant":
        text, calls = normalize_message(message)
        if ITEMS_FIELD in message:
            original = to_chat_message(message[ITEMS_FIELD])
            if normalize_message(original) == (text, calls):
                return list(message[ITEMS_FIELD])
        part = {"type": "output_text", "text": text, "annotations": []}
        if refusal := message.get("refusal"):
            part = {"type": "refusal", "refusal": refusal}
        message_items = (
            [{"type": "message", "role": role, "content": [part]}] if text or not calls else []
        )
        return message_items + [
            {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}
            for call_id, name, arguments in calls
        ]
    if isinstance(content, list):
        content = list(map(_to_input_part, content))
    if role == "tool":
        call_id = message["tool_call_id"]
        return [{"type": "function_call_output", "call_id": call_id, "output": content}]
    return [{"role": role, "content": content}]


def _to_input_part(part: dict[str, Any]) -> dict[str, Any]:
    match part:
        case {"type": "text", "text": text}:
            return {"type": "input_text", "text": text}
        case {"type": "image_url", "image_url": str(url)}:
            return {"type": "input_image", "image_url": url, "detail": "auto"}
        case {"type": "image_url", "image_url": image}:
            detail = image.get("detail", "auto")
            return {"type": "input_image", "image_url": image["url"], "detail": detail}
        case {"type": "file", "file": file}:
            return {"type": "input_file", **file}
    return part


def normalize_message(message: Message) -> NormalizedMessage:
    """Return the text and tool calls of the assistant `message`, without vendor fields."""
    calls = [
        (call.get("id"), call.get("function") or {}) for call in message.get("tool_calls") or ()
    ]
    return get_message_text(message), tuple(
        (call_id, function.get("name"), _normalize_arguments(function))
        for call_id, function in calls
    )


def _normalize_arguments(function: dict[str, Any]) -> str:
    """Return the arguments of `function` with standard whitespace. Frameworks reserialize them."""
    arguments = to_text(function.get("arguments") or "{}")
    with suppress(ValueError, RecursionError):
        return to_text(json.loads(arguments))
    return arguments


def to_chat_message(items: list[Item]) -> Message:
    """Convert the output `items` of one assistant turn to a Chat Completions message."""
    message_items = [item for item in items if item.get("type", "message") == "message"]
    message: Message = {
        "role": "assistant",
        "content": "".join(map(get_message_text, message_items)) or None,
    }
    if refusal := "".join(part.get("refusal", "") for part in _get_content_parts(message_items)):
        message["refusal"] = refusal
    calls = [item for item in items if item.get("type") == "function_call"]
    if calls:
        message["tool_calls"] = [
            {
                "id": call.get("call_id"),
                "type": "function",
                "function": {"name": call.get("name"), "arguments": call.get("arguments")},
            }
            for call in calls
        ]
    if len(message_items) + len(calls) < len(items) or any(
        item.get("phase") for item in message_items
    ):
        message[ITEMS_FIELD] = items
    return message


def _get_content_parts(message_items: list[Item]) -> list[dict[str, Any]]:
    return [
        part
        for item in message_items
        if isinstance(item["content"], list)
        for part in item["content"]
    ]


def to_chat_usage(response: dict[str, Any]) -> dict[str, Any]:
    """Return the usage of `response` with the field names of Chat Completions."""
    usage = response.get("usage")
    counts: dict[str, Any] = usage if isinstance(usage, dict) else {}
    return {CHAT_USAGE_NAMES.get(name, name): count for name, count in counts.items()}


def to_chat_response(response: dict[str, Any]) -> dict[str, Any]:
    """Convert `response` to Chat Completions format. Return {} if it failed or is unfinished."""
    reason = FINISH_REASON_BY_INCOMPLETE_REASON.get(
        (response.get("incomplete_details") or {}).get("reason", "")
    )
    items = response.get("output") or []
    is_unfinished = response.get("status") in ("failed", "cancelled", "in_progress", "queued")
    if is_unfinished or response.get("error") or not (items or reason):
        return {}
    message = to_chat_message(items)
    message_items = [item for item in items if item.get("type") == "message"]
    logprobs = [
        token for part in _get_content_parts(message_items) for token in part.get("logprobs") or ()
    ]
    choice = {
        "message": message,
        "finish_reason": reason or ("tool_calls" if "tool_calls" in message else "stop"),
        "logprobs": logprobs and {"content": logprobs},
    }
    return {"choices": [choice]}
