"""Render a flow: its structure, the path of one trial, or the totals of a variant."""

from collections import defaultdict

from agentlab.cases.case import Case
from agentlab.flows.engine import Flow
from agentlab.results.analysis import ResultsAnalysis
from agentlab.results.data import Trial
from agentlab.trace import Trace
from agentlab.views.flow_graph import build_graph
from agentlab.views.flow_render import render_flow_svg, render_flow_text
from agentlab.views.flow_statistics import FlowStatistics
from agentlab.views.formatting import format_plural
from agentlab.views.notebook import Output
from agentlab.views.trace import describe_outcome

_Overlay = tuple[FlowStatistics | None, list[str]]  # statistics and caption sentences


def draw_flow(
    flow: Flow,
    results: ResultsAnalysis | Trial | Trace | None = None,
    variant: str | None = None,
    case: str | None = None,
) -> Output:
    """Draw `flow` with statistics from `results`, optionally for one `variant` or `case`."""
    graph = build_graph(flow, *_build_overlay(flow, results, variant, case))
    return Output({"image/svg+xml": render_flow_svg(graph), "text/plain": render_flow_text(graph)})


def _build_overlay(flow: Flow, source: object, variant: str | None, case: str | None) -> _Overlay:
    if isinstance(source, ResultsAnalysis):
        return _build_results_overlay(flow, source, variant, case)
    if not isinstance(source, Trial | Trace | None):
        raise TypeError(f"draw takes results, a trial or run.trace, not {type(source).__name__}.")
    if variant is not None or case is not None:
        raise ValueError(
            "A variant or a case is chosen from results: draw(results, variant, case)."
        )
    return (None, []) if source is None else _build_trace_overlay(flow, source)


def _build_trace_overlay(
    flow: Flow, source: Trial | Trace, label: str | None = None, case: Case | None = None
) -> _Overlay:
    caption = []
    kind = "trace"
    if isinstance(source, Trial):
        repeat = f", repeat {source.repeat}" if source.repeat else ""
        caption.append(
            f"{source.variant} on case {source.case}{repeat}: {describe_outcome(source, case)}."
        )
        source = source.trace
        kind = "trial"
    statistics = FlowStatistics(flow, numbered=True)
    statistics.add(source)
    if not statistics.fire_count:
        return None, [*caption, f"The flow never ran in this {kind}: none of its steps fired."]
    models = ", ".join(sorted({call.model or "unknown" for call in source.calls}))
    caption.append(f"{format_plural(statistics.fire_count, 'step')}, numbered in order.")
    return statistics, [
        *caption,
        f"Model: {label or models}." if label or models else "No model calls.",
    ]


def _build_results_overlay(
    flow: Flow, results: ResultsAnalysis, variant: str | None, case: str | None
) -> _Overlay:
    _validate_choice(variant, results.variants, "variant")
    _validate_choice(case, [known.id for known in results.cases], "case")
    if variant is not None and case is not None:
        return _build_case_overlay(flow, results, variant, case)
    by_variant: dict[str, FlowStatistics] = defaultdict(lambda: FlowStatistics(flow))
    for trial in results.runs:
        if variant in (None, trial.variant) and trial.passed is not None:
            by_variant[trial.variant].add(trial.trace)
    matching_variants = [
        name for name in results.variants if name in by_variant and by_variant[name].fire_count
    ]
    if not matching_variants:
        scope = "these results" if variant is None else variant
        return None, [f"The flow never ran in a finished trial of {scope}."]
    if len(matching_variants) > 1:
        raise ValueError(
            f"Several variants used the flow {flow.name}. "
            f"Choose from: {', '.join(matching_variants)}."
        )
    if case is not None:
        return _build_case_overlay(flow, results, matching_variants[0], case)
    statistics = by_variant[matching_variants[0]]
    trials = format_plural(statistics.trace_count, "finished trial")
    coverage = (
        f" The flow ran in {statistics.entered_count:,} of them."
        if statistics.entered_count < statistics.trace_count
        else ""
    )
    return statistics, [
        f"{matching_variants[0]}: totals over {trials}.{coverage}",
        f"Model: {results.label}.",
    ]


def _build_case_overlay(flow: Flow, results: ResultsAnalysis, variant: str, case: str) -> _Overlay:
    trials = [trial for trial in results.runs if (trial.variant, trial.case) == (variant, case)]
    if not trials:
        raise ValueError(f"The variant {variant!r} has no trial on the case {case!r}.")
    matching_case = next(known for known in results.cases if known.id == case)
    statistics, caption = _build_trace_overlay(
        flow, min(trials, key=lambda trial: trial.repeat), results.label, matching_case
    )
    if len(trials) > 1:
        caption.insert(1, f"The first of {len(trials)} repeats.")
    return statistics, caption


def _validate_choice(name: str | None, known: list[str], kind: str) -> None:
    if name is not None and name not in known:
        suffix = f" and {len(known) - 20:,} more" if len(known) > 20 else ""
        raise ValueError(
            f"There is no {kind} {name!r}. Choose from: {', '.join(known[:20])}{suffix}."
        )
