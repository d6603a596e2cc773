"""English cues for corrections, exclusions, and amounts that were not spent."""

import re

from expenses.common import join_alternatives


def _compile_cue(alternatives: str) -> re.Pattern[str]:
    return re.compile(rf"(?<!\w){join_alternatives(alternatives)}(?!\w)")


CORRECTION = _compile_cue(r"""
    sorry; actually; wait; correction; correct(?:ed)?; edit; update; i mean; meant; w?h?oops; typo
    mistake; my bad; make (?:that|it|the); should(?:'ve| be| have| say| read); exact(?:ly)?; precise
    says; shows; rather; scratch that; wrong; misread; hang on; hold on; nope; ugh; turns out
    in fact; really; change; final; checked(?! in| out| bag); ended up; apologies; i lie; amend
    look(?:ing|ed) at (?:the receipt|it again); on sale; discount(?:ed)?; reduced; marked down
    ^\s*no(?! need| receipt); \*\W?\d[\d.,]*; \d[\d.,]*\*
""")
SWAP = _compile_cue(r"""
    other way; wrong way; swap(?:ped)?; backwards; reversed?; flipped; flip (?:them|those|that)
    mixed (?:\w+ )?up; switch (?:them|those)
""")
NOT_SPENT = _compile_cue(r"""
    cap; limit; allowance; budget; per diem; policy; max(?:imum)?; threshold; quoted?; usually
    (?:typed|wrote|said) \W?\d[\d.]* (?:earlier|before|by mistake)
    (?:receipts|claims|expenses|anything|amounts) (?:under|over|above|below)
    normally; would(?:'ve| have)? (?:be|been|cost); instead of; down from; ^\s*not(?= \W?\d)
""")
TOTAL = _compile_cue("total; altogether; all in; sum; together; in all; makes; comes to; =")
INCLUDED = _compile_cue(r"^\s*(?:which )?(?:incl(?:uding|udes|\.)?|inc|of which)")
# The parser does no subtraction or division, so these cues produce a warning.
ARITHMETIC = _compile_cue(r"""
    split; (?:my|our) (?:half|share|part|portion); half of; a third of; minus; less (?:the|a|\W?\d+)
    deduct\w*; subtract\w*
    \d+(?:%| percent) (?:off|discount); (?:plus|add) (?:an? )?\d+(?:%| percent)
    \d+ off; voucher
    coupon
    (?:got|gave me|paid me) \W?\d[\d.]* (?:\w+ )?back; refund of; partial(?:ly)?; double that
    respectively; of which; of that; same (?:again|price|amount|fare)
""")
NOT_YET = _compile_cue(r"""
    thinking (?:of|about); planning; going to; if i; next (?:week|month); tomorrow; yet; before i
    would (?:it|that|a); (?:can|may|should) i (?:buy|book|get|spend)
""")
SPENT = re.compile(
    r"(?<!if i )(?<!n't )(?<!not )(?<!or )"
    + _compile_cue(
        "paid; bought; spent; booked; was; were; cost; came; got; had; took; today; ago"
    ).pattern
)

_NOT = r"(?:not|\w+n't|dont|wont|no need to|nothing to|never) (?:be |to |want to |need to )?"
_EMPLOYER = "(?:company|corporate|corp|firm|work|team|client|boss|manager|office|customer)"
_DONE = "(?:claimed|reimbursed|expensed|submitted)"
EXCLUSION = _compile_cue(rf"""
    {_NOT}(?:claim|expens|reimburs|includ|count|bother|submit|put|charg|ask)\w*
    {_NOT}(?:add|pay|spent|booked|bought)
    (?:not|\w+n't) (?:mine|my (?:expense|cost|money)|(?:a |for )?(?:work|business)|part of|on me)
    (?:ignore|skip|disregard|exclude|omit|scratch|scrap|strike|remove|forget|delete)(?! that\W*$)
    drop(?![ -]off); withdraw\w*; never ?mind; retract\w*; cancel (?:that|the)
    (?:leav|left|tak|cross|knock)\w* (?:\S+ ){{0,3}}(?:out|off)(?! for| to| of my)
    (?:personal|private)(?! card| visa| amex| credit| debit| account| master| car| hire| money)
    {_EMPLOYER}(?:'s)? (?:credit )?(?:card|amex|account|tab)(?! was| got| is| did| would| declined)
    (?:billed|charged|invoiced) (?:\w+ )?to (?:the )?(?:{_EMPLOYER}|us)
    already (?:been |got (?:\w+ )?)?(?:{_DONE}|back); {_DONE} (?:\w+ )?already
    refunded; comped; (?:was|were) (?:pre-?paid|free|covered|waived)
    (?:paid|covered|picked up|settled) (?:for )?by (?!me\b|card|cash|credit|debit|contactless)\w+
    (?:i'm|i'll|i will|i am) (?:pay|cover|eat|absorb|swallow)\w*
    my own (?:treat|expense|fault); my (?:own )?problem; (?:hers|his|theirs) to claim
    \w+'s (?:treat|card|amex|tab|shout)
    (?:his|her|their) (?:treat|own|card|claim|expenses); (?:him|her|them)sel(?:f|ves)
    that(?:'s|s| is| one's| \w+ is) on me; (?:is|was) on (?:him|her|them|the (?:client|house|host))
    (?:apart|aside) from; except; excluding; (?:just|only) for me; for my own use
    my (?:partner|wife|husband|spouse|boyfriend|girlfriend|kid|son|daughter|friend)'?s
""")
PAYER = re.compile(
    r"([^\W\d]+) "
    + _compile_cue(r"""
        paid; covered; took care of; is (?:paying|covering|claiming); will claim; treated; footed
        picked (?:that|it|this) up; picked up the (?:tab|bill|check); got (?:the bill|that)
    """).pattern
)

# Words that never name what was bought.
FILLER = re.compile(
    join_alternatives("""
    an?; the; i; i'm; i've; im; we; my; me; mine; our; it; it'?s; that; that'?s; this; those; these
    them; they; they're; is; was; were; be; been; are; am; of; for; on; at; in; to; from; with; by
    as; or; if; all; both; just; only; about; around; roughly; approx; totals?; altogether; costs?
    came; comes?; paid; pay; spen[dt]; g[eo]t; ha[ds]; have; bought; claim(?:ing|ed)?; reimburse
    please; pl[sz]; thanks; thx; ty; hi; hey; hello; amount; price; bill; receipts?; tickets?; fee
    charged?; another; other; more; one; each; per; a?piece; x; back; t?here; home; out; own; pocket
    card; myself; not?; yes; ok; hmm; um; er; oh; so; like; need; can; could; you; which; what; same
    day; again; too; also; now; after; tax; tip; incl(?:uding)?; vat; let; check(?:ed)?; put; up
    read; says?; said; sorry; actually; wait; correct(?:ion)?; edit; update; meant?; w?h?oops; typo
    mistake; bad; make; should; exact(?:ly)?; precise; shows; rather; scratch; wrong; misread; hang
    hold; nope; ugh; turns; fact; really; change; final; ended; figure; sum; cash; dated; return
    unit; qty; sale; discount; nightly; already; personally
    """)
)
