"""A sliding window over a conversation, with an optional summary of evicted messages."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from agentlab.errors import TrialError
from agentlab.memory import windows
from agentlab.memory.trial_local import TrialLocal
from agentlab.models.messages import to_messages
from agentlab.models.usage import count_tokens
from agentlab.run import Run
from agentlab.threads import must_await
from agentlab.trace import Message

DEFAULT_INSTRUCTION = (
    "Write brief notes on this conversation, to remember it by. Keep names, numbers, dates and "
    "preferences. If there are earlier notes, keep their facts too."
)
_DEFAULT_TURNS = 10
_MIN_TRUNCATED_TOKENS = 64  # a cut-off summary below this length is never used


@dataclass(frozen=True)
class _History:
    messages: tuple[Message, ...] = ()  # messages that the summary does not cover
    token_counts: tuple[int, ...] = ()  # cached, one per message
    summary: str = ""
    unsummarized: tuple[Message, ...] = ()  # messages whose summary reached `summary_tokens`

    def append_messages(self, new_messages: Sequence[Message]) -> "_History":
        token_counts = (*self.token_counts, *map(windows.count_message_tokens, new_messages))
        return replace(self, messages=(*self.messages, *new_messages), token_counts=token_counts)

    def select_messages(self, indices: list[int]) -> "_History":
        messages = (self.messages[index] for index in indices)
        token_counts = (self.token_counts[index] for index in indices)
        return replace(self, messages=tuple(messages), token_counts=tuple(token_counts))

    def get_window_indices(self, turns: int | None, tokens: int | None) -> list[int]:
        return windows.select_window_indices(
            self.messages, self.token_counts.__getitem__, turns, tokens
        )

    def copy_window(self, turns: int | None, tokens: int | None) -> list[Message]:
        return copy.deepcopy([self.messages[n] for n in self.get_window_indices(turns, tokens)])


class ShortTerm:
    """The recent messages of a conversation. With no limit given, the last ten turns.

    Args:
        turns: The maximum number of turns in the window.
        tokens: The maximum size of the window, as estimated by `count_tokens`.
        system: The text of the system message.
        summary: "rolling" summarizes messages as they are evicted. "end" summarizes in `end`.
        summary_tokens: The maximum length of the summary, in addition to `tokens`.
        instruction: The prompt that requests the summary.
    """

    def __init__(
        self,
        *,
        turns: int | None = None,
        tokens: int | None = None,
        system: str | None = None,
        summary: Literal["rolling", "end"] | None = None,
        summary_tokens: int = 300,
        instruction: str = DEFAULT_INSTRUCTION,
    ) -> None:
        windows.validate_limits(turns, tokens)
        if summary not in ("rolling", "end", None):
            raise ValueError(f'summary must be "rolling", "end" or None, not {summary!r}.')
        if turns is None and tokens is None:
            turns = _DEFAULT_TURNS
        self._limits = (turns, tokens)
        self._mode = summary
        self._summary_tokens = summary_tokens
        self._instruction = instruction
        system_messages = ({"role": "system", "content": system},) if system else ()
        self._history = TrialLocal(_History().append_messages(system_messages))

    @property
    def summary(self) -> str:
        """The current summary, or an empty string."""
        return self._history.get().summary

    @property
    def unsummarized(self) -> list[Message]:
        """Messages that left the window with a summary that `summary_tokens` truncated."""
        return copy.deepcopy(list(self._history.get().unsummarized))

    def get_window(self) -> list[Message]:
        """Return the system messages and the latest turns, without the summary."""
        return self._history.get().copy_window(*self._limits)

    def messages(self) -> list[Message]:
        """Return the messages to send: the system message with the summary, then the window."""
        history = self._history.get()
        kept = history.copy_window(*self._limits)
        if history.summary:  # many chat templates accept only one system message
            system_text = (
                windows.format_message_content(kept.pop(0))
                if kept and windows.is_system(kept[0])
                else ""
            )
            text = f"{system_text}\n\nNotes on the conversation so far:\n{history.summary}".lstrip()
            kept.insert(0, {"role": "system", "content": text})
        return kept

    def extend(self, messages: Iterable[Message]) -> None:
        """Append the chat `messages` with no model call. The next `add` makes any summary."""
        with self._history.lock:
            self._history.set(self._history.get().append_messages(copy.deepcopy(list(messages))))

    @must_await
    async def add(self, run: Run, *messages: Any) -> None:
        """Append `messages`; a str is a user message. `run` makes any summary call."""
        if not isinstance(run, Run):
            raise TypeError("The run comes first, as in: await memory.add(run, message).")
        new_messages = [
            copy.deepcopy(message)
            for argument in messages
            for message in to_messages(
                [argument] if isinstance(argument, dict) and "role" in argument else argument
            )
        ]
        with self._history.lock:
            history = self._history.get().append_messages(new_messages)
            self._history.set(history)
            if self._mode == "end" or windows.has_interrupted_tool_call(history.messages):
                return
            if len(kept_indices := history.get_window_indices(*self._limits)) == len(
                history.messages
            ):
                return
            if self._mode is None:
                self._history.set(history.select_messages(kept_indices))
                return
        # Halve the window, so that a summary call is not needed on every turn.
        half_limits = [limit and max(1, limit // 2) for limit in self._limits]
        await self._summarize_messages(run, history, history.get_window_indices(*half_limits))

    @must_await
    async def end(self, run: Run) -> str:
        """Discard all but the system messages, and return the summary, which `run` updates."""
        with self._history.lock:
            history = self._history.get()
            system_indices = [
                index
                for index, message in enumerate(history.messages)
                if windows.is_system(message)
            ]
            if self._mode is None:
                self._history.set(history.select_messages(system_indices))
        if self._mode:
            await self._summarize_messages(run, history, system_indices)
        return self.summary

    async def _summarize_messages(
        self, run: Run, initial: _History, kept_indices: list[int]
    ) -> None:
        """Replace the messages of `initial` that are not in `kept`, once their summary arrives."""
        evicted_ids = set(map(id, initial.messages)) - {
            id(initial.messages[index]) for index in kept_indices
        }
        while evicted_messages := [
            message for message in self._history.get().messages if id(message) in evicted_ids
        ]:
            history = self._history.get()
            summary = history.summary
            unsummarized: list[Message] = []
            for part in _split_transcript(evicted_messages, run.model.context_tokens // 2):
                earlier_notes = f"Earlier notes:\n{summary}\n\n" if summary else ""
                prompt = f"{earlier_notes}Conversation:\n{part}\n\n{self._instruction}"
                summary, is_truncated = await self._request_summary(run, prompt)
                if is_truncated:
                    unsummarized = evicted_messages
            with self._history.lock:
                # If a concurrent task changed the summary, retry from its summary.
                if (latest := self._history.get()).summary == history.summary:
                    remaining_indices = [
                        index
                        for index, message in enumerate(latest.messages)
                        if id(message) not in evicted_ids
                    ]
                    retained = (*latest.unsummarized, *unsummarized)
                    latest = replace(
                        latest.select_messages(remaining_indices),
                        summary=summary,
                        unsummarized=retained,
                    )
                    self._history.set(latest)

    async def _request_summary(self, run: Run, prompt: str) -> tuple[str, bool]:
        """Return a summary, and whether it was truncated at `summary_tokens`.

        A blank reply, or one cut off well before that length, is retried once and then raises.
        """
        min_tokens = max(self._summary_tokens // 2, _MIN_TRUNCATED_TOKENS)
        retry_prompt = (
            f"{prompt} Reply with the notes, in at most {self._summary_tokens // 2 or 1} words."
        )
        for text in (prompt, retry_prompt):
            messages = [{"role": "user", "content": text}]
            reply = await run.chat(messages, name="summary", max_tokens=self._summary_tokens)
            is_fragment = reply.cut_off and count_tokens(reply.text) < min_tokens
            if reply.text.strip() and not is_fragment:
                return reply.text, reply.cut_off
        problem = f"cut off at summary_tokens={self._summary_tokens}" if reply.cut_off else "blank"
        raise TrialError(
            reply.status_if_unusable, f"The summary was {problem}. No message was discarded."
        )


def _split_transcript(messages: list[Message], max_tokens: int) -> Iterator[str]:
    """Yield the transcript of `messages` in chunks of at most `max_tokens`."""
    lines: list[str] = []
    token_count = 0
    for message in messages:
        text = f"{message['role']}: {windows.format_message_content(message)}"
        # count_tokens counts at most one token per character.
        length = len(text) if count_tokens(text) <= max_tokens else max_tokens
        for line in (text[start : start + length] for start in range(0, len(text), length)):
            if lines and token_count + count_tokens(line) > max_tokens:
                yield "\n".join(lines)
                lines = []
                token_count = 0
            lines.append(line)
            token_count += count_tokens(line)
    if lines:
        yield "\n".join(lines)
