"""What code can read from a customer's message: its parts, order numbers, items and cue words."""

import re
from difflib import get_close_matches

from shop import ORDERS

_ITEMS = [order[2] for order in ORDERS]
_NOT_AN_ORDER = (
    r"(?:[$£€]|\b(?:id|pin|code|ending(?: in)?|(?<!look )at|claim|flat|extension|since|year"
    r"|(?:in|from)(?= 20[0-3])))\s*\d+"
    r"|\b\d+(?:[.,]\d| ?(?:dollars|pounds|euros)| \w+ (?:avenue|street|road|lane|drive)\b)"
)
_SPELLED = ["cancel", "refund", "return", "status", "invoice", "address", *" ".join(_ITEMS).split()]
CUES = {
    "staff": r"human|real person|(speak|talk|chat) (to|with)|put me through|call me|complain\w*"
    r"|address|invoices?|receipts?|password|log ?in|newsletters?|discount|voucher|gift card"
    r"|in stock|recommend|best for|do you (sell|stock|ship|offer)"
    r"|warranty|exchange|swap|marketing|emails",
    "cancel": r"cancel(led)?|call(ed)? (\w+ )?off|scrap|stop|no longer (need|want)|withdraw|undo"
    r"|nix|kill|axe|bin|drop|void|back out|pull the plug|get rid"
    r"|(don'?t|do not) (send|ship|dispatch)",
    "return": r"(?<!my )(?<!of the )(?<!on the )return(s|ing)?"
    r"|(send|tak|ship|post)(e|ing)? (\S+ ){0,3}back|(go|going|coming) back|rma"
    r"|(not|won'?t be) keeping",
    "refund": r"(?<!the )(?<!my )refund(s|ed)?|reimburs\w+|repay|(money|dollars|pay \w+|\d+) back"
    r"|back on my card|credit (my|me)|(my|the) (\w+ )?(money|cash)|pay up|owe me|be paid"
    r"|(reverse|release) the (charge|payment)",
    "status": r"where'?s?|whereabouts|status|track|news|latest|update|how far|eta|stage|look up"
    r"|when (will|does|is)|check|confirm|any (sign|movement|word)|what'?s (going?|happening)"
    r"|show(ing)? (\w+ )?as|just (tell|see)|have a look|only asking|how'?s"
    r"|(has|did|is) .*\b(shipped|sent|left|dispatched|arrived|way|through)",
}
_NEGATED = r"\b(don'?t|do not|not|never|no need to|rather than|was going to)( \w+){0,2} $"
_CLAUSE_END = r"(?<!\bno\.)(?<=[.!?;,])\s+|\s+(?=(?:and|but|also|then|plus|\+) )"


def order_numbers(text: str) -> list[int]:
    """Four or five digits that are no price, time, year or house number."""
    text = re.sub(_NOT_AN_ORDER, " ", text, flags=re.IGNORECASE)
    return list(dict.fromkeys(map(int, re.findall(r"(?<!\d)\d{4,5}(?![\dp])", text))))


def items(text: str) -> list[str]:
    """The goods in the shop's catalogue that the text names."""
    text = _tidied(text)
    return [item for item in _ITEMS if re.search(rf"\b{item.split()[-1].rstrip('s')}s?\b", text)]


def parts(message: str) -> list[str]:
    """One piece of text for each request."""
    pieces, trailing = [""], ""
    for clause in re.split(_CLAUSE_END, message):
        if not _named(clause):
            trailing = f"{trailing} {clause}"
            continue
        if _is_another(f"{trailing} {clause}", pieces[-1]):
            # Sentences that are already complete belong to the request before.
            *ended, begun = re.split(r"(?<=[.!?;])(?= |$)", trailing)
            pieces[-1] += "".join(ended)
            pieces.append("")
            trailing = begun
        pieces[-1], trailing = f"{pieces[-1]}{trailing} {clause}", ""
    pieces[-1] += trailing
    return [piece.strip() for piece in pieces]


def _named(text: str) -> set[int | str]:
    return {*order_numbers(text), *items(text)}


def _is_another(text: str, before: str) -> bool:
    """A number after an item, or an item after a number, may be the same order."""
    if not _named(before) or _named(text) & _named(before):
        return False
    alike = {type(name) for name in _named(text)} & {type(name) for name in _named(before)}
    return bool(alike or (cues(text) and cues(before)))


def cues(text: str) -> list[str]:
    """The intents that the text has a word for, leaving out those that it says no to."""
    text = _tidied(text)
    return [
        intent
        for intent, words in CUES.items()
        if any(
            not re.search(_NEGATED, text[: cue.start()])
            for cue in re.finditer(rf"\b(?:{words})\b", text)
        )
    ]


def is_delicate(message: str) -> bool:
    """It corrects itself, only supposes, or makes one order depend on another."""
    doubt = (
        r"no wait|sorry no|scratch that|i mean #?\d|if i (were|did|wanted)|haven'?t decided"
        r"|in general|policy|just curious|don'?t (start|do) anything"
    )
    tied = is_conditional(message) and len(order_numbers(message)) > 1
    return tied or bool(re.search(rf"\b(?:{doubt})", _tidied(message)))


def leaves_alone(text: str) -> bool:
    return not cues(text) and bool(re.search(r"\b(keep|keeping|leave)\b", text, re.IGNORECASE))


def continues_a_list(text: str) -> bool:
    return not cues(text) and bool(re.match(r"and (order |the )?#?\w+( please)?([,.!]|$)", text))


def is_conditional(text: str) -> bool:
    return bool(
        re.search(r"\b(if|whether|unless|provided|as long as|otherwise)\b", text, re.IGNORECASE)
    )


def _tidied(text: str) -> str:
    return re.sub(r"[a-z]{5,}", _corrected, text.lower().replace("’", "'"))


def _corrected(word: re.Match[str]) -> str:
    alike = [known for known in _SPELLED if abs(len(known) - len(word[0])) <= 1]
    match = get_close_matches(word[0], alike, 1, 0.82)
    return match[0] if match and not word[0].endswith(("ed", "ing", "ns", "ds")) else word[0]
