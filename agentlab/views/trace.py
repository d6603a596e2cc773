"""Render the trace of one trial as a timeline, or as a chat if it is a conversation."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from markupsafe import Markup

from agentlab.cases.case import Case
from agentlab.cases.grading.fields import compare_fields
from agentlab.cases.grading.flow import describe_step
from agentlab.cases.grading.grader import DEFAULT_REASON
from agentlab.plain import to_text
from agentlab.results.attribution import ABANDONED
from agentlab.results.data import Trial
from agentlab.results.diagnosis import get_failure_kind
from agentlab.statuses import INFRASTRUCTURE
from agentlab.trace import Message, Span, Turn
from agentlab.views import chat
from agentlab.views.formatting import format_line, format_plural, format_seconds
from agentlab.views.markup import render_template

Row = tuple[str, Any]  # a heading and its text
_MAX_SPANS = 200
_MAX_ROWS = 200
_MIN_SHARED_LENGTH = 800  # characters


@dataclass
class _Entry:
    span: Span
    depth: int
    details: list[str]
    rows: list[Row] = field(default_factory=list)
    earlier_count: int = 0  # messages before those in `rows`
    repeated_count: int = 0  # of those, the messages that the previous call also sent
    collapsed: Markup = field(default_factory=Markup)


@dataclass
class _TurnView:
    message: Markup
    summary: str
    entries: list[_Entry]
    first_number: int  # the step number of the first entry
    is_open: bool
    replies: Markup


def describe_outcome(trial: Trial, case: Case | None = None) -> str:
    """Return a short label for the outcome of `trial` on `case`, in the terms of `failures`.

    Without `case`, the kind of a failure is unknown, and the label is its status or reason.
    """
    if case or trial.passed is not False:
        return describe_kind(trial, get_failure_kind(trial, case or Case(id="?", input=None)))
    if trial.status != "ok":
        return trial.status
    return format_line((trial.reason or DEFAULT_REASON).partition(":")[0].partition(";")[0], 40)


def describe_kind(trial: Trial, kind: str | None) -> str:
    """Return the label for the outcome of `trial`, whose failure kind is `kind`."""
    if trial.passed:
        return "passed"
    if kind is None:
        return "no label"
    if trial.status in INFRASTRUCTURE and trial.passed is None:
        return f"excluded: {kind}"
    return format_line(kind, 60)


def render_trace_html(
    trial: Trial,
    case: Case | None = None,
    *,
    outcome: str | None = None,
    stable: bool = False,
    text_limit: int = 20_000,
    shared: dict[Markup, int] | None = None,
    marked: Span | None = None,
) -> Markup:
    """Return the trace as HTML, for use in `markup.wrap_html` with the "trace" stylesheet.

    Args:
        trial: The trial to render.
        case: Its case, whose input and expected value are shown.
        outcome: The text of its badge. By default, that of `describe_outcome`.
        stable: Omit the timings that differ between replays.
        text_limit: The character count above which the middle of a text is omitted.
        shared: Collects and numbers long prompt prefixes, which the trace then links to.
        marked: The span to highlight as the first difference from another trial.
    """
    entries = list(_iter_entries(trial, stable, text_limit))
    for entry in entries:
        if shared is not None and len(entry.collapsed) > _MIN_SHARED_LENGTH:
            link = Markup('<a href="#opening-{0}">Prompt opening {0}</a>')
            entry.collapsed = link.format(shared.setdefault(entry.collapsed, len(shared) + 1))
    is_excluded_output = trial.passed is None and trial.output is not None
    header_rows: list[Row] = []
    turns = []
    if chat.is_conversation(trial.trace):
        turns = list(_iter_turn_views(trial, case, entries, marked, stable, text_limit))
    elif case:
        header_rows.append(("input", case.input))
    if case and case.user_instructions:
        header_rows.append(("user's goal", case.user_instructions))
    if case and case.expected is not None:
        header_rows.append(("expected", case.expected))
    if case and trial.passed is False:
        header_rows += _build_expectation_rows(trial, case)
    if trial.status == "ok" or is_excluded_output:
        header_rows.append(("output", trial.output))
    else:
        header_rows.append(("status", trial.status))
    if trial.error:
        header_rows.append(("error", trial.error))
    if trial.reason not in (None, DEFAULT_REASON):
        header_rows.append(("grade", trial.reason))
    elif case and trial.reason and (differences := _describe_differences(trial, case)):
        header_rows.append(("differences", differences))
    if trial.traceback and not stable:
        header_rows.append(("traceback", trial.traceback))
    spans = trial.trace.spans
    return render_template(
        "trace.html",
        trial=trial,
        outcome=outcome or describe_outcome(trial, case),
        details=_describe_totals(trial),
        header_rows=header_rows,
        entries=entries,
        turns=turns,
        marked=marked,
        omitted_count=len(spans) - len(entries),
        duration=0 if stable else max((s.start + s.waited + s.seconds for s in spans), default=0),
        limit=text_limit,
    )


def render_trace_text(trial: Trial, case: Case | None = None) -> str:
    """Return the trace of `trial` as plain text, one line per span. `case` opens a chat."""
    summary = ", ".join([describe_outcome(trial, case), *_describe_totals(trial)])
    lines = [f"{trial.variant} on {trial.case}: {summary}"]
    if trial.passed is False and trial.reason not in (None, DEFAULT_REASON):
        lines.append(str(trial.reason))
    turns = trial.trace.split_turns()
    numbered_turns = iter(enumerate(turns, 1))
    if case and chat.is_conversation(trial.trace):
        lines.append(f"{_get_user_label(trial)}: {to_text(case.input)}")
    for number, entry in enumerate(_iter_entries(trial, stable=True, text_limit=0), 1):
        span = entry.span
        if span.ends_turn:
            turn_number, turn = next(numbered_turns, (len(turns), turns[-1]))
            lines.append(f"{number}. {_describe_turn(turn_number, turn, stable=True)}")
            messages = chat.list_messages([span], _get_user_label(trial))
            lines += [f"{speaker}: {to_text(text)}" for speaker, text in messages]
            continue
        description = "; ".join([*entry.details, *(to_text(text) for _, text in entry.rows[-1:])])
        lines.append(f"{number}. {span.kind} {span.name}, by {span.decided_by}. {description}")
    return "\n".join(format_line(text, 110) for text in lines)


def _build_expectation_rows(trial: Trial, case: Case) -> list[Row]:
    """Return the tool calls and the status that `case` expected of the failed `trial`."""
    rows: list[Row] = []
    if case.paths:
        paths = [", ".join(map(describe_step, path)) or "none" for path in case.paths]
        rows.append(("expected calls", "\nor ".join(paths)))
    if trial.status not in case.endings and case.endings != ["ok"]:
        rows.append(("expected status", " or ".join(case.endings)))
    return rows


def _describe_differences(trial: Trial, case: Case) -> str | None:
    """Name the fields that differ from `case.expected`, for a grader that gave no reason."""
    comparison = compare_fields(trial.output, case.expected)
    # With no matching field, the grader may expect something other than the output.
    if not (comparison.match_count and comparison.differences):
        return None
    return comparison.describe_differences().removeprefix(f"{DEFAULT_REASON}: ")


def _get_user_label(trial: Trial) -> str:
    return "simulated user" if trial.user_trace else "user"


def _iter_turn_views(
    trial: Trial,
    case: Case | None,
    entries: list[_Entry],
    marked: Span | None,
    stable: bool,
    text_limit: int,
) -> Iterator[_TurnView]:
    """Yield a view of every turn. Turns past the last of `entries` show only their messages."""
    label = _get_user_label(trial)
    start = 0
    for number, turn in enumerate(trial.trace.split_turns(case and case.input), 1):
        opening = [(label, turn.message)] if number == 1 and case else []
        yield _TurnView(
            message=chat.render_messages(opening, text_limit),
            summary=_describe_turn(number, turn, stable),
            entries=entries[start : start + len(turn.spans)],
            first_number=start + 1,
            is_open=any(span is marked for span in turn.spans),
            replies=chat.render_messages(chat.list_messages(turn.spans, label), text_limit),
        )
        start += len(turn.spans)


def _describe_turn(number: int, turn: Turn, stable: bool) -> str:
    details = _describe_calls(turn.calls)
    is_timed = not any(call.untimed for call in turn.calls)
    replied = [call for call in turn.calls if call.status != "cancelled"]
    if is_timed and not stable:
        details.append(format_seconds(turn.measure_latency()))
    elif is_timed and replied:
        details.append(f"{format_seconds(sum(call.seconds for call in replied))} in the model")
    for span in turn.spans:
        if span.kind == "tool":
            details.append(span.name if span.status == "ok" else f"{span.name} ({span.status})")
    return f"Turn {number}: {', '.join(details)}"


def _describe_totals(trial: Trial) -> list[str]:
    details = _describe_calls(trial.trace.calls)
    if trial.latency is not None:
        details.append(format_seconds(trial.latency))
    if trial.user_trace:
        notes = [span.name for span in trial.user_trace.spans if span.kind == "step"]
        usage = ", ".join(_describe_calls(trial.user_trace.calls))
        details += [f"simulated user, counted apart: {usage}", *notes]
    return details


def _describe_calls(calls: list[Span]) -> list[str]:
    details = [format_plural(len(calls), "model call")]
    if metered := [call.usage for call in calls if call.usage]:
        tokens = format_plural(sum(usage.input + usage.output for usage in metered), "token")
        if any(call.usage and (call.usage.estimated or call.status in ABANDONED) for call in calls):
            tokens = f"an estimated {tokens}"
        details.append(tokens if len(metered) == len(calls) else f"at least {tokens}")
    return details


def _iter_entries(trial: Trial, stable: bool, text_limit: int) -> Iterator[_Entry]:
    depths: dict[int | None, int] = {}
    previous = Span("model", "")
    for span in trial.trace.spans[:_MAX_SPANS]:
        depths[span.id] = depths.get(span.parent, -1) + 1
        entry = _Entry(span, depths[span.id], _describe_span(span, stable))
        if span.kind == "model":
            _add_exchange(entry, previous, text_limit)
            previous = span
        elif span.ends_turn:
            entry.details = []  # The chat shows its text, and the user's time is not measured.
        elif span.kind != "step":
            input_heading, output_heading = (
                ("question", "answer") if span.kind == "human" else ("arguments", "result")
            )
            if span.input:
                entry.rows.append((input_heading, span.input))
            if span.status == "ok":
                entry.rows.append((output_heading, span.output))
        else:
            entry.rows += _build_step_rows(span)
        entry.rows += [("note", note) for note in span.notes]
        if span.error:
            entry.rows.append(("error", span.error))
        yield entry


def _build_step_rows(span: Span) -> list[Row]:
    rows: list[Row] = [("given", span.input), ("gave", span.output)]
    if move := span.transition:
        reason_rows = [("why", move.why), ("did not match", "\n".join(move.unmatched) or None)]
        rows = [*reason_rows, ("before", span.input), ("after", span.output)]
    return [row for row in rows if row[1] is not None]


def _describe_span(span: Span, stable: bool) -> list[str]:
    details = ["partial"] if span.outcome == "partial" else []
    if usage := span.usage:
        cached = f" ({usage.cached:,} cached)" if usage.cached else ""
        reasoning = f" ({usage.reasoning:,} reasoning)" if usage.reasoning else ""
        prefix = "an estimated " if usage.estimated else ""
        details.append(
            f"{prefix}{usage.input:,} tokens in{cached}, {usage.output:,} out{reasoning}"
        )
    elif span.kind == "model" and span.status == "ok":
        details.append("tokens unknown")
    if not span.untimed and (not stable or (span.kind == "model" and span.status != "cancelled")):
        details.append(format_seconds(span.seconds))
    if span.retries:
        waited = f" and {format_seconds(span.waited)}" if span.waited else ""
        details.append(f"after {format_plural(span.retries, 'failed attempt')}{waited}")
    return details


def _add_exchange(entry: _Entry, previous: Span, text_limit: int) -> None:
    """Add the new messages to `entry`, and collapse instructions, examples and history."""
    span = entry.span
    messages = entry.span.messages
    pairs = zip(messages[:-1], previous.messages, strict=False)
    entry.repeated_count = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
    prefix_lengths = (
        n for n, m in enumerate(messages[:-1], 1) if m.get("role") not in ("user", "tool")
    )
    entry.earlier_count = max([entry.repeated_count, *prefix_lengths])
    collapsed = _build_message_rows(messages[entry.repeated_count : entry.earlier_count])
    if span.input and span.input != previous.input:
        collapsed.append(("settings", span.input))
    entry.collapsed = (
        render_template("rows.html", rows=collapsed, limit=text_limit) if collapsed else Markup()
    )
    entry.rows += _build_message_rows(messages[entry.earlier_count :])
    if isinstance(span.output, dict) and (reply := span.output.get("message")):
        entry.rows.append(("model", _format_message(reply)))


def _build_message_rows(messages: list[Message]) -> list[Row]:
    rows = [
        (str(message.get("role")), _format_message(message)) for message in messages[-_MAX_ROWS:]
    ]
    omitted_count = len(messages) - len(rows)
    return (
        [("note", f"{format_plural(omitted_count, 'message')} left out"), *rows]
        if omitted_count
        else rows
    )


def _format_message(message: Message) -> str:
    parts = [message.get(key) for key in ("reasoning_content", "content", "refusal")]
    for call in message.get("tool_calls") or []:
        match call:
            case {"function": {"name": name, "arguments": arguments}}:
                parts.append(f"→ {name}({to_text(arguments)})")
            case _:
                parts.append(call)
    return "\n".join(to_text(part) for part in parts if part) or "(empty)"
