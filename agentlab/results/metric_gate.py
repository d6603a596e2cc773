"""The regression gate's test of one metric other than completion."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import pandas as pd

from agentlab.cases.case import Case
from agentlab.results.data import DEFAULT_MARGIN
from agentlab.results.metrics import CaseValues, Metric
from agentlab.results.paired_tests import compute_interval, find_worse_tags, get_loss_test
from agentlab.results.score_statistics import compute_paired_p_value, normalize_differences
from agentlab.results.statistics import ALPHA

_TAG_ALPHA_FRACTION = 0.2  # the part of the significance level that goes to the tests by tag
INCONCLUSIVE = "inconclusive: the missing trials could change the result"


@dataclass
class MetricChange:
    """The difference in one metric between a variant and its baseline."""

    metric: str
    cases: int
    before: float
    now: float
    interval: tuple[float, float]
    p_value: float  # one-sided for a loss, or two-sided for a measurement
    fell: list[str]  # cases that fell by more than the default margin, largest fall first
    faults: list[str]


def combine_scenarios(found: list[list[str]]) -> list[str]:
    """Return the faults of the scored trials, `found[0]`, if every imputation has a fault too."""
    if all(found):
        return found[0]
    return [INCONCLUSIVE] if any(found) else []


@dataclass
class MetricPair:
    """One variant's values of a metric, `now` and `before`.

    `align` takes a frame of each, and returns the columns (now, before) of the matched cases.
    """

    now: CaseValues
    before: CaseValues
    align: Callable[[pd.DataFrame, pd.DataFrame], pd.DataFrame]

    @cached_property
    def metric(self) -> Metric:
        """The metric, with a range that covers both sides."""
        new = self.now.metric
        old = self.before.metric
        return replace(
            new, minimum=min(new.minimum, old.minimum), maximum=max(new.maximum, old.maximum)
        )

    @cached_property
    def differences(self) -> "pd.Series[float]":
        """The differences of the scored trials, by case id."""
        return self._compute_differences(self.now.mean, self.before.mean)

    def _compute_differences(self, new: pd.DataFrame, old: pd.DataFrame) -> "pd.Series[float]":
        pairs = self.align(new, old)
        differences: pd.Series[float] = normalize_differences(
            pairs.iloc[:, 0] - pairs.iloc[:, 1], self.metric.scale
        )
        return differences

    def calculate_change(
        self, cases: list[Case], alpha: float, strict: bool, has_same_replies: Callable[[str], bool]
    ) -> MetricChange:
        """Return the change and its faults at level `alpha`. `differences` must not be empty.

        Args:
            cases: The current cases, for their tags.
            strict: Whether one case that fell from the maximum to the minimum is a fault.
            has_same_replies: Whether the case with this id got the same replies on both sides.
        """
        differences = self.differences
        values = differences.to_numpy()
        scenarios = [
            differences,
            self._compute_differences(self.now.low, self.before.high),
            self._compute_differences(self.now.high, self.before.low),
        ]
        faults = combine_scenarios(
            [self._test_differences(scenario, cases, alpha) for scenario in scenarios]
        )
        fell = []
        if self.metric.kind == "measurement":
            p_value = compute_paired_p_value(values)
        else:
            p_value = float(get_loss_test(self.metric)(values))
            fell = list(differences[differences < -DEFAULT_MARGIN].sort_values(kind="stable").index)
            rose = differences.index[differences > 0]
            if not faults and strict and values.min() <= -1:
                faults = [f"{self.metric.name} fell from its maximum to its minimum on a case"]
            # Changes in both directions are a trade-off or untracked noise, which the test covers.
            has_certain_loss = not faults and any(map(has_same_replies, fell))
            if has_certain_loss and not any(map(has_same_replies, rose)):
                faults = [f"{self.metric.name} fell with no chance involved"]
        now, before = self.align(self.now.mean, self.before.mean).to_numpy().mean(axis=0)
        interval = compute_interval(values, self.metric, ALPHA)
        return MetricChange(
            self.metric.name, len(values), before, now, interval, p_value, fell, faults
        )

    def _test_differences(
        self, differences: "pd.Series[float]", cases: list[Case], alpha: float
    ) -> list[str]:
        name = self.metric.name
        values = differences.to_numpy()
        if self.metric.kind == "measurement":
            direction = "rose" if values.sum() > 0 else "fell"
            return [f"{name} {direction}"] if compute_paired_p_value(values) <= alpha else []
        tag_alpha = _TAG_ALPHA_FRACTION * alpha if any(case.tags for case in cases) else 0.0
        if values.sum() < 0 and get_loss_test(self.metric)(values) <= alpha - tag_alpha:
            return [f"{name} fell"]
        (tags,) = find_worse_tags([differences], cases, tag_alpha, self.metric)
        return [f"{name} fell on the tag {tag}" for tag in tags]
