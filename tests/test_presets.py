import asyncio
import json
import time
from typing import Annotated

import pytest
from helpers import Sum, add, asks, make_action, make_agent, make_cases, run_single_trial
from pydantic import BaseModel, Field
from stub import (
    USAGE,
    Answer,
    make_delta,
    make_error,
    make_reply,
    make_responses_reply,
    make_stream,
    make_tool_reply,
)

from agentlab import Budget, Model, ModelUnavailable, Run, compare
from agentlab.models.address import resolve_address
from agentlab.models.presets import load_presets

KEY = "secret-0123456789"
TERMS = {"a": 2, "b": 3}
REASONING_ITEM = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "opaque"}
CALL = {"type": "function_call", "call_id": "c1", "name": "add", "arguments": json.dumps(TERMS)}


async def ask_sum(run, question):
    terms = await run.ask(question, Sum, examples=[("1 + 1", {"a": 1, "b": 1})])
    return terms.a + terms.b


def collect_notes(results):
    return [note for trial in results.runs for span in trial.trace.calls for note in span.notes]


@pytest.mark.parametrize("name", load_presets())
async def test_each_preset_gets_a_typed_answer_and_a_tool_call(stub, name):
    stub.script(TERMS, make_tool_reply("add", TERMS), "5")
    variants = [ask_sum, make_agent(add)]
    model = stub.model(preset=name)
    results = await compare(variants, make_cases(1, 5), model=model, concurrency=1)
    assert results.trials.passed.all()
    assert all(load_presets()[name].max_tokens_field in request for request in stub.requests)


def test_the_released_presets_exist_and_an_unknown_name_is_rejected():
    released = "openai azure ollama vllm llama.cpp deepseek qwen gemini anthropic openrouter"
    assert set(released.split()) <= load_presets().keys()
    with pytest.raises(ValueError, match=r"no preset 'olama'.*ollama"):
        Model("m", preset="olama")


@pytest.mark.parametrize(
    ("base_url", "preset", "url", "gets_key"),
    [
        (None, "deepseek", "https://api.deepseek.com", True),
        ("https://api.deepseek.com/v1", None, "https://api.deepseek.com/v1", True),
        ("http://api.deepseek.com/v1", None, "http://api.deepseek.com/v1", False),
        ("https://api.deepseek.com.example/v1", None, "https://api.deepseek.com.example/v1", False),
        ("https://gateway.example/v1", "deepseek", "https://gateway.example/v1", False),
        ("https://mine.openai.azure.com/", None, "https://mine.openai.azure.com/openai/v1", True),
        ("http://127.0.0.1:11434", "ollama", "http://127.0.0.1:11434/v1", False),
    ],
)
def test_provider_key_is_sent_only_to_its_provider(monkeypatch, base_url, preset, url, gets_key):
    monkeypatch.setenv("OPENAI_API_KEY", "not this one")
    for name in ("DEEPSEEK_API_KEY", "AZURE_OPENAI_API_KEY"):
        monkeypatch.setenv(name, KEY)
    address = resolve_address(base_url, None, preset)
    assert (address.url, address.key) == (url, KEY if gets_key else "")


async def test_a_missing_key_is_named_before_any_request():
    with pytest.raises(ModelUnavailable, match="set GEMINI_API_KEY"):
        await compare([asks], make_cases(), model=Model("gemini-x", preset="gemini"))


async def test_headers_and_a_query_are_sent_and_never_shown(stub):
    stub.script(make_error(400, f"odd header {KEY}"))
    model = Model("m", base_url=f"{stub.url}?api-version=1", headers={"Api-Key": KEY})
    row = await run_single_trial(asks, model)
    assert (stub.headers[0]["api-key"], stub.paths) == (KEY, ["/v1/chat/completions?api-version=1"])
    assert row.error == "HTTP 400: odd header [key]" and KEY not in repr(vars(model))


async def test_preset_adaptation_notes_are_replayed(stub):
    stub.script(TERMS)
    live = await compare([ask_sum], make_cases(1, 5), model=stub.model(preset="deepseek"))
    (request,) = stub.requests
    assert request["response_format"] == {"type": "json_object"}
    assert '"required": ["a", "b"]' in request["messages"][0]["content"]
    replayed = await compare(
        [ask_sum], make_cases(1, 5), model=stub.model(preset="deepseek"), mode="replay"
    )
    assert collect_notes(live) == collect_notes(replayed) and "JSON mode" in collect_notes(live)[0]


async def test_unsupported_fields_are_omitted_and_extra_fields_are_sent(stub):
    results = await compare(
        [asks], make_cases(), model=stub.model(preset="gemini", seed=1, top_k=2)
    )
    assert "seed" not in stub.requests[0] and stub.requests[0]["top_k"] == 2
    assert collect_notes(results) == ["left out seed, which this server refuses"]
    await run_single_trial(asks, stub.model("other", preset="openrouter"))
    assert stub.requests[1]["provider"] == {"require_parameters": True}


async def test_unsupported_schema_bounds_are_validated_locally(stub):
    class Rating(BaseModel):
        minimum: Annotated[int, Field(ge=1)]

    stub.script({"minimum": 0}, {"minimum": 2})
    assert (await Run(stub.model(preset="anthropic")).ask("?", Rating)).minimum == 2
    schema = stub.requests[0]["response_format"]["json_schema"]["schema"]
    assert schema["properties"] == {"minimum": {"type": "integer"}}


async def test_schema_is_sent_in_the_prompt_without_response_format_support(stub):
    rejection = make_error(400, "This response_format type is unavailable now")
    stub.script(lambda request: rejection if "response_format" in request else TERMS)
    results = await compare([ask_sum], make_cases(3, 5), model=stub.model(), concurrency=1)
    assert results.trials.passed.all() and results.trials.input_tokens.tolist() == [90] * 3
    assert len(stub.requests) == 5 and len(collect_notes(results)) == 3


async def test_invalid_schema_does_not_affect_other_requests(stub):
    stub.script(make_error(400, "Invalid schema for response_format: 'x' is not permitted"), TERMS)
    results = await compare([ask_sum], make_cases(2, 5), model=stub.model(), concurrency=1)
    assert results.trials.status.tolist() == ["bad_request", "ok"] and not collect_notes(results)


@pytest.mark.parametrize(
    "rejection",
    [
        make_error(400, "library/llama3:latest does not support tools"),
        make_error(400, '"auto" tool choice requires --enable-auto-tool-choice to be set'),
        make_error(404, "No endpoints found that support tool use"),
        make_error(500, "tools param requires --jinja flag"),
    ],
)
async def test_a_server_without_tools_gets_json_actions(stub, rejection):
    stub.script(rejection, make_action("add", TERMS), make_action("final_answer", {"value": "5"}))
    results = await compare([make_agent(add)], make_cases(1, 5), model=stub.model())
    row = results.trials.iloc[0]
    last_request = stub.requests[-1]
    assert (row.passed, row.calls, row.tool_calls) == (True, 2, 1)
    assert (
        "tools" not in last_request and "Add two numbers" in last_request["messages"][0]["content"]
    )
    assert [m["role"] for m in last_request["messages"]] == ["system", "user", "assistant", "user"]
    assert (
        collect_notes(results) == ["this server has no tool calls: asked for one JSON action"] * 2
    )


async def test_unsupported_tool_choice_becomes_an_instruction(stub):
    stub.script(
        make_error(400, "Thinking mode does not support this tool_choice"),
        make_tool_reply("add", TERMS),
    )
    tools = [{"type": "function", "function": {"name": "add"}}]
    messages = [{"role": "user", "content": "?"}]
    reply = await Run(stub.model()).chat(messages, tools=tools, tool_choice="required")
    assert reply.message["tool_calls"] and stub.requests[1]["tool_choice"] == "auto"


async def test_responses_api_receives_reasoning_items_with_store_disabled(stub):
    stub.script(make_responses_reply(REASONING_ITEM, CALL), make_responses_reply("5"))
    row = await run_single_trial(
        make_agent(add), stub.model("gpt-6-luna", preset="openai", reasoning_effort="low"), 5
    )
    assert (row.passed, row.input_tokens, row.output_tokens) == (True, 180, 20)
    last_request = stub.requests[1]
    assert stub.paths == ["/v1/responses"] * 2 and last_request["store"] is False
    assert (
        last_request["input"][1:3] == [REASONING_ITEM, CALL]
        and last_request["input"][3]["call_id"] == "c1"
    )
    assert (last_request["tools"][0]["name"], last_request["reasoning"]) == (
        "add",
        {"effort": "low"},
    )


async def test_rejection_that_names_the_responses_api_switches_to_it(stub):
    stub.script(
        make_error(400, "To use function tools, use /v1/responses."), make_responses_reply("5")
    )
    assert (await run_single_trial(make_agent(add), stub.model(), 5)).passed
    assert stub.paths == ["/v1/chat/completions", "/v1/responses"]


async def test_responses_api_typed_output_usage_and_truncation(stub):
    usage = {"input_tokens": 50, "output_tokens": 9, "input_tokens_details": {"cached_tokens": 40}}
    incomplete = make_responses_reply(
        REASONING_ITEM, status="incomplete", incomplete_details={"reason": "max_output_tokens"}
    )
    stub.script(make_responses_reply(json.dumps(TERMS), usage=usage), incomplete)
    results = await compare(
        [ask_sum, asks], make_cases(1, 5), model=stub.model(api="responses"), concurrency=1
    )
    assert results.trials.status.tolist() == ["ok", "cut_off"]
    assert results.trials.cached_tokens[0] == 40
    assert stub.requests[0]["text"]["format"]["schema"]["required"] == ["a", "b"]


async def test_cumulative_stream_usage_is_not_summed(stub):
    totals = [{"prompt_tokens": 20, "completion_tokens": n} for n in (1, 2, 3)]
    chunks = [make_delta(content="o", usage=totals[0]), make_delta("stop", totals[1], content="k")]
    stub.script(make_stream(*chunks, {"choices": [], "usage": totals[2]}, b"[DONE]"))
    row = await run_single_trial(asks, stub.model(stream=True))
    assert (row.passed, row.input_tokens, row.output_tokens) == (True, 20, 3)
    assert stub.requests[0]["stream_options"] == {"include_usage": True}


async def test_streamed_calls_are_merged_and_a_truncated_stream_is_retried(stub):
    def make_call_delta(arguments, **fields):
        function = {"arguments": arguments} | ({"name": "add"} if fields else {})
        return make_delta(tool_calls=[{"index": 0, "function": function, **fields}])

    calls = [
        make_call_delta('{"a": 1,', id="x"),
        make_call_delta('"b": 1}'),
        make_call_delta(json.dumps(TERMS), id="y"),
    ]
    completed_event = {"type": "response.completed", "response": make_responses_reply("5").body}
    stub.script(
        make_stream(make_delta(content="hal")),
        make_stream(*calls, make_delta("tool_calls", USAGE)),
        make_reply("5"),
    )
    row = await run_single_trial(make_agent(add), stub.model(stream=True), 5)
    assert (row.passed, row.calls, row.tool_calls) == (True, 2, 2)
    stub.script(make_stream({"type": "response.created"}, completed_event))
    assert (
        await run_single_trial(asks, stub.model("other", stream=True, api="responses"), 5)
    ).passed


@pytest.mark.parametrize("body", [{"output": [1]}, {"output": [{"type": "message"}]}, {"usage": 1}])
async def test_malformed_response_is_an_endpoint_error(stub, body):
    stub.script(Answer(body))
    assert (
        await run_single_trial(asks, stub.model(api="responses", retries=0))
    ).status == "endpoint_error"


async def test_a_rate_limit_is_shared_and_its_queue_is_neither_latency_nor_a_timeout(stub):
    model = stub.model(requests_per_minute=300)
    results = await compare([asks], make_cases(8), model=model, budget=Budget(seconds=1))
    assert results.trials.passed.all() and stub.times[-1] - stub.times[0] > 1.2


async def test_token_rate_limit_uses_reported_usage(stub):
    await compare([asks], make_cases(3), model=stub.model(tokens_per_minute=12_000), concurrency=1)
    assert stub.times[-1] - stub.times[0] > 0.9


async def test_retry_after_pauses_all_trials(stub):
    async def ask_after_delay(run, question):
        await asyncio.sleep(0.5)
        return await run.ask(question)

    stub.script(make_error(429, retry_after=1.5), "ok")
    await compare([asks, ask_after_delay], make_cases(), model=stub.model())
    assert min(stub.times[1:]) - stub.times[0] >= 1.5


async def test_rate_limit_preserves_the_latency_of_parallel_calls(stub):
    async def ask_in_parallel(run, question):
        return (await asyncio.gather(*(run.ask(f"{question} {n}") for n in range(4))))[0]

    stub.script(make_reply("ok", delay=0.3))
    results = await compare(
        [ask_in_parallel], make_cases(), model=stub.model(requests_per_minute=100)
    )
    calls = results.runs[0].trace.calls
    assert min(call.seconds for call in calls) >= 0.3
    assert results.trials.latency[0] == pytest.approx(max(c.seconds for c in calls), abs=0.3)


async def test_call_cancelled_in_the_queue_has_no_cost(stub):
    async def ask_twice(run, question):
        await asyncio.gather(run.ask("first"), run.ask("second"))

    async def abandon_calls(run, question):
        asyncio.ensure_future(ask_twice(run, question))  # noqa: RUF006
        await asyncio.to_thread(time.sleep, 0.5)

    model = stub.model(requests_per_minute=1)
    await Run(model).ask("exhausts the rate limit")
    results = await compare([abandon_calls], make_cases(), model=model)
    assert (len(stub.requests), results.spent.tokens) == (1, 0)


async def test_ineffective_adaptation_is_not_repeated(stub):
    stub.script(make_error(400, "Unsupported value for max_tokens or max_completion_tokens"))
    assert (await run_single_trial(asks, stub.model())).status == "bad_request" and len(
        stub.requests
    ) == 2


@pytest.mark.parametrize(
    ("fields", "error_message"),
    [
        ({"tools": [{"type": "web_search"}]}, "These tools are not supported"),
        ({"response_format": {"type": "json_object"}}, "response_format is not supported"),
    ],
)
async def test_rejection_of_one_variant_does_not_adapt_other_requests(stub, fields, error_message):
    async def send_unsupported_fields(run, question):
        return (await run.chat([{"role": "user", "content": "odd"}], **fields)).text

    stub.script(make_error(400, error_message), TERMS)
    results = await compare(
        [send_unsupported_fields, ask_sum, make_agent(add)],
        make_cases(),
        model=stub.model(),
        concurrency=1,
    )
    assert stub.requests[-2]["response_format"]["type"] == "json_schema"
    assert "tools" in stub.requests[-1]
    assert (results.trials.status[0] == "ok") == ("tools" not in fields)
