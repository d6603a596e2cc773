"""The tables of conversations, and the separation of simulated users from scripted ones."""

from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast, get_args

from agentlab.cases.case import Case
from agentlab.results.data import ResultsData

if TYPE_CHECKING:
    import pandas as pd

UserKind = Literal["scripted", "simulated"]
Method = TypeVar("Method", bound=Callable[..., Any])


def get_user_kind(case: Case) -> UserKind:
    """Return who writes the user's messages in `case`."""
    return "simulated" if case.user_instructions else "scripted"


def _get_user_label(results: ResultsData, case: Case) -> str:
    return get_user_kind(case) if results.log_notes is None else "logged"


def select_cases(cases: list[Case], user: str | None) -> list[Case]:
    """Return the `cases` whose kind of user is `user`. None selects all."""
    if user not in (None, *get_args(UserKind)):
        raise ValueError(f'user is "scripted" or "simulated", not {user!r}.')
    return [case for case in cases if user in (None, get_user_kind(case))]


def separate_users(method: Method) -> Method:
    """Make the aggregating `method` of results use only their `primary` part."""

    @wraps(method)
    def call_on_primary(results: Any, *args: Any, **kwargs: Any) -> Any:
        return method(results.primary, *args, **kwargs)

    return cast(Method, call_on_primary)


def has_conversations(results: ResultsData) -> bool:
    """Return whether a case of `results` has later turns, or a trial replied to the user."""
    if any(case.user_turns or case.user_instructions for case in results.cases):
        return True
    return any(span.ends_turn for trial in results.runs for span in trial.trace.spans)


def build_conversation_columns(results: ResultsData) -> "pd.DataFrame":
    """Return the columns that conversations add to the trials table of `results`."""
    import pandas as pd

    from agentlab.results.tables import build_overhead_table

    kinds = {case.id: _get_user_label(results, case) for case in results.cases}
    calls = [trial.user_trace.calls if trial.user_trace else [] for trial in results.runs]
    turn_counts = [len(trial.trace.split_turns()) for trial in results.runs]
    table = pd.DataFrame(
        {
            "turn_count": pd.Series(turn_counts, dtype="int64"),
            "user": pd.Series([kinds[trial.case] for trial in results.runs], dtype="str"),
        }
    )
    table = table.join(build_overhead_table("user", calls, lambda _: results.user_pricing))
    seconds = [sum(call.seconds for call in trial_calls) for trial_calls in calls]
    return table.assign(user_seconds=pd.Series(seconds, dtype="float64"))


def build_turns_table(results: ResultsData) -> "pd.DataFrame":
    """Return a row for each turn of each trial of `results`, with the agent's own usage."""
    import pandas as pd

    from agentlab.results.costs import TOKENS, calculate_usage

    cases = {case.id: case for case in results.cases}
    rows = []
    calls = []
    for trial in results.runs:
        case = cases[trial.case]
        trial_key = (trial.variant, trial.case, trial.repeat, _get_user_label(results, case))
        for number, turn in enumerate(trial.trace.split_turns(case.input), 1):
            tool_count = sum(span.kind == "tool" for span in turn.spans)
            measures = (tool_count, turn.measure_latency())
            rows.append((*trial_key, number, turn.message, turn.reply, *measures))
            calls.append(turn.calls)
    names = ["variant", "case", "repeat", "user", "turn", "message", "reply"]
    table = pd.DataFrame(rows, columns=[*names, "tool_calls", "latency"])
    counts = ["calls", *TOKENS, "tokens"]
    usage = calculate_usage(calls, results.get_pricing)[[*counts, "cost"]]
    return table.join(usage.astype(dict.fromkeys(counts, "Int64")))
