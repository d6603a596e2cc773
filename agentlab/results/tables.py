"""The trials table and the summary table."""

from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd

from agentlab.results.costs import COSTS, TOKENS, PricingLookup, calculate_usage
from agentlab.results.data import Trial
from agentlab.results.statistics import ALPHA, compute_completion_interval
from agentlab.statuses import INFRASTRUCTURE
from agentlab.trace import Span, Trace

_COLUMN_TYPES = {
    "variant": "str",
    "case": "str",
    "repeat": "int64",
    "status": "str",
    "passed": "bool",
    "output": "object",
    "calls": "int64",
    **dict.fromkeys(TOKENS, "Int64"),
    "cost": "float64",
    "cost_no_cache": "float64",
    "latency": "float64",
    "tool_calls": "int64",
    "questions": "int64",
    "unmetered_calls": "int64",
    "error": "str",
    "reason": "str",
    "score": "float64",
}


def build_trials_table(
    trials: list[Trial], get_pricing: PricingLookup, setups: list[Trace]
) -> pd.DataFrame:
    """Return a row for each of `trials`, including its share of the usage of `setups`.

    `get_pricing` returns the pricing for a model name.
    """
    types = dict(_COLUMN_TYPES)
    if any(trial.passed is None for trial in trials):
        types["passed"] = "boolean"
    if any(trial.confidence is not None for trial in trials):
        types["confidence"] = "float64"
    calls: list[list[Span]] = [[] for _ in trials]
    span_counts: dict[str, list[int]] = defaultdict(lambda: [0] * len(trials))
    for index, trial in enumerate(trials):
        for span in trial.trace.spans:
            if span.kind == "model":
                calls[index].append(span)
            elif not span.ends_turn:
                span_counts[span.kind][index] += 1
    usage = calculate_usage(calls, get_pricing)
    if setups:
        types["setup_tokens"] = "Int64"
        shares = _allocate_setup_usage(
            trials, calculate_usage([setup.calls for setup in setups], get_pricing)
        )
        usage = (usage + shares).assign(setup_tokens=shares["tokens"])
    columns = {
        **{str(name): column for name, column in usage.items()},
        "tool_calls": span_counts["tool"],
        "questions": span_counts["human"],
        "error": [_escape_surrogates(trial.error) for trial in trials],
        "reason": [_escape_surrogates(trial.reason) for trial in trials],
    }
    if usage["estimated_calls"].any():
        types["estimated_calls"] = "int64"
    if usage["cost"].notna().any():
        unpriced = _count_unpriced_calls(calls, usage["cost"], get_pricing)
        if any(unpriced):
            types["unpriced_calls"] = "int64"
            columns["unpriced_calls"] = unpriced
    columns |= {name: [getattr(trial, name) for trial in trials] for name in types.keys() - columns}
    return pd.DataFrame({name: pd.Series(columns[name], dtype=types[name]) for name in types})


def _count_unpriced_calls(
    calls: list[list[Span]], costs: "pd.Series[float]", get_pricing: PricingLookup
) -> list[int]:
    """Count the calls to a model with no price, in each trial whose cost is unknown."""
    counts = [0] * len(calls)
    for index in np.flatnonzero(costs.isna()):
        counts[index] = sum(get_pricing(call.model) is None for call in calls[index])
    return counts


def _allocate_setup_usage(trials: list[Trial], setups: pd.DataFrame) -> pd.DataFrame:
    """Return each trial's share of `setups`. Counts are integers that sum to the total."""
    shares = [
        (index, share.setup, share.place, share.among)
        for index, trial in enumerate(trials)
        for share in trial.trace.shares
    ]
    trial, setup, share_index, share_count = np.array(shares, int).reshape(-1, 4).T
    parts = {}
    for name in setups:
        total = setups[name].to_numpy()[setup]
        part = (
            total / share_count
            if name in COSTS
            else (total + share_count - 1 - share_index) // share_count
        )
        parts[name] = np.bincount(trial, part, len(trials))
    return pd.DataFrame(parts).assign(tokens=parts["input_tokens"] + parts["output_tokens"])


def build_overhead_table(
    name: str, calls: list[list[Span]], get_pricing: PricingLookup
) -> pd.DataFrame:
    """Return the tokens and cost of each trial's judge or shadow `calls`, using `get_pricing`.

    The columns have the prefix `name`, and do not count toward the variant's usage.
    """
    usage = calculate_usage(calls, get_pricing)[["tokens", "cost"]]
    return usage.astype({"tokens": "Int64"}).add_prefix(f"{name}_")


def _escape_surrogates(text: str | None) -> str | None:
    """Escape lone surrogates in `text`, which Arrow strings cannot hold."""
    return text and text.encode(errors="backslashreplace").decode()


def append_axis_columns(trials: pd.DataFrame, axes: dict[str, dict[str, Any]]) -> pd.DataFrame:
    """Return `trials` with a column for each grid axis. `axes` has each variant's values."""
    columns = {}
    for axis in dict.fromkeys(axis for values in axes.values() for axis in values):
        values = {name: found[axis] for name, found in axes.items() if found.get(axis) is not None}
        column = pd.Series(values)
        if column.dtype == object:  # Parquet cannot store a column of mixed types.
            column = column.astype("str")
        is_taken = axis in trials or axis == "price"  # Exports add a column `price`.
        name = f"axis_{axis}" if is_taken else axis
        columns[name] = column.reindex(trials["variant"]).set_axis(trials.index)
    return pd.concat([trials, pd.DataFrame(columns, trials.index)], axis=1) if columns else trials


def find_measured(trials: pd.DataFrame) -> "pd.Series[bool]":
    """Return `Trial.is_measured` for each row of `trials`."""
    return trials["passed"].notna() | ~trials["status"].isin([*INFRASTRUCTURE, "stopped"])


def impute_usage(scored: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
    """Fill unknown `columns` of `scored` with the mean of the variant's trials that made calls.

    Omitting such trials would bias a mean toward those that made no call. A missing
    price is not imputed: it makes every cost of the variant unknown.
    """
    numbers = scored[columns].astype("float64")
    variant_means = numbers[scored["calls"] > 0].groupby(scored["variant"]).transform("mean")
    numbers = numbers.fillna(variant_means)
    is_unpriced = scored["cost"].isna() & (scored["input_tokens"].fillna(0) > 0).astype(bool)
    if "unpriced_calls" in scored:
        is_unpriced |= scored["unpriced_calls"] > 0
    numbers.loc[is_unpriced, [name for name in columns if name in COSTS]] = np.nan
    return scored.assign(**numbers.mask(numbers.isna().groupby(scored["variant"]).transform("any")))


def build_summary_table(trials: pd.DataFrame, variants: list[str]) -> pd.DataFrame:
    """Return a row for each of `variants`, with means over its scored `trials`, or else NA."""
    scored = trials[find_measured(trials)].astype(dict.fromkeys([*TOKENS, "passed"], "float64"))
    scored = impute_usage(scored, [*TOKENS, *COSTS])
    scored = scored.assign(
        tokens=scored["input_tokens"] + scored["output_tokens"],
        no_call=scored["calls"] == 0,
        failed=(scored["status"] != "ok") & (scored["passed"] != 1),
        unmetered=scored["unmetered_calls"] > 0,
    )
    by_variant = scored.groupby("variant")
    by_case = scored.groupby(["variant", "case"])["passed"].mean().groupby("variant")
    completion = by_case.mean()
    cases = by_case.count()
    low, high = compute_completion_interval(completion, cases)
    adjusted = compute_completion_interval(completion, cases, ALPHA / max(1, len(variants)))
    means = by_variant[["tokens", *TOKENS, "calls", "no_call", "cost", "cost_no_cache"]].mean()
    prefixes = ("judge_", "shadow_", "setup_")
    optional_columns = [name for name in scored if str(name).startswith(prefixes)]
    if "turn_count" in scored:
        optional_columns += ["turn_count", "user_tokens", "user_cost"]
    if "estimated_calls" in scored:
        optional_columns.append("estimated_calls")
    table = pd.DataFrame(
        {
            "cases": cases,
            "trials": by_variant.size(),
            "completion": completion,
            "completion_low": low,
            "completion_high": high,
            **{name: means[name] for name in means},
            "cost_per_success": means["cost"] / completion.where(completion > 0),
            "latency_mean": by_variant["latency"].mean(),
            "latency_median": by_variant["latency"].median(),
            "latency_p95": by_variant["latency"].quantile(0.95),
            "errors": by_variant["failed"].sum(),
            "unmetered": by_variant["unmetered"].sum(),
            "simultaneous_low": adjusted[0],
            "simultaneous_high": adjusted[1],
        }
    ).join(by_variant[optional_columns].mean())
    table = table.reindex(variants).rename_axis("variant")
    counts = ["cases", "trials", "errors", "unmetered"]
    return table.fillna(dict.fromkeys(counts, 0)).astype(dict.fromkeys(counts, "int64"))
