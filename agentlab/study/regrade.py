"""Grading finished trials again, from their saved outputs and traces."""

import copy
import warnings
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from agentlab import trial_context
from agentlab.cases.case import Case
from agentlab.cases.grading import Grader, Graders
from agentlab.errors import UsageError
from agentlab.models.model import Model
from agentlab.replay.clock import monitor_event_loop
from agentlab.replay.cursor import Mode
from agentlab.results.analysis import ResultsAnalysis
from agentlab.results.data import Trial
from agentlab.results.output_types import TypeRestorer
from agentlab.run import Run
from agentlab.run.budget import Spending
from agentlab.run.run import attach_run
from agentlab.statuses import get_status_info
from agentlab.study import cli_overrides
from agentlab.study.compare import create_comparison
from agentlab.study.interrupt import handle_kernel_interrupt
from agentlab.study.metadata import bind_fields
from agentlab.study.runner import Attempt, Comparison, ProgressDisplay
from agentlab.study.trial import grade_trial
from agentlab.trace import Trace

ResultsT = TypeVar("ResultsT", bound=ResultsAnalysis)
TrialKey = tuple[str, str, int]


async def regrade_results(
    results: ResultsT,
    grade: Graders | None,
    judge: Model | None,
    recording: str | Path | None,
    mode: Mode | None,
    progress: ProgressDisplay | None,
    **limits: Any,
) -> ResultsT:
    """Return a copy of `results` that is graded by `grade`. The options are those of `regrade`."""
    grader = Grader(grade)
    _validate_request(results, grader)
    regrader = _Regrader(results, grader)
    origin = results.origin
    spent = Spending(limits["max_cost"], limits["max_tokens"])
    stopped = None
    if grader.needs_judge:
        if origin:
            judge = judge or origin.judge or origin.setup.model
            recording = recording or origin.setup.recording
            mode = mode or ("replay" if origin.mode == "replay" else None)
            limits["budget"] = origin.budget
        if judge is None:
            grader_name = grader.find_graders_with_parameter("judge")[0]
            raise UsageError(
                f"The grader {grader_name!r} calls a judge, and these results "
                "were loaded from a file. Name one: regrade(..., judge=Model(...))."
            )
        comparison = create_comparison(
            dict.fromkeys(results.variants, _reject_call),
            list(regrader.cases.values()),
            model=judge,
            grade=grade,
            repeats=1 + max((trial.repeat for trial in results.runs), default=0),
            recording=recording,
            mode=mode or "record",
            **limits,
        )
        stopped = await regrader.grade_with_judge(comparison, progress)
        spent = comparison.study.spend
    else:
        judge = None
        for key in list(regrader.pending):
            regrader.graded[key] = await regrader.grade_copy(key, None)
    regrader.restore_outcomes()
    regraded = replace(
        results,
        runs=list(map(regrader.get_result, results.runs)),
        spent=spent,
        stopped=results.stopped or stopped,
        judge=judge.name if judge else None,
        judge_pricing=judge.pricing if judge else None,
        grader_digest=grader.digest_code(),
        grader_names=grader.names,
        metric_kinds=dict(grader.infer_kinds()),
    )
    if origin:  # A fork of the new results uses the new graders.
        regraded.origin = copy.copy(origin)
        regraded.origin.grader = grader
        regraded.origin.judge = judge
        regraded.origin.results_type = bind_fields(
            origin.results_type, grader_names=grader.names, metric_kinds=regraded.metric_kinds
        )
    if stopped:
        warnings.warn(stopped, stacklevel=3)
    return regraded


def _validate_request(results: ResultsAnalysis, grader: Grader) -> None:
    if names := grader.find_graders_with_parameter("world"):
        raise UsageError(
            f"The grader {names[0]!r} takes `world`, which is gone once a trial ends. Run compare "
            "again with that grader; it reuses the recorded replies."
        )
    has_no_content = all(case.input is None for case in results.cases) and all(
        trial.output is None and not trial.trace.task_id for trial in results.runs
    )
    if results.input_digests or (results.runs and has_no_content):
        raise UsageError("A baseline holds no outputs to grade. Load a file from `results.save`.")


def _reject_call(run: Run, variant_input: Any) -> None:
    """The placeholder for each variant, whose name selects the judge's recording."""
    raise AssertionError("regrade must not call a variant.")


class _Regrader:
    """Grades copies of the trials of `results` with `grader`."""

    def __init__(self, results: ResultsAnalysis, grader: Grader) -> None:
        self._grader = grader
        self._restorer = TypeRestorer()
        self._unrestored: dict[str, dict[str, Any]] = {}  # by case id
        self.cases = {
            case.id: self._restore_case(case, results.case_types.get(case.id, {}))
            for case in results.cases
        }
        self.pending = {
            (trial.variant, trial.case, trial.repeat): trial
            for trial in results.runs
            if trial.status == "grader_error" or get_status_info(trial.status).category == "design"
        }
        self.graded: dict[TrialKey, Trial] = {}

    def _restore_case(self, case: Case, trees: dict[str, Any]) -> Case:
        unrestored = self._unrestored.setdefault(case.id, {})
        values = dict(case)
        for name, tree in trees.items():
            values[name] = self._restorer.restore_value(values[name], tree, unrestored)
        if case.expected is None and "expected" not in trees:
            del values["expected"]
        return Case.model_construct(**values)

    def get_result(self, trial: Trial) -> Trial:
        """Return the new version of `trial`, which is stopped if grading did not reach it."""
        key = (trial.variant, trial.case, trial.repeat)
        if key in self.graded:
            return self.graded[key]
        other = replace(trial, judging=None)
        if key in self.pending:
            other.abandon()
        return other

    async def grade_copy(self, key: TrialKey, judge: Run | None) -> Trial:
        """Return a copy of the trial `key`, graded with `judge`."""
        original = self.pending[key]
        trial = replace(original, judging=judge.trace if judge else None)
        trial.clear_grade()
        unrestored = dict(self._unrestored[trial.case])
        output = self._restorer.restore_value(trial.output, trial.output_types, unrestored)
        for name, data in unrestored.items() if self._grader.reads_values else ():
            # The repr of an object stands in for it, and would compare as if it were the value.
            if isinstance(data, str) and data.startswith(("<", f"{_get_short_name(name)}(")):
                raise UsageError(_describe_unrestored(trial, name, f"It is {data!r:.80}."))
        await grade_trial(trial, output, self.cases[trial.case], self._grader, None, judge)
        has_raised = trial.status == "grader_error" and trial.traceback
        if unrestored and has_raised:
            cause = f"A grader raised {trial.error}."
            raise UsageError(_describe_unrestored(trial, next(iter(unrestored)), cause))
        return trial

    def restore_outcomes(self) -> None:
        """Keep each earlier pass or fail if every grader is a measurement, which decides none."""
        if not self._grader.names or any(trial.checks for trial in self.graded.values()):
            return
        for key, trial in self.graded.items():
            original = self.pending[key]
            if trial.passed is not None and original.status == trial.status:
                trial.passed = original.passed
                trial.reason = original.reason

    async def grade_with_judge(
        self, comparison: Comparison, progress: ProgressDisplay | None
    ) -> str | None:
        """Grade with the caps and recordings of `comparison`. Return why it stopped, or None."""
        judge = comparison.setup.model

        async def attempt(name: str, case: Case, repeat: int) -> None:
            key = (name, case.id, repeat)
            if key in self.pending:
                cursor = comparison.recordings.create_cursor((name, "judge"), case, repeat)
                run = Run(judge, comparison.budget, task_id=f"{name}/{case.id}/{repeat}")
                try:
                    with trial_context.enter_context(trial_context.TrialContext(isolated=True)):
                        trial = await self.grade_copy(
                            key, attach_run(run, cursor, comparison.study)
                        )
                except Exception as error:
                    comparison.study.end(error)
                if comparison.study.ended.done():
                    return
                self.graded[key] = trial
                # "fresh" keeps the old replies of an excluded trial, so it needs the statuses.
                comparison.trials.append(Trial(*key, Trace(""), trial.status))
            comparison.finished += 1

        @asynccontextmanager
        async def open_executor() -> AsyncIterator[Attempt]:
            with monitor_event_loop():
                yield attempt

        async with judge:
            try:
                with handle_kernel_interrupt(comparison.mark_interrupted):
                    concurrency = 1 if judge.weights else comparison.concurrency
                    await comparison.run(concurrency, open_executor(), progress)
            finally:
                await comparison.study.release_models()
        cli_overrides.finish_comparison(comparison.setup, comparison.recordings.files.values())
        return comparison.build_results().stopped


def _get_short_name(class_name: str) -> str:
    return class_name.rpartition(":")[2].rpartition(".")[2]


def _describe_unrestored(trial: Trial, class_name: str, cause: str) -> str:
    return (
        f"The saved {_get_short_name(class_name)} of {trial.variant} on case {trial.case!r} cannot "
        f"be restored to its class {class_name.replace(':', '.')}. {cause} Define or import the "
        "class first, or run compare again; it reuses the recorded replies."
    )
