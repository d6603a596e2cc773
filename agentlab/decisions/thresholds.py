"""The change in completion from accepting the cheap answer at each confidence threshold."""

import numpy as np
import pandas as pd

from agentlab.results import statistics
from agentlab.results.statistics import Numbers

UNREACHABLE_THRESHOLD = 1.001  # A threshold above every confidence.


def sum_above_thresholds(confidence: Numbers, values: dict[str, Numbers]) -> pd.DataFrame:
    """Return, per ascending threshold, the sums of `values` where `confidence` reaches it."""
    totals = pd.DataFrame(values).groupby(confidence.clip(-1, 1)).sum()
    totals = totals[::-1].cumsum()[::-1]
    totals.loc[UNREACHABLE_THRESHOLD] = 0.0
    return totals[totals.index >= 0].rename_axis("threshold")


def compute_differences(
    confidence: Numbers, paired_differences: Numbers, case_count: int
) -> pd.DataFrame:
    """Return the completion difference and its confidence interval at each threshold.

    Args:
        confidence: The cheap step's confidence in each trial.
        paired_differences: The cheap step's weighted completion minus the expensive step's.
        case_count: The number of cases.
    """
    sums = sum_above_thresholds(
        confidence, {"gained": paired_differences.clip(0), "lost": (-paired_differences).clip(0)}
    )
    gained = sums["gained"].to_numpy()
    lost = sums["lost"].to_numpy()
    low, high = statistics.compute_difference_interval(gained, lost, case_count)
    columns = {
        "difference": (gained - lost) / case_count,
        "difference_low": low,
        "difference_high": high,
    }
    return pd.DataFrame(columns, sums.index)


def find_lowest_threshold(table: pd.DataFrame, margin: float) -> float:
    """Return the lowest threshold in `table` whose lower bound is above `-margin`."""
    return float(
        np.min(
            table.index[table["difference_low"] > -margin].to_numpy(), initial=UNREACHABLE_THRESHOLD
        )
    )
