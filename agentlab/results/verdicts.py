"""Verdicts and estimates. The sampling unit is the case: repeats are averaged."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import pandas as pd

from agentlab.cases.case import Case
from agentlab.results import statistics
from agentlab.results.metrics import COMPLETION, CaseValues, Metric, list_scores, select_metric
from agentlab.results.missing import COUNT_COLUMNS, MissingTrials
from agentlab.results.paired_tests import build_verdict_rows, find_worse_tags, get_alpha
from agentlab.results.score_statistics import count_distinct_tests
from agentlab.results.statistics import ALPHA
from agentlab.results.tables import find_measured, impute_usage

Measures = dict[str, pd.DataFrame]
Row = dict[str, Any]
RATIOS = ("tokens", "cost", "latency")
_SCORE_PARTS = ("difference", "difference_low", "difference_high", "p_adjusted", "verdict")
_COLUMNS = [
    *("cases", "difference", "difference_low", "difference_high", "wins", "losses"),
    *("p_value", "p_adjusted", "verdict", "more_cases", "pass_k"),
    *(f"{name}_ratio{end}" for name in RATIOS for end in ("", "_low", "_high")),
    *("test", "withheld", "worse_tags", *COUNT_COLUMNS),
]


class Measurements(Protocol):
    """The members of `Results` that a verdict is computed from."""

    variants: list[str]
    cases: list[Case]
    stopped: str | None
    sequential: bool

    @property
    def measures_by_case(self) -> Measures: ...
    @property
    def metrics(self) -> dict[str, Metric]: ...
    @property
    def values_by_case(self) -> dict[str, CaseValues]: ...
    @property
    def missing_trials(self) -> MissingTrials: ...
    @property
    def latency_issues(self) -> dict[str, str]: ...
    def summary(self) -> pd.DataFrame: ...


def average_by_case(trials: pd.DataFrame, variants: list[str]) -> Measures:
    """Return each measure's mean over repeats in `trials`, by case and each of `variants`."""
    scored = trials[find_measured(trials)]
    scored = impute_usage(
        scored.assign(tokens=scored["input_tokens"] + scored["output_tokens"]), ["tokens", "cost"]
    )
    measures = ["passed", "calls", *RATIOS]
    grouped = scored.astype(dict.fromkeys(measures, "float64")).groupby(["case", "variant"])
    means = (
        grouped[measures].mean().assign(repeats=grouped.size(), labelled=grouped["passed"].count())
    )
    return {str(name): means[name].unstack().reindex(columns=variants) for name in means}


def compare_to_baseline(
    results: Measurements, baseline: str, margin: float, metric_name: str | None = None
) -> pd.DataFrame:
    """Return a row for each other variant of `results`, paired by case with `baseline`.

    `margin` is the largest loss that is "no worse". The verdict covers the metric `metric_name`,
    or by default completion and every quality score.
    """
    validate_fraction(margin=margin)
    if metric_name is None:
        metrics = [COMPLETION, *list_scores(results.metrics)]
    else:
        metrics = [select_metric(results.metrics, metric_name)]
    others = [name for name in results.variants if name != baseline]
    all_values = [results.values_by_case[metric.name] for metric in metrics]
    metric_count = count_distinct_tests(
        np.concatenate([[], *(v.subtract(v.mean, n, v.mean, baseline) for n in others)])
        for v in all_values
    )
    rows_by_metric = [
        _compare_metric(results, values, baseline, others, margin, metric_count)
        for values in all_values
    ]
    rows = [_combine_rows(rows, metrics, margin) for rows in zip(*rows_by_metric, strict=True)]
    measures = results.measures_by_case
    probabilities = compute_mean_pass_k(measures)
    for name, row in zip(others, rows, strict=True):
        count = results.missing_trials.count_trials(name, baseline)
        row |= {"pass_k": probabilities[name], **count}
        if count["unfinished"]:
            row.pop("more_cases", None)
        for measure in RATIOS:
            if measure == "latency" and results.latency_issues.keys() & {name, baseline}:
                continue
            pairs = measures[measure][[name, baseline]].dropna().to_numpy()
            columns = (f"{measure}_ratio{end}" for end in ("", "_low", "_high"))
            row.update(zip(columns, statistics.compute_ratio_interval(*pairs.T), strict=True))
    score_columns = [f"{metric.column}_{part}" for metric in metrics[1:] for part in _SCORE_PARTS]
    if score_columns:
        score_columns.insert(0, "completion_verdict")
    table = pd.DataFrame(rows, pd.Index(others, name="variant"), _COLUMNS + score_columns)
    return table.astype({"more_cases": "Int64"})


def _compare_metric(
    results: Measurements,
    values: CaseValues,
    baseline: str,
    others: list[str],
    margin: float,
    metric_count: int,
) -> list[Row]:
    """Return the verdict row of each of `others` against `baseline` on the metric of `values`."""
    metric = values.metric
    differences = [values.subtract(values.mean, name, values.mean, baseline) for name in others]
    worst = [values.subtract(values.low, name, values.high, baseline) for name in others]
    best = [values.subtract(values.high, name, values.low, baseline) for name in others]
    counts = [results.missing_trials.count_trials(name, baseline) for name in others]
    imputed = [
        [low.to_numpy(), high.to_numpy()] if count["excluded"] or count["unfinished"] else []
        for low, high, count in zip(worst, best, counts, strict=True)
    ]
    # Two variants that are always at the minimum tie, which is no evidence that either works.
    has_success = (values.mean > metric.minimum).any() & (metric.kind != "measurement")
    rows = build_verdict_rows(
        [series.to_numpy() for series in differences],
        margin,
        results.sequential,
        imputed,
        [bool(has_success[name] and has_success[baseline]) for name in others],
        metric,
        metric_count,
    )
    tagged_cases = [] if metric.kind == "measurement" else results.cases
    alpha = get_alpha(results.sequential) / metric_count
    worse_tags = find_worse_tags(best, tagged_cases, alpha, metric)
    return [row | {"worse_tags": tags} for row, tags in zip(rows, worse_tags, strict=True)]


def _combine_rows(rows: Sequence[Row], metrics: list[Metric], margin: float) -> Row:
    """Return the first of one variant's `rows`, with a verdict that covers all `metrics`."""
    if len(rows) == 1:
        return rows[0]
    combined = rows[0] | {"completion_verdict": rows[0]["verdict"], "more_cases": None}
    for metric, row in zip(metrics[1:], rows[1:], strict=True):
        combined |= {f"{metric.column}_{part}": row.get(part) for part in _SCORE_PARTS}
    verdicts = {row["verdict"] for row in rows}
    is_withheld = "worse" not in verdicts and any(row["withheld"] for row in rows)
    has_possible_loss = any(
        row["verdict"] == "undecided" and row.get("difference", 0) < -margin * metric.scale
        for metric, row in zip(metrics, rows, strict=True)
    )
    if "worse" in verdicts:
        verdict = "worse"
    elif "better" in verdicts and not (is_withheld or has_possible_loss):
        verdict = "better"
    elif verdicts == {"no worse"}:
        verdict = "no worse"
    else:
        verdict = "undecided"
        estimates = [row.get("more_cases") for row in rows if row["verdict"] == "undecided"]
        if all(estimates):
            combined["more_cases"] = max(filter(None, estimates))
    worse_tags = sorted({tag for row in rows for tag in row["worse_tags"]})
    return combined | {"verdict": verdict, "withheld": is_withheld, "worse_tags": worse_tags}


def compute_mean_pass_k(measures: Measures, k: int | None = None) -> "pd.Series[float]":
    """Return each variant's mean pass^`k` in `measures`. `k` defaults to the repeat count."""
    repeats = measures["labelled"]
    max_repeats = int(repeats.fillna(0).to_numpy().max(initial=1))
    if k is not None and not (isinstance(k, int) and 1 <= k <= max_repeats):
        raise ValueError(f"k must be from 1 to the number of repeats, {max_repeats}, not {k!r}.")
    probabilities = statistics.compute_pass_k(
        (measures["passed"] * repeats).round(), repeats, k or max_repeats
    )
    return (
        pd.DataFrame(probabilities, columns=repeats.columns)
        .mean()
        .rename(f"pass^{k or max_repeats}")
    )


def estimate_totals(
    measures: Measures, variants: list[str], cases: int, setups: pd.DataFrame
) -> pd.DataFrame:
    """Extrapolate `measures` of `variants` to `cases` cases. `setups` has one-time usage."""
    from scipy.special import stdtrit

    columns: dict[str, pd.Series[float]] = {}
    for name, measure in (("tokens", "tokens"), ("cost", "cost"), ("seconds", "latency")):
        per_case = measures[measure] * measures["repeats"]
        setup_usage = setups[name].reindex(variants, fill_value=0.0)
        per_case["(all)"] = per_case.sum(axis=1, skipna=False)
        setup_usage["(all)"] = setup_usage.sum()
        observed_count = per_case.count()
        remaining_count = cases - observed_count
        total = (
            per_case.sum(min_count=1)
            + remaining_count * (per_case.sum(min_count=1) - setup_usage) / observed_count
        )
        half_width = (
            stdtrit(observed_count - 1, 1 - ALPHA / 2)
            * per_case.std()
            * np.sqrt(remaining_count * cases / observed_count)
        )
        low = (total - half_width).clip(lower=per_case.sum())
        columns |= {name: total, f"{name}_low": low, f"{name}_high": total + half_width}
    return pd.DataFrame(columns).rename_axis("variant")


def validate_fraction(**fractions: float) -> None:
    """Raise ValueError, naming the keyword, if any of `fractions` is outside 0 to 1."""
    for name, value in fractions.items():
        if not 0 <= value <= 1:
            raise ValueError(f"{name} is a fraction from 0 to 1, such as 0.05, not {value!r}.")
