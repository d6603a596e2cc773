"""The regression gate, which compares a study with its baseline in CI or in a test."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from agentlab.display import render_object
from agentlab.results import statistics
from agentlab.results.case_matching import (
    CaseMatch,
    find_deterministic_cause,
    have_same_replies,
    match_cases,
)
from agentlab.results.data import Trial
from agentlab.results.metric_gate import MetricChange, MetricPair, combine_scenarios
from agentlab.results.metrics import COMPLETION, Metric, list_scores, select_metric
from agentlab.results.paired_tests import find_worse_tags
from agentlab.results.score_statistics import count_distinct_tests
from agentlab.results.statistics import ALPHA

if TYPE_CHECKING:
    from agentlab.results.analysis import ResultsAnalysis


_MAX_LISTED_CASES = 10


@dataclass
class Change:
    """The difference between a variant and its baseline, on the cases that both ran."""

    variant: str
    cases: int
    before: float
    now: float
    interval: tuple[float, float]
    p_value: float  # one-sided, for a loss
    measure: str  # "cost", or else the first that is known of "tokens" and "calls"
    ratio: float
    broke: list[str]  # cases that always passed, and now never do
    worse: list[str]  # other cases that pass less often
    improved: list[str]  # cases that pass more often
    faults: list[str] = field(default_factory=list)
    deterministic: dict[str, list[str]] = field(default_factory=dict)  # failing cases, by cause
    metrics: list[MetricChange] = field(default_factory=list)


@dataclass(repr=False)
class Check:
    """The result of the regression gate. It is truthy if the gate passed."""

    label: str
    changes: list[Change]
    faults: list[str]
    notes: list[str]
    metric: str | None = None  # the only metric that was checked, if one was named

    def __bool__(self) -> bool:
        return not (self.faults or any(change.faults for change in self.changes))

    def markdown(self) -> str:
        """Return a Markdown summary for a pull request."""
        return str(render_object("check", self))

    __repr__ = _repr_markdown_ = markdown


def check_regression(
    now: "ResultsAnalysis",
    before: "ResultsAnalysis",
    cost_margin: float,
    strict: bool,
    variants: Iterable[str] | None,
    metric: str | None = None,
) -> Check:
    """Check the study `now` for regressions against the baseline `before`.

    Args:
        now: The current results.
        before: The baseline results.
        cost_margin: The largest accepted relative increase in cost.
        strict: Whether one case that always passed and now always fails is a regression.
        variants: The baseline variants to check (None for all), or a mapping of old to new names.
        metric: The one metric to check. By default, completion and every quality score.
    """
    if cost_margin < 0:
        raise ValueError(f"cost_margin is a fraction, such as 0.1, not {cost_margin!r}.")
    renamed = variants if isinstance(variants, Mapping) else {}
    baseline_names = {
        renamed.get(name, name): name
        for name in before.only(None if renamed else variants).variants
    }
    names = [name for name in baseline_names if name in now.variants]
    faults = [f"The variant {name} is missing." for name in baseline_names if name not in names]
    if now.incomplete:
        faults.append(now.incomplete)
    notes = [
        f"{name} has no baseline."
        for name in now.variants
        if name not in {*before.variants, *baseline_names}
    ]
    match = match_cases(now, before)
    notes += _describe_differences(now, before, match)
    if metric is None:
        metric_names = _match_scores(now.metrics, before.metrics, faults, notes)
    else:
        metric = select_metric(now.metrics, metric).name
        metric_names = _match_named_metric(metric, now.metrics, before.metrics)
        notes.append(f"Only {metric} and cost were checked.")
    changes = []
    for name in names:
        pair = _VariantPair(now, before, name, baseline_names[name], match.current_ids)
        notes += pair.describe_exclusions()
        if change := pair.calculate_change(metric_names, cost_margin, strict, ALPHA / len(names)):
            changes.append(change)
        else:
            faults.append(f"{name} shares no finished case with the baseline.")
    return Check(f"Now: {now.label}. Baseline: {before.model}.", changes, faults, notes, metric)


def _match_scores(
    now: dict[str, Metric], before: dict[str, Metric], faults: list[str], notes: list[str]
) -> dict[str, str]:
    """Return the baseline's name for completion and each score. Extend `faults` and `notes`."""
    new_names = [metric.name for metric in list_scores(now)]
    old_names = [metric.name for metric in list_scores(before)]
    names = {
        name: name
        for name in (COMPLETION.name, *new_names)
        if name in (COMPLETION.name, *old_names)
    }
    if len(new_names) == len(old_names) == 1 and "score" in new_names + old_names:
        names[new_names[0]] = old_names[0]  # The grader was moved into or out of a dict.
    faults += [f"The metric {name} is missing." for name in old_names if name not in names.values()]
    notes += [f"The metric {name} has no baseline." for name in new_names if name not in names]
    return names


def _match_named_metric(
    name: str, now: dict[str, Metric], before: dict[str, Metric]
) -> dict[str, str]:
    if name == COMPLETION.name or name in before:
        return {name: name}
    if old_name := _match_scores(now, before, [], []).get(name):
        return {name: old_name}
    raise ValueError(f"The baseline has no metric {name!r}. Save the baseline again.")


def _describe_differences(
    now: "ResultsAnalysis", before: "ResultsAnalysis", match: CaseMatch
) -> list[str]:
    """Return a note for each way in which the cases or graders differ from the baseline's."""
    notes = []
    common_count = len(match.current_ids)
    for ids, what in (
        (match.changed_inputs, "input"),
        (match.changed_expectations, "expected value, answers, paths or endings"),
    ):
        common_count += len(ids)
        if ids:
            listed = ", ".join(ids[:_MAX_LISTED_CASES])
            if len(ids) > _MAX_LISTED_CASES:
                listed += ", …"
            notes.append(f"Left out: {len(ids):,} cases whose {what} changed: {listed}")
    for results, what in ((before, "were not run"), (now, "are new")):
        if (count := len(results.cases) - common_count) > 0:
            notes.append(f"Left out: {count:,} cases that {what}.")
    if count := sum(old != new for old, new in match.current_ids.items()):
        notes.append(f"{count:,} cases have other ids than before, and were matched by content.")
    if not match.by_content:
        notes.append(
            "The baseline has no digests, so cases were matched by id, and changed inputs, "
            "graders and replies cannot be detected. Save the baseline again."
        )
    if before.grader_digest and now.grader_digest not in (None, before.grader_digest):
        notes.append("The graders changed since the baseline, which can change any outcome.")
    if before.stopped:
        notes.append(f"The baseline is partial. {before.stopped}")
    return notes


@dataclass
class _VariantPair:
    """One variant in a study and in its baseline. `current_ids` maps the baseline's case ids."""

    now: "ResultsAnalysis"
    before: "ResultsAnalysis"
    name: str
    old_name: str
    current_ids: dict[str, str]

    def describe_exclusions(self) -> list[str]:
        """Return a note for each side that has excluded trials."""
        sides = ((self.now, self.name, "now"), (self.before, self.old_name, "in the baseline"))
        return [
            f"Excluded trials of {self.name} {when}: {causes}."
            for results, name, when in sides
            if (causes := results.missing_trials.count_trials(name)["excluded_causes"])
        ]

    def _align(self, new: pd.DataFrame, old: pd.DataFrame) -> pd.DataFrame:
        """Return the columns (now, before) for the matched cases that have both values."""
        previous = old[self.old_name].reindex(list(self.current_ids))
        previous = previous.set_axis(list(self.current_ids.values()))
        return pd.concat([new[self.name], previous], axis=1).dropna()

    def calculate_change(
        self, metric_names: dict[str, str], cost_margin: float, strict: bool, alpha: float
    ) -> Change | None:
        """Return the change and its faults, or None if no case was scored on both sides.

        `metric_names` maps each metric to check to its name in the baseline. They share the
        significance level `alpha`. `cost_margin` and `strict` are the gate's options.
        """
        old = self.before.measures_by_case
        pairs = {m: self._align(new, old[m]) for m, new in self.now.measures_by_case.items()}
        if pairs["passed"].empty:
            return None
        change = _measure_change(self.name, pairs)
        metric_pairs = {
            name: MetricPair(
                self.now.values_by_case[name], self.before.values_by_case[old_name], self._align
            )
            for name, old_name in metric_names.items()
        }
        alpha /= count_distinct_tests(pair.differences.to_numpy() for pair in metric_pairs.values())
        if metric_pairs.pop(COMPLETION.name, None):
            change.faults = self._find_completion_faults(pairs, strict, alpha)
            change.deterministic = self._find_deterministic_failures([*change.broke, *change.worse])
            if change.deterministic:
                change.faults.append("a case broke with no chance involved")
        for name, pair in metric_pairs.items():
            if not pair.differences.empty:
                found = pair.calculate_change(self.now.cases, alpha, strict, self._has_same_replies)
                change.metrics.append(found)
                change.faults += [fault for fault in found.faults if fault not in change.faults]
            elif len(metric_names) == 1 or pair.before.mean[self.old_name].notna().any():
                change.faults.append(f"no case has a value of {name} on both sides")
        if change.ratio > 1 + cost_margin + 1e-9:
            change.faults.append(f"{change.measure} rose by more than {cost_margin:.0%}")
        return change

    def _find_completion_faults(
        self, pairs: dict[str, pd.DataFrame], strict: bool, alpha: float
    ) -> list[str]:
        """Test the scored trials, and the worst-case and best-case imputations of the others."""
        new = self.now.missing_trials
        old = self.before.missing_trials
        planned = self._align(new.planned, old.planned)
        scenarios = [pairs]
        for passed in (self._align(new.low, old.high), self._align(new.high, old.low)):
            scenarios.append({"passed": passed, "repeats": planned.loc[passed.index]})
        return combine_scenarios([self._test_completion(s, strict, alpha) for s in scenarios])

    def _test_completion(
        self, pairs: dict[str, pd.DataFrame], strict: bool, alpha: float
    ) -> list[str]:
        now, before = pairs["passed"].to_numpy().T
        differences = now - before
        broke = (before == 1) & (now == 0)
        if differences.mean() < 0 and statistics.compute_loss_p_value(differences) <= alpha:
            return ["completion fell"]
        if broke.any() and (strict or _has_significant_breakage(pairs, broke, alpha)):
            return ["a case that always passed now never does"]
        (tags,) = find_worse_tags(
            [pd.Series(differences, pairs["passed"].index)], self.now.cases, alpha
        )
        return [f"completion fell on the tag {tag}" for tag in tags]

    def _find_deterministic_failures(self, case_ids: list[str]) -> dict[str, list[str]]:
        """Group those of `case_ids` whose loss sampling cannot explain, by cause."""
        found: dict[str, list[str]] = {}
        for case_id in case_ids:
            trials = self._trials_by_case[case_id]
            if cause := find_deterministic_cause(*trials, self.now.setups, self.before.setups):
                found.setdefault(cause, []).append(case_id)
        return found

    def _has_same_replies(self, case_id: str) -> bool:
        return have_same_replies(
            *self._trials_by_case[case_id], self.now.setups, self.before.setups
        )

    @cached_property
    def _trials_by_case(self) -> dict[str, tuple[list[Trial], list[Trial]]]:
        """The scored trials now and in the baseline, by current case id."""
        new_trials = _group_scored_trials(self.now, self.name)
        old_trials = _group_scored_trials(self.before, self.old_name)
        return {new: (new_trials[new], old_trials[old]) for old, new in self.current_ids.items()}


def _group_scored_trials(results: "ResultsAnalysis", variant: str) -> dict[str, list[Trial]]:
    by_case = defaultdict(list)
    for trial in results.runs:
        if trial.variant == variant and trial.passed is not None:
            by_case[trial.case].append(trial)
    return by_case


def _measure_change(name: str, pairs: dict[str, pd.DataFrame]) -> Change:
    ids = pairs["passed"].index
    now, before = pairs["passed"].to_numpy().T
    differences = now - before
    broke = (before == 1) & (now == 0)
    low, high = statistics.compute_difference_interval(*statistics.sum_differences(differences))
    measure = next(name for name in ("cost", "tokens", "calls") if not pairs[name].empty)
    current_total, baseline_total = pairs[measure].to_numpy().sum(axis=0)
    if baseline_total:
        ratio = current_total / baseline_total
    elif current_total:
        ratio = np.inf
    else:
        ratio = 1.0
    return Change(
        variant=name,
        cases=len(differences),
        before=before.mean(),
        now=now.mean(),
        interval=(float(low), float(high)),
        p_value=float(statistics.compute_loss_p_value(differences)),
        measure=measure,
        ratio=ratio,
        broke=list(ids[broke]),
        worse=list(ids[(differences < 0) & ~broke]),
        improved=list(ids[differences > 0]),
    )


def _has_significant_breakage(
    pairs: dict[str, pd.DataFrame], broke: "np.ndarray", alpha: float
) -> bool:
    """Return whether the count of `broke` cases is significant at `alpha` (binomial test)."""
    from scipy.special import bdtrc, comb

    now, before = pairs["repeats"].to_numpy()[broke].T
    # Under the null hypothesis, the probability that all of a case's passes are in the baseline.
    probability = (1 / comb(now + before, now)).max()
    varying_count = int((~pairs["passed"].sum(axis=1).isin([0, 2])).sum())
    return bool(bdtrc(int(broke.sum()) - 1, varying_count, probability) <= alpha + 1e-12)
