"""Construction of request messages, and extraction of the text of a reply."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, repeat
from operator import is_
from typing import Any

from agentlab.models.content import build_content
from agentlab.plain import to_text
from agentlab.trace import Message, Span

_THINK_START = "<think>"
_THINK_END = "</think>"
# A closing tag that is quoted, or that stands inside a sentence, is part of the answer.
_LONE_THINK_END = re.compile(r"(?<![`'\"])(?:(?<! )</think>(?![`'\"])|</think>(?=\r?\n))")
_REASONING_PARTS = ("thinking", "reasoning", "reasoning_text")


@dataclass(frozen=True)
class Reply:
    """A model's reply: the assistant `message`, and the `span` of its call."""

    message: Message
    span: Span

    @property
    def text(self) -> str:
        """The answer, without any reasoning that precedes it."""
        return get_answer_text(self.message, self.cut_off)

    def to_history_message(self) -> Message:
        """Return the message with its vendor fields, but without tool calls.

        Servers reject a history that contains a tool call with no result.
        """
        message = self.message | {"role": "assistant", "content": get_message_text(self.message)}
        message.pop("tool_calls", None)
        return message

    @property
    def cut_off(self) -> bool:
        """Whether the reply reached the output token limit."""
        return bool(self.span.output.get("finish_reason") == "length")

    @property
    def status_if_unusable(self) -> str:
        """The trial status to report if the reply cannot be parsed."""
        return "cut_off" if self.cut_off else "invalid_output"


def get_message_text(message: Message) -> str:
    """Return the text content of `message`, including any reasoning."""
    content = message.get("content") or ""
    if isinstance(content, list):
        return "".join(
            to_text(part.get("text") or "") for part in content if isinstance(part, dict)
        )
    return to_text(content)


def get_answer_text(message: Message, cut_off: bool) -> str:
    """Return the text of `message` without reasoning. `cut_off` is whether it is incomplete."""
    if isinstance(content := message.get("content"), list):
        message = {
            "content": [part for part in content if part.get("type") not in _REASONING_PARTS]
        }
    return strip_reasoning(get_message_text(message), cut_off)


def strip_reasoning(text: str, cut_off: bool) -> str:
    """Return `text` without its leading <think> blocks. `cut_off` is whether it is incomplete.

    The first opening tag may be absent, because some chat templates put it in the prompt.
    """
    if "think>" not in text:
        return text
    if not text.lstrip().startswith(_THINK_START):
        end = _LONE_THINK_END.search(text)
        if not end or _THINK_START in text[: end.start()] or text.count("```", 0, end.start()) % 2:
            return text
        with suppress(ValueError, RecursionError):
            json.loads(text)
            return text
        text = text[end.end() :]
    while (text := text.lstrip()).startswith(_THINK_START):
        reasoning, end_tag, text = text.removeprefix(_THINK_START).partition(_THINK_END)
        if not end_tag:  # In a complete reply, the model omitted the tag and may have answered.
            return "" if cut_off else reasoning.strip()
    return text


def copy_messages(messages: Iterable[Message], previous_messages: list[Message]) -> list[Message]:
    """Copy `messages` for a trace, reusing the unchanged copies in `previous_messages`.

    Without reuse, the memory of a loop's trace would grow quadratically.
    """
    return [
        old if tuple(old) == tuple(new) and all(map(is_, old.values(), new.values())) else dict(new)
        for new, old in zip(messages, chain(previous_messages, repeat({})), strict=False)
    ]


def to_messages(prompt: Any) -> list[Message]:
    """Return `prompt` as a list of messages. Any other value becomes one user message."""
    is_chat = isinstance(prompt, list) and prompt and all(map(_is_message, prompt))
    return list(prompt) if is_chat else [{"role": "user", "content": build_content(prompt)}]


def _is_message(item: Any) -> bool:
    return (
        isinstance(item, dict) and "role" in item and bool(item.keys() & {"content", "tool_calls"})
    )


def build_conversation(
    instructions: Iterable[str | None], examples: list[Message], prompt: Any
) -> list[Message]:
    """Return one system message with `instructions`, then `examples`, then `prompt`.

    Constant text comes first, so that a prompt cache can reuse it.
    """
    messages = to_messages(prompt)
    parts = [text for text in instructions if text]
    if messages[0]["role"] == "system" and isinstance(messages[0]["content"], str):
        parts.insert(0, messages.pop(0)["content"])
    system = [{"role": "system", "content": "\n\n".join(parts)}] if parts else []
    return system + examples + messages
