"""The in-memory search index of one user's decrypted memories."""

import copy
from array import array
from collections import defaultdict
from collections.abc import Set
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agentlab.memory.preferences import extract_claim
from agentlab.memory.records import Memory, Record
from agentlab.memory.text import split_words, stem_content_words
from agentlab.plain import compute_digest

FloatArray = NDArray[np.float32]
# The standard BM25 parameters.
_K1 = 1.2
_B = 0.75


class Index:
    """Memories in write order, with a keyword index and embeddings.

    A memory's position in `memories` is also its position in `rows`, `ids`, `timestamps`,
    `is_current` and `vectors`.
    """

    def __init__(self) -> None:
        self.memories: list[Memory] = []
        self.rows: list[int | None] = []  # each memory's row in the store, if it has one
        self.ids: list[str] = []  # deterministic, given the same sequence of writes
        self.position_by_id: dict[str, int] = {}
        self.history_digest = ""  # a chained digest of every record
        self.last_row = 0
        self.timestamps = array("d")
        self.is_current = array("b")
        self.conversations_by_claim: dict[str, frozenset[str]] = {}
        self.vectors: FloatArray = np.empty((0, 0), np.float32)  # over-allocated
        self.vector_count = 0
        self.parent: tuple[Index, int] | None = None  # the fork source and its memory count
        self._lengths = array("f")
        # For each term, the position of the memory of each occurrence.
        self._postings: dict[str, array[int]] = defaultdict(partial(array, "i"))
        self._latest: dict[tuple[str, str], int] = {}  # by topic, claim and exact text

    def fork(self) -> "Index":
        """Return an independent copy, whose vectors are copied from this index on first use."""
        forked = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, list | dict | array):
                setattr(forked, name, copy.copy(value))
        forked._postings |= {term: posting[:] for term, posting in self._postings.items()}
        forked.vectors = np.empty((0, 0), np.float32)
        forked.vector_count = 0
        forked.parent = (self, len(self.memories))
        return forked

    def add(self, record: Record, row: int | None = None) -> None:
        """Apply `record`, as an observation or a memory. `row` is its row id, if it is stored."""
        timestamp = record.at.timestamp()
        content = [
            record.text,
            record.topic,
            record.conversation is None,
            record.dated and timestamp,
        ]
        self.history_digest = compute_digest([self.history_digest, content])
        self.last_row = row or self.last_row
        # Derived again, since a claim that an earlier release stored may omit words.
        claim = record.claim and extract_claim(record.text)
        if claim and record.conversation is not None:
            self.conversations_by_claim[claim] = self.conversations_by_claim.get(
                claim, frozenset()
            ) | {record.conversation}
            return
        self.conversations_by_claim.pop(claim or "", None)
        position = len(self.memories)
        self.position_by_id[self.history_digest] = position
        self.memories.append(Memory(record.text, record.at, record.topic, position))
        self.rows.append(row)
        self.ids.append(self.history_digest)
        self.timestamps.append(timestamp)
        self.is_current.append(True)
        # Identical text under different topics is not a duplicate.
        text_key = ("text", f"{record.topic}\n{claim or record.text}")
        self._supersede_older(("topic", record.topic) if record.topic else text_key, position)
        terms = stem_content_words(split_words(f"{record.topic or ''} {record.text}"))
        self._lengths.append(len(terms))
        for term in terms:
            self._postings[term].append(position)

    def _supersede_older(self, key: tuple[str, str], position: int) -> None:
        if (previous := self._latest.setdefault(key, position)) != position:
            older, newer = sorted((previous, position), key=self.timestamps.__getitem__)
            self.is_current[older] = False
            self._latest[key] = newer

    def add_vectors(self, vectors: FloatArray) -> None:
        """Append `vectors`, the embeddings of the memories from position `vector_count` on."""
        end = self.vector_count + len(vectors)
        if end > len(self.vectors):
            resized = np.zeros((end + end // 4, vectors.shape[1]), np.float32)
            if self.vector_count:
                resized[: self.vector_count] = self.vectors[: self.vector_count]
            self.vectors = resized
        self.vectors[self.vector_count : end] = vectors
        self.vector_count = end

    def find_latest(self, terms: Set[str], count: int) -> set[int]:
        """Return the last `count` memories that contain each of the two rarest `terms`."""
        postings = sorted(
            (self._postings[term] for term in sorted(terms) if term in self._postings), key=len
        )
        # A term that only one memory contains cannot lead to another.
        shared = [posting for posting in postings if posting[0] != posting[-1]]
        return {position for posting in shared[:2] for position in posting[-count:]}

    def compute_keyword_scores(self, terms: set[str]) -> NDArray[Any]:
        """Return each memory's BM25 score for `terms`, divided by the maximum score."""
        memory_count = len(self.memories)
        scores = np.zeros(memory_count)
        lengths = np.array(self._lengths)
        length_norm = _K1 * (1 - _B + _B * lengths / max(lengths.mean(), 1.0))
        for term in sorted(terms & self._postings.keys()):
            occurrences = np.array(self._postings[term])  # sorted, so equal positions are adjacent
            starts = np.flatnonzero(np.append(True, occurrences[1:] != occurrences[:-1]))
            positions = occurrences[starts].astype(np.intp)
            counts = np.diff(starts, append=len(occurrences))
            idf = np.log1p((memory_count - len(positions) + 0.5) / (len(positions) + 0.5))
            scores[positions] += idf * counts * (_K1 + 1) / (counts + length_norm[positions])
        return scores / (scores.max() or 1.0)
