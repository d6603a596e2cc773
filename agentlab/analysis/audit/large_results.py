"""Findings for large tool results, most of which the model never refers to."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from agentlab.analysis.audit.ledger import Finding, Ledger, group_by_fold
from agentlab.analysis.audit.sketches import format_literal, format_path
from agentlab.analysis.patterns.candidates import MIN_CASE_COUNT, generalize_path, iter_leaves
from agentlab.analysis.patterns.conversations import Conversation
from agentlab.loops.rules import Event, Path
from agentlab.memory.text import STOP_WORDS, split_words
from agentlab.models.usage import measure_text

_MIN_MEAN_TOKENS = 250
_MIN_UNUSED_FRACTION = 0.5  # of a tool's result tokens, for a finding
_MAX_USE_RATE = 0.05  # of the results that have a field, for it to be dropped
_MIN_QUOTED_FRACTION = 0.5  # of a value's words, for it to count as used
_KEPT_ITEM_COUNT = 5
_MAX_SKETCHED_FIELDS = 12
Part = tuple[Path, bool]  # a field, and whether it is in a list item past `_KEPT_ITEM_COUNT`


@dataclass(slots=True)
class _Result:
    """A result that is in the prompts of `conversation` from the decision `start` onwards."""

    conversation: Conversation
    start: int
    tokens: int
    part_tokens: dict[Part, float]
    used_parts: set[Part]


def find_large_results(
    conversations: Sequence[Conversation], read_only_tools: Collection[str], ledger: Ledger
) -> list[Finding]:
    """Return a finding for each tool whose results could be half the size, or less.

    The saved tokens are recorded in `ledger`. Tools outside `read_only_tools` get advice.
    """
    sizes = defaultdict(list)
    for conversation in conversations:
        for event in conversation.events:
            if event.kind == "tool" and event.ok:
                sizes[event.tool].append(measure_text(event.text) // 4)
    tools = {tool for tool, values in sizes.items() if fmean(values) >= _MIN_MEAN_TOKENS}
    folds = group_by_fold(conversations)
    results: dict[str, list[list[_Result]]] = defaultdict(lambda: [[] for _ in folds])
    for fold, fold_conversations in enumerate(folds):
        for conversation in fold_conversations:
            for tool, result in _read_results(conversation, tools):
                results[tool][fold].append(result)
    findings = (
        _evaluate_tool(tool, tool in read_only_tools, tool_folds, ledger)
        for tool, tool_folds in results.items()
    )
    return [finding for finding in findings if finding]


def _read_results(conversation: Conversation, tools: set[str]) -> Iterator[tuple[str, _Result]]:
    if not any(event.tool in tools for event in conversation.events):
        return
    last_indexes: dict[str, int] = {}  # the last event in which the model wrote each word
    for index, event in enumerate(conversation.events):
        if event.kind != "user":
            values = [str(value) for _, value in iter_leaves(dict(event.arguments))]
            text = event.text if event.kind == "reply" else " ".join(values)
            last_indexes.update(dict.fromkeys(split_words(text), index))
    starts = [decision.index for decision in conversation.decisions]
    for index, event in enumerate(conversation.events):
        start = bisect_right(starts, index)
        if event.tool in tools and event.ok and start < len(starts):
            tokens = measure_text(event.text) // 4
            parts = _measure_parts(event, tokens, index, last_indexes)
            yield event.tool, _Result(conversation, start, tokens, *parts)


def _measure_parts(
    event: Event, tokens: int, index: int, last_indexes: dict[str, int]
) -> tuple[dict[Part, float], set[Part]]:
    """Return the tokens of each part of the result `event`, and the parts quoted after `index`."""
    sizes: Counter[Part] = Counter()
    used = set()
    seen = set()
    for path, value in iter_leaves(event.data):
        field = generalize_path(path)
        part = (field, any(isinstance(key, int) and key >= _KEPT_ITEM_COUNT for key in path))
        text = str(value)
        sizes[part] += measure_text(text) + len(str(path[-1]) if path else "") + 6
        if part in used or (field, value) in seen:  # An earlier item explains the quotation.
            continue
        seen.add((field, value))
        words = [word for word in split_words(text) if word not in STOP_WORDS]
        quoted_count = sum(last_indexes.get(word, -1) > index for word in words)
        if quoted_count and quoted_count >= _MIN_QUOTED_FRACTION * len(words):
            used.add(part)
    # The text that the model saw may be a summary, or have less punctuation.
    scale = min(0.25, tokens / max(1, sizes.total()))
    return {part: size * scale for part, size in sizes.items()}, used


def _select_unused_parts(results: list[_Result]) -> set[Part]:
    cases = defaultdict(set)
    counts: Counter[Part] = Counter()
    used_counts: Counter[Part] = Counter()
    for result in results:
        counts.update(result.part_tokens.keys())
        used_counts.update(result.used_parts)
        for part in result.part_tokens:
            cases[part].add(result.conversation.case)
    return {
        part
        for part, count in counts.items()
        if len(cases[part]) >= MIN_CASE_COUNT and used_counts[part] <= _MAX_USE_RATE * count
    }


def _evaluate_tool(
    tool: str, is_read_only: bool, folds: list[list[_Result]], ledger: Ledger
) -> Finding | None:
    finding = Finding("large_result", "waste", tool)
    dropped_tokens: dict[Part, float] = defaultdict(float)
    trimmed: dict[Conversation, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for held_out in folds:
        training = [result for fold in folds if fold is not held_out for result in fold]
        unused = _select_unused_parts(training)
        for result in held_out:
            finding.count_action(unused.isdisjoint(result.used_parts))
            if unused.isdisjoint(result.used_parts):
                for part, tokens in result.part_tokens.items():
                    if part in unused:
                        dropped_tokens[part] += tokens
                        trimmed[result.conversation][result.start] += tokens
    results = [result for fold in folds for result in fold]
    fraction = sum(dropped_tokens.values()) / max(1, sum(result.tokens for result in results))
    if fraction < _MIN_UNUSED_FRACTION:
        return None
    # If nothing is quoted, as in a summary of prose, the log does not show which part matters.
    is_unquoted = sum(bool(result.used_parts) for result in results) < len(results) / 4
    finding.is_advice = is_unquoted or not is_read_only
    for conversation, sizes in trimmed.items():
        size = 0.0
        for position, decision in enumerate(conversation.decisions):
            size += sizes.get(position, 0.0)
            if decision not in ledger.removed:
                ledger.trim_prompt(finding, conversation, decision, size)
    mean_tokens = fmean(result.tokens for result in results)
    finding.statement = f"A result of {tool} has about {mean_tokens:,.0f} tokens, and "
    if is_unquoted:
        finding.statement += "the model quotes little of it. Try a shorter result."
        finding.sketch = f"if tool == {format_literal(tool)}:\n    result = summarize(result)"
    else:
        finding.statement += (
            f"{fraction:.0%} of them are in parts that the model does not quote or pass on. It may "
            "still read them, so check each part before you drop it."
        )
        finding.sketch = _sketch_trimming(tool, dropped_tokens)
    return finding


def _sketch_trimming(tool: str, dropped_tokens: dict[Part, float]) -> str:
    parts = sorted(dropped_tokens, key=lambda part: -dropped_tokens[part])
    fields = [path for path, is_tail in parts if not is_tail]
    lines = [f"if tool == {format_literal(tool)}:"]
    if fields:
        names = [format_path(path) for path in fields[:_MAX_SKETCHED_FIELDS]]
        lines.append(f"    result = drop_fields(result, {format_literal(names)})")
    if any(is_tail and path not in fields for path, is_tail in parts):
        lines.append(f"    result = truncate_lists(result, {_KEPT_ITEM_COUNT})")
    return "\n".join(lines)
