"""Findings for prefix caching: what it would save, and what breaks the prefix."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from agentlab.analysis.audit.ledger import Finding, Ledger, get_cached_tokens
from agentlab.analysis.audit.prompts import SYSTEM_ROLES, Prompt, PromptReader
from agentlab.analysis.audit.sketches import format_literal
from agentlab.analysis.patterns.conversations import Conversation, count_shared_messages
from agentlab.models.messages import get_message_text
from agentlab.models.usage import estimate_tokens, measure_text
from agentlab.trace import Message

MIN_CACHED_TOKENS = 1_024  # Most providers cache no shorter prefix.
_MIN_SHARED_FRACTION = 0.5  # of two system prompts, for them to be versions of one
_MIN_COST_FRACTION = 0.005
_EXCERPT_CHARACTERS = 40


@dataclass(slots=True)
class _Overlap:
    """What a prompt shares with an earlier one, in estimated tokens.

    Args:
        prefix: The size of their common prefix.
        cause: What ends the prefix early: "tools", "system" or "history".
        potential: The size of the prefix without that cause.
        excerpt: The text just before a change in the system prompt.
    """

    prefix: float
    cause: str | None = None
    potential: float = 0.0
    excerpt: str = ""


def find_caching(
    conversations: Sequence[Conversation], reader: PromptReader, ledger: Ledger
) -> list[Finding]:
    """Return the findings for the calls and tokens of `conversations` that `ledger` has left."""
    caching = _create_caching_finding(conversations)
    breaks: dict[str, Finding] = {}
    openings = _Openings()
    total_cost = 0.0
    for conversation in conversations:
        latest: dict[Any, Prompt] = {}
        for prompt in reader.iter_prompts(conversation):
            decision = prompt.decision
            total_cost += ledger.costs[decision]
            if decision in ledger.removed:
                continue
            key = (decision.span.name, decision.span.model)
            previous = latest.get(key)
            reference = previous or openings.exchange_prompt(key, conversation.case, prompt)
            latest[key] = prompt
            overlap = (
                _compare_prompts(reference, prompt, bool(previous)) if reference else _Overlap(0)
            )
            discount, premium = ledger.get_cache_rates(decision)
            cached = _count_cacheable_tokens(prompt, overlap.prefix, ledger)
            saving = (cached - get_cached_tokens(decision)) * discount
            usage = decision.span.usage
            if decision.input_tokens >= MIN_CACHED_TOKENS and not (usage and usage.cache_write):
                saving -= (decision.input_tokens - cached) * premium
            caching.add_saving(conversation, 0, 0, saving)
            gain = _count_cacheable_tokens(prompt, overlap.potential, ledger) - cached
            if overlap.cause and gain > 0:
                if overlap.cause not in breaks:
                    breaks[overlap.cause] = _create_break_finding(overlap)
                breaks[overlap.cause].add_saving(conversation, 0, 0, gain * (discount + premium))
    findings = [caching, *breaks.values()]
    return [finding for finding in findings if finding.cost > _MIN_COST_FRACTION * total_cost]


def _count_cacheable_tokens(prompt: Prompt, size: float, ledger: Ledger) -> float:
    """Return the billed tokens in a prefix of `size`, or those already cached if they are more."""
    decision = prompt.decision
    tokens = min(size * decision.token_scale, decision.input_tokens)
    tokens -= ledger.trimmed_tokens.get(decision, 0.0)
    return max(tokens if tokens >= MIN_CACHED_TOKENS else 0.0, get_cached_tokens(decision))


class _Openings:
    """The first prompts of earlier conversations. Repeats of one case would share too much."""

    def __init__(self) -> None:
        self._prompts: dict[Any, dict[str, Prompt]] = {}

    def exchange_prompt(self, key: Any, case: str, prompt: Prompt) -> Prompt | None:
        """Store `prompt` under `key`, and return the closest one that is not of `case`."""
        first_text = get_message_text(prompt.messages[0]) if prompt.messages else ""
        matches: list[Prompt] = []
        for full_key in [(key, hash(first_text)), key]:
            by_case = self._prompts.setdefault(full_key, {})
            by_case.pop(case, None)
            matches += reversed(by_case.values())
            if len(by_case) > 1:
                del by_case[next(iter(by_case))]
            by_case[case] = prompt
        return next(iter(matches), None)


def _compare_prompts(old: Prompt, new: Prompt, is_same_conversation: bool) -> _Overlap:
    overlap = _compare_messages(old, new, is_same_conversation)
    if _get_tools(old) == _get_tools(new):
        schema_size = sum(new.native_schemas.values())
        overlap.prefix += schema_size
        overlap.potential += schema_size
        return overlap
    # Providers put the tools first, so nothing after a change in them is cached.
    shared_size = sum(size for tool, size in new.native_schemas.items() if tool in old.schemas)
    return _Overlap(0, "tools" if shared_size else None, shared_size + overlap.prefix)


def _get_tools(prompt: Prompt) -> Any:
    return prompt.decision.span.input["tools"] if prompt.native_schemas else None


def _compare_messages(old: Prompt, new: Prompt, is_same_conversation: bool) -> _Overlap:
    count = count_shared_messages(old.messages, new.messages)
    if count == len(old.messages):
        return _Overlap(sum(old.parts.values()) - sum(old.native_schemas.values()))
    size = estimate_tokens(new.messages[:count])
    if count == len(new.messages):
        return _Overlap(size)
    old_text = get_message_text(old.messages[count])
    new_text = get_message_text(new.messages[count])
    prefix = _get_common_prefix(old_text, new_text)
    overlap = _Overlap(size + measure_text(prefix) / 4)
    old_rest = old.messages[count + 1 :]
    new_rest = new.messages[count + 1 :]
    if new.messages[count].get("role") in SYSTEM_ROLES:
        shared_size = _measure_shared_text(old_text, new_text, len(prefix))
        if shared_size >= _MIN_SHARED_FRACTION * measure_text(new_text) or is_same_conversation:
            rest_size = estimate_tokens(new_rest[: count_shared_messages(old_rest, new_rest)])
            overlap.cause = "system"
            overlap.potential = size + shared_size / 4 + rest_size
            overlap.excerpt = prefix[-_EXCERPT_CHARACTERS:]
    elif is_same_conversation:
        overlap.cause = "history"
        overlap.potential = size + _measure_resent_messages(old_rest, new.messages[count:])
    return overlap


def _get_common_prefix(old: str, new: str) -> str:
    length = bisect_left(range(len(old)), True, key=lambda end: not new.startswith(old[: end + 1]))
    return old[:length]


def _measure_shared_text(old: str, new: str, prefix_length: int) -> int:
    """Return the quarter tokens that `old` and `new` share, at their ends or in whole lines."""
    suffix = _get_common_prefix(old[prefix_length:][::-1], new[prefix_length:][::-1])
    old_lines = set(old.splitlines(keepends=True))
    shared_lines = [line for line in new.splitlines(keepends=True) if line in old_lines]
    return max(measure_text(new[:prefix_length] + suffix), measure_text("".join(shared_lines)))


def _measure_resent_messages(old: list[Message], new: list[Message]) -> int:
    old_texts = set(map(get_message_text, old))
    return estimate_tokens([message for message in new if get_message_text(message) in old_texts])


def _create_caching_finding(conversations: Sequence[Conversation]) -> Finding:
    statement = (
        f"Prompts start with at least {MIN_CACHED_TOKENS:,} tokens that an earlier request sent. "
        "Prefix caching bills those at a lower rate, if the requests are minutes apart."
    )
    usages = (decision.span.usage for item in conversations for decision in item.decisions)
    if not any(usage and usage.cached is not None for usage in usages):
        statement += " The log does not report cached tokens, so your provider may already do so."
    sketch = (
        "# Some providers cache automatically. Others need a marker on the last content part.\n"
        "messages[-1]['content'][-1]['cache_control'] = {'type': 'ephemeral'}"
    )
    return Finding("prefix_caching", "caching", None, statement, sketch)


def _create_break_finding(overlap: _Overlap) -> Finding:
    finding = Finding("prefix_break", "caching")
    if overlap.cause == "tools":
        finding.statement = (
            "The tools or their order change between requests, which breaks the cached prefix. "
            "Send the same tools in the same order."
        )
        finding.sketch = "tools = sorted(all_tools, key=lambda item: item.name)"
    elif overlap.cause == "system":
        finding.statement = (
            "Part of the system prompt changes between requests, as a time or a user's name does, "
            "which breaks the cached prefix. Move that part to the end of the request."
        )
        finding.sketch = (
            f"text_before_first_change = {format_literal(overlap.excerpt)}\n"
            "messages = [fixed_system_prompt, *history, changing_part]"
        )
    else:
        # A longer history costs tokens of its own, so the net effect is unknown.
        finding.is_advice = True
        finding.statement = (
            "Earlier messages are edited or dropped between requests, which breaks the cached "
            "prefix. Shorten the history rarely, and by a lot each time."
        )
        finding.sketch = (
            "if count_tokens(history) > limit:\n    history = shorten(history, limit // 2)"
        )
    return finding
