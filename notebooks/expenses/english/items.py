"""The items of an English claim, parsed clause by clause, after corrections and exclusions."""

import re
from dataclasses import dataclass, field

from expenses import common
from expenses.common import Item, is_stated_total
from expenses.english import cues
from expenses.english.amounts import CURRENCY, NUMBER, Number, find_numbers, normalize_text
from expenses.english.lexicon import LEXICON_WORD, find_category

SENTENCE_END = re.compile(r"[\n;|]|[.!?]+(?=\s|$)|\.\.\.")
CLAUSE_END = re.compile(
    r",(?!\d)|(?<!\d),|[+()]|\s[/&—–]\s|\b(?:and|plus|but|then|so|also)\b"
    r"|(?=\bnot\b ?\W?\d|\binstead of|\bdown from|\bincluding (?:an? |the )?\W?\d)"
)
GENERIC_NOUNS = {"night", "head", "person", "hour", "pack", "confirmation", "personal", "visa"}
UNPARSED_NUMBER = re.compile(
    r"\b(?:hundreds?|thousands?|grand(?! total| hotel| hyatt)|and a half)\b"
)


def parse_items(text: str) -> tuple[list[Item], list[str]]:
    """Return the items that `text` claims, and a warning for each construct that was not parsed."""
    if cues.NOT_YET.search(text.lower()) and not cues.SPENT.search(text.lower()):
        return [], []
    normalized = normalize_text(text)
    parser = _ClauseParser()
    for sentence in SENTENCE_END.split(normalized):
        # A correction extends into the next sentence only if its new value has not appeared yet.
        parser.is_correcting = parser.is_correcting and bool(parser.pending_clauses)
        for clause in filter(str.strip, CLAUSE_END.split(sentence)):
            parser.parse_clause(clause)
    items = parser.finalize_items()
    if items and cues.ARITHMETIC.search(text.lower()):
        parser.warnings.append(common.ARITHMETIC_WARNING)
    if UNPARSED_NUMBER.search(normalized):
        parser.warnings.append(common.NUMBER_WARNING)
    return items, parser.warnings


@dataclass
class _ClauseParser:
    items: list[Item] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    pending_clauses: list[str] = field(default_factory=list)  # since the previous price
    pending_count: float | None = None
    is_correcting: bool = False
    is_swapping: bool = False
    is_excluding: bool = False  # the previous clause excluded a purchase whose price may follow
    referent: Item | None = None  # the item that "it" or "that" refers to

    def parse_clause(self, clause: str) -> None:
        numbers = find_numbers(clause)
        prices = [number for number in numbers if not number.is_count]
        counts = [number for number in numbers if number.is_count]
        self.is_correcting |= bool(self.items and cues.CORRECTION.search(clause))
        self.is_swapping |= bool(cues.SWAP.search(clause))
        if not prices:
            self._apply_remark(clause, counts)
        elif cues.NOT_SPENT.search(clause) or (self.items and cues.INCLUDED.search(clause)):
            self.referent = self.referent if self.is_correcting else None
        else:
            if re.search(r"\beach way\b", clause):
                self.pending_count = 2
            for price, phrase in zip(prices, _split_by_price(clause, prices), strict=True):
                count = min(counts, key=lambda count: abs(count.start - price.start), default=None)
                self._apply_price(clause, price, _remove_amounts(phrase), count)
            self.pending_clauses = []
            self.pending_count = None
            self.is_excluding = False

    def _apply_price(
        self, clause: str, price: Number, description: str, count: Number | None
    ) -> None:
        nouns = _find_nouns(description)
        is_unnamed = not LEXICON_WORD.search(description) and len(nouns) < 3
        earlier = self._find_mentioned_item(description) or (self.referent if is_unnamed else None)
        is_total = bool(cues.TOTAL.search(clause))
        if _is_exclusion(clause) or (self.is_excluding and not nouns):
            same = [item for item in self.items if price.value in (item.price, item.amount)]
            self.referent = same[-1] if same else Item(description, description, price.value)
            self.referent.is_excluded = True
            self.items += [] if same else [self.referent]
        elif self.is_correcting and earlier:
            earlier.price = price.value
            earlier.is_excluded = False
            earlier.count = count.value if count else earlier.count
            earlier.is_unit_price = price.is_unit_price or (earlier.is_unit_price and not is_total)
            self.referent = earlier
            self.is_swapping = False
        elif nouns or not is_stated_total(price.value, self.items):
            context = " ".join([*self.pending_clauses, description]).strip()
            if not nouns - GENERIC_NOUNS:
                description = next(filter(find_category, reversed(self.pending_clauses)), context)
            if self.referent and not self.referent.is_excluded and context in ("", "tip", "a tip"):
                # In "tolls 3.50, 6" and "taxi 24 plus a 4 tip", the purchase is the previous one.
                description = context = self.referent.description
            follows_at = re.search(rf"\bat {CURRENCY}? ?$", clause[: price.start])
            is_unit_price = price.is_unit_price or bool(count and follows_at and not is_total)
            quantity = count.value if count else self.pending_count or 1
            self.referent = Item(description, context, price.value, quantity, is_unit_price)
            self.items.append(self.referent)

    def _apply_remark(self, clause: str, counts: list[Number]) -> None:
        """Apply a `clause` with no price, which may exclude, recount or rename an item."""
        mentioned = self._find_mentioned_item(clause)
        self.referent = mentioned or self.referent
        item = self.referent
        names_new_item = not mentioned and LEXICON_WORD.search(clause)
        is_negated = re.search(r"\bnot\b|n't", clause)
        is_rename = re.search(r"\b(?:that|it|was|meant?)\b", clause)
        self.is_excluding = bool(names_new_item) and _is_exclusion(clause)
        if _is_exclusion(clause):
            if names_new_item:
                self.referent = None
            elif item:
                item.is_excluded = True
        elif counts and not is_negated:
            if item and item.is_unit_price and (self.is_correcting or item.count == 1):
                item.count = counts[0].value
            else:
                self.pending_count = counts[0].value
        elif item and names_new_item and self.is_correcting and is_rename and not is_negated:
            item.description = LEXICON_WORD.findall(clause)[-1]
        self.pending_clauses.append(_remove_amounts(clause))

    def _find_mentioned_item(self, text: str) -> Item | None:
        """Return the latest of the items that share the most nouns with `text`."""
        nouns = _find_nouns(text)
        overlaps = [
            (len(nouns & _find_nouns(item.description)), index)
            for index, item in enumerate(self.items)
        ]
        overlap, index = max(overlaps, default=(0, 0))
        return self.items[index] if overlap else None

    def finalize_items(self) -> list[Item]:
        items = [item for item in self.items if not item.is_excluded]
        if self.is_swapping and len(items) == 2:
            items[0].price, items[1].price = items[1].price, items[0].price
        elif self.is_swapping and len(items) > 2:
            self.warnings.append(common.CORRECTION_WARNING)
        if items and not _find_nouns(items[-1].description):  # "14.50, that was the taxi"
            items[-1].context = _remove_amounts(
                " ".join([items[-1].context, *self.pending_clauses])
            )
            items[-1].description = items[-1].context
        elif self.pending_count and LEXICON_WORD.search(self.pending_clauses[-1]):
            self.warnings.append(common.NUMBER_WARNING)  # "a stapler for 8" was read as a count
        for item in items:
            item.category = find_category(item.description)
            item.guessed_category = find_category(item.context, guess=True)
            if item.is_unit_price and item.count == 1:
                self.warnings.append(common.QUANTITY_WARNING)
            if not _find_nouns(item.context):
                self.warnings.append(common.NUMBER_WARNING)
        return [item for item in items if item.amount]


def _split_by_price(clause: str, prices: list[Number]) -> list[str]:
    """Split `clause` into one phrase for each of `prices`."""
    starts = [price.start for price in prices]
    ends = [price.end for price in prices]
    is_price_first = re.match(rf" ?{CURRENCY}? (?:for|on)\b", clause[ends[0] :])
    cuts = starts[1:] if is_price_first or not _find_nouns(clause[: starts[0]]) else ends[:-1]
    return [clause[start:end] for start, end in zip([0, *cuts], [*cuts, len(clause)], strict=True)]


def _find_nouns(text: str) -> set[str]:
    words = re.findall(r"[^\W\d_][\w'&-]*", re.sub(CURRENCY, " ", text))
    return {re.sub("'?s$", "", word) for word in words if not cues.FILLER.fullmatch(word)}


def _remove_amounts(text: str) -> str:
    text = re.sub(rf"{CURRENCY}|{NUMBER.pattern}|[^\w\s'&-]", " ", text)
    return re.sub(r"^(?:(?:for|on|of|-) )+", "", " ".join(text.split())).strip(" -")


def _is_exclusion(clause: str) -> bool:
    payer = cues.PAYER.search(clause)
    is_third_party = payer and _find_nouns(payer[1]) and not LEXICON_WORD.match(payer[1])
    return bool(is_third_party or cues.EXCLUSION.search(clause))
