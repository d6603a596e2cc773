"""Write a comparison as one self-contained HTML file."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from jinja2.utils import htmlsafe_json_dumps

from agentlab.files import write_atomic
from agentlab.garbage_collection import pause_garbage_collector
from agentlab.results.analysis import ResultsAnalysis
from agentlab.results.data import select_names
from agentlab.results.redaction import Redact, Redactor
from agentlab.results.verdicts import compare_to_baseline, validate_fraction
from agentlab.views import formatting, table
from agentlab.views.charts import build_charts
from agentlab.views.diagnosis import render_failures, render_steps
from agentlab.views.formatting import COST_CASE_COUNT, UNKNOWN, format_line
from agentlab.views.markup import render_styles, render_template
from agentlab.views.report_summary import build_summary
from agentlab.views.report_trials import MAX_EXCERPTS, list_trials
from agentlab.views.svg import render_svg
from agentlab.views.verdict import describe_verdicts


class _Cell(NamedTuple):
    text: str
    verdict: str = ""


@pause_garbage_collector()
def write_report(
    results: ResultsAnalysis,
    path: Path,
    title: str | None,
    baseline: str | None,
    margin: float,
    min_completion: float | None,
    redact: Redact | None,
) -> None:
    """Write the report of `results` to `path` atomically. The options are those of `report`."""
    validate_fraction(margin=margin, min_completion=min_completion or 0)
    select_names(baseline, results.variants, "variant")
    if not results.variants:
        raise ValueError("Expected at least one variant to report on; got none.")
    redactor = None if redact is None else Redactor(redact)
    shown = redactor.redact_results(results) if redactor else results
    baseline = shown.variants[results.variants.index(baseline) if baseline else 0]
    primary = shown.primary
    versus = compare_to_baseline(primary, baseline, margin)
    listing = list_trials(results, shown, redactor)
    drawings = build_charts(primary)
    has_labels = primary.summary()["cases"].any()
    lead_chart = drawings.pop() if has_labels else None  # the frontier
    if has_labels and primary.tags:
        drawings += build_charts(primary, ["tags"])
    notes = [*table.build_notes(primary), *table.describe_selection(primary)]
    default_title = "Comparison of agent designs" if results.log_notes is None else "Agent logs"
    page = render_template(
        "report.html",
        title=title or default_title,
        date=results.created_at or datetime.now(UTC),
        results=shown,
        primary=primary,
        is_redacted=bool(redactor),
        styles=render_styles("report", "table", "trace", "comparison_report"),
        summary=build_summary(primary, versus, baseline, margin, min_completion),
        baseline=baseline,
        margin=margin,
        columns=_build_verdict_columns(primary, versus, baseline, margin),
        notes=list(dict.fromkeys(format_line(note, 1_000) for note in notes)),
        lead_chart=lead_chart and render_svg(lead_chart),
        comparison=table.render_wide_frame_html(table.build_comparison_table(primary)),
        versus=table.render_wide_frame_html(table.build_versus_table(versus)),
        verdicts=describe_verdicts(primary, versus, baseline, margin) if has_labels else [],
        tests=_describe_tests(versus),
        charts=list(map(render_svg, drawings)),
        steps=render_steps(primary),
        failures=render_failures(shown),
        listing=listing,
        max_excerpts=MAX_EXCERPTS,
        index=htmlsafe_json_dumps(listing.index, separators=(",", ":")),
    )
    write_atomic(path, [page.encode()])


def _build_verdict_columns(
    results: ResultsAnalysis, versus: pd.DataFrame, baseline: str, margin: float
) -> dict[str, list[_Cell]]:
    """Return the columns of the verdict table by heading, with a cell for each variant."""
    summary = results.summary()
    names = results.variants
    prefix = "est. " if summary["unmetered"].any() else ""
    columns = {}
    if not versus.empty:
        columns["verdict"] = [
            _Cell("baseline") if name == baseline else _Cell("", _get_verdict(versus, name))
            for name in names
        ]
    has_scores = "completion_verdict" in versus
    columns["completion (95% CI)"] = [
        _Cell(text, _get_verdict(versus, name, "completion_verdict") if has_scores else "")
        for name, text in zip(names, _format_means(summary, "check", "completion"), strict=True)
    ]
    for metric in results.metrics.values():
        by_metric = compare_to_baseline(results, baseline, margin, metric.name)
        verdict_column = f"{metric.column}_verdict"
        # A score's verdict is the one in the overall verdict, corrected for all scores.
        source = (versus, verdict_column) if verdict_column in versus else (by_metric, "verdict")
        means = _format_means(summary, metric.kind, metric.column)
        columns[f"{metric.name} (95% CI)"] = [
            _Cell(text, _get_verdict(source[0], name, source[1]))
            for name, text in zip(names, means, strict=True)
        ]
    usage = {
        f"{prefix}cost per {COST_CASE_COUNT:,}": (summary["cost"] * COST_CASE_COUNT).map(
            formatting.format_money
        ),
        f"{prefix}tokens per case": summary["tokens"].map(formatting.format_count),
        "median time": summary["latency_median"].map(formatting.format_seconds),
    }
    columns |= {heading: list(map(_Cell, texts)) for heading, texts in usage.items()}
    return {
        heading: cells
        for heading, cells in columns.items()
        if any(cell.text != UNKNOWN for cell in cells)
    }


def _format_means(summary: pd.DataFrame, kind: str, column: str) -> list[str]:
    rows = summary[[column, f"{column}_low", f"{column}_high"]].to_numpy()
    return [formatting.format_metric(kind, *row) for row in rows]


def _get_verdict(versus: pd.DataFrame, name: str, column: str = "verdict") -> str:
    if name not in versus.index:
        return ""
    row: Any = versus.loc[name]
    if row["withheld"]:
        return "withheld"
    return str(row[column]) if row["cases"] else "not compared"


def _describe_tests(versus: pd.DataFrame) -> str:
    """Name the test behind each p-value of `versus`."""
    groups = versus[versus["cases"] > 0].groupby("test").groups
    if len(groups) == 1:
        return f"the {next(iter(groups))}"
    return " and ".join(f"the {test} ({', '.join(names)})" for test, names in groups.items())
