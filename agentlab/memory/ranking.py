"""Ranking of memories by keyword score, embedding similarity and age."""

import re
import time

import numpy as np

from agentlab.memory.contradictions import insert_contradictions
from agentlab.memory.index import FloatArray, Index
from agentlab.memory.text import THIRD_PARTY_PRONOUNS, split_words, stem_content_words

_EMBEDDING_WEIGHT = 0.5
_MAX_AGE_PENALTY = 0.25  # as a fraction of the score
_MIN_SIMILARITY = 0.1  # at or below this cosine similarity, a memory needs a keyword match
_MIN_UPDATE_SIMILARITY_RATIO = 0.7
_SUBJECT_BOOST = 1.1
_CHANGE_WORDS = re.compile(
    r"\b(?:now|nowadays|currently|these days|recently|lately|actually|just|only|also|still"
    r"|no longer|not|never|don't|update)\b|现在|目前|已经|最近|不再|不",
    re.IGNORECASE,
)
_EXTRA_CANDIDATE_COUNT = 30
_SECONDS_PER_DAY = 86_400


def rank_memories(
    index: Index, query: str, vector: FloatArray | None, limit: int, half_life: float | None
) -> list[int]:
    """Return the positions in `index` of up to `limit` matches for `query`, best first.

    Args:
        vector: The embedding of `query`, or None for keyword search only.
        half_life: The half-life, in days, of the recency part of a score. None ignores age.
    """
    terms = set(stem_content_words(split_words(query)))
    scores = index.compute_keyword_scores(terms)
    similarities = np.zeros(len(index.memories))
    is_match = scores > 0
    timestamps = np.array(index.timestamps)
    if vector is not None:
        similarities[: index.vector_count] = index.vectors[: index.vector_count] @ vector
        is_match |= similarities > _MIN_SIMILARITY
        embedding_scores = _EMBEDDING_WEIGHT * similarities.clip(0) / max(similarities.max(), 1e-6)
        scores = (1 - _EMBEDDING_WEIGHT) * scores + embedding_scores
    if half_life:
        age_days = (time.time() - timestamps).clip(0) / _SECONDS_PER_DAY
        scores *= 1 - _MAX_AGE_PENALTY + _MAX_AGE_PENALTY * 0.5 ** (age_days / half_life)

    candidates = np.flatnonzero(is_match & np.array(index.is_current, bool))
    max_candidates = limit + _EXTRA_CANDIDATE_COUNT
    if len(candidates) > max_candidates:
        top_indices = np.argpartition(-scores[candidates], max_candidates)[:max_candidates]
        candidates = candidates[top_indices]
    newest_first = sorted(
        candidates.tolist(), key=lambda position: (-timestamps[position], -position)
    )
    facts = {position: _ParsedFact(index.memories[position].text) for position in newest_first}
    for position, fact in facts.items():
        # For the query "Where do I live?", "I live in..." outranks "My sister lives in...".
        if fact.subject in terms:
            scores[position] *= _SUBJECT_BOOST
    base_scores = {position: scores[position] for position in newest_first}

    def is_update(newer: int, older: int) -> bool:
        """Return whether `newer` has the subject of `older` and matches the query as well."""
        if not facts[newer].has_same_subject(facts[older]):
            return False
        matched_terms = facts[newer].terms & terms
        is_similar = similarities[newer] > _MIN_UPDATE_SIMILARITY_RATIO * similarities[older]
        return facts[older].terms & terms <= matched_terms and bool(matched_terms or is_similar)

    # An update ("Now I live in Porto") inherits the score of the older fact ("I live in Oslo").
    # The sort is stable, so the update then ranks first.
    final_scores = dict(base_scores)
    if half_life:
        for offset, newer in enumerate(newest_first):
            for older in newest_first[offset + 1 :]:
                if base_scores[older] > final_scores[newer] and is_update(newer, older):
                    final_scores[newer] = base_scores[older]
    ranked = sorted(newest_first, key=lambda position: -final_scores[position])[:limit]
    return insert_contradictions(index, ranked)[:limit] if half_life else ranked


class _ParsedFact:
    """The terms of a memory's text, its subject (the first term) and its leading pronoun."""

    def __init__(self, text: str) -> None:
        words = split_words(_CHANGE_WORDS.sub("", text))
        stems = stem_content_words(words)
        self.terms = set(stems)
        self.subject = stems[0] if stems else None
        self.pronoun = words[0] if words and words[0] in THIRD_PARTY_PRONOUNS else None

    def has_same_subject(self, other: "_ParsedFact") -> bool:
        return bool(self.subject) and (self.subject, self.pronoun) == (other.subject, other.pronoun)
