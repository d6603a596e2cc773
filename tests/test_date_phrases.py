from datetime import date

import pytest
from date_phrases import resolve

TODAY = date(2024, 1, 31)  # a Wednesday, at the end of a month, in a leap year


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("collect it tonight", "2024-01-31"),
        ("TOMORROW'S ferry", "2024-02-01"),
        ("it rained the day before yesterday", "2024-01-29"),
        ("paint it the day after tomorrow", "2024-02-02"),
        ("twenty-one days ago", "2024-01-10"),
        ("a couple of weeks back", "2024-01-17"),
        ("ripe in a month", "2024-02-29"),
        ("a fortnight from now", "2024-02-14"),
        ("Friday's ferry", "2024-02-02"),
        ("swim on Wednesday", "2024-02-07"),
        ("swim next Friday", "2024-02-09"),
        ("swam last Wednesday", "2024-01-24"),
        ("swam last Tuesday", "2024-01-30"),
        ("Tuesday of last week", "2024-01-23"),
        ("Friday in two weeks", "2024-02-16"),
        ("sow them next month", "2024-02-01"),
        ("sown last week", "2024-01-22"),
        ("the thirtieth", "2024-03-30"),
        ("Friday the 13th", "2024-09-13"),
        ("Sat 3rd Feb", "2024-02-03"),
        ("the twenty-ninth of February", "2024-02-29"),
        ("sown on January 2", "2024-01-02"),
        ("Sept 8, 1999", "1999-09-08"),
        ("2/11/2020", "2020-11-02"),
        ("2020-11-02", "2020-11-02"),
        ("shut until February", "2024-02-29"),
        ("shut until February 2025", "2025-02-28"),
        ("sown last October", "2023-10-01"),
        ("Christmas Eve 2030", "2030-12-24"),
        ("New Year’s Day 2031", "2031-01-01"),
        ("a party on New Year's Eve", "2024-12-31"),
        ("my second try, tomorrow", "2024-02-01"),
        ("may I swim at 10:15 June 3rd", "2024-06-03"),
    ],
)
def test_phrase_resolves_to_its_date(text, expected):
    assert resolve(text, TODAY) == date.fromisoformat(expected)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "we sat in the sun",
        "the 3rd floor",
        "the 45th",
        "the 0th",
        "31/02/2020",
        "1/0/2020",
        "in 99999999999 days",
    ],
)
def test_text_without_a_valid_date_returns_none(text):
    assert resolve(text, TODAY) is None
