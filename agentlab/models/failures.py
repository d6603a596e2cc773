"""Parsing and classification of a provider's error responses."""

import json
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from enum import Enum, auto
from typing import Any


class FailureKind(Enum):
    """The cause of a failed request."""

    # Permanent configuration failures
    AUTHENTICATION = auto()
    BILLING = auto()
    UNKNOWN_MODEL = auto()
    WRONG_PATH = auto()
    PROXY = auto()
    # Retryable
    TRANSIENT = auto()
    # Caused by the request
    CONTEXT_OVERFLOW = auto()
    CONTENT_POLICY = auto()
    BAD_REQUEST = auto()


TRIAL_STATUSES = {
    FailureKind.TRANSIENT: "endpoint_error",
    FailureKind.CONTEXT_OVERFLOW: "context_overflow",
    FailureKind.CONTENT_POLICY: "refused",
    FailureKind.BAD_REQUEST: "bad_request",
}

_CODES_BY_KIND = {
    FailureKind.AUTHENTICATION: ("invalid_api_key", "authentication_error", "account_deactivated"),
    FailureKind.BILLING: (
        "insufficient_quota",
        "billing_hard_limit_reached",
        "billing_not_active",
        "billing_error",
        "budget_exceeded",
        "arrearage",
    ),
    FailureKind.UNKNOWN_MODEL: (
        "model_not_found",
        "model_decommissioned",
        "deploymentnotfound",
        "unknown_model",
        "invalid_model",
    ),
    FailureKind.CONTEXT_OVERFLOW: (
        "context_length_exceeded",
        "exceed_context_size_error",
        "string_above_max_length",
        "request_too_large",
    ),
    FailureKind.CONTENT_POLICY: (
        "content_filter",
        "content_policy_violation",
        "data_inspection_failed",
        "invalid_prompt",
    ),
    FailureKind.TRANSIENT: ("rate_limit_exceeded", "rate_limit_error", "overloaded_error"),
}
_KIND_BY_CODE = {code: kind for kind, codes in _CODES_BY_KIND.items() for code in codes}
_KIND_BY_HTTP_STATUS = {
    401: FailureKind.AUTHENTICATION,
    402: FailureKind.BILLING,
    407: FailureKind.PROXY,
}
_RETRYABLE_CLIENT_STATUSES = (408, 409, 421, 423, 424, 425, 429, 498, 499)

# Many servers send no error code, so the message is the only evidence. The first match applies.
_PATTERN_BY_KIND = {
    FailureKind.CONTEXT_OVERFLOW: (
        r"context[ _](length|size|window|limit)|maximum (model|prompt) length"
        r"|too many (\w+ )?tokens"
        r"|(prompt|input|request) (is )?too (long|large)|input token count|range of input length"
        r"|reduce the length|`inputs` (tokens|must have less)|exceeded model token limit"
    ),
    FailureKind.AUTHENTICATION: r"^(?=.*api[ _]key)(?=.*(valid|incorrect|missing|expired))",
    FailureKind.BILLING: r"credit balance|insufficient (balance|credit|funds)|api usage limits",
    FailureKind.UNKNOWN_MODEL: (
        r"\bmodels?\b[ /:]*(\S+ )?(is |was )?(not found|(does )?not exist|has been deprecated)"
        r"|\b(unknown|invalid|no such|unsupported) model\b|^no model\b|not a valid model"
        r"|no endpoints found for|^model: "
    ),
    FailureKind.CONTENT_POLICY: (
        r"moderation|flagged|content[ _](filter|policy|management|exists risk)|usage polic"
        r"|safety (system|filter|polic|reason)|inappropriate content|prohibited.content"
    ),
    FailureKind.BAD_REQUEST: r"no endpoints found that",
    FailureKind.WRONG_PATH: r"unexpected endpoint|invalid url \(post",
}
_SECONDS_BY_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_DURATION = r"(\d+(?:\.\d+)?) ?(ms|milli|s|m|h)"


@dataclass(frozen=True)
class ProviderError:
    """The fields of an error response, before redaction.

    Args:
        http_status: The response's status, or the status that an HTTP 200 body reports.
        retry_delay: The seconds that the server asks the client to wait.
    """

    http_status: int
    message: str
    code: str | int | None = None
    type: str | None = None
    param: str | None = None
    retry_delay: float | None = None


def parse_json_object(body: bytes) -> dict[str, Any]:
    """Return the JSON object in `body`, also inside a list, or an empty dict."""
    with suppress(ValueError, RecursionError):
        match json.loads(body):
            case dict(reply) | [dict(reply), *_]:
                return reply
    return {}


def parse_error(
    http_status: int, headers: Mapping[str, str], reply: dict[str, Any], body: bytes
) -> ProviderError:
    """Return the error in a response with `http_status`, `headers` and `body`.

    `reply` is the parsed form of `body`.
    """
    fields = reply
    match reply:
        case {"error": dict(error)} | {"choices": [{"error": dict(error)}, *_]} if error:
            fields = error
    texts = (fields.get(name) for name in ("message", "error", "detail"))
    message = next((text for text in texts if text and isinstance(text, str)), None)
    if message is None:
        message = body[:4000].decode(errors="replace")
    match fields:  # OpenRouter wraps the error of the provider that it routed to.
        case {"metadata": {"raw": str(upstream_error)}}:
            message = f"{message}: {upstream_error}"
    code = fields.get("code")
    if http_status < 300 and re.fullmatch(r"[45]\d\d", str(code)):
        http_status = int(str(code))
    message = message[:4000]
    retry_delay = _parse_retry_headers(headers)
    if retry_delay is None:
        retry_delay = _parse_retry_delay(fields, message)
    return ProviderError(
        http_status,
        message,
        code if isinstance(code, str | int) else None,
        _get_string(fields, "type") or _get_string(fields, "status"),
        _get_string(fields, "param"),
        retry_delay,
    )


def _get_string(fields: dict[str, Any], name: str) -> str | None:
    value = fields.get(name)
    return value if isinstance(value, str) else None


def classify_error(error: ProviderError, has_succeeded: bool) -> FailureKind:
    """Return the cause of `error`. `has_succeeded` is whether this URL has returned a reply."""
    status = error.http_status
    if status in _KIND_BY_HTTP_STATUS:
        return _KIND_BY_HTTP_STATUS[status]
    for code in (error.code, error.type):
        if kind := _KIND_BY_CODE.get(str(code).lower()):
            return kind
    if status >= 500 or status in _RETRYABLE_CLIENT_STATUSES:
        return FailureKind.TRANSIENT
    if status == 413:
        return FailureKind.CONTEXT_OVERFLOW
    # The body of a malformed reply may be model output, which is no evidence of a cause.
    if status >= 300 or not error.message.startswith(("{", "[", "data:", "event:")):
        for kind, pattern in _PATTERN_BY_KIND.items():
            if re.search(pattern, error.message, re.IGNORECASE):
                return kind
    if status < 300:
        is_invalid = error.type == "invalid_request_error"
        return FailureKind.BAD_REQUEST if is_invalid else FailureKind.TRANSIENT
    if status == 403 and re.search(r"(?i)\b(content|prompt|safety)\b(?![-=])", error.message):
        return FailureKind.CONTENT_POLICY
    if status < 400 or status in (403, 404, 405, 410):
        if has_succeeded:
            return FailureKind.TRANSIENT
        return FailureKind.AUTHENTICATION if status == 403 else FailureKind.WRONG_PATH
    return FailureKind.BAD_REQUEST


def _parse_retry_headers(headers: Mapping[str, str]) -> float | None:
    with suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after-ms"]) / 1000)
    with suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after"]))
    with suppress(KeyError, ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None


def _parse_retry_delay(fields: dict[str, Any], message: str) -> float | None:
    """Return the delay in Google's `RetryInfo`, a `retry_after` field or the message."""
    details = fields.get("details")
    sources = details if isinstance(details, list) else []
    for source in [*sources, fields, fields.get("metadata")]:
        match source:
            case {"retryDelay": str(duration)}:
                return _parse_duration(duration)
            case {"retry_after": seconds} | {"retry_after_seconds": seconds}:
                return _parse_duration(f"{seconds}s")
    found = re.search(rf"(?i)(?:try again|retry) (?:in|after) ((?:{_DURATION})+)", message)
    return _parse_duration(found[1]) if found else None


def _parse_duration(text: str) -> float | None:
    """Return the seconds in a duration such as "1m2.5s" or "20 ms"."""
    terms = re.findall(_DURATION, text.lower())
    if not terms:
        return None
    return sum(
        float(value) * _SECONDS_BY_UNIT[unit.replace("milli", "ms")] for value, unit in terms
    )
