"""Concurrent workflow patterns: parallel sections and voting."""

import asyncio
import copy
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any

from agentlab.errors import TrialError, describe_error
from agentlab.flows.outcomes import unwrap_outcome
from agentlab.flows.snapshots import take_snapshot
from agentlab.flows.step import find_fatal_error, is_run_ending_error
from agentlab.flows.step_calls import Function, create_caller, require_positive
from agentlab.plain import are_equal
from agentlab.run import Run
from agentlab.run.execution import get_first_error
from agentlab.tools.wrappers import get_function_name
from agentlab.trace import Span


async def parallel(run: Run, sections: Mapping[str, Function], given: Any) -> dict[str, Any]:
    """Run `sections` concurrently in `run`, each on a copy of `given`.

    Return the results by section name. One failure cancels the other sections.
    """
    results = await run_concurrently(
        [run_as_step(run, name, work, given) for name, work in sections.items()]
    )
    return dict(zip(sections, results, strict=True))


async def vote(
    run: Run,
    work: Function | Sequence[Function],
    given: Any,
    *,
    n: int = 3,
    judge: Function | None = None,
    key: Callable[[Any], Any] | None = None,
) -> Any:
    """Return the most common result of the voters. A voter that fails abstains.

    Args:
        run: The current run.
        work: One function, which needs a temperature above zero, or a list of functions.
        given: The input, which is copied for each voter.
        n: The number of calls if `work` is one function.
        judge: `judge(given, answers)` selects the result when the voters disagree.
        key: Returns the part of an answer to compare. The earliest voter wins a tie.
    """
    require_positive(n=n)
    voters = [work] * n if callable(work) else list(work)
    answers = list(
        (await collect_votes(run, [(get_function_name(v), v, given) for v in voters])).values()
    )
    return await select_winner(run, given, answers, judge, key)


async def collect_votes(run: Run, voters: list[tuple[str, Function, Any]]) -> dict[int, Any]:
    """Run `voters` (name, function, input) in `run`; return successful results by index."""
    errors: dict[int, Exception] = {}

    async def run_voter(index: int, name: str, function: Function, voter_input: Any) -> Any:
        try:
            return await run_as_step(run, name, function, voter_input)
        except Exception as error:
            if is_run_ending_error(run, error):
                raise
            errors[index] = error

    results = await run_concurrently(
        [run_voter(index, *voter) for index, voter in enumerate(voters)]
    )
    if len(errors) == len(voters):
        cause = describe_error(errors[0]) if errors else "there are no voters"
        raise TrialError("no_votes", f"Nobody voted. The first cause: {cause}")
    return {index: result for index, result in enumerate(results) if index not in errors}


async def select_winner(
    run: Run, task: Any, answers: list[Any], judge: Function | None, key: Function | None
) -> Any:
    """Return the most common of `answers` by `key`, or the choice of `judge` if they differ.

    `judge` runs as a step of `run`, and receives `task` and `answers`.
    """
    counts = count_agreements(answers, key)
    if judge and counts[0] < len(answers):
        return await run_as_step(run, "judge", judge, task, answers)
    winner = answers[counts.index(max(counts))]
    with run.step(Span("step", "count", input=take_snapshot(run, answers))) as step_run:
        assert step_run.options.span
        step_run.options.span.output = take_snapshot(run, winner)
    return winner


def count_agreements(answers: list[Any], key: Function | None) -> list[int]:
    """Return, for each of `answers`, the number of answers that are equal to it by `key`."""
    compared = [key(answer) if key else answer for answer in answers]
    return [sum(are_equal(answer, other) for other in compared) for answer in compared]


async def run_as_step(run: Run, name: str, function: Function, *inputs: Any) -> Any:
    """Call `function` on a copy of `inputs`, as the step `name` of `run`."""
    with run.step(Span("step", name, input=take_snapshot(run, inputs[0]))) as step_run:
        assert step_run.options.span
        value = unwrap_outcome(
            await create_caller(function)(step_run, *copy.deepcopy(inputs)), step_run.options.span
        )
        step_run.options.span.output = take_snapshot(run, value)
    return value


async def run_concurrently(coroutines: list[Coroutine[Any, Any, Any]]) -> list[Any]:
    """Run `coroutines` concurrently. The first error cancels the others and is raised."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as errors:
        raise find_fatal_error(errors) or get_first_error(errors) from None
    return [task.result() for task in tasks]
