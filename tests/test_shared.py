import pytest
from helpers import make_cases, run_single_trial
from stub import make_error, make_reply

from agentlab import Price, ReplayMiss, Results, Run, compare
from agentlab.memory import LongTerm, ShortTerm


async def summarize_history(run, history):
    return [await run.ask(history)]


async def ask_after_setup(run, question):
    notes = await run.shared(summarize_history, "history")
    notes.append(question)
    return await run.ask(question) if len(notes) == 2 else "saw another trial's notes"


async def test_a_setup_runs_once_and_is_charged_in_full_to_each_variant(stub):
    stub.script(make_reply("notes", delay=0.3), "ok")
    model = stub.model(price=Price(input=1e4, output=0))
    tables = []
    for mode in ("record", "replay"):
        results = await compare(
            {"a": ask_after_setup, "b": ask_after_setup}, make_cases(4), model=model, mode=mode
        )
        results.save("saved.json")
        tables += [results.trials, Results.load("saved.json").trials]
    assert len(stub.requests) == 9 and all(table.equals(tables[0]) for table in tables)
    totals = tables[0].groupby("variant").sum(numeric_only=True).loc["b"]
    assert (totals.passed, totals.calls, totals.input_tokens, totals.cost) == (
        4,
        5,
        450,
        pytest.approx(4.5),
    )
    assert totals.setup_tokens == 100 and totals.latency >= 0.3
    assert results.steps().loc["a", "tokens"].to_dict() == {"ask": 100, "set-up": 25}
    assert "share of the set-up (a: 25, b: 25)" in repr(results)


async def test_setups_are_keyed_by_arguments_and_closure(stub):
    def make_constant(values):
        return lambda run: values

    async def variant(run, question):
        values = [await run.shared(make_constant([n])) for n in range(2)]
        return [*values, await run.shared(lambda run, text: text, question) == question]

    results = await compare([variant], make_cases(3, [[0], [1], True]), model=stub.model())
    assert results.trials["passed"].all() and len(results.setups) == 5


async def test_trials_inherit_memory_from_their_setup(stub):
    store = LongTerm(embed=None)

    async def fill_memory(run):
        await store.remember("ann", "question zero")
        await (chat := ShortTerm()).add(run, "hello")
        return chat

    async def variant(run, question):
        await (chat := await run.shared(fill_memory)).add(run, question)
        await store.remember("ann", question)
        return len(await store.recall("ann", "question")), len(chat.messages())

    results = await compare([variant], make_cases(3, [2, 2]), model=stub.model())
    assert results.trials["passed"].all() and await store.all("ann") == []


async def test_a_setup_inherits_state_from_earlier_setups(stub):
    chat = ShortTerm()

    async def variant(run, question):
        for day in ("monday", "friday", "monday"):
            await run.shared(chat.add, day)
        return [message["content"] for message in chat.messages()]

    results = await compare([variant], make_cases(3, ["monday", "friday"]), model=stub.model())
    assert results.trials["passed"].all() and len(results.setups) == 2


async def test_failed_setup_fails_its_trials_and_a_replay_miss_propagates(stub):
    with pytest.raises(ReplayMiss):
        await run_single_trial(ask_after_setup, stub.model(), mode="replay")
    stub.script(make_error(400))
    results = await compare([ask_after_setup], make_cases(3), model=stub.model())
    assert list(results.trials["status"]) == ["bad_request"] * 3 and len(stub.requests) == 1


async def test_shared_is_a_plain_step_in_a_standalone_run(stub):
    assert await ask_after_setup(run := Run(stub.model()), "q") == "ok"
    assert [span.name for span in run.trace.spans] == ["summarize_history", "ask", "ask"]
