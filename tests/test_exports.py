import csv
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pandas as pd
import pytest
from helpers import add, asks, make_action, make_agent, make_cases
from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pandas.testing import assert_frame_equal
from stub import get_last_message, make_error, make_reply

from agentlab import Case, Price, Results, Tools, compare


async def echo_input(run, value):
    return value


async def test_parquet_keeps_outputs_of_any_type(stub):
    outputs = [5, "5", 2.5, None, True, {"a": [1, "北京"]}, [], "=1+1", 10**30, "\ud83d"]
    case_list = [Case(id=f"00{n}", input=value) for n, value in enumerate(outputs)]
    results = await compare([echo_input], case_list, model=stub.model())
    results.to_parquet("out/trials.parquet")
    table = pd.read_parquet("out/trials.parquet")
    assert list(map(json.loads, table.pop("output"))) == results.trials.output.tolist()
    assert results.trials.output.tolist()[:-1] == outputs[:-1]
    assert_frame_equal(
        table.drop(columns=["model", "price"]), results.trials.drop(columns="output")
    )


@pytest.mark.parametrize("delimiter", ",;\t")
async def test_csv_escapes_formulas_for_every_delimiter(stub, delimiter):
    texts = ["=A1", "\t=A1", "\r=A1", " +F(1)", "a\r=A1", "a;=A1", "a\t@F(1)", "a\n-F(1)", "a,=A1"]

    async def raise_error(run, text):
        raise ValueError(text)

    case_list = [Case(id=text, input=text) for text in texts]
    results = await compare(
        {"=v": echo_input, "@w": raise_error}, case_list, model=stub.model("+model")
    )
    results.to_csv("trials.csv")
    with Path("trials.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.reader(file, delimiter=delimiter))
    assert not [cell for row in rows for cell in row if cell.lstrip().startswith(tuple("=+-@"))]
    assert len(pd.read_csv("trials.csv")) == 18


async def test_the_csv_does_not_escape_plain_text(stub):
    outputs = ["Steps:\n- one\n- two", "a = b; c", -5]
    case_list = [Case(id=str(n), input=value) for n, value in enumerate(outputs)]
    (await compare([echo_input], case_list, model=stub.model())).to_csv("trials.csv")
    assert pd.read_csv("trials.csv").output.tolist() == [*outputs[:2], "-5"]


def export_spans(results, **options):
    exporter = InMemorySpanExporter()
    assert results.to_otel(exporter, **options) == len(exporter.get_finished_spans())
    return {span.name: span for span in exporter.get_finished_spans()}


async def look_up_answer(run, question):
    with run.step("research") as inner:
        await inner.ask(question, temperature=0.5)
        await Tools(add).call(inner, "add", {"a": 20202, "b": 1})
    return "SECRET output"


async def test_a_trial_is_one_trace_with_genai_names(stub):
    usage = {"prompt_tokens": 30, "completion_tokens": 7}
    usage["prompt_tokens_details"] = {"cached_tokens": 8}
    stub.script(make_reply("SECRET reply", usage=usage, delay=0.02))
    case_list = [Case(id="007", input="SECRET prompt", expected="other")]
    results = await compare(
        [look_up_answer], case_list, model=stub.model(price=Price(input=1, output=2))
    )
    spans = export_spans(results)
    root, step, chat, tool = spans.values()
    assert list(spans) == [
        "invoke_agent look_up_answer",
        "research",
        "chat scripted",
        "execute_tool add",
    ]
    assert [s.parent for s in spans.values()] == [None, root.context, step.context, step.context]
    call = results.runs[0].trace.calls[0]
    assert chat.start_time / 1e9 == pytest.approx(call.at.timestamp(), abs=1e-5, rel=0)
    assert (chat.end_time - chat.start_time) / 1e9 == pytest.approx(call.seconds, abs=1e-5)
    assert root.start_time <= step.start_time <= chat.start_time < chat.end_time <= tool.start_time
    assert step.end_time <= root.end_time and chat.kind is trace.SpanKind.CLIENT
    assert {k: v for k, v in chat.attributes.items() if "usage" in k or "temp" in k} == {
        "gen_ai.request.temperature": 0.5,
        "gen_ai.usage.input_tokens": 30,
        "gen_ai.usage.output_tokens": 7,
        "gen_ai.usage.cache_read.input_tokens": 8,
    }
    assert root.attributes["gen_ai.evaluation.score.label"] == "fail" and root.status.is_ok
    assert root.attributes["agentlab.cost"] == results.trials.cost[0] > 0
    assert root.attributes["agentlab.case"] == "007"
    assert not any("SECRET" in s.to_json() for s in spans.values())
    assert "gen_ai.tool.call.arguments" not in tool.attributes

    results.save("results.json")
    root, _, chat, tool = export_spans(Results.load("results.json"), content=True).values()
    assert json.loads(chat.attributes["gen_ai.input.messages"]) == [
        {"role": "user", "parts": [{"type": "text", "content": "SECRET prompt"}]}
    ]
    assert "SECRET reply" in chat.attributes["gen_ai.output.messages"]
    assert tool.attributes["gen_ai.tool.call.result"] == "20203"
    assert root.attributes["agentlab.output"] == "SECRET output"


async def test_a_failure_has_its_status_and_its_text_only_as_content(stub):
    stub.script(make_error(400, "SECRET"))
    results = await compare([asks], make_cases(), model=stub.model())
    for span in export_spans(results).values():
        assert span.status.status_code is trace.StatusCode.ERROR and "SECRET" not in span.to_json()
        assert span.attributes["error.type"] == results.runs[0].status
    assert all(
        "SECRET" in s.status.description for s in export_spans(results, content=True).values()
    )


async def test_a_tool_that_does_not_exist_is_not_named(stub):
    stub.script(make_action("SECRET", {}))
    results = await compare([make_agent(add)], make_cases(), model=stub.model())
    assert not any("SECRET" in span.to_json() for span in export_spans(results).values())


async def test_a_judge_has_a_trace_of_its_own(stub):
    async def grade_output(output, judge):
        return await judge.ask(output) == "ok"

    stub.script("ok")
    results = await compare([echo_input], make_cases(), model=stub.model(), grade=grade_output)
    root, judge, chat = export_spans(results).values()
    assert chat.parent == judge.context and judge.context.trace_id != root.context.trace_id
    assert judge.links[0].context == root.context
    assert root.attributes["gen_ai.evaluation.score.value"] == 1


async def test_a_provider_gets_every_span_and_the_global_one_is_untouched(stub):
    async def create_steps(run, question):
        for _ in range(3000):
            with run.step("step"):
                pass

    results = await compare([create_steps], make_cases(2), model=stub.model())
    global_provider = trace.get_tracer_provider()
    exporter = InMemorySpanExporter()
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(exporter))
    with provider.get_tracer("mine").start_as_current_span("outer"):
        assert results.to_otel(provider) == len(exporter.get_finished_spans()) == 6002
    assert len({span.context.trace_id for span in exporter.get_finished_spans()[:6002]}) == 2
    assert trace.get_tracer_provider() is global_provider
    provider.shutdown()


@pytest.fixture
def collector():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            server.received += ExportTraceServiceRequest.FromString(body).resource_spans
            self.send_response(200 if self.path == "/v1/traces" else 404)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.received = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


async def test_spans_reach_an_otlp_endpoint_or_the_call_fails(stub, collector):
    stub.script(get_last_message)
    results = await compare([asks], [Case(id="a", input="北京")], model=stub.model())
    results.runs[0].output = "half \ud83d"
    assert not collector.received and results.to_otel(collector.url, content=True) == 2
    (sent,) = collector.received
    root, chat = sent.scope_spans[0].spans
    assert (chat.name, chat.parent_span_id) == ("chat scripted", root.span_id)
    assert {a.key: a.value.string_value for a in sent.resource.attributes}[
        "service.name"
    ] == "agentlab"
    with pytest.raises(ConnectionError, match="not all delivered"):
        results.to_otel(f"{collector.url}/wrong")
    with pytest.raises(ValueError, match="starts with http"):
        results.to_otel(collector.url.removeprefix("http://"))
    with pytest.raises(TypeError, match="a URL, a SpanExporter or a TracerProvider"):
        results.to_otel(None)


async def test_a_missing_extra_is_named(stub, monkeypatch):
    results = await compare([echo_input], make_cases(), model=stub.model())
    monkeypatch.delitem(sys.modules, "agentlab.results.otel", raising=False)
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.resources", None)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ImportError, match=r"\[otel\]"):
        results.to_otel(InMemorySpanExporter())
    with pytest.raises(ImportError, match=r"\[parquet\]"):
        results.to_parquet("trials.parquet")


async def test_a_setup_is_exported_once_and_a_replay_at_its_recorded_time(stub):
    async def run_setup(run):
        return await run.ask("prepare")

    async def ask_after_setup(run, question):
        await run.shared(run_setup)
        return await run.ask(question)

    times = []
    for live in (True, False):
        results = await compare(
            [ask_after_setup], make_cases(2), model=stub.model(), recording="rec"
        )
        results.to_otel(exporter := InMemorySpanExporter())
        setup, *spans = exporter.get_finished_spans()
        chats = [span for span in spans if span.name == "chat scripted"]
        assert [chat.attributes["agentlab.live"] for chat in chats] == [live] * 3
        assert [s.links[0].context for s in spans if not s.parent] == [setup.context] * 2
        times.append(chats[0].start_time)
    assert times[0] == times[1]
