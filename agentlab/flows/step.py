"""A step wrapper that adds a timeout, retries, a fallback, a follow-up and a budget."""

import copy
from collections.abc import Iterable
from functools import partial
from itertools import chain
from typing import Any

from agentlab.errors import StudyError, TrialError, UsageError
from agentlab.flows.outcomes import Outcome, unwrap_outcome
from agentlab.flows.snapshots import take_snapshot
from agentlab.flows.step_calls import (
    Caller,
    Function,
    copy_step_metadata,
    create_caller,
    enforce_timeout,
    is_step_open,
    open_named_step,
    require_positive,
)
from agentlab.run import Run
from agentlab.run.budget import Budget
from agentlab.run.context import limit_run
from agentlab.run.execution import run_within_budget
from agentlab.statuses import ENDS_RUN
from agentlab.tools.wrappers import get_function_name
from agentlab.trace import Span

_NO_FALLBACK: Any = object()


def step(
    function: Function | None = None,
    /,
    *,
    timeout: float | None = None,
    retries: int = 0,
    simpler: Function | None = None,
    fallback: Any = _NO_FALLBACK,
    follow_up: Function | None = None,
    min_confidence: float = 0.5,
    budget: Budget | None = None,
) -> Any:
    """Return a wrapped step, to call as `await f(run, ...)` inside or outside a flow.

    Args:
        function: The step. If it is omitted, the result is a decorator.
        timeout: The time limit of each attempt, in seconds.
        retries: The number of retries after an error, a timeout or a `failure`: 0, 1 or 2. An
            attempt that called a tool which is not safe to repeat is never retried.
        simpler: Replaces `function` in the last retry.
        fallback: A function with the same parameters, or a value, used if all attempts fail.
        follow_up: For a partial or low-confidence result, a person is asked its question, and
            `follow_up(value, answer)` returns the result.
        min_confidence: The confidence below which a success gets a follow-up.
        budget: The limits of all attempts together. Usage also counts toward the run's budget.
    """
    options = {name: value for name, value in locals().items() if name != "function"}
    if function is None:
        return partial(step, **options)
    require_positive(timeout=timeout)
    if retries not in (0, 1, 2):
        raise ValueError(f"retries is 0, 1 or 2, not {retries!r}. After that, use a fallback.")
    if simpler and not retries:
        raise ValueError("simpler is used in the last retry, so it needs retries=1 or 2.")
    name = get_function_name(function)
    attempt_callers = [create_caller(function, keep_outcome=True)] * retries
    attempt_callers.append(create_caller(simpler or function, keep_outcome=True))
    call_follow_up = create_caller(follow_up) if follow_up else None
    call_fallback = create_caller(fallback, keep_outcome=True) if callable(fallback) else None
    has_fallback = fallback is not _NO_FALLBACK

    async def run_attempt(run: Run, call: Caller, args: Any, keywords: Any) -> Any:
        if timeout is None:
            return await call(run, *args, **keywords)
        async with enforce_timeout(run, timeout, lambda: f"{name} took over {timeout:g} s.") as run:
            return await call(run, *args, **keywords)

    async def run_with_retries(run: Run, arguments: Iterable[Any]) -> Any:
        for attempt_index, (call, call_arguments) in enumerate(
            zip(attempt_callers, arguments, strict=True)
        ):
            span = Span("step", "attempt", retries=attempt_index)
            try:
                with run.step(span) as step_run:
                    result = await run_attempt(step_run, call, *call_arguments)
                    span.outcome = result.status if isinstance(result, Outcome) else "success"
                    if span.outcome == "failure":
                        raise TrialError("step_failed", f"{name}: {result.reason}")
                    return result
            except Exception as error:
                if isinstance(error, ExceptionGroup) and (fatal := find_fatal_error(error)):
                    raise fatal from None
                if attempt_index == retries or is_run_ending_error(run, error):
                    raise
                if write_names := [
                    s.name for s in run.trace.iter_descendants(span) if _may_have_written(s)
                ]:
                    span.notes.append(f"Not retried, since {write_names[0]} is not safe to repeat.")
                    raise

    async def run_with_budget(run: Run, arguments: Iterable[Any]) -> Any:
        if budget is None:
            return await run_with_retries(run, arguments)
        run = limit_run(run, budget, name)
        with run.state.use_clock():
            return await run_within_budget(run, partial(run_with_retries, run, arguments))

    async def get_outcome(run: Run, *args: Any, **keywords: Any) -> Any:
        # An attempt may change its arguments. The first copy is made here, so that no fallback
        # hides that they cannot be copied.
        call_arguments = (args, keywords)
        first_arguments = (
            _copy_arguments(call_arguments, name) if retries or call_fallback else call_arguments
        )
        arguments = chain(
            [first_arguments], (_copy_arguments(call_arguments, name) for _ in range(retries))
        )
        with open_named_step(run, name, *args) as run:
            assert run.options.span
            try:
                result = await run_with_budget(run, arguments)
            except Exception as error:
                if not has_fallback or is_run_ending_error(run, error):
                    raise
                with run.step("fallback") as step_run:
                    if call_fallback:
                        result = await call_fallback(step_run, *args, **keywords)
                    else:
                        result = copy.deepcopy(fallback)
            if (
                call_follow_up
                and isinstance(result, Outcome)
                and _needs_follow_up(result, min_confidence)
            ):
                with run.step("follow-up") as step_run:
                    question = result.question or "Can you tell me more?"
                    answer = await step_run.human(question, topic=name)
                    result = await call_follow_up(step_run, result.value, answer)
            run.options.span.output = take_snapshot(run, unwrap_outcome(result, run.options.span))
        return result

    async def run_step(run: Run, *args: Any, **keywords: Any) -> Any:
        result = await get_outcome(run, *args, **keywords)
        if is_step_open(run, name):  # The enclosing flow unwraps the outcome.
            return result
        return unwrap_outcome(result)

    vars(run_step)["outcome_function"] = (run_step, get_outcome)
    alternatives = [alternative for alternative in (simpler, follow_up) if alternative]
    if has_fallback:
        alternatives.append(fallback)
    vars(run_step)["alternative_steps"] = alternatives
    return copy_step_metadata(function, run_step, *options.values())


def _copy_arguments(arguments: Any, name: str) -> Any:
    try:
        return copy.deepcopy(arguments)
    except TypeError as error:
        raise TypeError(
            f"Each attempt at {name} needs a copy of its arguments ({error}). "
            "Keep connections in run.world, not in the state."
        ) from None


def _needs_follow_up(result: Outcome[Any], min_confidence: float) -> bool:
    return result.status == "partial" or (
        result.status == "success" and result.confidence < min_confidence
    )


def is_run_ending_error(run: Run, error: Exception) -> bool:
    """Return whether `error` is fatal or `run` has reached a budget limit."""
    return find_fatal_error(error) is not None or run.meter.reached is not None


def find_fatal_error(error: Exception) -> Exception | None:
    """Return the error that no retry, fallback or vote may absorb: `error`, or one in its group."""
    if isinstance(error, ExceptionGroup):
        fatal_errors = [fatal for part in error.exceptions if (fatal := find_fatal_error(part))]
        return min(fatal_errors, key=lambda fatal: isinstance(fatal, TrialError), default=None)
    is_final = isinstance(error, TrialError) and error.status in ENDS_RUN
    return error if is_final or isinstance(error, StudyError | UsageError) else None


def _may_have_written(span: Span) -> bool:
    return not span.repeatable and span.status != "declined"
