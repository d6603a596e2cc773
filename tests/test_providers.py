"""Requests are adapted to what providers accept, and their replies are read as they mean them."""

import json
from pathlib import Path

import pytest
from helpers import Sum
from pydantic import BaseModel, Field, HttpUrl
from stub import (
    USAGE,
    Answer,
    make_delta,
    make_error,
    make_reply,
    make_responses_reply,
    make_stream,
    make_tool_call,
)

from agentlab import Budget, Run, TrialError
from agentlab.errors import UsageError

PNG = b"\x89PNG\r\n\x1a\n"
PNG_URL = "data:image/png;base64,iVBORw0KGgo="
REASONING = {"type": "reasoning", "id": "rs_1", "summary": []}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("\n<think>Bergen?</think>\n\nOslo", "Oslo"),
        ("<think>a</think><think>b</think>Oslo", "Oslo"),
        ("Bergen? No.\n</think>\n\nOslo", "Oslo"),
        ("Bergen? No.</think>Oslo", "Oslo"),
        ([{"type": "thinking", "text": "Bergen?"}, {"type": "text", "text": "Oslo"}], "Oslo"),
        ("End it with </think> and answer.", None),
        ("Write `</think>` there.", None),
        ('{"text": "a</think>b"}', None),
        ("Use <think>x</think> tags.", None),
    ],
)
async def test_answer_excludes_only_leading_reasoning(stub, content, expected):
    stub.script(Answer({"choices": [{"message": {"content": content}}]}))
    assert await Run(stub.model()).ask("?") == (expected or content)


@pytest.mark.parametrize(
    "content",
    [
        'Maybe {"a": 9, "b": 9}.\n</think>\n{"a": 1, "b": 2}',
        'A { is open.\n```json\n{"a": 1, "b": 2}\n```',
        'A "{" is open, so: {"a": 1, "b": 2}',
        'It starts {"a and stops.\n```\n{"a": 1, "b": 2}\n```\nDone.',
    ],
)
async def test_json_is_found_after_prose(stub, content):
    stub.script(content)
    assert await Run(stub.model()).ask("?", Sum) == Sum(a=1, b=2)


@pytest.mark.parametrize("start", ['{"wrong": ', "{wrong: ", "{'wrong': ", "{wrong answer: "])
async def test_part_of_invalid_json_is_not_the_answer(stub, start):
    stub.script(start + '{"a": 9, "b": 9}, ', {"a": 1, "b": 2})
    assert await Run(stub.model()).ask("?", Sum) == Sum(a=1, b=2)


@pytest.mark.parametrize("content", ["", "<think>Bergen or"])
async def test_reasoning_that_uses_max_tokens_gets_the_budget_limit(stub, content):
    stub.script(make_reply(content, finish="length"), "Oslo")
    run = Run(stub.model(), Budget(call_output_tokens=900))
    assert await run.ask("?", max_tokens=40) == "Oslo"
    assert [request["max_tokens"] for request in stub.requests] == [40, 900]
    assert run.trace.calls[0].usage.input == 180


async def test_reasoning_is_never_returned_as_a_cut_off_answer(stub):
    stub.script(make_reply("<think>Bergen or", finish="length"))
    run = Run(stub.model())
    with pytest.raises(TrialError) as raised:
        await run.ask("?")
    assert (raised.value.status, len(stub.requests)) == ("cut_off", 1)
    assert "reasoning" in run.trace.calls[0].notes[0]


@pytest.mark.parametrize(
    ("message", "expected_limit"),
    [
        (
            "maximum context length is 2048 tokens (48 in the messages, 4096 in the completion)",
            2000,
        ),
        ("'max_tokens' is too large. Its context length is 2048 and has 48 input tokens", 2000),
        ("`inputs` tokens + `max_new_tokens` must be <= 2048. Given: 48 `inputs` tokens", 2000),
        ("input length and `max_tokens` exceed context limit: 48 + 4096 > 2048", 2000),
        ("max_tokens is too large: 4096. This model supports at most 2000 completion tokens", 2000),
        ("the valid range of max_tokens is [1, 2000]", 2000),
        ("maximum context length is 2048: 4096 output tokens and at least 1 input tokens", None),
    ],
)
async def test_output_limit_is_lowered_to_fit(stub, message, expected_limit):
    stub.script(make_error(400, message), "ok")
    assert await Run(stub.model()).ask("?") == "ok"
    assert stub.requests[1].get("max_tokens") == expected_limit


async def test_prompt_that_exceeds_the_context_is_not_resent(stub):
    message = "maximum context length is 2048 tokens (3000 in the messages, 4096 in the completion)"
    stub.script(make_error(400, message))
    with pytest.raises(TrialError) as raised:
        await Run(stub.model()).ask("?")
    assert (raised.value.status, len(stub.requests)) == ("context_overflow", 1)


async def test_unsupported_parameter_is_omitted_only_with_the_same_settings(stub):
    stub.script(make_error(400, "Unsupported value: 'temperature' does not support 0."), "ok")
    run = Run(stub.model(temperature=0))
    await run.ask("first")
    await run.ask("second")
    await run.ask("third", reasoning_effort="none")
    assert ["temperature" in request for request in stub.requests] == [True, False, False, True]
    assert run.trace.calls[1].notes == ["left out temperature, which this server refuses"]


async def test_unsupported_stop_is_applied_to_the_reply(stub):
    stub.script(make_error(400, "Unsupported parameter: 'stop'"), "Oslo\nBergen")
    assert await Run(stub.model()).ask("?", stop=["\n"]) == "Oslo"


class Page(BaseModel):
    url: HttpUrl
    total: Sum = Field(description="The terms.")


class Tree(BaseModel):
    children: list["Tree"]


@pytest.mark.parametrize("preset", ["openai", None])
async def test_strict_schema_is_restricted_and_still_validated(stub, preset):
    answers = iter(["not a URL", "https://example.com/"])

    def build_response(request):
        if '"uri"' in json.dumps(request["response_format"]):
            return make_error(400, "Invalid schema for response_format 'reply'")
        return {"url": next(answers), "total": {"a": 1, "b": 2}}

    stub.script(build_response)
    assert (await Run(stub.model(preset=preset)).ask("?", Page)).url.host == "example.com"
    json_schema = stub.requests[-1]["response_format"]["json_schema"]
    expected = {"description": "The terms.", "anyOf": [{"$ref": "#/$defs/Sum"}]}
    assert json_schema["strict"] and json_schema["schema"]["properties"]["total"] == expected


async def test_recursive_schema_is_sent_in_the_prompt_where_unsupported(stub):
    stub.script({"children": []})
    assert await Run(stub.model(preset="anthropic")).ask("?", Tree) == Tree(children=[])
    assert "response_format" not in stub.requests[0]


async def test_unpaired_reasoning_item_is_not_resent(stub):
    details = {"reason": "max_output_tokens"}
    truncated = make_responses_reply(REASONING, status="incomplete", incomplete_details=details)
    stub.script(truncated, make_responses_reply('{"a": 1, "b": 2}'))
    assert await Run(stub.model(api="responses")).ask("?", Sum) == Sum(a=1, b=2)
    assert REASONING not in stub.requests[1]["input"]


async def test_repeated_call_ids_are_unique_in_the_request_only(stub):
    turn = [
        {"role": "assistant", "tool_calls": [make_tool_call("add", {}, id="call_0")]},
        {"role": "tool", "tool_call_id": "call_0", "content": "3"},
    ]
    reply = await Run(stub.model()).chat(turn * 2)
    sent_messages = stub.requests[0]["messages"]
    call_ids = [message["tool_calls"][0]["id"] for message in sent_messages[::2]]
    assert call_ids == [message["tool_call_id"] for message in sent_messages[1::2]]
    assert len(set(call_ids)) == 2 and reply.span.messages == turn * 2


@pytest.mark.parametrize(
    "image", [{"type": "image_url", "image_url": {"url": PNG_URL}}, PNG, Path("receipt.png")]
)
async def test_image_reaches_both_apis(stub, image):
    Path("receipt.png").write_bytes(PNG)
    stub.script("ok", make_responses_reply("ok"))
    for api in ("chat", "responses"):
        await Run(stub.model(api=api)).ask(["Total?", image])
    assert stub.requests[0]["messages"][0]["content"] == [
        {"type": "text", "text": "Total?"},
        {"type": "image_url", "image_url": {"url": PNG_URL}},
    ]
    assert stub.requests[1]["input"][0]["content"][1]["image_url"] == PNG_URL


async def test_path_prompt_is_read_or_rejected(stub):
    Path("receipt.txt").write_text("Taxi")
    await Run(stub.model()).ask(Path("receipt.txt"))
    with pytest.raises(UsageError, match=r"missing\.txt"):
        await Run(stub.model()).ask(Path("missing.txt"))
    assert [request["messages"][0]["content"] for request in stub.requests] == ["Taxi"]


async def test_mislabelled_stream_is_parsed_with_its_service_tier(stub):
    last_chunk = make_delta("stop", USAGE, content="nk>x</think>ok") | {"service_tier": "flex"}
    stub.script(Answer(make_stream(make_delta(content="<thi"), last_chunk).body))
    run = Run(stub.model(stream=True))
    assert await run.ask("?") == "ok"
    assert run.trace.calls[0].usage.service_tier == "flex"
