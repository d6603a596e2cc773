"""Construction of a conversation's trace, with the spans that `react` would have recorded."""

import re
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from agentlab.analysis.logs.event_log import EventLog
from agentlab.analysis.logs.records import (
    Event,
    HumanExchange,
    ModelCall,
    ToolExecution,
    Transcript,
)
from agentlab.analysis.logs.values import decode_json
from agentlab.models.messages import get_message_text
from agentlab.plain import to_text
from agentlab.results.packing import EMPTY_HISTORY
from agentlab.trace import REPLY_TOPIC, Message, Span, Trace, Usage

_ERROR_TEXT = re.compile(r"\s*(\w*(Error|Exception)|ERROR|error)\s*:|Traceback \(most recent")
_NO_RESULT = "running"


class TraceBuilder:
    """Builds traces from the events of `log`. `default_model` names the calls that have no name."""

    def __init__(self, log: EventLog, default_model: str) -> None:
        self._log = log
        self._default_model = default_model
        self._unpacker = log.histories.create_unpacker()
        self._results: dict[str, Any] = {}  # parsed once for each distinct text

    def build_trace(
        self, task_id: str, events: list[Event], user_turns: Mapping[int, str] | None = None
    ) -> Trace:
        """Return the trace `task_id` for the ordered `events` of one conversation.

        `user_turns` has the user's messages after the first, by the id of the call that reads each.
        """
        origin = min((event.start for event in events if event.start is not None), default=0.0)
        has_replies = any(isinstance(event, ModelCall) and event.reply for event in events)
        spans: list[Span] = []
        unanswered = _PendingCalls()
        unexecuted = _PendingCalls()
        last_reply = ""
        for event in events:
            if user_turns and id(event) in user_turns:
                spans.append(
                    _create_reply_span(last_reply, user_turns[id(event)], event, spans, origin)
                )
                last_reply = ""
            if isinstance(event, ModelCall | Transcript):
                for message in self._log.histories.get_new_messages(event.history):
                    if message["role"] == "tool":
                        span = unanswered.pop_call(message["tool_call_id"], message.get("name"))
                        if span:
                            self._add_result(span, message)
            if isinstance(event, ModelCall):
                spans.append(self._create_model_span(event, origin))
                end = spans[-1].start + spans[-1].seconds
                last_reply = get_message_text(event.reply) if event.reply else last_reply
                for call in (event.reply or {}).get("tool_calls", ()):
                    spans.append(_create_tool_span(call, end))
                    unanswered.add_call(call["id"], spans[-1])
                    unexecuted.add_call(call["id"], spans[-1])
            elif isinstance(event, ToolExecution):
                span = None
                if event.decided_by != "code":
                    span = unexecuted.pop_call(event.call_id, event.name, event.arguments)
                if span is None:
                    decided_by = event.decided_by or ("code" if has_replies else "model")
                    span = Span("tool", event.name, decided_by, input=event.arguments, live=False)
                    spans.append(span)
                _add_execution(span, event, origin)
            elif isinstance(event, HumanExchange):
                span = Span("human", event.topic, input=event.text, output=event.answer, live=False)
                span.status = event.status or "ok"
                _set_times(span, event, origin)
                spans.append(span)
        if user_turns and last_reply:
            spans.append(_create_reply_span(last_reply, None, Event(), spans, origin))
        for index, span in enumerate(spans):
            span.id = index
            if span.status == _NO_RESULT:
                span.notes.append("the log has no result")
        return Trace(task_id, spans)

    def _create_model_span(self, call: ModelCall, origin: float) -> Span:
        span = Span(
            "model",
            call.name,
            model=call.model or self._default_model,
            input=call.settings,
            usage=self._complete_usage(call),
            status=call.status or ("endpoint_error" if call.error else "ok"),
            error=call.error,
            live=False,
        )
        _set_times(span, call, origin)
        if call.reply is not None:
            default_reason = "tool_calls" if "tool_calls" in call.reply else "stop"
            finish_reason = call.finish_reason or default_reason
            span.output = {"message": call.reply, "finish_reason": finish_reason}
        return self._unpacker.attach_messages(span, call.history)

    def _complete_usage(self, call: ModelCall) -> Usage | None:
        """Return the usage of `call`, with estimates for the counts that the log lacks."""
        usage = call.usage
        if usage and usage.input and (usage.output or call.reply is None):
            return usage
        if call.reply is None or (call.history == EMPTY_HISTORY and not usage):
            return usage if usage and usage.input else None
        estimate = self._log.estimate_usage(call)
        if usage is None:
            return estimate
        input_tokens = usage.input or estimate.input
        output_tokens = usage.output or estimate.output
        return replace(usage, input=input_tokens, output=output_tokens, estimated=True)

    def _add_result(self, span: Span, message: Message) -> None:
        """Complete the tool call `span` with the tool `message` that the model received."""
        text = get_message_text(message)
        span.shown = text
        if span.status != _NO_RESULT and (span.output is not None or span.error):
            return
        if text not in self._results:
            self._results[text] = decode_json(text)
        span.output = self._results[text]
        span.status = "ok"
        if message.get("is_error") or _is_error(span.output):
            span.status = "tool_error"
            span.error = text


class _PendingCalls:
    """The tool calls that wait for a result, by call id and by tool name."""

    def __init__(self) -> None:
        self._queues: dict[tuple[str, ...], deque[Span]] = defaultdict(deque)
        self._completed: set[int] = set()

    def add_call(self, call_id: str, span: Span) -> None:
        """Add the call `span`, whose `call_id` may be empty."""
        for key in self._get_keys(call_id, span.name, span.input):
            self._queues[key].append(span)

    def pop_call(self, call_id: str | None, name: str | None, arguments: Any = None) -> Span | None:
        """Remove and return the oldest call with `call_id`, or else with `name` and `arguments`."""
        keys = self._get_keys(call_id, name, arguments)
        if call_id and keys[0] in self._queues:
            del keys[1:]
        elif name:
            keys.pop()
        elif call_id:
            return None
        for key in keys:
            queue = self._queues.get(key)
            while queue:
                span = queue.popleft()
                if id(span) not in self._completed:
                    self._completed.add(id(span))
                    return span
        return None

    @staticmethod
    def _get_keys(call_id: str | None, name: str | None, arguments: Any) -> list[tuple[str, ...]]:
        keys: list[tuple[str, ...]] = [("id", call_id)] if call_id else []
        if name:
            keys += [("call", name, repr(arguments)), ("name", name)]
        return [*keys, ("any",)]


def _create_tool_span(call: Message, start: float) -> Span:
    return Span(
        "tool",
        call["function"]["name"],
        "model",
        start=start,
        input=decode_json(call["function"]["arguments"]),
        status=_NO_RESULT,
        live=False,
        untimed=True,
    )


def _create_reply_span(
    reply: str, message: str | None, next_call: Event, earlier: list[Span], origin: float
) -> Span:
    """Return the span of `run.reply_to_user`, from the last of `earlier` until `next_call`."""
    span = Span("human", REPLY_TOPIC, input=reply, output=message, live=False, untimed=True)
    if earlier:
        span.start = earlier[-1].start + earlier[-1].seconds
    if earlier and not earlier[-1].untimed and next_call.start is not None:
        span.seconds = round(max(0.0, next_call.start - origin - span.start), 6)
        span.untimed = None
    return span


def _add_execution(span: Span, execution: ToolExecution, origin: float) -> None:
    _set_times(span, execution, origin)
    if execution.result is not None:
        span.output = execution.result
    span.error = execution.error or span.error
    if not execution.status and not span.error and _is_error(span.output):
        span.error = to_text(span.output)
    span.status = execution.status or ("tool_error" if span.error else "ok")


def _set_times(span: Span, event: Event, origin: float) -> None:
    if event.start is not None:
        span.at = datetime.fromtimestamp(event.start, UTC)
        span.start = round(event.start - origin, 6)
    span.seconds = event.seconds or 0.0
    span.untimed = True if event.seconds is None else None


def _is_error(result: Any) -> bool:
    """Return whether the tool `result` has one of the conventional forms of an error."""
    if isinstance(result, dict):
        return result.get("success") is False or bool(result.get("error"))
    return isinstance(result, str) and bool(_ERROR_TEXT.match(result))
