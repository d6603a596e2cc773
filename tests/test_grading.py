from contextlib import contextmanager

import pytest
from helpers import Sum, add, asks, make_agent, make_cases, run_single_trial
from stub import get_last_message, make_tool_reply

from agentlab import Grade, Price, Results, Tools, compare, grade_step, rubric, tool

ADD_2 = {"tool": "add", "arguments": {"a": 2}}


def make_tool_calling_variant(*names):
    async def variant(run, _):
        tools = Tools(add, tool(add, name="look"), tool(add, name="risky", confirm=True))
        for name in names:
            await tools.call(run, name, {"a": 2, "b": 3})
        return "ok"

    return variant


@pytest.mark.parametrize(
    ("made", "case", "reason"),
    [
        ("look add", {"paths": [["look", "add"]], "detours": 0}, None),
        ("add look", {"paths": [["look", "add"]]}, "wrong path: called add, look"),
        ("add", {"paths": [["look", "add"], [ADD_2]]}, None),
        ("add", {"paths": [[{"tool": "add", "arguments": {"a": 9}}]]}, "wrong path"),
        ("look look add", {"paths": [["add"]], "detours": 2}, None),
        ("look nothing add", {"paths": [["add"]], "detours": 1}, "2 detours"),
        ("look", {"detours": 0}, "1 detours"),
        ("risky", {"paths": [["risky"]], "answers": [False]}, "called nothing"),
        ("add", {"endings": ["handed_over"]}, "wrong ending"),
    ],
)
async def test_a_flow_is_graded_on_its_path(stub, made, case, reason):
    row = await run_single_trial(make_tool_calling_variant(*made.split()), stub.model(), case=case)
    assert row.passed == (reason is None) and (reason is None or reason in row.reason)


async def test_each_trial_gets_a_fresh_world_that_is_closed_after_grading(stub):
    closed = []

    @contextmanager
    def world(case):
        yield (state := [case.id])
        closed.append(state)

    async def mutate_world(run, _):
        run.world.append("acted")

    def grade(world, case):
        return world == [case.id, "acted"] and not any(
            world is closed_world for closed_world in closed
        )

    results = await compare(
        [mutate_world], make_cases(2), model=stub.model(), world=world, grade=grade, repeats=2
    )
    assert results.trials.passed.all() and len(closed) == 4


async def test_world_factory_exception_stops_the_comparison(stub):
    with pytest.raises(ZeroDivisionError):
        await compare([asks], make_cases(3), model=stub.model(), world=lambda: 1 / 0)


@pytest.mark.parametrize(
    ("expected", "passes"), [("add", True), (ADD_2, True), ("x", False), (None, False)]
)
async def test_a_step_is_graded_on_the_first_tool_call(stub, expected, passes):
    stub.script(make_tool_reply("add", {"a": 2, "b": 3}), "wrong")
    assert (
        await run_single_trial(make_agent(add), stub.model(), expected, grade=grade_step())
    ).passed == passes


@pytest.mark.parametrize(
    ("name", "expected", "passes"),
    [("terms", {"a": 2, "b": 3}, True), ("sum", 6, True), ("sum", 5, False), ("absent", 6, False)],
)
async def test_a_named_step_is_graded_on_its_result(stub, name, expected, passes):
    async def variant(run, question):
        await run.ask(question, Sum, name="terms")
        await run.ask(question, int, name="sum")

    stub.script("not JSON", {"a": 2, "b": 3}, {"value": 6})
    assert (
        await run_single_trial(variant, stub.model(), expected, grade=grade_step(name))
    ).passed == passes


async def test_rubric_is_scored_recorded_and_billed_separately(stub):
    def reply(request):
        is_judge_request = request["model"] == "judge"
        return (
            {"why": "because", "met": "polite" in get_last_message(request)}
            if is_judge_request
            else "ok"
        )

    stub.script(reply)
    options = {
        "model": stub.model(price=Price(input=1, output=1)),
        "judge": stub.model("judge", price=Price(input=10, output=10)),
        "grade": [lambda output: output == "ok", rubric("Is polite.", "Rhymes.")],
    }
    results = await compare([asks], make_cases(), **options)
    row = results.trials.iloc[0]
    assert (row.passed, row.score, row.reason) == (False, 0.5, "rubric not met: Rhymes.")
    assert (row.calls, row.input_tokens, row.judge_tokens) == (1, 90, 200)
    assert (row.cost, row.judge_cost) == pytest.approx((1e-4, 2e-3))
    assert "Judged by judge" in repr(results) and results.spent.tokens == 300
    results.save("results.json")
    replayed = await compare([asks], make_cases(), mode="replay", **options)
    assert replayed.trials.equals(results.trials) and len(stub.requests) == 3
    assert Results.load("results.json").trials.equals(results.trials)


async def test_grade_reason_is_reported(stub):
    row = await run_single_trial(asks, stub.model(), grade=lambda output: Grade(False, "too short"))
    assert (row.passed, row.reason) == (False, "too short")


async def test_correct_step_passes_regardless_of_trial_status(stub):
    stub.script(make_tool_reply("add", {"a": 2, "b": 3}))
    for add_tool, status in ((add, "loop"), (tool(add, confirm=True), "needs_input")):
        row = await run_single_trial(make_agent(add_tool), stub.model(), ADD_2, grade=grade_step())
        assert (row.status, row.passed) == (status, True)


async def test_grader_accepts_keyword_only_parameters(stub):
    assert (
        await run_single_trial(
            asks, stub.model(), grade=lambda output, *, case: case.expected == output
        )
    ).passed
