"""The metrics that graders report: their kinds, values by trial and by case, and means."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from agentlab.results import score_statistics
from agentlab.results.data import MetricKind, ResultsData, Trial
from agentlab.results.missing import MissingTrials
from agentlab.results.statistics import compute_completion_interval

_UNNAMED_COLUMN = "score"


@dataclass(frozen=True)
class Metric:
    """One figure that is reported for each trial.

    Args:
        name: The name of its grader, or "score" for the only score of unnamed graders.
        column: Its column in `Results.trials`.
        kind: A "check" passes or fails, a "score" is better when higher, and a "measurement"
            has no direction.
        minimum: The low end of its range, which is the score of a trial that the design crashed.
        maximum: The high end of its range.
    """

    name: str
    column: str
    kind: MetricKind
    minimum: float = 0.0
    maximum: float = 1.0

    @property
    def scale(self) -> float:
        """The width of the range, which is the unit of a margin."""
        return self.maximum - self.minimum or 1.0

    def get_value(self, trial: Trial) -> float | None:
        """Return the value for `trial`, or None if it is excluded or the metric does not apply."""
        if not trial.is_measured:
            return None
        if self.kind == "measurement":
            return (trial.measurements or {}).get(self.name)
        if self.column == _UNNAMED_COLUMN:
            return self.minimum if trial.score is None and trial.passed is False else trial.score
        if self.name in (trial.scores or ()):
            return (trial.scores or {})[self.name]
        was_graded = trial.checks or trial.scores or trial.measurements
        passed = (trial.checks or {}).get(self.name) if was_graded else trial.passed
        if passed is None:
            return None
        if not passed:
            return self.minimum
        return 1.0 if self.kind == "check" else None


COMPLETION = Metric("completion", "passed", "check")


@dataclass(frozen=True)
class CaseValues:
    """The means of `metric` over repeats, with a row per case and a column per variant.

    `mean` covers the scored trials. `low` and `high` also give every missing trial the minimum
    and the maximum of the metric.
    """

    metric: Metric
    mean: pd.DataFrame
    low: pd.DataFrame
    high: pd.DataFrame

    def subtract(
        self, frame: pd.DataFrame, name: str, baseline_frame: pd.DataFrame, baseline: str
    ) -> "pd.Series[float]":
        """Return `frame[name]` less `baseline_frame[baseline]` by case, in units of the range."""
        differences: pd.Series[float] = score_statistics.normalize_differences(
            (frame[name] - baseline_frame[baseline]).dropna(), self.metric.scale
        )
        return differences


def find_metrics(results: ResultsData) -> dict[str, Metric]:
    """Return the metrics of `results` by name, in the order of its graders."""
    scores: dict[str, list[float]] = {}
    measurements: dict[str, list[float]] = {}
    unnamed_scores = []
    for trial in results.runs:
        if trial.score is not None:
            unnamed_scores.append(trial.score)
        for found, values in ((scores, trial.scores), (measurements, trial.measurements)):
            for name, value in values.items() if values else ():
                found.setdefault(name, []).append(value)
    if unnamed_scores and not results.grader_names and len(scores) <= 1:
        return {_UNNAMED_COLUMN: _create_score(_UNNAMED_COLUMN, _UNNAMED_COLUMN, unnamed_scores)}
    metrics = {}
    for name in dict.fromkeys([*results.grader_names, *scores, *measurements]):
        column = f"score_{name}"
        if name in scores:
            metrics[name] = _create_score(name, column, scores[name])
        elif name in measurements:
            observed = measurements[name]
            metrics[name] = Metric(name, column, "measurement", min(observed), max(observed))
        elif any(name in (trial.checks or ()) for trial in results.runs):
            metrics[name] = Metric(name, column, "check")
        else:  # The grader never returned a value, so it may be a measurement, with no minimum.
            metrics[name] = Metric(name, column, results.metric_kinds.get(name, "measurement"))
    return metrics


def _create_score(name: str, column: str, values: list[float]) -> Metric:
    return Metric(name, column, "score", min(0.0, min(values)), max(1.0, max(values)))


def list_scores(metrics: dict[str, Metric]) -> list[Metric]:
    """Return the quality scores among `metrics`."""
    return [metric for metric in metrics.values() if metric.kind == "score"]


def select_metric(metrics: dict[str, Metric], name: str) -> Metric:
    """Return the metric that has the name or column `name`, or raise ValueError."""
    available = {COMPLETION.name: COMPLETION} | metrics
    aliases = {metric.column: metric for metric in metrics.values()}
    if len(scores := list_scores(metrics)) == 1:
        aliases[_UNNAMED_COLUMN] = scores[0]
    if metric := (aliases | available).get(name):
        return metric
    raise ValueError(f"There is no metric {name!r}. Choose from: {', '.join(available)}.")


def build_metric_columns(trials: list[Trial], metrics: dict[str, Metric]) -> pd.DataFrame:
    """Return the column `score` and a column for each of `metrics`, with a row per trial."""
    columns = {
        metric.column: pd.Series(list(map(metric.get_value, trials)), dtype="float64")
        for metric in metrics.values()
    }
    if len(scores := list_scores(metrics)) == 1:
        only_score = columns[scores[0].column]
    else:
        only_score = pd.Series(np.nan, range(len(trials)), dtype="float64")
    return pd.DataFrame({_UNNAMED_COLUMN: only_score} | columns)


def average_metric(trials: pd.DataFrame, metric: Metric, missing: MissingTrials) -> CaseValues:
    """Return the values of `metric` in the table `trials` by case, with bounds for `missing`."""
    grouped = trials.groupby(["case", "variant"])[metric.column]
    totals, counts = (
        values.unstack().reindex_like(missing.planned).astype("float64").fillna(0)
        for values in (grouped.sum(), grouped.count())
    )
    missing_counts = ((missing.high - missing.low) * missing.planned).round().fillna(0)
    low, high = (
        (totals + missing_counts * bound) / (counts + missing_counts)
        for bound in (metric.minimum, metric.maximum)
    )
    return CaseValues(metric, totals / counts, low, high)


def summarize_metric(values: CaseValues) -> pd.DataFrame:
    """Return each variant's mean of `values` over the cases, with its 95% interval."""
    metric = values.metric
    rows = []
    for _, column in values.mean.items():
        means = column.dropna().to_numpy()
        if not len(means):
            rows.append((np.nan, np.nan, np.nan))
        elif metric.kind == "check":
            rows.append((means.mean(), *compute_completion_interval(means.mean(), len(means))))
        else:
            bounds = (metric.minimum, metric.maximum) if metric.kind == "score" else None
            rows.append((means.mean(), *score_statistics.compute_mean_interval(means, bounds)))
    columns = [metric.column + suffix for suffix in ("", "_low", "_high")]
    return pd.DataFrame(rows, values.mean.columns, columns, dtype="float64")
