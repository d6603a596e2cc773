"""The request and response bodies of Chat Completions, Responses and Anthropic Messages.

Tracing tools store these bodies, or parts of them, so every adapter uses this module.
"""

from typing import Any

from agentlab.analysis.logs.messages import (
    convert_messages,
    convert_reply,
    convert_settings,
    convert_system,
    is_message,
    unwrap_message,
)
from agentlab.analysis.logs.records import ModelCall, Row
from agentlab.analysis.logs.values import (
    decode_container,
    decode_json,
    get_first,
    get_object,
    get_text,
    parse_usage,
)
from agentlab.models.streams import assemble_stream
from agentlab.plain import to_json_line, to_text

_FINISH_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_calls",
    "tool_call": "tool_calls",
    "function_call": "tool_calls",
    "max_tokens": "length",
    "max_output_tokens": "length",
    "model_length": "length",
}


def read_call(
    request: Any, response: Any, *, accepts_any: bool = False, **event_fields: Any
) -> ModelCall:
    """Return the call with the bodies `request` and `response`, and the given `event_fields`.

    With `accepts_any`, an object that is no body is the text of a prompt or a reply. Tracing tools
    log any function's arguments and result that way.
    """
    call = ModelCall(**event_fields)
    request = decode_container(request)
    _read_request(call, request)
    _read_response(call, response)
    if accepts_any and request and not (call.messages or call.previous_response_id):
        call.messages = [{"role": "user", "content": to_text(request)}]
    if accepts_any and response and not (call.reply or call.error or call.usage):
        call.reply = {"role": "assistant", "content": to_text(response)}
    return call


def read_tool_result(output: Any) -> tuple[Any, str | None]:
    """Return the result in a tool's logged `output`, and its call id if it is a tool message."""
    output = decode_json(decode_container(output))
    message = unwrap_message(output) if isinstance(output, dict) else {}
    if "tool_call_id" in message and "content" in message:
        return decode_json(message["content"]), get_text(message, "tool_call_id")
    return output, None


def _read_request(call: ModelCall, request: Any) -> None:
    if not isinstance(request, dict):
        call.messages = convert_messages(request)
        return
    if "role" in request:
        call.messages = convert_messages([request])
        return
    items = get_first(request, "messages", "input", "prompt", "contents")
    call.messages = convert_system(request) + convert_messages(items)
    call.settings = convert_settings(request)
    call.model = get_text(request, "model")
    call.previous_response_id = get_text(request, "previous_response_id")
    call.has_instructions = bool(request.get("instructions"))


def _read_response(call: ModelCall, logged: Any) -> None:
    response = decode_container(logged)
    if isinstance(response, list) and response and get_first(response[0], "choices") is not None:
        body = b"\n".join(b"data: " + to_json_line(chunk) for chunk in response)
        response = response[0] | {"choices": None} | assemble_stream(body)
    if isinstance(response, list) and response and all(map(_is_content_block, response)):
        response = {"content": response}
    if isinstance(response, dict):
        _read_response_object(call, response)
    elif isinstance(response, list) and any(map(is_message, response)):
        call.reply = convert_reply(response)
    is_text = isinstance(logged, str) and not (call.error or call.usage)
    if call.reply is None and response and (is_text or isinstance(response, list)):
        call.reply = {"role": "assistant", "content": to_text(logged)}


def _is_content_block(item: Any) -> bool:
    return get_first(item, "type") in ("text", "tool_use", "thinking", "redacted_thinking")


def _read_response_object(call: ModelCall, response: Row) -> None:
    response = unwrap_message(response)
    reported = get_first(response, "usage", "usage_metadata")
    call.usage = parse_usage(reported, response.get("service_tier"))
    metadata = get_object(response, "response_metadata")
    call.model = get_text(response, "model") or get_text(metadata, "model_name") or call.model
    call.response_id = get_text(response, "id")
    reason = get_first(response, "stop_reason", "finish_reason")
    if choices := response.get("choices"):
        choice = choices[0]
        message = get_first(choice, "message") or {"content": choice.get("text")}
        call.reply = convert_reply([message | {"role": "assistant"}])
        reason = get_first(choice, "finish_reason", "stop_reason")
    elif isinstance(response.get("output"), list):
        call.reply = convert_reply(response["output"]) if response["output"] else None
        reason = get_object(response, "incomplete_details").get("reason")
        call.previous_response_id = call.previous_response_id or get_text(
            response, "previous_response_id"
        )
    elif response.keys() & {"content", "parts", "tool_calls", "function_call"}:
        call.reply = convert_reply([response | {"role": "assistant"}])
    elif response.get("type") == "function_call":
        call.reply = convert_reply([response])
    if call.reply is None and (error := response.get("error")):
        call.error = call.error or describe_error(error)
    call.finish_reason = convert_finish_reason(reason)


def convert_finish_reason(reason: Any) -> str | None:
    """Return the Chat Completions name of the finish `reason`."""
    return _FINISH_REASONS.get(str(reason), str(reason)) if reason else None


def describe_error(error: Any) -> str | None:
    """Return the message of a logged `error`, which is text or an object, or None for no error."""
    return to_text(get_first(error, "message") or error) if error else None
