"""Calculation of cost from token usage. Only usage is stored, so results can be repriced."""

import re
from datetime import UTC, datetime
from functools import lru_cache

from pydantic import BaseModel, ConfigDict, NonNegativeFloat

from agentlab.trace import Usage

_OPENAI_MODEL_NAME = re.compile(
    r"(ft:)?(gpt|chatgpt|chat-latest|codex|o\d|computer-use-preview|(text-)?(ada|babbage|curie|davinci))"
)


class Price(BaseModel):
    """US dollars per million tokens. Cache reads and writes default to the input rate."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    input: NonNegativeFloat
    output: NonNegativeFloat
    cached: NonNegativeFloat | None = None
    cache_write: NonNegativeFloat | None = None

    def __str__(self) -> str:
        return f"${self.input:g} in and ${self.output:g} out per million tokens"

    def calculate_cost(self, usage: Usage, at: datetime | None) -> float:
        """Return the US dollars for `usage`. The call time `at` does not affect a fixed price."""
        read_tokens = usage.cached or 0
        write_tokens = usage.cache_write or 0
        read_rate = self.input if self.cached is None else self.cached
        write_rate = self.input if self.cache_write is None else self.cache_write
        return (
            (usage.input - read_tokens - write_tokens) * self.input
            + read_tokens * read_rate
            + write_tokens * write_rate
            + usage.output * self.output
        ) / 1e6


class ListedPrice(BaseModel):
    """A hosted model's entry in genai-prices."""

    model_config = ConfigDict(frozen=True)

    provider: str
    model: str
    borrowed: bool  # True if another server handled the calls, so this price was not billed.

    def __str__(self) -> str:
        return self.model

    def calculate_cost(self, usage: Usage, at: datetime | None) -> float:
        """Return the US dollars for `usage` at time `at`, which defaults to now."""
        # Some prices change with the hour of the day.
        minute = (at or datetime.now(UTC)).replace(second=0, microsecond=0)
        return _calculate_listed_cost(self.provider, self.model, usage, minute)


Pricing = Price | ListedPrice


def accepts_reported_cost(pricing: Pricing | None) -> bool:
    """Return whether `Usage.cost` overrides `pricing`. It never overrides a chosen price."""
    return pricing is None or (isinstance(pricing, ListedPrice) and not pricing.borrowed)


def calculate_cost(pricing: Pricing | None, usage: Usage, at: datetime | None) -> float | None:
    """Return the US dollars for `usage` under `pricing` at time `at`, or None if unknown."""
    if usage.cost is not None and accepts_reported_cost(pricing):
        return usage.cost
    return pricing.calculate_cost(usage, at) if pricing else None


@lru_cache(maxsize=65_536)
def _calculate_listed_cost(provider: str, model: str, usage: Usage, at: datetime) -> float:
    import genai_prices

    tokens = genai_prices.Usage(
        input_tokens=usage.input,
        output_tokens=usage.output,
        cache_read_tokens=usage.cached or 0,
        cache_write_tokens=usage.cache_write or 0,
        output_reasoning_tokens=min(usage.reasoning or 0, usage.output),
    )
    price = genai_prices.calc_price(
        tokens,
        model,
        provider_id=provider,
        genai_request_timestamp=at,
        price_context={"service_tier": usage.service_tier} if usage.service_tier else None,
    )
    return float(price.total_price)


def resolve_pricing(price: Price | str) -> Pricing:
    """Return `price` if it is a `Price`, or the list price of "model" or "provider:model"."""
    if isinstance(price, Price):
        return price
    if not isinstance(price, str):
        raise TypeError(f"A price is a Price or a hosted model's name, not {price!r}.")
    provider, _, model = price.partition(":")
    listed = _find_listed_price(model, provider=provider) if model else _find_listed_price(price)
    if listed is None:
        raise ValueError(
            f"genai-prices has no price for {price!r} per input and output token. "
            'Name it as "provider:model", or give Price(input=..., output=...).'
        )
    return listed


def find_billed_price(model: str, url: str) -> ListedPrice | None:
    """Return the list price that the server at `url` bills for `model`, or None if unknown."""
    if listed := _find_listed_price(model, url=url):
        return listed
    # A gateway bills OpenAI's proprietary models, but open-weight models may be self-hosted.
    name = model.lower()
    # genai-prices also matches substrings, such as "moderation" in a self-hosted model's name.
    if "oss" in name or not _OPENAI_MODEL_NAME.match(name):
        return None
    return _find_listed_price(model, provider="openai")


def _find_listed_price(
    model: str, provider: str | None = None, url: str | None = None
) -> ListedPrice | None:
    from genai_prices.data_snapshot import get_snapshot

    try:
        provider_entry, _ = get_snapshot().find_provider_model(model, None, provider, url)
    except LookupError:
        return None
    listed = ListedPrice(provider=provider_entry.id, model=model, borrowed=url is None)
    # The first calculation is slow, so this also keeps it out of any trial.
    has_output_rate = listed.calculate_cost(Usage(1, 1_000), None) > listed.calculate_cost(
        Usage(1, 0), None
    )
    # Audio, embedding and moderation entries have no output rate, and would price a chat at $0.
    return listed if has_output_rate or model.lower().endswith("free") else None
