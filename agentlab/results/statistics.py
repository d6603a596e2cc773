"""Confidence intervals and paired tests.

`differences` has one value per case: the completion of a variant minus that of its baseline.
Parameters typed `Any` accept a scalar or an array, and the result has the same shape.
"""

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

ALPHA = 0.05
_BET_FRACTIONS = np.linspace(-0.99, 0.99, 199)
Numbers = NDArray[np.floating[Any]]


def get_critical_value(alpha: float) -> float:
    """Return the two-sided critical value of the normal distribution at level `alpha`."""
    return NormalDist().inv_cdf(1 - alpha / 2)


def compute_completion_interval(rate: Any, cases: Any, alpha: float = ALPHA) -> tuple[Any, Any]:
    """Return Wilson's score interval for `rate` over `cases` cases, at level `alpha`."""
    z = get_critical_value(alpha)
    weight = z**2 / cases
    centre = (rate + weight / 2) / (1 + weight)
    half_width = z * np.sqrt((rate * (1 - rate) + weight / 4) / cases) / (1 + weight)
    return (centre - half_width) * (rate > 0), np.minimum(
        1.0, np.maximum(centre + half_width, rate >= 1)
    )


def sum_differences(differences: Numbers) -> tuple[float, float, int]:
    """Return the total gain, the total loss and the case count of `differences`."""
    return differences.clip(0).sum(), (-differences).clip(0).sum(), len(differences)


def compute_difference_lower_bound(gained: Any, lost: Any, cases: Any, alpha: float = ALPHA) -> Any:
    """Return the lower bound of Tango's score interval for a paired difference, at `alpha`.

    `gained`, `lost` and `cases` are the totals from `sum_differences`.
    """
    z = get_critical_value(alpha)
    high = np.asarray((gained - lost) / cases, float)
    low = np.full_like(high, -1.0)
    for _ in range(40):  # vectorized bisection
        midpoint = (low + high) / 2
        linear_term = (2 * cases - gained + lost) * midpoint - gained - lost
        loss_rate = (
            np.sqrt(np.abs(linear_term**2 + 8 * cases * lost * midpoint * (1 - midpoint)))
            - linear_term
        ) / (4 * cases)
        standard_deviation = np.sqrt(np.abs(cases * (2 * loss_rate + midpoint * (1 - midpoint))))
        is_rejected = gained - lost - cases * midpoint > z * standard_deviation
        low = np.where(is_rejected, midpoint, low)
        high = np.where(is_rejected, high, midpoint)
    return high.round(9)


def compute_difference_interval(
    gained: Any, lost: Any, cases: Any, alpha: float = ALPHA
) -> tuple[Any, Any]:
    """Return Tango's score interval at `alpha` for the totals `gained`, `lost` and `cases`."""
    low = compute_difference_lower_bound(gained, lost, cases, alpha)
    return low, -compute_difference_lower_bound(lost, gained, cases, alpha)


def uses_sign_test(differences: Numbers) -> bool:
    """Return whether `differences` are all integers, so that the exact sign test applies."""
    return bool((differences == differences.round()).all())


def compute_loss_p_value(differences: Numbers, scale: Any = 1) -> Any:
    """Return the one-sided p-value for a negative mean of `differences`.

    Integers use the exact sign test (McNemar's). Repeats give fractions, where a few large
    losses can offset many small wins, so those use a score test of their sum. `scale`
    multiplies the sample size.
    """
    from scipy.special import bdtr, ndtr

    if uses_sign_test(differences):
        wins = np.round(scale * (differences > 0).sum()).astype(int)
        losses = np.round(scale * (differences < 0).sum()).astype(int)
        return bdtr(wins, wins + losses, 0.5)
    return ndtr(
        (scale * differences.sum() + np.abs(differences).max())
        / np.sqrt(scale * (differences**2).sum())
    )


def compute_paired_p_value(differences: Numbers, scale: Any = 1) -> Any:
    """Return the two-sided p-value of `differences`, with the sample size times `scale`."""
    return np.minimum(
        1.0,
        2
        * np.minimum(
            compute_loss_p_value(differences, scale), compute_loss_p_value(-differences, scale)
        ),
    )


def compute_anytime_p_value(differences: Any, counts: Any = None) -> float:
    """Return a two-sided p-value for `differences` that is valid under optional stopping.

    It is the reciprocal of a mixture of betting martingales. If the mean difference is zero, the
    mixture reaches 1/alpha with probability at most alpha (Ville's inequality). `counts`, if
    given, has the number of cases with each of `differences`.
    """
    if counts is None:
        differences, counts = np.unique(differences, return_counts=True)
    log_likelihood_ratios = np.log1p(np.outer(_BET_FRACTIONS, differences)) @ counts
    e_value = np.average(np.exp(log_likelihood_ratios.clip(max=700)), weights=1 - _BET_FRACTIONS**2)
    return float(1 / max(1.0, e_value))


def adjust_p_values(p_values: Numbers) -> Numbers:
    """Return `p_values` with Holm's correction for multiple comparisons."""
    order = np.argsort(p_values)
    adjusted = np.empty_like(p_values)
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1.0)


def find_significant_losses(
    groups: list[Numbers], alpha: float, test: Callable[[Numbers], Any] = compute_loss_p_value
) -> list[int]:
    """Return the indexes of the `groups` of paired differences that show a loss.

    Tarone's correction holds the familywise error rate at `alpha`. It is Bonferroni's, without
    the groups that have too few nonzero differences to be significant. `test` returns the
    one-sided p-value of a group.
    """
    smallest = np.array(
        [test(-np.abs(differences)) if differences.any() else 1.0 for differences in groups]
    )
    test_count = 1
    while (smallest <= alpha / test_count).sum() > test_count:
        test_count += 1
    level = alpha / test_count
    return [int(n) for n in np.flatnonzero(smallest <= level) if test(groups[n]) <= level]


def compute_ratio_interval(
    numerators: Numbers, denominators: Numbers
) -> tuple[float, float, float]:
    """Return sum(`numerators`) / sum(`denominators`), and its jackknife interval in log space."""
    from scipy.special import stdtrit

    if not denominators.sum():
        return math.nan, math.nan, math.nan
    ratio = float(numerators.sum() / denominators.sum())
    count = len(numerators)
    if not ratio:
        return 0.0, 0.0, 0.0
    if min(np.count_nonzero(numerators), np.count_nonzero(denominators)) < 2:
        return ratio, 0.0, math.inf
    leave_one_out = np.log((numerators.sum() - numerators) / (denominators.sum() - denominators))
    half_width = stdtrit(count - 1, 1 - ALPHA / 2) * math.sqrt((count - 1) * leave_one_out.var())
    return ratio, ratio * math.exp(-half_width), ratio * math.exp(half_width)


def estimate_additional_cases(
    differences: Numbers,
    margin: float,
    alpha: float,
    compute_lower_bound: Callable[[float, Any], Any],
) -> int | None:
    """Estimate how many more cases like `differences` would give a verdict at level `alpha`.

    `margin` is the non-inferiority margin. `compute_lower_bound` takes `alpha` and a multiple of
    the sample size. Return None if a million cases would not suffice.
    """
    scale = np.geomspace(1, 1e6 / len(differences), 400)
    is_decided = compute_paired_p_value(differences, scale) <= alpha
    is_decided |= compute_lower_bound(alpha, scale) > -margin
    if not is_decided.any():
        return None
    additional_count = max(1.0, len(differences) * (scale[is_decided.argmax()] - 1))
    return math.ceil(float(f"{additional_count:.2g}"))


def compute_pass_k(passes: Any, repeats: Any, k: int) -> Any:
    """Return the unbiased estimate of pass^k: C(`passes`, `k`) / C(`repeats`, `k`)."""
    from scipy.special import comb

    return comb(passes, k) / np.where(repeats >= k, comb(repeats, k), np.nan)
