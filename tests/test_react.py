import asyncio
import json
import subprocess
import sys

import pytest
from helpers import Sum, add, make_action, make_agent, make_cases, run_single_trial
from stub import get_last_message, make_reply, make_tool_call, make_tool_reply

from agentlab import Run, Tools, compare, one_step, tool

ADD_REPLY = make_tool_reply("add", {"a": 2, "b": 3})


async def test_the_model_calls_a_tool_and_answers(stub):
    stub.script(ADD_REPLY, "5")
    results = await compare([make_agent(add, output=int)], make_cases(1, 5), model=stub.model())
    assert results.trials.passed[0] and results.trials.calls[0] == 2
    assert get_last_message(stub.requests[1]) == '{"success": true, "data": 5}'
    span = results.runs[0].trace.spans[1]
    assert (span.name, span.decided_by, span.input, span.output) == (
        "add",
        "model",
        {"a": 2, "b": 3},
        5,
    )


async def test_prose_answer_is_requested_again_with_the_schema(stub):
    stub.script(ADD_REPLY, "It is five.", {"value": 5})
    assert (await run_single_trial(make_agent(add, output=int), stub.model(), 5)).passed
    assert "response_format" in stub.requests[2]


async def test_action_mode_offers_each_tool_as_a_branch_of_one_schema(stub):
    def total(terms: Sum) -> int:
        """Add them."""
        return terms.a + terms.b

    stub.script(
        make_action("total", {"terms": {"a": 2, "b": 3}}),
        make_action("final_answer", {"value": "5"}),
    )
    example = ("1 + 1?", [("total", {"terms": Sum(a=1, b=1)}, 2)], "2")
    row = await run_single_trial(
        make_agent(total, examples=[example]), stub.model(native_tools=False), "5"
    )
    request = stub.requests[1]
    schema = request["response_format"]["json_schema"]["schema"]
    assert row.output == "5" and "tools" not in request and "Sum" in schema["$defs"]
    assert "total: Add them." in request["messages"][0]["content"]
    assert json.loads(request["messages"][4]["content"]) == make_action(
        "final_answer", {"value": "2"}
    )
    assert get_last_message(request) == '{"success": true, "data": 5}'


async def test_few_shot_examples_become_native_tool_calls(stub):
    await run_single_trial(
        make_agent(add, examples=[("1 + 1?", [("add", {"a": 1, "b": 1}, 2)], "2")]), stub.model()
    )
    _, call_message, result, answer, _ = stub.requests[0]["messages"]
    assert (
        call_message["tool_calls"][0]["id"] == result["tool_call_id"] and answer["content"] == "2"
    )


async def test_empty_arguments_run_a_tool_without_parameters(stub):
    def city():
        return {"city": "北京"}

    stub.script(make_tool_reply("city", ""), "ok")
    await run_single_trial(make_agent(city), stub.model())
    _, call_message, result = stub.requests[1]["messages"]
    assert (
        call_message["tool_calls"][0]["function"]["arguments"] == "{}"
        and "北京" in result["content"]
    )


@pytest.mark.parametrize(
    ("reply", "expected_message"),
    [
        (make_tool_reply("weather", '{"city": "San Fra', finish="length"), "Invalid JSON"),
        (make_tool_reply("weather", "", finish="length"), "Invalid JSON"),
        (make_tool_reply("weather", {"town": "Oslo"}), "town: Extra inputs"),
        (make_tool_reply("wether", {}), "The tools are: weather"),
        (make_reply("It is sun", finish="length"), "cut off"),
        (make_reply(""), "empty"),
    ],
)
async def test_invalid_reply_is_reported_to_the_model_and_executes_nothing(
    stub, reply, expected_message
):
    executions = []

    def weather(city: str = "here"):
        executions.append(city)

    stub.script(reply, "ok")
    assert (await run_single_trial(make_agent(weather), stub.model())).passed
    assert expected_message in get_last_message(stub.requests[1]) and not executions


@pytest.mark.parametrize("template", ["{}", "<tool_call>[{}]</tool_call>", "```json\n{}\n```"])
async def test_a_call_written_as_text_is_not_the_final_answer(stub, template):
    stub.script(template.format('{"name": "add", "arguments": {"a": 2, "b": 3}}'), "ok")
    assert (await run_single_trial(make_agent(add), stub.model())).passed
    assert json.loads(get_last_message(stub.requests[1]))["data"] == 5


async def test_vendor_fields_are_preserved_in_the_history(stub):
    signed_call = make_tool_call("add", {"a": 2, "b": 3}, extra_content={"signature": "xyz"})
    reply = make_reply(None, tool_calls=[signed_call], reasoning_content="hmm")
    stub.script(reply, "ok")
    await run_single_trial(make_agent(add), stub.model())
    assert stub.requests[1]["messages"][1] == reply.body["choices"][0]["message"]


async def test_parallel_calls_run_concurrently(stub):
    barrier = asyncio.Barrier(2)

    async def wait_at_barrier(name: str):
        await barrier.wait()
        return name

    stub.script(
        make_reply(
            None, tool_calls=[make_tool_call("wait_at_barrier", {"name": n}, id=n) for n in "xy"]
        ),
        "ok",
    )
    await run_single_trial(make_agent(tool(wait_at_barrier, risk="read", timeout=5)), stub.model())
    results = stub.requests[1]["messages"][-2:]
    assert [(m["tool_call_id"], json.loads(m["content"])["data"]) for m in results] == [
        ("x", "x"),
        ("y", "y"),
    ]


async def test_a_tool_that_raises_is_reported_and_not_retried(stub):
    executions = []

    def raise_key_error():
        executions.append(1)
        raise KeyError("order")

    stub.script(make_tool_reply("raise_key_error", {}), "ok")
    assert (await run_single_trial(make_agent(raise_key_error), stub.model())).passed and len(
        executions
    ) == 1
    assert json.loads(get_last_message(stub.requests[1])) == {
        "success": False,
        "error": "KeyError: 'order'",
    }


async def test_step_limit_error_reports_progress(stub):
    stub.script(*(make_tool_reply("add", {"a": n, "b": 0}) for n in range(9)))
    row = await run_single_trial(make_agent(add, max_steps=3), stub.model())
    assert (row.status, row.calls) == ("step_limit", 3) and "add" in row.error


async def test_a_step_can_offer_a_subset_of_the_tools(stub):
    payments = []

    def pay():
        payments.append(1)

    stub.script(make_tool_reply("pay", {}), ADD_REPLY, make_tool_reply("pay", {}), "ok")
    offer = lambda history: ["pay"] if any(result.success for _, result in history) else ["add"]  # noqa: E731
    assert (await run_single_trial(make_agent(add, pay, offer=offer), stub.model())).passed
    offered_names = [
        [item["function"]["name"] for item in request["tools"]] for request in stub.requests
    ]
    assert offered_names == [["add"], ["add"], ["pay"], ["pay"]] and payments == [1]


async def test_one_step_makes_one_call_and_returns_its_results(stub):
    stub.script(ADD_REPLY, "no tool fits")
    run = Run(stub.model())
    assert [result.data for result in await one_step(run, "2 + 3?", Tools(add))] == [5]
    assert await one_step(run, "hello", Tools(add)) == [] and len(stub.requests) == 2


HANGING_TOOL_SCRIPT = """
import asyncio, time
from agentlab import Model, Run, Tools, tool
def hang():
    time.sleep(600)
async def main():
    print((await Tools(tool(hang, timeout=0.1)).call(Run(Model("local")), "hang", {})).error)
asyncio.run(main())
"""


def test_a_hanging_tool_does_not_keep_the_process_alive():
    process = subprocess.run(
        [sys.executable, "-c", HANGING_TOOL_SCRIPT], capture_output=True, text=True, timeout=120
    )
    assert "abandoned" in process.stdout


async def test_a_call_that_prose_only_quotes_does_not_run(stub):
    stub.script('I will not send {"name": "add", "arguments": {"a": 2, "b": 3}} now.', "ok")
    row = await run_single_trial(make_agent(add), stub.model())
    assert (row.passed, row.tool_calls) == (True, 0)
