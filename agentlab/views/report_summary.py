"""The opening of a report: the recommended design and its saving, in plain words."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from agentlab.results.analysis import ResultsAnalysis
from agentlab.results.metrics import COMPLETION, list_scores
from agentlab.results.statistics import compute_ratio_interval
from agentlab.views.formatting import (
    COST_CASE_COUNT,
    format_count,
    format_money,
    format_number,
    format_percent,
    format_plural,
    format_ratio,
    format_seconds,
)

_NO_RECOMMENDATION = "No recommendation"
_MAX_LISTED_VARIANTS = 3


class KeyFigure(NamedTuple):
    """A large number in the summary, with the lines above and below it."""

    name: str
    value: str
    detail: str


@dataclass
class Summary:
    """The `headline`, the `sentences` that support it, and the recommended `variant`, if any."""

    headline: str
    sentences: list[str]
    variant: str | None = None
    figures: list[KeyFigure] = field(default_factory=list)


def build_summary(
    results: ResultsAnalysis,
    versus: pd.DataFrame,
    baseline: str,
    margin: float,
    min_completion: float | None,
) -> Summary:
    """Recommend a variant of `results`, whose verdicts against `baseline` are `versus`.

    With `min_completion`, it is that of `Results.recommend`. Otherwise it is the cheapest that is
    shown to be as good as `baseline`, and is within `margin` of the best of those.
    """
    if obstacle := _describe_obstacle(results, versus, min_completion):
        summary = Summary(_NO_RECOMMENDATION, [obstacle])
    elif min_completion is None:
        summary = _choose_against_baseline(results, versus, baseline, margin)
    else:
        choice = results.recommend(min_completion)
        summary = Summary(_NO_RECOMMENDATION, [choice.reason], choice.variant)
    if summary.variant == baseline:
        summary.headline = f"Keep {_quote_name(baseline)}"
    elif summary.variant is not None:
        saving = _describe_saving(results, summary.variant, baseline)
        summary.headline = f"Use {_quote_name(summary.variant)}{saving}"
    shown = baseline if summary.variant is None else summary.variant
    has_figures = summary.variant is not None or len(results.variants) == 1
    if has_figures and results.summary()["trials"][shown]:
        summary.figures = _build_figures(results, shown, baseline)
    return summary


def _quote_name(name: str) -> str:
    """Quote `name` if it has spaces, as one from `grid` does, so that a sentence stays readable."""
    return f"“{name}”" if " " in name else name


def _describe_obstacle(
    results: ResultsAnalysis, versus: pd.DataFrame, min_completion: float | None
) -> str | None:
    """Return why `results` cannot support any recommendation, or None."""
    table = results.summary()
    if not table["trials"].any():
        return "No trial finished with a result."
    if not table["cases"].any():
        return "No trial has a pass or fail label, so this report covers usage only."
    if not (table["completion"] > 0).any():
        return "No design completed a case."
    if min_completion is not None:
        return None
    if versus.empty:
        return "There is only one design, and so nothing to compare it with."
    if versus["withheld"].any():
        return "Some trials are missing, and their results could change the choice."
    if not versus["cases"].any():
        return "The designs have no graded case in common."
    return None


def _choose_against_baseline(
    results: ResultsAnalysis, versus: pd.DataFrame, baseline: str, margin: float
) -> Summary:
    table = results.summary().query("cases > 0")
    usage = table[_select_measure(table)]
    is_proven = versus["verdict"].isin(["better", "no worse"]) & ~versus["worse_tags"].map(bool)
    candidates = [baseline, *versus.index[is_proven]]
    if (versus["verdict"][is_proven] == "better").any():
        candidates.remove(baseline)
    eligible = list(candidates)
    for metric in [COMPLETION, *list_scores(results.metrics)]:
        means = results.values_by_case[metric.name].mean[eligible].mean()
        eligible = list(means.index[~(means < means.max() - margin * metric.scale - 1e-9)])
    # A tie goes to the baseline, since a change would gain nothing.
    choice = min(eligible, key=lambda name: (usage[name], name != baseline))
    if choice == baseline:
        sentences = ["No other design is shown to be better, or as good for less."]
    else:
        row: Any = versus.loc[choice]
        relation = "better than"
        if row["verdict"] == "no worse":
            relation = f"no worse, within {margin * 100:g} percentage points, than"
        cases = format_plural(int(row["cases"]), "case")
        sentences = [f"On {cases}, it is shown to be {relation} the baseline."]
    cheaper = table[usage < usage[choice]].drop(index=baseline, errors="ignore")
    for name in cheaper.nlargest(_MAX_LISTED_VARIANTS, "completion").index:
        if name in candidates or table["completion"][name] < table["completion"][choice] - margin:
            reason = _describe_deficit(results, name, choice)
        else:
            reason = _describe_rejection(versus.loc[name])
        sentences.append(f"{_quote_name(name)} is cheaper, but {reason}.")
    return Summary("", sentences, choice)


def _describe_deficit(results: ResultsAnalysis, name: str, choice: str) -> str:
    """Describe the metric of `results` on which `name` trails `choice` the most."""
    metrics = [COMPLETION, *list_scores(results.metrics)]
    means = {metric: results.values_by_case[metric.name].mean.mean() for metric in metrics}
    metric = min(metrics, key=lambda m: np.nan_to_num(means[m][name] - means[m][choice]) / m.scale)
    format_mean = format_percent if metric is COMPLETION else format_count
    values = (format_mean(means[metric][variant]) for variant in (name, choice))
    return f"its {metric.name} is {' against '.join(values)}"


def _describe_rejection(row: Any) -> str:
    if row["verdict"] == "worse":
        return "it is worse than the baseline"
    if row["worse_tags"]:
        return f"it is worse than the baseline on cases tagged {', '.join(row['worse_tags'])}"
    reason = "it is not yet shown to be as good as the baseline"
    if pd.notna(row["more_cases"]):
        reason += f": about {row['more_cases']:,} more cases would tell"
    return reason


def _select_measure(table: pd.DataFrame) -> str:
    """Return the best measure of usage that every row of the summary `table` has."""
    return next((name for name in ("cost", "tokens") if table[name].notna().all()), "calls")


def _pair_usage(results: ResultsAnalysis, name: str, baseline: str) -> tuple[str, Any]:
    """Return a measure of usage, and its values for `name` and `baseline` on their common cases."""
    measure = _select_measure(results.summary().loc[[name, baseline]])
    return measure, results.measures_by_case[measure][[name, baseline]].dropna().to_numpy()


def _is_estimated(results: ResultsAnalysis) -> bool:
    return bool(results.summary()["unmetered"].any())


def _describe_saving(results: ResultsAnalysis, name: str, baseline: str) -> str:
    measure, pairs = _pair_usage(results, name, baseline)
    ratio, _, _ = compute_ratio_interval(*pairs.T)
    if math.isnan(ratio) or math.isclose(ratio, 1):
        return f" instead of {_quote_name(baseline)}"
    about = "an estimated " if measure != "calls" and _is_estimated(results) else ""
    unit = "model calls" if measure == "calls" else measure
    if ratio > 1:
        increase = format_percent(ratio - 1)
        change = f"costs {about}{increase} more"
        if measure != "cost":
            change = f"uses {about}{increase} more {unit}"
    elif measure == "cost":
        change = f"costs {about}{format_percent(1 - ratio)} less"
    else:
        change = f"uses {about}{format_percent(1 - ratio)} fewer {unit}"
    return f": it {change} than {_quote_name(baseline)}"


def _build_figures(results: ResultsAnalysis, name: str, baseline: str) -> list[KeyFigure]:
    table = results.summary()
    prefix = "Estimated " if _is_estimated(results) else ""
    per_cases = f"per {COST_CASE_COUNT:,} cases"
    columns: list[tuple[str, str, Callable[[float], str]]] = [
        ("cost", f"{prefix}cost {per_cases}", lambda cost: format_money(cost * COST_CASE_COUNT)),
        ("completion", "cases completed", format_percent),
        ("tokens", f"{prefix}tokens per case", format_count),
    ]
    if not results.latency_issues.keys() & {name, baseline}:
        columns.append(("latency_median", "median time per case", format_seconds))
    figures = [] if name == baseline else _build_saving_figures(results, name, baseline, prefix)
    for column, label, format_value in columns:
        if pd.notna(value := table[column][name]):
            detail = f"baseline: {format_value(table[column][baseline])}"
            figures.append(
                KeyFigure(label.capitalize(), format_value(value), detail * (name != baseline))
            )
    for metric in list_scores(results.metrics):
        means = [format_number(table[metric.column][variant]) for variant in (name, baseline)]
        detail = f"baseline: {means[1]}" * (name != baseline)
        figures.append(KeyFigure(f"Mean {metric.name}", means[0], detail))
    return figures


def _build_saving_figures(
    results: ResultsAnalysis, name: str, baseline: str, prefix: str
) -> list[KeyFigure]:
    measure, pairs = _pair_usage(results, name, baseline)
    if measure != "cost" or not len(pairs):
        return []
    saving = float((pairs[:, 1] - pairs[:, 0]).mean()) * COST_CASE_COUNT
    ratio, low, high = compute_ratio_interval(*pairs.T)
    detail = ""
    if ratio < 1 and format_percent(low) == format_percent(high):
        detail = f"{format_percent(1 - ratio)} less"
    elif low > 0 and high <= 1:
        detail = f"95% interval: {format_percent(1 - high)} to {format_percent(1 - low)} less"
    elif ratio > 0:
        detail = f"{format_ratio(ratio, low, high)} the cost"
    label = f"{prefix}{'saving' if saving >= 0 else 'extra cost'} per {COST_CASE_COUNT:,} cases"
    return [KeyFigure(label.capitalize(), format_money(abs(saving)), detail)]
