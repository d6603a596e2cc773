"""Exporting the trials of a comparison to an OpenTelemetry endpoint, exporter or provider."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

from agentlab.cases.case import Case
from agentlab.plain import to_data, to_json_line, to_text
from agentlab.results.analysis import ResultsAnalysis
from agentlab.results.data import Trial
from agentlab.telemetry.attributes import (
    Attributes,
    SpanDescription,
    describe_outcome,
    describe_shadow,
    format_value,
)
from agentlab.telemetry.writer import TraceWriter

try:
    import requests
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
    from opentelemetry.sdk import trace as sdk
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter, SpanExportResult
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
    from opentelemetry.sdk.trace.sampling import ALWAYS_ON
    from opentelemetry.trace import TracerProvider
except ImportError:
    raise ImportError(
        'to_otel needs the `otel` extra: in the checkout, pip install ".[otel]"'
    ) from None


def export_results(
    results: ResultsAnalysis, to: str | SpanExporter | TracerProvider, content: bool
) -> int:
    """Send each trial of `results` as one trace, and return the number of sampled spans.

    Args:
        to: The URL of an OTLP/HTTP endpoint, an exporter or a provider.
        content: Also send prompts, replies, tools' arguments and results, and error texts.
    """
    with _open_destination(to) as (provider, flush):
        writer = TraceWriter(provider, results.get_pricing, content, flush)
        setups = [
            writer.write_trace(setup, SpanDescription("setup", {"agentlab.purpose": "setup"}))
            for setup in results.setups
        ]
        cases = {case.id: case for case in results.cases}
        for trial, cost in zip(results.runs, results.trials["cost"], strict=True):
            root = writer.write_trace(
                trial.trace,
                _describe_trial(trial, cases[trial.case], cost, results.price_label, content),
                linked_spans=[setups[share.setup] for share in trial.trace.shares],
                min_seconds=trial.latency or 0.0,
            )
            # The variant's cost excludes judges, users and shadows, so they get separate traces.
            identifiers = _get_identifiers(trial)
            for purpose, trace, pricing in (
                ("judge", trial.judging, results.judge_pricing),
                ("user", trial.user_trace, results.user_pricing),
            ):
                if trace and trace.spans:
                    writer.write_trace(
                        trace,
                        SpanDescription(purpose, identifiers | {"agentlab.purpose": purpose}),
                        linked_spans=[root],
                        get_pricing=dict.fromkeys(
                            (call.model for call in trace.calls), pricing
                        ).get,
                    )
            for shadow in trial.trace.shadows:
                description = describe_shadow(shadow, identifiers, content)
                writer.write_trace(shadow.trace, description, linked_spans=[root])
        flush()
    return writer.span_count


def _get_identifiers(trial: Trial) -> Attributes:
    return {
        "gen_ai.conversation.id": trial.trace.task_id,
        "agentlab.variant": trial.variant,
        "agentlab.case": trial.case,
        "agentlab.repeat": trial.repeat,
    }


def _describe_trial(
    trial: Trial, case: Case, cost: float, price_label: str | None, content: bool
) -> SpanDescription:
    attributes = _get_identifiers(trial) | {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": trial.variant,
        "agentlab.cost": None if math.isnan(cost) else float(cost),
        "agentlab.price": price_label,
        "agentlab.scores": format_value(trial.scores),
        "agentlab.untimed": trial.latency is None or None,
    }
    if trial.passed is not None:
        score = trial.passed if trial.score is None else trial.score
        attributes |= {
            "gen_ai.evaluation.name": "grade",
            "gen_ai.evaluation.score.label": "pass" if trial.passed else "fail",
            "gen_ai.evaluation.score.value": float(score),
        }
    if content:
        attributes["gen_ai.evaluation.explanation"] = trial.reason
        attributes["agentlab.input"] = format_value(case.input)
        if case.expected is not None:
            attributes["agentlab.expected"] = to_json_line(to_data(case.expected)).decode().strip()
        attributes["agentlab.tags"] = to_text(case.tags) if case.tags else None
        attributes["agentlab.output"] = format_value(trial.output)
    name = f"invoke_agent {trial.variant}"
    return describe_outcome(name, attributes, trial.status, trial.error, content)


@contextmanager
def _open_destination(to: object) -> Iterator[tuple[TracerProvider, Callable[[], None]]]:
    """Yield a provider whose spans go to `to`, and a function that flushes it."""
    if isinstance(to, str):
        url = urlsplit(to)
        if url.scheme not in ("http", "https") or not url.hostname:
            raise ValueError("An OTLP endpoint is a URL that starts with http:// or https://.")
        rejections: list[str] = []
        session = requests.Session()
        session.hooks["response"].append(
            lambda response, **_: rejections.extend(_read_rejection(response))
        )
        endpoint = to if url.path.strip("/") else f"{to.rstrip('/')}/v1/traces"
        exporter = OTLPSpanExporter(endpoint, session=session, max_request_size=0)
        try:
            with _open_destination(exporter) as destination:
                yield destination
            if rejections:
                raise ConnectionError(f"The collector rejected {'; '.join(rejections[:3])}")
        finally:
            exporter.shutdown()  # type: ignore[no-untyped-call]
    elif isinstance(to, SpanExporter):
        # The SDK's processors only log a failed export, so buffer the spans and export here.
        buffer = InMemorySpanExporter()
        resource = Resource.create({"service.name": "agentlab"})
        resource = resource.merge(OTELResourceDetector().detect())
        provider = sdk.TracerProvider(ALWAYS_ON, resource, shutdown_on_exit=False)
        provider.add_span_processor(SimpleSpanProcessor(buffer))

        def send_batch() -> None:
            spans = buffer.get_finished_spans()
            buffer.clear()
            _check_delivery(not spans or to.export(spans) is SpanExportResult.SUCCESS)

        yield provider, send_batch
    elif isinstance(to, TracerProvider):
        yield to, lambda: _check_delivery(getattr(to, "force_flush", lambda: True)())
    else:
        raise TypeError(f"to_otel takes a URL, a SpanExporter or a TracerProvider, not {to!r}.")


def _read_rejection(response: requests.Response) -> list[str]:
    """Return the `partial_success` of an HTTP 200 `response`, which the exporter ignores."""
    if not response.ok:
        return []
    try:
        result = ExportTraceServiceResponse.FromString(response.content).partial_success
    except DecodeError:
        return []
    if not result.rejected_spans:
        return []
    return [f"{result.rejected_spans} of the spans: {result.error_message[:200]}"]


def _check_delivery(is_delivered: bool) -> None:
    if not is_delivered:
        raise ConnectionError(
            "The spans were not all delivered. Check the endpoint and its headers; "
            "the `opentelemetry` logger has the cause."
        )
