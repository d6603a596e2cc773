"""Classification, retries and redaction of failed requests."""

import asyncio
import base64
import gc
from contextlib import contextmanager, nullcontext
from urllib.parse import quote

import openai
import pytest
from helpers import asks, run_single_trial
from stub import (
    USAGE,
    Answer,
    make_delta,
    make_error,
    make_reply,
    make_responses_reply,
    make_stream,
)

from agentlab import Budget, Model, ModelUnavailable, Run, TrialError
from agentlab.models.failures import parse_error
from agentlab.trace import Span

KEY = "gw/made+up=5d1e90c3aa47"
MESSAGES = [{"role": "user", "content": "?"}]


def make_provider_error(http_status, message="no", **fields):
    return Answer({"error": {"message": message, **fields}}, http_status, {"retry-after": 0})


@pytest.mark.parametrize(
    ("response", "expected_fix"),
    [
        (make_provider_error(401), "api_key="),
        (make_provider_error(402), "Add credit"),
        (make_provider_error(429, code="insufficient_quota"), "Add credit"),
        (make_provider_error(400, "Your credit balance is too low"), "Add credit"),
        (make_provider_error(200, code=402), "Add credit"),
        (make_provider_error(404, code="DeploymentNotFound"), "model name"),
        (Answer({"error": "model 'typo' not found"}, 404), "model name"),
        (make_provider_error(400, "typo is not a valid model ID"), "model name"),
        (Answer({"detail": "Method Not Allowed"}, 405), "base_url"),
        (Answer({"error": "Unexpected endpoint or method."}), "base_url"),
    ],
)
async def test_configuration_failure_names_the_fix_without_retry(stub, response, expected_fix):
    stub.script(response)
    with pytest.raises(ModelUnavailable, match=expected_fix):
        await Run(stub.model()).ask("?")
    assert len(stub.requests) == 1


@pytest.mark.parametrize(
    ("response", "expected_status", "request_count"),
    [
        (make_provider_error(429, "Quota exceeded for this minute"), "endpoint_error", 2),
        (make_provider_error(200, code=503), "endpoint_error", 2),
        (make_provider_error(400, code="context_length_exceeded"), "context_overflow", 1),
        (make_provider_error(400, "prompt is too long: 9000 tokens > 8000"), "context_overflow", 1),
        (make_provider_error(413), "context_overflow", 1),
        (make_stream({"error": {"code": "context_length_exceeded"}}), "context_overflow", 1),
        (make_provider_error(400, code="content_filter"), "refused", 1),
        (make_provider_error(403, "Flagged by moderation"), "refused", 1),
        (Answer({"choices": [{"finish_reason": "content_filter: OTHER"}]}), "refused", 1),
        (make_provider_error(404, "No endpoints found that support image input"), "bad_request", 1),
        (make_provider_error(422, "Bad input: 'Why is my API key invalid?'"), "bad_request", 1),
    ],
)
async def test_failure_has_the_status_of_its_cause(stub, response, expected_status, request_count):
    stub.script(response)
    with pytest.raises(TrialError) as raised:
        await Run(stub.model(retries=1)).ask("Why is my API key invalid?")
    assert (raised.value.status, len(stub.requests)) == (expected_status, request_count)


async def test_operation_path_is_removed_from_base_url(stub):
    assert await Run(Model("m", f"{stub.url}/chat/completions/")).ask("?") == "ok"
    assert stub.paths == ["/v1/chat/completions"]


async def test_timeout_is_retried(stub):
    stub.script(make_reply("late", delay=5))
    run = Run(stub.model(timeout=0.1, retries=1))
    with pytest.raises(TrialError) as raised:
        await run.ask("?")
    assert (raised.value.status, run.trace.calls[0].retries) == ("endpoint_timeout", 1)


@pytest.mark.parametrize(
    "response",
    [
        make_reply("The capital", finish="error"),
        make_stream(make_delta(content="The capital"), make_delta("error", USAGE), b"[DONE]"),
        make_stream(
            make_delta(content="The capital", usage=USAGE), {"error": {"code": 502}}, b"[DONE]"
        ),
    ],
)
async def test_billed_partial_reply_is_repeated_and_counted(stub, response):
    stub.script(response, "ok")
    row = await run_single_trial(asks, stub.model())
    assert (row.passed, row.input_tokens) == (True, 180)


async def test_failed_response_of_the_responses_api_is_classified(stub):
    stub.script(make_responses_reply("partial", status="failed", error={"code": "invalid_prompt"}))
    assert (await run_single_trial(asks, stub.model(api="responses"))).status == "refused"


@pytest.mark.parametrize(
    ("fields", "expected_seconds"),
    [
        ({"details": [{"@type": "QuotaFailure"}, {"retryDelay": "2.5s"}]}, 2.5),
        ({"message": "Please try again in 1m2.5s."}, 62.5),
        ({"message": "Please try again in 250ms."}, 0.25),
        ({"message": "Retry after 6 seconds."}, 6),
        ({"retry_after": 3}, 3),
        ({"message": "Try again later."}, None),
    ],
)
def test_retry_delay_is_read_from_the_body(fields, expected_seconds):
    assert parse_error(429, {}, {"error": fields}, b"").retry_delay == expected_seconds


async def test_retries_do_not_use_the_time_budget(stub):
    slow_failure = Answer({"error": "busy"}, 503, {"retry-after": 0}, delay=0.3)
    stub.script(make_error(503, retry_after=1.3), *[slow_failure] * 5, "ok")
    assert (await run_single_trial(asks, stub.model(retries=6), budget=Budget(seconds=1.2))).passed


async def test_before_send_follows_each_wait_and_can_prevent_a_retry(stub):
    events = []

    @contextmanager
    def record_wait():
        yield
        events.append("wait")

    def check_cap():
        events.append("check")
        if stub.requests:
            raise OverflowError

    stub.script(make_provider_error(503))
    request = {"model": "m", "messages": MESSAGES, "max_tokens": 9}
    span = Span("model", "call")
    with pytest.raises(OverflowError):
        await stub.model(requests_per_minute=6000).call(request, span, record_wait, check_cap)
    assert (events, len(stub.requests), span.sent) == (["wait", "check"] * 2, 1, False)


@pytest.mark.parametrize(
    "make_model",
    [
        lambda url: Model("m", url, KEY),
        lambda url: Model("m", url, headers={"Authorization": f"Bearer {KEY}"}),
        lambda url: Model("m", f"{url}?key={quote(KEY, safe='')}"),
        lambda url: Model("m", url.replace("//", f"//user:{quote(KEY, safe='')}@")),
    ],
)
async def test_echoed_credential_is_redacted(stub, make_model):
    echo = f"{KEY} {quote(KEY, safe='')} {base64.b64encode(KEY.encode()).decode()}"
    chunks = make_stream(make_delta(content=echo[:9]), make_delta("stop", content=echo[9:]))
    stub.script(echo, chunks, make_provider_error(400, echo, param=KEY, code="odd"))
    run = Run(make_model(stub.url))
    assert [await run.ask("?"), await run.ask("?")] == ["[key] [key] [key]"] * 2
    with pytest.raises(TrialError) as raised:
        await run.ask("?")
    assert raised.value.message == "HTTP 400: [key] [key] [key]"
    assert raised.value.details == {"http_status": 400, "code": "odd", "param": "[key]"}


async def test_placeholder_key_and_ordinary_header_stay_in_a_reply(stub):
    stub.script("anything in Travel Planner")
    model = stub.model(api_key="anything", headers={"X-Title": "Travel Planner"})
    assert await Run(model).ask("?") == "anything in Travel Planner"


async def test_proxy_without_scheme_is_an_http_proxy(stub, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", f"127.0.0.1:{stub.server_port}")
    # The stub is also the proxy. Its IPv4-mapped address is not exempt from proxying.
    assert await Run(Model("m", f"http://[::ffff:127.0.0.1]:{stub.server_port}/v1")).ask("?")
    assert stub.paths[0].startswith("http://[::ffff:")


@pytest.mark.parametrize(
    ("response", "error_type", "expected_code", "expected_status"),
    [
        (make_provider_error(429, code="busy"), openai.RateLimitError, "busy", "endpoint_error"),
        (
            make_provider_error(200, code="busy"),
            openai.InternalServerError,
            "busy",
            "endpoint_error",
        ),
        (Answer(None, status=0), openai.APIConnectionError, None, "endpoint_error"),
        (make_reply("late", delay=5), openai.APITimeoutError, None, "endpoint_timeout"),
    ],
)
async def test_openai_client_raises_the_sdk_error(
    stub, response, error_type, expected_code, expected_status
):
    observed = []

    async def call_sdk(run, _):
        try:
            await run.client().chat.completions.create(model="m", messages=MESSAGES)
        except openai.APIError as error:
            observed.append((type(error), error.code))
            raise

    stub.script(response)
    model = stub.model(retries=0, timeout=0.1 if response.delay else 60)
    assert (await run_single_trial(call_sdk, model)).status == expected_status
    assert observed == [(error_type, expected_code)]


@pytest.mark.parametrize("is_loop_closed", [False, True])
def test_discarded_model_closes_its_session(stub, caplog, is_loop_closed):
    models = [stub.model()]

    async def call_model():
        request = {"model": "m", "messages": MESSAGES, "max_tokens": 9}
        await models[0].call(request, Span("model", "call"), nullcontext)
        connector = (await models[0].get_endpoint())._session.connector
        if not is_loop_closed:
            models.clear()
            gc.collect()
        return connector

    connector = asyncio.run(call_model())
    models.clear()
    gc.collect()
    assert connector.closed and not caplog.records
