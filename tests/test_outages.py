"""Infrastructure failures are excluded from the evidence, and stop a study when they persist."""

import asyncio
import json

import pytest
from helpers import asks, make_cases
from stub import get_last_message, make_error, make_reply

from agentlab import ModelUnavailable, Run, TrialError, compare, rubric

pytestmark = pytest.mark.filterwarnings("ignore:Stopped after")


def fail_on(*questions, status=503):
    return lambda request: make_error(status) if get_last_message(request) in questions else "ok"


async def test_an_endpoint_failure_is_excluded_and_only_it_is_retried_by_a_rerun(stub):
    stub.script(fail_on("question 1"))
    model = stub.model(retries=0)
    results = await compare([asks], make_cases(4), model=model)
    assert [trial.passed for trial in results.runs] == [True, None, True, True]
    assert results.runs[1].status == "endpoint_error"
    assert results.summary().loc["asks", "completion"] == 1
    stub.script("ok")
    results = await compare([asks], make_cases(4), model=model)
    assert all(trial.passed for trial in results.runs)
    assert len(stub.requests) == 5


async def test_a_failure_that_the_variant_catches_is_still_excluded(stub):
    async def answer_with_default(run, question):
        try:
            return await run.ask(question)
        except TrialError:
            return "unknown"

    stub.script(make_error(503))
    (trial,) = (
        await compare([answer_with_default], make_cases(), model=stub.model(retries=0))
    ).runs
    assert (trial.status, trial.passed, trial.output) == ("endpoint_error", None, "unknown")


async def test_a_failure_that_the_variant_retries_successfully_is_scored(stub):
    async def retry_once(run, question):
        try:
            return await run.ask(question)
        except TrialError:
            return await run.ask(question)

    stub.script(make_error(503), "ok")
    (trial,) = (await compare([retry_once], make_cases(), model=stub.model(retries=0))).runs
    assert (trial.status, trial.passed) == ("ok", True)


async def test_a_request_that_the_design_made_invalid_counts_against_it(stub):
    stub.script(fail_on("question 1", status=400))
    results = await compare([asks], make_cases(3), model=stub.model())
    assert [trial.passed for trial in results.runs] == [True, False, True]


@pytest.mark.parametrize("status", [503, 402])
async def test_an_outage_returns_the_finished_trials_with_the_cause(stub, status):
    stub.script(*["ok"] * 5, make_error(status, "come back later"))
    results = await compare([asks], make_cases(100), model=stub.model(retries=0), concurrency=1)
    assert sum(trial.passed is True for trial in results.runs) == 5
    assert not any(trial.passed is False for trial in results.runs)
    assert "come back later" in results.stopped
    assert "Run it again" in results.stopped
    assert len(stub.requests) <= 15


@pytest.mark.parametrize("status", [500, 400])
async def test_a_server_that_never_replies_raises_early(stub, status):
    stub.script(make_error(status, "broken"))
    with pytest.raises(ModelUnavailable, match="broken") as raised:
        await compare([asks], make_cases(100), model=stub.model(retries=0), concurrency=1)
    assert len(stub.requests) == 10
    assert raised.value.results.stopped


async def test_a_judge_outage_and_a_grader_exception_are_excluded(stub):
    async def echo(run, question):
        return question

    def grade_by_division(output):
        return 1 / int(output[-1]) > 0

    results = await compare([echo], make_cases(2), model=stub.model(), grade=grade_by_division)
    assert [(t.status, t.passed) for t in results.runs] == [("grader_error", None), ("ok", True)]
    stub.script(make_error(503), json.dumps({"why": "Yes.", "met": True}))
    options = {"model": stub.model(retries=0), "grade": rubric("Is short."), "concurrency": 1}
    results = await compare([echo], make_cases(2), **options)
    assert [(t.status, t.passed) for t in results.runs] == [("grader_error", None), ("ok", True)]


async def test_a_grader_that_always_raises_stops_the_study(stub):
    def grade_missing_key(output):
        return {}["total"]

    options = {"model": stub.model(), "grade": grade_missing_key, "concurrency": 1}
    results = await compare([asks], make_cases(100), **options)
    assert "KeyError: 'total'" in results.stopped
    assert len(stub.requests) == 10


async def test_cancellation_propagates_with_the_partial_results(stub):
    async def cancel_at_third_case(run, question):
        if question == "question 2":
            task.cancel()
            await asyncio.sleep(60)
        return await run.ask(question)

    options = {"model": stub.model(), "concurrency": 1}
    task = asyncio.create_task(compare([cancel_at_third_case], make_cases(5), **options))
    with pytest.raises(asyncio.CancelledError) as raised:
        await task
    assert "2 of 5 trials: it was interrupted" in raised.value.results.stopped


@pytest.mark.slow
async def test_a_kernel_interrupt_assigns_partial_results_and_aborts_queued_cells(stub):
    from jupyter_client.manager import start_new_async_kernel

    stub.script("ok", "ok", make_reply("ok", delay=60))
    manager, client = await start_new_async_kernel()
    try:
        client.execute(
            "from agentlab import Case, Model, compare\n"
            "async def ask(run, question): return await run.ask(question)\n"
            "cases = [Case(id=str(n), input=str(n), expected='ok') for n in range(9)]\n"
            "for name in 'ab':\n"
            f"    model = Model(name, {stub.url!r})\n"
            "    results = await compare([ask], cases, model=model, concurrency=1, progress=False)"
        )
        client.execute("results = None")
        async with asyncio.timeout(120):
            while len(stub.requests) < 3:
                await asyncio.sleep(0.05)
        await manager.interrupt_kernel()
        statuses = []
        while len(statuses) < 2:
            reply = await client.get_shell_msg(timeout=60)
            if reply["msg_type"] == "execute_reply":
                statuses.append(reply["content"]["status"])
        assert statuses == ["error", "aborted"]
        await asyncio.sleep(0.5)  # The kernel also aborts requests that arrive immediately after.
        reply = await client.execute("", user_expressions={"text": "results.stopped"}, reply=True)
        assert "2 of 9 trials: it was interrupted" in str(reply["content"]["user_expressions"])
        assert len(stub.requests) == 3
    finally:
        client.stop_channels()
        await manager.shutdown_kernel(now=True)


async def test_a_standalone_run_raises_the_endpoint_failure(stub):
    stub.script(make_error(503))
    with pytest.raises(TrialError) as raised:
        await Run(stub.model(retries=0)).ask("question")
    assert raised.value.status == "endpoint_error"
