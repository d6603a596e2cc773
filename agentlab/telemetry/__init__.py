"""Conversion of traces to OpenTelemetry spans. It needs only the OpenTelemetry API."""

try:
    from opentelemetry.trace import TracerProvider, get_current_span
except ImportError:
    raise ImportError(
        'Exporting spans needs the `otel` extra: in the checkout, pip install ".[otel]"'
    ) from None

from agentlab.models.pricing import Pricing
from agentlab.run import Run
from agentlab.telemetry.attributes import describe_run, describe_shadow
from agentlab.telemetry.writer import TraceWriter
from agentlab.trace import Trace

__all__ = ["export_trace"]


def export_trace(source: Run | Trace, provider: TracerProvider, content: bool = False) -> int:
    """Create a run's spans under the current OpenTelemetry span, and return how many were sampled.

    It does not flush `provider`, so it does not block if the provider batches its spans.

    Args:
        source: A run or its trace. Only a run identifies its model's `gen_ai.provider.name`.
        provider: The application's provider, whose resource, sampler and processors apply.
        content: Also send prompts, replies, tools' arguments and results, notes and error texts.
    """
    if not isinstance(source, Run | Trace):
        raise TypeError(f"Expected source to be a Run or a Trace; got {type(source).__name__}.")
    if not isinstance(provider, TracerProvider):
        raise TypeError(f"Expected provider to be a TracerProvider; got {type(provider).__name__}.")

    def get_pricing(model_name: str | None) -> Pricing | None:
        if isinstance(source, Run) and model_name == source.options.model_name:
            return source.model.pricing
        return None

    trace = source.trace if isinstance(source, Run) else source
    writer = TraceWriter(provider, get_pricing, content)
    root = writer.write_trace(trace, describe_run(trace), parent=get_current_span())
    for shadow in trace.shadows:
        description = describe_shadow(shadow, {"gen_ai.conversation.id": trace.task_id}, content)
        writer.write_trace(shadow.trace, description, linked_spans=[root])
    return writer.span_count
