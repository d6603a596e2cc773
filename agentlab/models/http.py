"""One model call over HTTP: its deadline, retries and adaptation to the server."""

import asyncio
import random
import ssl
import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import pydantic_core
import truststore

from agentlab.errors import ModelUnavailable, TrialError
from agentlab.models import failures, reply_validation
from agentlab.models.address import Address
from agentlab.models.failures import FailureKind, ProviderError
from agentlab.models.negotiation import AdaptationCache, infer_adaptation
from agentlab.models.rate_limit import RateLimiter
from agentlab.models.redaction import Redactor, redact_prompt
from agentlab.models.request_adapter import Adaptation, AdaptedRequest
from agentlab.models.usage import estimate_tokens
from agentlab.plain import to_json
from agentlab.trace import Span, Usage

MAX_RETRY_DELAY = 120.0
_MAX_BACKOFF = 30.0
_MAX_ADAPTATIONS = 12


class RetryableError(Exception):
    """`error` is raised if no retry remains. `delay` is the server's requested wait in seconds."""

    def __init__(self, error: Exception, delay: float | None = None) -> None:
        self.error = error
        self.delay = delay


class UnsupportedFeatureError(Exception):
    """The server rejected a request that it may accept with `adaptation`."""

    def __init__(self, error: Exception, adaptation: Adaptation) -> None:
        self.error = error
        self.adaptation = adaptation


class Endpoint:
    """The connection pool for `address`.

    `timeout` is the deadline of one attempt in seconds, and `retries` is the maximum number of
    additional attempts. Each attempt waits for `rate_limiter`.
    """

    def __init__(
        self, address: Address, timeout: float, retries: int, rate_limiter: RateLimiter
    ) -> None:
        self._address = address
        self._timeout = timeout
        self._retries = retries
        self._rate_limiter = rate_limiter
        self._adaptations = AdaptationCache(address.preset)
        self._has_connected = False
        self._successful_paths: set[str] = set()
        self._urls = {path: address.build_url(path) for path in ("/chat/completions", "/responses")}
        headers = {"content-type": "application/json"}
        if not urlsplit(address.url).username:
            headers["authorization"] = f"Bearer {address.key or 'none'}"
        headers |= {name.lower(): value for name, value in address.headers.items()}
        if not all(text.isascii() and text.isprintable() for text in headers.values()):
            raise ModelUnavailable("api_key or headers contains a non-ASCII or control character.")
        self._proxy = _get_proxy_url(address)
        self._redactor = Redactor(address, self._proxy)
        self._session = aiohttp.ClientSession(
            headers=headers,
            connector=aiohttp.TCPConnector(
                limit=0, ssl=truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            ),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=10.0),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        weakref.finalize(self, _close_session, self._session)  # A standalone Run is never closed.

    async def close(self) -> None:
        """Close all connections."""
        await self._session.close()

    async def send_request(
        self,
        request: dict[str, Any],
        span: Span,
        queueing: Callable[[], AbstractContextManager[None]],
        before_send: Callable[[], object] | None = None,
    ) -> dict[str, Any]:
        """Send `request`, with retries, and return the reply's first choice.

        See `Model.call` for `span`, `queueing` and `before_send`.
        """
        adaptation = self._adaptations.get_initial_adaptation(request)
        adaptation_count = 0
        delay = 0.0
        span.sent = False
        while True:
            reserved_tokens = 0
            if delay or self._rate_limiter.is_active:
                reserved_tokens = estimate_tokens(request["messages"])
                with queueing():
                    await asyncio.sleep(delay)
                    await self._rate_limiter.wait_for_capacity(reserved_tokens)
            if before_send:
                before_send()
            adapted = AdaptedRequest(request, self._adaptations.preset, adaptation)
            may_be_billed = span.sent
            span.sent = True
            started = time.monotonic()
            try:
                choice = await self._attempt_request(adapted, span, reserved_tokens)
            except UnsupportedFeatureError as rejection:
                adaptation_count += 1
                if adaptation_count > _MAX_ADAPTATIONS:
                    raise rejection.error from None
                adaptation = rejection.adaptation
                delay = 0.0
            except RetryableError as failure:
                backoff = min(0.25 * 2**span.retries * random.uniform(1, 1.25), _MAX_BACKOFF)
                delay = backoff if failure.delay is None else failure.delay
                if span.retries >= self._retries or delay > MAX_RETRY_DELAY:
                    raise failure.error from None
                span.retries += 1
                # The server may have finished a request that timed out.
                may_be_billed |= getattr(failure.error, "status", None) == "endpoint_timeout"
            else:
                self._adaptations.save_adaptation(request, adaptation)
                if not (extended := adapted.extend_for_reasoning(choice, span.usage)):
                    return adapted.restore_choice(choice, span.usage)
                adaptation = extended
                delay = 0.0
                continue
            span.waited += time.monotonic() - started
            span.sent = may_be_billed

    async def _attempt_request(
        self, adapted: AdaptedRequest, span: Span, reserved_tokens: int
    ) -> dict[str, Any]:
        response, body = await self._post_request(adapted)
        self._has_connected = True
        if response.status >= 300:
            reply = reply_validation.ParsedReply(failures.parse_json_object(body))
        else:
            reply = reply_validation.parse_reply(
                body, response.content_type, adapted.path == "/responses"
            )
        if usage := reply.usage:
            span.usage = _add_usage(span.usage, usage)
            self._rate_limiter.adjust_token_count(usage.input + usage.output - reserved_tokens)
        if reply.choice:
            self._successful_paths.add(adapted.path)
            return self._redactor.redact_choice(reply.choice)
        error = failures.parse_error(response.status, response.headers, reply.fields, body)
        is_web_page = response.status < 300 and response.content_type == "text/html"
        raise self._convert_error(error, adapted, bool(usage), is_web_page)

    async def _post_request(self, adapted: AdaptedRequest) -> tuple[aiohttp.ClientResponse, bytes]:
        host = self._address.host
        try:
            async with (
                asyncio.timeout(self._timeout),
                self._session.post(
                    self._urls[adapted.path],
                    data=_encode_body(adapted.body),
                    proxy=self._proxy,
                    allow_redirects=not self._address.headers,  # They would be forwarded.
                ) as response,
            ):
                return response, await response.read()
        except (
            aiohttp.ClientConnectorError,
            aiohttp.ConnectionTimeoutError,
            aiohttp.ClientHttpProxyError,
            aiohttp.InvalidURL,
            aiohttp.NonHttpUrlClientError,
        ) as error:
            cause = getattr(error, "strerror", None) or type(error).__name__
            hint = "the proxy variables" if self._proxy else "that the server is running"
            message = f"Cannot reach {host}: {cause}. Check base_url and {hint}."
            if not self._has_connected:
                raise ModelUnavailable(message) from None
        except TimeoutError:
            message = f"No reply within {self._timeout:g} s."
            timeout_error = TrialError("endpoint_timeout", message, {"type": "timeout"})
            raise RetryableError(timeout_error) from None
        except aiohttp.ClientError:
            message = "The connection was lost."
        raise RetryableError(TrialError("endpoint_error", message, {"type": "connection_error"}))

    def _convert_error(
        self, error: ProviderError, adapted: AdaptedRequest, is_billed: bool, is_web_page: bool
    ) -> Exception:
        """Return the exception for a response with no usable choice."""
        has_succeeded = adapted.path in self._successful_paths
        messages = adapted.request["messages"]
        # A quoted prompt, which may mention an API key or a model, is no evidence of the cause.
        unquoted = replace(error, message=redact_prompt(error.message, messages))
        kind = failures.classify_error(unquoted, has_succeeded)
        prefix = "The reply holds no message"
        if error.http_status >= 300:
            prefix = f"HTTP {error.http_status}"
        text = self._redactor.redact_error(error.message, messages)
        message = f"{prefix}: {text}"
        details: dict[str, Any] = {"http_status": error.http_status}
        for name in ("code", "type", "param"):
            if isinstance(value := getattr(error, name), str):
                details[name] = self._redactor.redact_error(value, [])
            elif value is not None:
                details[name] = value

        failure: Exception
        if kind in failures.TRIAL_STATUSES:
            failure = TrialError(failures.TRIAL_STATUSES[kind], message, details)
        else:
            failure = self._describe_misconfiguration(kind, message, adapted)
        if not is_billed and (adaptation := infer_adaptation(error, kind, adapted)):
            return UnsupportedFeatureError(failure, adaptation)
        if kind is not FailureKind.TRANSIENT:
            return failure
        if is_billed:  # The run repeats it, so that each billed request has a span of its own.
            return TrialError("empty_reply", message, details)
        if is_web_page and not has_succeeded:
            message = "the response is an HTML page"
            failure = self._describe_misconfiguration(FailureKind.WRONG_PATH, message, adapted)
        if error.http_status == 429 and 0 < (error.retry_delay or 0) <= MAX_RETRY_DELAY:
            self._rate_limiter.pause_requests(error.retry_delay or 0)
        return RetryableError(failure, error.retry_delay)

    def _describe_misconfiguration(
        self, kind: FailureKind, message: str, adapted: AdaptedRequest
    ) -> ModelUnavailable:
        address = self._address
        if kind is FailureKind.AUTHENTICATION:
            problem = "refused access"
            has_key = address.key or address.headers
            fix = "Check the API key." if has_key else "It needs a key: pass api_key=."
        elif kind is FailureKind.BILLING:
            problem = "reports no remaining credit or quota"
            fix = "Add credit or raise the account's limit, then run again."
        elif kind is FailureKind.UNKNOWN_MODEL:
            problem = f"does not serve the model {adapted.request['model']!r}"
            fix = "Check the model name."
        elif kind is FailureKind.PROXY:
            problem = "is behind a proxy that requires authentication"
            fix = "Check the credentials in HTTP_PROXY and HTTPS_PROXY."
        else:
            problem = f"does not serve {adapted.path} at this base_url"
            base_url = self._redactor.redact_error(address.copy_without_secrets().url, [])
            if not base_url.endswith("/v1") and not address.preset.matches_host(address.host):
                fix = f'Try base_url="{base_url}/v1".'
            elif adapted.path == "/responses":
                fix = 'Check base_url, or pass api="chat".'
            else:
                fix = "Check base_url and the model name."
        summary = " ".join(message.split())[:250]
        return ModelUnavailable(f"{address.host} {problem} ({summary}). {fix}")


def _get_proxy_url(address: Address) -> str | None:
    parts = urlsplit(address.url)
    if parts.hostname in ("127.0.0.1", "localhost", "::1") or proxy_bypass(address.host):
        return None
    proxies = getproxies()
    proxy_url = proxies.get(parts.scheme) or proxies.get("all")
    if not proxy_url:
        return None
    scheme, separator, _ = proxy_url.partition("://")
    if not separator:
        return f"http://{proxy_url}"
    if scheme.lower() not in ("http", "https"):
        raise ModelUnavailable(
            f"A {scheme} proxy is not supported. Set {parts.scheme.upper()}_PROXY to an HTTP "
            f"proxy, or add {parts.hostname} to NO_PROXY."
        )
    return proxy_url


def _add_usage(previous: Usage | None, latest: Usage) -> Usage:
    if previous is None:
        return latest
    totals: dict[str, Any] = {}
    for name in ("input", "output", "cached", "cache_write", "reasoning", "cost"):
        values = [getattr(usage, name) for usage in (previous, latest)]
        if values != [None, None]:
            totals[name] = sum(filter(None, values))
    return replace(latest, **totals)


def _encode_body(body: dict[str, Any]) -> bytes:
    try:
        return pydantic_core.to_json(body)  # Several times faster on a long history.
    except ValueError:  # An unpaired surrogate, or an unsupported type.
        return to_json(body).encode()


def _close_session(session: aiohttp.ClientSession) -> None:
    """Close `session` from a finalizer, which cannot await.

    `close()` closes the sockets before its first suspension, and then only waits for them.
    """
    close_coroutine = session.close()
    with suppress(StopIteration, RuntimeError):
        close_coroutine.send(None)
    close_coroutine.close()
    session.detach()
