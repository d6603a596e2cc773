"""Generalization of a value in a text to regular expressions that match values like it."""

import re
from functools import lru_cache
from typing import Any

from agentlab.loops.rules import Conversion, Match, find_matches

WHOLE_TEXT_PATTERN = r"(?s)\A.+\Z"
_MAX_VALUE_CHARACTERS = 80
_EMAIL_PATTERN = r"(?a)\b[\w.+-]{1,64}@[\w-]{1,63}(?:\.[\w-]{1,63}){1,8}"
_INTEGER_PATTERN = r"\d{1,18}"
_DECIMAL_PATTERN = r"\d{1,18}(?:\.\d{1,18})?"
_CAPITALIZED_WORDS_PATTERN = r"[A-Z][^\W\d_]+(?: [A-Z][^\W\d_]+){0,3}"
_SEGMENT = re.compile(r"([A-Za-z0-9]+)")
_LETTERS_THEN_DIGITS = re.compile(r"([A-Za-z]+)(\d+)")
_PRECEDING_WORD = re.compile(r"(?<!\w)([^\W\d_]{1,20})\W{1,3}\Z")
_CHARACTER_CLASSES = ("[0-9]", "[a-z]", "[A-Z]", "[A-Z0-9]", "[a-z0-9]", "[A-Za-z]", "[A-Za-z0-9]")


def find_match_sources(value: Any, text: str, tool: str = "") -> list[Match]:
    """Return sources that extract `value` from `text`, which is a message or a result of `tool`."""
    if isinstance(value, bool) or not isinstance(value, str | int | float) or value == "":
        return []
    if value == text:
        return [Match(WHOLE_TEXT_PATTERN, tool=tool)]
    written, convert = _find_written_form(value, text)
    if not written or len(written) > _MAX_VALUE_CHARACTERS:
        return []
    shapes = list(_generalize_text(written))
    if convert == "int":
        shapes = [_INTEGER_PATTERN, rf"\d{{{len(written)}}}"] if written.isdigit() else []
    elif convert == "float":
        shapes = [_DECIMAL_PATTERN]
    patterns = [_add_boundaries(shape, written) for shape in shapes]
    if convert == "str" and re.fullmatch(_EMAIL_PATTERN, written):
        patterns = [_EMAIL_PATTERN]
    start = text.index(written)
    if shapes and (context := _PRECEDING_WORD.search(text[max(0, start - 24) : start])):
        word = re.escape(context[1].lower())
        patterns += [rf"(?i:\b{word})\W{{1,3}}({shape})(?!\w)" for shape in shapes[:2]]
    sources = [Match(pattern, convert, tool) for pattern in dict.fromkeys(patterns)]
    return [source for source in sources if value in find_matches(source, text)]


def build_vocabulary_source(values: list[str]) -> Match:
    """Return a source that extracts any of `values` from a user's message."""
    alternatives = "|".join(map(re.escape, sorted(values, key=lambda value: (-len(value), value))))
    return Match(rf"(?<![A-Za-z0-9_])(?:{alternatives})(?![A-Za-z0-9_])")


def _find_written_form(value: str | int | float, text: str) -> tuple[str, Conversion]:
    """Return `value` as `text` has it, or "", and the conversion from that form to `value`."""
    forms: list[tuple[str, Conversion]]
    if isinstance(value, str):
        forms = [(value, "str"), (value.lower(), "upper"), (value.upper(), "lower")]
    elif isinstance(value, int):
        forms = [(str(value), "int")]
    else:
        forms = [(str(value).removesuffix(".0"), "float")]
    return next(((form, convert) for form, convert in forms if form in text), ("", "str"))


@lru_cache(maxsize=4_096)
def _generalize_text(value: str) -> tuple[str, ...]:
    """Return patterns for `value` that keep its punctuation and its classes of characters."""
    parts = _SEGMENT.split(value)  # Segments have odd indexes, and separators even ones.
    if re.fullmatch(_CAPITALIZED_WORDS_PATTERN, value) and not value.isupper():
        return (_CAPITALIZED_WORDS_PATTERN,)
    if any(character.isalpha() for separator in parts[::2] for character in separator):
        return (r"\w+",)

    def build_pattern(fix_letters: bool, fix_digits: bool, prefix: str = "") -> str:
        pieces = []
        for index, part in enumerate(parts):
            if index % 2 == 0:
                pieces.append(re.escape(part))
                continue
            if index == 1 and prefix:
                pieces.append(prefix)
                part = part.removeprefix(prefix)
            if part:
                is_fixed = fix_digits if part.isdigit() else fix_letters
                quantifier = f"{{{len(part)}}}" if is_fixed else "+"
                pieces.append(_find_character_class(part) + quantifier)
        return "".join(pieces)

    patterns = [build_pattern(False, False), build_pattern(True, True), build_pattern(False, True)]
    if len(parts) > 1 and (prefixed := _LETTERS_THEN_DIGITS.fullmatch(parts[1])):
        patterns += [build_pattern(False, False, prefixed[1])]
    elif len(parts) > 3 and parts[1].isalpha():
        patterns += [build_pattern(False, False, parts[1])]
    # One value of a random identifier may lack the digits or letters that others have.
    for broad_class in ("[A-Z0-9]", "[a-z0-9]"):
        if all(re.fullmatch(f"{broad_class}+", part) for part in parts[1::2]):
            patterns.append(re.sub(r"\[(?:0-9|a-z|A-Z)\](?=\{)", broad_class, patterns[1]))
    return tuple(dict.fromkeys(patterns))


def _find_character_class(segment: str) -> str:
    return next(name for name in _CHARACTER_CLASSES if re.fullmatch(f"{name}+", segment))


def _add_boundaries(shape: str, written: str) -> str:
    """Require word boundaries. In ASCII mode they also hold in scripts that have no spaces."""
    if not written.isascii() or shape == _CAPITALIZED_WORDS_PATTERN:
        return rf"\b{shape}\b"
    start = r"\b" if written[0].isalnum() else ""
    end = r"\b" if written[-1].isalnum() else ""
    return f"(?a){start}{shape}{end}"
