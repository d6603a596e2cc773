import pickle
from typing import Annotated

import pytest
from helpers import add, asks, make_agent, make_cases
from stub import get_last_message, make_reply, make_tool_reply

from agentlab import Budget, Grounded, Results, StudyError, Tools, compare, react

PATH = {"paths": [[{"tool": "add", "arguments": {"a": 1}}]]}
SUM = make_tool_reply("add", {"a": 1, "b": 2})


def subtract(a: int, b: int) -> int:
    return a - b


async def ask_for_integer(run, question):
    return await run.ask(question, int)


async def send_long_prompt(run, question):
    return await run.ask("word " * 5000)


@pytest.mark.parametrize(
    ("kind", "variant", "script", "case"),
    [
        (
            "wrong tool",
            make_agent(add, subtract),
            [make_tool_reply("subtract", {"a": 1, "b": 2}), "ok"],
            PATH,
        ),
        ("wrong tool", make_agent(add), [make_tool_reply("nothing", {})], {}),
        ("bad arguments", make_agent(add), [make_tool_reply("add", {"a": 7, "b": 2}), "ok"], PATH),
        ("bad arguments", make_agent(add), [make_tool_reply("add", {"a": "x"})], {}),
        ("loop", make_agent(add), [SUM], {}),
        ("invalid output", ask_for_integer, ["words"], {}),
        ("limit", make_agent(add, max_steps=1), [SUM], {}),
        (
            "truncated context",
            send_long_prompt,
            [make_reply("", usage={"prompt_tokens": 4096, "total_tokens": 4097})],
            {},
        ),
        ("no tool call", asks, ["ok"], PATH),
        ("wrong answer", make_agent(add), [make_tool_reply("nothing", {}), SUM, "no"], PATH),
    ],
)
async def test_failures_are_grouped_by_kind(stub, kind, variant, script, case):
    stub.script(*script)
    results = await compare({"v": variant}, make_cases(**case), model=stub.model())
    assert results.failures().to_dict("index") == {("v", kind): {"trials": 1, "cases": ["c0"]}}


def respond_with_addition(request):
    """Call `add` with operands chosen from the prompt, then reply with the tool's result."""
    if request["messages"][-1]["role"] == "tool":
        return get_last_message(request)[-2]
    return make_tool_reply("add", {"a": 1, "b": 4 if "four" in get_last_message(request) else 2})


async def run_addition_study(stub, **options):
    tool_calls = []

    def add(a: int, b: int) -> int:
        tool_calls.append((a, b))
        return a + b

    async def adder(run, question):
        return await react(run, question, Tools(add))

    stub.script(respond_with_addition)
    return await compare([adder], make_cases(1, "5"), model=stub.model(), **options), tool_calls


@pytest.mark.parametrize(
    ("step", "change", "live_calls", "expected_tool_calls"),
    [
        (1, {"prompt": "one and four"}, 2, [(1, 4)]),
        (1, {"prompt": lambda messages: [{"role": "user", "content": "four"}]}, 2, [(1, 4)]),
        (
            1,
            {"result": make_tool_reply("add", {"a": 2, "b": 3}).body["choices"][0]["message"]},
            1,
            [(2, 3)],
        ),
        (2, {"result": 5}, 1, []),
        (3, {"result": "5"}, 0, [(1, 2)]),
    ],
)
async def test_a_fork_makes_live_calls_only_after_its_step(
    stub, step, change, live_calls, expected_tool_calls
):
    results, tool_calls = await run_addition_study(stub, mode="fresh")
    forked = await results.fork("adder", "c0", step, **change)
    assert (results.runs[0].passed, forked.runs[0].passed, tool_calls[1:]) == (
        False,
        True,
        expected_tool_calls,
    )
    assert len(stub.requests) - 2 == forked.spent.calls == live_calls
    if "prompt" in change:
        assert "four" in stub.requests[-1]["messages"][0]["content"]
    replayed, _ = await run_addition_study(stub, mode="replay")
    assert replayed.runs[0].output == "3"
    assert (await replayed.fork("adder", "c0", step, **change)).runs[0].passed
    marked = replayed.side_by_side(("adder", "c0"), forked.runs[0])
    assert f"first differ at step {step} of the first" in repr(marked)
    assert marked.bundle["text/html"].count("first difference") == 2


async def test_a_value_in_a_forked_prompt_is_grounded(stub):
    def refund(order: Annotated[int, Grounded]): ...

    stub.script(
        lambda r: "ok" if len(r["messages"]) > 1 else make_tool_reply("refund", {"order": 1084})
    )
    results = await compare({"v": make_agent(refund)}, make_cases(), model=stub.model())
    forked = await results.fork("v", "c0", 1, prompt="Refund 1084")
    assert (results.runs[0].status, forked.runs[0].status) == ("needs_input", "ok")


async def test_a_fork_distinguishes_identical_calls(stub):
    async def ask_three_times(run, question):
        return [await run.ask(question) for _ in range(3)]

    stub.script("a", "b", "c")
    results = await compare(
        [ask_three_times], make_cases(), model=stub.model(), budget=Budget(calls=3)
    )
    assert (await results.fork("ask_three_times", "c0", 2, result="x")).runs[0].output == [
        "a",
        "x",
        "c",
    ]


async def test_a_diverging_fork_stops_before_any_request_or_write(stub):
    tickets = iter(range(9))
    refunds = []

    def refund(ticket: int):
        refunds.append(ticket)

    async def variant(run, question):
        await Tools(refund).call(run, "refund", {"ticket": next(tickets)})
        return await run.ask(str(refunds))

    results = await compare([variant], make_cases(), model=stub.model())
    with pytest.raises(StudyError, match="went another way at refund"):
        await results.fork("variant", "c0", 1, result="declined")
    assert (refunds, len(stub.requests)) == ([0], 1)


async def test_an_invalid_fork_raises_with_the_cause(stub):
    results, _ = await run_addition_study(stub)
    for step, change, message in [
        (9, {"result": 1}, "steps 1 to 3"),
        (2, {"prompt": "x"}, "has no prompt"),
        (1, {}, "give prompt= or result="),
    ]:
        with pytest.raises(ValueError, match=message):
            await results.fork("adder", "c0", step, **change)
    results.save("saved.json")
    for copied in (Results.load("saved.json"), pickle.loads(pickle.dumps(results))):
        with pytest.raises(ValueError, match="needs results from `compare`"):
            await copied.fork("adder", "c0", 2, result=5)


async def test_an_explanation_is_attributed_to_the_model_and_recorded(stub):
    results, _ = await run_addition_study(stub)
    stub.script("It added the wrong number.")
    for _ in range(2):
        explanation = await results.explain("adder", "c0")
    assert explanation == "Written by scripted, which may be wrong: It added the wrong number."
    assert len(stub.requests) == 3 and 'add({"a": 1, "b": 2}) gave: 3' in get_last_message(
        stub.requests[-1]
    )


async def test_the_dashboard_diagnoses_and_forks(stub):
    dashboard = (await run_addition_study(stub, repeats=2))[0].dashboard()
    assert "wrong answer" in dashboard.diagnosis.value and "react" in dashboard.diagnosis.value
    dashboard.outcome.value, dashboard.picker.chosen = "failed: wrong answer", 0
    inspector = dashboard.inspector
    inspector.beside.value = 0
    assert "Every call went the same way" in dashboard.trace.value
    inspector.change.value = (2, "result")
    assert inspector.text.value == "3"
    inspector.text.value = "5"
    inspector.fork.click()
    await inspector.fork_task
    assert "paid for 1 call" in dashboard.trace.value and "passed" in dashboard.trace.value
