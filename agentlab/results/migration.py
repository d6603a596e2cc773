"""Upgrading format 1 results, which scored infrastructure failures as failures of the design."""

import re

from agentlab.results.data import Trial
from agentlab.statuses import INFRASTRUCTURE
from agentlab.trace import Span

# Format 1 has no field for either cause, so they are read from its fixed message prefixes.
_REJECTED_REQUEST = re.compile(r"HTTP (400|413|422):")
_GRADER_ERROR_PREFIX = "grader error: "


def migrate_trial(trial: Trial, endings: list[str]) -> None:
    """Give `trial` its format 2 statuses, and exclude it if the infrastructure failed.

    Args:
        trial: A trial from a format 1 file. It is modified in place.
        endings: The statuses that can pass its case.
    """
    if trial.passed is None:
        return
    failed: list[Span] = []
    for call in trial.trace.calls:
        if call.status == "timeout":
            call.status = "endpoint_timeout"
        call.status = _migrate_status(call.status, call.error)
        if call.status in INFRASTRUCTURE:
            failed.append(call)
        elif call.status == "ok":
            failed = [other for other in failed if other.messages != call.messages]
    trial.status = _migrate_status(trial.status, trial.error)
    if failed:
        trial.status = failed[0].status
        trial.error = failed[0].error
    elif trial.status in endings and (trial.reason or "").startswith(_GRADER_ERROR_PREFIX):
        trial.status = "grader_error"
    if trial.status in INFRASTRUCTURE:
        trial.passed = None
        trial.score = None


def _migrate_status(status: str, error: str | None) -> str:
    if status == "endpoint_error" and _REJECTED_REQUEST.search(error or ""):
        return "bad_request"
    return status
