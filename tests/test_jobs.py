import asyncio
import signal
import subprocess
import sys
from pathlib import Path
from typing import Literal

import pytest
from helpers import Sum, add, run_single_trial
from pydantic import BaseModel, Field, SecretStr
from stub import get_last_message, make_error, make_reply, make_tool_reply

from agentlab import Budget, JournalMismatch, Model, Run, StudyError, Tools, react, start, tool
from agentlab.views.job import JobView

LOCAL = Model("local")


async def start_job(variant, model=LOCAL, job_input="refund 7", **options):
    return await start(variant, job_input, model=model, journal="jobs/a.jsonl", **options)


@pytest.fixture
def refunded_orders():
    return []


@pytest.fixture
def tools(refunded_orders):
    def refund(order: int) -> Sum:
        refunded_orders.append(order)
        return Sum(a=order, b=len(refunded_orders))

    return Tools(tool(refund, confirm=True), add)


async def test_a_case_scripts_typed_answers(stub):
    async def asks(run, _):
        return [await run.human("How many?", int), await run.human("Which?", Sum, topic="sum")]

    expected = [3, {"a": 1, "b": 2}]
    for answers in (["3", expected[1]], {"question": 3, "sum": expected[1]}):
        assert (
            await run_single_trial(asks, stub.model(), expected, case={"answers": answers})
        ).passed
    row = await run_single_trial(asks, stub.model(), case={"answers": [3]})
    assert row.status == "needs_input" and "Which?" in row.error


async def test_a_callback_can_answer_questions():
    assert await Run(LOCAL, human=lambda asked: len(str(asked))).human("Size?", int) == 5


async def test_a_paused_job_resumes_without_paying_or_acting_again(stub, tools, refunded_orders):
    async def support(run, task):
        return await react(run, task, tools)

    stub.script(
        make_tool_reply("refund", {"order": 7}), make_tool_reply("refund", {"order": 8}), "done"
    )
    job = await start_job(support, stub.model())
    assert (job.status, job.question.text, refunded_orders) == (
        "waiting",
        'Allow refund({"order": 7})?',
        [],
    )
    await job.answer(True)
    job = await start_job(support, stub.model())
    assert '{"order": 8}' in job.question.text and (refunded_orders, len(stub.requests)) == ([7], 2)
    await job.answer("no")
    assert (job.status, job.output) == ("ok", "done") and "refused" in get_last_message(
        stub.requests[2]
    )
    again = await start_job(support, stub.model())
    assert (again.output, refunded_orders, len(stub.requests)) == ("done", [7], 3)
    assert Path("jobs/a.jsonl").stat().st_mode & 0o077 == 0


async def test_an_invalid_answer_leaves_the_question_open_and_waiting_is_not_timed():
    async def asks(run, _):
        async with asyncio.timeout(0.1):
            return await run.human("Size?", Literal["S", "M"])

    job = await start_job(asks, budget=Budget(seconds=0.2))
    with pytest.raises(ValueError, match="'S' or 'M'"):
        await job.answer("XL")
    await asyncio.sleep(0.3)
    assert (await job.answer("M")).output == "M"
    with pytest.raises(ValueError, match="no open question"):
        await job.answer("M")


async def test_a_stored_result_is_restored_with_its_type(tools):
    async def variant(run, _):
        result = await tools.call(run, "refund", {"order": 7})
        await run.human("Go on?")
        return result.data

    await (await start_job(variant)).answer(True)
    assert (await (await start_job(variant)).answer("yes")).output == Sum(a=7, b=1)


def make_refund_variant(tools, *orders, end=True):
    async def variant(run, _):
        for order in orders:
            try:
                await tools.call(run, "refund", {"order": order})
            except Exception:
                await tools["refund"](0)
        return end or await run.human("Go on?")

    return variant


@pytest.mark.parametrize("orders", [(8,), (8, 7), (7, 8), ()])
@pytest.mark.parametrize("end", [True, False])
async def test_changed_code_is_refused_before_anything_is_done(tools, refunded_orders, orders, end):
    job = await (await start_job(make_refund_variant(tools, 7, end=end))).answer(True)
    await job.close()
    before = Path("jobs/a.jsonl").read_bytes()
    unguarded = Tools(tool(tools["refund"], confirm=len(orders) == 2))
    with pytest.raises(JournalMismatch, match="Nothing was done"):
        await start_job(make_refund_variant(unguarded, *orders, end=end))
    assert refunded_orders == [7] and Path("jobs/a.jsonl").read_bytes() == before
    assert (await start_job(make_refund_variant(tools, 7, end=end))).status == (
        "ok" if end else "waiting"
    )


async def test_another_input_or_another_kind_of_file_is_refused(tools):
    await (await start_job(make_refund_variant(tools))).close()
    with pytest.raises(JournalMismatch, match="another input"):
        await start_job(make_refund_variant(tools), job_input="refund 8")
    for text in ("my notes", "my notes\n", '{"format": 1}\n'):
        Path("jobs/a.jsonl").write_text(text)
        with pytest.raises(StudyError):
            await start_job(make_refund_variant(tools))
        assert Path("jobs/a.jsonl").read_text() == text


async def test_parallel_branches_resume(stub, tools, refunded_orders):
    async def variant(run, _):
        async def chain():
            return [await run.ask("a"), await run.ask("b")]

        return await asyncio.gather(tools.call(run, "refund", {"order": 7}), chain())

    assert (await start_job(variant, stub.model())).status == "waiting"
    job = await (await start_job(variant, stub.model())).answer(True)
    assert (job.status, refunded_orders, len(stub.requests)) == ("ok", [7], 2)


async def test_a_job_resumes_after_an_outage(stub, tools, refunded_orders):
    async def variant(run, _):
        await tools.call(run, "refund", {"order": 7})
        return await run.ask("Write to the customer.")

    stub.script(make_error(500), "sent")
    job = await (await start_job(variant, stub.model(retries=0))).answer(True)
    assert job.status == "endpoint_error"
    assert (await start_job(variant, stub.model())).output == "sent" and refunded_orders == [7]


async def test_an_interrupted_write_asks_for_confirmation():
    entered = asyncio.Event()

    async def refund():
        entered.set()
        await asyncio.sleep(60)

    async def variant(run, _):
        return (await Tools(refund).call(run, "refund")).success

    cell = asyncio.create_task(start_job(variant))
    await entered.wait()
    cell.cancel()
    await asyncio.wait([cell])
    job = await start_job(variant)
    assert job.question.topic == "in_doubt" and (await job.answer(True)).output is True


async def test_the_widget_answers_once_and_shows_text_as_text(tools, refunded_orders):
    async def variant(run, _):
        await run.human("<b>How many?</b>", int)
        await make_refund_variant(tools, 7, 8)(run, _)

    job = await start_job(variant)
    view = JobView(job)
    assert "&lt;b&gt;How many" in view.text.value

    async def click(button, times=1):
        for _ in range(times):
            button.click()
        await asyncio.sleep(0.3)

    box, send = view.form.children
    box.value = "many"
    await click(send)
    assert "valid integer" in view.problem.value
    box.value = "2"
    await click(send)
    await click(view.form.children[0], times=2)
    assert refunded_orders == [7] and job.status == "waiting"
    await job.close()


JOB_SCRIPT = """
import asyncio, os, signal, sys
from agentlab import Model, Tools, start, tool
die, keyed, answer = sys.argv[1:]

def bank(key):
    if die == "before":
        os.kill(os.getpid(), signal.SIGKILL)
    with open("ledger", "a") as ledger:
        print(key, file=ledger)
    if die == "after":
        os.kill(os.getpid(), signal.SIGKILL)

def with_key(idempotency_key: str):
    bank(idempotency_key)

async def variant(run, _):
    refund = tool(with_key if keyed == "keyed" else lambda: bank("refund"), name="refund")
    return (await Tools(refund).call(run, "refund")).success

async def main():
    job = await start(variant, 1, model=Model("local"), journal="job.jsonl")
    if job.question and answer:
        await job.answer(answer)
    print(job.status)
asyncio.run(main())
"""


def run_job_process(die="never", keyed="", answer=""):
    command = [sys.executable, "-c", JOB_SCRIPT, die, keyed, answer]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == (0 if die == "never" else -signal.SIGKILL), done.stderr
    return done.stdout.strip()


def test_a_refund_is_not_made_twice_after_kill_9():
    run_job_process(die="before")
    run_job_process(die="after", answer="no")
    assert run_job_process() == "waiting"  # the earlier "no" was about the earlier attempt
    assert run_job_process(answer="yes") == run_job_process() == "ok"
    assert Path("ledger").read_text() == "refund\n"


def test_a_keyed_refund_is_sent_again_with_the_same_key():
    run_job_process(die="after", keyed="keyed")
    assert run_job_process(keyed="keyed") == "ok"
    first, second = Path("ledger").read_text().split()
    assert first == second


async def test_two_processes_cannot_share_a_journal():
    async def asks(run, _):
        await run.human("Well?")

    job = await start(asks, 1, model=LOCAL, journal="job.jsonl")
    other = subprocess.run([sys.executable, "-c", JOB_SCRIPT, "", "", ""], capture_output=True)
    await job.close()
    assert b"in use" in other.stderr and not Path("ledger").exists()


async def test_an_outage_in_one_of_two_parallel_calls_is_tried_again(stub):
    async def ask_in_parallel(run, _):
        return await asyncio.gather(run.ask("a"), run.ask("b"))

    stub.script(
        lambda r: make_reply("late", delay=5) if get_last_message(r) == "b" else make_error(500)
    )
    assert (await start_job(ask_in_parallel, stub.model(retries=0))).status == "endpoint_error"
    stub.script("ok")
    assert (await start_job(ask_in_parallel, stub.model())).output == ["ok", "ok"]


class Aliased(BaseModel):
    order_id: int = Field(serialization_alias="orderId")


class Login(BaseModel):
    password: SecretStr


@pytest.mark.parametrize(
    ("value", "is_storable"),
    [
        (Aliased(order_id=1), True),
        ({1, 2}, True),
        (b"%PDF\xff", False),
        (Login(password="x"), False),
    ],
)
async def test_a_stored_result_round_trips_or_is_rejected(value, is_storable):
    def return_value() -> type(value):
        return value

    result = (await start_job(lambda run, _: Tools(return_value).call(run, "return_value"))).output
    assert result.data == value if is_storable else result.status == "bad_result"
