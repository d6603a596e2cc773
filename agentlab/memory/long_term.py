"""Per-user facts that persist across conversations, in one encrypted file."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import wraps
from itertools import compress
from pathlib import Path
from typing import Any, Literal, Self, cast

from pydantic import TypeAdapter

from agentlab import trial_context
from agentlab.memory import embeddings, preferences
from agentlab.memory.index import FloatArray, Index
from agentlab.memory.ranking import rank_memories
from agentlab.memory.records import Memory, Record
from agentlab.memory.store import Store
from agentlab.memory.trial_local import may_belong_to_trial, reject_unscoped_write
from agentlab.memory.vectors import VectorCache
from agentlab.run.effects import can_record, execute_effect
from agentlab.threads import AsyncFunction, must_await
from agentlab.trace import Span

User = str | int
_MEMORY_LIST = TypeAdapter(list[Memory])


@dataclass(eq=False)
class _TrialWrites:
    """The writes of one trial for one user. None represents a call to `forget`."""

    writes: list[Record | None] = field(default_factory=list)
    # For each LongTerm: the base index's digest, the derived index and the applied write count.
    views: dict["LongTerm", tuple[str | None, Index, int]] = field(default_factory=dict)


def _check_calling_thread(method: AsyncFunction) -> AsyncFunction:
    """Check the thread that calls `method`, which may hand the coroutine to another thread."""

    @wraps(method)
    def create_coroutine(self: "LongTerm", *args: Any, **kwargs: Any) -> Any:
        self._require_writable()
        return method(self, *args, **kwargs)

    return cast(AsyncFunction, create_coroutine)


class LongTerm:
    """A searchable store of facts for each user.

    In a comparison, each trial's writes are isolated and are never saved to the file.

    Args:
        path: The SQLite file. If None, nothing is saved.
        key: Defaults to `AGENTLAB_MEMORY_KEY`, then to a key file that is created on first use.
        embed: A function from texts to vectors, or None for keyword search only. "auto" selects
            MiniLM if the `embeddings` extra is installed.
        half_life: The half-life, in days, of the recency part of a score. None ignores age.
        conversations: The number of conversations in which `observe` must see a preference.
    """

    def __init__(
        self,
        path: str | Path | None = None,
        *,
        key: str | bytes | None = None,
        embed: embeddings.Embed | Literal["auto"] | None = "auto",
        half_life: float | None = 90,
        conversations: int = 2,
    ) -> None:
        function = embeddings.resolve_embed_function(embed)
        if conversations < 1 or (half_life is not None and half_life <= 0):
            raise ValueError(
                "Expected conversations >= 1 and half_life > 0; "
                f"got conversations={conversations}, half_life={half_life}."
            )
        self.path = None if path is None else Path(path).expanduser().resolve()
        self._store = Store(self.path, key)
        self._half_life = half_life
        self._min_conversations = conversations
        self._embed_identity = embeddings.get_embed_identity(embed)
        self._vectors = VectorCache(self._store, function) if function else None
        self._saved_indexes: dict[str, Index] = {}
        self._is_shared = bool(self.path) or not (
            trial_context.get_isolated_context() or may_belong_to_trial()
        )

    @must_await
    @_check_calling_thread
    async def remember(
        self,
        user: User,
        text: str | Iterable[str],
        *,
        topic: str | None = None,
        at: datetime | None = None,
    ) -> None:
        """Store `text`, one fact or several, for `user`.

        Args:
            topic: A key under which only the newest fact is current.
            at: The time of the fact. Defaults to now.
        """
        texts: list[Any] = [text] if isinstance(text, str | Mapping) else list(text)
        if topic and len(texts) > 1:
            raise ValueError(f"A topic holds one fact; got {len(texts)} for topic={topic!r}.")
        records = [_build_record(item, topic, at) for item in texts]
        await self._write_once(
            "remember", [user, texts, topic], self._write_records, _validate_user(user), records
        )

    @must_await
    @_check_calling_thread
    async def observe(
        self,
        user: User,
        text: str,
        *,
        conversation: str | int,
        topic: str | None = None,
        explicit: bool | None = None,
        at: datetime | None = None,
    ) -> bool:
        """Count a preference that `user` states in `text`. Return whether it became a memory.

        Args:
            conversation: The conversation's id. A preference becomes a memory once it was
                stated in `conversations` distinct conversations.
            topic: A key under which only the newest fact is current.
            explicit: Whether `text` states the user's own preference. None infers it from `text`.
            at: The time of the statement. Defaults to now.
        """
        user_id = _validate_user(user)
        record = _build_record(text, topic, at)
        preference = preferences.find_stated_preference(text)
        if explicit and preference is None:
            preference = (preferences.extract_claim(text), text)
        if explicit is False or preference is None:
            return False
        claim, record.text = preference  # store only the sentence with the preference

        def record_observation() -> bool:
            with self._store.lock:
                conversations_seen = {
                    str(conversation),
                    *self._get_index(user_id).conversations_by_claim.get(claim, ()),
                }
                is_promoted = len(conversations_seen) >= self._min_conversations
                record.claim = claim
                record.conversation = None if is_promoted else str(conversation)
                self._write_records(user_id, [record])
            return is_promoted

        return bool(await self._write_once("observe", [user, text, topic], record_observation))

    @must_await
    async def recall(self, user: User, query: str, limit: int = 5) -> list[Memory]:
        """Return up to `limit` memories of `user` that match `query`, most relevant first."""
        if not isinstance(query, str) or not (isinstance(limit, int) and limit > 0):
            raise ValueError(
                "Expected a str query and an int limit >= 1; "
                f"got a {type(query).__name__} query and limit={limit!r}."
            )
        user_id = _validate_user(user)
        index = await asyncio.to_thread(self._get_index, user_id)

        def rank_ids(vector: FloatArray | None) -> list[str]:
            with self._store.lock:
                return [
                    index.ids[position]
                    for position in rank_memories(index, query, vector, limit, self._half_life)
                ]

        async def search_ids() -> list[str]:
            if not (index.memories and query.strip()):
                return []
            vector = (
                await self._vectors.embed_query(user_id, index, query) if self._vectors else None
            )
            return await asyncio.to_thread(rank_ids, vector)

        # Recordings hold ids, never text. Outside a trial the key omits the digest, so that
        # a job can resume after further writes.
        state = index.history_digest if trial_context.get_isolated_context() else None
        request = [user_id, query, limit, self._embed_identity, self._half_life, state]
        return await self._load_recorded("recall", request, user_id, index, search_ids)

    @must_await
    async def all(self, user: User) -> list[Memory]:
        """Return every memory of `user` that has not been superseded, in write order."""
        index = await asyncio.to_thread(self._get_index, _validate_user(user))

        async def get_current_ids() -> list[str]:
            return list(compress(index.ids, index.is_current))

        if trial_context.get_isolated_context():
            return _get_memories(index, await get_current_ids())
        return await self._load_recorded(
            "recall all", [user], _validate_user(user), index, get_current_ids
        )

    @must_await
    @_check_calling_thread
    async def forget(self, user: User) -> None:
        """Delete the memories, observations and vectors of `user` from this store and its file.

        It does not reach recordings, job journals, saved results, reports, exports or backups.
        A job that recalled the user's memories keeps an encrypted copy in its journal, to resume.
        """
        await self._write_once("forget", [user], self._write_records, _validate_user(user), None)

    async def _load_recorded(
        self,
        name: str,
        request: Any,
        user: str,
        index: Index,
        find_ids: Callable[[], Awaitable[list[str]]],
    ) -> list[Memory]:
        """Return the memories that `find_ids` selects, or that it selected when it was recorded."""
        context = trial_context.current_context.get()
        has_journal = bool(self.path and context and context.run and context.run.state.is_journaled)

        async def build_output() -> Any:
            ids = await find_ids()
            if not (has_journal and ids):
                return ids
            # A resumed job must rebuild the same prompts, even after `forget`.
            data = _MEMORY_LIST.dump_json(_get_memories(index, ids))
            return {"ids": ids, "encrypted": self._store.encrypt_text(user, data)}

        output = await _execute_recorded(name, request, build_output)
        if isinstance(output, list):
            return _get_memories(index, output)
        if all(memory_id in index.position_by_id for memory_id in output["ids"]):
            return _get_memories(index, output["ids"])
        return _MEMORY_LIST.validate_json(self._store.decrypt_text(user, output["encrypted"]))

    def _require_writable(self) -> None:
        if self._is_shared:
            reject_unscoped_write()

    async def _write_once(
        self, name: str, request: Any, function: Callable[..., Any], *args: Any
    ) -> Any:
        """Call `function(*args)`. Record a write to the file, so a resumed job skips it."""
        self._require_writable()
        if trial_context.get_isolated_context() or not self.path:
            return function(*args)  # synchronous, to preserve the order of concurrent writes
        return await _execute_recorded(name, request, lambda: asyncio.to_thread(function, *args))

    def _write_records(self, user: str, records: list[Record] | None) -> None:
        with self._store.lock:
            if trial := trial_context.get_isolated_context():
                trial_writes = trial.own.setdefault((self.path or self, user), _TrialWrites())
                trial.changed_others = True
                trial_writes.writes += [None] if records is None else records
            elif records is None:
                self._saved_indexes.pop(user, None)
                self._store.delete_user(user)
            else:
                self._store.write_records(user, records)

    def _get_index(self, user: str) -> Index:
        """Return the index of `user`: saved memories, then setup writes, then trial writes."""
        with self._store.lock:
            index = self._refresh_saved_index(user)
            trial = trial_context.get_isolated_context()
            for layer in [*trial.inherited, trial] if trial else []:
                if trial_writes := layer.own.get((self.path or self, user)):
                    index = self._apply_trial_writes(trial_writes, index)
            return index

    def _refresh_saved_index(self, user: str) -> Index:
        index = self._saved_indexes.get(user) or Index()
        rows = self._store.read_records(user, index.last_row)
        if index.last_row and next(rows, (0,))[0] != index.last_row:
            index = Index()  # another process deleted the user's rows
            rows = self._store.read_records(user, 0)
        for row, record in rows:
            index.add(record, row)
        self._saved_indexes[user] = index
        return index

    def _apply_trial_writes(self, trial_writes: _TrialWrites, base: Index) -> Index:
        base_digest, index, applied_count = trial_writes.views.get(self, (None, base, 0))
        if base_digest != base.history_digest:
            index = base.fork()
            applied_count = 0
        for record in trial_writes.writes[applied_count:]:
            if record is None:
                index = Index()
            else:
                index.add(record)
        trial_writes.views[self] = (base.history_digest, index, len(trial_writes.writes))
        return index

    def close(self) -> None:
        """Close the database connection and discard the decrypted indexes."""
        self._saved_indexes.clear()
        self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __deepcopy__(self, _: Any) -> Self:
        return self  # _TrialWrites isolates trials, so the store is shared

    def __repr__(self) -> str:
        return f"LongTerm({self.path.name if self.path else ''})"


async def _execute_recorded(
    name: str, request: Any, operation: Callable[[], Awaitable[Any]]
) -> Any:
    """Await `operation`, as a recorded effect of the current run if there is one."""
    context = trial_context.current_context.get()
    if (
        context
        and context.run
        and context.loop is asyncio.get_running_loop()
        and can_record(context.run)
    ):
        return await execute_effect(
            context.run, Span("value", name, input=request), lambda _: operation()
        )
    return await operation()


def _get_memories(index: Index, ids: list[str]) -> list[Memory]:
    """Return the memories with these `ids`, omitting any that were forgotten."""
    return [
        index.memories[index.position_by_id[memory_id]]
        for memory_id in ids
        if memory_id in index.position_by_id
    ]


def _validate_user(user: User) -> str:
    if isinstance(user, bool) or not isinstance(user, str | int) or user == "":
        raise ValueError(f"user must be a non-empty str or an int, not {user!r}.")
    return str(user)


def _build_record(text: str, topic: str | None, at: datetime | None) -> Record:
    if not isinstance(text, str) or not text.strip():
        raise ValueError(f"text must be a non-empty str, not {text!r}.")
    if not isinstance(at, datetime | None):
        raise ValueError(f"at must be a datetime, not {at!r}.")
    timestamp = datetime.now(UTC) if at is None else at.astimezone(UTC)
    return Record(
        text=text, topic=topic and topic.strip().casefold(), at=timestamp, dated=at is not None
    )
