"""OpenAI SDK clients with an in-process transport that turns each request into a run's call."""

import asyncio
import json
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import httpx2
import openai
import openai.resources.chat  # A lazy import would add to a trial's latency.

from agentlab.errors import TrialError
from agentlab.plain import to_json_line
from agentlab.run.context import RunContext
from agentlab.run.model_call import submit_to_run_loop
from agentlab.run.openai_client import chat, responses
from agentlab.statuses import INFRASTRUCTURE

CLIENT_OPTIONS: dict[str, Any] = {
    "base_url": "http://agentlab.invalid/v1",
    "api_key": "none",
    "max_retries": 0,
}
_API_BY_PATH = {"/v1/chat/completions": chat, "/v1/responses": responses}


class _CallTimeoutError(httpx2.ReadTimeout):
    """Becomes the SDK's APITimeoutError. `response` carries the TrialError for the run."""

    response: httpx2.Response


class _CallConnectionError(httpx2.ReadError):
    """Becomes the SDK's APIConnectionError. `response` carries the TrialError for the run."""

    response: httpx2.Response


def create_client(run: RunContext, sync: bool) -> Any:
    """Return an `OpenAI` client for `run` if `sync` is true, and otherwise an `AsyncOpenAI`."""
    client_class = openai.OpenAI if sync else openai.AsyncOpenAI
    return client_class(**CLIENT_OPTIONS, http_client=create_http_client(run, sync))


def create_http_client(run: RunContext, sync: bool) -> Any:
    """Return an HTTP client whose requests are calls of `run`. It is blocking if `sync`."""
    client_class = httpx2.Client if sync else httpx2.AsyncClient
    handler = partial(_handle_sync_request if sync else _handle_async_request, run)
    return client_class(transport=httpx2.MockTransport(handler), trust_env=False)


async def _handle_async_request(run: RunContext, request: httpx2.Request) -> httpx2.Response:
    if run.state.loop in (None, asyncio.get_running_loop()):
        return await _handle_request(run, request)
    return await asyncio.wrap_future(submit_to_run_loop(run, _handle_request(run, request)))


def _handle_sync_request(run: RunContext, request: httpx2.Request) -> httpx2.Response:
    if run.state.loop is None:  # A standalone Run is not bound to an event loop.
        with ThreadPoolExecutor(1) as executor:
            return executor.submit(asyncio.run, _handle_request(run, request)).result()
    current_loop = None
    with suppress(RuntimeError):
        current_loop = asyncio.get_running_loop()
    if current_loop is run.state.loop:
        raise TypeError(
            "A synchronous client would block every trial. Make the variant a plain `def`, "
            "or use the async client."
        )
    try:
        return submit_to_run_loop(run, _handle_request(run, request)).result()
    except CancelledError:  # The trial has ended. `except Exception` must not catch this.
        raise asyncio.CancelledError from None


async def _handle_request(run: RunContext, request: httpx2.Request) -> httpx2.Response:
    try:
        if request.method != "POST" or not (api := _API_BY_PATH.get(request.url.path)):
            problem = f"The run's client serves chat and responses, not {request.url.path}."
            raise TrialError("error", problem)
        body = json.loads(request.content)
        reply = await api.create_response(run, body)
    except TrialError as error:
        return _convert_error(error)
    if not body.get("stream"):
        return httpx2.Response(
            200, content=to_json_line(reply), headers=_build_headers("application/json")
        )
    events = b"".join(
        b"data: %s\n" % to_json_line(event) for event in api.iter_stream_events(reply, body)
    )
    terminator = b"data: [DONE]\n\n"
    return httpx2.Response(
        200, content=events + terminator, headers=_build_headers("text/event-stream")
    )


def _build_headers(content_type: str) -> dict[str, str]:
    return {"content-type": content_type}


def _convert_error(error: TrialError) -> httpx2.Response:
    """Return or raise what makes the SDK raise the exception that it would on a direct call."""
    details = error.details or {}
    http_status = details.get("http_status", 400)
    if http_status < 400:  # The body of a successful response reported the error.
        http_status = 502 if error.status in INFRASTRUCTURE else 400
    fields = {
        "message": error.message,
        "code": details.get("code") if details else error.status,
        "type": details.get("type"),
        "param": details.get("param"),
    }
    response = httpx2.Response(
        http_status,
        content=to_json_line({"error": fields}),
        # The endpoint has already retried.
        headers=_build_headers("application/json") | {"x-should-retry": "false"},
        extensions={"agentlab": error},
    )
    transport_error: _CallTimeoutError | _CallConnectionError
    if error.status == "endpoint_timeout":
        transport_error = _CallTimeoutError(error.message)
    elif details.get("type") == "connection_error" and "http_status" not in details:
        transport_error = _CallConnectionError(error.message)
    else:
        return response
    transport_error.response = response
    raise transport_error
