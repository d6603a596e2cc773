"""Every call is billed to its trial, and limits hold however a call is made."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import asks, make_cases, run_single_trial
from stub import make_reply

from agentlab import Budget, Price, Run, TrialError, UsageError, compare

pytestmark = pytest.mark.filterwarnings("ignore:Stopped after")
PRICE = Price(input=1000, output=1000)  # $0.10 for the stub's 100 tokens


@pytest.mark.parametrize("location", ["inside", "outside", "thread", "executor"])
async def test_a_standalone_run_in_a_variant_is_billed_and_recorded(stub, location):
    model = stub.model(price=PRICE)
    outer_run = Run(model)

    def ask_synchronously(question):
        return asyncio.run(Run(model).ask(question))

    async def use_own_run(run, question):
        if location == "thread":
            return await asyncio.to_thread(ask_synchronously, question)
        if location == "executor":
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(None, ask_synchronously, question)
        return await (Run(model) if location == "inside" else outer_run).ask(question)

    for _ in range(2):
        trial = await run_single_trial(use_own_run, model)
        assert (trial.passed, trial.calls, trial.cost) == (True, 1, pytest.approx(0.1))
    assert len(stub.requests) == 1


async def test_a_standalone_run_in_an_untracked_thread_is_rejected(stub):
    model = stub.model()

    def ask_in_pool(run, question):
        with ThreadPoolExecutor(1) as executor:
            return executor.submit(lambda: asyncio.run(Run(model).ask(question))).result()

    with pytest.raises(UsageError, match="to_thread"):
        await run_single_trial(ask_in_pool, model)
    assert not stub.requests


@pytest.mark.parametrize("requests_per_minute", [None, 600])
async def test_max_cost_holds_at_any_concurrency(stub, requests_per_minute):
    model = stub.model(price=PRICE, requests_per_minute=requests_per_minute)

    async def ask_long_question(run, question):
        return await run.ask(f"{question} {'word ' * 70}")

    options = {"model": model, "max_cost": 0.42, "concurrency": 50}
    results = await compare([ask_long_question], make_cases(50), **options)
    assert len(stub.requests) == 5
    assert results.spent.cost == pytest.approx(0.5)
    assert "max_cost" in results.stopped


async def test_a_standalone_run_enforces_explicit_seconds(stub):
    stub.script(make_reply("ok", delay=30))
    run = Run(stub.model(), Budget(seconds=0.2))
    for _ in range(2):
        with pytest.raises(TrialError, match=r"Budget\(seconds=0.2\)") as raised:
            await run.ask("question")
        assert raised.value.status == "timeout"
    assert len(stub.requests) <= 1


@pytest.mark.parametrize(
    ("budget", "expected"), [(None, 25_000), (Budget(call_output_tokens=5_000), 5_000)]
)
async def test_max_tokens_overrides_only_the_default_output_limit(stub, budget, expected):
    await run_single_trial(asks, stub.model(max_tokens=25_000), budget=budget)
    assert stub.requests[0]["max_tokens"] == expected


async def test_a_world_made_from_its_case_is_isolated(stub):
    async def decrement_stock(run, _):
        run.world["pens"] -= 1
        return run.world["pens"]

    case_data = [{"id": "a", "input": {"pens": 5}}]
    options = {"model": stub.model(), "world": lambda case: case.input, "repeats": 3}
    results = await compare([decrement_stock], case_data, **options)
    assert [trial.output for trial in results.runs] == [4, 4, 4]
