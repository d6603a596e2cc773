"""Shadow execution: a candidate step runs on the same input without affecting the outcome."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from agentlab import threads, trial_context
from agentlab.errors import StudyError, TrialError, UsageError, describe_error, get_error_status
from agentlab.flows.outcomes import unwrap_outcome
from agentlab.flows.step_calls import Caller, Function, copy_step_metadata, create_caller
from agentlab.plain import are_equal, to_data
from agentlab.run import Run
from agentlab.run.budget import Budget
from agentlab.run.execution import execute_variant
from agentlab.run.run import create_shadow_run
from agentlab.statuses import INFRASTRUCTURE
from agentlab.tools.wrappers import get_function_name
from agentlab.trace import Shadow, Span, find_infrastructure_failure

Result = tuple[Any, Exception | None]


def shadow(
    primary: Function,
    candidate: Function,
    *,
    same: Callable[[Any, Any], Any] | None = None,
    world: Callable[[Any], Any] | None = None,
    budget: Budget | None = None,
) -> Function:
    """Return `primary`, wrapped to run `candidate` on a copy of its input after the trial.

    Args:
        primary: The step whose result is used.
        candidate: The step whose result is only compared.
        same: Returns whether two results agree. The default compares class and state.
        world: Creates the candidate's `run.world` from the real one, before `primary` runs, as
            `copy.deepcopy` does. Without it, the candidate has no world.
        budget: The candidate's limits. The default is the run's budget.
    """
    call_candidate = create_caller(candidate)
    name = get_function_name(primary)

    def copy_inputs(run: Run, args: Any, keywords: Any) -> Any:
        shadow_world = None
        if world:
            shadow_world = world(run.world)
        elif run.world is not None:
            shadow_world = _NoWorld()
        return *copy.deepcopy((args, keywords)), shadow_world

    async def compare_candidate(
        run: Run, copies: Result, primary_result: Result, spans: list[Span]
    ) -> None:
        inputs, error = copies
        args, keywords, shadow_world = inputs or ((), {}, None)
        primary_value, primary_error = primary_result
        shadow_run = create_shadow_run(run, budget or run.budget, shadow_world)
        value = None

        async def run_candidate(shadow_run: Run, _: None) -> Any:
            return unwrap_outcome(
                await call_candidate(shadow_run.with_options(is_timed=True), *args, **keywords)
            )

        agree: bool | None = False
        try:
            if error:
                raise error
            trial = trial_context.get_isolated_context()
            with trial_context.enter_context(
                trial_context.TrialContext(True, [*trial.inherited, trial] if trial else [])
            ):
                value = await execute_variant(run_candidate, shadow_run, None)
            if not primary_error:
                equal = same(primary_value, value) if same else are_equal(primary_value, value)
                agree = bool(await threads.await_if_needed(equal))
        except (StudyError, UsageError):
            raise
        except Exception as raised:
            error = raised
            agree = isinstance(raised, TrialError) and _format_error_status(
                raised
            ) == _format_error_status(primary_error)
        finally:
            await shadow_run.state.close()
        if _has_infrastructure_failure(error, shadow_run.trace.spans):
            agree = None
        if _has_infrastructure_failure(primary_error, spans):
            agree = None
        primary_output = _format_error_status(primary_error) or to_data(primary_value)
        candidate_output = _format_error_status(error) or to_data(value)
        status = get_error_status(error) if error else "ok"
        error_message = describe_error(error) if error else None
        run.trace.shadows.append(
            Shadow(
                name,
                primary_output,
                candidate_output,
                agree,
                status,
                error_message,
                shadow_run.trace,
            )
        )

    async def call_primary(caller: Caller, run: Run, /, *args: Any, **keywords: Any) -> Any:
        if run.options.is_shadow:
            return await caller(run, *args, **keywords)
        copies = _capture_result(lambda: copy_inputs(run, args, keywords))
        span_count = len(run.trace.spans)

        async def defer_comparison(result: Result) -> None:
            spans = _select_descendants(run.trace.spans[span_count:], run.options.span)
            await run.state.defer_call(lambda: compare_candidate(run, copies, result, spans))

        try:
            result = await caller(run, *args, **keywords)
        except (StudyError, UsageError):
            raise
        except Exception as error:
            await defer_comparison((None, error))
            raise
        await defer_comparison(_capture_result(lambda: _copy_result(unwrap_outcome(result))))
        return result

    call_for_value = create_caller(primary)
    call_for_outcome = create_caller(primary, keep_outcome=True)

    async def run_with_shadow(run: Run, *args: Any, **keywords: Any) -> Any:
        return await call_primary(call_for_value, run, *args, **keywords)

    vars(run_with_shadow)["outcome_function"] = (
        run_with_shadow,
        partial(call_primary, call_for_outcome),
    )
    return copy_step_metadata(primary, run_with_shadow)


def _copy_result(value: Any) -> Any:
    """Return a copy of `value`, which later steps may change, or `value` if it has no copy."""
    try:
        return copy.deepcopy(value)
    except TypeError:
        return value


def _select_descendants(spans: list[Span], parent: Span | None) -> list[Span]:
    ids = {parent.id if parent else None}
    descendants = []
    for span in spans:
        if span.parent in ids:
            ids.add(span.id)
            descendants.append(span)
    return descendants


def _has_infrastructure_failure(error: Exception | None, spans: list[Span]) -> bool:
    """Return whether `error`, or a call in `spans` that no retry recovered, is such a failure."""
    if error and get_error_status(error) in INFRASTRUCTURE:
        return True
    return find_infrastructure_failure(spans) is not None


def _capture_result(function: Callable[[], Any]) -> Result:
    try:
        return function(), None
    except Exception as error:
        return None, error


def _format_error_status(error: Exception | None) -> str | None:
    return f"({get_error_status(error)})" if error else None


class _NoWorld:
    def _raise_no_world(self, *_: Any) -> NoReturn:
        raise TrialError(
            "no_world",
            "A shadow has no run.world, since it could write there. "
            "Give it one: shadow(..., world=copy.deepcopy).",
        )

    __getattr__ = __setattr__ = __getitem__ = __setitem__ = __iter__ = _raise_no_world
