"""However a study is run, it gives the results of a clean run or declines to give a verdict."""

import asyncio
import random

import pytest
from stub import get_last_message, make_error, make_reply

from agentlab import Case, ModelUnavailable, TrialError, compare

pytestmark = pytest.mark.filterwarnings("ignore:Stopped after")
CASES = [Case(id=f"c{index}", input=index, expected="right") for index in range(24)]
CONCLUSIVE = ("better", "worse", "no worse")


async def ask_once(run, index):
    return await run.ask(f"once {index}")


async def ask_twice(run, index):
    draft = await run.ask(f"draft {index}")
    return await run.ask(f"check-{draft} {index}")


async def ask_or_guess(run, index):
    if index % 8 == 0:
        raise KeyError(index)
    try:
        return await run.ask(f"guess {index}")
    except TrialError:
        return "wrong"


def answer_request(request):
    """Reply deterministically: `ask_once` gets half of the cases wrong, and the others none."""
    kind, index = get_last_message(request).split()
    usage = {"prompt_tokens": 50 + int(index), "completion_tokens": len(kind)}
    return make_reply("wrong" if kind == "once" and int(index) % 2 else "right", usage=usage)


def get_outcomes(results):
    return {
        (trial.variant, trial.case): (trial.passed, [call.usage for call in trial.trace.calls])
        for trial in results.runs
        if trial.passed is not None
    }


def get_verdicts(results):
    return results.versus("ask_once")["verdict"].to_dict()


async def run_with_faults(stub, model, generator):
    """Run the study in a random order and concurrency, with random outages and an interrupt."""
    variants = generator.sample([ask_once, ask_twice, ask_or_guess], 3)
    failure_rate = generator.choice([0, 0.05, 0.4])
    outage_start = len(stub.requests) + generator.choice([5, 40, 1000])
    outage_status = generator.choice([402, 429, 503])
    interrupt_at = len(stub.requests) + generator.choice([10, 50, 1000, 1000])
    fault_generator = random.Random(generator.random())
    loop = asyncio.get_running_loop()

    def answer_unreliably(request):
        if len(stub.requests) == interrupt_at:
            loop.call_soon_threadsafe(task.cancel)
        if len(stub.requests) > outage_start:
            return make_error(outage_status, retry_after="0")
        if fault_generator.random() < failure_rate:
            return make_error(500, retry_after="0")
        return answer_request(request)

    stub.script(answer_unreliably)
    options = {
        "concurrency": generator.choice([1, 3, 16]),
        "mode": generator.choice(["record", "record", "fresh"]),
    }
    task = asyncio.create_task(compare(variants, CASES, model=model, recording="shared", **options))
    try:
        return await task
    except (ModelUnavailable, asyncio.CancelledError) as error:
        return getattr(error, "results", None)


@pytest.mark.parametrize("seed", range(8))
async def test_faults_never_change_a_result(stub, seed):
    generator = random.Random(seed)
    model = stub.model(retries=generator.choice([0, 1]))
    variants = [ask_once, ask_twice, ask_or_guess]
    stub.script(answer_request)
    clean = await compare(variants, CASES, model=model, recording="clean")
    assert get_verdicts(clean)["ask_twice"] == "better"

    for _ in range(3):
        results = await run_with_faults(stub, model, generator)
        if results is None:
            continue
        assert get_outcomes(results).items() <= get_outcomes(clean).items()
        for name, verdict in get_verdicts(results).items():
            assert verdict not in CONCLUSIVE or verdict == get_verdicts(clean)[name]

    stub.script(answer_request)
    recovered = await compare(variants, CASES, model=model, recording="shared")
    columns = ["completion", "tokens", "calls"]
    assert recovered.summary()[columns].equals(clean.summary()[columns])
    assert get_verdicts(recovered) == get_verdicts(clean)
