"""English date phrases."""

import re
from datetime import date, timedelta

from expenses.common import join_alternatives
from expenses.dates import (
    DateGrammar,
    Resolver,
    create_offset_resolver,
    resolve_calendar_date,
    resolve_weekday,
)

WEEKDAYS = ["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
COUNTS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven"]
COUNTS += ["twelve", "thirteen", "fourteen"]
ORDINALS = ["first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth"]
ORDINALS += ["tenth", "eleventh", "twelfth", "thirteenth", "fourteenth", "fifteenth", "sixteenth"]
ORDINALS += ["seventeenth", "eighteenth", "nineteenth", "twentieth"]
ORDINALS += [f"twenty {unit}" for unit in ORDINALS[:9]] + ["thirtieth", "thirty first"]

WEEKDAY = (
    r"(?P<weekday>mon(?:day)?|tue(?:s|sday)?|wed(?:s|n[a-z]+day)?|thu(?:r|rs|rsday)?|fri(?:day)?"
    r"|saturday|sunday|(?<!\bi )(?<!\bwe )sat(?![ -](?:nav|in|down|at))"
    r"|(?<!the )sun(?! ?(?:cream|screen|hat)))"
)
MONTH = (
    r"(?P<month>jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
DAY = rf"(?P<day>\d\d?(?:st|nd|rd|th)?|{'|'.join(o.replace(' ', '[ -]') for o in ORDINALS)})"
YEAR = r"(?:,? (?P<year>20[2-3]\d)(?![.,]\d))?"
COUNT = rf"(?P<count>\d+|an?|a couple(?: of)?|{'|'.join(COUNTS)})"

NOT_A_DATE = r"(?! (?:floor|street|ave|st\b|time|night|day|leg|attempt|one|of\b))"


def _resolve_calendar_phrase(match: re.Match[str], today: date) -> date:
    parts = match.groupdict()
    digits = re.match(r"\d+", parts["day"])
    day = int(digits[0]) if digits else ORDINALS.index(parts["day"].replace("-", " ")) + 1
    month = None
    if name := parts.get("month"):
        month = int(name) if name.isdigit() else MONTHS.index(name[:3]) + 1
    year = int(parts["year"]) if parts.get("year") else None
    return resolve_calendar_date(today, year, month, day)


def _resolve_ago_phrase(match: re.Match[str], today: date) -> date:
    word = match["count"]
    if word.isdigit():
        count = int(word)
    elif word in COUNTS:
        count = COUNTS.index(word) + 1
    else:
        count = 2 if "couple" in word else 1
    unit_days = {"w": 7, "f": 14}.get(match["unit"][0], 1)
    return today - timedelta(unit_days * count + match[0].endswith("yesterday"))


def _resolve_weekday_phrase(match: re.Match[str], today: date) -> date:
    weekday = WEEKDAYS.index(match["weekday"][:3])
    if "last week" in match[0]:
        return resolve_weekday(today, weekday, weeks_ago=1)
    return resolve_weekday(today - timedelta(1) if match["last"] else today, weekday)


PHRASES: list[tuple[str, Resolver]] = [
    (r"(?P<year>20\d\d)[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)", _resolve_calendar_phrase),
    (r"(?P<day>1[3-9]|[23]\d)[-/.](?P<month>\d\d?)[-/.](?P<year>20\d\d)", _resolve_calendar_phrase),
    (r"(?P<month>\d\d?)/(?P<day>1[3-9]|[23]\d)(?:/(?P<year>20\d\d))?", _resolve_calendar_phrase),
    (r"(?<![./])(?!24/7)(?P<day>1[3-9]|[23]\d)/(?P<month>0?\d|1[0-2])", _resolve_calendar_phrase),
    (rf"(?<![.,$£€:])(?:the )?{DAY}(?: of | |-)?{MONTH}{YEAR}", _resolve_calendar_phrase),
    (rf"{MONTH}\.? (?:the )?{DAY}(?![.,]\d){YEAR}", _resolve_calendar_phrase),
    (
        rf"{COUNT} ?(?P<unit>days?|(?<=\d)d|nights?|weeks?|wks?|fortnight) (?:ago|back)"
        r"(?: today| yesterday)?",
        _resolve_ago_phrase,
    ),
    (r"(?:the )?(?:day before y[a-z']*day|night before last)", create_offset_resolver(2)),
    (
        rf"(?:last week,? (?:on )?)?(?P<last>last |past )?{WEEKDAY}(?: (?:of )?last week)?",
        _resolve_weekday_phrase,
    ),
    (rf"(?:on |from |^)the (?P<day>\d\d?(?:st|nd|rd|th)){NOT_A_DATE}", _resolve_calendar_phrase),
    (r"y[a-z']{0,6}day|yest(?:er[a-z]+)?|last (?:night|nite|evening)", create_offset_resolver(1)),
    (
        r"today|2day|tonight|this (?:morning|afternoon|evening|lunchtime|am|arvo)|just now",
        create_offset_resolver(0),
    ),
]
_ANY_PHRASE = "|".join(re.sub(r"\?P<\w+>", "?:", phrase) for phrase, _ in PHRASES)
_RETRACTION = "(?:sorry|no|wait|actually|oops|i meant?)"
SUPERSEDED = join_alternatives(rf"""
    \bnot (?:on )?(?:{_ANY_PHRASE})\b
    \b(?:{_ANY_PHRASE})\b(?=\W+{_RETRACTION}\b\D{{0,20}}?(?:{_ANY_PHRASE})\b)
""")
DATE_LIKE = join_alternatives(rf"""
    christmas; xmas; easter; thanksgiving; halloween; new year'?s; boxing day; valentine'?s; ago
    \d\d?[/.-]\d\d?[/.-]\d{{2,4}}; on \d\d?/\d\d?; the \d\d?(?:st|nd|rd|th){NOT_A_DATE}
    on the (?:{"|".join(ORDINALS)})(?= ?[,.:]|$| i\b| for\b); (?:first|last) day of
    (?:of|end of|start of) (?:this |last |the )?month; (?:day|night) before; tdy; tday
""")
GRAMMAR = DateGrammar(
    rules=[(re.compile(rf"\b(?:{phrase})(?:'?s)?\b"), resolve) for phrase, resolve in PHRASES],
    superseded=re.compile(SUPERSEDED),
    date_like=re.compile(rf"\b{DATE_LIKE}\b"),
)
