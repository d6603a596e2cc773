"""Langfuse observations, traces and scores, from a blob storage export or from the API.

An enriched observation has its session. In the legacy layout, only the row of its trace has it.
The API's field names are in camel case.
"""

from typing import Any

from agentlab.analysis.logs.formats.bodies import read_call, read_tool_result
from agentlab.analysis.logs.messages import convert_settings
from agentlab.analysis.logs.records import Event, Labels, ModelCall, Row, ToolExecution
from agentlab.analysis.logs.values import (
    add_cost,
    build_usage,
    decode_container,
    decode_json,
    get_first,
    get_object,
    get_text,
    parse_interval,
    parse_number,
    parse_tags,
    parse_usage,
)
from agentlab.trace import Usage

_OBSERVATION_TYPES = frozenset(
    {"GENERATION", "SPAN", "EVENT", "AGENT", "TOOL", "CHAIN"}
    | {"RETRIEVER", "EVALUATOR", "EMBEDDING", "GUARDRAIL"}
)
_TRACE_KEYS = frozenset({"project_id", "projectId", "bookmarked", "observations", "htmlPath"})


def matches(row: Row) -> bool:
    """Return whether `row` is an observation, a trace, a score or the manifest of an export."""
    return _is_observation(row) or _is_score(row) or _is_trace(row) or "exportSource" in row


def _is_observation(row: Row) -> bool:
    return str(row.get("type")) in _OBSERVATION_TYPES and ("trace_id" in row or "traceId" in row)


def _is_score(row: Row) -> bool:
    return "value" in row and "name" in row and ("data_type" in row or "dataType" in row)


def _is_trace(row: Row) -> bool:
    if "id" not in row or row.keys() & {"messages", "request", "response"}:
        return False
    has_session = "session_id" in row or "sessionId" in row
    return bool(row.keys() & _TRACE_KEYS) or (has_session and "timestamp" in row and "name" in row)


def read_events(row: Row) -> list[Event]:
    """Return the events of `row`. A trace from the API contains its observations and scores."""
    session = get_text(row, "session_id", "sessionId")
    trace = get_text(row, "trace_id", "traceId")
    if _is_observation(row):
        return [_read_observation(row, session, trace)]
    if _is_score(row):
        value = parse_number(row["value"], "value")
        if value is None or get_first(row, "data_type", "dataType") not in ("NUMERIC", "BOOLEAN"):
            return []
        return [Event(session=session, trace=trace, labels=Labels(scores={row["name"]: value}))]
    if "exportSource" in row:
        return []
    trace = get_text(row, "id")
    events = [Event(session=session, trace=trace, labels=Labels(tags=parse_tags(row.get("tags"))))]
    for child in [*(row.get("observations") or ()), *(row.get("scores") or ())]:
        if isinstance(child, dict):
            events += read_events(child | {"trace_id": trace})
    return events


def _read_observation(row: Row, session: str | None, trace: str | None) -> Event:
    error = None
    if row.get("level") == "ERROR":
        error = get_text(row, "status_message", "statusMessage") or "error"
    tags = parse_tags(row.get("tags"))
    common: Row = {
        "id": get_text(row, "id"),
        "parent_id": get_text(row, "parent_observation_id", "parentObservationId"),
        "session": session,
        "trace": trace,
        "error": error,
        "labels": Labels(tags=tags) if tags else None,
        # The column `latency` is in seconds or milliseconds, depending on the export's age.
        **parse_interval(
            get_first(row, "start_time", "startTime"), get_first(row, "end_time", "endTime")
        ),
    }
    if row["type"] == "GENERATION":
        return _read_generation(row, common)
    if row["type"] == "TOOL":
        result, call_id = read_tool_result(row.get("output"))
        name = get_text(row, "name") or "tool"
        arguments = decode_json(decode_container(row.get("input")))
        return ToolExecution(
            name=name, call_id=call_id, arguments=arguments, result=result, **common
        )
    if error and not common["parent_id"]:
        common["labels"] = Labels(tags=tags, status="error", error=error)
    return Event(**common)


def _read_generation(row: Row, common: Row) -> ModelCall:
    request = _decode_field(row.get("input"))
    if isinstance(request, list):
        # The LangChain integration appends each tool definition as a message.
        tools = [item["content"] for item in request if _is_tool_definition(item)]
        messages = [item for item in request if not _is_tool_definition(item)]
        request = {"messages": messages, "tools": tools}
    call = read_call(request, _decode_field(row.get("output")), accepts_any=True, **common)
    parameters = get_object(row, "model_parameters", "modelParameters")
    call.settings = convert_settings(parameters | {"tools": None}) | call.settings
    call.model = get_text(row, "provided_model_name", "providedModelName", "model") or call.model
    usage = _read_usage(
        get_object(row, "usage_details", "usageDetails") or get_object(row, "usage")
    )
    cost = get_first(row, "total_cost", "totalCost", "calculatedTotalCost")
    cost = cost or get_object(row, "cost_details", "costDetails").get("total")
    call.usage = add_cost(usage or call.usage, cost)
    return call


def _decode_field(value: Any) -> Any:
    """Return the data in `value`. Text may be stored as it is, or as a JSON string."""
    decoded = decode_json(decode_container(value))
    return decoded if isinstance(decoded, str | dict | list) else value


def _is_tool_definition(item: Any) -> bool:
    if get_first(item, "role") != "tool" or "tool_call_id" in item:
        return False
    content = item.get("content")
    return isinstance(content, dict) and bool(content.keys() & {"function", "name", "type"})


def _read_usage(details: Row) -> Usage | None:
    """Sum the categories in `details`. They are disjoint, so `input` excludes cached tokens."""
    if "input" not in details and "output" not in details:
        return parse_usage(details)
    counts: dict[str, float] = {}
    for name, value in details.items():
        if "priority" in name or "Cost" in name or "ephemeral" in name:
            continue
        fields = []
        if "input" in name or "cache" in name:
            fields = ["input"]
            if "cache" in name:
                fields.append("cache_write" if "creation" in name or "write" in name else "cached")
        elif "output" in name:
            fields = ["output", "reasoning"] if "reasoning" in name else ["output"]
        for field in fields:
            counts[field] = counts.get(field, 0) + (parse_number(value, name) or 0)
    # An application that reports `input` and `total` itself may count the details in `input`.
    total = parse_number(details.get("total"), "total")
    base = {name: parse_number(details.get(name), name) or 0 for name in ("input", "output")}
    if total == sum(base.values()):
        counts |= base
    return build_usage(counts)
