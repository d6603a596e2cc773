"""The performance of a cascade at every threshold, computed from existing trials."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from agentlab.cases.grading.flow import get_span_result
from agentlab.decisions import thresholds
from agentlab.display import render_object
from agentlab.models import structured_output
from agentlab.results import statistics, verdicts
from agentlab.results.analysis import ResultsAnalysis
from agentlab.results.data import DEFAULT_MARGIN
from agentlab.statuses import NO_ANSWER
from agentlab.trace import Span


def decisions_in(
    results: ResultsAnalysis, variant: str, name: str | None = None
) -> list[tuple[Any, Any]]:
    """Return the decisions of `variant` in `results`, as JSON pairs of input and output.

    With `name`, the pairs are the last message and the answer of each `run.ask(name=...)`.
    """
    trials = results.only(variant).runs
    inputs = {case.id: case.input for case in results.cases}
    if name is None:
        return [(inputs[trial.case], trial.output) for trial in trials if trial.status == "ok"]
    pairs = [pair for trial in trials for pair in _pair_answers(trial.trace.calls, name)]
    if not pairs:
        raise ValueError(f"{variant} got no answer from a call named {name!r}.")
    return pairs


def _pair_answers(calls: list[Span], name: str) -> Iterator[tuple[Any, Any]]:
    """Yield the prompt and the answer of each `run.ask` named `name` that gave a whole answer."""
    invalid_calls: list[tuple[Span, Any]] = []  # Each has the prompt that began its `run.ask`.
    for call in calls:
        if call.name != name or call.status != "ok":
            continue
        prompt = call.messages[-1]["content"]
        for index, (invalid, original_prompt) in enumerate(invalid_calls):
            # A repair request adds the invalid reply and the validation error to the messages.
            is_repair = any(note.partition(": ")[2] == prompt for note in invalid.notes)
            if is_repair and call.messages[:-2] == invalid.messages:
                prompt = original_prompt
                del invalid_calls[index]
                break
        is_incomplete = call.output.get("finish_reason") in ("length", "content_filter")
        if "value" in call.output:
            yield prompt, get_span_result(call)
        elif any(
            note.partition(": ")[0] in structured_output.MAX_RETRIES_BY_ERROR for note in call.notes
        ):
            invalid_calls.append((call, prompt))
        elif not is_incomplete and not call.output["message"].get("refusal"):
            yield prompt, get_span_result(call)


@dataclass(repr=False)
class TradeOff:
    """A cascade's performance. `table` has one row per threshold; `label` is the caption."""

    table: pd.DataFrame
    label: str

    def choose(self, margin: float = DEFAULT_MARGIN) -> float:
        """Return the lowest threshold whose loss is bounded by `margin`, or a value above 1."""
        verdicts.validate_fraction(margin=margin)
        return thresholds.find_lowest_threshold(self.table, margin)

    def at(self, threshold: float) -> "pd.Series[float]":
        """Return the row of `table` that applies at `threshold`."""
        return self.table[
            self.table.index >= min(threshold, thresholds.UNREACHABLE_THRESHOLD)
        ].iloc[0]

    def chart(self) -> Any:
        """Return a line chart of completion against the percentage of calls saved."""
        points = self.table.set_index(self.table["calls_saved"].rename("calls saved, %") * 100)
        baseline = points["completion"] - points["difference"]
        lines = {
            "95% high": (baseline + points["difference_high"]).clip(upper=1),
            "cascade": points["completion"],
            "95% low": (baseline + points["difference_low"]).clip(lower=0),
            "never trusted": baseline,
        }
        title = "Completion, %, at each threshold"
        return render_object("line_chart", pd.DataFrame(lines)[::-1] * 100, title, self.label)

    def __repr__(self) -> str:
        return f"TradeOff({len(self.table)} thresholds: {self.label})"

    def _repr_mimebundle_(self, **options: Any) -> Any:
        return self.chart()._repr_mimebundle_(**options)


def trade_off(results: ResultsAnalysis, cheap: str, dear: str) -> TradeOff:
    """Estimate `cascade(cheap, dear, threshold)` from the `results` of both variants."""
    trials = results.only([cheap, dear]).trials
    trials = trials[trials["passed"].notna()]
    trials = trials.assign(tokens=trials["input_tokens"] + trials["output_tokens"])
    cheap_trials, expensive_trials = (
        trials[trials["variant"] == n].set_index(["case", "repeat"]) for n in (cheap, dear)
    )
    cheap_trials, expensive_trials = cheap_trials.align(expensive_trials, join="inner", axis=0)
    if "confidence" not in cheap_trials or cheap_trials["confidence"].isna().all():
        raise ValueError(f"{cheap} must return success(value, confidence).")

    def get_column(table: pd.DataFrame, name: str) -> Any:
        return table[name].to_numpy("float64", na_value=np.nan)

    # The weights of a case's repeats sum to 1.
    weights = 1 / cheap_trials.groupby("case")["passed"].transform("size").to_numpy("float64")
    case_count = round(weights.sum())
    confidence = np.nan_to_num(get_column(cheap_trials, "confidence"), nan=-1)
    confidence[~cheap_trials["status"].isin(["ok", *NO_ANSWER])] = (
        1  # A cascade propagates these errors.
    )
    paired_differences = (
        get_column(cheap_trials, "passed") - get_column(expensive_trials, "passed")
    ) * weights
    table = thresholds.compute_differences(confidence, paired_differences, case_count)
    expensive_usage = {
        name: get_column(expensive_trials, name) * weights for name in ("calls", "tokens", "cost")
    }
    saved_usage = thresholds.sum_above_thresholds(confidence, expensive_usage)
    saved = (saved_usage["calls"] / (expensive_usage["calls"].sum() or 1)).clip(upper=1)
    low, high = statistics.compute_completion_interval(saved, case_count)
    table.insert(
        0,
        "completion",
        get_column(expensive_trials, "passed") @ weights / case_count + table["difference"],
    )
    table = table.assign(calls_saved=saved, calls_saved_low=low, calls_saved_high=high)
    for name in ("tokens", "cost"):
        table[name] = (
            get_column(cheap_trials, name) @ weights
            + expensive_usage[name].sum()
            - saved_usage[name]
        ) / case_count
    return TradeOff(table, f"{cheap}, then {dear}. {results.label}")
