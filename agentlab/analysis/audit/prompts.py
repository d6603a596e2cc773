"""The parts of each request's prompt, and findings for tools that are offered but never used."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from agentlab.analysis.audit.ledger import Finding, Ledger
from agentlab.analysis.audit.sketches import format_literal
from agentlab.analysis.patterns.conversations import (
    Conversation,
    Decision,
    SchemaSizes,
    count_shared_messages,
    is_action_result,
)
from agentlab.models import json_actions
from agentlab.models.messages import get_message_text
from agentlab.models.usage import estimate_tokens, measure_text
from agentlab.trace import Message

SYSTEM_ROLES = ("system", "developer")
_MIN_OFFERED_CASES = 10
_ACTION_INTRODUCTION = json_actions.build_action_instruction({})
_ACTION_LINE_START = re.compile(r"\n- ([\w-]+): ")
Part = tuple[str, str | None]  # the name of a part, and the tool if the part is its results


@dataclass(slots=True)
class Prompt:
    """The request of `decision`. Sizes are estimated tokens, before `Decision.token_scale`.

    Args:
        decision: The model call.
        messages: Its messages.
        native_schemas: The size of each schema in its `tools` field, by tool.
        schemas: The same, with the schemas in its system prompt.
        parts: The size of each part.
    """

    decision: Decision
    messages: list[Message]
    native_schemas: dict[str, int]
    schemas: dict[str, int]
    parts: dict[Part, int]


class PromptReader:
    """Splits the prompts of `conversations` into parts, in time linear in the new messages."""

    def __init__(self, conversations: Sequence[Conversation]) -> None:
        self._schema_sizes = SchemaSizes()
        self._cases_by_preamble: dict[tuple[str, ...], set[str]] = defaultdict(set)
        for conversation in conversations:
            self._cases_by_preamble[_get_preamble(conversation)].add(conversation.case)

    def iter_prompts(self, conversation: Conversation) -> Iterator[Prompt]:
        """Yield the prompt of each decision of `conversation`."""
        # Messages before the task are examples if other cases have them, and otherwise history.
        has_examples = len(self._cases_by_preamble[_get_preamble(conversation)]) > 1
        example_count = conversation.preamble_length if has_examples else 0
        previous: list[Message] = []
        parts: dict[Part, int] = {}
        tools_by_call_id: dict[str, str] = {}
        for decision in conversation.decisions:
            messages = decision.span.messages
            start = count_shared_messages(previous, messages)
            if start < len(previous):
                start = 0
                parts = {}
            for index in range(start, len(messages)):
                part = _classify_message(messages, index, tools_by_call_id)
                if index < example_count and part[0] != "system prompt":
                    part = ("examples", None)
                parts[part] = parts.get(part, 0) + estimate_tokens([messages[index]])
            previous = messages
            native_schemas = self._schema_sizes.measure(decision.span)
            prompt = Prompt(decision, messages, native_schemas, native_schemas, dict(parts))
            if not native_schemas and messages and messages[0].get("role") in SYSTEM_ROLES:
                prompt.schemas = _measure_action_schemas(get_message_text(messages[0]))
                prompt.parts["system prompt", None] -= sum(prompt.schemas.values())
            prompt.parts["tool schemas", None] = sum(prompt.schemas.values())
            yield prompt


def _get_preamble(conversation: Conversation) -> tuple[str, ...]:
    messages = conversation.decisions[0].span.messages[: conversation.preamble_length]
    return tuple(
        get_message_text(item) for item in messages if item.get("role") not in SYSTEM_ROLES
    )


def _classify_message(
    messages: list[Message], index: int, tools_by_call_id: dict[str, str]
) -> Part:
    """Return the part of the message at `index`, and add its calls to `tools_by_call_id`."""
    message = messages[index]
    role = message.get("role")
    if role in SYSTEM_ROLES:
        return "system prompt", None
    if role in ("tool", "function"):
        call_id = str(message.get("tool_call_id"))
        return "tool results", tools_by_call_id.get(call_id) or message.get("name")
    if index and is_action_result(message):
        action = json_actions.parse_action(get_message_text(messages[index - 1]), False, True)
        return "tool results", action[0] if action else None
    for call in message.get("tool_calls") or ():
        match call:
            case {"id": call_id, "function": {"name": name}}:
                tools_by_call_id[str(call_id)] = name
    return "history", None


@lru_cache(maxsize=16)
def _measure_action_schemas(system_prompt: str) -> dict[str, int]:
    """Return the tokens of each tool that `system_prompt` lists in the JSON action format."""
    _, *pieces = _ACTION_LINE_START.split(system_prompt.partition(_ACTION_INTRODUCTION)[2])
    pairs = zip(pieces[::2], pieces[1::2], strict=True)
    return {name: measure_text(name + text) // 4 for name, text in pairs}


def analyze_prompts(
    conversations: Sequence[Conversation], reader: PromptReader, ledger: Ledger
) -> tuple[dict[Part, float], list[Finding]]:
    """Return the input tokens of `conversations` by part, and a finding for each unused tool.

    The saved tokens are recorded in `ledger`.
    """
    used_tools = {event.tool for item in conversations for event in item.events}
    used_tools |= _find_requested_tools(conversations) | {json_actions.FINAL_ANSWER_ACTION}
    totals: dict[Part, float] = defaultdict(float)
    offers: dict[str, list[tuple[Conversation, Decision, int]]] = defaultdict(list)
    for conversation in conversations:
        for prompt in reader.iter_prompts(conversation):
            decision = prompt.decision
            size = sum(prompt.parts.values())
            parts = prompt.parts if size else Counter({("history", None): 1})
            for part, part_size in parts.items():
                totals[part] += part_size * decision.input_tokens / max(1, size)
            if decision not in ledger.removed:
                for tool in prompt.schemas.keys() - used_tools:
                    offers[tool].append((conversation, decision, prompt.schemas[tool]))
    findings = []
    for tool, tool_offers in sorted(offers.items()):
        case_count = len({conversation.case for conversation, _, _ in tool_offers})
        if case_count >= _MIN_OFFERED_CASES:
            statement = (
                f"{tool} is offered in {case_count:,} cases and never called. Leave its schema "
                "out, unless a case that is not in this log needs it."
            )
            sketch = f"tools = [item for item in tools if item.name != {format_literal(tool)}]"
            findings.append(Finding("unused_tool", "waste", tool, statement, sketch))
            for conversation, decision, size in tool_offers:
                ledger.trim_prompt(findings[-1], conversation, decision, size)
    return totals, findings


def _find_requested_tools(conversations: Sequence[Conversation]) -> set[str]:
    """Return the tools that the model asked for, including those with no result in the log."""
    names = set()
    for conversation in conversations:
        for decision in conversation.decisions:
            match decision.span.output:
                case {"message": {"tool_calls": list(calls)}} if not decision.calls:
                    names |= {str((call.get("function") or {}).get("name")) for call in calls}
    return names
