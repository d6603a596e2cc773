"""The checks before a tool call: scope, argument validation, repeated writes and approval."""

from itertools import takewhile
from typing import Any

from pydantic import ValidationError

from agentlab.errors import TrialError
from agentlab.models import structured_output
from agentlab.plain import to_text
from agentlab.run import Run
from agentlab.statuses import INFRASTRUCTURE, POSSIBLY_EXECUTED
from agentlab.tools.grounding import UNGROUNDED, GroundingSources
from agentlab.tools.history import WriteInput, is_same_call
from agentlab.tools.result import ToolCall
from agentlab.tools.resuming import has_legacy_rules
from agentlab.tools.schema import decode_arguments
from agentlab.tools.tool import Tool
from agentlab.trace import Span


class ToolCallRejected(TrialError):
    """A call was rejected before execution. The message is sent to the model."""


def check_tool_scope(run: Run, tool: Tool) -> None:
    """Raise ToolCallRejected if `tool` is outside the tool scope of `run`."""
    scope = run.options.tool_scope
    if scope is not None and tool.name not in scope and tool.name != "hand_over":
        allowed = ", ".join(sorted(scope)) or "none"
        raise ToolCallRejected(
            "out_of_scope", f"{tool.name} is not yours to call. Your tools: {allowed}."
        )


async def validate_arguments(
    run: Run, tool: Tool, call: ToolCall, sources: GroundingSources | None, notes: list[str]
) -> dict[str, Any]:
    """Return the keyword arguments of `call` for `tool`, or raise ToolCallRejected.

    The user of `run` is asked for each `Grounded` value that is not in `sources`, and each answer
    is appended to `notes`.
    """
    try:
        return tool.signature.parse_arguments(call.arguments, sources)
    except ValidationError as error:
        errors = error.errors()
    decoded = decode_arguments(tool.signature, call.arguments)
    if decoded != call.arguments:
        return await validate_arguments(run, tool, ToolCall(call.name, decoded), sources, notes)
    if all(detail["type"] == UNGROUNDED for detail in errors):
        root = [call.data]
        for detail in errors:
            name = next(
                (part for part in reversed(detail["loc"]) if isinstance(part, str)), "value"
            )
            answer_type = list[str] if isinstance(detail["input"], list) else str
            answer = await run.human(
                f"What is the {name.replace('_', ' ')}?", answer_type, topic=name
            )
            structured_output.set_error_value(root, detail, answer)
            notes.append(f"The user was asked for {name}, and said {to_text(answer)}.")
        try:
            return tool.signature.parse_arguments(to_text(root[0]), sources)
        except ValidationError as error:
            errors = error.errors()
    raise ToolCallRejected(
        "bad_arguments", f"Bad arguments. {structured_output.format_validation_errors(errors)}"
    )


def check_repeated_write(run: Run, tool: Tool, call: Span, is_resent: bool) -> None:
    """Reject `call` if it repeats the latest write, or a write whose outcome is unknown.

    With `is_resent`, it is rejected if it repeats any earlier write. A write that succeeded in an
    earlier turn may be repeated, since the user may have asked for it again.
    """
    if not tool.writes or tool.options.idempotent:
        return
    checks_all_writes = is_resent or has_legacy_rules(run)
    is_superseded = False
    for span in reversed(run.trace.spans):
        if span.ends_turn:
            is_superseded = True
            checks_all_writes = False
        if span.kind != "tool":
            continue
        is_uncertain = span.status in POSSIBLY_EXECUTED or span.status in INFRASTRUCTURE
        if not is_same_call(span, call):
            has_ended = span.status == "ok" or (is_uncertain and span.status != "running")
            is_superseded |= has_ended and isinstance(span.input, WriteInput)
        elif span.status == "ok" and (checks_all_writes or not is_superseded):
            problem = f"Already done, so not done again. The result was: {to_text(span.output)}"
            raise ToolCallRejected("repeated", problem)
        elif span.status == "ok":
            return
        elif is_uncertain and (not tool.repeatable or span.status == "running"):
            problem = "An earlier attempt may have taken effect, so this one was not made."
            raise ToolCallRejected("repeated", problem)


async def require_approval(run: Run, tool: Tool, call: Span, ask_again: bool) -> None:
    """Ask the user of `run` to approve `call` to `tool`, and raise ToolCallRejected if refused.

    Unless `ask_again` is true, a call that was refused in this turn is rejected without a question.
    """
    refusal = ToolCallRejected("not_approved", "The user refused this call. Do not try it again.")
    turn_spans = takewhile(lambda span: not span.ends_turn, reversed(run.trace.spans))
    refused = (s for s in turn_spans if s.kind == "tool" and s.status == "not_approved")
    if not ask_again and any(is_same_call(span, call) for span in refused):
        raise refusal
    if not await run.human(f"Allow {tool.name}({to_text(call.input)})?", bool, topic=tool.name):
        raise refusal
