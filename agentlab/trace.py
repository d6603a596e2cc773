"""Traces and spans: the record of what a run did and used."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from agentlab.statuses import INFRASTRUCTURE

Message = dict[str, Any]
Kind = Literal["model", "tool", "human", "value", "step"]
Decider = Literal["code", "model"]
REPLY_TOPIC = "reply_to_user"  # the name of the "human" span that ends a turn
_logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Usage:
    """Tokens of one call. Cache counts are parts of `input`, and `reasoning` of `output`."""

    input: int
    output: int
    cached: int | None = None
    cache_write: int | None = None
    reasoning: int | None = None
    cost: float | None = None  # US dollars, if the provider reported it
    service_tier: str | None = None
    estimated: bool | None = None  # True if a log lacks the counts, so they come from the text


@dataclass(slots=True)
class Transition:
    """Why a flow took a step. Its span's input and output are the state before and after."""

    flow: str
    why: str
    unmatched: list[str]
    target: str | None = None  # the type of the step's result, or "end"


@dataclass(slots=True)
class Span:
    """One model call, tool call, question, recorded value or named step."""

    kind: Kind
    name: str
    decided_by: Decider = "code"
    id: int = 0
    parent: int | None = None
    start: float = 0.0
    seconds: float = 0.0
    waited: float = 0.0  # seconds of failed attempts, which precede `seconds`
    retries: int = 0
    at: datetime | None = None
    model: str | None = None
    messages: list[Message] = field(default_factory=list)
    input: Any = None
    output: Any = None
    usage: Usage | None = None
    status: str = "ok"
    error: str | None = None
    notes: list[str] = field(default_factory=list)
    live: bool = True
    untimed: bool | None = None  # True if a log lacks the duration, so `seconds` is a placeholder
    repeatable: bool = True  # False for a tool call that must not be made twice
    outcome: str | None = None  # what a step reported: "success", "partial" or "failure"
    transition: Transition | None = None
    edited: Any = None  # message content replaced by `fork(prompt=)`
    shown: str | None = None  # the tool result as sent to the model, if not the default view
    sent: bool = True  # False while a model call waits for its connection or its rate limit
    error_details: dict[str, Any] | None = None  # `TrialError.details`
    loop_delay: float | None = None  # seconds for which other trials held the event loop

    @property
    def ends_turn(self) -> bool:
        """Whether this is a `reply_to_user`: `input` is the reply, `output` the next message."""
        return self.kind == "human" and self.name == REPLY_TOPIC

    def log(self, task_id: str) -> None:
        """Log names and counts at INFO, and states, arguments and replies at DEBUG."""
        if not _logger.isEnabledFor(logging.INFO):
            return
        text = f"{task_id} {self.kind} {self.name}: {self.status} in {self.seconds:.3f} s"
        if self.usage:
            text += f", {self.usage.input + self.usage.output} tokens"
        if self.transition:
            text += f", because {self.transition.why}"
        fields = {
            "task_id": task_id,
            "span_id": self.id,
            "span_kind": self.kind,
            "span_name": self.name,
            "status": self.status,
            "seconds": self.seconds,
            "model": self.model,
            "input_tokens": self.usage.input if self.usage else None,
            "output_tokens": self.usage.output if self.usage else None,
        }
        _logger.info("%s", text, extra=fields)
        _logger.debug("%s %s: %r -> %r", task_id, self.name, self.input, self.error or self.output)


@dataclass(slots=True)
class Shadow:
    """The result of a shadow step beside the primary's. Its calls have their own trace."""

    step: str
    primary: Any
    shadow: Any
    agree: bool | None  # None after an infrastructure failure
    status: str
    error: str | None
    trace: "Trace"


@dataclass(slots=True)
class Share:
    """A trial's share of a shared setup.

    Args:
        setup: The setup's index in `Results.setups`.
        place: The trial's index among the trials that share it.
        among: The number of those trials.
    """

    setup: int
    place: int = 0
    among: int = 1

    def of(self, total: int) -> int:
        """Return this share of `total` as an integer. All shares add up to `total`."""
        return (total + self.among - 1 - self.place) // self.among


@dataclass(slots=True)
class Turn:
    """One message of the user, and the agent's work up to its reply.

    Args:
        message: The user's message.
        spans: The spans that started in this turn, including its `run.reply_to_user`.
        start: The seconds from the start of the run to the user's message.
    """

    message: Any
    spans: list[Span]
    start: float

    @property
    def reply(self) -> Any:
        """The argument of `run.reply_to_user`, or None if the turn ended without it."""
        return next((span.input for span in self.spans if span.ends_turn), None)

    @property
    def calls(self) -> list[Span]:
        return [span for span in self.spans if span.kind == "model"]

    def measure_latency(self) -> float:
        """Return the seconds from the message to the reply, without waits for retries.

        It is NaN for a log that lacks the duration of a model call.
        """
        if any(call.untimed for call in self.calls):
            return math.nan
        end_times = [span.start for span in self.spans if span.ends_turn]
        end_times = end_times or [span.start + span.waited + span.seconds for span in self.spans]
        seconds = max(end_times, default=self.start) - self.start
        return round(max(0.0, seconds - Trace("", self.spans).get_idle_seconds()), 6)


@dataclass(slots=True)
class Trace:
    """The spans of the run `task_id`, in the order in which they started."""

    task_id: str
    spans: list[Span] = field(default_factory=list)
    shadows: list[Shadow] = field(default_factory=list)
    shares: list[Share] = field(default_factory=list)
    # US dollars of the model calls so far, or None if unknown. It is not saved with results.
    cost: float | None = field(default=None, compare=False)

    @property
    def transitions(self) -> list[Span]:
        return [span for span in self.spans if span.transition]

    def iter_descendants(self, outer: Span) -> Iterator[Span]:
        """Yield the descendants of `outer`."""
        ids = {outer.id}
        for span in self.spans:
            if span.parent in ids:
                ids.add(span.id)
                yield span

    @property
    def calls(self) -> list[Span]:
        return [span for span in self.spans if span.kind == "model"]

    @property
    def tool_calls(self) -> list[Span]:
        """Every attempt at a tool call, including those rejected before execution."""
        return [span for span in self.spans if span.kind == "tool"]

    def split_turns(self, first_message: Any = None) -> list[Turn]:
        """Return a `Turn` for `first_message`, the run's input, and for each later message."""
        turns = [Turn(first_message, [], 0.0)]
        for span in self.spans:
            turns[-1].spans.append(span)
            if span.ends_turn and span.status == "ok" and span.output is not None:
                turns.append(Turn(span.output, [], span.start + span.seconds))
        return turns

    def get_last_messages(self) -> list[Message]:
        return next((span.messages for span in reversed(self.spans) if span.messages), [])

    def get_idle_seconds(self) -> float:
        """Return the seconds spent only on failed attempts, with no other branch working."""
        if not any(span.waited for span in self.spans):
            return 0.0
        edges = []  # (time, change in waiting spans, change in working spans)
        parents = {span.parent for span in self.spans}
        for span in self.spans:
            if span.kind != "step" and span.id not in parents:
                began = span.start + span.waited
                edges += [(span.start, 1, 0), (began, -1, 1), (began + span.seconds, 0, -1)]
        idle = previous = 0.0
        waiting = working = 0
        for time, more_waiting, more_working in sorted(edges):
            if waiting and not working:
                idle += time - previous
            previous = time
            waiting += more_waiting
            working += more_working
        return idle


def find_infrastructure_failure(spans: list[Span]) -> Span | None:
    """Return the first call in `spans` that failed for an infrastructure reason, unrecovered.

    A call is recovered if an identical later call succeeded. If the variant only caught the
    error, its outcome is still not the one that it has on a working server.
    """
    failed: list[Span] = []
    for span in spans:
        if span.status in INFRASTRUCTURE and span.kind != "step":
            failed.append(span)
        elif failed and span.status == "ok":
            failed = [other for other in failed if _get_request(other) != _get_request(span)]
    return failed[0] if failed else None


def _get_request(span: Span) -> tuple[Any, ...]:
    return span.kind, span.model or span.name, span.input, span.messages
