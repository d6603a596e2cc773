"""The numbers in an English claim, classified as prices, counts or noise."""

import re
from dataclasses import dataclass

from text_to_num import alpha2digit

from expenses.common import Rewrites, apply_rewrites, join_alternatives
from expenses.english.dates import GRAMMAR
from expenses.english.lexicon import LEXICON_WORD

_CODES = join_alternatives("""
    usd; eur; gbp; chf; cad; aud; nzd; sgd; hkd; jpy; inr; sek; nok; dkk; pln; czk; mxn; aed; kr; rs
    dollars?; bucks?; pounds?; quid; euros?; yen; yuan; rupees?; francs?; pesos?; kron[aeo]r?; zł
""")
CURRENCY = rf"(?:[$£€¥₹₩]|\b{_CODES}\b)"
NUMBER = re.compile(
    join_alternatives(
        r"\d{1,3}(?:,\d{3})+(?:\.\d+)?; \d{1,3}(?:\.\d{3})+,\d\d; \d+(?:[.,]\d\d?\b|\.\d+)?"
    )
)
UNITS = join_alternatives("""
    nights?; days?; hours?; hrs?; weeks?; months?; years?; people; persons?; guests?; pax; heads?
    of (?:us|them|those); litres?; liters?; gallons?; kwh; pages?; copies; packs?; times; attendees
""")
LABELS = join_alternatives(r"""
    platform; gate; seat; dock; pier; terminal; floor; level; desk; bay; zone; route; highway; line
    junction; exit; pump; stand; booth; hall; building; suite; table; form; error; code; ref; po; id
    reference; ext; no\.; number; cost cent(?:re|er); project; job; site; store; branch; size; week
    ending(?: in)?; version; carriage; row; unit; windows; office; iphone; iso; page; confirmation
    (?:in|from|to) room; track; space; lot; model; account
""")
# These also name what was bought, as in "room 148", so a number is their label only near a price.
PURCHASE_LABELS = join_alternatives(
    "room; flight; bus; train; tram; coach; ticket; invoice; order; receipt; booking"
)
MEASURES = join_alternatives("""
    %; percent; miles?; kms?; mi; mins?; minutes?; inch(?:es)?; [gtm]b; kg; [mc]m; ml; ft; stars?
""")
_INTEGER = rf"\d+\b(?![.,]\d| ?{CURRENCY}(?! ?\d)| {UNITS}\b)"
NOISE = join_alternatives(rf"""
    \b\d\d?:\d\d(?: ?[ap]m)?\b; \b\d\d?(?:\.\d\d)? ?(?:[ap]m|o'?clock)\b; # ?\d+
    \b\d+(?:-\d+){{2,}}\b; \b\d+-(?=[a-z]); \b[a-z]+-\d+\b(?![.,]\d); \b7.eleven\b
    \b(?:[a-z]+\d|\d+[a-z])[a-z\d]*\b; \b\d+(?:\.\d+)? ?{MEASURES}(?![a-z])
    \b{LABELS} (?:no\.? )?{_INTEGER}; (?<=motel) 6\b; (?<=super) 8\b
""")
PRICE_FOLLOWS = join_alternatives(rf"""
    \ +(?:to|from|at|on|was|cost|came)\b(?:(?!\band\b|\bplus\b|{LEXICON_WORD.pattern})[^.\n])*\d
    [,:]? (?:fare |total |amount )?{CURRENCY}? ?\d[\d.,]*(?! for\b| on\b)(?:\W|$)
    (?<=\d{{4}}).*\d[.,]\d\d
""")
UNIT_PRICE_SUFFIX = rf" *{CURRENCY}? *" + join_alternatives(r"""
    each; nightly; daily; ea\b; apiece; pp\b; per\b; / ?(?:n|d|h|p|ea)[a-z]*\b(?! ?\d); x *\d
    times\b; an? [a-z]+ *(?:$|for\b|on\b|at\b|in\b); a (?:night|day|head|piece|pop)\b
""")
UNIT_PRICE_PREFIX = join_alternatives(
    r"@; \bx; \btimes; \beach(?: was| cost)?; \bunit (?:price|cost):?"
)
NOT_A_NOUN = join_alternatives("""
    for; on; at; in; to; of; was; is; as; the; an?; my; total; each; plus; this; it'?s; thanks
    cheers; pls; [^a-z].*
""")
_TENS = "(?:twen|thir|for|fif|six|seven|eigh|nine)ty"
_NUMBER_WORD = (
    rf"(?:one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen|{_TENS})"
)
_CENTS = r"(?:cents?|pence|p)\b"
_AIRLINES = "(?:AA|BA|UA|DL|LH|AF|KL|EK|FR|QF|SQ|WN|AC)"


def _expand_thousands(match: re.Match[str]) -> str:
    return f"{float(match[1] or match[2]) * 1000:.0f}"


WORD_REWRITES: Rewrites = [
    (r"\ba (?=hundred|thousand)", ""),
    (r"\bhalf a dozen\b", "6"),
    (r"\ba dozen\b", "12"),
    (r"\ba couple of\b|\ba pair of\b(?=[^.]*\beach\b)", "2"),
    (r"\ba grand\b(?! total)", "1000"),
    (r"(?<=\d) twice\b", " x 2"),
    (r"\ba fiver\b", "5"),
    (r"\ba tenner\b", "10"),
    # "One" is mostly a pronoun.
    (rf"(?<!ty[ -])(?<!dred and )(?<!dred )\bone\b(?! (?:hundred|thou|{_TENS}|{CURRENCY}))", "a"),
    (rf"\b({_NUMBER_WORD}) ({_TENS})\b", r"\1 § \2"),  # "twelve fifty" is 12.50
]
DIGIT_REWRITES: Rewrites = [
    (" § ", "."),
    (rf"(\d+) ({CURRENCY}) (?:and )?(\d\d?) {_CENTS}", lambda m: f"{m[1]}.{m[3]:0>2} {m[2]}"),
    (rf"(\d+) ({CURRENCY}) (\d\d)\b(?![.,]\d)", r"\1.\3 \2"),
    (rf"(?<![.,\d])(\d\d?) ?{_CENTS}", lambda m: f"0.{m[1]:0>2}"),
    (rf"(?<=\d)(?=(?:x|ea|pp|hrs?|nights?|{_CODES})(?:\b|\d))", " "),
    (rf"\b(x|{_CODES})(?=\d)", r"\1 "),
    (r"\b(\d+\.\d+)k\b|\b(\d+(?:\.\d+)?) grand\b(?! total)", _expand_thousands),
    (r"(?<=\d) ?(?:miles|kms?)\b(?=[^;\n]*(?:\bper |\ba |/)(?:mile|km)\b)", " times"),
    (NOISE, " "),
    (
        rf"\broom {_INTEGER}(?= at\b(?:.*\d ?(?:a |per |/)night|[a-z ]+ (?:was|cost|came)\b))",
        "room",
    ),
    # In "$9 on breakfast at 7.30", the second number is a time.
    (
        rf"({CURRENCY} ?[\d.]+ (?:on|for) [a-z ]+)"
        r" at \d\d?(?:\.[0-5]\d)?(?= and\b|[,.]?(?:$| \D*$))",
        r"\1",
    ),
    (rf"\b({PURCHASE_LABELS}) {_INTEGER}(?={PRICE_FOLLOWS})", r"\1"),
]


@dataclass
class Number:
    value: float
    start: int
    end: int
    is_count: bool
    is_unit_price: bool
    is_money: bool  # it has a currency or cents


def normalize_text(text: str) -> str:
    """Return `text` in lowercase, with numbers as digits and no dates, times or identifiers."""
    text = re.sub(rf"\b{_AIRLINES} ?\d{{2,4}}\b(?![.,]\d)(?=.*\d)", "flight", text)
    text = re.sub(r"\b(was|is) on (?!\w+day)[A-Z][a-z]+(?=[.,;)]|$)", r"\1 on them", text)
    text = re.sub(r"((?:\band|\bbut|,) [A-Z][a-z]+(?<!day)) (?:bought|got)\b", r"\1 paid", text)
    text = text.lower().replace("’", "'").replace("×", " x ").replace("w/", "with ")
    text = apply_rewrites(GRAMMAR.remove_dates(text), WORD_REWRITES)
    return apply_rewrites(alpha2digit(text, "en", 0), DIGIT_REWRITES)


def find_numbers(clause: str) -> list[Number]:
    """Return the numbers in the normalized `clause`, in order."""
    numbers = []
    for match in NUMBER.finditer(clause):
        before = clause[: match.start()]
        after = clause[match.end() :]
        has_currency = re.search(rf"{CURRENCY} ?$", before) or re.match(
            rf" ?{CURRENCY}(?! ?\d)", after
        )
        is_money = bool(has_currency) or not match[0].isdigit()
        is_count = not has_currency and bool(re.match(rf" {UNITS}\b", after))
        is_count = is_count or (not is_money and _is_count(before, after, int(match[0])))
        is_unit_price = re.match(UNIT_PRICE_SUFFIX, after) or re.search(
            rf"{UNIT_PRICE_PREFIX} *{CURRENCY}? *$", before
        )
        numbers.append(
            Number(_parse_number(match[0]), *match.span(), is_count, bool(is_unit_price), is_money)
        )
    if len(numbers) == 2 and clause[numbers[0].end : numbers[1].start].strip() == "x":
        # In "95 x 3" and "3 x 95" the smaller whole number is the count.
        count = min(numbers, key=lambda number: (number.is_money, number.value))
        for number in numbers:
            number.is_count = number is count
            number.is_unit_price = number is not count
    return numbers


def _is_count(before: str, after: str, value: int) -> bool:
    is_small = value <= 12
    if re.match(r" *x\b", after) or (is_small and re.search(r"\bx *$", before)):
        return True
    if re.search(r"\b(?:qty|quantity|(?:pack|box|set|case|roll|party|team) of):? $", before):
        return True
    if is_small and not before.strip() and re.match(r" +(?:from|more)\b", after):
        return True  # "two from yesterday"
    if (
        is_small
        and re.search(r"\b(?:for|of|all) $", before)
        and not re.search("receipt|bill", before)
    ):
        return bool(LEXICON_WORD.search(before) or re.search(r"\d|table|group", before + after))
    follows_lexicon_word = any(
        word.end() >= len(before.rstrip()) for word in LEXICON_WORD.finditer(before)
    )
    if follows_lexicon_word and not re.search(r"\b(?:at|each|per)\b|@", after):
        return False  # "taxi 20 drinks 15"
    for word in re.findall(r"[a-zà-ÿ'-]+|\S", after)[:3]:
        if re.fullmatch(NOT_A_NOUN, word):
            break
        if re.fullmatch(r".*[^s']s", word):  # a plural
            return is_small or bool(re.search(r"\d", after))
    return False


def _parse_number(digits: str) -> float:
    if re.search(r",\d\d?$", digits):
        digits = digits.replace(".", "").replace(",", ".")
    return float(digits.replace(",", ""))
