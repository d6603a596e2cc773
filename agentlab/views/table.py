"""The comparison table and its notes, as text or HTML."""

import math
import textwrap
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING

import pandas as pd
from markupsafe import Markup

from agentlab.results.metrics import COMPLETION, Metric
from agentlab.results.tables import find_measured
from agentlab.results.verdicts import RATIOS
from agentlab.statuses import INFRASTRUCTURE
from agentlab.views import formatting
from agentlab.views.drawing import estimate_text_width
from agentlab.views.formatting import (
    COST_CASE_COUNT,
    abbreviate_names,
    format_count,
    format_line,
    format_money,
    format_percent,
    format_plural,
    format_seconds,
)
from agentlab.views.markup import render_template
from agentlab.views.simulated import describe_simulation

if TYPE_CHECKING:
    from agentlab.results.analysis import ResultsAnalysis

_LINE_WIDTH = 110
_MAX_TABLE_WIDTH = 905  # pixels of a cell's output in a 1366-pixel window with the file browser
_WRAPPED_NAME_WIDTH = 130  # pixels to which a name with spaces may wrap
_MAX_NAME_WIDTH = 340  # as in table.css
_BOLD_WIDTH_FACTOR = 1.2
_CELL_PADDING = 14
_MAX_LISTED_VARIANTS = 8
_MIN_GRID_SIZE = 6  # from this many variants, the table itself notes the selection effect
_MIN_CONTENDERS = 3


def render_text(results: "ResultsAnalysis") -> str:
    """Return the table and notes of `results` as plain text."""
    table = build_comparison_table(results)
    body = [] if table.empty else [render_frame_text(table)]
    wrapped = [
        textwrap.fill(note, _LINE_WIDTH, subsequent_indent="  ") for note in build_notes(results)
    ]
    return "\n\n".join(filter(None, [format_line(results.label, 400), *body, "\n".join(wrapped)]))


def render_html(results: "ResultsAnalysis") -> Markup:
    """Return the table and notes of `results` as HTML."""
    table = render_wide_frame_html(build_comparison_table(results))
    return render_template(
        "table.html", label=results.label, table=table, notes=build_notes(results)
    )


def render_frame_text(table: pd.DataFrame) -> str:
    """Return `table` as aligned plain text."""
    with pd.option_context("display.unicode.east_asian_width", True):
        text = table.to_string(line_width=_LINE_WIDTH + 10)
    return "\n".join(row.rstrip() for row in text.splitlines())


def render_frame_html(table: pd.DataFrame) -> Markup:
    """Return `table` as escaped HTML, or an empty string if it is empty."""
    html = "" if table.empty else table.to_html(border=0, escape=True)
    # Inline, because an untrusted notebook drops style sheets and would misplace group headings.
    grouped = 'style="text-align: center; border-bottom: 1px solid gray">'
    return Markup(html.replace('halign="left">', grouped))


def render_wide_frame_html(table: pd.DataFrame) -> Markup:
    """Return `table` as HTML. If it is too wide for a notebook, it continues in further tables."""
    if table.empty:
        return Markup()
    name_width = max(
        max(min(estimate_text_width(name), _WRAPPED_NAME_WIDTH), estimate_text_width(word))
        for name in table.index
        for word in name.split(" ")
    )
    available_width = _MAX_TABLE_WIDTH - _CELL_PADDING
    available_width -= min(round(name_width * _BOLD_WIDTH_FACTOR), _MAX_NAME_WIDTH)
    widths = [
        _CELL_PADDING + max(map(estimate_text_width, [heading, *table.iloc[:, index]]))
        for index, heading in enumerate(table.columns.get_level_values(-1))
    ]
    target_width = sum(widths) / math.ceil(sum(widths) / available_width)
    blocks: list[list[int]] = [[]]
    group_headings = table.columns.get_level_values(0)
    for _, members in groupby(range(len(widths)), key=lambda index: group_headings[index]):
        group = list(members)
        used_width = sum(widths[index] for index in blocks[-1])
        group_width = sum(widths[index] for index in group)
        if used_width >= target_width or used_width + group_width > available_width:
            blocks.append([])
        blocks[-1] += group
    return Markup().join(render_frame_html(table.iloc[:, block]) for block in blocks)


def build_comparison_table(results: "ResultsAnalysis") -> pd.DataFrame:
    """Return the summary of `results` with formatted cells."""
    summary = results.summary()
    if not (summary["trials"].any() or summary["excluded"].any()):
        summary = summary.iloc[:0]
    intervals = summary[["completion", "completion_low", "completion_high"]].to_numpy()
    per_success = (summary["cost_per_success"] * COST_CASE_COUNT).map(format_money).astype(object)
    cost = f"cost/{COST_CASE_COUNT:,}"
    is_estimated = "estimated_calls" in summary and summary["estimated_calls"].any()
    columns = {
        ("", "n"): summary["trials"].map(format_count),
        **(
            {("", "excluded"): summary["excluded"].map(format_count)}
            if summary["excluded"].any()
            else {}
        ),
        ("completion", "(95% CI)"): [formatting.format_completion(*row) for row in intervals],
        **{
            (format_line(name, 40), "(95% CI)"): _format_intervals(
                summary, metric.column, partial(formatting.format_metric, metric.kind)
            )
            for name, metric in results.metrics.items()
        },
        ("per case", "est. tokens" if is_estimated else "tokens"): summary["tokens"].map(
            format_count
        ),
        ("per case", "calls"): summary["calls"].map(format_count),
        ("made", "no call"): summary["no_call"].map(format_percent),
        (cost, "cases"): (summary["cost"] * COST_CASE_COUNT).map(format_money),
        (cost, "no cache"): (summary["cost_no_cache"] * COST_CASE_COUNT).map(format_money),
        (cost, "successes"): per_success.where(summary["completion"] != 0, "no success"),
        **{
            ("latency", name): summary[f"latency_{name}"].map(format_seconds)
            for name in ("mean", "median", "p95")
        },
    }
    return _format_index(pd.DataFrame(columns, index=summary.index))


def _format_intervals(
    table: pd.DataFrame, column: str, format_value: Callable[..., str]
) -> list[str]:
    rows = table[[column, f"{column}_low", f"{column}_high"]].to_numpy()
    return [format_value(*row) for row in rows]


def build_versus_table(table: pd.DataFrame, metric: Metric = COMPLETION) -> pd.DataFrame:
    """Format the cells of `table`, which is a result of `Results.versus` on `metric`."""
    table = table[table["cases"] > 0]
    unit = "points" if metric.kind == "check" else "difference"
    columns = {
        "cases": table["cases"].map(format_count),
        f"{unit} (95% CI)": _format_intervals(
            table, "difference", partial(formatting.format_difference, metric.kind)
        ),
        "higher" if metric.kind == "measurement" else "won": table["wins"].map(format_count),
        "lower" if metric.kind == "measurement" else "lost": table["losses"].map(format_count),
        "p": table["p_value"].map(formatting.format_p_value),
        "corrected": table["p_adjusted"].map(formatting.format_p_value),
        **{
            f"{format_line(column.removeprefix('score_'), 40)} (95% CI)": _format_intervals(
                table, f"{column}_difference", partial(formatting.format_difference, "score")
            )
            for column in _list_score_columns(table)
        },
        "verdict": table["verdict"].mask(table["withheld"].astype(bool), "withheld"),
        **{
            name: _format_intervals(table, f"{name}_ratio", formatting.format_ratio)
            for name in RATIOS
        },
    }
    if table["excluded"].any():
        columns["excluded"] = table["excluded"].map(format_count)
    return _format_index(pd.DataFrame(columns))


def _list_score_columns(versus: pd.DataFrame) -> list[str]:
    return [str(name).removesuffix("_difference") for name in versus.filter(regex="_difference$")]


def build_monthly_bill(results: "ResultsAnalysis", case_count: float) -> pd.DataFrame:
    """Return the projected cost of `case_count` cases for each variant of `results`."""
    summary = results.summary().query("trials > 0")
    columns = {
        "with the cache": (summary["cost"] * case_count).map(format_money),
        "without the cache": (summary["cost_no_cache"] * case_count).map(format_money),
        "cases not completed": ((1 - summary["completion"]) * case_count).round().map(format_count),
    }
    return _format_index(pd.DataFrame(columns))


def _format_index(table: pd.DataFrame) -> pd.DataFrame:
    return table.set_axis(abbreviate_names(table.index, 200))


def build_notes(results: "ResultsAnalysis") -> list[str]:
    """Return the caveats that apply to the table of `results`."""
    trials = results.trials
    scored = trials[find_measured(trials)]
    sentences = [results.stopped] if results.stopped else []
    sentences += _describe_log(results, scored)
    if results.pilot_of and len(scored):
        estimate = results.estimate().iloc[-1]
        sentences.append(
            f"A pilot. All {results.pilot_of:,} cases would take about "
            f"{format_count(estimate.tokens)} tokens and {format_seconds(estimate.seconds)} "
            f"of work. Cost: {format_money(estimate.cost)}."
        )
    if results.sequential:
        sentences.append(
            f"Ran {format_plural(len(results.cases), 'case')} with stop_early. Tests allow for it."
        )
    finished = set(trials.loc[trials["status"] != "stopped", "variant"].unique())
    if not finished:
        sentences.append("No trial finished.")
    elif missing := [name for name in results.variants if name not in finished]:
        sentences.append(f"No trial finished for {', '.join(missing)}.")
    sentences += describe_exclusions(results)
    has_passed = scored["passed"].fillna(False)
    for status, failed in scored[(scored["status"] != "ok") & ~has_passed].groupby("status"):
        sentences.append(_describe_errors(failed, f"failed with {status}"))
    sentences += describe_latency_issues(results)
    if len(results.variants) >= _MIN_GRID_SIZE:
        sentences += describe_selection(results)
    if "unpriced_calls" in scored and len(unpriced := scored[scored["unpriced_calls"] > 0]):
        sentences.append(
            f"{format_plural(len(unpriced), 'trial')} called a model with no price "
            f"({_format_variant_counts(unpriced)}), so the mean cost is unknown."
        )
    if len(unmetered := scored[scored["unmetered_calls"] > scored.get("estimated_calls", 0)]):
        sentences.append(
            f"{format_plural(len(unmetered), 'trial')} had calls with no reported usage "
            f"({_format_variant_counts(unmetered)}). Their tokens and cost are estimated from the "
            "variant's other calls, if any."
        )
    billed = scored[scored["cost"] > 0]
    if len(billed) and billed["cached_tokens"].isna().all():
        source = "server did not report" if results.log_notes is None else "log does not count"
        sentences.append(f"The {source} cached tokens, so both costs assume no cache.")
    if results.judge and not scored.empty:
        prefix = f"Judged by {results.judge}, which is not in the figures above"
        sentences.append(f"{prefix}: {_describe_overhead(scored, 'judge')}.")
    sentences += describe_simulation(results)
    if "setup_tokens" in scored:
        parts = scored.groupby("variant", sort=False)["setup_tokens"].mean().dropna()
        if listed := [f"{name}: {format_count(part)}" for name, part in parts[parts > 0].items()]:
            sentences.append(f"Tokens a trial include a share of the set-up ({', '.join(listed)}).")
    shadowed = {trial.variant for trial in results.runs if trial.trace.shadows}
    for name, trials in scored[scored["variant"].isin(shadowed)].groupby("variant", sort=False):
        prefix = f"The shadow steps of {name} are not in the figures above"
        sentences.append(f"{prefix}: {_describe_overhead(trials, 'shadow')}.")
    if results.spent.calls:
        sentences.append(_describe_live_spend(results))
    return [format_line(note, 1_000) for note in sentences]


def _describe_log(results: "ResultsAnalysis", measured: pd.DataFrame) -> list[str]:
    """Return what is missing from the log of `results`, whose `measured` trials are given."""
    sentences = list(results.log_notes or ())
    if estimated_count := int(measured.filter(["estimated_calls"]).to_numpy().sum()):
        sentences.append(
            f"Tokens, and the costs calculated from them, are estimates for {estimated_count:,} of "
            f"{format_plural(measured['calls'].sum(), 'call')}, whose usage is not in the log."
        )
    unlabelled_count = int(measured["passed"].isna().sum())
    if unlabelled_count and unlabelled_count == len(measured):
        sentences.append(
            "The log has no pass or fail labels, so completion is unknown. "
            'Name their column with columns={"passed": ...}.'
        )
    elif unlabelled_count:
        sentences.append(
            f"Completion leaves out {format_plural(unlabelled_count, 'trial')} with no label."
        )
    return sentences


def _describe_live_spend(results: "ResultsAnalysis") -> str:
    spent = results.spent
    prefix = "about " if spent.estimated else ""
    parts = [format_plural(spent.calls, "live call"), prefix + format_plural(spent.tokens, "token")]
    if spent.cost is not None:
        parts.append(format_money(spent.cost))
    elif spent.capped_cost and not spent.capped_tokens:
        parts.append(f"about {format_money(spent.capped_cost)}")
    # Next to a table in dollars, "cost unknown" for unpriced calls would contradict the table.
    elif not (results.pricing and spent.capped_tokens):
        parts.append("cost unknown")
    return f"Spent just now: {', '.join(parts)}."


def describe_exclusions(results: "ResultsAnalysis") -> list[str]:
    """Return a sentence for each infrastructure status that excluded trials."""
    trials = results.trials
    excluded = trials[trials["passed"].isna() & trials["status"].isin(INFRASTRUCTURE)]
    return [
        _describe_errors(group, f"excluded from every rate because of {status}")
        for status, group in excluded.groupby("status")
    ]


def describe_latency_issues(results: "ResultsAnalysis") -> list[str]:
    """Return a sentence for each reason to withhold latency ratios."""
    variants: dict[str, list[str]] = {}
    for name, reason in results.latency_issues.items():
        variants.setdefault(reason, []).append(name)
    return [
        f"Latency ratios are withheld for {format_line(', '.join(names))}. {reason}"
        for reason, names in variants.items()
    ]


def describe_selection(results: "ResultsAnalysis") -> list[str]:
    """Return the best variant's simultaneous interval, if several variants could be the best."""
    summary = results.summary().query("cases > 1")
    if summary["completion"].nunique() < 2:
        return []
    best = summary.nlargest(1, "completion").iloc[0]
    if (summary["completion_high"] >= best["completion"]).sum() < _MIN_CONTENDERS:
        return []
    interval = formatting.format_completion(
        *best[["completion", "simultaneous_low", "simultaneous_high"]]
    )
    return [
        f"{best.name} has the highest completion of {len(results.variants):,} variants, which "
        f"tends to overstate it. With an interval that allows for the selection: {interval}."
    ]


def _describe_errors(trials: pd.DataFrame, outcome: str) -> str:
    error = trials["error"].fillna("no message").mode().iloc[0]
    prefix = "Most often" if trials["error"].nunique() > 1 else "The error"
    return (
        f"{format_plural(len(trials), 'trial')} {outcome} ({_format_variant_counts(trials)}). "
        f"{prefix}: {format_line(error, 300)}"
    )


def _describe_overhead(trials: pd.DataFrame, name: str) -> str:
    tokens, cost = (
        trials[f"{name}_{part}"].astype("float64").mean() for part in ("tokens", "cost")
    )
    return (
        f"{format_count(tokens)} tokens a trial, "
        f"cost per {COST_CASE_COUNT:,} trials {format_money(cost * COST_CASE_COUNT)}"
    )


def _format_variant_counts(trials: pd.DataFrame) -> str:
    sizes = trials.groupby("variant", sort=False).size()
    entries = [f"{name}: {size:,}" for name, size in sizes.head(_MAX_LISTED_VARIANTS).items()]
    if len(sizes) > _MAX_LISTED_VARIANTS:
        entries.append("…")
    return ", ".join(entries)
