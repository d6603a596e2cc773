"""The verdict on one metric, from each variant's paired differences against a baseline."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from agentlab.cases.case import Case
from agentlab.results import score_statistics, statistics
from agentlab.results.metrics import COMPLETION, Metric
from agentlab.results.statistics import ALPHA, Numbers

_SEQUENTIAL_ALPHA_DIVISOR = 10  # widens intervals to allow for optional stopping
_DIRECTIONS = {"better": "higher", "worse": "lower"}  # the verdicts on a measurement


def get_alpha(sequential: bool) -> float:
    """Return the level of an interval, which is lower if the study was `sequential`."""
    return ALPHA / _SEQUENTIAL_ALPHA_DIVISOR if sequential else ALPHA


def get_loss_test(metric: Metric) -> Callable[[Numbers], Any]:
    """Return the function that gives the one-sided p-value of a loss in `metric`."""
    if metric.kind == "check":
        return statistics.compute_loss_p_value
    return score_statistics.compute_loss_p_value


def compute_interval(differences: Numbers, metric: Metric, alpha: float) -> tuple[float, float]:
    """Return the interval at `alpha` of the mean of `differences`, in the units of `metric`."""
    if metric.kind == "check":
        totals = statistics.sum_differences(differences)
        low, high = statistics.compute_difference_interval(*totals, alpha)
    else:
        bounds = (-1.0, 1.0) if metric.kind == "score" else None
        low, high = score_statistics.compute_mean_interval(differences, bounds, alpha)
    return float(low) * metric.scale, float(high) * metric.scale


def find_worse_tags(
    all_differences: "list[pd.Series[float]]",
    cases: list[Case],
    alpha: float,
    metric: Metric = COMPLETION,
) -> list[list[str]]:
    """Return the tags of `cases` with a loss at level `alpha`, for each of `all_differences`.

    Each series is indexed by case id, and has the differences in `metric`.
    """
    tags = {case.id: case.tags for case in cases if case.tags}
    groups: dict[tuple[int, str], list[float]] = defaultdict(list)
    for index, differences in enumerate(all_differences):
        for case_id, difference in differences[differences != 0].items():
            for tag in set(tags.get(str(case_id), ())):
                groups[index, tag].append(difference)
    keys = sorted(groups)
    found: list[list[str]] = [[] for _ in all_differences]
    arrays = [np.array(groups[key]) for key in keys]
    for key_index in statistics.find_significant_losses(arrays, alpha, get_loss_test(metric)):
        index, tag = keys[key_index]
        found[index].append(tag)
    return found


@dataclass(frozen=True)
class PairedTest:
    """A two-sided p-value, and the sums of the paired differences that it was computed from.

    `squares` is the sum of their squares, or None if they are differences of pass rates.
    """

    p_value: float
    gained: float
    lost: float
    cases: int
    squares: float | None = None

    def compute_lower_bound(self, alpha: float, scale: Any = 1) -> Any:
        """Return the lower bound at `alpha` of the mean, with the sample size times `scale`."""
        gained, lost, cases = (scale * total for total in (self.gained, self.lost, self.cases))
        if self.squares is None:
            return statistics.compute_difference_lower_bound(gained, lost, cases, alpha)
        squares = scale * self.squares
        return score_statistics.compute_worst_case_bound(gained - lost, squares, cases, alpha)


def _run_paired_test(differences: Numbers, sequential: bool, metric: Metric) -> PairedTest:
    if sequential:
        p_value = statistics.compute_anytime_p_value(differences)
    elif metric.kind == "check":
        p_value = float(statistics.compute_paired_p_value(differences))
    else:
        p_value = score_statistics.compute_paired_p_value(differences)
    squares = None if metric.kind == "check" else float((differences**2).sum())
    return PairedTest(p_value, *statistics.sum_differences(differences), squares)


def decide_verdicts(
    scenarios: list[list[PairedTest]],
    completes: list[bool],
    margin: float,
    sequential: bool,
    metric_count: int = 1,
) -> list[str | None]:
    """Return each variant's verdict, or None if it depends on the missing trials.

    Args:
        scenarios: For each variant, its test on the scored trials and on each imputation.
        completes: For each variant, whether the verdict can be "no worse".
        margin: The largest loss that is "no worse".
        sequential: Whether the study used optional stopping.
        metric_count: The number of metrics that share the significance level.
    """
    smallest = [min(test.p_value for test in tests) for tests in scenarios]
    largest = [max(test.p_value for test in tests) for tests in scenarios]
    for index, tests in enumerate(scenarios):
        if len({test.gained > test.lost for test in tests}) > 1:
            largest[index] = 1.0  # an imputation between the extremes has no difference
    # Holm's correction is monotonic, so these bound the adjusted p-value of every imputation.
    bounds = zip(*(_adjust_p_values(p, metric_count) for p in (smallest, largest)), strict=True)
    alpha = get_alpha(sequential) / max(1, len(scenarios))
    verdicts = []
    for tests, p_values, can_be_no_worse in zip(scenarios, bounds, completes, strict=True):
        possible = {
            _decide_verdict(test, p_adjusted, margin, alpha, can_be_no_worse)
            for test in tests
            for p_adjusted in set(p_values)
        }
        verdicts.append(possible.pop() if len(possible) == 1 else None)
    return verdicts


def _adjust_p_values(p_values: list[float], metric_count: int) -> Numbers:
    return statistics.adjust_p_values(metric_count * np.array(p_values, float))


def _decide_verdict(
    test: PairedTest, p_adjusted: float, margin: float, alpha: float, can_be_no_worse: bool
) -> str:
    if not test.cases:
        return "undecided"
    if p_adjusted <= ALPHA:
        return "better" if test.gained > test.lost else "worse"
    if can_be_no_worse and test.compute_lower_bound(alpha) > -margin:
        return "no worse"
    return "undecided"


def build_verdict_rows(
    all_differences: list[Numbers],
    margin: float,
    sequential: bool,
    imputed: list[list[Numbers]] | None = None,
    completes: list[bool] | None = None,
    metric: Metric = COMPLETION,
    metric_count: int = 1,
) -> list[dict[str, Any]]:
    """Return a verdict row for each variant's paired differences in `all_differences`.

    Differences are in units of the range of `metric`. `imputed` has each variant's differences
    under the worst-case and best-case imputations of its missing trials. `margin`, `sequential`,
    `completes` and `metric_count` are as in `decide_verdicts`.
    """
    completes = completes or [True] * len(all_differences)
    scenarios = [
        [_run_paired_test(values, sequential, metric) for values in (differences, *extremes)]
        for differences, extremes in zip(
            all_differences, imputed or [[]] * len(all_differences), strict=True
        )
    ]
    verdicts = decide_verdicts(scenarios, completes, margin, sequential, metric_count)
    adjusted = _adjust_p_values([tests[0].p_value for tests in scenarios], metric_count)
    alpha = get_alpha(sequential)
    rows = []
    for index, differences in enumerate(all_differences):
        verdict = verdicts[index] or "undecided"
        if metric.kind == "measurement":
            verdict = _DIRECTIONS.get(verdict, verdict)
        row = {
            "cases": len(differences),
            "wins": int((differences > 0).sum()),
            "losses": int((differences < 0).sum()),
            "verdict": verdict,
            "withheld": verdicts[index] is None,
            "p_value": scenarios[index][0].p_value,
            "p_adjusted": adjusted[index],
            "test": _get_test_name(differences, sequential, metric),
        }
        rows.append(row)
        if not len(differences):
            continue
        row["difference"] = differences.mean() * metric.scale
        row["difference_low"], row["difference_high"] = compute_interval(differences, metric, alpha)
        if verdicts[index] == "undecided" and completes[index]:
            row["more_cases"] = statistics.estimate_additional_cases(
                differences,
                margin,
                alpha / len(all_differences),
                scenarios[index][0].compute_lower_bound,
            )
    return rows


def _get_test_name(differences: Numbers, sequential: bool, metric: Metric) -> str:
    if sequential:
        return "anytime-valid betting test"
    if metric.kind != "check":
        return "sign-flip permutation test"
    return "exact sign test" if statistics.uses_sign_test(differences) else "score test"
