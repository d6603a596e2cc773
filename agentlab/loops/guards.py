"""The settings that limit a loop's tool calls and validate its answers."""

from collections.abc import Callable, Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt


class Guards(BaseModel):
    """Limits for `react`, `one_step` and `plan_execute`. None disables a limit.

    Args:
        repeats: The maximum number of identical calls, unless other calls change the result.
        ping_pong: The maximum number of round trips between two tools without progress.
        refusals: The maximum number of times that the user may refuse one tool. The user is not
            asked again about a refused call.
        bad_turns: The maximum number of consecutive unusable replies that are corrected.
        checks: Functions of the answer. Returning False or an error message rejects it.
        redos: The maximum number of retries after a rejected answer. The status is then "blocked".
        out_of_scope: A description of the requests to escalate to a person. It adds a `hand_over`
            tool.
        check_every: The number of steps between check-ins.
        check_in: A function of the progress summary. False stops the run, and text is sent to the
            model as advice. By default, a person is asked.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    repeats: PositiveInt | None = 3
    ping_pong: PositiveInt | None = 2
    refusals: PositiveInt | None = 2
    bad_turns: NonNegativeInt | None = 3
    checks: Sequence[Callable[..., Any]] = ()
    redos: NonNegativeInt = 1
    out_of_scope: str | None = None
    check_every: PositiveInt | None = None
    check_in: Callable[..., Any] | None = None
