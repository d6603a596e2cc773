"""Intervals and paired tests for metrics that take any value in a range.

`differences` has one value per case, in units of the metric's range, so each is from -1 to 1.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from agentlab.results.statistics import ALPHA, Numbers, get_critical_value

_MAX_EXACT_CASES = 200
_MAGNITUDE_LEVELS = 256
_DIFFERENCE_DECIMALS = 12


def normalize_differences(differences: Any, scale: float) -> Any:
    """Return `differences` in units of `scale`. A rounding error in a mean becomes a tie."""
    return (differences / scale).round(_DIFFERENCE_DECIMALS)


def count_distinct_tests(all_differences: Iterable[Numbers]) -> int:
    """Return Bonferroni's divisor for one test of each of `all_differences`.

    An array of ties cannot be significant, and a duplicate repeats a test, so neither counts.
    """
    nonzero = (np.sort(differences[differences != 0]) for differences in all_differences)
    return max(1, len({values.tobytes() for values in nonzero if len(values)}))


def compute_mean_interval(
    values: Numbers, bounds: tuple[float, float] | None, alpha: float = ALPHA
) -> tuple[float, float]:
    """Return an interval at level `alpha` for the mean of `values`, within `bounds` if given.

    It is Student's, after adding z²/2 pseudo-observations on each side of the median, at the
    distance of the farthest value. As in Agresti and Coull's interval, they preserve coverage when
    most values are equal and a few are far away.
    """
    from scipy.special import stdtrit

    count = len(values)
    mean = float(values.mean())
    weight = get_critical_value(alpha) ** 2
    median = np.median(values)
    radius = np.abs(values - median).max()
    if radius <= 1e-12:
        if bounds is None:
            return (mean, mean) if count > 1 else (-math.inf, math.inf)
        # Wilson's bound on the fraction of cases that could have any other value
        unseen = weight / (count + weight)
        return mean - unseen * (mean - bounds[0]), mean + unseen * (bounds[1] - mean)
    limits = bounds or (-math.inf, math.inf)
    extremes = np.clip([median - radius, median + radius], *limits)
    total = count + weight
    centre = (values.sum() + weight * extremes.mean()) / total
    squares = ((values - centre) ** 2).sum() + weight * ((extremes - centre) ** 2).mean()
    half_width = stdtrit(count - 1, 1 - alpha / 2) * math.sqrt(squares) / total
    low, high = np.clip([centre - half_width, centre + half_width], *limits)
    return min(mean, float(low)), max(mean, float(high))


def compute_worst_case_bound(total: Any, squares: Any, cases: Any, alpha: float) -> Any:
    """Return a lower bound at `alpha` on the mean difference that allows for rare, total losses.

    `total` and `squares` are the sums of the differences and of their squares over `cases` cases.
    The pseudo-observations are at -1 and 1, so for ties this equals Tango's bound.
    """
    z = get_critical_value(alpha)
    count = cases + z**2
    centre = total / count
    return centre - z * np.sqrt(((squares + z**2) / count - centre**2) / count)


def compute_loss_p_value(differences: Numbers) -> float:
    """Return the one-sided p-value of the sign-flip permutation test for a negative mean.

    The null distribution is exact for magnitudes rounded up to `_MAGNITUDE_LEVELS` levels, and
    normal above `_MAX_EXACT_CASES` nonzero `differences`.
    """
    from scipy.special import ndtr

    nonzero = differences[differences != 0]
    if not len(nonzero):
        return 1.0
    magnitudes = np.abs(nonzero)
    if len(nonzero) > _MAX_EXACT_CASES:
        return float(ndtr((nonzero.sum() + magnitudes.min()) / math.sqrt((nonzero**2).sum())))
    weights = np.ceil(magnitudes / magnitudes.max() * _MAGNITUDE_LEVELS).astype(int)
    # The probability of each total gain, up to the observed one
    probabilities = np.zeros(weights[nonzero > 0].sum() + 1)
    probabilities[0] = 1.0
    for weight in np.sort(weights):
        probabilities[weight:] = probabilities[weight:] + probabilities[:-weight]
        probabilities /= 2
    return min(1.0, float(probabilities.sum()))


def compute_paired_p_value(differences: Numbers) -> float:
    """Return the two-sided p-value of the sign-flip permutation test of `differences`."""
    sign = -1 if differences.sum() > 0 else 1
    return min(1.0, 2 * compute_loss_p_value(sign * differences))
