"""Journal entries for tools that take `run` and declare no risk, whose bodies may write.

The steps of such a call have rows of their own. One more row holds the call's outcome and the
keys of those rows, so that a resume can skip the body and still account for its steps.
"""

import warnings
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from pydantic import TypeAdapter

from agentlab.errors import TrialError
from agentlab.plain import compute_digest, digest_value, to_data
from agentlab.replay.recording import Recording, Row, RowKey
from agentlab.run import Run
from agentlab.run.context import has_ended
from agentlab.run.model_call import charge_call
from agentlab.statuses import ENDS_RUN, INFRASTRUCTURE
from agentlab.tools.history import WriteInput
from agentlab.tools.invocation import deserialize_result, serialize_result
from agentlab.tools.tool import Tool
from agentlab.trace import Span

_REQUEST_PREFIX = "call:"
_enclosing_calls: ContextVar[tuple[Span, ...]] = ContextVar("agentlab_composite", default=())


def is_composite_row(row: Row) -> bool:
    """Return whether `row` holds the outcome of a composite call."""
    return row.request.startswith(_REQUEST_PREFIX)


class CompositeCalls:
    """The `CallStore` of the journal in `recording`."""

    def __init__(self, recording: Recording) -> None:
        self.identity: str | None = recording.header["journal"]
        self.has_legacy_rules = "rules" not in recording.header
        self.skipped_keys: set[RowKey] = set()
        self._recording = recording
        self._occurrences: Counter[str] = Counter()
        self._steps: list[tuple[Span, RowKey, tuple[Span, ...]]] = []

    def register_step(self, span: Span, key: RowKey) -> None:
        """Associate the row `key` of `span` with the enclosing composite calls."""
        self._steps.append((span, key, _enclosing_calls.get()))

    async def call_once(
        self, run: Run, tool: Tool, span: Span, execute: Callable[[], Awaitable[Any]]
    ) -> Any:
        """Return the stored outcome of the call to `tool` in `span`, or else `await execute()`."""
        row = self._create_row(span)
        self.register_step(span, row.key)
        stored = self._recording.rows.get(row.key)
        if stored and stored.status != "in_doubt":
            return await self._restore_call(run, tool, span, stored)
        if stored:
            warnings.warn(
                f"Tool {tool.name} takes `run` and has no stored result, so its body runs again. "
                'Make its writes through other tools, and declare risk="read".',
                stacklevel=1,
            )
        self._recording.add(row, durable=True)
        earlier_keys = set(run.state.idempotency_keys)
        token = _enclosing_calls.set((*_enclosing_calls.get(), span))
        try:
            result = await execute()
        except TrialError as error:
            if not (error.status in INFRASTRUCTURE | ENDS_RUN or has_ended(run)):
                failed_row = row.model_copy(update={"status": error.status, "error": str(error)})
                self._store_call(run, span, failed_row, None, earlier_keys)
            raise
        finally:
            _enclosing_calls.reset(token)
        with suppress(TrialError):  # JSON cannot hold the result, so a resume runs the body.
            data = serialize_result(tool, result)
            if digest_value(deserialize_result(tool, data)) == digest_value(result):
                self._store_call(
                    run, span, row.model_copy(update={"status": "ok"}), data, earlier_keys
                )
        return result

    def _create_row(self, span: Span) -> Row:
        request = _REQUEST_PREFIX + compute_digest([span.name, span.input])
        while ("job", 0, request, self._occurrences[request]) in self.skipped_keys:
            self._occurrences[request] += 1
        occurrence = self._occurrences[request]
        self._occurrences[request] += 1
        return Row(
            case="job",
            repeat=0,
            kind="tool",
            request=request,
            occurrence=occurrence,
            at=datetime.now(UTC),
            ended=span.start,
            seconds=0,
            status="in_doubt",
        )

    def _store_call(
        self, run: Run, span: Span, row: Row, result: Any, earlier_keys: set[str]
    ) -> None:
        enclosed = [step for step in self._steps if any(call is span for call in step[2])]
        span_ids = {span.id} | {step[0].id for step in enclosed if step[0].at}
        children = []
        for child in run.trace.spans:
            if child is not span and (child.parent in span_ids or child.id in span_ids):
                span_ids.add(child.id)
                children.append(child)
        object_ids = {id(child) for child in children} | {id(step[0]) for step in enclosed}
        keys = {key for child, key, _ in self._steps if id(child) in object_ids}
        for key in list(keys):  # A nested call may itself have been restored.
            nested = self._recording.rows.get(key)
            if nested and is_composite_row(nested) and nested.output:
                keys.update(map(tuple, nested.output["keys"]))
        output = {
            "result": result,
            "keys": [list(key) for key in sorted(keys)],
            "spans": [_serialize_span(child) for child in children],
            "idempotency_keys": sorted(run.state.idempotency_keys - earlier_keys),
        }
        ended = round(run.state.clock.get_elapsed(), 6)
        seconds = round(max(0.0, ended - span.start), 6)
        row = row.model_copy(update={"output": output, "ended": ended, "seconds": seconds})
        self._recording.add(row, durable=True)

    async def _restore_call(self, run: Run, tool: Tool, span: Span, row: Row) -> Any:
        keys = set(map(tuple, row.output["keys"]))
        self.skipped_keys |= keys
        self._recording.used.update(keys)
        span.live = False
        parents: dict[int | None, Run] = {}
        for data in row.output["spans"]:
            stored = _deserialize_span(data)
            child = replace(stored, live=False)
            with parents.get(stored.parent, run).step(child) as child_run:
                parents[stored.id] = child_run
            child.status = stored.status
            child.seconds = stored.seconds
            if child.kind == "model":
                charge_call(run, child)
        await run.state.clock.skip(row.seconds, row.ended)
        run.state.idempotency_keys.update(row.output["idempotency_keys"])
        if row.status != "ok":
            raise TrialError(row.status, row.error or row.status)
        return deserialize_result(tool, row.output["result"])


def _serialize_span(span: Span) -> dict[str, Any]:
    """Return `span` as JSON data without prompts."""
    span_input = span.input if span.kind == "tool" else None
    data: dict[str, Any] = to_data(replace(span, messages=[], input=span_input))
    if isinstance(span.input, WriteInput):
        data["exact_digest"] = span.input.exact_digest
    return data


def _deserialize_span(data: dict[str, Any]) -> Span:
    span = TypeAdapter(Span).validate_python(data)
    if "exact_digest" in data:
        span.input = WriteInput(span.input)
        span.input.exact_digest = data["exact_digest"]
    return span
