"""The history that a loop reads and extends, which makes each of its calls one turn.

A history holds native tool calls and results, whichever loop and tool format produced them. It
holds no examples, retry prompts or rejected answers, so each user message is the user's own.
"""

import re
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, runtime_checkable

from agentlab.errors import UsageError, get_error_status
from agentlab.loops.tool_formats import NativeToolFormat
from agentlab.models.messages import to_messages
from agentlab.run import Run
from agentlab.tools import ToolCall, ToolResult, Tools
from agentlab.tools.grounding import is_inside_tool_call
from agentlab.trace import Message

_GENERATED_ID = re.compile(r"call_(\d+)_\d+")
_INTERRUPTED = ToolResult(False, error="The turn ended early, so this call's outcome is unknown.")
_STORED_FORMAT = NativeToolFormat(Tools(), None)


@runtime_checkable
class WindowedHistory(Protocol):
    """The part of `ShortTerm` that a loop uses."""

    @property
    def summary(self) -> str: ...
    def get_window(self) -> list[Message]: ...
    def extend(self, messages: Iterable[Message]) -> None: ...
    async def add(self, run: Run, *messages: Any) -> None: ...


History = list[Message] | WindowedHistory


@dataclass
class ConversationTurn:
    """One call of a loop.

    Args:
        prompt: The messages to send after the examples: earlier turns, then the task.
        sources: The earlier messages in which a `Grounded` value may occur.
        has_history: Whether the loop was given a history.
        has_earlier_turns: Whether `prompt` holds more than system messages and the task.
        first_step: The lowest step number that no call ID in `prompt` was generated from.
        new_messages: What the turn will add to the history.
    """

    prompt: list[Message]
    sources: list[Message] = field(default_factory=list)
    has_history: bool = False
    has_earlier_turns: bool = False
    first_step: int = 0
    new_messages: list[Message] = field(default_factory=list)

    def add_calls(
        self, calls: Sequence[ToolCall], results: Sequence[ToolResult], message: Message | None
    ) -> None:
        """Add `calls` and `results`, which is shorter if an error interrupted them.

        `message` is the reply that requested them. It is kept if its tool calls are native.
        """
        if not self.has_history:
            return
        if not (message and message.get("tool_calls")):
            step = self.first_step + len(self.new_messages)
            calls = [replace(call, id=f"call_{step}_{n}") for n, call in enumerate(calls)]
            message = _STORED_FORMAT.format_call(*calls)
        self.new_messages.append(message)
        for index, call in enumerate(calls):
            result = results[index] if index < len(results) else _INTERRUPTED
            self.new_messages.append(_STORED_FORMAT.format_result(call, result.text()))

    def add_answer(self, text: str, message: Message | None = None) -> None:
        """Add the answer `text`, with the vendor fields of the reply `message`."""
        self.new_messages.append({**(message or {}), "role": "assistant", "content": text})

    def format_prompt(self, format_history: Callable[[list[Message]], list[Message]]) -> Any:
        """Return `prompt` in a loop's own format. With no history, the task is sent as it is."""
        return format_history(self.prompt) if self.has_history else self.prompt


@asynccontextmanager
async def open_turn(
    run: Run, task: Any, history: History | None
) -> AsyncIterator[ConversationTurn]:
    """Yield the turn that `task` starts in `run`, and add it to `history` however it ends."""
    task_messages = to_messages(task)
    turn = ConversationTurn(task_messages, has_history=history is not None)
    if history is None:
        yield turn
        return
    _validate_history(history)
    if not is_inside_tool_call():  # There, the task is a model's text.
        run.state.user_messages += task_messages
    try:
        if isinstance(history, list):
            turn.new_messages += map(dict, task_messages)
            window = turn.prompt = [*history, *task_messages]
        else:
            # Summarizing now, not after the answer, spends nothing after the last turn.
            await history.add(run, task_messages)
            window = history.get_window()
            turn.prompt = _insert_summary(window, history.summary)
        turn.has_earlier_turns = [m for m in turn.prompt if m["role"] != "system"] != task_messages
        turn.sources = [*window, *run.state.user_messages]
        turn.first_step = max(_iter_generated_steps(window), default=-1) + 1
        yield turn
    except BaseException as error:
        # Some servers reject a user message that follows a user message or a tool result.
        status = get_error_status(error) if isinstance(error, Exception) else "cancelled"
        turn.add_answer(f"(This turn ended without an answer: {status}.)")
        raise
    finally:
        history.extend(turn.new_messages)


def _validate_history(history: object) -> None:
    if isinstance(history, list):
        invalid = [item for item in history if not (isinstance(item, dict) and "role" in item)]
    else:
        invalid = [] if isinstance(history, WindowedHistory) else [history]
    if invalid:
        raise UsageError(
            f"history= takes a list of chat messages or a ShortTerm; got {invalid[0]!r:.80}."
        )


def _insert_summary(window: list[Message], summary: str) -> list[Message]:
    """Put `summary` in the first user message, so that the prompt before it can be cached."""
    messages = list(window)
    for index, message in enumerate(messages):
        if summary and message["role"] == "user":
            notes = f"Notes on the conversation so far:\n{summary}\n\n"
            content = message["content"]
            prefix = notes if isinstance(content, str) else [{"type": "text", "text": notes}]
            messages[index] = message | {"content": prefix + content}
            break
    return messages


def _iter_generated_steps(messages: list[Message]) -> Iterator[int]:
    for message in messages:
        if match := _GENERATED_ID.match(str(message.get("tool_call_id"))):
            yield int(match[1])
