"""Describe the verdicts of a comparison."""

from typing import TYPE_CHECKING, Any

import pandas as pd

from agentlab.results.metrics import COMPLETION, Metric, list_scores, select_metric
from agentlab.views import table
from agentlab.views.formatting import format_line, format_plural
from agentlab.views.markup import render_styles, render_template, wrap_html
from agentlab.views.notebook import Output

if TYPE_CHECKING:
    from agentlab.results.analysis import ResultsAnalysis


def render_verdict(
    results: "ResultsAnalysis",
    baseline: str,
    margin: float,
    min_completion: float | None,
    metric_name: str | None = None,
) -> Output:
    """Render the verdicts of `results` against `baseline`, with non-inferiority `margin`.

    If `min_completion` is given, a recommendation for that completion rate is appended.
    `metric_name` selects one metric, as in `Results.versus`.
    """
    versus = results.versus(baseline, margin, metric=metric_name)
    metric = None if metric_name is None else select_metric(results.metrics, metric_name)
    sentences = [f"The run is partial. {results.stopped}"] if results.stopped else []
    if results.pilot_of:
        sentences.append(
            f"The run is a pilot: {len(results.cases):,} of {results.pilot_of:,} cases."
        )
    sentences += describe_verdicts(results, versus, baseline, margin, metric)
    sentences += table.describe_exclusions(results) + table.describe_latency_issues(results)
    sentences += table.describe_selection(results)
    if min_completion is not None:
        sentences.append(str(results.recommend(min_completion)))
    sentences = [format_line(sentence, 1_000) for sentence in sentences]
    frame = table.build_versus_table(versus, metric or COMPLETION)
    subject = f", on {metric.name}" if metric else ""
    label = f"Against {baseline}{subject}. {results.label}"
    html = render_template(
        "table.html", label=label, table=table.render_wide_frame_html(frame), notes=sentences
    )
    text = [
        format_line(label, 400),
        "" if frame.empty else table.render_frame_text(frame),
        "\n".join(sentences),
    ]
    plain = "\n\n".join(filter(None, text))
    return Output({"text/html": str(wrap_html(render_styles("table"), html)), "text/plain": plain})


def describe_verdicts(
    results: "ResultsAnalysis",
    versus: pd.DataFrame,
    baseline: str,
    margin: float,
    metric: Metric | None = None,
) -> list[str]:
    """Return a sentence for each row of `versus`, each regressed tag and each variant at 0%.

    `metric` is the metric of `versus`, or None for the default verdict.
    """
    sentences = []
    for name, row in versus.iterrows():
        prefix = f"On {metric.name}, " if metric else ""
        sentence = f"{prefix}{name} {_describe_verdict(row, baseline, margin, metric)}."
        if "completion_verdict" in row and not row.withheld:
            parts = [f"completion: {row.completion_verdict}"]
            for score in list_scores(results.metrics):
                parts.append(f"{score.name}: {row[f'{score.column}_verdict']}")
            sentence += f" By metric, {'; '.join(parts)}."
        sentences.append(sentence)
        if row.worse_tags and row.verdict != "worse":
            tags = ", ".join(row.worse_tags)
            sentences.append(f"However, {name} is worse than {baseline} on cases tagged {tags}.")
    for name, row in results.summary().query("completion == 0").iterrows():
        sentence = f"{name} completed no case"
        if row.errors == row.trials:
            sentence += ": every trial ended in an error"
        sentences.append(f"{sentence}.")
    return [format_line(sentence, 1_000) for sentence in sentences]


def _describe_verdict(row: Any, baseline: str, margin: float, metric: Metric | None) -> str:
    if row.withheld:
        missing = format_plural(row.excluded + row.unfinished, "missing trial")
        cause = missing if row.excluded or row.unfinished else "other variants' missing trials"
        return f"against {baseline} has no verdict: {cause} could change it"
    if row.verdict == "undecided":
        suffix = (
            "" if pd.isna(row.more_cases) else f": about {row.more_cases:,} more cases would tell"
        )
        return f"against {baseline} is undecided{suffix}"
    if row.verdict != "no worse":
        return f"is {row.verdict} than {baseline}"
    if metric and metric.kind == "score":
        return f"is no worse than {baseline}, within {margin * metric.scale:.3g}"
    return f"is no worse than {baseline}, within {margin * 100:g} points"
