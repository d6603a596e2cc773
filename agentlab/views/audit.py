"""Render an audit as text, as HTML for a notebook, as charts and as a self-contained report."""

import math
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from markupsafe import Markup

from agentlab.analysis.audit.ledger import RELATIVE_PRICE
from agentlab.analysis.audit.result import Audit
from agentlab.analysis.patterns.candidates import MIN_CASE_COUNT
from agentlab.files import write_atomic
from agentlab.views.charts import build_linear_axis
from agentlab.views.drawing import (
    BLUE,
    GREY,
    Axis,
    Drawing,
    Label,
    Point,
    Series,
    estimate_text_width,
)
from agentlab.views.formatting import (
    UNKNOWN,
    escape_unprintable,
    format_line,
    format_money,
    format_percent,
    format_plural,
)
from agentlab.views.markup import render_styles, render_template, wrap_html
from agentlab.views.notebook import Chart, Output, render_trace
from agentlab.views.svg import render_svg
from agentlab.views.table import render_frame_html, render_frame_text
from agentlab.views.trace import render_trace_html

TrialKey = tuple[str, str, int]
_LINE_WIDTH = 100
_MIN_CASE_COUNT = MIN_CASE_COUNT + 1  # One is held out.
_MAX_BARS = 10
_MAX_LISTED_TOOLS = 12
_MAX_REPORT_TRACES = 60
_TEXT_LIMIT = 4_000
_CATEGORY_LABELS = {
    "code": "calls that code could make",
    "waste": "waste",
    "caching": "prefix caching",
    "all": "all findings",
}
_KIND_LABELS = {"lookup": "look-up", "fan_out": "fan-out"}
_SKETCH_NOTE = (
    "In a sketch, results and arguments hold each tool's latest call, and call_once runs a tool "
    "and adds it to the history, unless the history already has that call."
)


@dataclass(frozen=True)
class _Entry:
    """The formatted text of one finding. `index` is its row in `Audit.findings`."""

    index: int
    title: str
    saving: str
    statement: str
    sketch: str
    examples: list[TrialKey]
    is_advice: bool


class AuditView:
    """The representations of `audit`."""

    def __init__(self, audit: Audit) -> None:
        self._audit = audit
        self._rows: list[Any] = list(audit.findings.itertuples())

    def render_text(self) -> str:
        """Return the totals, the token breakdown and the findings as plain text."""
        blocks = [_wrap_text(self._describe_scope())]
        if self._rows:
            blocks.append(render_frame_text(self._build_savings_table()))
        blocks.append(render_frame_text(self._build_token_table()))
        for entry in self._build_entries():
            paragraphs = [entry.saving, entry.statement]
            lines = [f"{entry.index}. {entry.title}", *(_wrap_text(p, "   ") for p in paragraphs)]
            lines.append(textwrap.indent(entry.sketch, "       "))
            cases = ", ".join(format_line(case, 40) for _, case, _ in entry.examples)
            blocks.append("\n".join([*lines, f"   Example cases: {cases}"]))
        blocks.append("\n".join(map(_wrap_text, self._build_notes())))
        return escape_unprintable("\n\n".join(blocks))

    def render_html(self) -> Markup:
        """Return the HTML for a notebook. It has no conversation, since notebooks get shared."""
        return wrap_html(render_styles("table", "audit"), self._render_body({}))

    def render_example(self, key: TrialKey) -> Output:
        """Return the trace view of the trial with the variant, case and repeat `key`."""
        results: Any = self._audit.results
        return render_trace(results, *key)

    def render_chart(self, name: str) -> Chart:
        """Return the chart `name`, which is "savings" or "input_tokens"."""
        if name == "savings":
            return Chart(self._build_savings_chart())
        if name == "input_tokens":
            return Chart(self._build_token_chart())
        raise ValueError(f"There is no chart {name!r}. Choose from: savings, input_tokens.")

    def write_report(self, path: Path) -> None:
        """Write the report, with the traces of the examples, to `path` atomically."""
        trials = {(item.variant, item.case, item.repeat): item for item in self._audit.results.runs}
        # Every finding gets its first example before any gets a second.
        ranked = [(rank, key) for row in self._rows for rank, key in enumerate(row.examples)]
        keys = list(dict.fromkeys(key for _, key in sorted(ranked, key=lambda item: item[0])))
        prefixes: dict[Markup, int] = {}
        traces = {
            key: render_trace_html(trials[key], text_limit=_TEXT_LIMIT, shared=prefixes)
            for key in keys[:_MAX_REPORT_TRACES]
        }
        drawings = [self._build_savings_chart(), self._build_token_chart()]
        charts = [render_svg(drawing) for drawing in drawings if drawing.labels]
        page = render_template(
            "audit_report.html",
            styles=render_styles("report", "table", "trace", "audit"),
            body=self._render_body(traces, charts),
            prompt_prefixes=prefixes,
        )
        write_atomic(path, [page.encode()])

    def _render_body(
        self, traces: dict[TrialKey, Markup], charts: list[Markup] | None = None
    ) -> Markup:
        return render_template(
            "audit.html",
            scope=self._describe_scope(),
            savings=render_frame_html(self._build_savings_table()),
            input_tokens=render_frame_html(self._build_token_table()),
            charts=charts,
            entries=self._build_entries(),
            traces=traces,
            notes=self._build_notes(),
            sketch_note=_SKETCH_NOTE,
        )

    def _describe_scope(self) -> str:
        audit = self._audit
        estimate = "an estimated " if audit.is_estimated else ""
        cost = "" if math.isnan(audit.dollars) else f" and {format_money(audit.dollars)}"
        scope = (
            f"{format_plural(audit.call_count, 'model call')} in "
            f"{format_plural(audit.conversation_count, 'conversation')} of "
            f"{format_plural(audit.case_count, 'case')}, with "
            f"{estimate}{format_plural(audit.token_count, 'token')}{cost}."
        )
        return scope if self._rows else f"{scope} The audit found nothing to change."

    def _build_savings_table(self) -> pd.DataFrame:
        rows = {}
        row: Any
        for row in self._audit.savings.itertuples():
            if row.cost_saved or row.call_count:
                rows[_CATEGORY_LABELS[row.Index]] = {
                    "model calls": _format_saving(row, "calls"),
                    "tokens": _format_saving(row, "tokens"),
                    "cost": _format_saving(row, "cost"),
                    "dollars": format_money(row.dollars_saved),
                }
        columns = ["model calls", "tokens", "cost"]
        if not math.isnan(self._audit.dollars):
            columns.append("dollars")
        table = pd.DataFrame(list(rows.values()), list(rows), columns)
        return table.rename_axis(columns="saved (95% interval)")

    def _list_parts(self) -> list[tuple[str, int, float]]:
        """Return the label, tokens and share of each part of the prompts. Small ones are merged."""
        parts = [
            (format_line(f"results of {tool}" if pd.notna(tool) else part, 44), tokens, share)
            for part, tool, tokens, share in self._audit.input_tokens.itertuples(index=False)
        ]
        if len(parts) <= _MAX_BARS:
            return parts
        labels, tokens, shares = zip(*parts[_MAX_BARS - 1 :], strict=True)
        return [*parts[: _MAX_BARS - 1], (f"{len(labels)} other parts", sum(tokens), sum(shares))]

    def _build_token_table(self) -> pd.DataFrame:
        parts = self._list_parts()
        rows = [(f"{tokens:,}", format_percent(share)) for _, tokens, share in parts]
        table = pd.DataFrame(rows, [label for label, _, _ in parts], ["tokens", "share"])
        estimate = " (estimated)" if self._audit.is_estimated else ""
        return table.rename_axis(columns=f"input tokens{estimate}")

    def _format_title(self, row: Any) -> str:
        title = _KIND_LABELS.get(row.kind, row.kind.replace("_", " "))
        if pd.notna(row.tool):
            title += f": {row.tool}"
        if self._audit.findings["variant"].nunique() > 1:
            title += f" ({row.variant})"
        return format_line(title)

    def _build_entries(self) -> list[_Entry]:
        return [
            _Entry(
                row.Index,
                self._format_title(row),
                _describe_saving(row),
                format_line(row.statement, 1_000),
                row.sketch,
                row.examples,
                row.advice,
            )
            for row in self._rows
        ]

    def _build_notes(self) -> list[str]:
        audit = self._audit
        notes = [
            "This is a count on logs. Only a rerun shows the effect on completion.",
            "Rules are measured on cases that they were not mined from, and savings are net of "
            "what a rule adds. No call or token is counted twice.",
        ]
        if audit.results.omitted_part:
            notes.append(
                'Cases with a simulated user are left out. Audit results.only(user="simulated").'
            )
        elif audit.results.is_simulated:
            notes.append(f"Users were simulated by {audit.results.user_model}.")
        if audit.case_count < _MIN_CASE_COUNT:
            notes.append(
                f"Finding a rule takes at least {_MIN_CASE_COUNT} different cases, and these "
                f"results have {audit.case_count}."
            )
        if audit.is_estimated:
            notes.append(
                "Token counts that the log lacks are estimated from its text, so they leave out "
                "tool schemas that were not logged."
            )
        if math.isnan(audit.dollars):
            notes.append(
                f"The price is unknown, so cost counts an output token as "
                f"{RELATIVE_PRICE.output:g} input tokens and a cached one as "
                f"{RELATIVE_PRICE.cached:g}. Give a model or a price to get dollars."
            )
        if audit.other_tools:
            notes.append(
                "Not declared read-only, so code neither calls nor answers for them: "
                f"{_format_tools(audit.other_tools)}."
            )
        if audit.unknown_tools:
            notes.append(
                f"Declared read-only, but never called: {_format_tools(audit.unknown_tools)}."
            )
        return notes

    def _build_savings_chart(self) -> Drawing:
        rows = [row for row in self._rows if not row.advice][:_MAX_BARS]
        bars = [
            (
                f"{row.Index}. {self._format_title(row)}",
                row.cost_saved,
                row.cost_saved_low,
                row.cost_saved_high,
            )
            for row in rows
        ]
        caption = "Share of the cost, on held-out cases, with 95% intervals. A count, not a rerun."
        return _build_bar_chart("What each finding would save", caption, bars)

    def _build_token_chart(self) -> Drawing:
        bars = [(label, share, math.nan, math.nan) for label, _, share in self._list_parts()]
        estimate = "estimated " if self._audit.is_estimated else ""
        calls = format_plural(self._audit.call_count, "model call")
        caption = f"Share of the {estimate}input tokens of {calls}."
        return _build_bar_chart("Where the input tokens go", caption, bars)


def _build_bar_chart(
    title: str, caption: str, bars: list[tuple[str, float, float, float]]
) -> Drawing:
    """Return a chart of `bars`, each a name, a fraction and the bounds of its interval or NaN."""
    points = []
    ranges = []
    labels = []
    for row, (name, fraction, low, high) in enumerate(bars):
        value = round(100 * max(fraction, 0), 3)
        end = value
        points.append(Point(value, row, f"{name}: {fraction:.1%}"))
        if not math.isnan(low):
            end = round(100 * max(high, 0), 3)
            ranges += [Point(round(100 * max(low, 0), 3), row), Point(end, row)]
        labels.append(Label(f"{fraction:.1%}", end, row))
    names = {float(row): format_line(bar[0], 44) for row, bar in enumerate(bars)}
    row_count = max(len(bars), 1)
    series = [Series("bars", "", BLUE, points)]
    if ranges:
        series.append(Series("ranges", "", GREY, ranges))
    return Drawing(
        title,
        caption,
        build_linear_axis(max((label.x for label in labels), default=0), "{}%"),
        Axis(row_count - 0.5, -0.5, names, grid=False),
        row_count * 28,
        series,
        labels,
        right=14 + estimate_text_width("100.0%"),
    )


def _format_saving(row: Any, measure: str) -> str:
    """Format the saving in `measure` of `row` as a percentage, with its interval."""
    value, low, high = (getattr(row, f"{measure}_saved{end}") for end in ("", "_low", "_high"))
    if math.isnan(value):
        return UNKNOWN
    if not value or math.isnan(low):
        return f"{value:.1%}" if value else "0%"
    return f"{value:.1%} ({100 * low:z.1f} to {100 * high:z.1f})"


def _describe_saving(row: Any) -> str:
    if row.advice:
        calls = format_plural(row.possible_call_count, "model call")
        return f"Advice, not counted{f': up to {calls}' if row.possible_call_count else ''}."
    dollars = "" if math.isnan(row.dollars_saved) else f", or {format_money(row.dollars_saved)}"
    parts = [f"Saves {_format_saving(row, 'cost')} of the cost{dollars}"]
    if row.call_count:
        parts.append(f"{row.call_count:,} of the model calls, {_format_saving(row, 'calls')}")
    if row.token_count:
        parts.append(f"{_format_saving(row, 'tokens')} of the tokens")
    precision = "" if math.isnan(row.precision) else f" Precision: {format_percent(row.precision)}."
    return f"{'; '.join(parts)}.{precision}"


def _format_tools(tools: list[str]) -> str:
    names = ", ".join(format_line(tool, 64) for tool in tools[:_MAX_LISTED_TOOLS])
    omitted_count = len(tools) - _MAX_LISTED_TOOLS
    return f"{names} and {omitted_count:,} more" if omitted_count > 0 else names


def _wrap_text(text: str, indent: str = "") -> str:
    return textwrap.fill(
        text, _LINE_WIDTH, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
    )
