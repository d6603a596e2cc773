"""Removal of the credentials and prompts that a server echoes, before anything is stored."""

import base64
import html
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl, quote, quote_plus, unquote, urlsplit

from agentlab.models.address import Address
from agentlab.models.messages import get_message_text
from agentlab.trace import Message

_MIN_SECRET_LENGTH = 8
_MIN_QUOTE_LENGTH = 16
_MAX_ERROR_LENGTH = 400
_CREDENTIAL_NAME = re.compile(r"(?i)auth|key|token|secret|passw|cookie|credential|^sig|^code$")
_RANDOM_TOKEN = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+=.~-]{20,}")
# Keys for servers that need none. Redacting these would corrupt replies that use the same words.
_PLACEHOLDER = re.compile(r"(?i)[a-z]{,12}|\d{,10}|lm.studio|(sk.)?not?.(key.)?(needed|required)")


class Redactor:
    """Replaces the credentials of `address` and `proxy_url` with "[key]"."""

    def __init__(self, address: Address, proxy_url: str | None = None) -> None:
        credentials = set(filter(None, _iter_credentials(address, proxy_url)))
        self._reply_secrets = _encode_secrets(
            secret
            for secret in credentials
            if len(secret) >= _MIN_SECRET_LENGTH and not _PLACEHOLDER.fullmatch(secret)
        )
        error_secrets = _encode_secrets(credentials | set(filter(None, address.headers.values())))
        patterns = []
        for secret in error_secrets:
            # A short key, such as "x", also occurs inside ordinary words.
            boundary = "" if len(secret) >= _MIN_SECRET_LENGTH else r"\b"
            patterns.append(boundary + re.escape(secret) + boundary)
        partly_masked_key = r"(?<!\S)\S*\*{3,}\S*"
        self._error_pattern = re.compile("|".join([*patterns, partly_masked_key]), re.IGNORECASE)

    def redact_error(self, text: str, messages: list[Message]) -> str:
        """Return the start of `text`, without credentials or quotations from `messages`."""
        return redact_prompt(self._error_pattern.sub("[key]", text), messages)

    def redact_choice(self, choice: dict[str, Any]) -> dict[str, Any]:
        """Return the successful reply `choice`, without credentials."""
        if not self._reply_secrets:
            return choice
        serialized = repr(choice)
        if not any(secret in serialized for secret in self._reply_secrets):
            return choice
        # The tokens in `logprobs` would spell out the secret.
        return {
            name: self._redact_value(item) for name, item in choice.items() if name != "logprobs"
        }

    def _redact_value(self, value: Any) -> Any:
        if isinstance(value, str):
            for secret in self._reply_secrets:
                value = value.replace(secret, "[key]")
        elif isinstance(value, list):
            return [self._redact_value(item) for item in value]
        elif isinstance(value, dict):
            return {
                self._redact_value(key): self._redact_value(item) for key, item in value.items()
            }
        return value


def redact_prompt(text: str, messages: list[Message]) -> str:
    """Return the start of `text`, with "[prompt]" for each quotation from `messages`."""
    text = text[:_MAX_ERROR_LENGTH]
    prompt_text = "\0".join(map(get_message_text, messages))
    characters = list(text)
    for start in range(len(text) - _MIN_QUOTE_LENGTH + 1):
        end = start + _MIN_QUOTE_LENGTH
        if text[start:end] in prompt_text:
            characters[start:end] = "\0" * _MIN_QUOTE_LENGTH
    return re.sub("\0+", "[prompt]", "".join(characters))


def _iter_credentials(address: Address, proxy_url: str | None) -> Iterator[str]:
    yield address.key
    named_values = list(address.headers.items())
    for url in filter(None, (address.url, proxy_url)):
        parts = urlsplit(url)
        named_values += parse_qsl(parts.query) + parse_qsl(parts.query.replace("+", "%2B"))
        if parts.username or parts.password:
            username = unquote(parts.username or "")
            password = unquote(parts.password or "")
            yield password or username
            yield f"{username}:{password}"
            named_values.append(("", username))
    for name, value in named_values:
        if not (_CREDENTIAL_NAME.search(name) or _RANDOM_TOKEN.fullmatch(value)):
            continue
        scheme, _, token = value.strip().rpartition(" ")
        yield value
        yield token
        if scheme.lower() == "basic":
            with suppress(ValueError):
                yield base64.b64decode(token).decode().partition(":")[2]
        if name.lower() == "cookie":
            yield from re.findall(r"=([^;]{8,})", value)


def _encode_secrets(secrets: Iterable[str]) -> list[str]:
    """Return `secrets` with their URL, JSON, HTML, hex and Base64 encodings, longest first."""
    forms = set()
    for secret in secrets:
        forms.add(secret)
        if len(secret) < _MIN_SECRET_LENGTH:
            continue
        data = secret.encode(errors="replace")
        escaped = json.dumps(secret)[1:-1]
        forms |= {escaped, escaped.replace("/", r"\/"), html.escape(secret), data.hex()}
        for quoted in (quote(data), quote(data, safe=""), quote_plus(data)):
            forms |= {quoted, re.sub("%..", lambda escape: escape[0].lower(), quoted)}
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            forms.add(encode(data).decode())
            # Inside a longer encoded text, the secret has one of three byte alignments.
            for offset in range(3):
                aligned = data[offset : offset + (len(data) - offset) // 3 * 3]
                forms.add(encode(aligned).decode())
    return sorted(forms, key=len, reverse=True)
