from itertools import count

import pytest
from helpers import add, make_agent, run_single_trial
from stub import get_last_message, make_reply, make_tool_call, make_tool_reply

from agentlab import Guards, ToolError, plan_execute, tool


def ping():
    return "ask pong"


def pong():
    return "ask ping"


def build_add_replies(*numbers):
    return [make_tool_reply("add", {"a": number, "b": 0}) for number in numbers]


async def test_an_identical_call_runs_three_times_even_if_its_result_changes(stub):
    counter = count()
    stub.script(make_tool_reply("poll", {}))
    row = await run_single_trial(make_agent(tool(lambda: next(counter), name="poll")), stub.model())
    assert (row.status, next(counter)) == ("loop", 3) and "poll({}) gave" in row.error


async def test_the_order_of_arguments_does_not_hide_a_repeat(stub):
    stub.script(
        *[make_tool_reply("add", {"a": 1, "b": 2}), make_tool_reply("add", {"b": 2, "a": 1})] * 5
    )
    assert (await run_single_trial(make_agent(add), stub.model())).status == "loop"


async def test_longer_cycle_is_detected_as_a_loop(stub):
    stub.script(*build_add_replies(1, 2, 3) * 9)
    assert (await run_single_trial(make_agent(add, max_steps=50), stub.model())).status == "loop"


@pytest.mark.parametrize(("step", "status"), [(1, "ok"), (0, "loop")])
async def test_call_may_repeat_while_other_calls_change_its_result(stub, step, status):
    counter = count(step=step)
    ping = tool(lambda: next(counter), name="ping")
    stub.script(
        *(
            turn
            for work in build_add_replies(*range(5))
            for turn in (make_tool_reply("ping", {}), work)
        ),
        "ok",
    )
    assert (
        await run_single_trial(make_agent(add, ping, max_steps=11), stub.model())
    ).status == status


async def test_ping_pong_is_stopped(stub):
    stub.script(*[make_tool_reply("ping", {}), make_tool_reply("pong", {})] * 9)
    row = await run_single_trial(make_agent(ping, pong), stub.model())
    assert (row.status, row.tool_calls) == ("ping_pong", 4)


async def test_ping_pong_with_new_arguments_that_all_fail_is_stopped(stub):
    def decline_call(n: int):
        raise ToolError("Use the other tool.")

    stub.script(*(make_tool_reply("ab"[n % 2], {"n": n}) for n in range(9)))
    row = await run_single_trial(
        make_agent(tool(decline_call, name="a"), tool(decline_call, name="b")), stub.model()
    )
    assert row.status == "ping_pong"


async def test_guards_can_be_disabled(stub):
    stub.script(*[make_tool_reply("ping", {}), make_tool_reply("pong", {})] * 9)
    row = await run_single_trial(
        make_agent(ping, pong, guards=Guards(repeats=None, ping_pong=None)), stub.model()
    )
    assert (row.status, row.tool_calls) == ("step_limit", 10)


@pytest.mark.parametrize(("amounts", "question_count"), [([5] * 9, 1), (range(9), 2)])
async def test_approval_requests_are_limited_after_a_refusal(stub, amounts, question_count):
    stub.script(*build_add_replies(*amounts))
    row = await run_single_trial(
        make_agent(tool(add, confirm=True)), stub.model(), case={"answers": {"add": False}}
    )
    assert (row.status, row.questions) == ("not_approved", question_count)


async def test_a_refused_call_stays_refused_within_one_turn(stub):
    duplicate_calls = [make_tool_call("add", {"a": 1, "b": 1}, id=name) for name in "xy"]
    stub.script(make_reply(None, tool_calls=duplicate_calls), "ok")
    row = await run_single_trial(
        make_agent(tool(add, confirm=True)), stub.model(), case={"answers": [False, True]}
    )
    assert row.questions == 1


def reject_secrets(answer):
    return "It holds the code." if "1234" in answer else None


@pytest.mark.parametrize("uses_plan", [False, True])
@pytest.mark.parametrize(
    ("replies", "redos", "status"),
    [(["1234", "ok"], 1, "ok"), (["1234"], 1, "blocked"), (["1234", "ok"], 0, "blocked")],
)
async def test_failed_check_retries_or_blocks_the_answer(stub, uses_plan, replies, redos, status):
    options = {}
    if uses_plan:
        replies = [{"steps": []}, *replies]
        options = {"loop": plan_execute}
    stub.script(*replies)
    variant = make_agent(add, guards=Guards(checks=[reject_secrets], redos=redos), **options)
    row = await run_single_trial(variant, stub.model())
    assert row.status == status and "1234" not in f"{row.output}{row.error}"
    assert not redos or "It holds the code." in get_last_message(stub.requests[-1])


async def test_a_repaired_answer_is_checked_too(stub):
    async def is_small(run, answer):
        return answer < 10

    stub.script("It is fifty.", {"value": 50}, "5")
    assert (
        await run_single_trial(
            make_agent(add, output=int, guards=Guards(checks=[is_small])), stub.model(), 5
        )
    ).passed


async def test_a_hand_over_is_its_own_status(stub):
    stub.script(make_tool_reply("hand_over", {"reason": "a legal matter"}))
    variant = make_agent(add, guards=Guards(out_of_scope="legal advice"))
    row = await run_single_trial(variant, stub.model())
    assert (row.status, row.passed, row.error) == ("handed_over", False, "a legal matter")
    assert "legal advice" in stub.requests[0]["tools"][1]["function"]["description"]
    assert (await run_single_trial(variant, stub.model(), case={"endings": ["handed_over"]})).passed


async def test_check_in_function_can_advise_or_stop_the_run(stub):
    call_counts = []
    verdicts = iter(["Try smaller numbers.", True, False])

    def check_in(progress):
        call_counts.append(progress.count("gave"))
        return next(verdicts)

    stub.script(*build_add_replies(*range(9)))
    row = await run_single_trial(
        make_agent(add, guards=Guards(check_in=check_in, check_every=2)), stub.model()
    )
    assert (row.status, call_counts) == ("called_off", [2, 4, 6])
    assert get_last_message(stub.requests[2]) == "Try smaller numbers."


async def test_check_in_asks_a_person_by_default(stub):
    stub.script(*build_add_replies(*range(9)))
    variant = make_agent(add, guards=Guards(check_every=2))
    row = await run_single_trial(variant, stub.model(), case={"answers": [True, False]})
    assert (row.status, row.calls) == ("called_off", 4)
