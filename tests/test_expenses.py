from datetime import date

import pytest
from expenses.chinese import lexicon as chinese_lexicon
from expenses.english import lexicon as english_lexicon
from expenses.parser import detect_language, parse_claim
from helpers import ROOT

from agentlab import load_cases

FRIDAY = date(2026, 3, 6)


@pytest.mark.parametrize("name", ["dev", "dev_extra", "zh_dev"])
def test_each_dev_case_is_parsed_correctly_or_has_a_warning(name):
    cases = load_cases(ROOT / f"data/cases/expenses/{name}.jsonl")
    warning_count = 0
    for case in cases:
        parsed = parse_claim(case.input["text"], date.fromisoformat(case.input["today"]))
        warning_count += bool(parsed.warnings)
        if parsed.language and not parsed.has_unresolved_date:
            assert (parsed.date and str(parsed.date)) == case.expected["date"], case.id
        if parsed.language and not parsed.item_warnings:
            total = sum(item.amount for item in parsed.items)
            assert total == pytest.approx(case.expected["total"]), case.id
    assert warning_count <= 0.06 * len(cases)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("打车三十五块五", 35.5),
        ("打车35块5毛2", 35.52),
        ("打车八块零五分", 8.05),
        ("打车三十五点五元", 35.5),
        ("机票一千五", 1500),
        ("机票1.2万", 12000),
        ("機票兩千零八十元", 2080),
        ("三明治十八", 18),
        ("咖啡20一杯，买了3杯", 60),
        ("两间房住三晚，每间每晚三百", 1800),
        ("午饭30，150的机票", 180),
        ("晚上八点半打车40", 40),
    ],
)
def test_chinese_amounts(text, expected):
    parsed = parse_claim(text, FRIDAY)
    assert sum(item.amount for item in parsed.items) == pytest.approx(expected)
    assert not parsed.warnings


@pytest.mark.parametrize(
    ("phrase", "expected"),
    [
        ("大前天", date(2026, 3, 3)),
        ("周三", date(2026, 3, 4)),
        ("上周三", date(2026, 2, 25)),
        ("上上个星期天", date(2026, 2, 22)),
        ("上个月最后一天", date(2026, 2, 28)),
        ("十二月三十一号", date(2025, 12, 31)),
        ("去年3月1日", date(2025, 3, 1)),
        ("这周一共", None),
        ("坐2号线转", None),
    ],
)
def test_chinese_dates(phrase, expected):
    assert parse_claim(f"{phrase}打车30元", FRIDAY).date == expected


@pytest.mark.parametrize(
    ("lexicon", "phrase", "expected"),
    [
        (english_lexicon, "hotel parking", "transport"),
        (english_lexicon, "cappucino", "meals"),
        (english_lexicon, "laksa at the hotel", None),
        (english_lexicon, "something new", None),
        (chinese_lexicon, "酒店停车费", "transport"),
        (chinese_lexicon, "打车去酒店", "transport"),
        (chinese_lexicon, "在高铁上买的叻沙", None),
    ],
)
def test_the_lexicon_returns_only_unambiguous_categories(lexicon, phrase, expected):
    assert lexicon.find_category(phrase) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("banh mi 9.95", "en"),
        ("café 4, taxi 20 yesterday", "en"),
        ("今天uber 58", "zh"),
        ("Gestern Taxi 23", None),
        ("Taksówka 45, obiad 30", None),
        ("어제 택시 12000원", None),
        ("昨日、タクシー代2400円", None),
    ],
)
def test_detect_language(text, expected):
    assert detect_language(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("taxi 20 on 03/04/2026", "A date was not resolved."),
        ("中秋那天打车20", "A date was not resolved."),
        ("晚饭240，三个人AA", "A share, discount or deduction was not applied."),
        ("打车花了几十块", "A number was not explained."),
        ("hotel 90 a night", "A unit price has no quantity."),
    ],
)
def test_uncovered_input_has_a_warning(text, expected):
    assert expected in parse_claim(text, FRIDAY).warnings


@pytest.mark.parametrize(
    "text",
    ["", "31 February", "2月31日", "万万块十十", "9" * 500, "九" * 500 + "元", "$", "1,2,3.4.5"],
)
def test_malformed_text_gives_no_date_and_no_exception(text):
    parsed = parse_claim(text, FRIDAY)
    assert parsed.date is None
    assert all(item.amount > 0 for item in parsed.items)


@pytest.mark.parametrize("line", ["taxi 20, ", "打车20，"])
def test_a_long_claim_keeps_every_item(line):
    assert sum(item.amount for item in parse_claim(line * 100, FRIDAY).items) == 2000
