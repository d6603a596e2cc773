"""Token counts, as servers report them or as estimated where they do not."""

import re
from typing import Any

from agentlab.plain import to_text
from agentlab.statuses import BILLABLE
from agentlab.trace import Message, Span, Usage

_STANDARD_TIERS = ("", "auto", "default", "standard")
_TOKEN_PATTERN = re.compile(r"[A-Za-z]{1,8}|[^ ]")


def read_usage(reported: Any, service_tier: object = None) -> Usage | None:
    """Parse the `reported` usage object and `service_tier`. Return None if it has no counts."""
    prompt = _read_count(reported, "prompt_tokens")
    completion = _read_count(reported, "completion_tokens")
    total = _read_count(reported, "total_tokens")
    # No prompt is empty, so a zero is a server's placeholder.
    if not prompt or (completion is None and total is None):
        return None
    # Some servers count hidden reasoning only in the total.
    output = max(completion or 0, (total or 0) - prompt)
    details = reported.get("prompt_tokens_details")
    cached = _read_count(details, "cached_tokens")
    if cached is None:
        cached = _read_count(reported, "prompt_cache_hit_tokens")
    cache_write = _read_count(details, "cache_write_tokens")
    reasoning = _read_count(reported.get("completion_tokens_details"), "reasoning_tokens")
    if reasoning is None and completion is not None and output > completion:
        reasoning = output - completion
    cached = cached and min(cached, prompt)
    cache_write = cache_write and min(cache_write, prompt - (cached or 0))
    if not isinstance(service_tier, str) or service_tier in _STANDARD_TIERS:
        service_tier = None
    return Usage(prompt, output, cached, cache_write, reasoning, _read_cost(reported), service_tier)


def _read_cost(reported: dict[str, Any]) -> float | None:
    """Return the US dollars in a `usage` object of OpenRouter, Perplexity or xAI."""
    if "cost" not in reported:
        ticks = _read_count(reported, "cost_in_usd_ticks")
        return None if ticks is None else ticks / 1e10
    if isinstance(reported["cost"], dict):
        return _read_number(reported["cost"], "total_cost")
    cost = _read_number(reported, "cost")
    if cost is not None and reported.get("is_byok"):
        # With the user's own provider key, `cost` is only the gateway's fee.
        upstream_cost = _read_number(reported.get("cost_details"), "upstream_inference_cost")
        return None if upstream_cost is None else cost + upstream_cost
    return cost


def _read_number(source: object, key: str) -> float | None:
    value = source.get(key) if isinstance(source, dict) else None
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return float(value) if 0 <= value < 2**53 else None


def _read_count(source: object, key: str) -> int | None:
    value = source.get(key) if isinstance(source, dict) else None
    return int(value) if isinstance(value, int | float) and 0 <= value < 2**53 else None


def measure_text(text: str) -> int:
    """Return the size of `text` in quarter tokens.

    A character counts 1, or 4 if it takes three bytes in UTF-8, as in Chinese, Japanese and Korean.
    """
    if text.isascii():
        return len(text)
    non_ascii_count = len(text) - len(text.encode("ascii", "ignore"))
    wide_count = len(text.encode(errors="surrogatepass")) - len(text) - non_ascii_count
    return len(text) + 3 * wide_count


def count_tokens(text: str) -> int:
    """Estimate the tokens of `text`, to fit it into a prompt.

    Each run of up to 8 ASCII letters counts 1, as does every other character except a space.
    The result selects the text of recorded requests, so changing it invalidates recordings.
    `estimate_tokens` is the faster estimate for usage accounting, which runs on every call.
    """
    return len(_TOKEN_PATTERN.findall(text))


def estimate_tokens(messages: list[Message]) -> int:
    """Estimate the text tokens of `messages`. Images count 0: only the server knows their size."""
    size = 0
    for message in messages:
        content = message.get("content") or ""
        if isinstance(content, str):
            size += len(content) if content.isascii() else measure_text(content)
        elif isinstance(content, list):
            for part in content:
                text = part.get("text", "") if isinstance(part, dict) else part
                size += measure_text(to_text(text))
        else:
            size += measure_text(to_text(content))
        for call in message.get("tool_calls") or ():
            arguments = call.get("function", {}).get("arguments") if type(call) is dict else None
            size += measure_text(arguments) + 80 if isinstance(arguments, str) else len(str(call))
    return size // 4


def get_counted_usage(call: Span) -> Usage | None:
    """Return the usage that `call` counts toward limits, estimated if none was reported."""
    if call.usage or call.at is None or call.status not in BILLABLE:
        return call.usage
    if not call.sent:
        return None
    return Usage(estimate_tokens(call.messages), measure_text(to_text(call.output or "")) // 4)


def was_truncated(estimate: int, usage: Usage) -> bool:
    """Return whether `usage` fills a typical context window that the token `estimate` exceeds."""
    fills_context = any(size - 8 <= usage.input <= size for size in (2**n for n in range(11, 19)))
    return fills_context and estimate > 1.2 * usage.input
