"""The items of a Chinese claim, parsed clause by clause, after corrections and exclusions."""

import math
import re
from dataclasses import dataclass, field
from itertools import pairwise

from expenses import common
from expenses.chinese import cues
from expenses.chinese.amounts import NUMBER, UNIT, UNIT_CLASS, Number, find_numbers, normalize_text
from expenses.chinese.lexicon import LEXICON_WORD, find_category, find_words
from expenses.common import Item, is_stated_total

SENTENCE_END = re.compile(r"[\n;|。!?]|\.(?!\d)")
CLAUSE_END = re.compile(
    r"[,、+()—~]|(?=不是 ?¥?\d)|(?<=[\d元块])(?=而?是 ?¥?\d|不对|[哦啊]不)"
    r"|另外|还有|然后|以及|但是?|不过|外加"
)
UNPARSED_NUMBER = re.compile(
    r"[几数][\d十百千]|[十百千][来多把几八]|[\d十百千万]多|[百千万]块|\d ?[百千万]"
)


def parse_items(text: str) -> tuple[list[Item], list[str]]:
    """Return the items that the simplified `text` claims, and warnings for what was not parsed."""
    if cues.NOT_YET.search(text) and not cues.SPENT.search(text):
        return [], []
    normalized = normalize_text(text)
    parser = _ClauseParser()
    for sentence in SENTENCE_END.split(normalized):
        # A correction extends into the next sentence only if its new value has not appeared yet.
        parser.is_correcting = parser.is_correcting and bool(parser.pending_clauses)
        for clause in filter(str.strip, CLAUSE_END.split(sentence)):
            for phrase in _split_by_price(clause):
                parser.parse_clause(phrase)
    items = parser.finalize_items()
    if cues.BREAKDOWN.search(text) and items:
        if is_stated_total(items[0].amount, items[1:]):
            items = items[1:]
        else:
            parser.warnings.append(common.ARITHMETIC_WARNING)
    if items and cues.ARITHMETIC.search(text):
        parser.warnings.append(common.ARITHMETIC_WARNING)
    if cues.RESPECTIVELY.search(text) and len(set(map(find_category, find_words(text)))) > 1:
        parser.warnings.append(common.NUMBER_WARNING)
    return items, parser.warnings


@dataclass
class _ClauseParser:
    items: list[Item] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    pending_clauses: list[str] = field(default_factory=list)  # since the previous price
    pending_counts: list[Number] = field(default_factory=list)
    approximate_items: list[Item] = field(default_factory=list)  # such as 80多, until corrected
    is_correcting: bool = False
    is_swapping: bool = False
    is_excluding: bool = False  # the next price is excluded, unless it names another purchase
    referent: Item | None = None  # the item that a clause with no subject refers to

    def parse_clause(self, clause: str) -> None:
        """Apply `clause`, which holds at most one price."""
        numbers = find_numbers(clause)
        price = next((number for number in numbers if not number.is_count), None)
        counts = [number for number in numbers if number.is_count]
        self.is_correcting |= bool(self.items and cues.CORRECTION.search(clause))
        self.is_swapping |= bool(cues.SWAP.search(clause))
        if price is None:
            self._apply_remark(clause, counts)
        elif cues.NOT_SPENT.search(clause):
            # In 不是263, 是236 the next price replaces this one.
            self.is_correcting |= any(item.price == price.value for item in self.items)
            self.pending_clauses.append(_remove_amounts(clause))
        else:
            self._apply_price(clause, price, self.pending_counts + counts)
            self.pending_clauses = []
            self.pending_counts = []
            self.is_excluding = False

    def _apply_price(self, clause: str, price: Number, counts: list[Number]) -> None:
        description = _remove_amounts(clause)
        context = " ".join([*self.pending_clauses, description]).strip()
        is_unnamed = not _find_content(description)
        names_purchase = bool(find_words(description))
        earlier = self._find_mentioned_item(description if names_purchase else context)
        if not earlier and not find_words(context) and len(_find_content(description)) < 2:
            earlier = self.referent
        is_total = bool(cues.TOTAL.search(clause))
        quantity = _select_quantity(price, counts, context)
        if _is_exclusion(clause) or (self.is_excluding and not _names_new_payment(clause)):
            same = [item for item in self.items if price.value in (item.price, item.amount)]
            self.referent = same[-1] if same else Item(description, context, price.value)
            self.referent.is_excluded = True
            self.items += [] if same else [self.referent]
        elif (self.is_correcting or self.is_swapping) and earlier:
            earlier.price = price.value
            earlier.count = quantity or earlier.count
            earlier.is_unit_price = price.is_unit_price or (earlier.is_unit_price and not is_total)
            self.referent = earlier
            self.is_correcting = self.is_swapping
            self.approximate_items = [
                item for item in self.approximate_items if item is not earlier
            ]
        elif is_stated_total(price.value, self.items) and (is_unnamed or is_total):
            self.referent = None
        else:
            if not find_category(description) and (is_unnamed or not _names_object(description)):
                description = next(filter(find_category, reversed(self.pending_clauses)), context)
            if self.referent and not self.referent.is_excluded and not (context or is_total):
                description = context = self.referent.description  # 打车18.6+22.4
            if self.is_correcting and not names_purchase:
                self.warnings.append(common.CORRECTION_WARNING)
            if price.is_unit_price and not quantity and any(count.value > 1 for count in counts):
                self.warnings.append(common.QUANTITY_WARNING)
            self.referent = Item(
                description, context, price.value, quantity or 1, price.is_unit_price
            )
            self.items.append(self.referent)
            if UNPARSED_NUMBER.search(clause):
                self.approximate_items.append(self.referent)

    def _apply_remark(self, clause: str, counts: list[Number]) -> None:
        """Apply a `clause` with no price, which may exclude, recount or rename an item."""
        mentioned = self._find_mentioned_item(clause)
        names_new_item = not mentioned and bool(find_words(clause))
        is_negated = "不是" in clause
        if mentioned:
            self.referent = mentioned
        item = self.referent
        if _is_exclusion(clause):
            has_other_subject = not mentioned and re.search(r"[^\W\d]{2}费", clause)
            if names_new_item or has_other_subject or not item:
                self.referent = None
                self.is_excluding = True
            else:
                item.is_excluded = True
        elif counts and not is_negated:
            can_recount = item and item.is_unit_price and (self.is_correcting or item.count == 1)
            if item and can_recount and (self.is_correcting or not self._has_new_subject(clause)):
                item.count = counts[-1].value
            else:
                self.pending_counts += counts
        elif item and names_new_item and self.is_correcting and "是" in clause and not is_negated:
            item.description = _remove_amounts(clause)
        elif names_new_item:
            self.referent = None
            self.is_excluding = False
        if UNPARSED_NUMBER.search(clause) and not (self.is_excluding or _is_exclusion(clause)):
            self.warnings.append(common.NUMBER_WARNING)
        self.pending_clauses.append(_remove_amounts(clause))

    def _has_new_subject(self, clause: str) -> bool:
        """Return whether `clause` names a category other than the referent's."""
        category = self.referent and find_category(self.referent.description)
        return bool(category) and find_category(clause) not in (None, category)

    def _find_mentioned_item(self, text: str) -> Item | None:
        """Return the latest item that shares the most with `text`: bigrams, then the category."""
        bigrams = _find_bigrams(text)
        category = find_category(text)
        # 午饭 and 晚饭 share a category but are different purchases.
        meal_times = set(re.findall("([早午晚])[饭餐]", text))
        scores = []
        for index, item in enumerate(self.items):
            item_meal_times = set(re.findall("([早午晚])[饭餐]", item.description))
            is_other_meal = meal_times and item_meal_times and not meal_times & item_meal_times
            is_same_category = bool(category) and category == find_category(item.description)
            is_synonym = (
                is_same_category
                and not is_other_meal
                and (
                    category == "lodging"
                    or bool(cues.GENERIC_NAME.search(text))
                    or bool(meal_times & item_meal_times)
                )
            )
            scores.append((len(bigrams & _find_bigrams(item.description)), is_synonym, index))
        overlap, is_synonym, index = max(scores, default=(0, False, 0))
        return self.items[index] if overlap or is_synonym else None

    def finalize_items(self) -> list[Item]:
        items = [item for item in self.items if not item.is_excluded]
        if self.is_swapping and not self.is_correcting:
            if len(items) == 2:
                items[0].price, items[1].price = items[1].price, items[0].price
            else:
                self.warnings.append(common.CORRECTION_WARNING)
        if items and not _find_content(items[-1].description):  # 花了35, 是打车的
            items[-1].context = " ".join([items[-1].context, *self.pending_clauses]).strip()
            items[-1].description = items[-1].context
        for item in items:
            item.category = find_category(item.description)
            item.guessed_category = find_category(item.context, guess=True)
            if not _find_content(item.context) or item in self.approximate_items:
                self.warnings.append(common.NUMBER_WARNING)
        return [item for item in items if item.amount]


def _split_by_price(clause: str) -> list[str]:
    """Split `clause` into phrases that hold at most one price each."""
    prices = [number for number in find_numbers(clause) if not number.is_count]
    if len(prices) < 2:
        return [clause]
    is_price_first = not _find_content(clause[: prices[0].start])
    cuts = []
    for price, next_price in pairwise(prices):
        between = clause[price.end : next_price.start]
        if is_price_first:
            cuts.append(next_price.start)
        else:
            suffix = re.match(r"(?: ?(?:/|每|1 ?|× ?\d+)[^\W\d]?(?= |×|$))*", between)
            cuts.append(price.end + (suffix.end() if suffix else 0))
    return [clause[start:end] for start, end in zip([0, *cuts], [*cuts, len(clause)], strict=True)]


def _select_quantity(price: Number, counts: list[Number], context: str) -> float | None:
    """Return the product of the `counts` that match the units of `price`, or None if none does."""
    counts = [count for count in counts if count.value != 1]
    if not price.is_unit_price:
        return None
    latest_by_unit = {_get_unit_class(count.units): count.value for count in counts}
    price_units = {_get_unit_class((unit,)) for unit in price.units}
    if "day" in price_units:  # 2间房住3晚, 每晚300 is priced per room
        price_units.add("间")
    if matching := [latest_by_unit[unit] for unit in price_units if unit in latest_by_unit]:
        return math.prod(matching)
    for unit, value in reversed(latest_by_unit.items()):
        if not unit or not ("day" in price_units or (unit == "day" and price_units - {"间"})):
            return value
    if re.search("来回|往返", context) and (
        re.search("各|单程", context) or price_units & {"趟", "程"}
    ):
        return 2
    return None


def _get_unit_class(units: tuple[str, ...]) -> str:
    return UNIT_CLASS.get(units[0], units[0]) if units else ""


def _find_content(text: str) -> str:
    """Return `text` without filler words, or all of it if it has a lexicon word."""
    if LEXICON_WORD.search(text):
        return text
    return cues.FILLER.sub("", NUMBER.sub("", text))


def _find_bigrams(text: str) -> set[str]:
    words = cues.FILLER.sub(" ", NUMBER.sub(" ", text)).split()
    return {word[index : index + 2] for word in words for index in range(len(word) - 1)}


def _remove_amounts(text: str) -> str:
    """Return `text` without prices and digits. Units stay, since the lexicon uses them."""
    text = NUMBER.sub(lambda match: match["unit"] or " ", text)
    text = re.sub(rf"(?<!\w){UNIT}(?!\w)", " ", text)
    return " ".join(re.sub(r"[^\w\s]", " ", text).split())


def _names_object(description: str) -> bool:
    """Return whether `description` may name a purchase, instead of continuing the last clause."""
    return not cues.CONTINUATION.search(description)


def _names_new_payment(clause: str) -> bool:
    return bool(cues.OWN_PAYMENT.search(clause) or _find_content(clause))


def _is_exclusion(clause: str) -> bool:
    return bool(cues.EXCLUSION.search(clause)) and not cues.OWN_PAYMENT.search(clause)
