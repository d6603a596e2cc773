"""The explanation of why a model call has no recorded reply."""

from collections.abc import Container

from agentlab.replay.interface import Request
from agentlab.replay.recording import Recording, Row, RowKey


def explain_model_miss(request: Request, recording: Recording, used_keys: Container[RowKey]) -> str:
    """Return how `request` differs from the most similar call of its trial in `recording`.

    The calls in `used_keys` have been replayed already, and are not candidates.
    """
    rows = [row for row in recording.rows.values() if row.key[:2] == request.key[:2]]
    calls = {row.request: row for row in rows if row.kind == "model"}
    if not calls:
        return "the recording holds no call of this trial"
    if request.content in calls:
        if calls[request.content].source not in ("", request.source):
            return "this request was recorded from another base_url"
        return "this request is made more often than it was recorded"

    candidates = [_collect_messages(r, calls) for r in calls.values() if r.key not in used_keys]
    if not candidates:
        return "the recorded trial ended before this call"
    nearest = max(candidates, key=lambda other: _measure_similarity(request.messages, other))
    for index, message in enumerate(request.span.messages):
        if request.messages[index : index + 1] != nearest[index : index + 1]:
            text = str(message.get("content"))
            return f"message {index + 1} ({message.get('role')}) changed, to {text[:200]!r}"
    if len(nearest) > len(request.messages):
        return f"message {len(request.messages) + 1} was removed"
    return "the messages are the same, so a setting, the schema or the tools changed"


def _collect_messages(row: Row | None, calls: dict[str, Row]) -> list[str]:
    """Return the message digests of `row`, including those of the `calls` that it extends."""
    digests: list[str] = []
    while row:
        digests = row.messages + digests
        row = calls.get(row.extends or "")
    return digests


def _measure_similarity(first: list[str], second: list[str]) -> tuple[int, int]:
    match_count = sum(a == b for a, b in zip(first, second, strict=False))
    return match_count, -abs(len(first) - len(second))
