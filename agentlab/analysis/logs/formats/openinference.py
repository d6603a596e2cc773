"""Span attributes under the OpenInference conventions."""

from agentlab.analysis.logs.formats.attributes import collect_items, flatten_attributes
from agentlab.analysis.logs.formats.bodies import convert_finish_reason, read_tool_result
from agentlab.analysis.logs.messages import convert_messages, convert_reply, convert_settings
from agentlab.analysis.logs.records import Event, ModelCall, Row, ToolExecution
from agentlab.analysis.logs.values import (
    add_cost,
    build_usage,
    decode_json,
    get_first,
    get_object,
    get_text,
)

_COUNT_ATTRIBUTES = {
    "input": "llm.token_count.prompt",
    "output": "llm.token_count.completion",
    "cached": "llm.token_count.prompt_details.cache_read",
    "cache_write": "llm.token_count.prompt_details.cache_write",
    "reasoning": "llm.token_count.completion_details.reasoning",
}


def find_span_kind(row: Row) -> str | None:
    """Return the OpenInference kind of the span `row`, or None if it follows other conventions."""
    attributes = row["attributes"]
    nested = get_object(get_object(attributes, "openinference"), "span").get("kind")
    kind = attributes.get("openinference.span.kind") or nested or row.get("span_kind")
    return str(kind).upper() if kind else None


def read_span(kind: str, name: str, attributes: Row, common: Row) -> Event:
    """Return the event for the span `name` of `kind`. `common` has the fields of `Event`."""
    attributes = flatten_attributes(attributes)
    common = common | {"session": get_text(attributes, "session.id")}
    if kind == "TOOL":
        result, call_id = read_tool_result(attributes.get("output.value"))
        return ToolExecution(
            name=get_text(attributes, "tool.name") or name,
            call_id=get_text(attributes, "tool.id", "tool_call.id") or call_id,
            arguments=decode_json(attributes.get("input.value")),
            result=result,
            **common,
        )
    if kind != "LLM":
        return Event(**common)
    request = get_object(attributes, "llm.invocation_parameters")
    if tools := [tool.get("tool.json_schema") for tool in collect_items(attributes, "llm.tools")]:
        request = request | {"tools": tools}
    inputs = list(map(_convert_message, collect_items(attributes, "llm.input_messages")))
    outputs = list(map(_convert_message, collect_items(attributes, "llm.output_messages")))
    usage = build_usage({field: attributes.get(key) for field, key in _COUNT_ATTRIBUTES.items()})
    return ModelCall(
        messages=convert_messages(inputs),
        reply=convert_reply(outputs) if outputs else None,
        settings=convert_settings(request),
        model=get_text(attributes, "llm.model_name") or get_text(request, "model"),
        usage=add_cost(usage, attributes.get("llm.cost.total")),
        finish_reason=convert_finish_reason(attributes.get("llm.finish_reason")),
        **common,
    )


def _convert_message(fields: Row) -> Row:
    calls = [
        {
            "id": call.get("tool_call.id"),
            "name": call.get("tool_call.function.name"),
            "arguments": call.get("tool_call.function.arguments"),
        }
        for call in collect_items(fields, "message.tool_calls")
    ]
    if name := fields.get("message.function_call_name"):
        calls.append(
            {"name": name, "arguments": fields.get("message.function_call_arguments_json")}
        )
    parts = [
        {"type": part.get("message_content.type", "text"), "text": text}
        for part in collect_items(fields, "message.contents")
        if (text := part.get("message_content.text"))
    ]
    call_id = fields.get("message.tool_call_id")
    return {
        # The Anthropic instrumentation gives a tool's result the role of its enclosing message.
        "role": "tool" if call_id else fields.get("message.role", "assistant"),
        "content": get_first(fields, "message.content") or parts,
        "name": fields.get("message.name"),
        "tool_call_id": call_id,
        "tool_calls": calls,
    }
