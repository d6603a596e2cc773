import asyncio
import json
import time
from datetime import date
from functools import partial, wraps
from typing import Annotated, Literal

import pytest
from helpers import Sum, add, get_recording_path, make_agent, make_cases, run_single_trial
from pydantic import BaseModel, Field
from stub import get_last_message, make_reply, make_tool_call, make_tool_reply

from agentlab import (
    Case,
    Grounded,
    Model,
    ReplayMiss,
    Run,
    ToolError,
    Tools,
    authorised,
    compare,
    proposals,
    rate_limited,
    react,
    tool,
)
from agentlab.run.questions import ScriptedPerson
from agentlab.tools import ToolCall


def create_run(*answers):
    return Run(Model("local"), human=ScriptedPerson(list(answers)))


def create_pay_tool(*outcomes):
    """Return a tool that raises or returns each of `outcomes` in order, and logs its calls."""

    def pay(amount: int = 1):
        pay.calls.append(amount)
        outcome = outcomes[min(len(pay.calls), len(outcomes)) - 1]
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    pay.calls = []
    return pay


def test_a_schema_comes_from_hints_and_the_docstring():
    def search(
        db, title: str, schema: Literal["a", "b"] = "a", top: Annotated[int, Field(le=9)] = 3
    ):
        """Find books.

        Args:
            title: Words to look for.
        """

    created_tool = tool(partial(search, None))
    assert (created_tool.name, created_tool.description) == ("search", "Find books.")
    assert created_tool.parameters["required"] == ["title"]
    assert created_tool.parameters["properties"] == {
        "title": {"type": "string", "description": "Words to look for."},
        "schema": {"type": "string", "enum": ["a", "b"], "default": "a"},
        "top": {"type": "integer", "maximum": 9, "default": 3},
    }


async def test_arguments_and_results_are_validated():
    def parse_due_date(day: date) -> Sum:
        return {"a": day.day, "b": "x" if day.day == 2 else 0}

    tools = Tools(parse_due_date)
    run = create_run()
    assert (await tools.call(run, "parse_due_date", {"day": "2027-01-01"})).data == Sum(a=1, b=0)
    assert (await tools.call(run, "parse_due_date", {"day": "soon"})).status == "bad_arguments"
    invalid = await tools.call(run, "parse_due_date", {"day": "2027-01-02"})
    assert (invalid.success, invalid.status) == (False, "bad_result") and "b: " in invalid.error


async def test_json_schema_replaces_type_hints():
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    tools = Tools(tool(lambda **arguments: arguments, name="echo", parameters=schema))
    assert (await tools.call(create_run(), "echo", {"n": 1})).data == {"n": 1}
    assert "n: 'x' is not of type" in (await tools.call(create_run(), "echo", {"n": "x"})).error


@pytest.mark.parametrize(
    ("options", "attempt_count"),
    [
        ({}, 1),
        ({"risk": "write"}, 1),
        ({"risk": "read"}, 3),
        ({"risk": "read", "retries": 0}, 1),
        ({"risk": "write", "idempotent": True}, 3),
    ],
)
async def test_only_a_tool_that_is_safe_to_repeat_is_retried(options, attempt_count):
    pay = create_pay_tool(OSError())
    result = await Tools(tool(pay, **options)).call(create_run(), "pay")
    assert (result.status, len(pay.calls)) == ("tool_error", attempt_count)


async def test_tool_error_is_not_retried():
    pay = create_pay_tool(ToolError("No such order."))
    result = await Tools(tool(pay, risk="read")).call(create_run(), "pay")
    assert (result.status, result.error, len(pay.calls)) == ("declined", "No such order.", 1)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [({"retries": 1}, "safe to repeat"), ({"risk": "high"}, "risk"), ({"timout": 1}, "timout")],
)
def test_error_names_the_invalid_option(options, expected_message):
    with pytest.raises((TypeError, ValueError), match=expected_message):
        tool(add, **options)


async def test_idempotency_key_is_reused_by_retries_and_changes_after_success():
    keys = []

    def charge(amount: int, idempotency_key: str):
        keys.append(idempotency_key)
        if len(keys) == 1:
            raise ConnectionError

    tools = Tools(charge)
    run = create_run()
    assert list(tools["charge"].parameters["properties"]) == ["amount"]
    for current_run in (run, run, create_run()):
        assert (await tools.call(current_run, "charge", {"amount": 5})).success
    assert keys[0] == keys[1] and len(set(keys)) == 3


async def test_model_cannot_repeat_a_write(stub):
    pay = create_pay_tool("paid")
    duplicate_calls = make_reply(
        None, tool_calls=[make_tool_call("pay", {}), make_tool_call("pay", {"amount": "1"}, id="b")]
    )
    stub.script(
        duplicate_calls,
        make_tool_reply("pay", {"amount": 2}),
        make_tool_reply("pay", {"amount": 2}),
        "ok",
    )
    assert (await run_single_trial(make_agent(tool(pay, risk="write")), stub.model())).passed
    assert pay.calls == [1, 2] and "Already done" in get_last_message(stub.requests[-1])


async def test_timed_out_write_is_not_repeated(stub):
    started = []

    async def pay():
        started.append(1)
        await asyncio.sleep(60)

    stub.script(make_tool_reply("pay", {}), make_tool_reply("pay", {}), "ok")
    await run_single_trial(make_agent(tool(pay, risk="write", timeout=0.05)), stub.model())
    assert started == [1] and "may have taken effect" in get_last_message(stub.requests[-1])


async def test_writes_keep_their_order_among_parallel_calls():
    log = []

    async def work(name: str):
        log.append(f"+{name}")
        await asyncio.sleep(0)
        log.append(f"-{name}")

    tools = Tools(tool(work, name="r", risk="read"), tool(work, name="w", risk="write"))
    names = ["r1", "r2", "w3", "w4", "r5"]
    await tools.execute_model_calls(
        create_run(), [ToolCall(n[0], json.dumps({"name": n})) for n in names], ""
    )
    assert " ".join(log) == "+r1 +r2 -r1 -r2 +w3 -w3 +w4 -w4 +r5 -r5"


@pytest.mark.parametrize(
    ("options", "expected_data", "note"),
    [
        ({}, "北" * 8000, "Cut to the first 8,000 of 50,000"),
        ({"summarise": len}, 50_000, "A summary"),
        ({"summarise": str.upper, "max_chars": 3}, "北北北", "Cut to"),
        ({"summarise": lambda _: 1 / 0, "max_chars": 3}, "北北北", "Summarising failed"),
    ],
    ids=["cut", "summarised", "long summary", "broken summariser"],
)
async def test_oversized_result_is_truncated_only_for_the_model(options, expected_data, note):
    result = await Tools(tool(create_pay_tool("北" * 50_000), **options)).call(create_run(), "pay")
    envelope = json.loads(result.text())
    assert (
        envelope["data"] == expected_data
        and note in envelope["note"]
        and len(result.data) == 50_000
    )


@pytest.mark.parametrize("wrap", [list, lambda rows: {"rows": rows}])
async def test_truncated_json_stays_near_the_limit(wrap):
    rows = [{"a": "b"}] * 800
    result = await Tools(create_pay_tool(wrap(rows))).call(create_run(), "pay")
    assert 7_500 < len(result.text()) < 8_200
    assert wrap is not list or json.loads(result.text())["data"] == rows[:666]


async def test_oversized_error_is_truncated():
    result = await Tools(create_pay_tool(ValueError("x" * 50_000))).call(create_run(), "pay")
    assert len(result.text()) < 8_200


def look_up(number: Annotated[float, Grounded] = 0, code: Annotated[str, Grounded] | None = None):
    return code or number


@pytest.mark.parametrize(
    ("task", "arguments", "expects_question"),
    [
        ("cancel #1042.", {"number": 1042}, False),
        ("取消订单1042", {"number": 1042}, False),
        ("orders 1041,1042", {"number": 1042}, False),
        ("refund $1,042.50", {"number": 1042.5}, False),
        ({"order": 1042}, {"number": 1042}, False),
        ("it is ab-7, thanks", {"code": "AB-7"}, False),
        ("anything", {}, False),
        ("cancel 1042", {"number": 104}, True),
        ("it cost 34.50", {"number": 50}, True),
        ("it cost 5", {"number": -5}, True),
        ("it is AB-77", {"code": "AB-7"}, True),
        ("anything", {"code": ""}, True),
        (
            [{"role": "assistant", "content": "7?"}, {"role": "user", "content": "hm"}],
            {"number": 7},
            True,
        ),
    ],
)
async def test_ungrounded_value_prompts_the_user(task, arguments, expects_question):
    run = create_run("9")
    (result,) = await Tools(look_up).execute_model_calls(
        run, [ToolCall("look_up", json.dumps(arguments))], task
    )
    assert any(span.kind == "human" for span in run.trace.spans) == expects_question
    assert result.success and (result.data in (9, "9")) == expects_question


async def test_an_earlier_result_grounds_a_value_but_an_echo_does_not(stub):
    def search(text: str):
        return f"Nothing for {text}. The latest order is 1042."

    grounded_calls = [
        make_tool_reply("search", {"text": "9999"}),
        make_tool_reply("look_up", {"number": 1042}),
    ]
    stub.script(*grounded_calls, make_tool_reply("look_up", {"number": 9999}), "ok")
    row = await run_single_trial(make_agent(search, look_up), stub.model())
    assert (row.status, row.tool_calls) == ("needs_input", 3) and "number" in row.error


async def test_a_nested_field_can_be_grounded():
    class Line(BaseModel):
        order_id: Annotated[int, Grounded]

    def ship(lines: list[Line]):
        return [line.order_id for line in lines]

    ship_call = ToolCall("ship", json.dumps({"lines": [{"order_id": 1}, {"order_id": 2}]}))
    (result,) = await Tools(ship).execute_model_calls(create_run(3), [ship_call], "ship 1")
    assert result.data == [1, 3] and "order_id" in result.note


@pytest.mark.parametrize(
    ("answers", "expects_execution", "status"),
    [
        ([], False, "needs_input"),
        ([False], False, "ok"),
        (["no"], False, "ok"),
        (["maybe"], False, "bad_answer"),
        ({"other": True}, False, "needs_input"),
        ({"pay": True}, True, "ok"),
    ],
)
@pytest.mark.parametrize("options", [{"confirm": True}, {"risk": "destructive"}])
async def test_a_risky_call_runs_only_with_approval(
    stub, options, answers, expects_execution, status
):
    pay = create_pay_tool("paid")
    stub.script(make_tool_reply("pay", {}), "ok")
    row = await run_single_trial(
        make_agent(tool(pay, **options)), stub.model(), case={"answers": answers}
    )
    assert (bool(pay.calls), row.status) == (expects_execution, status)


def add_wrapper(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


@pytest.mark.parametrize(
    "wrap",
    [
        lambda created_tool: Tools(add_wrapper(created_tool)),
        lambda created_tool: Tools(tool(created_tool, timeout=1)),
        lambda created_tool: Tools(partial(created_tool, amount=3)),
        lambda created_tool: Tools(created_tool).wrapped(add_wrapper),
        lambda created_tool: Tools(created_tool).wrapped(rate_limited(1)),
    ],
)
async def test_wrapping_a_tool_preserves_confirm(wrap):
    pay = create_pay_tool("paid")
    tools = wrap(tool(pay, confirm=True))
    assert (await tools.call(create_run(False), "pay")).status == "not_approved" and not pay.calls
    assert (await tools.call(create_run(True), "pay")).data == "paid"


async def test_proposal_mode_runs_only_reads(stub):
    pay = create_pay_tool("paid")
    tools = Tools(tool(add, risk="read"), pay)
    run = Run(stub.model())
    stub.script(
        make_tool_reply("add", {"a": 2, "b": 3}),
        make_tool_reply("pay", {"amount": 5}),
        make_tool_reply("pay", {"amount": 5}),
        "ok",
    )
    await react(run, "pay 2 + 3", Tools(tools.proposing().only("add", "pay")))
    (proposal,) = proposals(run)
    assert not pay.calls and json.loads(get_last_message(stub.requests[1]))["data"] == 5
    await tools.call(run, proposal.name, proposal.arguments)
    assert pay.calls == [5]


async def test_authorisation_declines_before_the_tool_runs():
    pay = create_pay_tool("paid")
    tools = Tools(authorised(lambda name, arguments: arguments["amount"] < 10)(pay))
    results = [await tools.call(create_run(), "pay", {"amount": amount}) for amount in (50, 5)]
    assert [result.status for result in results] == ["declined", "ok"] and pay.calls == [5]


async def test_a_rate_limit_is_shared_between_runs():
    async def get_time():
        return time.monotonic()

    tools = Tools(get_time).wrapped(rate_limited(2, seconds=0.1))
    results = await asyncio.gather(*(tools.call(create_run(), "get_time") for _ in range(5)))
    times = sorted(result.data for result in results)
    assert all(later - earlier > 0.09 for earlier, later in zip(times, times[2:], strict=False))


async def test_a_recorded_tool_is_not_run_by_a_replay(stub):
    pay = create_pay_tool("first", "second")
    stub.script(make_tool_reply("pay", {}), "ok")
    study = make_agent(tool(pay, recorded=True))
    await run_single_trial(study, stub.model())
    assert (await run_single_trial(study, stub.model(), mode="replay")).passed and pay.calls == [1]

    async def call_with_other_amount(run, _):
        await Tools(tool(pay, recorded=True)).call(run, "pay", {"amount": 2})

    with pytest.raises(ReplayMiss):
        await run_single_trial(call_with_other_amount, stub.model(), mode="replay")


async def test_a_sub_agent_is_a_tool_that_takes_the_run(stub):
    async def ask_expert(run, question: str):
        return await run.ask(question)

    stub.script(
        make_tool_reply("ask_expert", {"question": "a"}),
        "x",
        make_tool_reply("ask_expert", {"question": "b"}),
        "y",
        "ok",
    )
    results = await compare([make_agent(ask_expert)], make_cases(), model=stub.model())
    _, outer, inner, *_ = results.runs[0].trace.spans
    assert (outer.output, inner.parent, results.trials.input_tokens[0]) == ("x", outer.id, 5 * 90)


async def test_a_replay_does_not_wait_for_a_call_made_inside_a_tool(stub):
    async def variant(run, question):
        async def ask_expert():
            return await run.ask(question)

        return (await Tools(ask_expert).call(run, "ask_expert")).data

    stub.script(make_reply("ok", delay=0.01))
    study = [variant], [Case(id="c", input="q", expected="ok")]
    await compare(*study, model=stub.model(), recording="rec")
    path = get_recording_path()
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    slow_rows = [row | {"seconds": 25.0} if row.get("kind") == "model" else row for row in rows]
    path.write_text("".join(json.dumps(row) + "\n" for row in slow_rows))
    async with asyncio.timeout(20):
        replayed = await compare(*study, model=stub.model(), recording="rec", mode="replay")
    assert replayed.trials.passed[0]


async def test_crashed_write_is_not_repeated(stub):
    pay = create_pay_tool(TimeoutError("the reply was lost"))
    stub.script(make_tool_reply("pay", {}), make_tool_reply("pay", {}), "ok")
    await run_single_trial(make_agent(tool(pay, risk="write")), stub.model())
    assert pay.calls == [1]


async def test_concurrent_approvals_do_not_duplicate_a_write():
    pay = create_pay_tool("paid")
    run = Run(Model("local"), human=lambda _: asyncio.sleep(0.05, True))
    tools = Tools(tool(pay, confirm=True))
    await asyncio.gather(
        *(tools.execute_model_calls(run, [ToolCall("pay", "{}")], "pay") for _ in range(2))
    )
    assert pay.calls == [1]


async def test_concurrent_writes_from_code_get_distinct_keys():
    async def charge(idempotency_key: str):
        return idempotency_key

    run = create_run()
    first, second = await asyncio.gather(*(Tools(charge).call(run, "charge") for _ in range(2)))
    assert first.data != second.data


@pytest.mark.parametrize(
    ("task", "expects_question"), [("look at my order", True), ("look at 9999", False)]
)
async def test_sub_agent_task_is_not_a_grounding_source(task, expects_question):
    async def run_sub_agent(run, task: str):
        await Tools(look_up).execute_model_calls(
            run, [ToolCall("look_up", '{"number": 9999}')], task
        )

    run = create_run(1)
    await Tools(run_sub_agent).execute_model_calls(
        run, [ToolCall("run_sub_agent", '{"task": "order 9999"}')], task
    )
    assert any(span.kind == "human" for span in run.trace.spans) == expects_question
