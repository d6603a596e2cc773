"""Vectorized token counts and costs of model calls. Unknown values are NaN."""

from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from agentlab.models.pricing import Pricing, accepts_reported_cost, calculate_cost
from agentlab.results.attribution import ABANDONED
from agentlab.results.statistics import Numbers
from agentlab.trace import Span, Usage

TOKENS = ["input_tokens", "cached_tokens", "output_tokens", "reasoning_tokens"]
COSTS = ["cost", "cost_no_cache"]
_NUMERIC_COLUMNS = (
    "time",
    "input",
    "output",
    "cached",
    "cache_write",
    "reasoning",
    "reported_cost",
    "estimated",
)
_PROBE_TOKENS = 10**7
PricingLookup = Callable[[str | None], Pricing | None]  # by the name of a call's model


def calculate_usage(groups: Sequence[Sequence[Span]], get_pricing: PricingLookup) -> pd.DataFrame:
    """Return a row of call counts, tokens and costs for each of `groups`.

    `get_pricing` returns the pricing for a model name.
    """
    sizes = np.fromiter(map(len, groups), int, len(groups))
    group_indexes = np.repeat(np.arange(len(groups)), sizes)
    calls = _extract_columns(chain.from_iterable(groups))

    def sum_by_group(values: NDArray[Any]) -> Numbers:
        return np.bincount(group_indexes, values, len(groups)).astype(float)

    metered = ~np.isnan(calls["input"])
    # A rejected or unsent request used nothing. An abandoned one has estimated usage, or none.
    is_abandoned = np.isin(calls["status"], list(ABANDONED))
    unreported = sum_by_group((calls["status"] == "ok") & ~metered)
    unestimated = sum_by_group(is_abandoned & ~metered)
    none_metered = sum_by_group(metered) == 0
    has_usage = (unreported == 0) & ~(none_metered & (unestimated > 0))
    estimated = sum_by_group(calls["estimated"] == 1)
    table = {
        "calls": sizes.astype(float),
        "unmetered_calls": unreported + sum_by_group(is_abandoned | (calls["estimated"] == 1)),
        "estimated_calls": estimated,
    }
    for column in TOKENS:
        counts = calls[column.removesuffix("_tokens")]
        reported = none_metered | (sum_by_group(~np.isnan(counts)) > 0)
        table[column] = np.where(has_usage & reported, sum_by_group(np.nan_to_num(counts)), np.nan)
    all_failed = none_metered & (sum_by_group(calls["status"] != "unsent") > 0)
    has_cost = has_usage & (unestimated == 0) & ~all_failed
    for column, costs in zip(COSTS, _calculate_costs(calls, get_pricing), strict=True):
        table[column] = np.where(has_cost, sum_by_group(np.where(metered, costs, 0)), np.nan)
    return pd.DataFrame(table).assign(tokens=table["input_tokens"] + table["output_tokens"])


def _extract_columns(calls: Iterable[Span]) -> dict[str, NDArray[Any]]:
    """Return an array per field of `calls`, in one pass, as memory access dominates the time."""
    now = datetime.now(UTC)
    nan = np.nan
    numbers: list[float] = []
    label_values: list[str | None] = []
    for call in calls:
        if (usage := call.usage) is None:
            is_unsent = not call.sent and call.status in ABANDONED
            label_values += "unsent" if is_unsent else call.status, call.model, None
            numbers += [nan] * len(_NUMERIC_COLUMNS)
            continue
        label_values += call.status, call.model, usage.service_tier
        numbers += (
            (call.at or now).timestamp(),
            usage.input,
            usage.output,
            nan if usage.cached is None else usage.cached,
            usage.cache_write or 0,
            nan if usage.reasoning is None else usage.reasoning,
            nan if usage.cost is None else usage.cost,
            usage.estimated or 0,
        )
    columns = np.fromiter(numbers, float).reshape(-1, len(_NUMERIC_COLUMNS)).T.copy()
    status, model, tier = np.fromiter(label_values, object).reshape(-1, 3).T
    labels = {"status": status, "model": model, "service_tier": tier}
    return labels | dict(zip(_NUMERIC_COLUMNS, columns, strict=True))


def _calculate_costs(
    calls: dict[str, NDArray[Any]], get_pricing: PricingLookup
) -> tuple[Numbers, Numbers]:
    """Return each call's cost with and without the prompt cache.

    `calculate_cost` takes 0.2 ms for a listed price, so it is sampled for its linear rates.
    """
    inputs = calls["input"]
    rates = np.full((len(inputs), 6), np.nan)
    is_reported = ~np.isnan(calls["reported_cost"])
    for model, tier in set(zip(calls["model"], calls["service_tier"], strict=True)):
        pricing = get_pricing(model)
        rows = (calls["model"] == model) & (calls["service_tier"] == tier) & ~np.isnan(inputs)
        if not accepts_reported_cost(pricing):
            is_reported[rows] = False
        if pricing and rows.any():
            rates[rows] = _find_rates(pricing, tier, calls["time"][rows], inputs[rows])
    input_rate, read_rate, write_rate, output_rate, reasoning_rate, fee = rates.T
    read = np.nan_to_num(calls["cached"])
    written = calls["cache_write"]
    reasoning = np.minimum(np.nan_to_num(calls["reasoning"]), calls["output"])
    other_cost = (calls["output"] - reasoning) * output_rate + reasoning * reasoning_rate + fee
    cost = (inputs - read - written) * input_rate + read * read_rate + written * write_rate
    cost += other_cost
    uncached_cost = inputs * input_rate + other_cost
    discount = np.where(read + written > 0, uncached_cost - cost, 0)
    return (
        np.where(is_reported, calls["reported_cost"], cost),
        np.where(is_reported, calls["reported_cost"] + discount, uncached_cost),
    )


def _find_rates(pricing: Pricing, tier: str | None, times: Numbers, inputs: Numbers) -> Numbers:
    """Return a row of `_sample_rates` for each call. Rates vary with time and input size."""
    minutes, minute_indexes = np.unique(times // 60, return_inverse=True)
    starts = [datetime.fromtimestamp(60 * minute, UTC) for minute in minutes.tolist()]
    probe = Usage(10_007, 1_009, 3_001, 2_003, 503, service_tier=tier)
    # Minutes in which the probe has the same cost have the same rates.
    probe_costs = np.array([calculate_cost(pricing, probe, start) for start in starts])
    _, first_minutes, periods = np.unique(probe_costs, return_index=True, return_inverse=True)
    rates = np.empty((len(times), 6))
    for period, first_minute in enumerate(first_minutes):
        rows = periods[minute_indexes] == period
        sizes, size_indexes = np.unique(inputs[rows], return_inverse=True)
        rates[rows] = _bisect_rates(pricing, tier, starts[first_minute], sizes)[size_indexes]
    return rates


def _bisect_rates(pricing: Pricing, tier: str | None, at: datetime, sizes: Numbers) -> Numbers:
    """Return the rates for each of the sorted input `sizes`, splitting where they change."""
    first, last = (_sample_rates(pricing, tier, at, int(size)) for size in sizes[[0, -1]])
    if np.allclose(first, last, rtol=1e-7, atol=0):
        return np.tile(last, (len(sizes), 1))
    halves = np.array_split(sizes, 2)
    return np.concatenate([_bisect_rates(pricing, tier, at, half) for half in halves])


def _sample_rates(pricing: Pricing, tier: str | None, at: datetime, size: int) -> list[float]:
    """Return dollars per new, read, written, output and reasoning token, and per request."""

    def get_cost(input_tokens: int, output_tokens: int = 0, **parts: Any) -> float:
        usage = Usage(input_tokens, output_tokens, service_tier=tier, **parts)
        return calculate_cost(pricing, usage, at) or 0.0

    size = max(size, 1)
    fee = get_cost(0)
    input_cost = get_cost(size)
    return [
        (input_cost - fee) / size,
        (get_cost(size, cached=size) - fee) / size,
        (get_cost(size, cache_write=size) - fee) / size,
        (get_cost(size, _PROBE_TOKENS) - input_cost) / _PROBE_TOKENS,
        (get_cost(size, _PROBE_TOKENS, reasoning=_PROBE_TOKENS) - input_cost) / _PROBE_TOKENS,
        fee,
    ]
