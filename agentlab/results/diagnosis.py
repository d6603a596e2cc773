"""Classifying failed trials, and finding where two traces diverge."""

from collections import Counter
from itertools import zip_longest
from typing import Any

import pandas as pd

from agentlab.cases.case import Case
from agentlab.cases.grading.flow import path_fault
from agentlab.plain import to_text
from agentlab.results.data import ResultsData, Trial
from agentlab.results.missing import MissingTrials
from agentlab.statuses import INFRASTRUCTURE, MALFORMED_CALL, get_status_info
from agentlab.tools import ToolCall
from agentlab.trace import Span

UNFINISHED = "stopped (partial run)"
_MIN_LOOP_CALLS = 3  # identical calls


def get_failure_kind(trial: Trial, case: Case) -> str | None:
    """Return why `trial` failed on `case`, or None. An unclassified status is its own kind."""
    if trial.passed:
        return None
    info = get_status_info(trial.status)
    kind = info.failure_kind
    if trial.passed is None and trial.is_measured:
        return (kind or trial.status) if info.is_failure else None
    if trial.passed is None:
        return kind if trial.status in INFRASTRUCTURE else UNFINISHED
    tools = [span for span in trial.trace.tool_calls if not span.retries]
    if info.is_limit:
        repeats = Counter((span.name, to_text(span.input)) for span in tools)
        return "loop" if max(repeats.values(), default=0) >= _MIN_LOOP_CALLS else kind
    if kind or (info.is_failure and not info.ends_run):
        return kind or trial.status.replace("_", " ")
    if path_fault(trial.trace, case):
        if not tools:
            return "no tool call"
        return "bad arguments" if _matches_tool_names(tools, case) else "wrong tool"
    if trial.status == "needs_input" and tools and tools[-1].status == "needs_input":
        return "bad arguments" if tools[-1].input else "wrong tool"  # an ungrounded argument
    if trial.status not in case.endings:  # a hand-off is also a tool call
        return "wrong tool" if tools else "wrong ending"
    # Only the last call counts: the trial recovered from any earlier malformed call.
    if tools and tools[-1].status in MALFORMED_CALL:
        return get_status_info(tools[-1].status).failure_kind
    return "wrong answer"


def _matches_tool_names(tools: list[Span], case: Case) -> bool:
    """Return whether `tools` follow a path of `case` when arguments are ignored."""

    def follows_path(path: list[Any]) -> bool:
        remaining_names = iter(span.name for span in tools)
        max_calls = len(tools) if case.detours is None else len(path) + case.detours
        return len(tools) <= max_calls and all(
            getattr(step, "tool", step) in remaining_names for step in path
        )

    return any(map(follows_path, case.paths))


def build_failures_table(
    results: ResultsData, trial_kinds: list[str | None], missing: MissingTrials
) -> pd.DataFrame:
    """Return a row per variant and failure kind of `results`.

    `trial_kinds` has the kind of each trial, and `missing` adds the unfinished trials.
    """
    groups: dict[str, dict[str, list[str]]] = {name: {} for name in results.variants}
    excluded: Counter[tuple[str, str]] = Counter()
    for trial, kind in zip(results.runs, trial_kinds, strict=True):
        if kind and kind != UNFINISHED:
            groups[trial.variant].setdefault(kind, []).append(trial.case)
            excluded[trial.variant, kind] += not trial.is_measured
    for variant, kinds in groups.items():
        counts = missing.unfinished[variant].astype("int64")
        if counts.any():
            kinds[UNFINISHED] = list(counts.index.repeat(counts.to_numpy()))
    rows = [
        (variant, kind, len(ids), list(dict.fromkeys(ids)), excluded[variant, kind] > 0)
        for variant, kinds in groups.items()
        for kind, ids in sorted(kinds.items(), key=lambda pair: -len(pair[1]))
    ]
    table = pd.DataFrame(rows, columns=["variant", "kind", "trials", "cases", "excluded"])
    if not excluded.total():
        table = table.drop(columns="excluded")
    return table.set_index(["variant", "kind"])


def find_divergence(first: Trial, second: Trial) -> tuple[Span | None, Span | None] | None:
    """Return the earliest pair of calls or questions that differ in `first` and `second`.

    Prompts are not compared. A span is None if its trace ended earlier.
    """
    for first_span, second_span in zip_longest(_get_action_spans(first), _get_action_spans(second)):
        if _get_span_signature(first_span) != _get_span_signature(second_span):
            return first_span, second_span
    return None


def _get_action_spans(trial: Trial) -> list[Span]:
    return [span for span in trial.trace.spans if span.kind not in ("step", "value")]


def _get_span_signature(span: Span | None) -> tuple[object, ...] | None:
    if span is None:
        return None
    if span.kind != "model":
        return span.kind, span.name, span.input, span.output, span.status
    message = (span.output or {}).get("message", {})
    functions = [call.get("function") or {} for call in message.get("tool_calls") or ()]
    # Tool call ids and JSON whitespace are ignored.
    tool_calls = [
        (f.get("name"), ToolCall("", to_text(f.get("arguments"))).data) for f in functions
    ]
    return span.status, ToolCall("", to_text(message.get("content") or "")).data, tool_calls
