"""Scheduling the trials of one comparison, and collecting its results."""

import asyncio
import copy
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
    nullcontext,
)
from dataclasses import dataclass, replace
from typing import Any

from agentlab import threads, trial_context
from agentlab.cases.case import Case
from agentlab.cases.grading import Grader
from agentlab.errors import Outage, SpendingCapReached, StudyError
from agentlab.fingerprint import compute_fingerprint
from agentlab.garbage_collection import freeze_survivors, pause_garbage_collector
from agentlab.models.model import Model
from agentlab.plain import to_data
from agentlab.replay.clock import monitor_event_loop
from agentlab.replay.cursor import Mode, RecordingCursor
from agentlab.results.analysis import ResultsAnalysis
from agentlab.results.attribution import attribute_usage
from agentlab.results.data import Trial
from agentlab.run import Run, Study
from agentlab.run.budget import Budget, Spending
from agentlab.run.questions import ScriptedPerson
from agentlab.run.run import attach_run
from agentlab.run.study import MAX_CONSECUTIVE_FAILURES
from agentlab.study import cli_overrides, sampling, shared_setup
from agentlab.study.fork import Edit
from agentlab.study.recordings import Recordings
from agentlab.study.simulated_user import SimulatedUser, create_user_budget
from agentlab.study.trial import execute_trial

Attempt = Callable[[str, Case, int], Awaitable[None]]
ShowProgress = Callable[[int, Spending], None]
ProgressDisplay = Callable[..., AbstractContextManager[ShowProgress]]
_FREEZE_INTERVAL = 2_000  # trials between freezes of the garbage collector
_MIN_TRIALS_TO_FREEZE = 500
_HEARTBEAT_SECONDS = 0.2  # A kernel notices an interrupt only when its event loop wakes.


@dataclass
class Comparison:
    """The configuration and progress of one call of `compare`.

    Args:
        setup: The variants, cases, model and recording directory, after CLI overrides.
        repeats: The repeat indexes to run.
        judge: The model for graders, or None if no grader uses one.
        user_model: The model that plays users, or None if no case has `user_instructions`.
        stop_early: The baseline of the sequential test, if the comparison may stop early.
        pilot_of: The case count of the whole study, if this is a pilot.
        edit: The change that a fork makes to its trial.
        executor: A Dask client, or None to run trials in this process.
        results_type: The class that `build_results` instantiates.
    """

    setup: cli_overrides.StudyConfig
    mode: Mode
    repeats: Sequence[int]
    budget: Budget
    grader: Grader
    judge: Model | None
    world: Callable[..., Any] | None
    study: Study
    user_model: Model | None = None
    stop_early: str | None = None
    pilot_of: int | None = None
    edit: Edit | None = None
    executor: Any = None
    concurrency: int = 1
    results_type: type[ResultsAnalysis] = ResultsAnalysis

    @pause_garbage_collector()
    def __post_init__(self) -> None:
        variants = self.setup.variants
        models = {"judge": self.judge, "user": self.user_model}
        role_models = {role: model for role, model in models.items() if model}
        self.recordings = Recordings(self.setup, self.mode, role_models, self.edit, self.world)
        self.fingerprints = {
            name: compute_fingerprint((variant, self.world)) for name, variant in variants.items()
        }
        self.planned_count = len(variants) * len(self.setup.cases) * len(self.repeats)
        self.reset_progress()

    def reset_progress(self) -> None:
        """Reset the progress, and let the runs of `study` use shared setups."""
        self.trials: list[Trial] = []
        self.finished = 0
        self._is_interrupted = False
        self._consecutive_exclusions = 0
        self.setups = shared_setup.Setups(self._create_setup_run)
        self.study.share = self.setups.get_result

    def _create_setup_run(self, name: str, budget: Budget) -> tuple[Run, RecordingCursor]:
        cursor = self.recordings.create_cursor(shared_setup.ROLE, name, 0)
        run = attach_run(Run(self.setup.model, budget, task_id=name), cursor, self.study)
        return run.with_options(is_setup=True), cursor

    async def run(
        self,
        concurrency: int,
        executor: AbstractAsyncContextManager[Attempt],
        display: ProgressDisplay | None,
    ) -> None:
        """Run `concurrency` trials at a time on `executor`, until all finish or the study ends."""
        trials_task = asyncio.create_task(self._run_on_executor(concurrency, executor))
        try:
            is_embedded = self.setup.model.weights is not None
            progress: AbstractContextManager[ShowProgress] = nullcontext(lambda done, spend: None)
            if display:
                progress = display(self.planned_count, self.study.end, True, is_embedded)
            with progress as show_progress, freeze_survivors() as freeze:
                if self.planned_count >= _MIN_TRIALS_TO_FREEZE:
                    freeze(False)  # Imported modules are most of what a full collection scans.
                next_freeze_count = _FREEZE_INTERVAL
                while not (trials_task.done() or self.study.ended.done()):
                    futures: list[asyncio.Future[Any]] = [trials_task, self.study.ended]
                    await asyncio.wait(
                        futures, timeout=_HEARTBEAT_SECONDS, return_when="FIRST_COMPLETED"
                    )
                    show_progress(self.finished, self.study.spend)
                    if self.finished >= next_freeze_count:
                        freeze(True)
                        next_freeze_count = self.finished + _FREEZE_INTERVAL
        finally:
            self.study.end()
            tasks = [trials_task, *self.setups.tasks]
            for task in tasks:
                task.cancel()
            try:
                await asyncio.wait(tasks, timeout=5)
            finally:
                self.recordings.close(self.trials, self.finished == self.planned_count)
        error = self.study.ended.result()
        if error and not isinstance(error, SpendingCapReached | Outage):
            if isinstance(error, StudyError):
                raise error.with_traceback(None)
            raise error
        if trials_task.done() and not trials_task.cancelled():
            trials_task.result()

    @asynccontextmanager
    async def open_local_executor(self) -> AsyncIterator[Attempt]:
        """Yield the function that runs one trial in this process."""
        with monitor_event_loop():
            yield self.attempt

    async def _run_on_executor(
        self, concurrency: int, executor: AbstractAsyncContextManager[Attempt]
    ) -> None:
        async with executor as attempt:
            await self._run_rounds(concurrency, attempt)

    async def _run_rounds(self, concurrency: int, attempt: Attempt) -> None:
        cases = self.setup.cases
        round_size = len(cases)
        sequential_test = None
        if self.stop_early:
            cases = sampling.shuffle_cases(cases)
            round_size = sampling.ROUND_SIZE
            sequential_test = sampling.SequentialTest(self.setup.variants, self.stop_early)
        by_variant = concurrency == 1 and self.setup.model.weights is not None
        for start in range(0, len(cases), round_size):
            queue = self._order_trials(cases[start : start + round_size], by_variant)
            workers = [
                self._consume_queue(queue, attempt)
                for _ in range(min(concurrency, self.planned_count))
            ]
            # Await every worker before raising, so that none is left running.
            for error in await asyncio.gather(*workers, return_exceptions=True):
                if error and not isinstance(error, asyncio.CancelledError):
                    raise error
            if self.study.ended.done():
                return
            if sequential_test and sequential_test.is_settled(self.trials):
                finished_ids = {case.id for case in cases[: start + round_size]}
                self.setup = replace(
                    self.setup, cases=[c for c in self.setup.cases if c.id in finished_ids]
                )
                self.planned_count = self.finished
                return

    def _order_trials(self, cases: list[Case], by_variant: bool) -> Iterator[tuple[str, Case, int]]:
        names = list(self.setup.variants)
        repeats = self.repeats
        if by_variant:  # This keeps each variant's prefix in the embedded model's prompt cache.
            return ((name, case, repeat) for name in names for case in cases for repeat in repeats)
        # Variants are interleaved, so that a busy hour or an early stop treats them alike. Their
        # order rotates, so that none always finds a prompt cache that another has filled.
        orders = [names[start:] + names[:start] for start in range(len(names))]
        return (
            (name, case, repeat)
            for repeat in repeats
            for index, case in enumerate(cases)
            for name in orders[index % len(orders)]
        )

    async def _consume_queue(
        self, queue: Iterator[tuple[str, Case, int]], attempt: Attempt
    ) -> None:
        for name, case, repeat in queue:
            if self.study.ended.done():
                return
            await attempt(name, case, repeat)
            await asyncio.sleep(0)  # A variant that never yields must not block the Stop button.

    async def attempt(self, name: str, case: Case, repeat: int) -> None:
        """Run the variant `name` on `case` in a new world, and add the trial to `trials`."""
        try:
            async with AsyncExitStack() as exit_stack:
                exit_stack.enter_context(monitor_event_loop())
                context = exit_stack.enter_context(
                    trial_context.enter_context(trial_context.TrialContext(isolated=True))
                )
                exit_stack.enter_context(trial_context.running_trials.track(context))
                world = await _create_world(self.world, case, exit_stack)
                await self._run_in_world(name, case, repeat, world)
        except Exception as error:
            # An error outside the variant, such as in `world`, would affect every trial.
            self.study.end(error)

    async def _run_in_world(self, name: str, case: Case, repeat: int, world: Any) -> None:
        task_id = f"{name}/{case.id}/{repeat}"
        cursor = self.recordings.create_cursor((name, "variant"), case, repeat)
        person = ScriptedPerson(case.answers, case.user_turns)
        user_trace = None
        if self.user_model and case.user_instructions:
            user_run = Run(self.user_model, create_user_budget(case), task_id=task_id)
            user_cursor = self.recordings.create_cursor((name, "user"), case, repeat)
            person = SimulatedUser(case, attach_run(user_run, user_cursor, self.study))
            user_trace = user_run.trace
        run = Run(self.setup.model, self.budget, human=person, world=world, task_id=task_id)
        attach_run(run, cursor, self.study)
        judge = None
        if self.judge:
            judge_cursor = self.recordings.create_cursor((name, "judge"), case, repeat)
            judge = attach_run(
                Run(self.judge, self.budget, task_id=task_id), judge_cursor, self.study
            )
        trial = Trial(name, case.id, repeat, run.trace, judging=judge.trace if judge else None)
        trial.user_trace = user_trace
        self.trials.append(trial)
        try:
            seconds = await execute_trial(
                trial, self.setup.variants[name], run, case, self.grader, judge
            )
            if not self.study.ended.done():
                loop_delay = round(run.state.clock.loop_delay, 2) or None
                outcome = [to_data(case.input), trial.status]
                trial.latency, trial.loop_delay = cursor.resolve_latency(
                    seconds, self.fingerprints[name], outcome, loop_delay
                )
                self.finished += 1
                self._count_exclusion(trial)
        finally:
            if trial.latency is None:
                trial.abandon()
                await run.state.close()

    def _count_exclusion(self, trial: Trial) -> None:
        """End the study if a grader, a simulated user or a tool server fails in every trial."""
        if trial.status not in ("grader_error", "user_error", "tool_unavailable"):
            self._consecutive_exclusions = 0
            return
        self._consecutive_exclusions += 1
        if self._consecutive_exclusions >= MAX_CONSECUTIVE_FAILURES and self.mode != "replay":
            cause = f"{MAX_CONSECUTIVE_FAILURES} consecutive trials ended in {trial.status}."
            self.study.end(Outage(f"{cause} The last error was: {trial.error}"))

    def mark_interrupted(self) -> None:
        """Name an interrupt as the reason for stopping, in the results."""
        self._is_interrupted = True

    def _describe_stop(self) -> str:
        error = self.study.ended.result() if self.study.ended.done() else None
        cause = "it was interrupted" if self._is_interrupted else "Stop was pressed"
        text = f"Stopped after {self.finished} of {self.planned_count} trials: {error or cause}"
        text = text.removesuffix(".") + "."
        if isinstance(error, Outage) or self._is_interrupted:
            mode_hint = ' with mode="record"' if self.mode == "fresh" else ""
            text += f" Run it again{mode_hint} to continue; recorded replies are reused."
        return text

    @pause_garbage_collector()
    def build_results(self) -> ResultsAnalysis:
        """Return the results of the trials so far. Call it once."""
        variants = {name: index for index, name in enumerate(self.setup.variants)}
        cases = {case.id: index for index, case in enumerate(self.setup.cases)}
        self.trials.sort(
            key=lambda trial: (variants[trial.variant], cases[trial.case], trial.repeat)
        )
        stopped = self._describe_stop() if self.finished < self.planned_count else None
        setup_traces = self.setups.allocate_shares(self.trials)
        models = self.study.models
        attribute_usage(
            self.trials, setup_traces, lambda name: models.get(name or "", self.setup.model).pricing
        )
        results = self.results_type(
            model=self.setup.model.name,
            pricing=self.setup.model.pricing,
            variants=list(variants),
            cases=[_serialize_case(case) for case in self.setup.cases],
            runs=self.trials,
            spent=self.study.spend,
            stopped=stopped,
            setups=setup_traces,
            judge=self.judge.name if self.judge else None,
            judge_pricing=self.judge.pricing if self.judge else None,
            user_model=self.user_model.name if self.user_model else None,
            user_pricing=self.user_model.pricing if self.user_model else None,
            other_models={name: model.pricing for name, model in self.study.models.items()},
            sequential=bool(self.stop_early),
            pilot_of=self.pilot_of,
            repeat_count=len(self.repeats),
            case_digests={case.id: case.digest_content() for case in self.setup.cases},
            grader_digest=self.grader.digest_code(),
        )
        results.origin = self
        return results


async def _create_world(
    world: Callable[..., Any] | None, case: Case, exit_stack: AsyncExitStack
) -> Any:
    if world is None:
        return None
    try:
        takes_case = "case" in inspect.signature(world).parameters
    except ValueError:  # a built-in, such as dict
        takes_case = False
    arguments = {"case": copy.deepcopy(case)} if takes_case else {}
    instance = await threads.await_if_needed(world(**arguments))
    if hasattr(instance, "__aexit__"):
        return await exit_stack.enter_async_context(instance)
    return exit_stack.enter_context(instance) if hasattr(instance, "__exit__") else instance


def _serialize_case(case: Case) -> Case:
    # Updating an unset `expected` would set it, and the default grader would then require None.
    names = sorted(case.model_fields_set & {"input", "expected", "answers"})
    if case.user_turns:
        names.append("user_turns")
    return case.model_copy(update={name: to_data(getattr(case, name)) for name in names})
