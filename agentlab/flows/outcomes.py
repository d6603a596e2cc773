"""The status that a step reports. A plain return value is a success."""

from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from agentlab.errors import TrialError
from agentlab.trace import Span

T = TypeVar("T")


@dataclass(frozen=True)
class Outcome(Generic[T]):
    """The result of a step, with its status.

    Args:
        status: Whether the step succeeded, partly succeeded or failed.
        value: The result, or None after a failure.
        confidence: The confidence in `value`, from 0 to 1.
        question: The follow-up question for a partial or low-confidence result.
        reason: The cause of a failure.
    """

    status: Literal["success", "partial", "failure"]
    value: T
    confidence: float = 1.0
    question: str | None = None
    reason: str | None = None


def success(value: T, confidence: float = 1.0, question: str | None = None) -> Outcome[T]:
    """Return a successful `value` with its `confidence` and a follow-up `question`."""
    return Outcome("success", value, confidence, question)


def partial(value: T, question: str | None = None) -> Outcome[T]:
    """Return an incomplete `value` with the follow-up `question` that would complete it."""
    return Outcome("partial", value, question=question)


def failure(reason: str) -> Outcome[Any]:
    """Return a failure whose cause is `reason`."""
    return Outcome("failure", None, 0.0, reason=reason)


def unwrap_outcome(result: Any, span: Span | None = None) -> Any:
    """Return the value of `result` and record its status in `span`. A failure raises."""
    is_outcome = isinstance(result, Outcome)
    if span:
        span.outcome = result.status if is_outcome else "success"
    if is_outcome and result.status == "failure":
        raise TrialError("step_failed", f"{span.name}: {result.reason}" if span else result.reason)
    return result.value if is_outcome else result
