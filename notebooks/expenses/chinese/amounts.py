"""The numbers in a Chinese claim, classified as prices, counts or noise."""

import re
import unicodedata
from dataclasses import dataclass
from itertools import pairwise

from cn2an import cn2an
from proces import traditional_to_simplified

from expenses.chinese.dates import GRAMMAR
from expenses.common import Rewrites, apply_rewrites, join_alternatives

DIGIT = "[零一二两三四五六七八九壹贰叁肆伍陆柒捌玖]"
MAGNITUDE = "[十百千万拾佰仟]"
DECIMAL = r"\d+(?:\.\d+)?"
CURRENCY = "(?:块钱|元整|元|块|圆|人民币|rmb|cny|美元|美金|港币|欧元|日元)"
UNIT = join_alternatives("""
    个人; 个晚上; 个小时; 个月; 小时; 晚上; 公里; 公斤
    [个人位名晚夜天间张份杯瓶盒包箱本支只件套台根条把次趟碗顿袋桶卷束部辆桌斤升页笔单程罐听副双]
""")
UNIT_CLASSES = {"person": "个人 人 位 名", "day": "个晚上 晚上 晚 夜 天"}
UNIT_CLASS = {unit: name for name, units in UNIT_CLASSES.items() for unit in units.split()}

_INNER_DIGIT = f"{DIGIT}(?!共|起)(?!(?<=一){UNIT})"
# A lone digit character is usually part of a word, as in 三明治, 一起 and 四川.
NUMERAL = join_alternatives(rf"""
    (?:{DECIMAL}[百千万])+(?:\d+(?!\d|\.|{UNIT}))?
    (?:{DIGIT}{MAGNITUDE}|[十拾])(?:{MAGNITUDE}|{_INNER_DIGIT})*(?:点{DIGIT}+)?(?![字足分])
    {DIGIT}(?:点{DIGIT}+)?(?= ?(?:{CURRENCY}|{UNIT}|[毛角]|分(?![钟别])))
    (?<=[\d十一二两三四五六七八九][块元毛角]){DIGIT}(?<!零)(?!共|起|明治); {DIGIT}点{DIGIT}+(?=\W|$)
""")
NOISE = join_alternatives(rf"""
    \d\d?:\d\d; \d{{8,}}; \d+(?:-\d+)+; 第\d+; (?<![a-z])(?!x\d|rmb|cny)[a-z]{{1,2}}\d+(?![\d.元块])
    (?<![\d.]){DECIMAL} ?(?:号线?|楼|层|房间|房(?!费)|室|车厢|分钟|岁|年(?!费)|月份?)
    (?<![\d.])\d+(?:路(?=公交|车)|次(?=列车|高铁|航班))
    {DECIMAL} ?(?:折|%|寸|星级?|[gt]b?(?![a-z])|ml|kg|米(?![线粉饭])|度)
    (?:发票|订单|单|尾|编|工|房间?|卡|票|座位|车牌)号码?[是为: ]*\d+(?![\d.元块]); 7-?11; 12306
    [7七]天(?=酒店|连锁); 速8
""")
TIME = (
    rf"(?:{DIGIT}?十{DIGIT}?|{DIGIT}|\d\d?)点(?:半|钟|多|\d\d分?|{DIGIT}?十{DIGIT}?分?|{DIGIT}刻)?"
)


def _convert_numeral(match: re.Match[str]) -> str:
    try:
        return f"{cn2an(match[0], 'smart'):.10g}"
    except ValueError:
        return match[0]


def _convert_subunits(match: re.Match[str]) -> str:
    return f"{match[1] or 0}.{match[2]}{match[3] or ''}元"


REWRITES: Rewrites = [
    (r"(?<=\d),(?=\d{3}(?!\d))", ""),
    (rf"(?<![百千十\d]){TIME}(?!{DIGIT}|\d|了|的外卖)", " "),
    (r"(?<![^\s:;,。])(?:\d[.、)](?!\d)|\(\d\))(?= ?[^\W\d])", ";"),  # list markers
    ("俩", "两个"),
    ("仨", "三个"),
    (rf"({DECIMAL})k(?![a-z])", r"\1千"),
    (rf"({DECIMAL})w(?![a-z])", r"\1万"),
    # The space keeps 20一杯 from becoming 201杯.
    (rf"(?<=[\d十百千万])(?=一{UNIT})|(?<=\d)(?={DIGIT})|(?<={DIGIT})(?=\d)", " "),
    (NUMERAL, _convert_numeral),
    (r"(?<![\d.])(\d+)[块元]零(\d)分?", lambda match: f"{match[1]}.0{match[2]}元"),
    (rf"(?<![\d.])(\d+)[块元](\d)(?:[毛角](?:(\d)分?)?|(?![\d.]|{UNIT}))钱?", _convert_subunits),
    (r"(?<![\d.])()(\d)[毛角](?:(\d)分?)?钱?", _convert_subunits),
    (r"(?<![\d.])(\d+)块半", r"\1.5元"),
    (NOISE, " "),
    # 1次23, 1次31 lists two prices, not two unit prices.
    (rf"(?<!\d)1({UNIT})(是?{DECIMAL}{CURRENCY}?\W*)(?:另|还有)?1\1(?=是?\d)", r"\2,"),
    (r"[×*]|(?<![a-z])x(?![a-z])|乘以?(?=\d)", "×"),
]
NUMBER = re.compile(
    rf"(?P<symbol>[¥$€£] ?)?(?P<value>{DECIMAL}) ?(?:(?P<currency>{CURRENCY})|(?P<unit>{UNIT}))?"
)
_PER_UNIT = rf"(?:每|(?<![\d.])1 ?)({UNIT})"
UNIT_PRICE_PREFIX = re.compile(
    rf"(?:(?:{_PER_UNIT})+|(人)均|单价|单程|均价|各|@|都是)"
    "(?:[是为要都各: ]|花了?|房费|房价|价格|票价|收费?)*$"
)
UNIT_PRICE_SUFFIX = re.compile(rf" ?(?:/ ?({UNIT})|{_PER_UNIT}(?=$|\W|的|住|共|买))")


@dataclass
class Number:
    value: float
    start: int
    end: int
    is_count: bool
    is_unit_price: bool = False
    units: tuple[str, ...] = ()  # of a count, or what a unit price is per


def simplify_text(text: str) -> str:
    """Return `text` in lowercase, with simplified characters and half-width punctuation."""
    # The space keeps a full-width comma from being read as a thousands separator.
    text = unicodedata.normalize("NFKC", text.replace("，", ", "))
    return str(traditional_to_simplified(text)).lower()


def normalize_text(text: str) -> str:
    """Return the simplified `text` with numbers as digits and no dates, times or identifiers."""
    return apply_rewrites(GRAMMAR.remove_dates(text), REWRITES)


def find_numbers(clause: str) -> list[Number]:
    """Return the numbers in the normalized `clause`, in order."""
    numbers = []
    for match in NUMBER.finditer(clause):
        number = Number(float(match["value"]), *match.span(), is_count=False)
        if match["unit"] and not match["symbol"]:
            number.is_count = True
            number.units = (match["unit"],)
        elif marker := (
            UNIT_PRICE_SUFFIX.match(clause, match.end())
            or UNIT_PRICE_PREFIX.search(clause, 0, match.start())
        ):
            number.is_unit_price = True
            number.units = tuple(re.findall(rf"{UNIT}", marker[0].replace("单", "")))
        numbers.append(number)
    for left, right in pairwise(numbers):
        if "×" in clause[left.end : right.start]:
            # In 19.9 x 3 and 3 x 19.9, the smaller integer is the count.
            count, price = sorted(
                [left, right], key=lambda n: (not n.is_count, n.is_unit_price, n.value % 1, n.value)
            )
            count.is_count = True
            price.is_unit_price = True
    return numbers
