"""A prefix tree of messages, which stores each distinct message and history once."""

import json
from collections.abc import Hashable, Iterable, Iterator

from agentlab.analysis.logs.messages import SYSTEM_ROLES
from agentlab.analysis.logs.values import decode_json
from agentlab.models.usage import estimate_tokens
from agentlab.results.packing import EMPTY_HISTORY, Unpacker
from agentlab.trace import Message


class Histories:
    """Message lists by index. A history is its prefix's index and one more message."""

    def __init__(self) -> None:
        self._messages: list[Message] = []
        self._message_sizes: list[int] = []
        self._message_indexes: dict[Hashable, int] = {}
        self._canonical_arguments: dict[str, str] = {}
        self._entries: list[tuple[int, int]] = []
        self._indexes: dict[tuple[int, int], int] = {}
        self._sizes = {EMPTY_HISTORY: 0}
        self._dialogues = {EMPTY_HISTORY: EMPTY_HISTORY}
        self._dialogue_indexes: dict[tuple[int, int], int] = {}

    def add_messages(self, messages: Iterable[Message], history: int = EMPTY_HISTORY) -> int:
        """Return the index of `history` followed by `messages`."""
        for message in messages:
            entry = (history, self._add_message(message))
            known = self._indexes.get(entry)
            history = self._add_entry(entry) if known is None else known
        return history

    def _add_entry(self, entry: tuple[int, int]) -> int:
        prefix, message_index = entry
        history = len(self._entries)
        self._indexes[entry] = history
        self._entries.append(entry)
        self._sizes[history] = self._sizes[prefix] + self._message_sizes[message_index]
        dialogue = self._dialogues[prefix]
        if self._messages[message_index]["role"] not in SYSTEM_ROLES:
            dialogue = self._dialogue_indexes.setdefault((dialogue, message_index), history)
        self._dialogues[history] = dialogue
        return history

    def _add_message(self, message: Message) -> int:
        content = message["content"]
        key: Hashable = (
            message["role"],
            (json.dumps(content, default=str),) if isinstance(content, list) else content,
            message.get("tool_call_id"),
            message.get("name"),
            message.get("is_error"),
            *map(self._get_call_key, message.get("tool_calls", ())),
        )
        index = self._message_indexes.setdefault(key, len(self._messages))
        if index == len(self._messages):
            self._messages.append(message)
            # Four copies give the size in quarter tokens, so that sums have no rounding error.
            self._message_sizes.append(estimate_tokens([message] * 4))
        return index

    def _get_call_key(self, call: Message) -> tuple[str, str, str]:
        """Return a key that is the same for a call whose arguments were serialized again."""
        arguments = call["function"]["arguments"]
        if arguments not in self._canonical_arguments:
            canonical = json.dumps(decode_json(arguments), sort_keys=True)
            self._canonical_arguments[arguments] = canonical
        return call["id"], call["function"]["name"], self._canonical_arguments[arguments]

    def get_prefix(self, history: int) -> int:
        """Return the index of `history` without its last message."""
        return self._entries[history][0]

    def get_last_message(self, history: int) -> Message:
        """Return the last message of `history`, which must not be empty."""
        return self._messages[self._entries[history][1]]

    def get_size(self, history: int) -> int:
        """Return the estimated size of `history` in quarter tokens."""
        return self._sizes[history]

    def get_dialogue(self, history: int) -> int:
        """Return a key of `history` that ignores its system messages."""
        return self._dialogues[history]

    def iter_backward(self, history: int) -> Iterator[tuple[int, Message]]:
        """Yield `history` and each of its prefixes, longest first, with its last message."""
        while history != EMPTY_HISTORY:
            prefix, message_index = self._entries[history]
            yield history, self._messages[message_index]
            history = prefix

    def get_new_messages(self, history: int) -> list[Message]:
        """Return the messages that follow the last assistant message of `history`."""
        messages = []
        for _, message in self.iter_backward(history):
            if message["role"] == "assistant":
                break
            messages.append(message)
        return messages[::-1]

    def create_unpacker(self) -> Unpacker:
        """Return the object that gives spans their message lists."""
        return Unpacker([[message] for message in self._messages], self._entries)
