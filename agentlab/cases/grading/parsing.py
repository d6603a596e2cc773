"""Parse a typed value from text. Each parser returns None for invalid or ambiguous text."""

import re
import unicodedata
from contextlib import suppress
from datetime import datetime, time, timedelta
from decimal import Decimal

from pydantic import TypeAdapter

_MAX_NUMBER_LENGTH = 400
_BOOLEANS = {"true": True, "yes": True, "false": False, "no": False}
_CURRENCY = re.compile(
    r"(?:US|CA?|AU?|NZ|HK|R)?\$|[£¥\u20a0-\u20c0]|USD|EUR|GBP|JPY|CHF|CAD|AUD|CNY|INR|SEK|NOK|DKK"
)
_AMOUNT = re.compile(
    rf"(?P<sign>[-+]?)(?:(?P<prefix>{_CURRENCY.pattern}) ?)?(?P<inner_sign>-?)"
    rf"(?P<digits>[\d.](?:[\d.,' ]*\d)?(?:[eE][-+]?\d{{1,3}})?) ?(?P<suffix>%|{_CURRENCY.pattern})?"
)
_NUMBER_CHARACTERS = str.maketrans("\u2212\u00a0\u202f\u2009\u2019", "-   '")
_UNGROUPED = re.compile(r"((0|[1-9]\d*)(\.\d+)?|\.\d+)([eE][-+]?\d+)?")
_GROUPED_WITH_POINT = re.compile(
    r"([1-9]\d{0,2}([,' ])\d{3}(\2\d{3})*|[1-9]\d?(,\d\d)+,\d{3})(\.\d+)?"
)
_GROUPED_WITH_COMMA = re.compile(r"[1-9]\d{0,2}(([. ])\d{3}(\2\d{3})*,\d+|(\.\d{3}){2,})")
_SINGLE_GROUP = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_DECIMAL_COMMA = re.compile(r"(0|[1-9]\d*),\d\d?")
_DATE_AND_TIME = re.compile(r"(.+?)(?:(?:T|,? (?:at )?)(\d\d?:\d\d.*))?")
_TIME = re.compile(
    r"(\d\d?)(:\d\d(?::\d\d(?:\.\d{1,6}0*)?)?)? ?([AP]M)? ?(Z|UTC|[-+]\d\d(?::?\d\d)?)?"
)
_DURATION = re.compile(r"(-?)(?:(\d{1,6}) days?,? )?(\d{1,9}):([0-5]\d):([0-5]\d(?:\.\d+)?)")
_DATE_FORMATS = (
    *(
        separator.join(order)
        for separator in "-/."
        for order in (("%Y", "%m", "%d"), ("%d", "%m", "%Y"), ("%m", "%d", "%Y"))
    ),
    *("%d %B %Y", "%d %b %Y", "%d-%b-%Y", "%B %d %Y", "%b %d %Y"),
)


def normalize_text(text: str) -> str:
    """Return `text` in NFC, with LF line endings and no outer whitespace."""
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n")).strip()


def parse_boolean(text: str) -> bool | None:
    return _BOOLEANS.get(text.casefold())


def parse_number(text: str) -> Decimal | None:
    """Parse a number with an optional currency, percent sign and thousands separators.

    Digits with a leading zero, such as 007, are an identifier and not a number.
    """
    if len(text) > _MAX_NUMBER_LENGTH:
        return None
    text = text.translate(_NUMBER_CHARACTERS)
    if text.startswith("(") and text.endswith(")") and not text[1:-1].isdigit():
        text = "-" + text[1:-1]  # accounting notation
    match = _AMOUNT.fullmatch(text)
    if not match or (match["sign"] and match["inner_sign"]):
        return None
    if match["prefix"] and match["suffix"]:
        return None
    unit = match["prefix"] or match["suffix"]
    digits = _remove_separators(match["digits"], unit)
    if digits is None:
        return None
    sign, coefficient, exponent = Decimal(match["sign"] + match["inner_sign"] + digits).as_tuple()
    return Decimal((sign, coefficient, int(exponent) - (2 if unit == "%" else 0)))


def _remove_separators(digits: str, unit: str | None) -> str | None:
    if unit in ("€", "EUR", "R$", "SEK", "NOK", "DKK") and _SINGLE_GROUP.fullmatch(digits):
        return None  # These currencies are written with either decimal separator.
    if _UNGROUPED.fullmatch(digits):
        return digits
    if _GROUPED_WITH_POINT.fullmatch(digits):
        return re.sub("[,' ]", "", digits)
    if _GROUPED_WITH_COMMA.fullmatch(digits) or (unit and _DECIMAL_COMMA.fullmatch(digits)):
        return re.sub("[. ]", "", digits).replace(",", ".")
    return None


def parse_time(text: str) -> time | None:
    match = _TIME.fullmatch(text.upper())
    if not match or not (match[2] or match[3]):
        return None
    hour = int(match[1])
    if match[3]:
        if not 1 <= hour <= 12:
            return None
        hour = hour % 12 + (12 if match[3] == "PM" else 0)
    offset = (match[4] or "").replace("UTC", "Z")
    with suppress(ValueError):
        return time.fromisoformat(f"{hour:02}{match[2] or ':00'}{offset}")
    return None


def parse_datetime(text: str) -> datetime | None:
    """Parse a date with an optional time. 03/04/2025 is ambiguous, and 13/04/2025 is not."""
    match = _DATE_AND_TIME.fullmatch(text) if len(text) < 100 else None
    if not match:
        return None
    date_text = re.sub(r"(?<=\d)(st|nd|rd|th)\b|,", "", match[1])
    dates = set()
    for date_format in _DATE_FORMATS:
        with suppress(ValueError):
            dates.add(datetime.strptime(date_text, date_format))
    time_of_day = parse_time(match[2] or "0:00")
    if len(dates) != 1 or time_of_day is None:
        return None
    return datetime.combine(dates.pop(), time_of_day)


def parse_duration(text: str) -> timedelta | None:
    """Parse H:MM:SS or ISO 8601. 1:30 is ambiguous: it can be hours or minutes."""
    if match := _DURATION.fullmatch(text):
        sign = -1 if match[1] else 1
        time_part = timedelta(hours=int(match[3]), minutes=int(match[4]), seconds=float(match[5]))
        if match[2]:  # In Python's format, the sign applies only to the days.
            return timedelta(days=sign * int(match[2])) + time_part
        return sign * time_part
    if text.startswith(("P", "-P")):
        with suppress(ValueError, OverflowError):
            return TypeAdapter(timedelta).validate_python(text)
    return None
