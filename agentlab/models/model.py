"""A model: a name, an endpoint, a price and the settings sent with every request."""

import asyncio
import copy
import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, get_args

from agentlab import threads
from agentlab.errors import ModelUnavailable
from agentlab.models import local
from agentlab.models.address import resolve_address
from agentlab.models.presets import Api, TypedOutput
from agentlab.models.pricing import Price, Pricing, find_billed_price, resolve_pricing
from agentlab.models.rate_limit import RateLimiter
from agentlab.trace import Span

if TYPE_CHECKING:
    from agentlab.models.http import Endpoint

_CREDENTIAL_SETTINGS = {"extra_headers", "default_headers", "headers", "extra_query", "api_key"}


class Model:
    """`Model("local")`, or a model behind any OpenAI-compatible endpoint.

    Args:
        name: The endpoint's name for the model. With no `base_url`, "local", "local:360M",
            "local:135M" and the path of a GGUF file run on this machine.
        base_url: Defaults to the preset's address, or to `OPENAI_BASE_URL`, then to OpenAI.
        api_key: Defaults to the provider's variable, which is sent to no other address.
        preset: The kind of server, such as "ollama". A provider's own address implies it.
        api: "chat" or "responses". By default, Responses is used only where it must be.
        headers: Additional HTTP headers. Like the key, they are never stored or shown.
        requests_per_minute: A limit that all callers of this model share.
        tokens_per_minute: A shared limit on input and output tokens.
        price: A `Price`, or the hosted model to price this one as.
        timeout: The deadline for one request, in seconds.
        retries: Further attempts after a rate limit, a server error, a timeout or a lost
            connection.
        native_tools: Whether `react` uses the API's tool calls or schema-constrained actions.
        typed_output: How to ask for JSON: by its schema, by JSON mode, or in the prompt alone.
        context_tokens: The context window size, from which memories derive their limits.
        settings: Request fields, such as `temperature`. Nothing else is sent.
    """

    def __init__(
        self,
        name: str,
        base_url: str | None = None,
        api_key: str | None = None,
        *,
        preset: str | None = None,
        api: Api | None = None,
        headers: dict[str, str] | None = None,
        requests_per_minute: float | None = None,
        tokens_per_minute: float | None = None,
        price: Price | str | None = None,
        timeout: float | None = None,
        retries: int = 4,
        native_tools: bool | None = None,
        typed_output: TypedOutput | None = None,
        context_tokens: int = 8192,
        **settings: Any,
    ) -> None:
        if api not in (None, *get_args(Api)):
            raise ValueError(f'api is "chat" or "responses", not {api!r}.')
        if typed_output not in (None, *get_args(TypedOutput)):
            raise ValueError(f'typed_output is "schema", "json" or "prompt", not {typed_output!r}.')
        self.weights = local.find_weights(name) if base_url is None and preset is None else None
        self.name = self.weights.name if self.weights else name
        self.timeout = timeout or (600.0 if self.weights else 120.0)
        self.retries = retries
        self.context_tokens = context_tokens
        self.native_tools = self.weights is None if native_tools is None else native_tools
        self.typed_output = typed_output or "schema"
        self.rate_limiter = RateLimiter(requests_per_minute, tokens_per_minute)
        preset_overrides = {"api": api, "typed_output": typed_output, "native_tools": native_tools}
        self.explicit_options: dict[str, Any] = {
            option: value for option, value in preset_overrides.items() if value is not None
        }
        if api == "chat":
            self.explicit_options["responses"] = False
        self.settings = validate_request_fields(settings)
        self.price = None if price is None else resolve_pricing(price)
        self._address = (
            None if self.weights else resolve_address(base_url, api_key, preset, headers)
        )
        self._endpoint_tasks: dict[asyncio.AbstractEventLoop, asyncio.Task[Endpoint]] = {}
        self._context_count = 0

    def __repr__(self) -> str:
        return f"Model({self.name!r}, at {self.host})"

    def apply_overrides(
        self, name: str | None, base_url: str | None, api_key: str | None, preset: str | None = None
    ) -> "Model":
        """Return a model with the command line's `name`, `base_url`, `api_key` and `preset`."""
        if name and (name != self.name or self.weights):
            other = Model(name, base_url, api_key, preset=preset)
            if self._address and other._address and not (base_url or preset):
                # A new model name must not redirect the cases to another server.
                other._address = replace(self._address, key=api_key or self._address.key)
                other.rate_limiter = self.rate_limiter
            # Settings are model-specific: some hosted models reject even `temperature`.
            if (other.weights and self.weights) or other.name == self.name:
                other.settings = self.settings
            return other
        other = self.copy_with_api(self.explicit_options.get("api"))
        if self._address and (base_url or preset):
            other._address = resolve_address(base_url, api_key, preset)
            vars(other).pop("billed_pricing", None)
        elif self._address and api_key:
            other._address = replace(self._address, key=api_key)
        return other

    def copy_with_api(self, api: Api | None) -> "Model":
        """Return a copy that has its own connections and uses `api`, unless that is None."""
        other = copy.copy(self)
        other._endpoint_tasks = {}
        other._context_count = 0
        other.explicit_options = self.explicit_options | ({"api": api} if api else {})
        return other

    def copy_without_secrets(self) -> "Model":
        """Return a copy without credentials or rate limits, to send to another process."""
        other = self.copy_with_api(None)
        other._address = self._address and self._address.copy_without_secrets()
        other.rate_limiter = RateLimiter(None, None)
        return other

    @property
    def host(self) -> str:
        """The server's host and port, for display."""
        return self._address.host if self._address else "this machine"

    @property
    def origin(self) -> str:
        """The base URL or the weights, which distinguish models with the same name."""
        return self._address.url if self._address else str(self.weights)

    def is_interchangeable(self, other: "Model") -> bool:
        """Return whether `other` has the same endpoint, request options and price."""
        attribute_names = (
            "name",
            "weights",
            "_address",
            "explicit_options",
            "timeout",
            "retries",
            "price",
        )
        return all(
            getattr(self, attribute_name) == getattr(other, attribute_name)
            for attribute_name in attribute_names
        )

    @cached_property
    def billed_pricing(self) -> Pricing | None:
        """The price that the provider bills, or None if it is unknown."""
        if isinstance(self.price, Price):
            return self.price
        return find_billed_price(self.name, self._address.url) if self._address else None

    @property
    def pricing(self) -> Pricing | None:
        """The price that results show."""
        return self.price or self.billed_pricing

    @property
    def is_connected(self) -> bool:
        """Whether the endpoint for the running event loop has been opened."""
        endpoint_task = self._endpoint_tasks.get(asyncio.get_running_loop())
        return bool(endpoint_task and endpoint_task.done())

    async def get_endpoint(self) -> "Endpoint":
        """Return the endpoint for the running event loop.

        It is opened on first use, so that a replay needs no key, download or server.
        """
        loop = asyncio.get_running_loop()
        if loop not in self._endpoint_tasks:
            self._endpoint_tasks = {loop: loop.create_task(self._open_endpoint())}
        endpoint_task = self._endpoint_tasks[loop]
        try:
            return (
                endpoint_task.result()
                if endpoint_task.done()
                else await asyncio.shield(endpoint_task)
            )
        except Exception:
            self._endpoint_tasks.pop(loop, None)
            raise

    async def call(
        self,
        request: dict[str, Any],
        span: Span,
        queueing: Callable[[], AbstractContextManager[None]],
        before_send: Callable[[], object] | None = None,
    ) -> dict[str, Any]:
        """Send `request`, and return the reply's first choice.

        Args:
            request: The request body, in Chat Completions format.
            span: Receives the usage, the retry count and, as `waited`, the failed attempts' time.
            queueing: Entered for each rate-limit wait and each backoff.
            before_send: Called immediately before each attempt. It may raise to prevent it.
        """
        endpoint = await self.get_endpoint()
        return await endpoint.send_request(request, span, queueing, before_send)

    async def _open_endpoint(self) -> "Endpoint":
        address = self._address or await threads.call_function(local.serve_weights, self.weights)
        preset = replace(address.preset, **self.explicit_options)
        if (
            preset.needs_key
            and preset.matches_host(address.host)
            and not (address.key or address.headers)
        ):
            raise ModelUnavailable(
                f"{self.name} needs a key: set {preset.key_variable} or pass api_key=. "
                'Model("local") needs none.'
            )
        await threads.call_function(importlib.import_module, "agentlab.models.http")
        from agentlab.models.http import Endpoint

        address = replace(address, preset=preset)
        return Endpoint(address, self.timeout, self.retries, self.rate_limiter)

    async def __aenter__(self) -> "Model":
        self._context_count += 1
        return self

    async def __aexit__(self, *_: object) -> None:
        """Close the connections when the last `async with` block on this model exits."""
        self._context_count -= 1
        endpoint_task = (
            None
            if self._context_count
            else self._endpoint_tasks.pop(asyncio.get_running_loop(), None)
        )
        if (
            endpoint_task
            and not endpoint_task.cancel()
            and not endpoint_task.cancelled()
            and not endpoint_task.exception()
        ):
            await endpoint_task.result().close()


def validate_request_fields(settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` as request fields, with `extra_body` merged in.

    Raises ValueError for a setting that may contain a credential, because traces store settings.
    """
    for name in settings.keys() & _CREDENTIAL_SETTINGS:
        raise ValueError(f"{name} is not a request field. Use Model(..., api_key=, headers=).")
    fields = settings | (settings.get("extra_body") or {})
    fields.pop("extra_body", None)
    return fields
