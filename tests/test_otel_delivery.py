"""What the OpenTelemetry export withholds, how it batches, and what it reports as delivered."""

import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from helpers import asks
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from agentlab import Budget, Case, compare
from agentlab.models.pricing import ListedPrice

CASES = [Case(id=f"c{index}", input=f"secret {index}") for index in range(8)]


class CollectorHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.sizes.append(len(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.server.response.SerializeToString())

    def log_message(self, *_):
        pass


@pytest.fixture
def collector():
    with HTTPServer(("127.0.0.1", 0), CollectorHandler) as server:
        server.sizes = []
        server.response = ExportTraceServiceResponse()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def export_spans(results, **options):
    results.to_otel(exporter := InMemorySpanExporter(), **options)
    return exporter.get_finished_spans()


async def test_note_text_is_content(stub):
    async def write_note(run, question):
        with run.step("review") as inner:
            inner.note(f"Rejected {question}")

    results = await compare([write_note], CASES[:1], model=stub.model())
    assert [span.name for span in export_spans(results)][1:] == ["review", "note"]
    assert not any("secret" in span.to_json() for span in export_spans(results))
    assert export_spans(results, content=True)[-1].name == "Rejected secret 0"


async def test_provider_has_its_conventional_name(stub):
    stub.script(lambda request: "yes")
    results = await compare([asks], CASES[:1], model=stub.model())
    pricing = ListedPrice(provider="x-ai", model="grok-3", borrowed=False)
    spans = export_spans(replace(results, pricing=pricing, other_models={}))
    assert spans[-1].attributes["gen_ai.provider.name"] == "x_ai"


async def test_batches_are_limited_in_bytes_and_rejections_raise(stub, collector):
    async def send_document(run, question):
        return await run.ask(question + "word " * 140_000)

    stub.script(lambda request: "yes")
    results = await compare([send_document], CASES, model=stub.model(), budget=Budget(tokens=10**6))
    assert results.to_otel(collector.url, content=True) == 16
    assert max(collector.sizes) < 4 * 2**20 < sum(collector.sizes)
    collector.response.partial_success.rejected_spans = 3
    collector.response.partial_success.error_message = "Over quota."
    with pytest.raises(ConnectionError, match="3 of the spans: Over quota"):
        results.to_otel(collector.url)
