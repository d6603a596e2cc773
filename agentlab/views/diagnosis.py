"""Two trials side by side, and the tables of failures and steps."""

from typing import TYPE_CHECKING

import pandas as pd
from markupsafe import Markup

from agentlab.cases.case import Case
from agentlab.results.data import Trial
from agentlab.results.diagnosis import find_divergence
from agentlab.views.formatting import (
    COST_CASE_COUNT,
    abbreviate_names,
    format_count,
    format_line,
    format_money,
    format_percent,
    format_plural,
)
from agentlab.views.markup import render_template
from agentlab.views.table import render_frame_html
from agentlab.views.trace import render_trace_html, render_trace_text

if TYPE_CHECKING:
    from agentlab.results.analysis import ResultsAnalysis

_MAX_ROWS = 500
_MAX_NAME_LENGTH = 100


def render_pair_html(first: Trial, second: Trial, cases: dict[str, Case], stable: bool) -> Markup:
    """Render the trials `first` and `second` side by side as HTML.

    `cases` maps ids to cases. With `stable`, timings that differ between replays are omitted.
    """
    marks = find_divergence(first, second) or (None, None)
    sides = [
        render_trace_html(trial, cases.get(trial.case), stable=stable, marked=mark)
        for trial, mark in zip((first, second), marks, strict=True)
    ]
    return render_template("pair.html", divergence=_describe_divergence(first, second), sides=sides)


def render_pair_text(first: Trial, second: Trial, cases: dict[str, Case]) -> str:
    """Return the divergence and the traces of `first` and `second` on `cases` as plain text."""
    traces = [render_trace_text(trial, cases.get(trial.case)) for trial in (first, second)]
    return "\n\n".join([_describe_divergence(first, second), *traces])


def _describe_divergence(first: Trial, second: Trial) -> str:
    if not (spans := find_divergence(first, second)):
        is_same_result = (first.output, first.status) == (second.output, second.status)
        if is_same_result:
            return "Every call went the same way."
        return "Every call went the same way, so code made the difference."
    positions = [
        f"step {next(n for n, s in enumerate(trial.trace.spans, 1) if s is span)}"
        if span
        else "the end"
        for trial, span in zip((first, second), spans, strict=True)
    ]
    return f"They first differ at {positions[0]} of the first, and {positions[1]} of the second."


def render_failures(results: "ResultsAnalysis") -> Markup:
    """Return the table of failures by kind in `results`."""
    table = results.failures()
    rows: list[tuple[str, ...]] = [
        (
            variant,
            format_line(f"excluded: {kind}" if row.get("excluded") else kind, 60),
            format_count(row["trials"]),
            _list_cases(row["cases"]),
        )
        for (variant, kind), row in zip(table.index, table.to_dict("records"), strict=True)
    ]
    is_unlabelled = results.log_notes is not None and results.trials["passed"].isna().all()
    empty_message = "No trial has a pass or fail label." if is_unlabelled else "No trial failed."
    return _render_titled_table(
        "Failures by kind", rows, ["variant", "kind", "trials", "cases"], empty_message
    )


def _list_cases(case_ids: list[str]) -> str:
    (first_id,) = abbreviate_names(case_ids[:1], 24)
    return f"{first_id} and {len(case_ids) - 1:,} more" if len(case_ids) > 1 else first_id


def render_steps(results: "ResultsAnalysis") -> Markup:
    """Return the table of calls, tokens and cost by step in `results`."""
    table = results.steps()
    measure = "cost" if table["cost"].gt(0).any() else "tokens"
    totals = table[measure].where(table["depth"] == 0, 0).groupby("variant").transform("sum")
    table = table.assign(share=table[measure] / totals.where(totals > 0))
    steps = abbreviate_names(names := table.index.unique("step"), _MAX_NAME_LENGTH)
    step_labels = dict(zip(names, steps, strict=True))
    rows: list[tuple[str, ...]] = [
        (
            variant,
            step_labels[step],
            format_count(row["calls"]),
            format_count(row["tokens"]),
            format_money(row["cost"] * COST_CASE_COUNT),
            format_percent(row["share"] if row[measure] else 0),
        )
        for (variant, step), row in zip(table.index, table.to_dict("records"), strict=True)
    ]
    cost = f"cost/{COST_CASE_COUNT:,}"
    columns = ["variant", "step", "calls", "tokens", cost, f"share of {measure}"]
    unit = "Estimated usage" if "estimated_calls" in results.trials else "Usage"
    title = f"{unit} per trial, by step"
    return _render_titled_table(title, rows, columns, "No model was called.")


def _render_titled_table(
    title: str, rows: list[tuple[str, ...]], columns: list[str], empty_message: str
) -> Markup:
    frame = pd.DataFrame(rows[:_MAX_ROWS], columns=columns)
    names = frame["variant"].unique()
    labels = dict(zip(names, abbreviate_names(names, _MAX_NAME_LENGTH), strict=True))
    frame = frame.assign(variant=frame["variant"].map(labels))
    frame = frame.set_index(columns[:2]).rename_axis([None, None])
    notes = [] if rows else [empty_message]
    if len(rows) > len(frame):
        notes.append(f"{format_plural(len(rows) - len(frame), 'more row')} left out.")
    return render_template("table.html", label=title, table=render_frame_html(frame), notes=notes)
