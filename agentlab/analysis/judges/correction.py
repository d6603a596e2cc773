"""A prediction-powered estimate of completion, stratified by the judge's verdict.

The labels estimate the true pass rate among the trials that the judge passed, and among those
that it failed. The judge's verdicts on all trials give the weights of these two strata.
"""

import math

import numpy as np
from numpy.typing import NDArray

from agentlab.results.statistics import ALPHA, Numbers, compute_completion_interval


def compute_effective_size(case_indexes: NDArray[np.intp], weights: Numbers | None = None) -> float:
    """Return Kish's effective sample size, with the trials of one case as fully correlated."""
    case_weights = np.bincount(case_indexes, weights)
    return float(case_weights.sum() ** 2 / (case_weights**2).sum())


def correct_completion(
    case_indexes: NDArray[np.intp], verdicts: Numbers, labels: Numbers
) -> tuple[float, float, float]:
    """Return one variant's corrected completion and its 95% interval, or NaN with no label.

    Args:
        case_indexes: For each scored trial, an integer that identifies its case.
        verdicts: The judge's 1 or 0, or NaN for a trial that failed without the judge.
        labels: The reference 1 or 0, or NaN for a trial with no label.
    """
    is_labelled = ~np.isnan(labels)
    if not is_labelled.any() and not np.isnan(verdicts).all():
        return math.nan, math.nan, math.nan
    trial_counts = np.bincount(case_indexes)
    case_count = np.count_nonzero(trial_counts)
    weights = 1 / (trial_counts[case_indexes] * case_count)  # Every case has the same weight.
    estimate = 0.0
    margins = []
    for verdict in (0.0, 1.0):
        in_stratum = verdicts == verdict
        if not in_stratum.any():
            continue
        in_sample = in_stratum & is_labelled
        if in_sample.any():
            rate = float(np.average(labels[in_sample], weights=weights[in_sample]))
            size = compute_effective_size(case_indexes[in_sample], weights[in_sample])
            low, high = _compute_exact_interval(rate, size)
        else:
            rate = verdict
            low, high = 0.0, 1.0
        stratum_weight = weights[in_stratum].sum()
        estimate += stratum_weight * rate
        # The finite population correction: a labelled trial has no error of the judge's left.
        scale = stratum_weight * math.sqrt(1 - in_sample.sum() / in_stratum.sum())
        margins.append((scale * (rate - low), scale * (high - rate)))
    estimate = round(float(estimate), 12)
    low, high = compute_completion_interval(estimate, case_count)
    margins.append((estimate - low, high - estimate))
    # The sampling of labels and of cases are independent, so their margins add in quadrature.
    lower_margin, upper_margin = np.linalg.norm(margins, axis=0).tolist()
    return estimate, max(0.0, estimate - lower_margin), min(1.0, estimate + upper_margin)


def _compute_exact_interval(rate: float, size: float) -> tuple[float, float]:
    """Return the Clopper-Pearson interval. Wilson's undercovers in simulation."""
    from scipy.special import betaincinv

    passes = rate * size
    failures = (1 - rate) * size
    low = betaincinv(passes, failures + 1, ALPHA / 2) if rate > 0 else 0.0
    high = betaincinv(passes + 1, failures, 1 - ALPHA / 2) if rate < 1 else 1.0
    return float(low), float(high)
