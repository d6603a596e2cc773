"""Detection of first-person preference statements, in English and Chinese."""

import re
from itertools import zip_longest

from agentlab.memory.text import STOP_WORDS, split_words, stem_content_words, stem_word

_ADVERBS = r"(?:(?:really|always|do|just|much|usually|definitely|absolutely|still|now|also) )*"
_PREFERENCE_VERBS = r"like|love|prefer|enjoy|would (?:rather|prefer)"
_HABIT = r"(?= (?:eat|drink|want|use|fly|take|wear|book|order|choose|buy|sit|pay|travel)\b)"
_PREFERENCE = re.compile(
    rf"(?:^|, *|\b(?:and|but|so) )(?:actually |honestly |again |these days )?"
    rf"(?:i {_ADVERBS}(?:(?P<negative>(?:do not|never) {_ADVERBS}(?:{_PREFERENCE_VERBS})"
    rf"|hate|dislike|cannot stand)|{_PREFERENCE_VERBS})"
    rf"|my (?:favou?rite|preferred|preference)|please always|i always{_HABIT}"
    rf"|(?P<never>please never|i never{_HABIT}))\b"
)
_PREFERENCE_CHINESE = re.compile(
    r"我(?:很|真的|最|更|比较|还是|一直)*(?:(?P<negative>不喜欢|讨厌|不爱)|喜欢|爱(?!人)|偏好)"
)
# A clause and its terminator. A decimal point ends no clause.
_CLAUSE = re.compile(r"((?:[^.!;?]|\.(?=\d))+)([.!;?]*)")
_CLAUSE_CHINESE = re.compile(r"([^。！；，？]+)([。！；，？]*)")
# Where the object of a preference ends. A restriction, such as ", but not iced", belongs to it.
_OBJECT_END = re.compile(
    r"(?:,(?!\d)|\bbut\b)(?! ?(?:but )?(?:not|no|never|only|except|without|with|unless)\b)"
    r"|\b(?:because|please|thanks)\b"
)
_SYMBOL = re.compile(r"[^\w\s.,;:!?'’\"()\-。，！？；、]|(?<!\w)-(?=\d)|(?<=\w)-(?!\w)")
_IGNORED_WORDS = frozenset({"an", "the", "my", "but", "的", "了"})
_IGNORED_FIRST_WORDS = frozenset({"i", "to", "is"})
_UNCERTAIN = re.compile(
    r"\b(?:says?|said|told me|tells me|thinks?|thought|claims?|maybe|perhaps|might|if|suppose"
    r"|pretend|just this once|this time|for now|today|tonight)\b|说|也许|可能|如果|今天"
)
_THIRD_PARTY = re.compile(
    r" (?:that|how|it when) |^ ?for my |\b(?:s?he|they|who) (?:like|love|prefer|hate)"
    r"|\b(?:likes|loves|prefers|hates)\b"
)
_CONTRACTIONS = {"don't": "do not", "dont": "do not", "can't": "cannot", "i'd": "i would"}


def find_stated_preference(text: str) -> tuple[str, str] | None:
    """Return the claim and its sentence, if `text` states a lasting first-person preference."""
    if not re.search(r'["“”「」]', text):
        for sentence in re.split(r"(?<=[.!?])\s+|(?<=[。！？])", text.strip()):
            if claim := _parse_claim(sentence):
                return claim, sentence
    return None


def _parse_claim(text: str) -> str | None:
    text = " ".join(text.lower().replace("’", "'").split())
    text = re.sub("|".join(_CONTRACTIONS), lambda match: _CONTRACTIONS[match[0]], text)
    text = re.sub(r"\b(?:as|like) i (?:said|told you|mentioned)(?: before)?,? ?", "", text)
    if _UNCERTAIN.search(text) or not (preference := _find_preference(text)):
        return None
    is_negative, remainder = preference
    object_text = _OBJECT_END.split(remainder, maxsplit=1)[0]
    if _THIRD_PARTY.search(object_text) or not (
        stem_content_words(split_words(object_text)) or len(object_text.strip()) == 1
    ):
        return None
    return f"{'-' if is_negative else '+'} {_normalize_claim(object_text)}"


def _find_preference(text: str) -> tuple[bool, str] | None:
    """Return whether the first stated preference is negative, and the text after its verb."""
    for clause, terminator in _CLAUSE.findall(text):
        if "?" not in terminator and (match := _PREFERENCE.search(clause.strip())):
            return bool(match["negative"] or match["never"]), match.string[match.end() :]
    for clause, terminator in _CLAUSE_CHINESE.findall(text):
        is_question = "？" in terminator or "吗" in clause or "?" in clause
        if not is_question and (match := _PREFERENCE_CHINESE.match(clause)):
            return bool(match["negative"]), clause[match.end() :]
    return None


def extract_claim(text: str) -> str:
    """Return the normalized key of `text`. Statements of the same preference have equal keys."""
    preference = find_stated_preference(text)
    return preference[0] if preference else _normalize_claim(text) or text


def _normalize_claim(text: str) -> str:
    """Keep word order, single letters, prepositions and symbols: each can change the meaning."""
    tokens = split_words(text)
    if len(tokens) > 1 and tokens[0] in _IGNORED_FIRST_WORDS:
        del tokens[0]
    terms = []
    for token, next_token in zip_longest(tokens, tokens[1:]):
        # The "a" of "vitamin A" or "row A in front" is a name, not an article.
        is_article = token == "a" and next_token is not None and next_token not in STOP_WORDS
        if not is_article and token not in _IGNORED_WORDS:
            terms.append(stem_word(token))
    return " ".join([*terms, *_SYMBOL.findall(text)])
