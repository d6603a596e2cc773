import asyncio
import copy
import threading

import pytest
from helpers import add, make_cases, run_single_trial
from stub import get_last_message, make_error, make_reply, make_tool_reply

from agentlab import (
    Budget,
    Case,
    ReplayMiss,
    Results,
    Run,
    Tools,
    TrialError,
    compare,
    react,
    start,
    tool,
)
from agentlab.flows import failure, parallel, partial, shadow, step, success, vote


async def ask(run, question):
    return await run.ask(question)


async def ask_simply(run, question):
    return await run.ask(f"simply {question}")


async def test_last_retry_uses_simpler_before_the_fallback(stub):
    stub.script(make_error(400))
    wrapped_step = step(ask, retries=2, simpler=ask_simply, fallback=str.upper)
    assert await wrapped_step(Run(stub.model()), "q") == "Q"
    assert list(map(get_last_message, stub.requests)) == ["q", "q", "simply q"]
    with pytest.raises(ValueError, match="retries is 0, 1 or 2"):
        step(ask, retries=3)


async def test_a_timeout_and_its_fallback_replay_the_same(stub):
    stub.script(make_reply("late", delay=2), "ok")
    variant = step(ask, timeout=0.3, retries=1, fallback="default")
    for mode in ("record", "replay", "record"):
        row = await run_single_trial(variant, stub.model(), mode=mode)
        assert (row.output, row.calls) == ("ok", 2)
    assert len(stub.requests) == 2


async def test_a_reported_failure_is_retried_on_fresh_arguments(stub):
    received = []

    @step(retries=1, fallback=None)
    def mutate_and_fail(items):
        received.append(list(items))
        items.append("spoilt")
        return failure("no good")

    assert await mutate_and_fail(run := Run(stub.model()), []) is None
    assert received == [[], []]
    assert [s.error for s in run.trace.spans if s.name == "attempt"] == [
        "mutate_and_fail: no good"
    ] * 2


@pytest.mark.parametrize(
    ("options", "expected_call_count"), [({}, 1), ({"risk": "write"}, 1), ({"risk": "read"}, 3)]
)
async def test_a_retry_never_repeats_a_write(stub, options, expected_call_count):
    payments = []
    tools = Tools(tool(lambda: payments.append(1), name="pay", **options))

    async def pay_then_fail(run, _):
        await tools.call(run, "pay")
        raise RuntimeError("after paying")

    assert (await run_single_trial(step(pay_then_fail, retries=2), stub.model())).status == "error"
    assert len(payments) == expected_call_count


async def test_fallback_propagates_replay_miss_hand_over_and_limit(stub):
    async def hand_over_task(run, _):
        run.hand_over("for a person")

    async def ask_forever(run, question):
        while True:
            await run.ask(question)

    with pytest.raises(ReplayMiss):
        await run_single_trial(step(ask, fallback="ok"), stub.model(), mode="replay")
    assert (
        await run_single_trial(step(hand_over_task, fallback="ok"), stub.model())
    ).status == "handed_over"
    variant = step(ask_forever, timeout=9, budget=Budget(calls=5), fallback="ok")
    assert (
        await run_single_trial(variant, stub.model(), budget=Budget(calls=2))
    ).status == "call_limit"


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (partial("Oslo", "When?"), "Oslo on Monday"),
        (success("Oslo", 0.4, "When?"), "Oslo on Monday"),
        (success("Oslo", 0.9), "Oslo"),
    ],
)
async def test_partial_or_low_confidence_result_triggers_a_follow_up(stub, result, expected):
    variant = step(lambda _: result, follow_up=lambda city, day: f"{city} on {day}")
    row = await run_single_trial(variant, stub.model(), expected, case={"answers": ["Monday"]})
    assert row.passed and row.questions == (expected != "Oslo")


async def test_a_sub_agent_has_its_own_budget_inside_the_runs(stub):
    numbers = iter(range(99))
    stub.script(
        lambda r: make_tool_reply("add", {"a": next(numbers), "b": 1}) if r.get("tools") else "ok"
    )

    async def agent(run, question):
        return await react(run, question, Tools(add))

    row = await run_single_trial(step(agent, budget=Budget(calls=3), fallback=ask), stub.model())
    assert (row.status, row.output, row.calls, row.input_tokens) == ("ok", "ok", 4, 360)
    row = await run_single_trial(step(agent, budget=Budget(tokens=150)), stub.model())
    assert (row.status, row.error) == ("token_limit", "The step agent reached Budget(tokens=150).")


async def test_a_steps_budget_sets_only_the_limits_it_names(stub):
    run = Run(stub.model(), Budget(call_output_tokens=16_000))
    await step(ask, budget=Budget(calls=4))(run, "q")
    assert stub.requests[0]["max_tokens"] == 16_000


async def test_uncopyable_arguments_raise_instead_of_falling_back(stub):
    with pytest.raises(TypeError, match="needs a copy of its arguments"):
        await step(str, retries=1, fallback="default")(Run(stub.model()), threading.Lock())


async def test_shadow_and_human_time_do_not_count_toward_a_timeout(stub):
    async def respond_slowly(_):
        await asyncio.sleep(0.4)
        return "late"

    async def ask_human(run, question):
        return await run.human(question)

    run = Run(stub.model(), human=respond_slowly)
    assert (
        await step(shadow(str.upper, respond_slowly), timeout=0.3, fallback=None)(run, "a") == "A"
    )
    assert await step(ask_human, timeout=0.3, fallback=None)(run, "a") == "late"


async def test_a_sub_agent_cannot_catch_its_limit(stub):
    async def suppress_errors(run, question):
        for _ in range(9):
            try:  # noqa: SIM105
                await run.ask(question)
            except Exception:
                pass
        return "unstoppable"

    row = await run_single_trial(
        step(suppress_errors, budget=Budget(calls=2), fallback="ok"), stub.model()
    )
    assert (row.output, row.calls) == ("ok", 2)


async def test_background_task_of_a_timed_out_step_cannot_write(stub):
    payments = []
    background_tasks = []

    async def write_after_delay(run):
        await asyncio.sleep(0.1)
        await Tools(tool(lambda: payments.append(1), name="pay")).call(run, "pay")

    async def respond_slowly(run, _):
        background_tasks.append(asyncio.create_task(write_after_delay(run)))
        await asyncio.sleep(9)

    await run_single_trial(
        step(respond_slowly, timeout=0.02, fallback=lambda _: asyncio.sleep(0.3)), stub.model()
    )
    assert background_tasks[0].cancelled() and not payments


async def test_shadow_is_billed_separately_and_lists_disagreements(stub):
    stub.script(
        lambda r: (
            make_reply("no", delay=0.6) if get_last_message(r) == "simply question 1" else "ok"
        )
    )
    for mode in ("record", "replay"):
        options = {"mode": mode, "budget": Budget(calls=1)}
        results = await compare(
            [shadow(ask, ask_simply)], make_cases(2), model=stub.model(), **options
        )
        results.save("saved.json")
        for loaded_results in (results, Results.load("saved.json")):
            row = loaded_results.summary().iloc[0]
            assert (row.completion, row.calls, row.tokens, row.shadow_tokens) == (1, 1, 100, 100)
            disagreements = loaded_results.shadows().query("not agree")
            assert disagreements[["case", "primary", "shadow"]].values.tolist() == [
                ["c1", "ok", "no"]
            ]
        assert results.trials["latency"].max() < 0.6
    assert "shadow steps of ask are not in the figures" in repr(results)


async def test_shadow_has_no_side_effects(stub):
    payments = []

    async def primary(run, items):
        return [items, run.world]

    async def call_write_tool(run, items):
        return (await Tools(tool(lambda: payments.append(1), name="pay")).call(run, "pay")).status

    async def mutate_inputs(run, items):
        items.append("x")
        run.world["x"] = 1

    async def ask_human(run, items):
        return await run.human("Well?")

    async def sleep_past_timeout(run, items):
        await asyncio.sleep(30)

    async def variant(run, items):
        for candidate in (call_write_tool, mutate_inputs, ask_human, sleep_past_timeout):
            await shadow(primary, candidate, budget=Budget(seconds=0.2))(run, items)
        await shadow(primary, mutate_inputs, world=copy.deepcopy)(run, items)
        return items, await run.human("Mine?")

    world = {}
    case = Case(id="c", input=[], expected=[[], "yes"], answers=["yes"])
    results = await compare([variant], [case], model=stub.model(), world=lambda: world)
    assert results.trials["passed"].all() and not payments and not world
    assert list(results.shadows()["shadow"]) == [
        *("proposed", "(no_world)", "(needs_input)", "(timeout)", None)
    ]


async def test_shadow_runs_in_a_direct_call_and_a_resumed_job(stub):
    shadowed_step = shadow(ask, ask_simply)
    assert await shadowed_step(run := Run(stub.model()), "q") == "ok" and run.trace.shadows[0].agree
    for _ in range(2):
        job = await start(shadowed_step, "q", model=stub.model(), journal="job.jsonl")
        assert (job.output, len(job.trace.shadows)) == ("ok", 1)
    assert len(stub.requests) == 4


async def test_votes_keep_their_own_samples_and_failures_abstain(stub):
    stub.script("a", make_error(400), "b", "b")

    async def run_vote(run, question):
        return await vote(run, ask, question, n=4)

    for mode in ("record", "replay"):
        assert (await run_single_trial(run_vote, stub.model(), "b", mode=mode)).passed


async def test_a_judge_is_asked_only_when_voters_differ(stub):
    run = Run(stub.model())
    judge = {"judge": lambda given, answers: f"{given}: {answers}"}
    assert await vote(run, [str.upper, str.lower], "Q", **judge) == "Q: ['Q', 'q']"
    assert await vote(run, [str.upper, str.lower], "Q", key=str.lower, **judge) == "Q"
    with pytest.raises(TrialError, match=r"Nobody voted.*ValueError"):
        await vote(run, int, "Q")


async def test_sections_run_concurrently_and_a_failure_cancels_the_rest(stub):
    barrier = asyncio.Barrier(2)
    run = Run(stub.model())

    async def wait_at_barrier(text):
        await barrier.wait()
        return text

    assert await parallel(run, {"a": wait_at_barrier, "b": wait_at_barrier}, "x") == {
        "a": "x",
        "b": "x",
    }
    with pytest.raises(ValueError, match="invalid literal"):
        await parallel(run, {"waits": wait_at_barrier, "fails": int}, "x")
    assert run.trace.spans[-2].status == "cancelled"
