"""The Responses API of the run's OpenAI client. The server need not support that API."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from agentlab.errors import TrialError
from agentlab.models import responses_api
from agentlab.models.responses_api import (
    ITEMS_FIELD,
    Item,
    normalize_message,
    to_chat_message,
    to_input_items,
)
from agentlab.run.context import RunContext
from agentlab.run.openai_client import chat
from agentlab.trace import Message

_RESPONSES_ONLY_FIELDS = (
    "context_management",
    "include",
    "max_tool_calls",
    "reasoning",
    "text",
    "truncation",
)
_SERVER_STATE_FIELDS = ("background", "conversation", "prompt")


async def create_response(run: RunContext, body: dict[str, Any]) -> dict[str, Any]:
    """Send the Responses request `body` through `run`, and return a response object."""
    reply = await chat.send_request(run, _to_chat_request(run, body))
    response_id = f"{chat.get_reply_id(reply)}_{int(bool(body.get('instructions')))}"
    reasons = {
        chat_name: responses_name
        for responses_name, chat_name in responses_api.FINISH_REASON_BY_INCOMPLETE_REASON.items()
    }
    reason = reasons.get(reply.span.output.get("finish_reason"))
    names = {
        chat_name: responses_name
        for responses_name, chat_name in responses_api.CHAT_USAGE_NAMES.items()
    }
    usage = chat.format_usage(reply.span.usage) if reply.span.usage else {}
    items = enumerate(to_input_items(reply.message | {"role": "assistant"}))
    return {
        "id": f"resp_{response_id}",
        "object": "response",
        "created_at": chat.get_timestamp(reply),
        "model": run.options.model.name,
        "status": "incomplete" if reason else "completed",
        "incomplete_details": reason and {"reason": reason},
        "output": [_to_output_item(item, f"{response_id}_{index}") for index, item in items],
        "usage": {names.get(name, name): value for name, value in usage.items()} or None,
        "parallel_tool_calls": body.get("parallel_tool_calls", True),
        "tool_choice": body.get("tool_choice", "auto"),
        "tools": body.get("tools", []),
    }


def _to_output_item(item: Item, id_suffix: str) -> Item:
    return {"id": f"{'msg' if 'role' in item else 'fc'}_{id_suffix}", "status": "completed"} | item


def _to_chat_request(run: RunContext, body: dict[str, Any]) -> dict[str, Any]:
    fields = {name: value for name, value in body.items() if value not in (None, [], {})}
    for name in filter(fields.get, _SERVER_STATE_FIELDS):
        raise TrialError("error", f"{name} keeps state on the server, which cannot be replayed.")
    request_input = fields.pop("input", [])
    messages = _to_chat_messages(
        [{"role": "user", "content": request_input}]
        if isinstance(request_input, str)
        else request_input,
        run,
    )
    if previous_id := fields.pop("previous_response_id", None):
        messages = _get_history(previous_id, run) + messages
    if instructions := fields.pop("instructions", None):
        messages.insert(0, {"role": "system", "content": instructions})
    fields |= {"messages": messages, "max_tokens": fields.pop("max_output_tokens", None)}
    output_format = fields.get("text", {}).pop("format", None)
    if output_format and output_format["type"] != "text":
        fields["response_format"] = _nest_typed_object(output_format, "json_schema")
    for name, (group, nested_name) in responses_api.NESTED_FIELDS.items():
        fields[name] = fields.get(group, {}).pop(nested_name, None)
    if "tools" in fields:
        fields["tools"] = [_nest_typed_object(tool, "function") for tool in fields["tools"]]
    if isinstance(fields.get("tool_choice"), dict):
        fields["tool_choice"] = _nest_typed_object(fields["tool_choice"], "function")
    fields.pop("store", None)
    responses_only = {
        name: value for name in _RESPONSES_ONLY_FIELDS if (value := fields.pop(name, None))
    }
    return fields | {responses_api.RESPONSES_ONLY_FIELD: responses_only or None}


def _nest_typed_object(value: dict[str, Any], type_name: str) -> dict[str, Any]:
    inner = {key: part for key, part in value.items() if key != "type" and part is not None}
    return {"type": type_name, type_name: inner} if value.get("type") == type_name else value


def _get_history(response_id: str, run: RunContext) -> list[Message]:
    id_match = re.fullmatch(r"resp_\d+_(\d+)_([01])", response_id)
    for span in run.state.trace.calls:
        if id_match and span.id == int(id_match[1]) and span.output:
            return [*span.messages[int(id_match[2]) :], span.output["message"]]
    raise TrialError("error", "previous_response_id names no response of this trial.")


def _to_chat_messages(items: list[Item], run: RunContext) -> list[Message]:
    model_messages = chat.index_model_messages(run)
    messages = []
    for is_model_output, group in groupby(items, _is_model_output):
        if is_model_output:  # Use the traced message, whose vendor fields the server requires.
            message = to_chat_message(list(group))
            message.pop(ITEMS_FIELD, None)
            messages.append(model_messages.get(normalize_message(message), message))
        else:
            messages += map(_to_input_message, group)
    return messages


def _is_model_output(item: Item) -> bool:
    is_result = str(item.get("type")).endswith("_output")
    return not is_result and item.get("role", "assistant") == "assistant"


def _to_input_message(item: Item) -> Message:
    if "role" in item:
        role = "system" if item["role"] == "developer" else item["role"]
        return {"role": role, "content": _to_chat_content(item["content"])}
    if item["type"] != "function_call_output":
        raise TrialError("error", f"The run's client takes no {item['type']} item.")
    return {
        "role": "tool",
        "tool_call_id": item["call_id"],
        "content": _to_chat_content(item["output"]),
    }


def _to_chat_content(content: str | list[dict[str, Any]]) -> str | list[dict[str, Any]]:
    return content if isinstance(content, str) else list(map(_to_chat_part, content))


def _to_chat_part(part: dict[str, Any]) -> dict[str, Any]:
    match part:
        case {"type": "input_text", "text": text}:
            return {"type": "text", "text": text}
        case {"type": "input_image", "image_url": str(url)}:
            image = {"url": url, "detail": part.get("detail", "auto")}
            return {"type": "image_url", "image_url": image}
        case {"type": "input_file", **file}:
            return {"type": "file", "file": file}
    return part


def iter_stream_events(reply: dict[str, Any], body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the response `reply` as stream events. The request `body` does not affect them."""
    initial_response: Item = reply | {"status": "in_progress", "output": [], "usage": None}
    events = [("created", {"response": initial_response})]
    for index, item in enumerate(reply["output"]):
        location = {"output_index": index, "item_id": item["id"]}
        events += [(name, location | fields) for name, fields in _iter_item_events(item)]
    events.append((reply["status"], {"response": reply}))
    for number, (name, fields) in enumerate(events):
        yield {"type": f"response.{name}", "sequence_number": number} | fields


def _iter_item_events(item: Item) -> Iterator[tuple[str, dict[str, Any]]]:
    empty_fields: dict[str, Item] = {"message": {"content": []}, "function_call": {"arguments": ""}}
    yield "output_item.added", {"item": item | empty_fields.get(item["type"], {})}
    if item["type"] == "function_call":
        yield "function_call_arguments.delta", {"delta": item["arguments"]}
        yield "function_call_arguments.done", {key: item[key] for key in ("name", "arguments")}
    for index, part in enumerate(item["content"] if item["type"] == "message" else ()):
        key = "text" if "text" in part else "refusal"
        location = {"content_index": index, "logprobs": []}
        yield "content_part.added", location | {"part": part | {key: ""}}
        yield f"{part['type']}.delta", location | {"delta": part[key]}
        yield f"{part['type']}.done", location | {key: part[key]}
        yield "content_part.done", location | {"part": part}
    yield "output_item.done", {"item": item}
