"""Finding scored cases that a variant's prompts also contain as worked examples."""

from collections import defaultdict
from functools import lru_cache
from typing import Any

from agentlab.plain import to_text
from agentlab.results.data import ResultsData
from agentlab.trace import Message, Span

_MAX_LISTED_CASES = 10
_MIN_QUOTED_CHARS = 20  # A shorter input can occur in a system prompt by coincidence.


def describe_example_overlap(results: ResultsData) -> str | None:
    """Return a warning that names the cases of `results` that are worked examples, or None."""
    inputs = {case.id: case.input for case in results.cases}
    overlaps: dict[str, set[str]] = defaultdict(set)
    inputs_by_system: dict[tuple[str, str], set[str]] = defaultdict(set)
    quoted = []
    for trial in results.runs:
        if trial.repeat or not (text := _get_input_text(inputs[trial.case])):
            continue
        calls = trial.trace.calls
        for index, call in enumerate(calls):
            messages = call.messages
            if len(messages) < 2 or messages[-1].get("role") != "user":
                continue
            if messages[0].get("role") == "system":
                system = _get_message_text(messages[0])
                inputs_by_system[trial.variant, system].add(text)
                if len(text) >= _MIN_QUOTED_CHARS and text in system:
                    quoted.append((trial.variant, system, trial.case))
            if len(messages) > 2 and _has_own_example(messages, text, calls, index):
                overlaps[trial.variant].add(trial.case)
    for variant, system, case_id in quoted:
        # A system prompt that no other input received is a template filled with this one.
        if len(inputs_by_system[variant, system]) > 1:
            overlaps[variant].add(case_id)
    if not overlaps:
        return None
    listed = "; ".join(f"{name}: {_list_ids(sorted(ids))}" for name, ids in overlaps.items())
    return (
        f"Scored cases are also worked examples, which overstates completion ({listed}). "
        "Take examples from cases that are not scored."
    )


def _has_own_example(messages: list[Message], text: str, calls: list[Span], index: int) -> bool:
    """Return whether `messages`, of `calls[index]`, show the input `text` with a given answer."""
    prompt = _get_message_text(messages[-1])
    if text not in prompt:
        return False
    return any(
        message.get("role") == "user"
        and messages[position + 1].get("role") == "assistant"
        and _get_message_text(message) in (prompt, text)
        and not any(_is_history(messages[: position + 2], call) for call in calls[:index])
        for position, message in enumerate(messages[:-2])
    )


def _is_history(messages: list[Message], call: Span) -> bool:
    """Return whether the last of `messages` is the reply to the earlier `call`."""
    reply = (call.output or {}).get("message", {}).get("content")
    return call.messages == messages[:-1] or bool(reply and reply == messages[-1].get("content"))


def _get_input_text(value: Any) -> str:
    """Return the text of a case's input. For a dict, that is its longest string."""
    if isinstance(value, dict):
        strings = [item for item in value.values() if isinstance(item, str)]
        value = max(strings, key=len, default=value)
    return _normalize_text(to_text(value))


def _get_message_text(message: Message) -> str:
    content = message.get("content")
    return _normalize_text(content) if isinstance(content, str) else ""


@lru_cache(maxsize=128)
def _normalize_text(text: str) -> str:
    return " ".join(text.casefold().split())


def _list_ids(case_ids: list[str]) -> str:
    omitted_count = len(case_ids) - _MAX_LISTED_CASES
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(case_ids[:_MAX_LISTED_CASES]) + suffix
