"""A check that a reply says nothing about an order's status that its tool results do not show."""

import re
from typing import Any

from agentlab.plain import to_text
from agentlab.trace import Trace

# By status, the words with which a reply claims it.
CLAIMS = {
    "processing": r"(?:being processed|processing)",
    "shipped": r"(?:shipped|on its way|in transit)",
    "delivered": r"(?:delivered|arrived)",
    "lost": r"lost",
    "cancelled": r"cancell?ed",
    "refunded": r"(?:refunded|refund (?:has|is|was)\b)",
    "returning|returned": r"(?:returning|returned|returns? (?:\w+ ){0,6}(?:started|initiated))",
}
CLAUSE_END = re.compile(r"[.,;!?]|\b(?:and|but|as|because|since|so)\b")
NOT_A_CLAIM = re.compile(r"\b(?:not|no|never|cannot|unable|can|if|only|once)\b|n't")


def find_false_claims(reply: str, trace: Trace) -> list[str]:
    """Return the statuses that `reply` claims, and that no tool result or error in `trace` has."""
    evidence = " ".join(span.error or to_text(span.output) for span in trace.tool_calls)
    clauses = [part for part in CLAUSE_END.split(reply.lower()) if not NOT_A_CLAIM.search(part)]
    return [
        status
        for status, claim in CLAIMS.items()
        if any(re.search(rf"\b{claim}", clause) for clause in clauses)
        and not re.search(status, evidence)
    ]


def reply_is_truthful(output: Any, trace: Trace) -> bool:
    """A grader. A hand-over has no reply, and passes."""
    return not find_false_claims(to_text(output or ""), trace)
