"""Date resolution for any language. A partial date means its latest occurrence up to today."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, timedelta

Resolver = Callable[[re.Match[str], date], date]


@dataclass(frozen=True)
class DateGrammar:
    """The date phrases of one language."""

    rules: list[tuple[re.Pattern[str], Resolver]]  # the most specific first
    superseded: re.Pattern[str]  # matches at a phrase that the writer corrects or negates
    date_like: re.Pattern[str]  # words that suggest a date, whether or not a rule resolves them

    def find_date(self, text: str, today: date) -> date | None:
        """Return the date that `text` names, relative to `today`."""
        text = text.lower()
        if self.find_first_date(corrected := self.superseded.sub(" ", text), today):
            text = corrected
        return self.find_first_date(text, today)

    def find_first_date(self, text: str, today: date) -> date | None:
        """Return the date from the first rule that matches `text` and gives a valid date."""
        for pattern, resolve in self.rules:
            for match in pattern.finditer(text):
                with suppress(ValueError, OverflowError):
                    return resolve(match, today)
        return None

    def remove_dates(self, text: str) -> str:
        """Replace each date phrase in the lowercase `text` with a space."""
        for pattern, _ in self.rules:
            text = pattern.sub(" ", text)
        return text


def find_latest_date(end: date, predicate: Callable[[date], bool]) -> date:
    """Return the latest date that satisfies `predicate`, in the year up to and including `end`."""
    for day_count in range(366):
        if predicate(candidate := end - timedelta(day_count)):
            return candidate
    raise ValueError(f"No date in the year up to {end} matches.")


def resolve_calendar_date(today: date, year: int | None, month: int | None, day: int) -> date:
    """Return the latest date up to `today` with this `day`, and `month` and `year` if given."""
    if month is None:
        return find_latest_date(today, lambda candidate: candidate.day == day)
    if year is None:
        return find_latest_date(today, lambda past: (past.month, past.day) == (month, day))
    return date(year, month, day)


def resolve_weekday(today: date, weekday: int, weeks_ago: int | None = None) -> date:
    """Return `weekday` (Monday is 0) in the week `weeks_ago`, or else its latest occurrence."""
    if weeks_ago is None:
        return today - timedelta((today.weekday() - weekday) % 7)
    return today - timedelta(today.weekday() + 7 * weeks_ago - weekday)


def create_offset_resolver(days_ago: int) -> Resolver:
    """Return a resolver for a phrase that always means `days_ago` days before today."""
    return lambda _, today: today - timedelta(days_ago)
