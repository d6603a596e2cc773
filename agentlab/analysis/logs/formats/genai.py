"""Span attributes under OpenTelemetry's GenAI conventions, including their older spellings."""

from dataclasses import replace
from typing import Any

from agentlab.analysis.logs.formats.attributes import collect_items
from agentlab.analysis.logs.formats.bodies import convert_finish_reason
from agentlab.analysis.logs.messages import (
    convert_messages,
    convert_reply,
    convert_settings,
    convert_system,
)
from agentlab.analysis.logs.records import (
    Event,
    HumanExchange,
    Labels,
    ModelCall,
    Row,
    ToolExecution,
)
from agentlab.analysis.logs.values import (
    add_cost,
    build_usage,
    decode_container,
    decode_json,
    get_first,
    get_object,
    get_text,
    parse_number,
    parse_tags,
)
from agentlab.trace import Usage

_MODEL_OPERATIONS = ("chat", "generate_content", "text_completion", "completion")
_COUNT_SPELLINGS = {
    "input": ("input_tokens", "prompt_tokens"),
    "output": ("output_tokens", "completion_tokens"),
    "cached": (
        "cache_read.input_tokens",
        "cache_read_input_tokens",
        "input_tokens.cached",
        "details.cache_read_tokens",
    ),
    "cache_write": (
        "cache_write.input_tokens",
        "cache_creation.input_tokens",
        "cache_creation_input_tokens",
        "details.cache_write_tokens",
    ),
    "reasoning": ("reasoning.output_tokens", "reasoning_tokens", "details.reasoning_tokens"),
}
_REQUEST_PREFIX = "gen_ai.request."
_MESSAGE_EVENTS = {
    f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")
}


def read_span(
    name: str, attributes: Row, span_events: list[tuple[str, Row]], links: list[str], common: Row
) -> Event:
    """Return the event for the span `name`.

    Args:
        attributes: The span's attributes.
        span_events: The name and the attributes of each of its events, which may hold the content.
        links: The ids of the traces that it links to.
        common: The fields of `Event`.
    """
    common = common | {
        "session": get_text(attributes, "gen_ai.conversation.id", "session.id"),
        "status": get_text(attributes, "agentlab.status"),
    }
    if attributes.get("agentlab.untimed"):
        common |= {"start": None, "seconds": None}
    operation = get_text(attributes, "gen_ai.operation.name", "llm.request.type")
    if operation == "execute_tool" or (operation is None and "gen_ai.tool.name" in attributes):
        arguments = get_first(attributes, "gen_ai.tool.call.arguments", "tool_arguments")
        decided_by = attributes.get("agentlab.decided_by")
        return ToolExecution(
            name=get_text(attributes, "gen_ai.tool.name") or name.removeprefix("execute_tool "),
            call_id=get_text(attributes, "gen_ai.tool.call.id"),
            arguments=decode_json(arguments),
            result=decode_json(get_first(attributes, "gen_ai.tool.call.result", "tool_response")),
            decided_by=decided_by if decided_by in ("code", "model") else None,
            **common,
        )
    has_model = bool(get_first(attributes, "gen_ai.request.model", "gen_ai.response.model"))
    if operation in _MODEL_OPERATIONS or (operation is None and has_model):
        return _read_model_call(attributes, span_events, common)
    if attributes.get("agentlab.kind") == "human":
        text = attributes.get("agentlab.input")
        answer = attributes.get("agentlab.output")
        return HumanExchange(topic=name, text=text, answer=answer, **common)
    # The usage of an agent's span is the sum of its calls, so it is not read.
    event = Event(labels=_read_labels(attributes, links, common["error"]), **common)
    event.is_standalone = bool(event.labels and (event.labels.variant or event.labels.purpose))
    return event


def _read_model_call(attributes: Row, span_events: list[tuple[str, Row]], common: Row) -> ModelCall:
    inputs = []
    outputs = []
    for name, fields in span_events:
        body = decode_container(fields.get("gen_ai.event.content"))
        body = body if isinstance(body, dict) else fields
        if name in _MESSAGE_EVENTS:
            inputs.append({"role": _MESSAGE_EVENTS[name], "tool_call_id": body.get("id"), **body})
        elif name == "gen_ai.choice":
            reply = decode_container(body.get("message"))
            reply = reply if isinstance(reply, dict) else {"content": reply}
            outputs.append(reply | {"role": "assistant"})
        elif name.startswith("gen_ai."):
            attributes = fields | attributes
    inputs = _read_messages(attributes, "gen_ai.input.messages", "gen_ai.prompt", "user") or inputs
    outputs = (
        _read_messages(attributes, "gen_ai.output.messages", "gen_ai.completion", "assistant")
        or outputs
    )
    messages = convert_messages(inputs)
    if not (messages and messages[0]["role"] == "system"):
        system = decode_container(attributes.get("gen_ai.system_instructions"))
        messages = convert_system({"system": system}) + messages
    request = {
        key.removeprefix(_REQUEST_PREFIX): value
        for key, value in attributes.items()
        if key.startswith(_REQUEST_PREFIX)
    }
    tools = attributes.get("gen_ai.tool.definitions")
    request["tools"] = tools or collect_items(attributes, "llm.request.functions")
    reasons = decode_container(attributes.get("gen_ai.response.finish_reasons"))
    reason = reasons[0] if isinstance(reasons, list) and reasons else reasons
    return ModelCall(
        messages=messages,
        # Each output message is one choice.
        reply=convert_reply(outputs[:1]) if outputs else None,
        settings=convert_settings(request),
        model=get_text(attributes, "gen_ai.response.model", "gen_ai.request.model"),
        name=get_text(attributes, "agentlab.name") or "chat",
        usage=_read_usage(attributes),
        finish_reason=convert_finish_reason(reason),
        response_id=get_text(attributes, "gen_ai.response.id"),
        previous_response_id=get_text(request, "previous_response_id", "previous_response.id"),
        has_instructions="gen_ai.system_instructions" in attributes,
        **common,
    )


def _read_messages(attributes: Row, key: str, older_key: str, default_role: str) -> list[Any]:
    """Return the messages in the attribute `key`, or else in or under `older_key`."""
    if logged := attributes.get(key):
        messages = decode_container(logged)
        if not isinstance(messages, list):
            raise ValueError(f"{key} is not a JSON list. A limit on its length may have cut it.")
        return list(map(decode_container, messages))
    if logged := decode_container(attributes.get(older_key)):
        return logged if isinstance(logged, list) else [{"role": default_role, "content": logged}]
    return [
        {"role": default_role, **fields, "tool_calls": _read_flattened_calls(fields)}
        for fields in collect_items(attributes, older_key)
    ]


def _read_flattened_calls(fields: Row) -> list[Row]:
    return [
        {name.removeprefix("function."): value for name, value in call.items()}
        for call in collect_items(fields, "tool_calls")
    ]


def _read_usage(attributes: Row) -> Usage | None:
    counts = {
        field: get_first(attributes, *(f"gen_ai.usage.{name}" for name in spellings))
        for field, spellings in _COUNT_SPELLINGS.items()
    }
    total = parse_number(attributes.get("agentlab.estimated_tokens"), "the estimated tokens")
    output = parse_number(attributes.get("agentlab.estimated_output_tokens"), "the output tokens")
    if total and output is not None:
        counts = {"input": total - output, "output": output}
    usage = build_usage(counts)
    if usage and total:
        usage = replace(usage, estimated=True)
    return add_cost(usage, get_first(attributes, "agentlab.call_cost", "gen_ai.usage.cost"))


def _read_labels(attributes: Row, links: list[str], error: str | None) -> Labels | None:
    """Return the evaluation result of a span, and what `to_otel` writes about a trial."""
    label = str(attributes.get("gen_ai.evaluation.score.label")).lower()
    passed = {"pass": True, "fail": False}.get(label)
    purpose = attributes.get("agentlab.purpose")
    if passed is None and purpose is None and "agentlab.variant" not in attributes:
        return None
    score = parse_number(attributes.get("gen_ai.evaluation.score.value"), "the score")
    scores = get_object(attributes, "agentlab.scores")
    repeat = attributes.get("agentlab.repeat")
    labels = Labels(
        variant=get_text(attributes, "agentlab.variant"),
        case=get_text(attributes, "agentlab.case"),
        repeat=None if repeat is None else int(repeat),
        passed=passed,
        score=None if score == passed else score,
        scores={name: float(value) for name, value in scores.items()} or None,
        reason=get_text(attributes, "gen_ai.evaluation.explanation"),
        status=get_text(attributes, "agentlab.status"),
        error=error,
        tags=parse_tags(attributes.get("agentlab.tags")),
        input=decode_container(attributes.get("agentlab.input")),
        output=decode_container(attributes.get("agentlab.output")),
        expected=decode_json(attributes.get("agentlab.expected")),
        setups=links,
    )
    if purpose in ("judge", "user", "shadow", "setup"):
        labels.purpose = purpose
        labels.passed = attributes.get("agentlab.agree")
        labels.step = get_text(attributes, "agentlab.step")
    return labels
