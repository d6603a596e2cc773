"""The state that the runs of one comparison share: its models, its spending and its end."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from agentlab.errors import ModelUnavailable, Outage, RecordingError, SpendingCapReached, TrialError
from agentlab.models.model import Model
from agentlab.models.pricing import calculate_cost
from agentlab.models.usage import estimate_tokens, get_counted_usage
from agentlab.run.budget import Spending
from agentlab.statuses import INFRASTRUCTURE
from agentlab.trace import Span, Usage

MAX_CONSECUTIVE_FAILURES = 10
_POLL_SECONDS = 0.01

ModelKey = tuple[str, str]


@dataclass
class Study:
    """The shared state of a comparison or job. `ended` resolves to its error, or to None."""

    spend: Spending
    ended: asyncio.Future[Exception | None]
    share: Callable[..., Awaitable[Any]] | None = None  # runs a setup once for all trials
    models: dict[str, Model] = field(default_factory=dict)  # those that `run.using` named
    _write_error: RecordingError | None = field(default=None, init=False)
    _active_calls: dict[int, Span] = field(default_factory=dict, init=False)
    _uncharged_calls: set[int] = field(default_factory=set, init=False)  # replied, by id
    _failure_counts: Counter[ModelKey] = field(default_factory=Counter, init=False)
    _live_models: set[ModelKey] = field(default_factory=set, init=False)  # that have replied
    _replayed_models: set[ModelKey] = field(default_factory=set, init=False)

    def create_session(self) -> "Study":
        """Return a new study with the same caps and no spending."""
        spend = Spending(self.spend.max_cost, self.spend.max_tokens)
        spend.cost = None if self.spend.cost is None else 0.0
        return Study(spend, asyncio.get_running_loop().create_future())

    async def release_models(self) -> None:
        await release_models(self.models.values())

    def end(self, error: Exception | None = None) -> None:
        """End the study with `error`. After a write error, active calls finish first."""
        if isinstance(error, RecordingError) and self._active_calls:
            self._write_error = error  # They are paid for, and can still be kept in memory.
        elif not self.ended.done():
            self.ended.set_result(error or self._write_error)

    async def admit(self, model: Model) -> None:
        """Return once `model` is connected and its replies can be recorded."""
        self.spend.started = True
        await model.get_endpoint()
        if self._write_error:
            raise self._write_error

    async def call(
        self,
        model: Model,
        request: dict[str, Any],
        span: Span,
        queueing: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> dict[str, Any]:
        """Send `request` within the spending caps. Waiting time is spent in `queueing`."""
        if self._may_exceed_cap(model, span):
            span.sent = False
            with queueing():
                while self._may_exceed_cap(model, span):
                    await asyncio.sleep(_POLL_SECONDS)
            span.sent = True
        key = (model.name, model.origin)
        try:
            output = await self._send_request(model, request, span, queueing)
        except SpendingCapReached:
            span.sent = False
            # Requests that were sent are paid for, so their replies should be recorded.
            while any(other.sent for other in self._active_calls.values()):
                await asyncio.sleep(_POLL_SECONDS)
            raise
        except ModelUnavailable as error:
            if key in self._live_models:
                raise Outage(str(error)) from None
            raise
        except TrialError as error:
            self._count_failure(model, error)
            raise
        self._uncharged_calls.add(id(span))
        self._live_models.add(key)
        self._failure_counts[key] = 0
        return output

    async def _send_request(
        self,
        model: Model,
        request: dict[str, Any],
        span: Span,
        queueing: Callable[[], AbstractContextManager[None]],
    ) -> dict[str, Any]:
        self.spend.admit_call()
        self._active_calls[id(span)] = span
        try:
            return await model.call(request, span, queueing, self.spend.admit_call)
        finally:
            del self._active_calls[id(span)]
            if self._write_error:
                self.end(self._write_error)

    def _may_exceed_cap(self, model: Model, span: Span) -> bool:
        """Return whether the active calls are expected to use up the rest of a cap."""
        spend = self.spend
        call_count = len(self._active_calls) + len(self._uncharged_calls)
        if not call_count:
            return False
        if spend.calls:
            cost = spend.capped_cost / spend.calls
            tokens = spend.capped_tokens / spend.calls
        else:
            usage = Usage(estimate_tokens(span.messages), 0)
            estimate = _get_billed_cost(model, usage, span)
            cost = estimate or 0.0
            tokens = usage.input if estimate is None else 0
        return (
            spend.capped_cost + call_count * cost >= spend.max_cost
            or spend.capped_tokens + call_count * tokens >= spend.max_tokens
        )

    def _count_failure(self, model: Model, error: TrialError) -> None:
        """End the study if every recent call to `model` has failed."""
        key = (model.name, model.origin)
        has_replied = key in self._live_models or key in self._replayed_models
        # A rejection is the design's failure, unless the server rejects every request.
        is_misconfigured = error.status == "bad_request" and not has_replied
        if error.status not in INFRASTRUCTURE and not is_misconfigured:
            return
        self._failure_counts[key] += 1
        if self._failure_counts[key] >= MAX_CONSECUTIVE_FAILURES:
            error_type = Outage if has_replied else ModelUnavailable
            raise error_type(
                f"{MAX_CONSECUTIVE_FAILURES} consecutive calls to {model.name} at {model.host} "
                f"failed. The last error was: {error}"
            ) from None

    def charge(self, model: Model, span: Span) -> None:
        """Add the call `span` to the spending, unless it was replayed."""
        self._uncharged_calls.discard(id(span))
        if not span.live:
            if span.status == "ok":
                # A rerun sends only the requests that failed, which is no sign of an outage.
                key = (model.name, model.origin)
                self._replayed_models.add(key)
                self._failure_counts[key] = 0
        elif usage := get_counted_usage(span):
            self.spend.estimated |= span.usage is None
            is_billed = bool(span.usage and (model.billed_pricing or usage.cost is not None))
            cost = _get_billed_cost(model, usage, span)
            self.spend.add(usage.input + usage.output, cost, is_billed)


async def release_models(models: Iterable[Model]) -> None:
    """Close the connections of `models`, except those that another study is using."""
    for model in models:
        async with model:
            pass


def _get_billed_cost(model: Model, usage: Usage, span: Span) -> float | None:
    """Return what a call counts toward `max_cost`. The embedded model's price is only notional."""
    pricing = model.billed_pricing or (None if model.weights else model.price)
    return calculate_cost(pricing, usage, span.at)
