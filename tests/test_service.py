"""The application in docs/service.md, and `export_trace`."""

import asyncio
import logging
import re
import subprocess
import sys
import threading

import aiohttp
import pytest
from aiohttp import test_utils
from helpers import ROOT
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF
from stub import Answer, make_error, make_reply

from agentlab import Price, Run
from agentlab.telemetry import export_trace

PAGE = (ROOT / "docs/service.md").read_text("utf-8")
APPLICATION, CLIENT = re.findall(r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
PRICE = Price(input=1, output=2)
CALL_COST = 110e-6


@pytest.fixture
def exporter():
    return InMemorySpanExporter()


@pytest.fixture
def provider(exporter):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return provider


def create_client(model, provider, **options):
    namespace = {}
    exec(APPLICATION, namespace)
    app = namespace["create_app"](model, provider, **options)
    return test_utils.TestClient(test_utils.TestServer(app))


async def post_question(client, question="SECRET"):
    response = await client.post("/answer", data=question)
    return response.status, await response.json()


async def test_concurrent_requests_share_one_session_that_closes(
    stub, provider, exporter, monkeypatch
):
    sessions = set()
    original_post = aiohttp.ClientSession.post
    barrier = threading.Barrier(5, timeout=30)

    def record_session(session, *args, **kwargs):
        sessions.add(session)
        return original_post(session, *args, **kwargs)

    def echo_when_all_arrive(request):
        stub.lock.release()  # The stub holds this lock while it computes a reply.
        try:
            barrier.wait()
        finally:
            stub.lock.acquire()
        return request["messages"][-1]["content"]

    monkeypatch.setattr(aiohttp.ClientSession, "post", record_session)
    stub.script(echo_when_all_arrive)
    questions = [f"SECRET {index}" for index in range(barrier.parties)]
    async with create_client(stub.model(price=PRICE), provider) as client:
        responses = await asyncio.gather(*(post_question(client, text) for text in questions))
        (session,) = sessions
        assert not session.closed
    assert session.closed
    assert responses == [(200, {"answer": q, "cost": pytest.approx(CALL_COST)}) for q in questions]

    traces = {}
    for span in exporter.get_finished_spans():
        assert "SECRET" not in span.to_json()
        traces.setdefault(span.context.trace_id, []).append(span)
    assert len(traces) == len(questions)
    for root, chat, request in traces.values():
        assert [root.name, chat.name] == ["invoke_agent", "chat scripted"]
        assert [root.parent, chat.parent] == [request.context, root.context]
        assert request.start_time < chat.end_time <= root.end_time
        assert root.attributes["agentlab.cost"] == pytest.approx(CALL_COST)


@pytest.mark.parametrize(
    ("reply", "timeout", "expected"),
    [
        (make_reply("late", delay=30), 0.2, (504, {"error": "timeout"})),
        (make_error(400), 60, (502, {"error": "bad_request"})),
    ],
)
async def test_a_failure_is_returned_and_exported(
    stub, provider, exporter, reply, timeout, expected
):
    stub.script(reply)
    async with create_client(stub.model(), provider, timeout=timeout) as client:
        assert await post_question(client) == expected
    assert any("error.type" in span.attributes for span in exporter.get_finished_spans())


async def test_a_wrong_api_key_is_a_server_error(stub, provider):
    stub.script(Answer({"error": {"message": "Invalid API key"}}, 401))
    async with create_client(stub.model(), provider) as client:
        assert (await client.post("/answer", data="question")).status == 500


async def test_log_records_have_structured_fields(stub, provider, caplog):
    caplog.set_level(logging.INFO)
    async with create_client(stub.model(), provider) as client:
        assert await post_question(client) == (200, {"answer": "ok", "cost": None})
    records = {record.name: record for record in caplog.records}
    call = records["agentlab.trace"]
    assert call.task_id == records["support"].task_id
    assert (call.span_id, call.span_kind, call.status, call.model) == (0, "model", "ok", "scripted")
    assert (call.input_tokens, call.output_tokens) == (90, 10)
    assert call.span_name and call.seconds > 0


async def test_export_trace_takes_a_trace_and_rejects_other_types(stub, provider, exporter):
    async with stub.model() as model:
        run = Run(model)
        await run.ask("SECRET")
    assert export_trace(run.trace, provider, content=True) == 2
    root, chat = exporter.get_finished_spans()
    assert root.parent is None and "agentlab.cost" not in root.attributes
    assert "SECRET" in chat.attributes["gen_ai.input.messages"]
    assert export_trace(run, TracerProvider(ALWAYS_OFF, shutdown_on_exit=False)) == 0
    with pytest.raises(TypeError, match="a Run or a Trace; got list"):
        export_trace(run.trace.spans, provider)
    with pytest.raises(TypeError, match="a TracerProvider; got InMemorySpanExporter"):
        export_trace(run, exporter)


def test_the_page_runs_under_uvloop_without_the_evaluation_layer(stub):
    pytest.importorskip("uvloop")
    script = f"""{APPLICATION}
import ast, sys, uvloop
model = Model("scripted", base_url={stub.url!r})
uvloop.run(eval(compile({CLIENT!r}, "client", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)))
print(*sys.modules)
"""
    command = [sys.executable, "-W", "always::ResourceWarning", "-c", script]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
    responses, modules = process.stdout.splitlines()
    assert responses == str([{"answer": "ok", "cost": None}] * 3)
    layers = ["api", "cases", "cli", "decisions", "results", "study", "views"]
    forbidden = {f"agentlab.{layer}" for layer in layers}
    forbidden |= {"pandas", "plotly", "scipy", "IPython", "ipykernel", "ipywidgets", "nbclient"}
    assert not forbidden & set(modules.split())
