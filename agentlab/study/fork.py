"""A rerun of one trial, with one step's prompt or result replaced."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

from agentlab.errors import StudyError
from agentlab.models.messages import to_messages
from agentlab.plain import to_data, to_text
from agentlab.replay.clock import Clock
from agentlab.replay.cursor import RecordingCursor
from agentlab.replay.interface import Request
from agentlab.replay.recording import Row
from agentlab.trace import Message, Span, Trace

UNCHANGED: Any = object()


@dataclass
class Edit:
    """The change that a fork makes.

    Args:
        target: The step to change, from the original trace.
        occurrence: The number of identical requests before `target`.
        messages: The replacement prompt, if the prompt is changed.
        result: The replacement result, or `UNCHANGED`.
        preceding_counts: The effects before `target` that are yet to run, by kind and name.
        was_met: Whether the fork has reached `target`.
    """

    target: Span
    occurrence: int
    messages: list[Message] | None
    result: object
    preceding_counts: Counter[tuple[str, str]]
    was_reached: bool = False


def create_edit(trace: Trace, step: int, prompt: Any, result: object) -> Edit:
    """Return the edit that replaces the `prompt` or `result` of `step` (from 1) in `trace`."""
    if (prompt is UNCHANGED) == (result is UNCHANGED):
        raise ValueError("A fork changes first thing: give prompt= or result=.")
    if not (isinstance(step, int) and 1 <= step <= len(trace.spans)):
        raise ValueError(f"The trace has steps 1 to {len(trace.spans)}, not {step!r}.")
    span = trace.spans[step - 1]
    if span.at is None:
        raise ValueError(
            f"Step {step} ({span.name}) did no work of its own. "
            "Choose a model call, a question, or a tool call that ran."
        )
    if prompt is not UNCHANGED and span.kind != "model":
        raise ValueError(f"Step {step} ({span.name}) has no prompt. Change its result=.")
    earlier = [other for other in trace.spans[: step - 1] if other.at]
    occurrence = sum(_is_same_request(other, span) for other in earlier)
    messages = None if prompt is UNCHANGED else _apply_prompt(span, prompt)
    return Edit(span, occurrence, messages, result, Counter((s.kind, s.name) for s in earlier))


def _apply_prompt(span: Span, prompt: str | list[Message] | Callable[..., Any]) -> list[Message]:
    if isinstance(prompt, str):
        return [*span.messages[:-1], span.messages[-1] | {"content": prompt}]
    return to_messages(prompt(to_data(span.messages)) if callable(prompt) else prompt)


def _is_same_request(first: Span, second: Span) -> bool:
    parts = ("kind", "name", "input", "messages")
    return all(to_data(getattr(first, part)) == to_data(getattr(second, part)) for part in parts)


@dataclass
class ForkCursor(RecordingCursor):
    """Replays a trial up to the target of `edit`, applies it, and records what follows."""

    edit: Edit = field(kw_only=True)
    _edited_request: Request | None = None
    _match_count: int = 0

    def create_request(self, span: Span, stored: bool, producer: object = None) -> Request:
        edit = self.edit
        is_target = False
        if not edit.was_reached and _is_same_request(span, edit.target):
            is_target = self._match_count == edit.occurrence
            edit.was_reached = is_target
            self._match_count += 1
        if not edit.was_reached:
            edit.preceding_counts[span.kind, span.name] -= 1
        original = edit.target.messages
        # A loop resends the original messages as a prefix, so later calls get the edit too.
        if edit.was_reached and edit.messages and span.messages[: len(original)] == original:
            span.messages = [*edit.messages, *span.messages[len(original) :]]
        request = super().create_request(span, stored, producer)
        if is_target:
            span.notes.append(f"The fork changed this {'prompt' if edit.messages else 'result'}.")
            added = [message for message in edit.messages or () if message not in original]
            span.edited = [m.get("content") for m in added if m["role"] in ("user", "tool")]
            self._edited_request = None if edit.messages else request
        return request

    def find_result(self, request: Request) -> Row | None:
        if request is self._edited_request:
            return self._create_edited_row(request)
        if self.edit.was_reached:
            return super().find_result(request)
        mode = self.mode
        self.mode = "replay"  # Steps before the target are replayed, failures included.
        try:
            return super().find_result(request)
        finally:
            self.mode = mode

    async def prepare_execution(self, request: Request, span: Span, clock: Clock) -> None:
        # Continuing would pay for calls, and might execute the step that was to be replaced.
        if not self.edit.was_reached and (
            request.stored or self.edit.preceding_counts[span.kind, span.name] < 0
        ):
            raise StudyError(
                f"The trial went another way at {span.name}, before the step to change. Its code "
                "or a tool's result differs from the first time. Nothing was paid for."
            )
        await super().prepare_execution(request, span, clock)

    def _create_edited_row(self, request: Request) -> Row:
        span = self.edit.target
        output = to_data(self.edit.result)
        if span.kind == "model":
            is_message = isinstance(output, dict) and "role" in output
            message = output if is_message else {"role": "assistant", "content": to_text(output)}
            output = {"message": message, "finish_reason": "stop"}
        at = span.at or datetime.now(UTC)
        return self._create_row(
            request, replace(span, at=at, status="ok", error=None, output=output)
        )
