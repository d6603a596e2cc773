"""When a study ran, and on which version of its code and cases."""

import subprocess
from datetime import UTC, datetime
from typing import Any

from agentlab.plain import compute_digest
from agentlab.results.case_matching import get_case_digests
from agentlab.results.data import ResultsData

_GIT_TIMEOUT_SECONDS = 10


def get_provenance() -> dict[str, Any]:
    """Return the `Results` fields `created_at` and `git_commit` for a study that starts now."""
    return {"created_at": datetime.now(UTC), "git_commit": _read_git_commit()}


def _read_git_commit() -> str | None:
    """Return the hash of HEAD in the working directory, or None outside a git repository."""
    try:
        process = subprocess.run(
            ["git", "rev-parse", "--verify", "HEAD"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_GIT_TIMEOUT_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return process.stdout.decode().strip()


def digest_cases(results: ResultsData) -> str | None:
    """Return one digest of the content of all cases of `results`, in any order and with any ids."""
    digests = get_case_digests(results)
    return compute_digest(sorted(digests.values())) if digests else None
