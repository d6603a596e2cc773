import asyncio
import socket
from contextlib import asynccontextmanager
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import pytest
from helpers import asks, make_cases, run_single_trial
from stub import USAGE, Answer, get_last_message, make_error, make_reply

from agentlab import Model, ModelUnavailable, Price, Run, compare

KEY = "sk-secret-0123456789"


@pytest.mark.parametrize(
    "response",
    [
        make_error(429),
        make_error(500),
        Answer({"choices": []}),
        Answer(b"<html>"),
        Answer(None, status=0),
    ],
)
async def test_transient_failure_is_retried_and_adds_no_tokens(stub, response):
    stub.script(response, "ok")
    row = await run_single_trial(asks, stub.model())
    assert (row.passed, row.calls, row.input_tokens + row.output_tokens) == (True, 1, 100)


async def test_an_empty_reply_that_was_billed_is_counted(stub):
    stub.script(Answer({"choices": [], "usage": USAGE}), "ok")
    row = await run_single_trial(asks, stub.model())
    assert (row.passed, row.input_tokens + row.output_tokens) == (True, 200)


async def test_retry_after_is_applied_and_excluded_from_latency(stub):
    stub.script(make_error(429, retry_after=1.5), "ok")
    results = await compare([asks], make_cases(), model=stub.model())
    (span,) = results.runs[0].trace.calls
    assert stub.times[1] - stub.times[0] >= 1.5 and span.retries == 1
    assert results.trials.latency[0] == pytest.approx(span.seconds, abs=0.5)


async def test_persistent_server_error_fails_its_trial(stub):
    stub.script(make_error(503, "overloaded", retry_after=0))
    row = await run_single_trial(asks, stub.model(retries=2))
    assert (row.status, row.error, len(stub.requests)) == (
        "endpoint_error",
        "HTTP 503: overloaded",
        3,
    )


async def test_http_400_fails_one_trial_without_tokens(stub):
    stub.script(make_error(400), "ok")
    trials = (await compare([asks], make_cases(2), model=stub.model(), concurrency=1)).trials
    assert trials.status.tolist() == ["bad_request", "ok"]
    assert trials.input_tokens.tolist() == [0, 90]


async def test_timeout_applies_to_a_slow_response_body(stub):
    stub.script(make_reply("ok", trickle=0.2))
    row = await run_single_trial(asks, stub.model(timeout=0.5, retries=0))
    assert row.status == "endpoint_timeout" and pd.isna(row.input_tokens)


@pytest.mark.parametrize(
    "rejection", [make_error(401, f"Bad key {KEY}"), make_error(400, "API key not valid")]
)
async def test_a_wrong_key_stops_the_comparison_even_if_caught(stub, rejection):
    async def catch_all_errors(run, question):
        try:
            return await run.ask(question)
        except Exception:
            return "ok"

    stub.script(rejection)
    with pytest.raises(ModelUnavailable, match="Check the API key") as raised:
        await compare(
            [catch_all_errors], make_cases(50), model=stub.model(api_key=KEY), concurrency=2
        )
    assert KEY not in str(raised.value) and len(stub.requests) <= 2


async def test_an_unreachable_endpoint_stops_the_comparison():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        model = Model("m", base_url=f"http://127.0.0.1:{reserved.getsockname()[1]}/v1")
        with pytest.raises(ModelUnavailable, match=r"Cannot reach 127\.0\.0\.1"):
            await compare([asks], make_cases(3), model=model)


async def test_a_missing_openai_key_is_named():
    with pytest.raises(ModelUnavailable, match="set OPENAI_API_KEY"):
        await compare([asks], make_cases(), model=Model("gpt-6-luna"))


async def test_openai_credentials_are_sent_only_to_the_environment_base_url(stub, monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"X-Gateway: {KEY}\nauthorization: Bearer {KEY}")
    await run_single_trial(asks, stub.model())
    assert KEY not in str(stub.headers)
    monkeypatch.delenv("OPENAI_CUSTOM_HEADERS")
    monkeypatch.setenv("OPENAI_BASE_URL", stub.url)
    await run_single_trial(asks, Model("other"))
    assert stub.headers[1]["authorization"] == f"Bearer {KEY}"


async def test_echoed_key_and_prompt_are_not_stored(stub):
    async def ask_confidential(run, _):
        return await run.ask("my diagnosis is confidential")

    stub.script(make_error(400, f"{KEY} cannot send 'my diagnosis is confidential'"))
    model = stub.model(api_key=KEY)
    results = await compare([ask_confidential], make_cases(), model=model, recording="rec")
    results.save("results.json")
    recorded = "".join(path.read_text() for path in Path("rec").rglob("*.jsonl"))
    assert "HTTP 400: [key] cannot send '[prompt]'" in recorded
    assert KEY not in recorded + Path("results.json").read_text() + repr(model) + repr(vars(model))


async def test_request_contains_only_explicit_settings(stub):
    await run_single_trial(asks, stub.model(top_k=5))
    await run_single_trial(asks, stub.model("gpt-6-luna"))
    assert set(stub.requests[0]) == {"model", "messages", "max_tokens", "top_k"}
    assert set(stub.requests[1]) == {"model", "messages", "max_completion_tokens"}


async def test_missing_usage_is_unknown(stub):
    stub.script(make_reply("ok", usage=None))
    results = await compare([asks], make_cases(), model=stub.model(price=Price(input=1, output=1)))
    assert results.trials[["input_tokens", "output_tokens", "cost"]].isna().all(axis=None)
    assert results.summary()[["tokens", "cost"]].isna().all(axis=None)
    assert results.trials.passed.all()


async def test_hidden_reasoning_counts_as_output(stub):
    usage = {"completion_tokens": 198, "prompt_tokens": 20, "total_tokens": 623}
    stub.script(make_reply("ok", usage=usage))
    row = await run_single_trial(asks, stub.model())
    assert (row.output_tokens, row.reasoning_tokens) == (603, 405)


async def test_cache_reads_and_writes_have_their_own_rates(stub):
    details = {"cached_tokens": 900, "cache_write_tokens": 40}
    usage = {"prompt_tokens": 1000, "completion_tokens": 10, "prompt_tokens_details": details}
    stub.script(make_reply("ok", usage=usage))
    price = Price(input=10, output=100, cached=1, cache_write=20)
    results = await compare([asks], make_cases(), model=stub.model(price=price))
    row = results.trials.iloc[0]
    assert (row.input_tokens, row.cached_tokens) == (1000, 900)
    assert row.cost == pytest.approx((600 + 900 + 800 + 1000) / 1e6)
    assert row.cost_no_cache == pytest.approx(11_000 / 1e6)
    hosted = results.priced_as("gpt-6-luna")
    assert hosted.trials.cost[0] == pytest.approx((6 + 9 + 5 + 5) / 1e6)
    assert hosted.label == "scripted, live, priced as gpt-6-luna"


@pytest.mark.parametrize("name", ["scripted", "deepseek-r1:7b", "gpt-oss-20b"])
async def test_a_model_with_no_price_has_unknown_cost(stub, name):
    assert pd.isna((await run_single_trial(asks, stub.model(name))).cost)


def test_unknown_price_name_is_rejected():
    with pytest.raises(ValueError, match="no price for 'no-such-model'"):
        Model("local", price="no-such-model")


async def test_silently_truncated_context_fails_the_trial(stub):
    async def ask_long_prompt(run, _):
        return await run.ask("word " * 4800)

    stub.script(make_reply("ok", usage={"prompt_tokens": 4096, "completion_tokens": 1}))
    row = await run_single_trial(ask_long_prompt, stub.model())
    assert (row.status, row.passed, row.input_tokens) == ("truncated", False, 4096)


@pytest.mark.parametrize(
    "rejection",
    [make_error(403, "Flagged by moderation"), make_error(400, "Over the limit for this API key")],
)
async def test_rejected_prompt_is_not_an_authentication_failure(stub, rejection):
    stub.script(rejection)
    assert (await run_single_trial(asks, stub.model())).status in ("refused", "bad_request")


async def test_extra_body_is_sent_and_extra_headers_are_rejected(stub):
    await run_single_trial(asks, stub.model(extra_body={"top_k": 3}))
    assert stub.requests[0]["top_k"] == 3 and "extra_body" not in stub.requests[0]
    with pytest.raises(ValueError, match="extra_headers") as raised:
        stub.model(extra_headers={"api-key": "secret"})
    assert "secret" not in str(raised.value)


def test_name_override_keeps_the_base_url(stub):
    model = stub.model(typed_output="json")
    assert model.apply_overrides("other", None, None).origin == stub.url
    assert model.apply_overrides("scripted", "http://127.0.0.1:1/v1", None).typed_output == "json"


def test_base_url_override_clears_the_cached_price(stub):
    hosted = Model("deepseek-chat", preset="deepseek")
    assert hosted.billed_pricing is not None
    assert hosted.apply_overrides(None, stub.url, None).billed_pricing is None


async def test_context_manager_serves_concurrent_requests_and_closes_connections(stub):
    prompts = [f"question {index}" for index in range(8)]
    stub.script(lambda request: make_reply(get_last_message(request)))
    async with stub.model() as model:
        session = (await model.get_endpoint())._session
        send_post = session.post
        # No request is sent until all are in progress, so sequential calls would time out.
        barrier = asyncio.Barrier(len(prompts))

        @asynccontextmanager
        async def post_after_barrier(*args, **kwargs):
            await barrier.wait()
            async with send_post(*args, **kwargs) as response:
                yield response

        async with model, asyncio.timeout(30):
            with patch.object(type(session), "post", staticmethod(post_after_barrier)):
                replies = await asyncio.gather(*(Run(model).ask(prompt) for prompt in prompts))
        assert replies == prompts
        connector = session.connector
        assert not connector.closed
    assert connector.closed and not model.is_connected
