"""Lazy embedding of memories: each is embedded once, by the first search that needs it."""

import asyncio
import json
from weakref import WeakKeyDictionary

import numpy as np

from agentlab.memory.embeddings import Embed, embed_texts
from agentlab.memory.index import FloatArray, Index
from agentlab.memory.store import Store
from agentlab.tools.wrappers import get_function_name

_PROBE_TEXT = "I live by the sea, and 我喜欢喝茶."
_BATCH_SIZE = 512


class VectorCache:
    """Computes vectors with `embed`, and caches them in `store`."""

    def __init__(self, store: Store, embed: Embed) -> None:
        self._store = store
        self._embed = embed
        self._space: int | None = None
        self._locks: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock]
        self._locks = WeakKeyDictionary()

    async def embed_query(self, user: str, index: Index, query: str) -> FloatArray:
        """Return the vector of `query`, after embedding any new memories of `user` in `index`."""
        if index.vector_count < len(index.memories):
            async with self._locks.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
                await self._fill_vectors(user, index, len(index.memories))
        vector: FloatArray = (await embed_texts(self._embed, [query]))[0]
        return vector

    async def _fill_vectors(self, user: str, index: Index, count: int) -> None:
        if index.parent and not index.vector_count and index.parent[1]:
            parent, inherited_count = index.parent
            await self._fill_vectors(user, parent, inherited_count)
            self._append_vectors(index, 0, parent.vectors[:inherited_count])
        if (start := index.vector_count) >= count:
            return
        space = await self._find_space()
        stored: dict[int, bytes] = {}
        if first_row_id := index.rows[start]:
            stored = await asyncio.to_thread(self._store.read_vectors, user, space, first_row_id)
        for batch_start in range(start, count, _BATCH_SIZE):
            positions = range(batch_start, min(count, batch_start + _BATCH_SIZE))
            data = {position: stored.pop(index.rows[position] or 0, b"") for position in positions}
            if missing := [position for position in positions if not data[position]]:
                texts = [index.memories[position].text for position in missing]
                vectors = await embed_texts(self._embed, texts)
                data |= {
                    position: vector.tobytes()
                    for position, vector in zip(missing, vectors, strict=True)
                }
                if new_vectors := {
                    row: data[position] for position in missing if (row := index.rows[position])
                }:
                    await asyncio.to_thread(self._store.add_vectors, user, space, new_vectors)
            joined = np.frombuffer(b"".join(data.values()), np.float32)
            self._append_vectors(index, batch_start, joined.reshape(len(positions), -1))

    def _append_vectors(self, index: Index, start: int, vectors: FloatArray) -> None:
        with self._store.lock:
            if index.vector_count == start:  # another thread may have appended them already
                index.add_vectors(vectors)

    async def _find_space(self) -> int:
        """Return the id of the space with the same function name and probe vector, or add one."""
        if self._space is None:
            name = get_function_name(self._embed)
            probe = (await embed_texts(self._embed, [_PROBE_TEXT]))[0]
            for space, descriptor in (await asyncio.to_thread(self._store.read_spaces)).items():
                stored_name, stored_probe = json.loads(descriptor)
                if (stored_name, len(stored_probe)) == (name, len(probe)) and abs(
                    probe - stored_probe
                ).max() < 0.01:
                    self._space = space
                    return space
            descriptor = json.dumps([name, probe.tolist()]).encode()
            self._space = await asyncio.to_thread(self._store.add_space, descriptor)
        return self._space
