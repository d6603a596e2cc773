"""The tables and statistics of results. Each method imports pandas only when it is called."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

from agentlab.garbage_collection import pause_garbage_collector
from agentlab.models.pricing import Price, resolve_pricing
from agentlab.results import conversations, labels, provenance
from agentlab.results.conversations import UserKind, separate_users
from agentlab.results.data import DEFAULT_MARGIN, ResultsData, select_names
from agentlab.results.latency import find_latency_issues

if TYPE_CHECKING:
    import pandas as pd

    from agentlab.results.metrics import CaseValues, Metric
    from agentlab.results.missing import MissingTrials
    from agentlab.results.recommendation import Recommendation


class ResultsAnalysis(ResultsData):
    """The members of `Results` that return tables and numbers, or read and write files."""

    omitted_part: ResultsAnalysis | None = None  # of a `primary` part: the simulated users' trials

    @property
    def primary(self) -> Self:
        """The part that means and verdicts cover: scripted users only, if there are both kinds."""
        return self._scripted_part or self

    @cached_property
    def _scripted_part(self) -> Self | None:
        if not self.user_model or len(set(map(conversations.get_user_kind, self.cases))) < 2:
            return None
        scripted = self.only(user="scripted")
        scripted.omitted_part = self.only(user="simulated")
        return scripted

    @property
    def trials(self) -> pd.DataFrame:
        """One row per trial, in seconds and US dollars. Unknown values are NA."""
        return self._trials_with_axes.copy(deep=False)

    @cached_property
    def _trials_with_axes(self) -> pd.DataFrame:
        trials = self._trials
        from agentlab.results import tables

        return tables.append_axis_columns(trials, self.axes)

    @cached_property
    @pause_garbage_collector()  # also covers the import of pandas
    def _trials(self) -> pd.DataFrame:
        from agentlab.results import metrics, tables

        table = tables.build_trials_table(self.runs, self.get_pricing, self.setups)
        table = table.assign(**metrics.build_metric_columns(self.runs, self.metrics))
        if self.judge:
            calls = [trial.judging.calls if trial.judging else [] for trial in self.runs]
            table = table.join(
                tables.build_overhead_table("judge", calls, lambda _: self.judge_pricing)
            )
        if any(trial.trace.shadows for trial in self.runs):
            calls = [
                [call for shadow in trial.trace.shadows for call in shadow.trace.calls]
                for trial in self.runs
            ]
            table = table.join(tables.build_overhead_table("shadow", calls, self.get_pricing))
        if conversations.has_conversations(self):
            table = table.join(conversations.build_conversation_columns(self))
        return table

    def turns(self) -> pd.DataFrame:
        """Return one row per turn of each trial: message, reply, and the agent's usage and time."""
        return conversations.build_turns_table(self)

    @separate_users
    def summary(self) -> pd.DataFrame:
        """Return one row per variant: completion with its 95% interval, and means per trial."""
        return self._summary.copy(deep=False)

    @cached_property
    @pause_garbage_collector()
    def _summary(self) -> pd.DataFrame:
        from agentlab.results import metrics, tables

        table = tables.build_summary_table(self._trials, self.variants)
        for name in self.metrics:
            table = table.join(metrics.summarize_metric(self.values_by_case[name]))
        table = self.missing_trials.append_counts(table)
        return table.drop(columns="excluded_causes")  # It stays numeric, so rows can be divided.

    @cached_property
    def metrics(self) -> dict[str, Metric]:
        """The checks, quality scores and measurements that the graders reported, by name."""
        from agentlab.results.metrics import find_metrics

        return find_metrics(self)

    @cached_property
    def values_by_case(self) -> dict[str, CaseValues]:
        """The means by case and variant of completion and of each metric, by name."""
        from agentlab.results.metrics import COMPLETION, CaseValues, average_metric

        missing = self.missing_trials
        passed = self.measures_by_case["passed"]
        values = {COMPLETION.name: CaseValues(COMPLETION, passed, missing.low, missing.high)}
        for name, metric in self.metrics.items():
            values[name] = average_metric(self._trials, metric, missing)
        return values

    @cached_property
    def missing_trials(self) -> MissingTrials:
        """The excluded and unfinished trials, and the resulting bounds on completion."""
        from agentlab.results.missing import find_missing_trials

        return find_missing_trials(self, self._trials)

    @cached_property
    def latency_issues(self) -> dict[str, str]:
        """The reason why a variant's latency is unreliable, by variant name."""
        return find_latency_issues(self.runs) if self.log_notes is None else {}

    @cached_property
    def measures_by_case(self) -> dict[str, pd.DataFrame]:
        """For each measure, a table of means with a row per case and a column per variant."""
        from agentlab.results import verdicts

        return verdicts.average_by_case(self._trials, self.variants)

    @cached_property
    def failure_kinds(self) -> list[str | None]:
        """The failure kind of each trial in `runs`, or None for a trial that passed."""
        from agentlab.results.diagnosis import get_failure_kind

        cases = {case.id: case for case in self.cases}
        return [get_failure_kind(trial, cases[trial.case]) for trial in self.runs]

    @separate_users
    def versus(
        self, baseline: str, margin: float = DEFAULT_MARGIN, *, metric: str | None = None
    ) -> pd.DataFrame:
        """Compare each other variant with `baseline`, paired by case.

        Args:
            margin: A loss that is shown to be below this fraction of the range is "no worse".
            metric: The one metric to compare. By default, completion and every quality score.
        """
        from agentlab.results import verdicts

        select_names([baseline], self.variants, "variant")
        return verdicts.compare_to_baseline(self, baseline, margin, metric)

    @separate_users
    def recommend(self, min_completion: float) -> Recommendation:
        """Return the cheapest variant that is shown to reach `min_completion`, if any.

        A variant is passed over if another that qualifies has a significantly higher score.
        """
        from agentlab.results.recommendation import recommend_variant

        return recommend_variant(self, min_completion)

    @separate_users
    def pass_k(self, k: int | None = None) -> pd.Series[float]:
        """Return each variant's probability of passing `k` trials of a case (default: all)."""
        from agentlab.results import verdicts

        return verdicts.compute_mean_pass_k(self.measures_by_case, k)

    def estimate(self, cases: int | None = None) -> pd.DataFrame:
        """Estimate the tokens, cost and seconds for `cases` cases, with 95% intervals.

        After a pilot, `cases` defaults to the size of the full study.
        """
        from agentlab.results import step_tables, verdicts

        cases = cases or self.pilot_of or len(self.cases)
        if cases < len(self.cases):
            raise ValueError(
                f"Expected cases >= {len(self.cases)}, the number already run; got {cases}."
            )
        setup_usage = step_tables.build_setups_table(self.runs, self.get_pricing, self.setups)
        return verdicts.estimate_totals(self.measures_by_case, self.variants, cases, setup_usage)

    def save_baseline(self, path: str | Path) -> None:
        """Write a baseline for `check` to `path`. It holds no input, prompt or output."""
        from agentlab.results import storage

        if self.incomplete:
            raise ValueError(f"A baseline must be whole. {self.incomplete}")
        if causes := self.missing_trials.count_trials(*self.variants)["excluded_causes"]:
            raise ValueError(f"A baseline must be whole. Rerun the excluded trials ({causes}).")
        storage.save_baseline(self, Path(path))

    def failures(self) -> pd.DataFrame:
        """Return one row per variant and failure kind, with the case ids."""
        from agentlab.results import diagnosis

        return diagnosis.build_failures_table(self, self.failure_kinds, self.missing_trials)

    @separate_users
    def steps(self) -> pd.DataFrame:
        """Return one row per step or team member of a variant, with its usage per trial."""
        from agentlab.results import step_tables

        return self.missing_trials.append_counts(
            step_tables.build_steps_table(self.runs, self.get_pricing, self.setups)
        )

    def shadows(self) -> pd.DataFrame:
        """Return one row per shadowed step, with both outputs and whether they agree."""
        from agentlab.results import step_tables

        return step_tables.build_shadows_table(self.runs, self.get_pricing)

    def only(
        self,
        variants: Iterable[str] | str | None = None,
        tags: Iterable[str] | str | None = None,
        *,
        user: UserKind | None = None,
    ) -> Self:
        """Return the trials of `variants` on the cases that have any of `tags`.

        `user` selects the cases with a "scripted" or a "simulated" user.
        """
        names = select_names(variants, self.variants, "variant")
        cases = conversations.select_cases(self.cases, user)
        if tags is not None:
            selected_tags = set(select_names(tags, self.tags, "tag"))
            cases = [case for case in cases if selected_tags.intersection(case.tags)]
        ids = {case.id for case in cases}
        indexes = [
            index
            for index, trial in enumerate(self.runs)
            if trial.variant in names and trial.case in ids
        ]
        runs = [self.runs[index] for index in indexes]
        axes = {name: values for name, values in self.axes.items() if name in names}
        subset = self._copy_with(variants=names, cases=cases, runs=runs, axes=axes)
        subset.metrics = self.metrics
        subset.metric_kinds = {name: metric.kind for name, metric in self.metrics.items()}
        subset._trials = self._trials.take(indexes).reset_index(drop=True)
        subset.latency_issues = {
            name: reason for name, reason in self.latency_issues.items() if name in names
        }
        return subset

    def priced_as(self, price: Price | str) -> Self:
        """Return a copy whose costs use `price`: a `Price`, or the name of a hosted model."""
        pricing = resolve_pricing(price)
        repriced = self._copy_with(
            pricing=pricing, other_models=dict.fromkeys(self.other_models, pricing)
        )
        unchanged = vars(self).keys() & {
            "failure_kinds",
            "latency_issues",
            "metrics",
            "missing_trials",
            "source",
        }
        vars(repriced).update({name: vars(self)[name] for name in unchanged})
        return repriced

    @property
    def cases_digest(self) -> str | None:
        """A digest of the content of all cases, or None for a format 1 baseline."""
        return provenance.digest_cases(self)

    @cached_property
    def source(self) -> str:
        """Whether the model replies were live, recorded or logged."""
        if self.log_notes is not None:
            return labels.describe_log(self.runs)
        return labels.describe_source([*self.setups, *(trial.trace for trial in self.runs)])

    @property
    def price_label(self) -> str:
        """A description of the pricing used for costs."""
        return labels.describe_pricing(self.pricing, not self.pricing and self._has_reported_cost)

    @cached_property
    def _has_reported_cost(self) -> bool:
        return labels.has_reported_cost(self.runs)

    @property
    def label(self) -> str:
        """The caption of every figure: the model, the source of its replies, and the price."""
        return labels.describe_study(self, self.source, self.price_label)

    def save(self, path: str | Path) -> None:
        """Write every trace, including prompts, to the JSON file `path`."""
        from agentlab.results import storage

        storage.save_results(self, Path(path))

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read the results that `save` wrote to `path`."""
        from agentlab.results import storage

        return storage.load_results(cls, Path(path))

    def to_csv(self, path: str | Path) -> None:
        """Write `trials` to the CSV file `path`, with the model and price in each row."""
        from agentlab.results import storage

        storage.write_csv(labels.label_trials(self, self.trials), Path(path))

    def to_parquet(self, path: str | Path) -> None:
        """Write the table of `to_csv` to the Parquet file `path`. Outputs become JSON text."""
        from agentlab.results import storage

        storage.write_parquet(labels.label_trials(self, self.trials), Path(path))
