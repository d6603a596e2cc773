"""The status table: what each status of a span or a trial means.

Other modules use the sets and functions here, and define no status sets of their own.
"""

from dataclasses import dataclass
from typing import Literal

Category = Literal["design", "infrastructure", "stopped"]


@dataclass(frozen=True)
class StatusInfo:
    """The properties of one status.

    Args:
        category: Who determined the outcome. Only "design" is evidence about a variant.
        failure_kind: The group in `Results.failures`, if the status alone determines it.
        is_failure: Whether a step with this status failed.
        is_billable: Whether a provider may bill a model call that reported no usage.
        is_limit: Whether a `Budget` or a loop's own limit was reached.
        ends_run: Whether the status bypasses retries and fallbacks.
        tool_executed: Whether the function of a tool call with this status was executed.
    """

    category: Category = "design"
    failure_kind: str | None = None
    is_failure: bool = True
    is_billable: bool = False
    is_limit: bool = False
    ends_run: bool = False
    tool_executed: Literal["yes", "no", "unknown"] = "yes"


_LIMIT = StatusInfo(failure_kind="limit", is_limit=True)
_REJECTED_TOOL_CALL = StatusInfo(tool_executed="no")
_FAILED_TOOL_CALL = StatusInfo(tool_executed="unknown")

STATUSES: dict[str, StatusInfo] = {
    "ok": StatusInfo(is_failure=False, is_billable=True),
    "running": StatusInfo(is_failure=False, is_billable=True, tool_executed="unknown"),
    "cancelled": StatusInfo(is_billable=True, tool_executed="unknown"),
    "stopped": StatusInfo("stopped", is_failure=False),
    # Infrastructure failures
    "endpoint_error": StatusInfo("infrastructure", "endpoint error"),
    "endpoint_timeout": StatusInfo("infrastructure", "endpoint error", is_billable=True),
    "empty_reply": StatusInfo("infrastructure", "endpoint error"),
    "tool_unavailable": StatusInfo("infrastructure", "tool server error", tool_executed="unknown"),
    "grader_error": StatusInfo("infrastructure", "grader error"),
    "user_error": StatusInfo(
        "infrastructure", "simulated user error", ends_run=True, tool_executed="no"
    ),
    "loop_blocked": StatusInfo("infrastructure", "blocked event loop"),
    # Limits
    "timeout": _LIMIT,
    "step_limit": _LIMIT,
    "call_limit": _LIMIT,
    "token_limit": _LIMIT,
    "cost_limit": _LIMIT,
    "replan_limit": _LIMIT,
    # Requests and replies
    "bad_request": StatusInfo(failure_kind="rejected request"),
    "context_overflow": StatusInfo(failure_kind="context overflow"),
    "truncated": StatusInfo(failure_kind="truncated context"),
    "invalid_output": StatusInfo(failure_kind="invalid output"),
    "cut_off": StatusInfo(failure_kind="invalid output"),
    "bad_handoff": StatusInfo(failure_kind="invalid output"),
    "loop": StatusInfo(failure_kind="loop"),
    "ping_pong": StatusInfo(failure_kind="loop"),
    # Escalation to a person
    "handed_over": StatusInfo(is_failure=False, ends_run=True),
    "needs_input": StatusInfo(ends_run=True, tool_executed="no"),
    "bad_answer": StatusInfo(ends_run=True, tool_executed="no"),
    # Tool calls
    "unknown_tool": StatusInfo(failure_kind="wrong tool", tool_executed="no"),
    "bad_arguments": StatusInfo(failure_kind="bad arguments", tool_executed="no"),
    "proposed": StatusInfo(is_failure=False, tool_executed="no"),
    "not_approved": _REJECTED_TOOL_CALL,
    "repeated": _REJECTED_TOOL_CALL,
    "out_of_scope": _REJECTED_TOOL_CALL,
    "tool_error": _FAILED_TOOL_CALL,
    "tool_timeout": _FAILED_TOOL_CALL,
    "bad_result": _FAILED_TOOL_CALL,
    "in_doubt": _FAILED_TOOL_CALL,
}

_DESIGN_FAILURE = StatusInfo()


def get_status_info(status: str) -> StatusInfo:
    """Return the properties of `status`. An unlisted status is a failure of the design."""
    return STATUSES.get(status, _DESIGN_FAILURE)


INFRASTRUCTURE = frozenset(s for s, info in STATUSES.items() if info.category == "infrastructure")
NOT_FAILED = frozenset(s for s, info in STATUSES.items() if not info.is_failure)
BILLABLE = frozenset(s for s, info in STATUSES.items() if info.is_billable)
LIMITS = frozenset(s for s, info in STATUSES.items() if info.is_limit)
ENDS_RUN = frozenset(s for s, info in STATUSES.items() if info.ends_run)
NOT_EXECUTED = frozenset(s for s, info in STATUSES.items() if info.tool_executed == "no")
POSSIBLY_EXECUTED = frozenset(s for s, info in STATUSES.items() if info.tool_executed == "unknown")
MALFORMED_CALL = frozenset(s for s in NOT_EXECUTED if STATUSES[s].failure_kind)
# A step gave no answer, but has no bug, so a cascade continues with its next step.
NO_ANSWER = LIMITS | {
    "step_failed",
    "no_rule",
    "no_votes",
    "invalid_output",
    "cut_off",
    "refused",
    "empty_reply",
    "truncated",
}
