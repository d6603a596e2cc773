"""Trials with no outcome: their counts, their causes, and the resulting bounds on completion."""

from collections import Counter
from dataclasses import dataclass

import pandas as pd

from agentlab.results.data import ResultsData
from agentlab.results.tables import find_measured
from agentlab.statuses import INFRASTRUCTURE


@dataclass(frozen=True)
class MissingTrials:
    """The excluded and unfinished trials of a study. Frames are indexed by case and variant.

    Args:
        low: Completion if every missing trial had failed.
        high: Completion if every missing trial had passed.
        planned: The number of trials, with or without an outcome.
        unfinished: The number of trials that were stopped or never started.
        causes: For each variant, the number of excluded trials by status.
    """

    low: pd.DataFrame
    high: pd.DataFrame
    planned: pd.DataFrame
    unfinished: pd.DataFrame
    causes: dict[str, Counter[str]]

    def count_trials(self, *variants: str) -> dict[str, int | str]:
        """Return the values of `COUNT_COLUMNS` for `variants` together."""
        causes = sum((self.causes[name] for name in variants), Counter[str]())
        return {
            "excluded": causes.total(),
            "excluded_causes": ", ".join(
                f"{status}: {count:,}" for status, count in sorted(causes.items())
            ),
            "unfinished": sum(int(self.unfinished[name].sum()) for name in variants),
        }

    def append_counts(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return `table`, which has the index level "variant", with `COUNT_COLUMNS` appended."""
        counts = {name: self.count_trials(name) for name in self.causes}
        rows = [counts[name] for name in table.index.get_level_values("variant")]
        return pd.concat([table, pd.DataFrame(rows, table.index, COUNT_COLUMNS)], axis=1)


COUNT_COLUMNS = ["excluded", "excluded_causes", "unfinished"]


def find_missing_trials(results: ResultsData, trials: pd.DataFrame) -> MissingTrials:
    """Count the trials of `results` that have no outcome, including those never started.

    `trials` is the table `results.trials`.
    """
    is_scored = trials["passed"].notna()
    is_excluded = ~is_scored & trials["status"].isin(INFRASTRUCTURE)
    flags = trials[["case", "variant"]].assign(
        started=is_scored | ~find_measured(trials),  # no label was planned for an unlabelled log
        scored=is_scored,
        excluded=is_excluded,
        passed=trials["passed"].fillna(False).astype(bool),
    )
    totals = flags.groupby(["case", "variant"]).sum()
    case_ids = [case.id for case in results.cases]
    counts = {
        name: totals[name].unstack().reindex(index=case_ids, columns=results.variants)
        for name in totals
    }
    counts = {name: frame.astype("float64").fillna(0) for name, frame in counts.items()}
    planned = counts["started"]
    if results.stopped:
        planned = planned.clip(lower=results.repeat_count or max(1, trials["repeat"].nunique()))
    causes = {name: Counter[str]() for name in results.variants}
    for variant, status in trials.loc[is_excluded, ["variant", "status"]].to_numpy():
        causes[variant][status] += 1
    return MissingTrials(
        low=counts["passed"] / planned,
        high=(counts["passed"] + planned - counts["scored"]) / planned,
        planned=planned,
        unfinished=planned - counts["scored"] - counts["excluded"],
        causes=causes,
    )
