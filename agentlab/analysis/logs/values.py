"""Parsing of the JSON text, times, counts and labels in a log's fields."""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from agentlab.models.usage import read_usage
from agentlab.trace import Usage

_MAX_UNIX_SECONDS = 1e11  # a larger time is in milliseconds, microseconds or nanoseconds
_OUTCOMES = {
    **dict.fromkeys(("true", "yes", "pass", "passed", "success", "correct"), True),
    **dict.fromkeys(("false", "no", "fail", "failed", "failure", "incorrect"), False),
}


def get_first(source: Any, *keys: str) -> Any:
    """Return the first value of `keys` in `source` that is neither None nor empty text."""
    if isinstance(source, dict):
        for key in keys:
            value = source.get(key)
            if value is not None and value != "":
                return value
    return None


def get_text(source: Any, *keys: str) -> str | None:
    """Return the value of `get_first` as text. A whole number has no decimal point."""
    value = get_first(source, *keys)
    if isinstance(value, float) and math.isnan(value):  # pandas writes a missing id as NaN
        return None
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return None if value is None else str(value)


def get_object(source: Any, *keys: str) -> dict[str, Any]:
    """Return the value of `get_first` as a dict, which is empty if the value is no object."""
    value = decode_container(get_first(source, *keys))
    return value if isinstance(value, dict) else {}


def decode_json(value: Any) -> Any:
    """Return the data in `value` if it is JSON text, and otherwise `value`."""
    if not isinstance(value, str):
        return value
    try:
        return _DECODER.decode(value)
    except (ValueError, RecursionError):
        return value


def _parse_finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number.")
    return number


_DECODER = json.JSONDecoder(parse_constant=_parse_finite, parse_float=_parse_finite)


def decode_container(value: Any) -> Any:
    """Return the object or list in the JSON text `value`, which may be encoded twice."""
    decoded = decode_json(decode_json(value))
    return decoded if isinstance(decoded, dict | list) else value


def parse_number(value: Any, name: str) -> float | None:
    """Return `value` as a number, or None if it is missing. `name` is for the error message."""
    if value is None or value == "":
        return None
    try:
        number = float(value)
    except (ValueError, TypeError, OverflowError):
        raise ValueError(f"expected a number for {name}; got {value!r:.60}.") from None
    return number if math.isfinite(number) else None


def parse_time(value: Any) -> float | None:
    """Return the Unix seconds of an ISO 8601 or Unix time. A time with no zone is in UTC."""
    if isinstance(value, str) and value:
        try:
            value = float(value)
        except ValueError:
            try:
                value = datetime.fromisoformat(value)
            except ValueError:
                raise ValueError(f"expected an ISO 8601 or Unix time; got {value!r:.60}.") from None
    if isinstance(value, datetime):
        return value.replace(tzinfo=value.tzinfo or UTC).timestamp()
    seconds = parse_number(value, "a time")
    if seconds is None or seconds <= 0:
        return None
    while seconds >= _MAX_UNIX_SECONDS:
        seconds /= 1000
    return seconds


def parse_interval(start: Any, end: Any) -> dict[str, Any]:
    """Return the `Event` fields `start` and `seconds` for the times `start` and `end`."""
    start_time = parse_time(start)
    end_time = parse_time(end)
    if start_time is None or end_time is None or end_time < start_time:
        return {"start": start_time, "seconds": None}
    return {"start": start_time, "seconds": round(end_time - start_time, 6)}


def parse_outcome(value: Any, name: str) -> bool | None:
    """Return whether the label `value` of the field `name` is a pass, or None if it is missing."""
    if isinstance(value, str):
        text = value.strip().lower()
        if not text or text in _OUTCOMES:
            return _OUTCOMES.get(text)
        value = decode_json(text)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, int | float | Decimal) and value in (0, 1):
        return bool(value)
    raise ValueError(
        f"expected true, false, 1 or 0 for {name}; got {value!r:.60}. "
        'Map a graded value to the field "score".'
    )


def parse_tags(value: Any) -> list[str] | None:
    """Return the tags in `value`: one tag, a list of them, or an object of names and values."""
    value = decode_container(value)
    if isinstance(value, dict):
        value = [f"{key}={item}" for key, item in value.items()]
    if value is None or value == "":
        return None
    return list(map(str, value if isinstance(value, list) else [value])) or None


def build_usage(counts: Mapping[str, Any], *, excludes_cache: bool = False) -> Usage | None:
    """Return the usage in `counts`, whose keys are fields of `Usage`, or None if it has none.

    `excludes_cache` is whether the count `input` leaves out `cached` and `cache_write`.
    """
    numbers = {name: parse_number(value, f"{name} usage") for name, value in counts.items()}
    for name, number in numbers.items():
        if number is not None and not 0 <= number < 2**53:
            raise ValueError(f"expected {name} usage >= 0 and < 2**53; got {number:g}.")
    cost = numbers.pop("cost", None)
    tokens = {name: int(number) for name, number in numbers.items() if number is not None}
    input_tokens = tokens.get("input", 0)
    cache_tokens = tokens.get("cached", 0) + tokens.get("cache_write", 0)
    if excludes_cache or cache_tokens > input_tokens:
        input_tokens += cache_tokens
    if not (input_tokens or tokens.get("output") or cost):
        return None
    return Usage(
        input_tokens,
        tokens.get("output", 0),
        tokens.get("cached"),
        tokens.get("cache_write"),
        tokens.get("reasoning"),
        cost,
    )


def parse_usage(reported: Any, service_tier: object = None) -> Usage | None:
    """Parse a usage object of Chat Completions, Responses, Anthropic Messages or LangChain."""
    reported = decode_container(reported)
    if not isinstance(reported, dict):
        return None
    if usage := read_usage(reported, service_tier):
        # LiteLLM reports Anthropic's cache writes beside counts that include them.
        written = reported.get("cache_creation_input_tokens")
        if isinstance(written, int) and 0 < written <= usage.input - (usage.cached or 0):
            return replace(usage, cache_write=written)
        return usage
    inputs = get_first(reported, "input_tokens_details", "input_token_details")
    outputs = get_first(reported, "output_tokens_details", "output_token_details")
    cached = get_first(reported, "cache_read_input_tokens")
    cache_write = get_first(reported, "cache_creation_input_tokens")
    counts = {
        "input": get_first(reported, "input_tokens", "prompt_tokens"),
        "output": get_first(reported, "output_tokens", "completion_tokens"),
        "cached": cached,
        "cache_write": cache_write,
        "reasoning": get_first(outputs, "reasoning_tokens", "reasoning", "thinking_tokens"),
        "cost": get_first(reported, "total_cost"),
    }
    if inputs:
        counts["cached"] = get_first(inputs, "cached_tokens", "cache_read")
        counts["cache_write"] = get_first(inputs, "cache_write_tokens", "cache_creation")
    usage = build_usage(counts, excludes_cache=not inputs and "input_tokens" in reported)
    if usage and service_tier in ("flex", "priority", "batch"):
        return replace(usage, service_tier=str(service_tier))
    return usage


def add_cost(usage: Usage | None, cost: Any) -> Usage | None:
    """Return `usage` with the logged `cost`. Loggers write 0 for a model that has no price."""
    dollars = parse_number(cost, "the cost")
    if dollars is None or dollars <= 0:
        return usage
    return replace(usage or Usage(0, 0), cost=dollars)
