"""Limits on one run, and on what a whole comparison may spend."""

from dataclasses import dataclass

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt

from agentlab.errors import SpendingCapReached, TrialError


class Budget(BaseModel):
    """Limits for one run. Each is checked before the work that it would pay for.

    Args:
        steps: Model calls, tool calls, questions and recorded values together.
        calls: Model calls.
        call_input_tokens: The estimated size of one request.
        call_output_tokens: The size of one reply.
        tokens: The input and output tokens of the run.
        cost: US dollars, if the model has a price.
        seconds: The duration of the run.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    steps: PositiveInt = 1_000
    calls: PositiveInt = 200
    call_input_tokens: PositiveInt = 200_000
    call_output_tokens: PositiveInt = 4_096
    tokens: PositiveInt = 2_000_000
    cost: PositiveFloat = 5.0
    seconds: PositiveFloat = 600.0


@dataclass
class Meter:
    """The usage of one run, or of one step that has its own budget."""

    budget: Budget
    steps: int = 0
    calls: int = 0
    tokens: int = 0
    cost: float = 0.0
    owner: str = "The run"
    outer: "Meter | None" = None  # the enclosing meter, which is charged as well
    _limit_error: TrialError | None = None

    @property
    def reached(self) -> TrialError | None:
        """The error of the limit that was reached, even if the variant caught it."""
        return (self.outer and self.outer.reached) or self._limit_error

    def admit_step(self) -> None:
        """Count one step, or raise TrialError if the budget has none left."""
        self.check("step_limit", "steps", self.steps + 1 > self.budget.steps)
        if self.outer:
            self.outer.admit_step()
        self.steps += 1

    def admit_call(self, input_tokens: int) -> None:
        """Count one call of about `input_tokens`, or raise TrialError if a limit forbids it."""
        budget = self.budget
        self.check("call_limit", "calls", self.calls + 1 > budget.calls)
        self.check("token_limit", "tokens", self.tokens >= budget.tokens)
        self.check("cost_limit", "cost", self.cost >= budget.cost)
        if self.outer:
            self.outer.admit_call(input_tokens)
        self.calls += 1
        if input_tokens > budget.call_input_tokens:  # a shorter request may still be made
            raise self.create_limit_error("token_limit", "call_input_tokens")

    def add(self, tokens: int, cost: float) -> None:
        """Add the `tokens` and `cost` of a finished call."""
        self.tokens += tokens
        self.cost += cost
        if self.outer:
            self.outer.add(tokens, cost)

    def check(self, status: str, limit: str, reached: bool) -> None:
        """If `reached`, end the run with `status`, naming the budget field `limit`."""
        if reached:
            raise self.end(self.create_limit_error(status, limit))

    def end(self, error: TrialError) -> TrialError:
        """Store `error` as the limit that was reached, and return it."""
        self._limit_error = error
        return error

    def create_limit_error(self, status: str, limit: str) -> TrialError:
        value = getattr(self.budget, limit)
        return TrialError(status, f"{self.owner} reached Budget({limit}={value}).")


@dataclass
class Spending:
    """The live calls of a comparison, as opposed to those replayed from a recording."""

    max_cost: float
    max_tokens: int
    calls: int = 0
    tokens: int = 0
    cost: float | None = 0.0
    started: bool = False  # whether a live call was requested
    estimated: bool = False  # whether a server did not report its usage
    capped_cost: float = 0.0
    capped_tokens: int = 0  # of the calls that have no price

    def admit_call(self) -> None:
        """Raise SpendingCapReached if `max_cost` or `max_tokens` is used up."""
        if self.capped_tokens >= self.max_tokens:
            raise SpendingCapReached(f"it reached max_tokens={self.max_tokens}")
        if self.capped_cost >= self.max_cost:
            raise SpendingCapReached(f"it reached max_cost={self.max_cost}")

    def add(self, tokens: int, cost: float | None, billed: bool) -> None:
        """Add one call's `tokens` and `cost`, which counts toward the cap even if not `billed`."""
        self.calls += 1
        self.tokens += tokens
        self.capped_cost += cost or 0.0
        if cost is None:
            self.capped_tokens += tokens
        if billed and cost is not None and self.cost is not None:
            self.cost += cost
        else:
            self.cost = None
