"""Running fewer cases: the sample of a pilot, and the sequential test of `stop_early`."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterable

from agentlab.cases.case import Case
from agentlab.results.analysis import ResultsAnalysis
from agentlab.results.data import DEFAULT_MARGIN, Trial
from agentlab.run.budget import Spending

_MIN_GROWTH = 1.1  # of the trial count between tests of scores, so that the total time is linear
ROUND_SIZE = 10  # cases between tests; fixed, so that a replay stops where the recording did


def shuffle_cases(cases: list[Case]) -> list[Case]:
    """Return `cases` in a fixed random order, since files are often sorted by kind."""
    return random.Random(0).sample(cases, len(cases))


class SequentialTest:
    """The paired differences so far. Each test reads only the new trials."""

    def __init__(self, variants: Iterable[str], baseline: str) -> None:
        self._baseline = baseline
        self._trial_count = 0
        self._has_scores = False
        self._passing_variants: set[str] = set()
        # For the scored trials, the worst-case imputation and the best-case imputation
        self._differences = {
            name: [Counter[float]() for _ in range(3)] for name in variants if name != baseline
        }

    def is_settled(self, trials: list[Trial]) -> bool:
        """Return whether every variant has a verdict. `trials` grows by whole cases."""
        from agentlab.results.paired_tests import PairedTest, decide_verdicts
        from agentlab.results.statistics import compute_anytime_p_value

        def run_test(differences: Counter[float]) -> PairedTest:
            gained = sum(
                difference * count for difference, count in differences.items() if difference > 0
            )
            lost = sum(
                -difference * count for difference, count in differences.items() if difference < 0
            )
            p_value = compute_anytime_p_value(list(differences), list(differences.values()))
            return PairedTest(p_value, gained, lost, differences.total())

        new_trials = trials[self._trial_count :]
        self._has_scores |= any(trial.scores or trial.score is not None for trial in new_trials)
        if self._has_scores:
            return self._is_settled_with_scores(trials)
        self._add_trials(new_trials)
        self._trial_count = len(trials)
        scenarios = [list(map(run_test, counters)) for counters in self._differences.values()]
        completes = [{name, self._baseline} <= self._passing_variants for name in self._differences]
        verdicts = decide_verdicts(scenarios, completes, DEFAULT_MARGIN, sequential=True)
        for verdict, (scored, *_) in zip(verdicts, scenarios, strict=True):
            if verdict in (None, "undecided"):
                return False
            if (
                verdict == "no worse"
                and scored.gained - scored.lost > DEFAULT_MARGIN * scored.cases
            ):
                return False  # more cases are likely to show that it is better
        return True

    def _is_settled_with_scores(self, trials: list[Trial]) -> bool:
        """Use the full verdict, since a quality score can reverse that on completion."""
        if len(trials) < _MIN_GROWTH * self._trial_count:
            return False
        self._trial_count = len(trials)
        cases = [Case(id=case_id, input=None) for case_id in {trial.case for trial in trials}]
        variants = [self._baseline, *self._differences]
        results = ResultsAnalysis(
            "", None, variants, cases, trials, Spending(0, 0), sequential=True
        )
        versus = results.versus(self._baseline)
        may_be_better = (versus["verdict"] == "no worse") & (versus["difference"] > DEFAULT_MARGIN)
        return not ((versus["verdict"] == "undecided") | may_be_better).any()

    def _add_trials(self, trials: list[Trial]) -> None:
        outcomes: dict[str, dict[str, list[bool | None]]] = defaultdict(lambda: defaultdict(list))
        for trial in trials:
            outcomes[trial.case][trial.variant].append(trial.passed)
            if trial.passed:
                self._passing_variants.add(trial.variant)
        for by_variant in outcomes.values():
            base_rate, base_low, base_high = _calculate_rates(by_variant[self._baseline])
            for name, (scored, worst, best) in self._differences.items():
                rate, low, high = _calculate_rates(by_variant[name])
                if rate is not None and base_rate is not None:
                    scored[rate - base_rate] += 1
                worst[low - base_high] += 1
                best[high - base_low] += 1


def _calculate_rates(outcomes: list[bool | None]) -> tuple[float | None, float, float]:
    """Return the pass rate of the scored `outcomes`, and its bounds over the missing ones."""
    pass_count = outcomes.count(True)
    missing_count = outcomes.count(None)
    if missing_count == len(outcomes):
        return None, 0.0, 1.0
    rate = pass_count / (len(outcomes) - missing_count)
    return rate, pass_count / len(outcomes), (pass_count + missing_count) / len(outcomes)
