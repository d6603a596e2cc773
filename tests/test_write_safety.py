"""Each requested write executes exactly once, in order, and within its own trial."""

import asyncio
import json
import threading
from pathlib import Path

import pytest
from helpers import add, make_agent, make_cases, run_single_trial
from pydantic import SecretStr
from stub import make_reply, make_tool_call

from agentlab import (
    JournalMismatch,
    Model,
    Run,
    Tools,
    compare,
    plan_execute,
    react,
    start,
    tool,
    workspace,
)
from agentlab.tools import ToolCall

LOCAL = Model("local")


async def start_job(variant, model=LOCAL, job_input=1):
    return await start(variant, job_input, model=model, journal="job.jsonl")


def create_setter(values, **options):
    def set_value(value: str) -> str:
        values.append(value)
        return value

    return tool(set_value, **({"risk": "write"} | options))


@pytest.mark.parametrize("is_interrupted", [False, True])
async def test_restart_waits_for_the_write_in_progress(is_interrupted):
    started = threading.Event()
    released = threading.Event()
    payments = []

    def pay():
        started.set()
        released.wait(30)
        payments.append(1)

    async def variant(run, _):
        return (await Tools(pay).call(run, "pay")).success

    first = asyncio.create_task(start_job(variant))
    await asyncio.to_thread(started.wait, 30)
    if is_interrupted:
        first.cancel()
        await asyncio.wait([first])
    second = asyncio.create_task(start_job(variant))
    await asyncio.sleep(0.1)
    assert not second.done()
    released.set()
    job = await second
    if is_interrupted:
        await job.answer(bool(payments))
    await asyncio.wait([first])
    assert (job.output, payments) == (True, [1])


async def test_resume_skips_a_finished_tool_that_takes_the_run(stub):
    emails = []
    keys = []

    def charge(idempotency_key: str):
        keys.append(idempotency_key)

    async def send_email(run) -> str:
        emails.append(await run.ask("Draft it."))
        await Tools(charge).call(run, "charge")
        return emails[-1]

    async def notify(run) -> str:
        return (await Tools(send_email).call(run, "send_email")).data

    async def variant(run, _):
        sent = await Tools(notify).call(run, "notify")
        await run.human("Continue?")
        await Tools(charge).call(run, "charge")
        return [sent.data, await run.ask("Draft it.")]

    stub.script("first", "second")
    original = await start_job(variant, stub.model())
    job = await start_job(variant, stub.model())
    assert [(span.name, span.parent, span.usage) for span in job.trace.spans] == [
        (span.name, span.parent, span.usage) for span in original.trace.spans
    ]
    await job.answer("yes")
    assert (await start_job(variant, stub.model())).output == job.output == ["first", "second"]
    assert (emails, len(keys), len(set(keys)), len(stub.requests)) == (["first"], 2, 2, 2)


async def test_resume_inside_an_undeclared_tool_warns():
    async def ask_size(run) -> str:
        return await run.human("Size?")

    async def variant(run, _):
        return (await Tools(ask_size).call(run, "ask_size")).data

    await start_job(variant)
    with pytest.warns(UserWarning, match="risk"):
        job = await start_job(variant)
    assert (await job.answer("M")).output == "M"


@pytest.mark.parametrize("is_concurrent", [False, True])
async def test_two_answers_to_one_question_approve_one_call(is_concurrent):
    values = []
    tools = Tools(create_setter(values, confirm=True))

    async def variant(run, _):
        await asyncio.gather(*(tools.call(run, "set_value", {"value": v}) for v in "AB"))

    job = await start_job(variant)
    first = job.answer(True)
    second = job.answer(True)
    if is_concurrent:
        first = asyncio.create_task(first)
        second = asyncio.create_task(second)
    await first
    with pytest.raises(ValueError, match="no open question"):
        await second
    assert (len(values), job.status) == (1, "waiting")
    await job.close()


async def test_journal_distinguishes_instances_of_a_plain_class():
    class Order:
        def __init__(self, number):
            self.number = number

    async def variant(run, order):
        return order.number

    for _ in range(2):
        assert (await start_job(variant, job_input=Order(1))).output == 1
    with pytest.raises(JournalMismatch):
        await start_job(variant, job_input=Order(2))


@pytest.mark.parametrize(
    ("turns", "expected"),
    [("A B A", "ABA"), ("A A", "A"), ("A + A", "A"), ("AB AB", "AB"), ("ABA", "ABA")],
)
async def test_only_a_repetition_of_the_latest_writes_is_rejected(stub, turns, expected):
    def create_call(value, index):
        if value == "+":
            return make_tool_call("add", {"a": 1, "b": 2})
        return make_tool_call("set_value", {"value": value}, id=f"c{index}")

    values = []
    replies = [[create_call(v, i) for i, v in enumerate(turn)] for turn in turns.split()]
    stub.script(*(make_reply(None, tool_calls=calls) for calls in replies), "ok")
    await react(Run(stub.model()), "Set it.", Tools(create_setter(values), add))
    assert "".join(values) == expected


async def test_new_plan_does_not_repeat_the_writes_of_the_failed_plan(stub):
    def check_stock():
        raise RuntimeError("unavailable")

    values = []
    steps = [{"tool": "set_value", "arguments": {"value": value}} for value in "AB"]
    plans = [[*steps, {"tool": "check_stock"}], steps, []]
    stub.script(*(json.dumps({"steps": plan}) for plan in plans), "ok")
    await plan_execute(Run(stub.model()), "Set it.", Tools(create_setter(values), check_stock))
    assert values == ["A", "B"]


async def test_writes_with_different_secrets_are_different_calls():
    keys = []

    def set_password(password: SecretStr, idempotency_key: str):
        keys.append(idempotency_key)
        if len(keys) == 1:
            raise ConnectionError

    calls = [ToolCall("set_password", json.dumps({"password": value})) for value in "abcc"]
    results = await Tools(tool(set_password, retries=0)).execute_model_calls(Run(LOCAL), calls, "")
    assert [result.status for result in results] == ["tool_error", "ok", "ok", "repeated"]
    assert len(set(keys)) == 3


@pytest.mark.parametrize("loop", [react, plan_execute])
async def test_tools_without_a_declared_risk_run_in_order(stub, loop):
    events = []

    async def work(name: str):
        events.append(name)
        await asyncio.sleep(0.01)
        events.append(name)

    reply = make_reply(
        None, tool_calls=[make_tool_call("work", {"name": name}, id=name) for name in "ab"]
    )
    if loop is plan_execute:
        reply = json.dumps({"steps": [{"tool": "work", "arguments": {"name": n}} for n in "ab"]})
    stub.script(reply, "ok")
    await run_single_trial(make_agent(work, loop=loop), stub.model())
    assert events == list("aabb")


@pytest.mark.parametrize("is_created_in_trial", [False, True])
async def test_trials_do_not_see_the_files_of_other_trials(is_created_in_trial):
    Path("space").mkdir()
    Path("space/notes").write_text("original")
    shared_tools = workspace("space")

    async def edit_files(run, text):
        tools = workspace("space") if is_created_in_trial else shared_tools
        calls = [
            ("list_files", {}),
            ("read_file", {"path": "notes"}),
            ("create_file", {"path": "new/a", "text": text}),
            ("replace_file", {"path": "notes", "text": text}),
            ("list_files", {}),
            ("read_file", {"path": "new/a"}),
            ("read_file", {"path": "notes"}),
        ]
        outputs = [(await tools.call(run, *arguments)).data for arguments in calls]
        messages = ["Created new/a.", "Replaced notes."]
        assert outputs == [["notes"], "original", *messages, ["new/", "notes"], text, text]
        return "ok"

    for concurrency in (1, 3):
        trial_cases = make_cases(3, answers=[True])
        results = await compare([edit_files], trial_cases, model=LOCAL, concurrency=concurrency)
        assert list(results.trials.passed) == [True] * 3
    assert Path("space/new/a").exists() == is_created_in_trial
