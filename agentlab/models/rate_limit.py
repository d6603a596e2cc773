"""A model's rate limit, which all of its callers share."""

import asyncio
from time import monotonic


class RateLimiter:
    """Enforces `requests_per_minute` and `tokens_per_minute`. None means no limit.

    Requests are spaced evenly, because providers also enforce per-minute limits per second.
    """

    def __init__(self, requests_per_minute: float | None, tokens_per_minute: float | None) -> None:
        for limit in (requests_per_minute, tokens_per_minute):
            if limit is not None and not limit > 0:
                raise ValueError(f"A rate limit must be above zero, not {limit!r}.")
        self._seconds_per_request = 60 / requests_per_minute if requests_per_minute else 0.0
        self._seconds_per_token = 60 / tokens_per_minute if tokens_per_minute else 0.0
        self._last_request_time = float("-inf")
        self._token_ready_time = float("-inf")
        self._paused_until = float("-inf")
        self._locks: dict[asyncio.AbstractEventLoop, asyncio.Lock] = {}

    @property
    def is_active(self) -> bool:
        """Whether a limit is configured or a pause is in effect."""
        return (
            bool(self._seconds_per_request or self._seconds_per_token)
            or monotonic() < self._paused_until
        )

    async def wait_for_capacity(self, token_count: int) -> None:
        """Wait until a request with an estimated `token_count` may be sent."""
        if (loop := asyncio.get_running_loop()) not in self._locks:
            self._locks = {loop: asyncio.Lock()}
        async with self._locks[loop]:
            while (delay := self._get_next_request_time() - monotonic()) > 0:
                await asyncio.sleep(delay)
            self._last_request_time = monotonic()
            self._token_ready_time = self._last_request_time + token_count * self._seconds_per_token

    def _get_next_request_time(self) -> float:
        return max(
            self._last_request_time + self._seconds_per_request,
            self._token_ready_time,
            self._paused_until,
        )

    def adjust_token_count(self, token_difference: int) -> None:
        """Account for `token_difference`: a call's reported tokens minus its estimate."""
        self._token_ready_time += token_difference * self._seconds_per_token

    def pause_requests(self, seconds: float) -> None:
        """Delay all callers for `seconds`, after one of them received Retry-After."""
        self._paused_until = max(self._paused_until, monotonic() + seconds)
