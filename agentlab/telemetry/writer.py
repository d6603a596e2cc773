"""Creating OpenTelemetry spans with the timestamps and nesting of a finished trace."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime

from opentelemetry import trace as otel
from opentelemetry.context import Context

from agentlab.models.pricing import Pricing
from agentlab.telemetry.attributes import SpanDescription, describe_span
from agentlab.trace import Trace

_MAX_BATCH_SPANS = 256  # below the queue size of a batching processor, which drops the overflow
_MAX_BATCH_BYTES = 2 * 2**20  # collectors commonly accept 4 MiB per request


class TraceWriter:
    """Writes traces to a tracer provider, and counts the sampled spans in `span_count`.

    Args:
        provider: The destination of the spans.
        get_pricing: Returns the pricing of a model name, which identifies the model's provider.
        content: Whether to include prompts, replies, arguments, results and error texts.
        flush: If given, called whenever a batch reaches its span or byte limit.
    """

    def __init__(
        self,
        provider: otel.TracerProvider,
        get_pricing: Callable[[str | None], Pricing | None],
        content: bool,
        flush: Callable[[], None] | None = None,
    ) -> None:
        self.span_count = 0
        self._tracer = provider.get_tracer("agentlab")
        self._get_pricing = get_pricing
        self._content = content
        self._flush = flush
        self._batch_spans = 0
        self._batch_bytes = 0

    def write_trace(
        self,
        trace: Trace,
        root_description: SpanDescription,
        *,
        parent: otel.Span | None = None,
        linked_spans: Sequence[otel.Span] = (),
        min_seconds: float = 0.0,
        get_pricing: Callable[[str | None], Pricing | None] | None = None,
    ) -> otel.Span:
        """Write the spans of `trace` under one root span, and return that span.

        Args:
            root_description: The root's name and attributes.
            parent: The root's parent. Without one, the root starts a new OpenTelemetry trace.
            linked_spans: The spans that the root links to.
            min_seconds: The root's duration, unless a span of `trace` ends later.
            get_pricing: Replaces the writer's function, for a judge's or a user's model.
        """
        end_offsets = [span.start + span.waited + span.seconds for span in trace.spans]
        seconds = max([min_seconds, *end_offsets])
        origin = _find_start_time(trace, seconds)
        links = [otel.Link(span.get_span_context()) for span in linked_spans]
        root_end = origin + _to_nanoseconds(seconds)
        root = self._write_span(root_description, parent, origin, root_end, links)
        parent_ids = {span.parent for span in trace.spans}
        spans_by_id: dict[int | None, otel.Span] = {}
        for span, end_offset in zip(trace.spans, end_offsets, strict=True):
            pricing = (get_pricing or self._get_pricing)(span.model)
            spans_by_id[span.id] = self._write_span(
                describe_span(span, pricing, self._content, span.id in parent_ids),
                spans_by_id.get(span.parent, root),
                origin + _to_nanoseconds(span.start),
                origin + _to_nanoseconds(end_offset),
            )
        return root

    def _write_span(
        self,
        description: SpanDescription,
        parent: otel.Span | None,
        start_time: int,
        end_time: int,
        links: Sequence[otel.Link] = (),
    ) -> otel.Span:
        # Start from an empty context, so that the caller's current span is no implicit parent.
        context = otel.set_span_in_context(parent or otel.INVALID_SPAN, Context())
        kind = otel.SpanKind.CLIENT if description.is_remote else otel.SpanKind.INTERNAL
        name = _escape_surrogates(description.name)
        error = _escape_surrogates(description.error or description.error_type or "")
        attributes = {
            key: _escape_surrogates(value) if isinstance(value, str) else value
            for key, value in (
                description.attributes | {"error.type": description.error_type}
            ).items()
            if value is not None
        }
        self._add_to_batch([name, error, *attributes.values()])
        span = self._tracer.start_span(name, context, kind, attributes, links, start_time)
        if description.error_type:
            span.set_status(otel.StatusCode.ERROR, error)
        if span.is_recording():
            self.span_count += 1
        span.end(end_time)
        return span

    def _add_to_batch(self, values: list[object]) -> None:
        """Count one span with `values`, after flushing the batch if that span would not fit."""
        if self._flush is None:
            return
        byte_count = sum(len(value.encode()) for value in values if isinstance(value, str))
        is_too_large = self._batch_spans > 0 and self._batch_bytes + byte_count > _MAX_BATCH_BYTES
        if is_too_large or self._batch_spans == _MAX_BATCH_SPANS:
            self._flush()
            self._batch_spans = 0
            self._batch_bytes = 0
        self._batch_spans += 1
        self._batch_bytes += byte_count


def _find_start_time(trace: Trace, seconds: float) -> int:
    """Return the Unix time, in nanoseconds, at which `trace` started.

    Only calls have a timestamp, and a live call's is preferred to a replayed one's. A trace with
    no call is taken to end now, after a duration of `seconds`.
    """
    candidates = [(not span.live, span.start, span.at) for span in trace.spans if span.at]
    _, offset, timestamp = min(candidates, default=(False, seconds, datetime.now(UTC)))
    return _to_nanoseconds(timestamp.timestamp()) - _to_nanoseconds(offset)


def _to_nanoseconds(seconds: float) -> int:
    return round(seconds * 1e6) * 1000


def _escape_surrogates(text: str) -> str:
    """Escape lone surrogates in `text`, which would make the whole batch fail to encode."""
    return text.encode(errors="backslashreplace").decode()
