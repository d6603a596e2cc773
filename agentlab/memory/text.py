"""Tokenization and stemming for search, and rendering of memories for a prompt."""

import re
import threading
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

import Stemmer

from agentlab.memory.records import Memory
from agentlab.models.model import Model
from agentlab.models.usage import count_tokens

_UNSPACED_SCRIPTS = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0002ffff"
_WORD = re.compile(rf"([{_UNSPACED_SCRIPTS}]+)|[^\W_{_UNSPACED_SCRIPTS}]+")
_ASCII_WORD = re.compile("[a-z0-9]+")
_ACCENTS = re.compile("[\u0300-\u036f]")
_STOP_WORD_TEXT = """
a about am an and any are as at be been but by can could d did do does for from had has
have he her him his how i if in is it its ll m me my of on or our re s she should so t
that the their them there they this to us ve was we were what when where which who why
will with would you your 的 了 是 我 你 吗 呢 在
"""
_CONTEXT_FRACTION = 0.22  # a quarter, minus a margin for estimation error
THIRD_PARTY_PRONOUNS = frozenset({"he", "she", "they", "his", "her", "their", "you", "your"})
STOP_WORDS = frozenset(_STOP_WORD_TEXT.split())
_stemmer = Stemmer.Stemmer("english", maxCacheSize=0)
_stemmer_lock = threading.Lock()


def split_words(text: str) -> list[str]:
    """Split `text` into lowercase words, or unigrams and bigrams for scripts without spaces."""
    if text.isascii():  # fast path with the same result
        return _ASCII_WORD.findall(text.lower())
    text = unicodedata.normalize("NFC", _ACCENTS.sub("", unicodedata.normalize("NFKD", text)))
    words: list[str] = []
    for match in _WORD.finditer(text.casefold()):
        word = match[0]
        words += [*word, *map(str.__add__, word, word[1:])] if match[1] else [word]
    return words


def stem_content_words(words: Iterable[str]) -> list[str]:
    """Return the stems of `words`, omitting stop words."""
    return [stem_word(word) for word in words if word not in STOP_WORDS]


@lru_cache(maxsize=50_000)  # several times faster than the stemmer's own cache
def stem_word(word: str) -> str:
    """Return the English Snowball stem of `word`."""
    with _stemmer_lock:
        return str(_stemmer.stemWord(word))


def render(memories: Iterable[Memory], limit: Model | int) -> str:
    """Format as many of `memories` as fit `limit` as a bulleted list, newest first.

    Args:
        memories: The candidates, in priority order.
        limit: A token count, or a model, to use at most a quarter of its context window.
    """
    remaining_tokens = (
        int(limit.context_tokens * _CONTEXT_FRACTION) if isinstance(limit, Model) else limit
    )
    entries = []
    for memory in memories:
        line = f"- {' '.join(memory.text.split())}"
        if (token_count := count_tokens(line) + 1) <= remaining_tokens:
            entries.append((memory.at, memory.number, line))
            remaining_tokens -= token_count
    return "\n".join(line for *_, line in sorted(entries, reverse=True))
