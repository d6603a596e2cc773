"""The parser's entry point: it selects a language, and reports the input that it did not cover."""

import datetime as dt
import re
import unicodedata
from dataclasses import dataclass, field

from expenses.chinese import amounts as chinese_amounts
from expenses.chinese import dates as chinese_dates
from expenses.chinese import items as chinese_items
from expenses.common import Item
from expenses.english import dates as english_dates
from expenses.english import items as english_items
from expenses.english.amounts import CURRENCY, UNITS
from expenses.english.cues import FILLER
from expenses.english.lexicon import LEXICON_WORD

HAN_CHARACTER = re.compile(r"[\u4e00-\u9fff]")
WORD = re.compile(r"[^\W\d_\u4e00-\u9fff]+(?:'[a-z]+)?")
JAPANESE_OR_KOREAN = re.compile(r"[\u3040-\u30ff\uac00-\ud7af円]")
# Frequent words of other Latin-script languages that are rare in English claims.
FOREIGN_WORD = re.compile(
    r"\b(?:und|für|ich|habe|mit|zum|gestern|heute|vorgestern|et|pour|hier|avec|j'ai|aujourd'hui|une"
    r"|y|por|para|ayer|anoche|hoy|una|ieri|oggi|ho|della|speso|ontem|hoje|reais|voor|een|gisteren|vandaag|och"
    r"|og|igår|wczoraj|dün|kemarin)\b(?![-'])"
)

# English function words that are also words of those languages.
SHARED_WORDS = {
    "a",
    "i",
    "am",
    "an",
    "as",
    "in",
    "im",
    "is",
    "me",
    "no",
    "on",
    "per",
    "so",
    "um",
    "er",
    "to",
    "we",
    "x",
    "total",
    "ticket",
    "was",
    "for",
    "of",
}


@dataclass
class ParsedClaim:
    """What the parser found in a claim. Without warnings, it covered the whole input."""

    language: str | None  # "en", "zh", or None for a language that the parser does not support
    date: dt.date | None = None
    items: list[Item] = field(default_factory=list)
    has_unresolved_date: bool = False
    item_warnings: list[str] = field(default_factory=list)

    @property
    def warnings(self) -> list[str]:
        warnings = list(self.item_warnings)
        if self.has_unresolved_date:
            warnings.append("A date was not resolved.")
        if self.language is None:
            warnings.append("The language may be unsupported.")
        return warnings


def detect_language(text: str) -> str | None:
    """Return "zh" or "en", or None if `text` appears to be in another language."""
    if JAPANESE_OR_KOREAN.search(text):
        return None
    words = WORD.findall(text.lower())
    if len(HAN_CHARACTER.findall(text)) >= max(len(words), 1):
        return "zh"
    if HAN_CHARACTER.search(text):
        return None
    function_word_count = sum(
        word not in SHARED_WORDS and bool(FILLER.fullmatch(word)) for word in words
    )
    if len(FOREIGN_WORD.findall(text.lower())) > function_word_count:
        return None
    has_date = english_dates.GRAMMAR.remove_dates(text.lower()) != text.lower()
    if function_word_count or has_date:
        return "en"
    unknown_words = [
        word
        for word in WORD.findall(LEXICON_WORD.sub(" ", text.lower()))
        if not (FILLER.fullmatch(word) or re.fullmatch(f"{CURRENCY}|{UNITS}", word))
    ]
    is_ascii = all(word.isascii() for word in unknown_words)
    if len(unknown_words) > (max(2, 0.75 * len(words)) if is_ascii else 0.4 * len(words)):
        return None
    return "en"


def parse_claim(text: str, today: dt.date) -> ParsedClaim:
    """Parse the claim `text`, resolving its date relative to `today`.

    Text in an unsupported language is parsed as English, so its result is only a guess.
    """
    language = detect_language(text)
    if language == "zh":
        text = chinese_amounts.simplify_text(text)
        grammar = chinese_dates.GRAMMAR
        items, warnings = chinese_items.parse_items(text)
    else:
        text = unicodedata.normalize("NFKC", text)
        grammar = english_dates.GRAMMAR
        items, warnings = english_items.parse_items(text)
    claim_date = grammar.find_date(text, today)
    is_unresolved = bool(items and not claim_date and grammar.date_like.search(text.lower()))
    return ParsedClaim(language, claim_date, items, is_unresolved, list(dict.fromkeys(warnings)))
