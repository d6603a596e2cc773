"""The tables of a results file that store each repeated value and message history once."""

from collections.abc import Iterator
from dataclasses import fields
from itertools import compress, count
from operator import is_not
from typing import Any

from agentlab.plain import to_data, to_json_line
from agentlab.trace import Message, Span

_LARGE_SIZE = 512  # approximate bytes
_MAX_SPLIT_DEPTH = 8
_MAX_COPIED_MESSAGES = 32
EMPTY_HISTORY = -1


class Packer:
    """Builds the `shared` and `histories` tables. An entry refers only to earlier entries."""

    def __init__(self) -> None:
        self.shared: dict[bytes, int] = {}
        self.histories: dict[tuple[int, int], int] = {}
        self._indexes: dict[int, int] = {}
        self._values: list[Any] = []  # keeps each id in `_indexes` from being reused
        self._latest_messages: list[Message] = []
        self._latest_prefixes = [EMPTY_HISTORY]  # the index of each prefix of `_latest_messages`
        self._loaded_indexes: dict[tuple[Unpacker, int], int] = {}

    def add_value(self, value: Any, split_depth: int = _MAX_SPLIT_DEPTH) -> int:
        """Return the index of `value`. Large containers are split down to `split_depth`."""
        if id(value) not in self._indexes:
            entry = to_json_line(self._create_entry(value, split_depth))
            self._indexes[id(value)] = self.shared.setdefault(entry, len(self.shared))
            self._values.append(value)
        return self._indexes[id(value)]

    def _create_entry(self, value: Any, split_depth: int) -> Any:
        if split_depth and type(value) is dict and is_large(value):
            if all(type(key) is str for key in value):
                items = [self.add_value(item, split_depth - 1) for item in value.values()]
                return {"keys": list(value), "items": items}
        elif split_depth and type(value) is list and any(map(is_large, value[:8])):
            return {"items": [self.add_value(item, split_depth - 1) for item in value]}
        return [to_data(value)]

    def add_history(self, span: Span) -> int:
        """Return the index of the entry for the messages of `span`: (prefix, last message)."""
        if isinstance(span, _LazySpan) and isinstance(span.history, tuple):
            return self._add_loaded_history(*span.history)
        messages = span.messages
        if not messages:
            return EMPTY_HISTORY
        # A call shares its message objects with the previous call, so only the rest are new.
        differing = compress(count(), map(is_not, messages, self._latest_messages))
        shared_count = next(differing, min(len(messages), len(self._latest_messages)))
        prefixes = self._latest_prefixes
        del prefixes[shared_count + 1 :]
        for message in messages[shared_count:]:
            prefixes.append(self._add_message(prefixes[-1], message))
        self._latest_messages = messages
        return prefixes[-1]

    def _add_loaded_history(self, unpacker: "Unpacker", loaded_index: int) -> int:
        """Add the history `loaded_index` of `unpacker`, reading only its unseen messages."""
        index = EMPTY_HISTORY
        unseen = []
        for history, message in unpacker.iter_backward(loaded_index):
            if (unpacker, history) in self._loaded_indexes:
                index = self._loaded_indexes[unpacker, history]
                break
            unseen.append((history, message))
        for history, message in reversed(unseen):
            index = self._add_message(index, message)
            self._loaded_indexes[unpacker, history] = index
        return index

    def _add_message(self, prefix: int, message: Message) -> int:
        return self.histories.setdefault((prefix, self.add_value(message, 0)), len(self.histories))


def is_large(value: Any) -> bool:
    """Return whether `value` exceeds about `_LARGE_SIZE` bytes, without reading all of it."""
    size = 0
    pending = [value]
    while pending and size <= _LARGE_SIZE:
        item = pending.pop()
        if isinstance(item, str):
            size += len(item)
        elif isinstance(item, dict | list):
            size += 8 * len(item)
            if size <= _LARGE_SIZE:
                pending += item.values() if isinstance(item, dict) else item
    return size > _LARGE_SIZE


class Unpacker:
    """Reads the tables that `Packer` built. Equal values are one object."""

    def __init__(self, shared: list[Any], histories: list[tuple[int, int]]) -> None:
        self.values: list[Any] = []
        for entry in shared:
            if isinstance(entry, list):
                self.values.append(entry[0])
                continue
            items = [self.values[index] for index in entry["items"]]
            if "keys" in entry:
                self.values.append(dict(zip(entry["keys"], items, strict=True)))
            else:
                self.values.append(items)
        self._histories = histories
        self._latest: tuple[int, list[Message]] = (EMPTY_HISTORY, [])
        self._lengths: list[int] = []
        for prefix, message in histories:
            if prefix < EMPTY_HISTORY or not isinstance(self.values[message], dict):
                raise ValueError(f"Invalid history entry: prefix={prefix}, message={message}.")
            self._lengths.append(1 if prefix == EMPTY_HISTORY else self._lengths[prefix] + 1)

    def iter_backward(self, index: int) -> Iterator[tuple[int, Message]]:
        """Yield the history `index` and its prefixes, longest first, each with its last message."""
        while index != EMPTY_HISTORY:
            prefix, message_index = self._histories[index]
            yield index, self.values[message_index]
            index = prefix

    def get_messages(self, index: int) -> list[Message]:
        """Return a new list of the messages of history `index`."""
        latest_index, latest_messages = self._latest  # Calls are usually read in order.
        prefix = []
        suffix = []
        for history, message in self.iter_backward(index):
            if history == latest_index:
                prefix = latest_messages
                break
            suffix.append(message)
        messages = prefix + suffix[::-1]
        self._latest = (index, messages)
        return messages.copy()

    def attach_messages(self, span: Span, index: int) -> Span:
        """Return `span` with history `index`. A long history is built on each access."""
        if index == EMPTY_HISTORY or self._lengths[index] <= _MAX_COPIED_MESSAGES:
            span.messages = self.get_messages(index)
            return span
        lazy = _LazySpan(**{field.name: getattr(span, field.name) for field in fields(Span)})
        lazy.history = (self, index)
        return lazy


class _LazySpan(Span):
    """A span with no message list of its own: a list for each call takes quadratic memory."""

    __slots__ = ("history",)
    history: tuple[Unpacker, int] | list[Message]

    @property
    def messages(self) -> list[Message]:
        if isinstance(self.history, list):
            return self.history
        unpacker, index = self.history
        return unpacker.get_messages(index)

    @messages.setter
    def messages(self, messages: list[Message]) -> None:
        self.history = messages

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Span) and all(
            getattr(self, field.name) == getattr(other, field.name) for field in fields(Span)
        )
