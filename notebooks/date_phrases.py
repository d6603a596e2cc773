"""The day that an English phrase means. Unless it says otherwise, a phrase looks forward."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import date, timedelta

from dateutil.parser import parserinfo
from dateutil.relativedelta import relativedelta
from dateutil.rrule import YEARLY, rrule
from text_to_num import alpha2digit

HOLIDAYS = {
    "christmas eve": "24 december",
    "christmas": "25 december",
    "boxing day": "26 december",
    "new years? eve": "31 december",
    "new year": "1 january",
    "valentine": "14 february",
    "independence day": "4 july",
    "halloween": "31 october",
}
NAMES = parserinfo()
WEEKDAY = f"(?P<weekday>{'|'.join(name for names in NAMES.WEEKDAYS for name in names).lower()})"
MONTH = f"(?P<month>{'|'.join(name for names in NAMES.MONTHS for name in names).lower()})"
ON = rf"(?:{WEEKDAY},? (?:the )?)?"
DAY = r"(?<![:.])(?P<day>\d\d?)(?:st|nd|rd|th)?"
YEAR = r"(?:,? (?:of )?(?P<year>(?:19|20)\d\d))?"
SPAN = r"(?P<count>\d+|a|a couple of) (?P<unit>day|week|fortnight|month|year)s?"
UNITS = {
    "day": relativedelta(days=1),
    "week": relativedelta(weeks=1),
    "fortnight": relativedelta(weeks=2),
    "month": relativedelta(months=1),
    "year": relativedelta(years=1),
}

Parts = dict[str, str]
Rule = Callable[[Parts, date], date]


def _calendar(parts: Parts, today: date) -> date:
    """The first day that fits every part. A day in the current month may be a past one."""
    name = parts.get("month", "")
    month = int(name) if name.isdigit() else NAMES.month(name)
    day = int(parts.get("day", -1 if "until" in parts else 1))  # -1 is a month's last day
    if "day" in parts:
        date(2000, 1 if month is None else month, day)  # raises for a day that no year has
    if "year" in parts and "day" in parts:
        return date(int(parts["year"]), month, day)
    weekday = NAMES.weekday(parts.get("weekday", ""))
    start = today.replace(day=1) if month and weekday is None else today
    if "year" in parts:
        start = date(int(parts["year"]), 1, 1)
    elif "last" in parts:
        start -= UNITS["year"]
    found: date = rrule(YEARLY, start, bymonth=month, bymonthday=day, byweekday=weekday)[0].date()
    return found


def _span(parts: Parts) -> relativedelta:
    word = parts.get("count", "a")
    return UNITS[parts["unit"]] * int({"a": 1, "a couple of": 2}.get(word, word))


def _shift(parts: Parts, today: date) -> date:
    found: date = today - _span(parts) if "ago" in parts else today + _span(parts)
    return found


def _weekday(parts: Parts, today: date) -> date:
    ahead = NAMES.weekday(parts["weekday"]) - today.weekday()
    if "week" in parts or parts.get("which") == "next":
        return today + timedelta(ahead + (-7 if parts.get("week") == "last" else 7))
    if parts.get("which") in ("last", "past"):
        return today - timedelta(-ahead % 7 or 7)
    coming = today + timedelta(ahead % 7 or 7)
    return _shift(parts, coming) if "unit" in parts else coming


def _period(parts: Parts, today: date) -> date:
    starts = {
        "week": today - timedelta(today.weekday()),
        "month": today.replace(day=1),
        "year": today.replace(month=1, day=1),
    }
    return _shift(parts, starts[parts["unit"]])


def _days(count: int) -> Rule:
    return lambda _, today: today + timedelta(count)


# The most exact phrase wins.
RULES: list[tuple[str, Rule]] = [
    (r"(?P<year>\d{4})-(?P<month>\d\d)-(?P<day>\d\d)", _calendar),
    (r"(?P<day>\d\d?)[-/.](?P<month>\d\d?)[-/.](?P<year>\d{4})", _calendar),
    (rf"{ON}{DAY} (?:of )?{MONTH}{YEAR}", _calendar),
    (rf"{ON}{MONTH} (?:the )?{DAY}{YEAR}", _calendar),
    (rf"{WEEKDAY},? (?:the )?(?P<day>\d\d?)(?:st|nd|rd|th)", _calendar),
    (rf"{WEEKDAY} in {SPAN}", _weekday),
    (rf"{WEEKDAY},? (?:of )?(?P<week>next|last) week", _weekday),
    (rf"{SPAN} (?P<ago>ago|back)", _shift),
    (rf"{SPAN} (?:from now|from today|today)", _shift),
    (rf"in {SPAN}", _shift),
    (r"day after tomorrow", _days(2)),
    (r"day before yesterday", _days(-2)),
    (rf"(?:(?P<which>next|last|past) )?{WEEKDAY}(?<=day)", _weekday),
    (r"tomorrow", _days(1)),
    (r"yesterday|last night", _days(-1)),
    (r"today|tonight|this (?:morning|afternoon|evening)", _days(0)),
    (r"(?P<day>\d\d?)(?:st|nd|rd|th)(?! floor)", _calendar),
    (r"(?:next|(?P<ago>last)) (?P<unit>week|month|year)", _period),
    (rf"(?:(?P<until>until|till|end of) |(?P<last>last) )?{MONTH}(?! i\b){YEAR}", _calendar),
]
PATTERNS = [(re.compile(rf"\b(?:{phrase})\b"), rule) for phrase, rule in RULES]


def resolve(text: str, today: date) -> date | None:
    """The day named in a phrase or a whole message, if a rule finds one."""
    text = re.sub(r"['’]s\b", "", " ".join(text.lower().split()))
    for holiday, day in HOLIDAYS.items():
        text = re.sub(rf"\b{holiday}s?(?: day)?\b", day, text)
    text = alpha2digit(text, "en", threshold=0)
    for pattern, rule in PATTERNS:
        for match in pattern.finditer(text):
            with suppress(ValueError, OverflowError):
                return rule({name: part for name, part in match.groupdict().items() if part}, today)
    return None
