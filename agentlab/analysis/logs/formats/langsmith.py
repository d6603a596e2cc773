"""LangSmith runs, from the API, the SDK or a bulk export."""

from datetime import UTC, datetime
from typing import Any

from agentlab.analysis.logs.formats.bodies import describe_error, read_call, read_tool_result
from agentlab.analysis.logs.messages import convert_settings
from agentlab.analysis.logs.records import Event, Labels, ModelCall, Row, ToolExecution
from agentlab.analysis.logs.values import (
    add_cost,
    decode_container,
    get_first,
    get_object,
    get_text,
    parse_interval,
    parse_number,
    parse_tags,
    parse_usage,
)


def matches(row: Row) -> bool:
    """Return whether `row` is a run."""
    return "run_type" in row


def read_events(row: Row) -> list[Event]:
    """Return the events for the run `row` and its `child_runs`."""
    metadata = get_object(get_object(row, "extra"), "metadata")
    # Each segment of `dotted_order` is an ancestor's start time, "Z" and its id.
    segments = [part.partition("Z") for part in (get_text(row, "dotted_order") or "").split(".")]
    start = get_first(row, "start_time")
    if start is None and segments[-1][1]:
        start = datetime.strptime(segments[-1][0], "%Y%m%dT%H%M%S%f").replace(tzinfo=UTC)
    common: Row = {
        "id": get_text(row, "id"),
        "parent_id": get_text(row, "parent_run_id") or (segments[-2][2] if segments[1:] else None),
        # The run's own `session_id` is that of its project.
        "session": get_text(metadata, "thread_id", "session_id", "conversation_id"),
        "trace": get_text(row, "trace_id") or segments[0][2] or get_text(row, "id"),
        "error": describe_error(row.get("error")),
        **parse_interval(start, row.get("end_time")),
    }
    event: Event
    if row["run_type"] == "llm":
        event = _read_model_call(row, metadata, common)
    elif row["run_type"] == "tool":
        result, call_id = read_tool_result(_unwrap_value(row.get("outputs"), "output"))
        arguments = decode_container(_unwrap_value(row.get("inputs"), "input"))
        name = get_text(row, "name") or "tool"
        event = ToolExecution(
            name=name, call_id=call_id, arguments=arguments, result=result, **common
        )
    else:
        # The token counts of a chain are the sums of its descendants, so they are not read.
        event = Event(**common)
    if not event.parent_id:
        event.labels = _read_labels(row, event)
    events = [event]
    for child in decode_container(row.get("child_runs")) or ():
        events += read_events(child | {"trace_id": event.trace, "parent_run_id": event.id})
    return events


def _unwrap_value(value: Any, key: str) -> Any:
    """Return the content of `value` if it is an object with only the wrapper `key`."""
    value = decode_container(value)
    return value[key] if isinstance(value, dict) and list(value) == [key] else value


def _read_labels(row: Row, root: Event) -> Labels:
    averages = {
        name: parse_number(get_first(statistics, "avg"), name)
        for name, statistics in get_object(row, "feedback_stats").items()
    }
    has_failed = bool(root.error) and type(root) is Event
    return Labels(
        case=get_text(row, "reference_example_id"),
        scores={name: value for name, value in averages.items() if value is not None} or None,
        tags=parse_tags(row.get("tags")),
        status="error" if has_failed else None,
        error=root.error if has_failed else None,
    )


def _read_model_call(row: Row, metadata: Row, common: Row) -> ModelCall:
    request = get_object(row, "inputs")
    batch = get_first(request, "messages", "prompts")
    # LangChain logs a batch of one request.
    if isinstance(batch, list) and batch and isinstance(batch[0], list | str):
        request = request | {"messages": batch[0]}
    outputs = get_object(row, "outputs")
    response = _unwrap_value(outputs, "output")
    if generations := outputs.get("generations"):
        first = generations[0][0] if isinstance(generations[0], list) else generations[0]
        response = get_first(first, "message", "text")
    elif "messages" in outputs or "message" in outputs:
        response = get_first(outputs, "messages", "message")
    call = read_call(request, response, accepts_any=True, **common)
    parameters = get_object(get_object(row, "extra"), "invocation_params")
    call.settings = convert_settings(parameters) | call.settings
    call.model = (
        call.model
        or get_text(metadata, "ls_model_name")
        or get_text(parameters, "model", "model_name")
    )
    columns = {
        "input_tokens": row.get("prompt_tokens"),
        "output_tokens": row.get("completion_tokens"),
        "input_token_details": get_object(row, "prompt_token_details"),
        "output_token_details": get_object(row, "completion_token_details"),
    }
    usage = (
        call.usage
        or parse_usage(outputs.get("usage_metadata") or metadata.get("usage_metadata"))
        or parse_usage(get_first(get_object(outputs, "llm_output"), "token_usage", "usage"))
        or parse_usage(columns)
    )
    call.usage = add_cost(usage, row.get("total_cost"))
    return call
