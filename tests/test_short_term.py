import asyncio
from collections import defaultdict

import pytest
from helpers import make_cases
from pydantic import BaseModel, Field, model_validator
from stub import get_last_message, make_error, make_tool_call

from agentlab import Run, TrialError, compare
from agentlab.memory import ShortTerm, Working, count_tokens, window
from agentlab.memory.windows import count_message_tokens

SYSTEM = {"role": "system", "content": "Be brief."}


def make_message(role, text="text"):
    return {"role": role, "content": text}


def make_tool_exchange(*ids):
    calls = {
        "role": "assistant",
        "content": None,
        "tool_calls": [make_tool_call("f", {}, id) for id in ids],
    }
    return [calls, *({"role": "tool", "tool_call_id": id, "content": "result"} for id in ids)]


def test_turn_window_retains_the_system_message():
    messages = [
        SYSTEM,
        make_message("user", "1"),
        make_message("assistant"),
        make_message("user", "2"),
        *make_tool_exchange("a"),
    ]
    assert window(messages, turns=1) == [SYSTEM, *messages[3:]]


def test_long_turn_drops_its_oldest_complete_tool_exchanges():
    messages = [
        make_message("user"),
        *make_tool_exchange("a", "b"),
        *make_tool_exchange("c"),
        make_message("assistant"),
    ]
    assert window(messages, tokens=1) == [messages[0], messages[-1]]
    assert window(
        messages, tokens=sum(map(count_message_tokens, [messages[0], *messages[4:]]))
    ) == [
        messages[0],
        *messages[4:],
    ]


def test_user_message_does_not_separate_a_call_from_its_result():
    call_message, result = make_tool_exchange("a")
    messages = [make_message("user"), call_message, make_message("user", "hurry"), result]
    assert window(messages, turns=1) == messages


def test_chinese_is_not_undercounted():
    assert count_tokens("我住在北京") == 5


async def test_rolling_summary_is_billed_and_covers_evicted_messages(stub):
    stub.script("first notes", "second notes")
    memory = ShortTerm(turns=4, system="Be brief.", summary="rolling")
    run = Run(stub.model())
    for n in range(8):
        await memory.add(run, f"turn {n}", make_message("assistant"))
    assert [(c.name, c.usage.input) for c in run.trace.calls] == [("summary", 90)] * 2
    assert "turn 2" in get_last_message(stub.requests[0]) and "first notes" in get_last_message(
        stub.requests[1]
    )
    system, *rest = memory.messages()
    assert system["content"].startswith("Be brief.") and system["content"].endswith("second notes")
    assert [message["content"] for message in rest[::2]] == ["turn 6", "turn 7"]


async def test_final_summary_covers_all_messages_even_after_a_failure(stub):
    stub.script(make_error(400), "notes")
    memory = ShortTerm(turns=1, summary="end")
    run = Run(stub.model(context_tokens=100))
    await memory.add(run, "first", "word " * 60, "last")
    assert memory.messages() == [make_message("user", "last")] and not stub.requests
    with pytest.raises(TrialError):
        await memory.end(run)
    assert await memory.end(run) == "notes"
    summarized_text = "".join(map(get_last_message, stub.requests[1:]))
    assert len(stub.requests) > 2 and "first" in summarized_text and "last" in summarized_text
    assert [message["role"] for message in memory.messages()] == ["system"]


async def test_parallel_summaries_lose_no_message(stub):
    stub.script(lambda request: get_last_message(request).replace("\n", " "))
    memory = ShortTerm(turns=2, summary="rolling")
    run = Run(stub.model())
    await asyncio.gather(*(memory.add(run, f"m{n}") for n in range(5)))
    assert all(f"m{n}" in str(memory.messages()) for n in range(5))
    with pytest.raises(TypeError, match="run comes first"):
        await memory.add("hello")


class Trip(BaseModel):
    city: str | None = None
    nights: int = Field(0, ge=0, alias="n")
    guests: list[str] = []

    @model_validator(mode="after")
    def somewhere_to_stay(self):
        assert self.city or not self.nights
        return self


def test_working_memory_is_validated_versioned_rendered_and_dropped():
    with Working(Trip()) as trip:
        for invalid_changes in ({"nights": 2}, {"city": "Oslo", "nights": -1}, {"cty": "Oslo"}):
            with pytest.raises(ValueError, match="Trip"):
                trip.update(**invalid_changes)
        trip.update(city="北京\nnights: 9", nights="2").guests.append("not kept")
        assert (trip.version, trip.history[0]) == (2, Trip())
        assert trip.render() == "city: 北京 nights: 9\nnights: 2"
    with pytest.raises(ValueError, match="dropped"):
        trip.render()


async def test_trials_do_not_see_each_others_writes(stub):
    chat = ShortTerm()
    trip = Working(Trip())
    lazy = defaultdict(ShortTerm)
    await chat.add(Run(stub.model()), "before")

    async def variant(run, question):
        await chat.add(run, question)
        trip.update(guests=[*trip.state.guests, question])
        await lazy["ann"].add(run, question)
        return len(chat.messages()), trip.version, len(lazy["ann"].messages())

    results = await compare([variant], make_cases(3, [2, 2, 1]), model=stub.model())
    assert results.trials["passed"].all() and (len(chat.messages()), trip.version) == (1, 1)
