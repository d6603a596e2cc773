"""A real Dask cluster of two worker processes on loopback."""

import asyncio
import json
import os
import sys
import threading
from pathlib import Path

import cloudpickle
import pytest
from distributed import Client, LocalCluster
from helpers import make_cases, write_notebook
from pandas.testing import assert_frame_equal
from pydantic import BaseModel
from stub import get_last_message, make_error, make_reply

from agentlab import (
    Budget,
    Case,
    Model,
    ModelUnavailable,
    Price,
    ReplayMiss,
    StudyError,
    Tools,
    compare,
)
from agentlab.cli import main

pytestmark = pytest.mark.slow
cloudpickle.register_pickle_by_value(sys.modules[__name__])
TIMING_FIELDS = {"at", "ended", "seconds", "waited", "loop_delay"}
KEY = "sk-secret-0123456789"


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        yield client


class Echo(BaseModel):
    text: str


async def ask_twice(run, question):
    first, _ = await asyncio.gather(run.ask(question, Echo), run.ask("and?"))
    return first.text


async def asks(run, question):
    return await run.ask(question)


def read_rows(directory):
    lines = [line for path in Path(directory).rglob("*.jsonl") for line in path.open()]
    untimed_rows = [
        {k: v for k, v in json.loads(line).items() if k not in TIMING_FIELDS} for line in lines
    ]
    return sorted(json.dumps(row) for row in untimed_rows if row.get("kind") != "trial")


async def test_results_and_recording_equal_a_local_run(stub, client):
    async def prepare_context(run):
        return await run.ask("set up")

    async def ask_after_setup(run, question):
        await run.shared(prepare_context)
        return await run.using(small).ask(question)

    small = stub.model("small", price=Price(input=2, output=2))
    stub.script(
        lambda r: (
            make_error(400)
            if (r["model"], get_last_message(r)) == ("small", "question 3")
            else {"text": "ok"}
        )
    )
    study = {"model": stub.model(price=Price(input=1, output=1)), "repeats": 2}
    local = await compare([ask_twice, ask_after_setup], make_cases(6), recording="local", **study)
    request_count = len(stub.requests)
    remote = await compare(
        [ask_twice, ask_after_setup], make_cases(6), recording="remote", executor=client, **study
    )
    assert_frame_equal(remote.trials.drop(columns="latency"), local.trials.drop(columns="latency"))
    assert read_rows("remote") == read_rows("local") and len(stub.requests) == 2 * request_count
    assert (remote.spent.tokens, remote.label) == (local.spent.tokens, local.label)
    for executor in (client, None):
        options = study | {"recording": "remote", "mode": "replay", "executor": executor}
        replayed = await compare([ask_twice], make_cases(6), **options)
        assert replayed.trials.latency.equals(remote.only("ask_twice").trials.latency)
    assert len(stub.requests) == 2 * request_count


async def test_workers_agree_on_a_setups_random_draws(stub, client):
    async def prepare_context(run):
        return await run.ask(f"set up {(await run.random()).random()}")

    async def ask_after_setup(run, question):
        return await run.ask(question + await run.shared(prepare_context))

    stub.script(lambda request: get_last_message(request)[-9:])
    await compare([ask_after_setup], make_cases(4), model=stub.model(), executor=client)
    await compare([ask_after_setup], make_cases(4), model=stub.model(), mode="replay")
    assert len(stub.requests) == 5


async def test_workers_adopt_the_rows_of_a_renamed_variant(stub, client):
    for names in ("ab", "cd"):
        await compare(
            dict.fromkeys(names, asks), make_cases(2), model=stub.model(), executor=client
        )
    assert len(stub.requests) == 4


async def test_models_that_variants_make_keep_their_own_keys(stub, client):
    url = stub.url

    async def ask_with_own_key(run, question):
        return await run.using(Model("m", url, question)).ask(question)

    await compare([ask_with_own_key], make_cases(2), model=stub.model(), executor=client)
    assert {h["authorization"] for h in stub.headers} == {"Bearer question 0", "Bearer question 1"}


async def test_both_workers_run_trials_without_the_api_key(stub, client):
    async def report_process(run, question):
        await run.ask(question)
        return os.getpid(), run.model._address.key

    results = await compare(
        [report_process], make_cases(4), model=stub.model(api_key=KEY), executor=client
    )
    pids, keys = map(set, zip(*results.trials.output, strict=True))
    assert len(pids - {os.getpid()}) == 2 and keys == {""}
    assert stub.headers[0]["authorization"] == f"Bearer {KEY}"


async def test_caps_and_the_rate_limit_hold_across_workers(stub, client):
    model = stub.model(requests_per_minute=600)
    options = {"max_tokens": 1000, "concurrency": 4, "executor": client, "recording": "rec"}
    with pytest.warns(UserWarning, match="max_tokens=1000"):
        results = await compare([asks], make_cases(40), model=model, **options)
    assert 10 <= len(stub.requests) <= 13
    assert stub.times[-1] - stub.times[0] > 0.08 * (len(stub.times) - 1)
    assert (
        results.trials.input_tokens.sum()
        == 90 * len(stub.requests)
        == 90 * (len(read_rows("rec")) - 1)
    )


async def test_a_trials_budget_and_a_judge_apply_on_workers(stub, client):
    async def grade_with_judge(judge):
        return await judge.ask("fair?") == "ok"

    stub.script(lambda r: make_reply("ok", delay=3 * (get_last_message(r) == "question 1")))
    options = {"budget": Budget(seconds=1), "executor": client, "grade": grade_with_judge}
    results = await compare([asks], make_cases(2), model=stub.model(), **options)
    assert results.trials.status.tolist() == ["ok", "timeout"]
    assert results.trials.judge_tokens.tolist() == [100, 0]


async def test_errors_of_the_study_are_raised_in_the_driver(stub, client):
    with pytest.raises(ReplayMiss, match="variant 'asks'"):
        await compare([asks], make_cases(3), model=stub.model(), executor=client, mode="replay")
    stub.script(make_error(401))
    with pytest.raises(ModelUnavailable):
        await compare([asks], make_cases(3), model=stub.model(), executor=client)
    lock = threading.Lock()
    with pytest.raises(TypeError, match="go to the workers"):
        await compare([lambda run, _: lock], make_cases(), model=stub.model(), executor=client)


async def test_killed_worker_causes_no_lost_or_double_billed_trial(stub, client):
    async def ask_in_steps(run, question):
        now = await run.now()
        return [await run.ask(f"{question} {now} {step}") for step in range(3)][-1]

    killed_pid = next(iter(client.run(os.getpid).values()))

    def answer(request):
        if len(stub.requests) == 30:
            os.kill(killed_pid, 9)
        return make_reply("ok", delay=0.05)

    stub.script(answer)
    results = await compare([ask_in_steps], make_cases(30), model=stub.model(), executor=client)
    assert killed_pid not in client.run(os.getpid).values()
    assert results.trials.case.tolist() == [f"c{n}" for n in range(30)]
    assert results.trials.passed.all() and (results.trials.calls == 3).all()
    assert len(stub.requests) == results.spent.calls == 90
    replayed = await compare([ask_in_steps], make_cases(30), model=stub.model(), mode="replay")
    assert replayed.trials.equals(results.trials)


async def test_a_restarted_trial_repeats_its_idempotency_key(stub, client):
    log_path = Path("keys.txt").resolve()

    async def refund_once(run, _):
        def refund(idempotency_key: str) -> str:
            is_first_attempt = not log_path.exists()
            with log_path.open("a") as file:
                print(idempotency_key, file=file)
            if is_first_attempt:
                os._exit(1)
            return "ok"

        return (await Tools(refund).call(run, "refund", {})).data

    await compare([refund_once], make_cases(), model=stub.model(), executor=client)
    first_key, second_key = log_path.read_text().split()
    assert first_key == second_key


async def test_a_closed_client_raises_a_study_error(stub, client):
    second_client = Client(client.scheduler.address, set_as_default=False)
    stub.script(lambda _: second_client.close() or "ok", "ok")
    with pytest.raises(StudyError, match="cluster was lost"):
        await compare([asks], make_cases(20), model=stub.model(), executor=second_client)


def test_variants_from_a_notebook_run_on_an_asynchronous_client(stub):
    path = write_notebook(
        "study.ipynb",
        """
        from distributed import Client
        from pydantic import BaseModel
        from agentlab import Case, Model, compare

        class Sum(BaseModel):
            a: int

        async def typed(run, question):
            return (await run.ask(question, Sum)).a
        """,
        f"""
        options = dict(n_workers=1, host="127.0.0.1", dashboard_address=None, asynchronous=True)
        async with Client(**options) as client:
            model, cases = Model("m", "{stub.url}"), [Case(id="a", input="?", expected=2)]
            results = await compare([typed], cases, model=model, executor=client)
        assert results.trials.passed.all(), results.trials.error
        """,
    )
    stub.script({"a": 2})
    assert main(["run", path]) == 0


async def test_conversations_on_workers_equal_local_ones(stub, client):
    async def converse(run, message):
        while message is not None:
            message = await run.reply_to_user(await run.ask(message))

    cases = [
        Case(id="a", input="Hi", user_turns=["More"]),
        Case(id="b", input="Hi", user_instructions="Talk.", max_turns=3),
    ]
    options = {"model": stub.model(), "user_model": stub.model("user")}
    remote = await compare([converse], cases, recording="remote", executor=client, **options)
    local = await compare([converse], cases, recording="local", **options)
    for results in remote, local:
        columns = results.trials[["calls", "turn_count", "user_tokens"]]
        assert columns.to_numpy().tolist() == [[2, 2, 0], [3, 3, 200]]
        assert results.spent.calls == 7
    assert read_rows("remote") == read_rows("local")
