"""Conversion of each API's messages and tool definitions to those of Chat Completions.

Reasoning and vendor fields are omitted. A reply often loses them when it is sent back as history,
and conversations are rebuilt by comparing the two.
"""

from typing import Any

from agentlab.analysis.logs.records import Row
from agentlab.analysis.logs.values import decode_container, get_first, get_text
from agentlab.plain import to_text
from agentlab.trace import Message

SYSTEM_ROLES = ("system", "developer")
_ROLES = {
    **{role: role for role in (*SYSTEM_ROLES, "user", "assistant", "tool")},
    "function": "tool",
    "human": "user",
    "ai": "assistant",
    "model": "assistant",
}
_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_REASONING_TYPES = ("reasoning", "thinking", "redacted_thinking")
_CALL_TYPES = ("tool_use", "tool_call", "function_call", "custom_tool_call")
_RESULT_TYPES = (
    "tool_result",
    "tool_call_response",
    "function_call_output",
    "custom_tool_call_output",
)
_SETTINGS = (
    "frequency_penalty",
    "max_tokens",
    "parallel_tool_calls",
    "presence_penalty",
    "response_format",
    "seed",
    "temperature",
    "tool_choice",
    "top_p",
)


def is_message(value: Any) -> bool:
    """Return whether `value` is one message or one Responses item."""
    if not isinstance(value, dict):
        return False
    value = unwrap_message(value)
    item_types = (*_CALL_TYPES, *_RESULT_TYPES, *_REASONING_TYPES, "human", "ai")
    return value.get("role") is not None or value.get("type") in item_types


def convert_messages(items: Any) -> list[Message]:
    """Return the messages for `items`: a list of messages or Responses items, or a user's text."""
    items = decode_container(items)
    if items is None:
        return []
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    if not isinstance(items, list):
        raise ValueError(f"expected a list of messages; got {items!r:.60}.")
    messages: list[Message] = []
    for item in items:
        append_item(messages, item)
    return messages


def append_item(messages: list[Message], item: Any) -> None:
    """Convert the message or Responses item `item`, and append it to `messages`."""
    if not isinstance(item, dict):
        raise ValueError(f"expected a message object; got {item!r:.60}.")
    item = unwrap_message(item)
    item_type = str(item.get("type"))
    if item.get("role") is not None or item_type in _ROLES:
        messages += _convert_message(item)
    elif item_type in _CALL_TYPES:
        # The text and the calls of one response are separate items.
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": None})
        messages[-1].setdefault("tool_calls", []).append(_convert_call(item))
    elif item_type in _RESULT_TYPES:
        messages.append(_convert_result(item))
    elif item.get("type") in (None, "message", *_TEXT_TYPES):
        raise ValueError(f"expected a message with a role; got {item!r:.60}.")
    # Other items are reasoning, or the calls of tools that the provider runs within one response.


def unwrap_message(item: Row) -> Row:
    """Return the fields of `item`, which may be a serialized LangChain message."""
    if "lc" in item and isinstance(item.get("kwargs"), dict):
        role = item["id"][-1].removesuffix("Chunk").removesuffix("Message").lower()
        return {**item["kwargs"], "type": role}
    if str(item.get("type")) in _ROLES and isinstance(item.get("data"), dict):
        return {**item["data"], "type": item["type"]}
    return item


def convert_reply(items: list[Any]) -> Message:
    """Return one assistant message with the text and the tool calls of all `items`."""
    replies = [message for message in convert_messages(items) if message["role"] == "assistant"]
    if len(replies) == 1:
        return replies[0]
    parts = [part for reply in replies for part in _list_parts(reply["content"])]
    calls = [call for reply in replies for call in reply.get("tool_calls", ())]
    return _build_message("assistant", parts, calls)


def _convert_message(item: Row) -> list[Message]:
    """Return the messages for `item`. Tool results within it become messages of their own."""
    logged_role = item.get("role") or item.get("type")
    role = _ROLES.get(str(logged_role).lower())
    if role is None:
        raise ValueError(f"expected the role system, user, assistant or tool; got {logged_role!r}.")
    content = get_first(item, "content", "parts", "refusal")
    calls = list(map(_convert_call, _list_calls(item)))
    results = []
    parts = []
    has_listed_calls = bool(calls)
    for part in _list_parts(content):
        part_type = part.get("type") if isinstance(part, dict) else None
        if part_type in _RESULT_TYPES:
            results.append(_convert_result(part))
        elif part_type not in _CALL_TYPES:
            parts.append(part)
        elif not has_listed_calls:  # LangChain has each call in both places.
            calls.append(_convert_call(part))
    if role == "tool":
        return results or [_convert_result(item)]
    if results and not parts and not calls:
        return results
    return [*results, _build_message(role, parts, calls)]


def _list_calls(item: Row) -> list[Any]:
    calls = decode_container(item.get("tool_calls"))
    if not calls and isinstance(extra := item.get("additional_kwargs"), dict):
        return _list_calls(extra)
    if not calls:
        return [item["function_call"]] if item.get("function_call") else []
    if not isinstance(calls, list):
        raise ValueError(f"expected a list for tool_calls; got {calls!r:.60}.")
    return calls


def _list_parts(content: Any) -> list[Any]:
    if content is None:
        return []
    return content if isinstance(content, list) else [content]


def _build_message(role: str, parts: list[Any], calls: list[Row]) -> Message:
    content = _join_parts(parts)
    if calls:
        return {"role": role, "content": content or None, "tool_calls": calls}
    return {"role": role, "content": content}


def _join_parts(parts: list[Any]) -> str | list[Row]:
    """Return the text of `parts`, or a list of content parts if some are not text."""
    if len(parts) == 1 and isinstance(parts[0], str):
        return parts[0]
    converted = []
    for part in parts:
        if not isinstance(part, dict) or not ("type" in part or "text" in part):
            converted.append({"type": "text", "text": to_text(part)})
        elif part.get("type", "text") in _TEXT_TYPES:
            text = get_first(part, "text", "content", "refusal") or ""
            converted.append({"type": "text", "text": to_text(text)})
        elif part["type"] not in _REASONING_TYPES:
            converted.append({key: part[key] for key in part if key != "cache_control"})
    if all(part["type"] == "text" for part in converted):
        return "\n".join(part["text"] for part in converted if part["text"])
    return converted


def _convert_call(call: Any) -> Row:
    if not isinstance(call, dict):
        raise ValueError(f"expected a tool call object; got {call!r:.60}.")
    function = get_first(call, "function", "custom")
    source = function if isinstance(function, dict) else call
    name = get_text(source, "name", "function")
    if name is None:
        raise ValueError(f"expected a tool call with a name; got {call!r:.60}.")
    arguments = get_first(source, "arguments", "input", "args")
    return {
        "id": get_text(call, "call_id", "id") or "",
        "type": "function",
        "function": {"name": name, "arguments": "{}" if arguments is None else to_text(arguments)},
    }


def _convert_result(item: Row) -> Message:
    content = get_first(item, "content", "output", "response", "result", "parts")
    error = item.get("error")
    if error and not content:
        content = get_first(error, "message") or error
    is_parts = isinstance(content, list) and bool(content) and all(map(_is_content_part, content))
    call_id = get_text(item, "tool_call_id", "tool_use_id", "call_id")
    if item.get("type") == "tool_call_response":
        call_id = get_text(item, "id")
    message: Message = {
        "role": "tool",
        "tool_call_id": call_id or "",
        "content": _join_parts(content)
        if is_parts
        else to_text("" if content is None else content),
    }
    if name := get_text(item, "name", "function"):
        message["name"] = name
    if error or item.get("is_error") or item.get("status") == "error":
        message["is_error"] = True
    return message


def _is_content_part(value: Any) -> bool:
    """Return whether `value` is a content part, as opposed to an item of a tool's own list."""
    if not isinstance(value, dict):
        return False
    if value.get("type") in _TEXT_TYPES:
        return "text" in value or "content" in value
    return value.get("type") in ("image", "image_url", "input_image", "input_file", "document")


def convert_system(request: Row) -> list[Message]:
    """Return the system message for a `request` that has it outside its list of messages."""
    content = _join_parts(_list_parts(get_first(request, "system", "instructions")))
    return [{"role": "system", "content": content}] if content else []


def convert_settings(request: Row) -> Row:
    """Return the sampling settings and the tool definitions of `request`."""
    settings = {name: request[name] for name in _SETTINGS if request.get(name) is not None}
    if limit := get_first(request, "max_completion_tokens", "max_output_tokens"):
        settings["max_tokens"] = limit
    if tools := decode_container(get_first(request, "tools", "functions")):
        if not isinstance(tools, list):
            raise ValueError(f"expected a list for tools; got {tools!r:.60}.")
        settings["tools"] = list(map(_convert_tool, tools))
    return settings


def _convert_tool(tool: Any) -> Row:
    tool = decode_container(tool)
    if isinstance(tool, str):
        tool = {"name": tool}
    if not isinstance(tool, dict):
        raise ValueError(f"expected a tool definition object; got {tool!r:.60}.")
    source = tool["function"] if isinstance(tool.get("function"), dict) else tool
    function = {
        "name": get_text(source, "name", "type"),
        "description": source.get("description"),
        "parameters": decode_container(get_first(source, "parameters", "input_schema")),
    }
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}
