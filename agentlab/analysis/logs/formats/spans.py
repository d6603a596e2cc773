"""OpenTelemetry spans as OTLP JSON, as the Python SDK prints them, and as Phoenix exports them."""

from collections.abc import Iterator
from typing import Any

from agentlab.analysis.logs.formats import genai, openinference
from agentlab.analysis.logs.formats.attributes import decode_attributes
from agentlab.analysis.logs.records import Event, Labels, Row
from agentlab.analysis.logs.values import (
    decode_container,
    get_first,
    get_object,
    get_text,
    parse_interval,
)

_SPAN_ID_KEYS = ("spanId", "span_id", "context.span_id")
_TRACE_ID_KEYS = ("traceId", "trace_id", "context.trace_id")
_ERROR_CODES = (2, "STATUS_CODE_ERROR", "ERROR")
_COLUMN_PREFIX = "attributes."


def iter_spans(request: Row) -> Iterator[Any]:
    """Yield the spans of the OTLP export `request`."""
    for resource in get_first(request, "resourceSpans", "resource_spans") or ():
        for scope in get_first(resource, "scopeSpans", "scope_spans") or ():
            yield from scope.get("spans") or ()


def matches(row: Row) -> bool:
    """Return whether `row` is a span. A logged call may have a span id too."""
    if "request" in row or "messages" in row:
        return False
    return bool(_get_id(row, _SPAN_ID_KEYS)) or (
        "attributes" in row and bool(_get_id(row, _TRACE_ID_KEYS))
    )


def _get_id(row: Row, keys: tuple[str, ...]) -> str | None:
    return get_text(row, *keys) or get_text(row.get("context"), *keys)


def decode_row(row: Row) -> Row:
    """Return the span `row` with its attributes as one dict."""
    attributes = decode_attributes(row.get("attributes"))
    for column, value in row.items():
        if column.startswith(_COLUMN_PREFIX) and value is not None:
            attributes[column.removeprefix(_COLUMN_PREFIX)] = value
    return row | {"attributes": attributes}


def read_events(row: Row) -> list[Event]:
    """Return the event for the decoded span `row`, under either convention for its attributes."""
    attributes = row["attributes"]
    span_events = [
        (str(event.get("name")), decode_attributes(event.get("attributes")))
        for event in decode_container(row.get("events")) or ()
    ]
    common = {
        "id": _get_id(row, _SPAN_ID_KEYS),
        "parent_id": get_text(row, "parentSpanId", "parent_span_id", "parent_id"),
        "trace": _get_id(row, _TRACE_ID_KEYS),
        "error": _read_error(row, span_events),
        **parse_interval(
            get_first(row, "startTimeUnixNano", "start_time_unix_nano", "start_time"),
            get_first(row, "endTimeUnixNano", "end_time_unix_nano", "end_time"),
        ),
    }
    name = get_text(row, "name") or ""
    if kind := openinference.find_span_kind(row):
        event = openinference.read_span(kind, name, attributes, common)
    else:
        links = [_get_id(link, _TRACE_ID_KEYS) or "" for link in row.get("links") or ()]
        event = genai.read_span(name, attributes, span_events, links, common)
    if type(event) is Event and event.error and not event.parent_id and not event.labels:
        event.labels = Labels(status="error", error=event.error)
    return [event]


def _read_error(row: Row, span_events: list[tuple[str, Row]]) -> str | None:
    status = get_object(row, "status") or row
    error_type = get_text(row["attributes"], "error.type")
    if get_first(status, "code", "status_code") not in _ERROR_CODES and not error_type:
        return None
    exceptions = (get_text(attributes, "exception.message") for _, attributes in span_events)
    message = get_text(status, "message", "description", "status_message")
    return message or next(filter(None, exceptions), None) or error_type or "error"
