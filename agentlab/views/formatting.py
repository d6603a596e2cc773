"""Format numbers and user text for display. An unknown number is never shown as 0."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from numbers import Number
from typing import Any

from agentlab.plain import to_text

UNKNOWN = "unknown"
COST_CASE_COUNT = 1_000  # cost is shown per this many cases, since one costs very little
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def _is_unknown(value: Any) -> bool:
    """Detect None, NaN and pandas NA without importing pandas, which is slow to load."""
    return not isinstance(value, Number) or value != value


def format_number(value: Any, digits: int = 3) -> str:
    """Format `value` with at least `digits` significant digits and no exponent."""
    if _is_unknown(value):
        return UNKNOWN
    if not value:
        return "0"
    value = float(f"{value:.12g}")  # the last bits of a mean differ between processors
    magnitude = math.floor(math.log10(abs(float(f"{value:.{digits}g}"))))
    return f"{value:,.{max(0, digits - 1 - magnitude)}f}"


def format_count(value: Any) -> str:
    """Format `value` with at least two significant digits and no trailing decimal zeros."""
    text = format_number(value, 2)
    return text.rstrip("0").rstrip(".") if "." in text else text


def format_money(dollars: Any) -> str:
    """Format `dollars` as a currency amount."""
    if _is_unknown(dollars):
        return UNKNOWN
    return f"${dollars:,.2f}" if 1 <= dollars < 1_000 else f"${format_number(dollars)}"


def format_seconds(value: Any) -> str:
    """Format the duration `value`, given in seconds, in ms or s."""
    if _is_unknown(value):
        return UNKNOWN
    if value < 0.9995:
        return "<1 ms" if value < 0.0005 else f"{value * 1000:.0f} ms"
    return f"{format_number(value)} s"


def format_percent(fraction: Any) -> str:
    """Format `fraction` as a whole percentage."""
    if _is_unknown(fraction):
        return UNKNOWN
    rounded = round(round(fraction * 100, 9))
    # Rounding to 0% or 100% would hide a rare success or failure.
    if 0 < fraction < 1 and rounded in (0, 100):
        return ">99%" if rounded else "<1%"
    return f"{rounded}%"


def format_completion(fraction: float, low: float, high: float) -> str:
    """Format `fraction` as a percentage with the interval from `low` to `high`."""
    if _is_unknown(fraction):
        return UNKNOWN
    return f"{format_percent(fraction)} ({low * 100:.0f}-{high * 100:.0f})"


def format_points(difference: float, low: float, high: float) -> str:
    """Format `difference` and its interval from `low` to `high` in percentage points."""
    return f"{difference * 100:+.0f} ({low * 100:+.0f} to {high * 100:+.0f})"


def format_estimate(value: float, low: float, high: float, sign: bool = False) -> str:
    """Format `value` and its interval from `low` to `high` with the same number of decimals.

    `sign` adds a plus sign to positive numbers.
    """
    if _is_unknown(value):
        return UNKNOWN
    magnitude = max(abs(number) for number in (value, low, high) if math.isfinite(number))
    decimals = len(format_number(magnitude, 3 if magnitude > 1 else 2).partition(".")[2])
    pattern = f"{'+' if sign else ''}z,.{max(decimals, 2 * (magnitude <= 1))}f"
    value_text, low_text, high_text = (
        format(float(f"{number:.12g}"), pattern).replace("inf", "∞")
        for number in (value, low, high)
    )
    return f"{value_text} ({low_text} to {high_text})"


def format_metric(kind: str, mean: float, low: float, high: float) -> str:
    """Format the `mean` of a metric of `kind`, with the interval from `low` to `high`."""
    format_mean = format_completion if kind == "check" else format_estimate
    return format_mean(mean, low, high)


def format_difference(kind: str, difference: float, low: float, high: float) -> str:
    """Format the `difference` in a metric of `kind`, with the interval from `low` to `high`."""
    if kind == "check" and not _is_unknown(difference):
        return format_points(difference, low, high)
    return format_estimate(difference, low, high, sign=True)


def format_p_value(p: float) -> str:
    """Format the p-value `p` with three decimals."""
    return "<0.001" if p < 0.001 else f"{p:.3f}"


def format_ratio(value: float, *interval: float) -> str:
    """Format `value` as a multiple, followed by the bounds in `interval` if given."""
    if _is_unknown(value):
        return UNKNOWN
    if 0 < value < 0.001:
        return "<0.001×"
    bounds = "-".join("∞" if math.isinf(end) else format_number(end, 2) for end in interval)
    suffix = f" ({bounds})" if value and interval else ""
    return f"{format_number(value, 2)}×{suffix}"


def format_code(text: str) -> str:
    """Format `text` as inline Markdown code, which disables links, mentions and tags."""
    text = format_line(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def format_plural(amount: int, noun: str) -> str:
    """Return `amount` followed by `noun`, pluralized unless `amount` is 1."""
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def escape_unprintable(text: str) -> str:
    """Escape control characters in `text`, which affect terminals and are invalid in SVG."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def format_line(value: Any, limit: int = 200) -> str:
    """Format `value` as one printable line of at most `limit` characters."""
    text = escape_unprintable(" ".join(to_text(value).split()))
    return text if len(text) <= limit else f"{text[: limit - 1]}…"


def abbreviate_names(names: Iterable[str], limit: int) -> list[str]:
    """Return `names` as distinct lines of at most `limit` characters.

    A long name loses its middle, unless that is where it differs from another.
    """
    lines = [format_line(name, 10_000) for name in names]
    labels = [_elide_middle(line, limit) for line in lines]
    for indexes in _group_duplicates(labels):
        group = [lines[index] for index in indexes]
        start = _count_common_prefix(group)
        tail_length = _count_common_prefix([line[start:][::-1] for line in group])
        context = limit // 6
        for index, line in zip(indexes, group, strict=True):
            end = len(line) - tail_length + context
            head = f"{line[:context]}…" if start > 2 * context else ""
            tail = "…" if end < len(line) else ""
            middle = line[start - context if head else 0 : end]
            labels[index] = head + _elide_middle(middle, limit - len(head + tail)) + tail
    for indexes in _group_duplicates(labels):
        for index in indexes:
            suffix = f" #{index + 1}"
            labels[index] = _elide_middle(labels[index], limit - len(suffix)) + suffix
    return labels


def _count_common_prefix(texts: list[str]) -> int:
    differing = (n for n, column in enumerate(zip(*texts, strict=False)) if len(set(column)) > 1)
    return next(differing, min(map(len, texts)))


def _elide_middle(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    return f"{text[: (limit - 1) // 2]}…{text[-(limit // 2) :]}"


def _group_duplicates(labels: list[str]) -> list[list[int]]:
    """Return the indexes of each label that occurs more than once in `labels`."""
    groups = defaultdict(list)
    for index, label in enumerate(labels):
        groups[label].append(index)
    return [indexes for indexes in groups.values() if len(indexes) > 1]


def format_block(value: Any, limit: int) -> str:
    """Format `value` as printable text, omitting the middle if it exceeds `limit` characters."""
    text = to_text(value).replace("\r\n", "\n")
    if len(text) > limit:
        half = limit // 2
        text = f"{text[:half]}\n[… {len(text) - 2 * half:,} characters left out …]\n{text[-half:]}"
    return escape_unprintable(text)
