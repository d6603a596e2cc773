"""A misuse of the API raises one short error that names the fix, and is never scored."""

import asyncio

import pytest
from helpers import asks, make_cases, run_single_trial

from agentlab import UsageError, compare, grid


async def take_input_only(question):
    return "ok"


async def take_swapped_parameters(question, run):
    return "ok"


async def compare_unawaited_call(run, question):
    answer = run.ask(question)
    return answer == "ok"


async def format_unawaited_call(run, question):
    return f"It is {run.ask(question)}"


async def strip_unawaited_call(run, question):
    return run.ask(question).strip()


async def compare_unawaited_helper(run, question):
    answer = asks(run, question)
    return answer == "ok"


@pytest.mark.parametrize(
    ("variant", "fix"),
    [
        (take_input_only, r"f\(run, input\)"),
        (take_swapped_parameters, r"f\(run, input\)"),
        (compare_unawaited_call, r"await run\.ask"),
        (format_unawaited_call, r"await run\.ask"),
        (strip_unawaited_call, r"await run\.ask"),
        (compare_unawaited_helper, "await asks"),
    ],
)
async def test_a_misuse_stops_the_comparison_before_any_call(stub, variant, fix):
    with pytest.raises(UsageError, match=f"{variant.__name__}.*{fix}"):
        await compare([asks, variant], make_cases(20), model=stub.model())
    assert not stub.requests


def test_a_grid_checks_its_variant():
    async def take_swapped_with_axis(question, run, size):
        return "ok"

    with pytest.raises(UsageError):
        grid(take_swapped_with_axis, size=[1, 2])


async def return_coroutine(run, question):
    return run.ask(question)


async def await_only_first(run, question):
    calls = [run.ask(question) for _ in range(2)]
    answer = await calls[0]
    calls[1].close()
    return answer


async def leave_background_task(run, question):
    answer = await run.ask(question)
    background = asyncio.create_task(run.ask("unused"))
    return background and answer


async def gather_helper(run, question):
    call = asks(run, question)
    return (await asyncio.gather(call))[0]


@pytest.mark.parametrize(
    "variant", [return_coroutine, await_only_first, leave_background_task, gather_helper]
)
async def test_a_deferred_await_is_valid(stub, variant):
    assert (await run_single_trial(variant, stub.model())).passed
