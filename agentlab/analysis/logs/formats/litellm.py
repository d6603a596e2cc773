"""LiteLLM's standard logging payload, and the rows of its spend logs."""

from dataclasses import replace

from agentlab.analysis.logs.formats.bodies import read_call
from agentlab.analysis.logs.messages import convert_settings
from agentlab.analysis.logs.records import Event, Labels, Row
from agentlab.analysis.logs.values import (
    add_cost,
    decode_container,
    get_first,
    get_object,
    get_text,
    parse_interval,
    parse_tags,
    parse_usage,
)

_MODEL_CALL_TYPES = ("completion", "responses", "messages", "generate_content", "pass_through")
_REDACTED = "redacted-by-litellm"


def matches(row: Row) -> bool:
    """Return whether `row` is a logging payload."""
    return "startTime" in row and bool(row.keys() & {"response_cost", "call_type", "prompt_tokens"})


def read_events(row: Row) -> list[Event]:
    """Return the model call in `row`. Embeddings and other operations are not model calls."""
    call_type = get_text(row, "call_type") or "completion"
    if not any(name in call_type for name in _MODEL_CALL_TYPES):
        return []
    request = decode_container(row.get("messages")) or get_object(row, "proxy_server_request")
    error = None
    if row.get("status") == "failure":
        error = get_text(row, "error_str") or "error"
    call = read_call(
        request or None,
        row.get("response"),
        id=get_text(row, "litellm_call_id", "id", "request_id"),
        # Unless the application sets them, these ids are new for each call, so they are no session.
        trace=get_text(row, "session_id", "trace_id"),
        error=error,
        **parse_interval(row.get("startTime"), row.get("endTime")),
    )
    if any(message["content"] == _REDACTED for message in call.messages):
        call.messages = []
        call.reply = None
    if tags := parse_tags(row.get("request_tags")):
        call.labels = Labels(tags=tags)
    call.settings = convert_settings(get_object(row, "model_parameters")) | call.settings
    call.model = get_text(row, "model") or call.model
    usage = call.usage or parse_usage(get_object(row, "metadata").get("usage_object"))
    call.usage = add_cost(usage or parse_usage(row), get_first(row, "response_cost", "spend"))
    if call.usage and row.get("cache_hit") in (True, "True"):
        call.usage = replace(call.usage, cost=0.0)
    return [call]
