"""Any history, under any limit, is trimmed to a conversation that an endpoint accepts."""

import asyncio
from itertools import count
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stub import Stub, make_tool_call

from agentlab import Run
from agentlab.memory import ShortTerm, window
from agentlab.memory.windows import count_message_tokens

PROPERTY_SETTINGS = settings(derandomize=True, deadline=None, max_examples=200)
TURNS = st.none() | st.integers(1, 4)
TOKENS = st.none() | st.integers(1, 300)


@st.composite
def histories(draw):
    """`n` is the index of each message. A user message may separate a call from its result."""
    messages = [{"role": "system"}, {"role": "user"}]
    ids = map(str, count())
    kinds = st.sampled_from(["user", "user", "assistant", "developer", 1, 3])
    for kind in draw(st.lists(kinds, max_size=15)):
        if isinstance(kind, str):
            messages.append({"role": kind})
            continue
        calls = [make_tool_call("f", {}, next(ids)) for _ in range(kind)]
        results = [{"role": "tool", "tool_call_id": tool_call["id"]} for tool_call in calls]
        remarks = [{"role": "user", "name": "remark"}] * draw(st.integers(0, 1))
        *earlier_results, last_result = draw(st.permutations(results))
        interleaved = draw(st.permutations(earlier_results + remarks))
        messages += [{"role": "assistant", "tool_calls": calls}, *interleaved, last_result]
    texts = st.sampled_from(["", "yes", "我住在北京", "word " * 30])
    return [message | {"n": n, "content": draw(texts)} for n, message in enumerate(messages)]


def assert_valid_window(retained, history, turns, tokens):
    indices = [message["n"] for message in retained]
    assert indices == sorted(set(indices))
    system = [m["n"] for m in history if m["role"] in ("system", "developer")]
    calls = [tool_call["id"] for message in retained for tool_call in message.get("tool_calls", [])]
    assert sorted(calls) == sorted(m["tool_call_id"] for m in retained if m["role"] == "tool")
    questions = [m["n"] for m in history if m["role"] == "user" and "name" not in m]
    last_step = max(m["n"] for m in history if m["role"] == "assistant" or m["n"] in questions)
    required_indices = {*system, questions[-1], *range(last_step, len(history))}
    assert required_indices <= set(indices)
    assert min(set(indices) - set(system)) in questions
    assert turns is None or len(set(indices) & set(questions)) <= turns
    token_count = sum(count_message_tokens(history[index]) for index in indices)
    assert tokens is None or token_count <= tokens or set(indices) == required_indices


@PROPERTY_SETTINGS
@given(histories(), TURNS, TOKENS)
def test_window_is_valid_for_any_history(history, turns, tokens):
    retained = window(history, turns=turns, tokens=tokens)
    assert_valid_window(retained, history, turns, tokens)
    assert retained == [history[message["n"]] for message in retained]
    if turns is None and sum(map(count_message_tokens, history)) <= (tokens or 10_000):
        assert retained == history


@pytest.fixture(scope="module")
def stub():
    server = Stub()
    yield server
    server.stop()


class FakeSummaryRun(Run):
    async def chat(self, messages, **_):
        return SimpleNamespace(text="notes", cut_off=False)


@PROPERTY_SETTINGS
@given(histories(), TURNS, TOKENS, st.sampled_from([None, "rolling", "end"]), st.integers(1, 4))
def test_window_stays_valid_as_messages_are_added(
    stub, history, turns, tokens, summary, batch_size
):
    memory = ShortTerm(turns=turns, tokens=tokens, summary=summary)

    async def add_messages():
        run = FakeSummaryRun(stub.model())
        for start in range(0, len(history), batch_size):
            await memory.add(run, *history[start : start + batch_size])

    asyncio.run(add_messages())
    system, *rest = memory.messages()
    assert system["role"] == "system" and system["content"].startswith(history[0]["content"])
    assert rest == [history[message["n"]] for message in rest]
    assert_valid_window([history[0], *rest], history, turns, tokens)
