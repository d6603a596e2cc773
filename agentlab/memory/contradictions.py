"""Detection of a newer memory that states the opposite of an older one."""

import re
from dataclasses import dataclass

from agentlab.memory.index import Index
from agentlab.memory.text import THIRD_PARTY_PRONOUNS, split_words, stem_content_words

_SENTIMENT = re.compile(
    r"\b(?:(?P<negative>hat(?:e[sd]?|ing)|dislike[sd]?|detests?|loathes?|despises?|avoids?"
    r"|can(?:not|'?t) (?:stand|bear)|(?:sick|tired) of|allergic to|gone off)"
    r"|lov(?:e[sd]?|ing)|like[sd]?|enjoy(?:s|ed)?|prefers?|adores?|favou?rite|fan of|fond of)\b"
    r"|(?P<negative_chinese>讨厌|恨)|喜欢|爱(?!人)"
)
_NEGATION = re.compile(
    r"\b(?:no longer|not|never|no|cannot|dont|\w+n't|stopped|quit|g[ai]ven? up|used to)\b"
    r"|不再|不|没有?"
)
_MODIFIER = re.compile(
    r"\b(?:now|nowadays|currently|these days|recently|lately|actually|really|absolutely|just|also"
    r"|still|always|again|any ?more|any longer|at all|very much|so much|a lot)\b"
    r"|现在|目前|已经|最近|非常|真的|很|我|了"
)
_MAX_CANDIDATES = 30


@dataclass(frozen=True)
class _Statement:
    subject: tuple[str, ...]  # the terms before the verb of sentiment, or else the first term
    terms: frozenset[str]  # without sentiment, negation and modifiers
    is_negative: bool

    def contradicts(self, other: "_Statement") -> bool:
        return (
            self.is_negative != other.is_negative
            and self.subject == other.subject
            and bool(self.terms and other.terms)
            and (self.terms <= other.terms or other.terms <= self.terms)
        )


def _parse_statement(text: str) -> _Statement:
    text = _MODIFIER.sub(" ", text.casefold().replace("’", "'"))
    pronoun = [word for word in split_words(text)[:1] if word in THIRD_PARTY_PRONOUNS]
    sentiment = _SENTIMENT.search(text)
    text_before = text[: sentiment.start()] if sentiment else text
    text_before, negation_count = _NEGATION.subn(" ", text_before)
    terms = stem_content_words(split_words(text_before))
    if not sentiment:
        return _Statement((*pronoun, *terms[:1]), frozenset(terms), negation_count > 0)
    is_negative = bool(sentiment["negative"] or sentiment["negative_chinese"])
    object_terms = stem_content_words(split_words(text[sentiment.end() :]))
    return _Statement(
        (*pronoun, *terms), frozenset(object_terms), is_negative != (negation_count > 0)
    )


def insert_contradictions(index: Index, ranked: list[int]) -> list[int]:
    """Return `ranked` with each memory preceded by the newer ones that contradict it.

    `ranked` holds positions in `index`.
    The newer memory need not match the query: "What do I love?" also finds "I hate tea".
    """
    statements: dict[int, _Statement] = {}

    def get_statement(position: int) -> _Statement:
        if position not in statements:
            statements[position] = _parse_statement(index.memories[position].text)
        return statements[position]

    def get_sort_key(position: int) -> tuple[float, int]:
        return index.timestamps[position], position

    def find_contradiction(older: int) -> int | None:
        statement = get_statement(older)
        candidates = {*ranked, *index.find_latest(statement.terms, _MAX_CANDIDATES)}
        for position in sorted(candidates, key=get_sort_key, reverse=True):
            if get_sort_key(position) <= get_sort_key(older):
                break
            if index.is_current[position] and get_statement(position).contradicts(statement):
                return position
        return None

    ordered: list[int] = []
    for position in ranked:
        chain = [position]
        while (newer := find_contradiction(chain[-1])) is not None:
            chain.append(newer)
        ordered += reversed(chain)
    return list(dict.fromkeys(ordered))
