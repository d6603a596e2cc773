"""The usage that is attributed to a variant, where it differs from what the server reported.

This needs the messages, which baselines do not store, so it is applied once, to the spans of a
finished comparison. Recordings keep the reported usage, and a replay gives the same result.
"""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import itemgetter
from statistics import fmean
from typing import Any

from agentlab.models.pricing import Pricing, calculate_cost
from agentlab.models.usage import estimate_tokens, measure_text
from agentlab.plain import compute_digest, to_text
from agentlab.results.data import Trial
from agentlab.statuses import BILLABLE
from agentlab.trace import Message, Span, Trace, Usage

ABANDONED = BILLABLE - {"ok"}  # the client stopped waiting, so no usage was reported
Prompt = tuple[str, ...]  # a request's texts, in the order in which a server reads them
_MEDIA_SIZE = 4_000  # characters counted for an image or another non-text part
_TOLERANCE = 1.25  # for the uneven number of tokens per character within a prompt
_TEMPLATE_TOKENS = 16
_BLOCK_SIZE = 512


def attribute_usage(
    trials: Sequence[Trial], setups: Sequence[Trace], get_pricing: Callable[[str], Pricing | None]
) -> None:
    """Estimate abandoned calls, and remove cache hits that a variant did not cause. Idempotent.

    Args:
        trials: The trials whose spans are updated in place.
        setups: The traces of `run.shared`, whose prompts count as those of the variants using them.
        get_pricing: Returns the pricing for a model name.
    """
    calls_by_model: dict[str, dict[str, list[Span]]] = defaultdict(lambda: defaultdict(list))
    shared_setups: dict[str, set[int]] = defaultdict(set)
    for trial in trials:
        for share in trial.trace.shares:
            shared_setups[trial.variant].add(share.setup)
        for span in trial.trace.spans:
            if span.kind == "model" and span.at and span.sent:
                calls_by_model[span.model or ""][trial.variant].append(span)
    for model, calls_by_variant in calls_by_model.items():
        if any(c.usage and c.usage.cached for calls in calls_by_variant.values() for c in calls):
            indexes: dict[str, _PrefixIndex] = defaultdict(_PrefixIndex)
            for variant, setup_indexes in shared_setups.items():
                for call in (call for index in setup_indexes for call in setups[index].calls):
                    if call.model == model:
                        indexes[variant].add_prompt(_split_request(call))
            _limit_cache_hits(calls_by_variant, indexes, get_pricing(model))
        for calls in calls_by_variant.values():
            _estimate_abandoned_calls(calls)


def _estimate_abandoned_calls(calls: list[Span]) -> None:
    """Give each abandoned call the size of its own prompt and the mean output of `calls`."""
    abandoned = [call for call in calls if call.usage is None and call.status in ABANDONED]
    if not abandoned:
        return
    metered = [(call, call.usage) for call in calls if call.usage and call.status not in ABANDONED]
    if not metered:
        return
    overhead = fmean(usage.input - estimate_tokens(call.messages) for call, usage in metered)
    output_tokens = round(fmean(usage.output for _, usage in metered))
    reported = [usage for _, usage in metered if usage.cost is not None]
    reported_tokens = sum(usage.input + usage.output for usage in reported)
    reported_cost = sum(usage.cost or 0 for usage in reported)
    tier = metered[0][1].service_tier
    for call in abandoned:
        input_tokens = max(1, round(estimate_tokens(call.messages) + overhead))
        cost = None
        if reported_tokens:
            cost = reported_cost * (input_tokens + output_tokens) / reported_tokens
        call.usage = Usage(input_tokens, output_tokens, cost=cost, service_tier=tier)
        call.notes = [*call.notes, "usage is estimated"]


class _PrefixIndex:
    """Sorted prompts. A prompt shares its longest prefix with one of its two neighbours."""

    def __init__(self) -> None:
        # Consecutive blocks keep an insertion cheap. The empty prompt sorts before all others.
        self._blocks: list[list[Prompt]] = [[()]]

    def _find_block(self, prompt: Prompt) -> int:
        return bisect_right(self._blocks, prompt, key=itemgetter(0)) - 1

    def add_prompt(self, prompt: Prompt) -> None:
        """Insert `prompt` in sorted order."""
        index = self._find_block(prompt)
        block = self._blocks[index]
        insort(block, prompt)
        if len(block) > 2 * _BLOCK_SIZE:
            self._blocks[index : index + 1] = [block[:_BLOCK_SIZE], block[_BLOCK_SIZE:]]

    def measure_prefix(self, prompt: Prompt) -> int:
        """Return the size of the longest known prefix of `prompt`, in quarter tokens."""
        block_index = self._find_block(prompt)
        block = self._blocks[block_index]
        index = bisect_right(block, prompt)
        neighbours = block[index - 1 : index + 1]
        if index == len(block) and block_index + 1 < len(self._blocks):
            neighbours.append(self._blocks[block_index + 1][0])
        return max((_measure_common_prefix(prompt, other) for other in neighbours), default=0)


def _measure_common_prefix(first: Prompt, second: Prompt) -> int:
    size = 0
    for text, other in zip(first, second, strict=False):
        if text != other:
            return size + measure_text(text[: _find_first_difference(text, other)])
        size += measure_text(text)
    return size


def _find_first_difference(first: str, second: str) -> int:
    return bisect_left(range(len(first)), True, key=lambda n: first[: n + 1] != second[: n + 1])


def _limit_cache_hits(
    calls_by_variant: dict[str, list[Span]],
    indexes: dict[str, _PrefixIndex],
    pricing: Pricing | None,
) -> None:
    """Limit each call's cached tokens to the prefix that its variant had already sent."""
    calls = [
        (variant, call)
        for variant, variant_calls in calls_by_variant.items()
        for call in variant_calls
    ]
    calls.sort(key=lambda pair: pair[1].at.timestamp() if pair[1].at else 0)
    charges_cache_writes = any(call.usage and call.usage.cache_write for _, call in calls)
    study_index = _PrefixIndex()
    for variant, call in calls:
        prompt = _split_request(call)
        if (usage := call.usage) and usage.cached:
            own_size = indexes[variant].measure_prefix(prompt)
            total_size = max(1, sum(map(measure_text, prompt)))
            # Tokens far beyond the visible text are the server's own prefix, which all calls share.
            visible_tokens = min(usage.input, total_size // 2)
            limit = usage.input - visible_tokens + visible_tokens * own_size // total_size
            # Without a longer match in another variant, only a clear excess shows an earlier run.
            threshold = limit * _TOLERANCE + _TEMPLATE_TOKENS
            if usage.cached > threshold or (
                usage.cached > limit
                and study_index.measure_prefix(prompt) > own_size + 4 * _TEMPLATE_TOKENS
            ):
                call.usage = _reduce_cached(call, usage, limit, charges_cache_writes, pricing)
                call.notes = [*call.notes, f"{usage.cached - limit:,} cached tokens count as new"]
        if isinstance(call.output, dict) and isinstance(call.output.get("message"), dict):
            prompt += _split_message(call.output["message"])  # some servers cache their reply
        indexes[variant].add_prompt(prompt)
        study_index.add_prompt(prompt)


def _reduce_cached(
    call: Span, usage: Usage, cached: int, charges_cache_writes: bool, pricing: Pricing | None
) -> Usage:
    """Return `usage` with only `cached` cache hits. A reported cost needs `pricing` to follow."""
    reduced = replace(usage, cached=cached, cost=None)
    if charges_cache_writes:
        written = (usage.cache_write or 0) + (usage.cached or 0) - cached
        reduced = replace(reduced, cache_write=written)
    if usage.cost is None:
        return reduced
    before = calculate_cost(pricing, replace(usage, cost=None), call.at)
    after = calculate_cost(pricing, reduced, call.at)
    if before is None or after is None:
        return reduced
    return replace(reduced, cost=usage.cost + after - before)


def _split_request(call: Span) -> Prompt:
    settings = call.input if isinstance(call.input, dict) else {}
    texts = [to_text(settings["tools"]) if settings.get("tools") else ""]
    for message in call.messages:
        texts += _split_message(message)
    return tuple(texts)


def _split_message(message: Message) -> Prompt:
    content = message.get("content") or ""
    parts = content if isinstance(content, list) else [content]
    texts = [str(message.get("role")), *map(_get_part_text, parts)]
    if tool_calls := message.get("tool_calls"):
        texts.append(to_text(tool_calls))
    return tuple(texts)


def _get_part_text(part: Any) -> str:
    if not isinstance(part, dict):
        return to_text(part)
    return to_text(part["text"]) if "text" in part else compute_digest(part, 16).ljust(_MEDIA_SIZE)
