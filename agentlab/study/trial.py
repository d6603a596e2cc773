"""One variant on one case, once: running it, deciding whether it is evidence, and grading it."""

import copy
import traceback
from collections.abc import Iterator
from typing import Any

from agentlab.cases.case import Case
from agentlab.cases.grading import Grader
from agentlab.errors import TrialError, UsageError, describe_error, get_error_status
from agentlab.flows.outcomes import Outcome, unwrap_outcome
from agentlab.plain import read_iterator, to_data
from agentlab.results.data import Trial
from agentlab.results.output_types import describe_types
from agentlab.run import Run
from agentlab.run.execution import Variant, execute_variant
from agentlab.statuses import INFRASTRUCTURE
from agentlab.trace import find_infrastructure_failure

_SIGNIFICANT_DELAY = 0.25  # as a fraction of a timeout


async def execute_trial(
    trial: Trial, variant: Variant, run: Run, case: Case, grader: Grader, judge: Run | None
) -> float:
    """Fill in `trial`, however it ends, and return its latency in seconds."""
    output = None
    try:
        output = await execute_variant(variant, run, copy.deepcopy(case.input))
        if isinstance(output, Outcome):
            trial.confidence = output.confidence if output.status == "success" else None
            output = unwrap_outcome(output)
        if isinstance(output, Iterator):
            output = read_iterator(output)
        trial.status = "ok"
        trial.output = to_data(output)
        trial.output_types = describe_types(output)
    except UsageError as error:
        raise UsageError(f"Variant {trial.variant!r}: {error}") from None
    except Exception as error:
        output = None
        _record_error(trial, get_error_status(error), error)
    seconds = run.state.measure_latency()
    await run.state.close()
    if failed_call := find_infrastructure_failure(run.trace.spans):
        trial.status = failed_call.status
        trial.error = failed_call.error
    elif _has_invalid_timing(trial, run, seconds):
        trial.status = "loop_blocked"
        trial.error = (
            "Blocking code in another trial, a grader or a world may have decided a timeout. "
            "Run with concurrency=1."
        )
    if trial.status not in INFRASTRUCTURE:
        await grade_trial(trial, output, case, grader, run.world, judge)
    await run.state.run_deferred_calls()
    return seconds


async def grade_trial(
    trial: Trial, output: Any, case: Case, grader: Grader, world: Any, judge: Run | None
) -> None:
    """Grade `trial` on its `output`, or exclude it if `grader` or `judge` fails."""
    ending = trial.status
    try:
        grading = await grader(ending, output, case, trial.trace, world, judge)
    except UsageError:
        raise
    except Exception as error:
        if ending not in case.endings:
            trial.passed = False  # The design had failed already, and left nothing to grade.
            return
        _record_error(trial, "grader_error", error)
    else:
        if judge and (failed_call := find_infrastructure_failure(judge.trace.spans)):
            trial.status = "grader_error"
            trial.error = failed_call.error
    if trial.status == "grader_error":
        trial.ending = ending
        trial.reason = f"grader error: {trial.error}"
        return
    trial.passed = grading.passed
    trial.reason = grading.reason
    trial.score = grading.score
    trial.scores = grading.scores or None
    trial.checks = grading.checks or None
    trial.measurements = grading.measurements or None


def _has_invalid_timing(trial: Trial, run: Run, seconds: float) -> bool:
    """Return whether other trials may have decided a timeout."""
    limit = run.budget.seconds
    delay = run.state.clock.loop_delay
    is_affected = trial.status != "timeout" and delay > _SIGNIFICANT_DELAY * limit
    is_affected = is_affected and seconds + delay > limit
    for span in run.trace.spans:
        if span.status == "tool_timeout" and span.loop_delay:
            is_affected |= span.loop_delay > _SIGNIFICANT_DELAY * (span.seconds + span.loop_delay)
    return is_affected


def _record_error(trial: Trial, status: str, error: BaseException) -> None:
    trial.status = status
    trial.error = describe_error(error)
    if not isinstance(error, TrialError):
        # Function and line only: a saved result should not contain this machine's paths.
        frames = traceback.extract_tb(error.__traceback__)[-6:]
        trial.traceback = "\n".join(f"in {f.name}, line {f.lineno}: {f.line}" for f in frames)
