"""Rows that hold a whole conversation, as a list of messages or Responses items."""

from typing import Any

from agentlab.analysis.logs.formats.bodies import convert_finish_reason, describe_error
from agentlab.analysis.logs.messages import (
    append_item,
    convert_settings,
    convert_system,
    unwrap_message,
)
from agentlab.analysis.logs.records import Event, Labels, ModelCall, Row, Transcript
from agentlab.analysis.logs.values import (
    add_cost,
    decode_container,
    get_first,
    get_object,
    get_text,
    parse_interval,
    parse_number,
    parse_usage,
)
from agentlab.trace import Usage

MESSAGE_KEYS = ("messages", "items", "input")


def matches(row: Row) -> bool:
    """Return whether `row` is a conversation."""
    return "messages" in row or any(isinstance(row.get(key), list) for key in MESSAGE_KEYS)


def read_events(row: Row) -> list[Event]:
    """Return the transcript in `row`."""
    items = decode_container(get_first(row, *MESSAGE_KEYS))
    if not isinstance(items, list) or not items:
        raise ValueError(f"expected a list of messages; got {items!r:.60}.")
    transcript = read_transcript(items, row)
    transcript.session = get_text(row, "conversation_id", "session_id", "thread_id")
    transcript.usage = read_row_usage(row)
    transcript.start, transcript.seconds = read_row_times(row)
    if error := describe_error(row.get("error")):
        transcript.labels = Labels(status="error", error=error)
    return [transcript]


def read_transcript(items: list[Any], request: Row) -> Transcript:
    """Return the transcript of `items`, with the system prompt, tools and model of `request`."""
    messages = convert_system(request)
    calls = {}
    for item in items:
        append_item(messages, item)
        item = unwrap_message(item)
        usage = parse_usage(get_first(item, "usage", "usage_metadata"))
        model = get_text(item, "model")
        if "response_metadata" in item:
            model = get_text(get_object(item, "response_metadata"), "model_name", "model")
        if usage or model:
            reason = convert_finish_reason(get_first(item, "stop_reason", "finish_reason"))
            calls[len(messages) - 1] = ModelCall(usage=usage, model=model, finish_reason=reason)
    return Transcript(
        messages=messages,
        calls=calls,
        settings=convert_settings(request),
        model=get_text(request, "model"),
    )


def read_row_usage(row: Row) -> Usage | None:
    """Return the usage and cost in the columns of `row`."""
    return add_cost(parse_usage(row.get("usage")) or parse_usage(row), row.get("cost"))


def read_row_times(row: Row) -> tuple[float | None, float | None]:
    """Return the start time and the duration in the columns of `row`."""
    interval = parse_interval(
        get_first(row, "start", "start_time", "started_at", "timestamp"),
        get_first(row, "end", "end_time", "ended_at"),
    )
    seconds = parse_number(row.get("latency"), "latency")
    milliseconds = parse_number(get_first(row, "latency_ms", "duration_ms"), "latency_ms")
    if seconds is None and milliseconds is not None:
        seconds = milliseconds / 1000
    if seconds is not None and seconds < 0:
        raise ValueError(f"expected latency >= 0; got {seconds:g}.")
    return interval["start"], interval["seconds"] if seconds is None else seconds
