from dataclasses import replace
from datetime import UTC, datetime

import pytest

from agentlab import Price
from agentlab.models.pricing import resolve_pricing
from agentlab.results.costs import calculate_usage
from agentlab.trace import Span, Usage

TIMES = [datetime(*at, tzinfo=UTC) for at in [(2025, 5, 1), (2026, 12, 1, 2), (2026, 12, 1, 12)]]
SIZES = [1, 900, 128_000, 128_001, 200_000, 200_001, 272_000, 272_001, 10**6]


@pytest.mark.parametrize(
    "price",
    [
        *("gpt-6-luna", "claude-sonnet-4-5", "gemini-2.5-pro"),  # tiered by input size
        *("o3", "deepseek:deepseek-v4-pro"),  # by date, and by the hour
        "perplexity:sonar",  # a fee for each request
        Price(input=2, output=7, cached=0, cache_write=3),
    ],
)
def test_vectorized_costs_equal_per_call_costs(price):
    pricing = resolve_pricing(price)
    calls = [
        Span("model", "", at=at, usage=Usage(size, 70, size // 3, size // 5))
        for at in TIMES
        for size in SIZES
    ]
    usage_table = calculate_usage([[call] for call in calls], lambda _: pricing)
    for column, changes in [("cost", {}), ("cost_no_cache", {"cached": 0, "cache_write": 0})]:
        expected = [
            pricing.calculate_cost(replace(call.usage, **changes), call.at) for call in calls
        ]
        assert list(usage_table[column]) == pytest.approx(expected, rel=1e-12)
