"""Chinese date phrases. Weeks start on Monday, so 上周三 is Wednesday of the previous week."""

import re
from datetime import date, timedelta

from cn2an import cn2an

from expenses.common import join_alternatives
from expenses.dates import (
    DateGrammar,
    Resolver,
    create_offset_resolver,
    resolve_calendar_date,
    resolve_weekday,
)

INTEGER = r"(?:(?<![\d.])\d\d?|[二三]?十[一二三四五六七八九]?|[一二两三四五六七八九])"
YEAR = r"(?:(?P<year>20\d\d|二[零〇][零〇一二三四五六七八九]{2}|去|今) ?年 ?)?"
WEEK = "(?:[周週]|星期|礼拜)"
# 5号线 is a subway line, and 2号楼 a building.
DAY_SUFFIX = (
    " ?[日号](?!线|楼|车|房|门|口|厅|馆|桌|座|站|航站|电池|登机|会议室|店|院|位|展|窗|柜|汽?油)"
)
# In 这周一共, "this week in total", 一 is not Monday.
WEEKDAY = r"(?P<weekday>一(?!共|直|起)|[二三四五六日天]|[1-7](?![\d.]))"
TIME_OF_DAY = "(?:天|日|儿个?|晚上?|夜|早上?|晨)"


def _parse_integer(numeral: str) -> int:
    return int(cn2an(numeral.replace("〇", "零"), "smart"))


def _resolve_calendar_phrase(match: re.Match[str], today: date) -> date:
    parts = match.groupdict()
    year = None
    if name := parts.get("year"):
        year = {"今": today.year, "去": today.year - 1}.get(name) or _parse_integer(name)
    month = _parse_integer(parts["month"]) if parts.get("month") else None
    return resolve_calendar_date(today, year, month, _parse_integer(parts["day"]))


def _resolve_previous_month_phrase(match: re.Match[str], today: date) -> date:
    month_end = today
    for _ in match["previous"]:
        month_end = month_end.replace(day=1) - timedelta(1)
    return month_end.replace(day=_parse_integer(match["day"])) if match["day"] else month_end


def _resolve_ago_phrase(match: re.Match[str], today: date) -> date:
    unit_days = 1 if match["unit"] in "天日" else 7
    return today - timedelta(unit_days * _parse_integer(match["count"]))


def _resolve_weekday_phrase(match: re.Match[str], today: date) -> date:
    weekday = 6 if match["weekday"] in "日天" else _parse_integer(match["weekday"]) - 1
    return resolve_weekday(today, weekday, len(match["previous"]) or None)


PHRASES: list[tuple[str, Resolver]] = [
    (r"(?P<year>20\d\d)[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)", _resolve_calendar_phrase),
    (
        rf"{YEAR}(?P<month>{INTEGER}) ?月份? ?(?P<day>{INTEGER})(?: ?[日号]|(?![\d.元块百千]))",
        _resolve_calendar_phrase,
    ),
    (r"(?<![\d.])(?P<month>1[0-2]|0?[1-9])[./-](?P<day>[0-3]?\d)[日号]", _resolve_calendar_phrase),
    (
        r"(?:(?<![\d./])(?=\d+/)|^(?=\d+-))(?P<month>1[0-2]|0?[1-9])[/-](?P<day>[0-3]?\d)(?![\d.元块])",
        _resolve_calendar_phrase,
    ),
    (
        rf"(?P<previous>上+)个?月的?(?:(?P<day>{INTEGER}){DAY_SUFFIX}|最后一天)",
        _resolve_previous_month_phrase,
    ),
    (rf"(?P<count>{INTEGER}) ?个?(?P<unit>天|日|{WEEK})[之以]?前", _resolve_ago_phrase),
    (
        rf"(?<!(?<![报一记])下)(?<!每)(?<!下个)(?P<previous>(?<![早晚马路网加])上*|)[这本]?个?(?:{WEEK}的?)?{WEEK}{WEEKDAY}",
        _resolve_weekday_phrase,
    ),
    (r"大大前天", create_offset_resolver(4)),
    (r"大前(?:天|晚|儿个?)", create_offset_resolver(3)),
    (r"(?<![之以提目])前(?:天|日|晚|儿个?)", create_offset_resolver(2)),
    (rf"昨{TIME_OF_DAY}?", create_offset_resolver(1)),
    (rf"今{TIME_OF_DAY}", create_offset_resolver(0)),
    (
        rf"(?:[这本]个?月的?)?(?<![a-z十二三])(?<![\d一二三四五六七八九十]月)(?P<day>{INTEGER}){DAY_SUFFIX}",
        _resolve_calendar_phrase,
    ),
    (r"刚才|刚刚", create_offset_resolver(0)),
]
_ANY_PHRASE = "|".join(re.sub(r"\?P<\w+>", "?:", phrase) for phrase, _ in PHRASES)
SUPERSEDED = join_alternatives(rf"""
    不是(?:{_ANY_PHRASE})
    (?:{_ANY_PHRASE})(?=.*(?:不对|错了|更正|哦不|啊不|不是)\W*(?:日期|时间)?(?:应该|其实)?是(?:{_ANY_PHRASE}))
""")
DATE_LIKE = join_alternatives(rf"""
    元旦; 春节; 除夕; 清明; 五一; 劳动节; 端午; 中秋; 国庆; 圣诞; 平安夜; 双十一; 双11; 情人节
    儿童节; 那天; 当天; 前一[天晚]; 半个?月前; 月最后一天; 月第一天; {INTEGER}月{INTEGER}
""")
GRAMMAR = DateGrammar(
    rules=[(re.compile(phrase), resolve) for phrase, resolve in PHRASES],
    superseded=re.compile(SUPERSEDED),
    date_like=re.compile(DATE_LIKE),
)
