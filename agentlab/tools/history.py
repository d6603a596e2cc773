"""Comparing a tool call with the earlier calls of its run."""

from typing import Any

from agentlab.plain import compute_digest, digest_value, to_data
from agentlab.run import Run
from agentlab.tools.tool import Tool
from agentlab.trace import Span


class WriteInput(dict[str, Any]):
    """The `Span.input` of a declared write.

    `exact_digest` identifies arguments that their JSON data does not, such as secrets.
    """

    exact_digest: str | None = None


def create_span_input(tool: Tool, arguments: dict[str, Any]) -> Any:
    """Return the `arguments` of a call to `tool` as the JSON data of a span."""
    data = to_data(arguments)
    if not (tool.writes and isinstance(data, dict)):
        return data
    write_input = WriteInput(data)
    exact_digest = digest_value(arguments)
    if exact_digest != compute_digest(data):
        write_input.exact_digest = exact_digest
    return write_input


def get_exact_digest(span: Span) -> str | None:
    """Return the `exact_digest` of the input of `span`, if it has one."""
    return span.input.exact_digest if isinstance(span.input, WriteInput) else None


def is_same_call(first: Span, second: Span) -> bool:
    """Return whether `first` and `second` call the same tool with the same arguments."""
    return _has_same_data(first, second) and get_exact_digest(first) == get_exact_digest(second)


def _has_same_data(first: Span, second: Span) -> bool:
    return first.name == second.name and first.input == second.input


def reserve_idempotency_key(run: Run, call: Span) -> str:
    """Return the first key for `call` that no running or successful call of `run` holds."""
    identity = [run.state.identity, call.name, call.input]
    if exact_digest := get_exact_digest(call):
        # The first value omits its digest, so that it keeps its key in a released journal.
        first = next((span for span in run.trace.tool_calls if _has_same_data(span, call)), call)
        if get_exact_digest(first) != exact_digest:
            identity.append(exact_digest)
    occurrence = 0
    while (key := compute_digest([*identity, occurrence], 32)) in run.state.idempotency_keys:
        occurrence += 1
    run.state.idempotency_keys.add(key)
    return key
