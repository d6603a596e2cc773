"""Rows that hold the request and the response of one model call."""

from typing import Any

from agentlab.analysis.logs.formats.bodies import describe_error, read_call
from agentlab.analysis.logs.formats.conversations import (
    MESSAGE_KEYS,
    read_row_times,
    read_row_usage,
)
from agentlab.analysis.logs.records import Event, Row
from agentlab.analysis.logs.values import (
    add_cost,
    decode_container,
    get_first,
    get_object,
    get_text,
    parse_time,
)


def matches(row: Row) -> bool:
    """Return whether `row` is a logged call. The request's fields may be those of the row."""
    if row.get("request") is not None:
        return True
    if _find_response(row) is None:
        return False
    items = decode_container(get_first(row, *MESSAGE_KEYS))
    if isinstance(items, list) and items:
        # A conversation may repeat its last reply in another column.
        return get_text(items[-1], "role") != "assistant"
    return bool(items)


def _find_response(row: Row) -> Any:
    if get_first(row, "object") == "chat.completion" or isinstance(row.get("output"), list):
        return row
    return get_first(row, "response", "output", "completion")


def read_events(row: Row) -> list[Event]:
    """Return the model call in `row`."""
    request = decode_container(row.get("request") or row)
    response = _find_response(row)
    # Proxies and batch files wrap each body with its URL or status code.
    request = get_object(request, "body") or request
    response = get_object(response, "body") or response
    if not isinstance(request, dict):
        request = row | {"messages": request}
    call = read_call(request, response, error=describe_error(row.get("error")))
    if not call.messages and not call.previous_response_id:
        raise ValueError(f"expected messages or input in the request; got {request!r:.60}.")
    if call.reply is None and not call.error and not call.usage:
        if response:
            raise ValueError(f"expected a reply or an error in the response; got {response!r:.60}.")
        call.error = "The log has no response."
    call.session = get_text(row, "conversation_id", "session_id", "thread_id")
    if conversation := get_first(request, "conversation") if request is not row else None:
        call.session = call.session or get_text(conversation, "id") or str(conversation)
    call.trace = get_text(row, "trace_id")
    call.model = call.model or get_text(row, "model")
    call.usage = add_cost(call.usage, row.get("cost")) if call.usage else read_row_usage(row)
    call.start, call.seconds = read_row_times(row)
    if call.start is None:
        call.start = parse_time(get_first(response, "created", "created_at"))
    return [call]
