"""Fuzz test: for any response body, a trial gets a specific status and readable results."""

import copy
import itertools
import json
import random

import pytest
from helpers import Sum, add, asks, make_cases
from pandas.testing import assert_frame_equal
from stub import (
    USAGE,
    Answer,
    make_delta,
    make_reply,
    make_responses_reply,
    make_stream,
    make_tool_call,
)

from agentlab import Results, Tools, compare, react

CASE_COUNT = 30
EDGE_VALUES = [
    None,
    True,
    0,
    -1,
    1.5,
    1e400,
    float("nan"),
    10**30,
    "",
    "x",
    "\0",
    "\ud83d",
    "[",
    "{}",
]
EDGE_VALUES += [[], {}, [None], [1], ["x"], [[]], [{}], {"x": {}}, [{"text": 1}], {"type": []}]
DEEPLY_NESTED_JSON = ['{"a":%s,"b":2}' % ("[" * depth + "]" * depth) for depth in (150, 300, 600)]
EDGE_VALUES += [
    *DEEPLY_NESTED_JSON,
    *map(json.loads, DEEPLY_NESTED_JSON),
    {"\ud83d": 1},
    '{"\\ud83d":1}',
    '{"a":NaN,"b":1e999}',
]
CALL = make_tool_call("add", {"a": 1, "b": 2})
CALL_ITEM = {"type": "function_call", "call_id": "c", "name": "add", "arguments": '{"a":1,"b":2}'}
REASONING_ITEM = {"type": "reasoning", "id": "r", "summary": []}
ACTION = {"action": {"tool": "add", "arguments": {"a": 1, "b": 2}}}
CHAT_BODIES = [
    make_reply({"a": 1, "b": 2}, refusal=None).body,
    make_reply(None, tool_calls=[CALL], finish="tool_calls").body,
    make_reply(ACTION).body,
    {"choices": [{"message": {"content": [{"type": "text", "text": "x"}], "tool_calls": [CALL]}}]},
]
RESPONSES_BODIES = [
    make_responses_reply(REASONING_ITEM, '{"a":1,"b":2}').body,
    make_responses_reply(REASONING_ITEM, "x", CALL_ITEM).body,
]
CHUNKS = [
    [make_delta(content='{"a":1,'), make_delta(content='"b":2}'), make_delta("stop", USAGE)],
    [
        make_delta(tool_calls=[CALL | {"index": 0}]),
        make_delta(tool_calls=[{"index": 0}]),
        make_delta("stop"),
    ],
]


def iter_locations(value):
    keys = ()
    if isinstance(value, list):
        keys = range(len(value))
    elif isinstance(value, dict):
        keys = value
    for key in keys:
        yield value, key
        yield from iter_locations(value[key])


def mutate_body(rng, bodies):
    """Return one of `bodies` with up to three mutations, which reaches more code than noise."""
    root = [copy.deepcopy(rng.choice(bodies))]
    for container, key in rng.sample(list(iter_locations(root))[1:], rng.randint(0, 3)):
        if isinstance(container, dict) and rng.random() < 0.2:
            del container[key]
        else:
            container[key] = rng.choice(EDGE_VALUES)
    return root[0]


def make_fuzzing_responder(rng, api):
    request_numbers = itertools.count()

    def build_response(request):
        if next(request_numbers) % 9 == 8:  # Ten consecutive failures would stop the study.
            return make_reply("ok") if api == "chat" else make_responses_reply("ok")
        if request.get("stream") and api == "chat":
            response = make_stream(*mutate_body(rng, CHUNKS), b"[DONE]")
        elif request.get("stream"):
            response = make_stream(
                {"type": "response.completed", "response": mutate_body(rng, RESPONSES_BODIES)}
            )
        else:
            response = Answer(
                json.dumps(
                    mutate_body(rng, CHAT_BODIES if api == "chat" else RESPONSES_BODIES)
                ).encode()
            )
        if rng.random() < 0.1:
            noise = [rng.randbytes(9), b"[" * 100_000, b"data: " + b"[" * 100_000]
            response.body = response.body[: rng.choice([0, 40])] + rng.choice(noise)
        return response

    return build_response


async def ask_typed(run, text):
    return await run.ask(text, Sum)


async def run_react(run, text):
    return await react(run, text, Tools(add), output=Sum, max_steps=3)


async def run_react_streaming(run, text):
    return await run_react(run.using(stream=True), text)


async def call_openai_client(run, text):
    client = run.client()
    messages = [{"role": "user", "content": text}]
    await client.chat.completions.create(model="m", messages=messages)
    async for _ in await client.chat.completions.create(model="m", messages=messages, stream=True):
        pass
    first = await client.responses.create(model="m", input=text)
    options = {"previous_response_id": first.id, "stream": True}
    async for _ in await client.responses.create(model="m", input=text, **options):
        pass


@pytest.mark.parametrize(
    "options", [{"api": "chat"}, {"api": "responses"}, {"api": "chat", "native_tools": False}]
)
async def test_malformed_replies_never_crash_a_comparison(stub, options):
    stub.script(make_fuzzing_responder(random.Random(0), options["api"]))
    variants = [asks, ask_typed, run_react, run_react_streaming, call_openai_client]
    compare_options = {
        "model": stub.model(retries=0, **options),
        "concurrency": 1,
        "progress": False,
    }
    results = await compare(variants, make_cases(CASE_COUNT), **compare_options)
    errors = {
        f"{trial.error[:99]} {str(trial.traceback)[-300:]}"
        for trial in results.runs
        if trial.status == "error"
    }
    assert not errors, "\n\n".join(errors)
    results.save("saved.json")
    results.to_csv("trials.csv")
    results.report("report.html")
    for trial in results.runs:
        results.trace(trial.variant, trial.case)
    assert repr(results)
    assert_frame_equal(Results.load("saved.json").trials, results.trials)
    replayed = await compare(variants, make_cases(CASE_COUNT), mode="replay", **compare_options)
    assert_frame_equal(replayed.trials, results.trials)
