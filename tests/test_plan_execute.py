import asyncio
import json

import pytest
from helpers import Sum, add, make_agent, run_single_trial
from stub import get_last_message, make_reply

from agentlab import Guards, ToolError, ToolResult, plan_execute, tool


def build_plan(*steps):
    return {"steps": [{"tool": name, "arguments": arguments} for name, arguments in steps]}


def build_reference(step, field=""):
    return {"from_step": step, "field": field}


def create_planner(*tools, **options):
    return make_agent(*tools, loop=plan_execute, **options)


def list_orders():
    return {"rows": [{"total": 40}]}


def decline_call():
    raise ToolError("Closed.")


async def test_steps_use_earlier_results_and_the_model_is_called_twice(stub):
    steps = ("list_orders", {}), ("add", {"a": build_reference(1, "rows.0.total"), "b": 1})
    stub.script(build_plan(*steps, ("add", {"a": build_reference(2), "b": 1})), "42")
    row = await run_single_trial(create_planner(add, list_orders, output=int), stub.model(), 42)
    assert (row.passed, row.calls) == (True, 2)
    assert 'Step 3: {"success": true, "data": 42}' in get_last_message(stub.requests[1])


async def test_independent_steps_run_concurrently(stub):
    barrier = asyncio.Barrier(2)

    async def wait_at_barrier(n: int) -> int:
        await barrier.wait()
        return n

    stub.script(
        build_plan(
            ("wait_at_barrier", {"n": 1}),
            ("add", {"a": build_reference(1), "b": 1}),
            ("wait_at_barrier", {"n": 2}),
        ),
        "ok",
    )
    row = await run_single_trial(
        create_planner(tool(add, risk="read"), tool(wait_at_barrier, risk="read", timeout=5)),
        stub.model(),
    )
    assert (row.passed, row.calls) == (True, 2)


@pytest.mark.parametrize(
    ("invalid_step", "expected_message"),
    [
        (("plus", {}), "no tool 'plus'"),
        (("add", {"a": 1}), "b: Field required"),
        (("add", {"a": build_reference(1), "b": "x"}), "b: Input should be"),
        (("add", {"a": 1, "b": 1, "c": build_reference(1)}), "c: Extra"),
        (("add", {"a": build_reference(2), "b": 1}), "uses step 2"),
        (("add", {"a": build_reference(9), "b": 1}), "uses step 9"),
    ],
)
async def test_plan_with_an_invalid_step_executes_nothing(stub, invalid_step, expected_message):
    stub.script(build_plan(("list_orders", {}), invalid_step), build_plan(), "ok")
    row = await run_single_trial(create_planner(add, list_orders), stub.model())
    assert (row.passed, row.tool_calls) == (True, 0) and expected_message in get_last_message(
        stub.requests[1]
    )


async def test_a_failure_stops_the_plan_and_a_new_one_keeps_earlier_results(stub):
    payments = []
    pay = tool(lambda amount: payments.append(amount), name="pay", risk="write")
    first = build_plan(("add", {"a": 1, "b": 2}), ("decline_call", {}), ("pay", {"amount": 99}))
    stub.script(first, build_plan(("pay", {"amount": build_reference(1)})), "ok")
    assert (
        await run_single_trial(create_planner(add, decline_call, pay), stub.model())
    ).passed and payments == [3]
    assert "next step is number 3" in get_last_message(stub.requests[1])


async def test_a_missing_field_leads_to_a_new_plan(stub):
    stub.script(
        build_plan(("list_orders", {}), ("add", {"a": build_reference(1, "sum"), "b": 1})),
        build_plan(),
        "ok",
    )
    assert (await run_single_trial(create_planner(add, list_orders), stub.model())).passed
    assert "Step 1: " in get_last_message(
        stub.requests[1]
    ) and "no field 'sum'" in get_last_message(stub.requests[1])


async def test_replanning_is_bounded_and_reports_progress(stub):
    stub.script(build_plan(("decline_call", {})))
    row = await run_single_trial(create_planner(decline_call, max_replans=1), stub.model())
    assert (row.status, row.calls) == ("replan_limit", 2) and "Closed." in row.error


async def test_step_limit_applies_across_plans(stub):
    stub.script(
        build_plan(("add", {"a": 1, "b": 1}), ("decline_call", {})), build_plan(("list_orders", {}))
    )
    row = await run_single_trial(
        create_planner(add, decline_call, list_orders, max_steps=2), stub.model()
    )
    assert (row.status, row.tool_calls) == ("step_limit", 2)


async def test_a_check_in_comes_between_steps(stub):
    stub.script(build_plan(("add", {"a": 1, "b": 1}), ("add", {"a": build_reference(1), "b": 1})))
    guards = Guards(check_every=1, check_in=lambda progress: False)
    row = await run_single_trial(create_planner(add, guards=guards), stub.model())
    assert (row.status, row.tool_calls) == ("called_off", 1)


async def test_both_loops_accept_the_same_example(stub):
    steps = [
        ("decline_call", {}, ToolResult(False, error="Closed.")),
        ("list_orders", {}, {"total": 4}),
    ]
    example = ("sum?", [*steps, ("add", {"a": build_reference(2, "total"), "b": 1}, 5)], "5")
    stub.script("ok", build_plan(), "ok")
    await run_single_trial(make_agent(add, examples=[example]), stub.model())
    await run_single_trial(create_planner(add, examples=[example]), stub.model())
    call_arguments = stub.requests[0]["messages"][5]["tool_calls"][0]["function"]["arguments"]
    assert json.loads(call_arguments) == {"a": 4, "b": 1}
    replanned = json.loads(stub.requests[1]["messages"][4]["content"])
    assert replanned == build_plan(
        ("list_orders", {}), ("add", {"a": build_reference(2, "total"), "b": 1})
    )


async def test_nested_types_keep_their_definitions_in_the_plan_schema(stub):
    def total(terms: Sum) -> int:
        return terms.a + terms.b

    stub.script(
        build_plan(
            ("add", {"a": 1, "b": 1}), ("total", {"terms": {"a": build_reference(1), "b": 3}})
        ),
        "ok",
    )
    await run_single_trial(create_planner(add, total), stub.model())
    assert "Sum" in stub.requests[0]["response_format"]["json_schema"]["schema"]["$defs"]
    assert '"data": 5' in get_last_message(stub.requests[1])


async def test_plan_is_rejected_as_an_answer_and_vendor_fields_are_preserved(stub):
    stub.script(make_reply(build_plan(), reasoning_content="hmm"), build_plan(("add", {})), "ok")
    assert (await run_single_trial(create_planner(add), stub.model())).passed
    assert stub.requests[1]["messages"][2]["reasoning_content"] == "hmm"
