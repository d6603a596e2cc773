"""Render a regression check as Markdown."""

import math
import re
from typing import TYPE_CHECKING

from agentlab.views.formatting import (
    format_code,
    format_estimate,
    format_number,
    format_p_value,
    format_percent,
    format_points,
    format_ratio,
)

if TYPE_CHECKING:
    from agentlab.results.gate import Change, Check
    from agentlab.results.metric_gate import MetricChange

_MAX_LISTED_CASES = 50


def render_markdown(check: "Check") -> str:
    """Return the table, faults and notes of `check` as Markdown."""
    lines = [
        f"## agentlab check: {'passed' if check else 'failed'}",
        "",
        _escape_markdown(check.label),
        "",
    ]
    if check.changes:
        lines += [
            "| Variant | Cases | Before | Now | Points (95% CI) | p of a loss | Spend | Result |",
            "|---|--:|--:|--:|--:|--:|--:|---|",
            *(
                _format_row(change, check.metric in (None, "completion"))
                for change in check.changes
            ),
            "",
        ]
    if metric_rows := [
        _format_metric_row(change.variant, found)
        for change in check.changes
        for found in change.metrics
    ]:
        lines += [
            "| Variant | Metric | Cases | Before | Now | Difference (95% CI) | p | Result |",
            "|---|---|--:|--:|--:|--:|--:|---|",
            *metric_rows,
            "",
        ]
    lines += [f"- **{_escape_markdown(fault)}**" for fault in check.faults]
    for change in check.changes:
        for description, cases in (
            *change.deterministic.items(),
            ("passed before, and now never does", change.broke),
            ("passes less often", change.worse),
            ("passes more often", change.improved),
            *((f"has a lower {format_code(found.metric)}", found.fell) for found in change.metrics),
        ):
            if cases:
                case_list = ", ".join(map(format_code, cases[:_MAX_LISTED_CASES]))
                omitted_count = len(cases) - _MAX_LISTED_CASES
                suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
                lines.append(f"- {format_code(change.variant)} {description}: {case_list}{suffix}")
    return (
        "\n".join([*lines, *(f"- {_escape_markdown(note)}" for note in check.notes)]).rstrip()
        + "\n"
    )


def _format_row(change: "Change", tests_completion: bool) -> str:
    cells = [
        format_code(change.variant),
        f"{change.cases:,}",
        *map(format_percent, (change.before, change.now)),
        format_points(change.now - change.before, *change.interval),
        format_p_value(change.p_value),
        "was free"
        if math.isinf(change.ratio)
        else f"{format_ratio(change.ratio)} {change.measure}",
        _format_result(change.faults, tests_completion and change.now < change.before),
    ]
    return _join_cells(cells)


def _format_metric_row(variant: str, change: "MetricChange") -> str:
    cells = [
        format_code(variant),
        format_code(change.metric),
        f"{change.cases:,}",
        *map(format_number, (change.before, change.now)),
        format_estimate(change.now - change.before, *change.interval, sign=True),
        format_p_value(change.p_value),
        _format_result(change.faults, bool(change.fell) and change.now < change.before),
    ]
    return _join_cells(cells)


def _format_result(faults: list[str], has_loss: bool) -> str:
    if faults:
        return f"**{_escape_markdown('; '.join(faults))}**"
    return "ok: the loss may be chance" if has_loss else "ok"


def _join_cells(cells: list[str]) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _escape_markdown(text: str) -> str:
    """Format as code each word of `text` that Markdown or a code host would interpret."""
    return " ".join(
        format_code(word) if re.search(r"[\\`*\[<>@#$&~|]|://|\b_|_\b", word) else word
        for word in text.split()
    )
