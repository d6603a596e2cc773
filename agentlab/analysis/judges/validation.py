"""Agreement of a judge with reference labels, and completion corrected for its errors."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from agentlab.analysis.judges.content import (
    LabelMatch,
    get_trial_key,
    is_judged,
    match_labels,
)
from agentlab.analysis.judges.correction import compute_effective_size, correct_completion
from agentlab.analysis.judges.labels import Label, TrialKey
from agentlab.results.analysis import ResultsAnalysis
from agentlab.results.data import ResultsData, Trial, select_names
from agentlab.results.statistics import compute_completion_interval

_KEY_COLUMNS = list(TrialKey._fields)


@dataclass(repr=False, eq=False)
class JudgeStatistics:
    """How a judge's verdicts compare with reference labels.

    Args:
        label_count: The number of labels that were used.
        agreement: The fraction of them that equal the judge's verdict.
        agreement_interval: Its 95% interval.
        kappa: Cohen's kappa. NaN if all labels and verdicts have the same value.
        confusion: Trial counts, with a row per label and a column per verdict.
        disagreements: A row per trial whose label and verdict differ.
        completion: A row per variant, with its `judged` and `corrected` completion.
        ignored: A row per trial whose label was not used, with the reason.
        metric: The name of the grader, or None for the verdict of all graders together.
        results: The results that were validated.
    """

    label_count: int
    agreement: float
    agreement_interval: tuple[float, float]
    kappa: float
    confusion: pd.DataFrame
    disagreements: pd.DataFrame
    completion: pd.DataFrame
    ignored: pd.DataFrame
    metric: str | None
    results: ResultsAnalysis

    @classmethod
    def from_labels(cls, results: ResultsAnalysis, labels: list[Label], metric: str | None) -> Self:
        """Compare `labels` with the verdicts of the grader `metric` in `results`."""
        _validate_metric(results, metric)
        match = match_labels(results, labels)
        ignored = pd.DataFrame(
            [(*key, reason) for key, reason in match.ignored.items()],
            columns=[*_KEY_COLUMNS, "reason"],
        )
        if not match.labels:
            raise ValueError(f"There are no usable labels. {describe_ignored(ignored)}".strip())
        trials = _build_verdict_table(results, match, metric)
        labelled = trials.dropna(subset="label").astype({"label": bool, "judge": bool})
        is_equal = labelled["label"] == labelled["judge"]
        agreement = float(is_equal.mean())
        size = compute_effective_size(labelled["case_index"].to_numpy())
        low, high = compute_completion_interval(agreement, size)
        confusion = _build_confusion_matrix(labelled)
        primary_trials = trials[trials["case"].isin({case.id for case in results.primary.cases})]
        return cls(
            label_count=len(labelled),
            agreement=agreement,
            agreement_interval=(float(low), float(high)),
            kappa=_compute_kappa(confusion),
            confusion=confusion,
            disagreements=labelled[~is_equal].drop(columns="case_index").reset_index(drop=True),
            completion=_build_completion_table(primary_trials, results.variants),
            ignored=ignored,
            metric=metric,
            results=results,
        )


def describe_ignored(ignored: pd.DataFrame) -> str:
    """Return a sentence for each reason in the table `ignored`, with its count."""
    counts = ignored["reason"].value_counts()
    return " ".join(f"Labels ignored because {why}: {count:,}." for why, count in counts.items())


def _validate_metric(results: ResultsData, metric: str | None) -> None:
    if metric is None:
        return
    names = list(dict.fromkeys(name for trial in results.runs for name in trial.checks or ()))
    if not names:
        raise ValueError(f"Got metric={metric!r}, but no named grader passes or fails a trial.")
    select_names([metric], names, "pass or fail metric")


def _get_verdict(trial: Trial, metric: str | None) -> bool | None:
    return trial.passed if metric is None else (trial.checks or {}).get(metric)


def _build_verdict_table(
    results: ResultsData, match: LabelMatch, metric: str | None
) -> pd.DataFrame:
    """Return a row per scored trial. `judge` is NaN for one that failed without the judge."""
    case_indexes = {case.id: index for index, case in enumerate(results.cases)}
    rows = []
    for trial in results.runs:
        if trial.passed is None:
            continue
        key = get_trial_key(trial)
        index = case_indexes[trial.case]
        case = results.cases[index]
        verdict = _get_verdict(trial, metric) if is_judged(trial, case) else None
        label = None if verdict is None else match.labels.get(key)
        rows.append((*key, label, verdict, trial.reason, case.input, trial.output, index))
    columns = [*_KEY_COLUMNS, "label", "judge", "reason", "input", "output", "case_index"]
    types = {"repeat": int, "label": float, "judge": float, "case_index": np.intp}
    return pd.DataFrame(rows, columns=columns, dtype=object).astype(types)


def _build_confusion_matrix(labelled: pd.DataFrame) -> pd.DataFrame:
    cell_indexes = 2 * ~labelled["label"].to_numpy() + ~labelled["judge"].to_numpy()
    return pd.DataFrame(
        np.bincount(cell_indexes, minlength=4).reshape(2, 2),
        index=pd.Index(["pass", "fail"], name="label"),
        columns=pd.Index(["pass", "fail"], name="judge"),
    )


def _compute_kappa(confusion: pd.DataFrame) -> float:
    counts = confusion.to_numpy()
    total = int(counts.sum())
    chance = int(counts.sum(axis=0) @ counts.sum(axis=1))  # chance agreement, times total ** 2
    if chance == total**2:
        return math.nan
    return (total * int(counts.trace()) - chance) / (total**2 - chance)


def _build_completion_table(trials: pd.DataFrame, variants: list[str]) -> pd.DataFrame:
    rows = {}
    for variant, group in trials.groupby("variant"):
        labelled = group.dropna(subset="label")
        corrected, low, high = correct_completion(
            group["case_index"].to_numpy(), group["judge"].to_numpy(), group["label"].to_numpy()
        )
        rows[variant] = {
            "trials": len(group),
            "labels": len(labelled),
            "agreement": (labelled["label"] == labelled["judge"]).mean(),
            "judged": group["judge"].fillna(0).groupby(group["case_index"]).mean().mean(),
            "corrected": corrected,
            "corrected_low": low,
            "corrected_high": high,
        }
    table = pd.DataFrame.from_dict(rows, orient="index").reindex(variants).rename_axis("variant")
    return table.fillna({"trials": 0, "labels": 0}).astype({"trials": int, "labels": int})
