"""Span names and attributes under OpenTelemetry's GenAI conventions, which are not yet stable.

Error texts and notes can quote prompts and replies, so they count as content.
"""

from dataclasses import dataclass
from typing import Any

from agentlab.models.pricing import ListedPrice, Pricing, calculate_cost
from agentlab.plain import to_text
from agentlab.statuses import BILLABLE, NOT_FAILED
from agentlab.trace import Message, Shadow, Span, Trace

Attributes = dict[str, Any]  # a value of None is omitted from the exported span

_SETTINGS = ("max_tokens", "temperature", "top_p", "seed", "frequency_penalty", "presence_penalty")
# genai-prices identifiers that differ from the values of `gen_ai.provider.name`
_PROVIDER_NAMES = {
    "aws": "aws.bedrock",
    "azure": "azure.ai.openai",
    "google": "gcp.gen_ai",
    "mistral": "mistral_ai",
    "x-ai": "x_ai",
}


@dataclass
class SpanDescription:
    """An OpenTelemetry span without its parent and timestamps.

    Args:
        error_type: The status, if it is a failure.
        error: The failure's message, if content is exported.
        is_remote: Whether the span's kind is CLIENT.
    """

    name: str
    attributes: Attributes
    error_type: str | None = None
    error: str | None = None
    is_remote: bool = False


def describe_outcome(
    name: str, attributes: Attributes, status: str, error: str | None, content: bool
) -> SpanDescription:
    """Describe the span `name`, which ended with `status`. `error` is kept only with `content`."""
    error_type = None if status in NOT_FAILED else status
    attributes = attributes | {"agentlab.status": status}
    return SpanDescription(name, attributes, error_type, error if content else None)


def describe_run(trace: Trace) -> SpanDescription:
    """Describe the root span of `trace`, which records neither a variant nor its outcome."""
    attributes = {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.conversation.id": trace.task_id,
        "agentlab.cost": trace.cost,
    }
    return SpanDescription("invoke_agent", attributes)


def describe_shadow(shadow: Shadow, identifiers: Attributes, content: bool) -> SpanDescription:
    """Describe the root span of `shadow`. `identifiers` name the run that it belongs to."""
    attributes = identifiers | {
        "agentlab.purpose": "shadow",
        "agentlab.step": shadow.step,
        "agentlab.agree": shadow.agree,
    }
    name = f"shadow {shadow.step}"
    return describe_outcome(name, attributes, shadow.status, shadow.error, content)


def describe_span(
    span: Span, pricing: Pricing | None, content: bool, has_children: bool
) -> SpanDescription:
    """Describe `span`.

    Args:
        pricing: The pricing of the span's model, which identifies its provider.
        content: Whether to include inputs, outputs, notes and the error text.
        has_children: Whether another span has this one as its parent.
    """
    attributes: Attributes = {
        "agentlab.kind": span.kind,
        "agentlab.decided_by": span.decided_by,
        "agentlab.live": span.live,
        "agentlab.untimed": span.untimed,
        "agentlab.retries": span.retries or None,
        "agentlab.waited": span.waited or None,
    }
    name = span.name
    input_key = "agentlab.input"
    output_key = "agentlab.output"
    if span.kind == "model":
        name = f"chat {span.model}"
        attributes |= _get_model_call_attributes(span, pricing, content)
    elif span.kind == "tool":
        # The name of an unknown tool is model output, and therefore content.
        tool_name = span.name if content or span.status != "unknown_tool" else "unknown"
        name = f"execute_tool {tool_name}"
        input_key = "gen_ai.tool.call.arguments"
        output_key = "gen_ai.tool.call.result"
        attributes |= {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": tool_name}
    elif not content and not has_children and _is_note(span):
        name = "note"
    if content and span.kind != "model":
        attributes[input_key] = format_value(span.input)
        attributes[output_key] = format_value(span.output)
        attributes["agentlab.notes"] = "\n".join(span.notes) or None
    description = describe_outcome(name, attributes, span.status, span.error, content)
    description.is_remote = span.kind == "model"
    return description


def format_value(value: object) -> str | None:
    """Return `value` as attribute text, or None if it is None."""
    return None if value is None else to_text(value)


def _is_note(span: Span) -> bool:
    """Return whether `span` is an empty step, whose name is the free text of `run.note`."""
    has_data = span.input is not None or span.output is not None or span.transition or span.notes
    return span.kind == "step" and span.status == "ok" and not has_data


def _get_model_call_attributes(span: Span, pricing: Pricing | None, content: bool) -> Attributes:
    settings = span.input or {}
    reply = span.output or {}
    finish_reason = reply.get("finish_reason")
    attributes = {f"gen_ai.request.{name}": settings.get(name) for name in _SETTINGS} | {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": span.model,
        "gen_ai.response.finish_reasons": [finish_reason] if finish_reason else None,
        "agentlab.name": span.name,
    }
    if isinstance(pricing, ListedPrice) and not pricing.borrowed:
        attributes["gen_ai.provider.name"] = _PROVIDER_NAMES.get(pricing.provider, pricing.provider)
    usage = span.usage
    if usage:
        attributes["agentlab.call_cost"] = calculate_cost(pricing, usage, span.at)
    if usage and (usage.estimated or (span.status != "ok" and span.status in BILLABLE)):
        # The log has no usage, or the call was cancelled or timed out before the server sent any.
        attributes["agentlab.estimated_tokens"] = usage.input + usage.output
        attributes["agentlab.estimated_output_tokens"] = usage.output
    elif usage:
        attributes |= {
            "gen_ai.usage.input_tokens": usage.input,
            "gen_ai.usage.output_tokens": usage.output,
            "gen_ai.usage.cache_read.input_tokens": usage.cached,
            "gen_ai.usage.cache_write.input_tokens": usage.cache_write,
            "gen_ai.usage.reasoning.output_tokens": usage.reasoning,
        }
    if content:
        attributes["gen_ai.input.messages"] = to_text(list(map(_convert_message, span.messages)))
        if tools := settings.get("tools"):
            attributes["gen_ai.tool.definitions"] = to_text(list(map(_convert_tool, tools)))
        if message := reply.get("message"):
            output = _convert_message(message) | {"finish_reason": finish_reason}
            attributes["gen_ai.output.messages"] = to_text([output])
    return attributes


def _convert_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Convert an OpenAI `tool` definition to the GenAI format, which has no nested function."""
    return {"type": "function", **tool["function"]} if "function" in tool else tool


def _convert_message(message: Message) -> dict[str, Any]:
    """Convert an OpenAI chat `message` to the GenAI format of a role and parts."""
    role = message.get("role", "assistant")
    body = message.get("content")
    if role == "tool":
        part = {"type": "tool_call_response", "id": message.get("tool_call_id"), "response": body}
        return {"role": role, "parts": [part]}
    parts: list[object] = []
    if isinstance(body, list):
        parts.extend(map(_convert_part, body))
    elif body:
        parts.append(_convert_part(body))
    for call in message.get("tool_calls") or []:
        parts.append({"type": "tool_call", "id": call.get("id"), **call.get("function", {})})
    return {"role": role, "parts": parts}


def _convert_part(part: object) -> object:
    text = part.get("text", part) if isinstance(part, dict) else part
    return {"type": "text", "content": text} if isinstance(text, str) else text
