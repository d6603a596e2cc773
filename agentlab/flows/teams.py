"""Teams of agents that exchange typed messages: sequential, supervised or debating."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Generic, Literal, TypeVar

from pydantic import BaseModel

from agentlab.callables import takes_run
from agentlab.errors import TrialError
from agentlab.flows.handoffs import HandoffError, validate_message
from agentlab.flows.outcomes import unwrap_outcome
from agentlab.flows.patterns import collect_votes, count_agreements, run_as_step, select_winner
from agentlab.flows.step import step
from agentlab.flows.step_calls import Function, create_caller, format_state, require_positive
from agentlab.flows.type_hints import get_step_signature
from agentlab.plain import to_text
from agentlab.run import Run
from agentlab.run.budget import Budget
from agentlab.tools.wrappers import get_function_name

T = TypeVar("T")
DONE = "done"
USER = "user"


class Handoff(BaseModel, Generic[T]):
    """What a member is given. Hint it as `Handoff[Order]`, and its data is checked."""

    model_config = {"frozen": True, "arbitrary_types_allowed": True}

    conversation: str
    sender: str
    recipient: str
    intent: str
    data: T
    at: datetime
    draft: Any = None  # The member's previous result, if it failed the exit condition.


class Brief(BaseModel):
    """The data of a hand-off from a supervisor, or in a debate."""

    task: Any
    reports: dict[str, Any] = {}  # each member's latest result


@dataclass(frozen=True)
class Member:
    """A team member, created by `member`. `work` receives a `message_class` instance."""

    name: str
    scope: str
    work: Function = field(repr=False)
    message_class: Any = field(repr=False)
    fingerprint_parts: tuple[Any, ...] = field(repr=False)


def member(
    work: Function,
    *,
    scope: str,
    name: str | None = None,
    tools: Iterable[str] | None = None,
    until: Callable[[Any], Any] | None = None,
    max_turns: int = 2,
    budget: Budget | None = None,
) -> Member:
    """Return a team member.

    Args:
        work: `work(run, message: Handoff[T])`. A function with any other type hint, a flow or a
            team receives only the message's data.
        scope: The member's responsibility, by which a supervisor selects it.
        name: The name in messages and traces. The default is the name of `work`.
        tools: The names of the only tools that it may call.
        until: The exit condition on its result. The member runs again while it is false.
        max_turns: The maximum number of calls to `work` per hand-off.
        budget: The limits per hand-off.
    """
    require_positive(max_turns=max_turns)
    name = name or get_function_name(work)
    call = create_caller(work)
    if isinstance(tools, str):
        tools = [tools]
    allowed_tools = None if tools is None else frozenset(tools)
    message_class, takes_data_only = _get_message_class(work, name)

    async def run_turns(run: Run, message: Handoff[Any]) -> Any:
        if allowed_tools is not None:
            outer_scope = (
                allowed_tools if run.options.tool_scope is None else run.options.tool_scope
            )
            run = run.with_options(tool_scope=allowed_tools & outer_scope)
        for _ in range(max_turns):
            result = await call(run, message.data if takes_data_only else message)
            value = unwrap_outcome(result, run.options.span)
            if until is None or await create_caller(until)(run, value):
                return result
            message = message.model_copy(update={"draft": value})
        error_message = (
            f"{name} did not meet its exit condition in {max_turns} turns: {format_state(value)}"
        )
        raise TrialError("step_limit", error_message)

    run_turns.__name__ = name
    limited = step(run_turns, budget=budget) if budget else run_turns
    return Member(name, scope, limited, message_class, (work, until, scope))


def _get_message_class(work: Function, name: str) -> tuple[Any, bool]:
    """Return the message class of `work`, and whether it takes only the message's data."""
    while inner := getattr(work, "wrapped_function", None):
        work = inner
    signature = get_step_signature(work, f"The member {name}")
    if not (parameters := list(signature.parameters.values())[takes_run(work) :]):
        raise TypeError(f"The member {name} must take a message: Handoff[...], after `run`.")
    hint: Any = Handoff if parameters[0].annotation is signature.empty else parameters[0].annotation
    if isinstance(hint, type) and issubclass(hint, Handoff):
        return hint, False
    return Handoff[hint], True


async def _create_message(
    run: Run, sender: str, recipient: Member, intent: str, data: Any
) -> Handoff[Any]:
    headers = {"conversation": run.trace.task_id, "sender": sender, "recipient": recipient.name}
    fields = headers | {"intent": intent, "data": data, "at": await run.now()}
    try:
        message: Handoff[Any] = validate_message(
            recipient.message_class, fields, allow_extra_keys=sender == USER
        )
        return message
    except HandoffError as error:
        error_message = f"{recipient.name} cannot take what {sender} handed over. {error}"
        raise TrialError("bad_handoff", error_message) from None


async def _hand_off(run: Run, sender: str, recipient: Member, intent: str, data: Any) -> Any:
    return await run_as_step(
        run,
        recipient.name,
        recipient.work,
        await _create_message(run, sender, recipient, intent, data),
    )


def _configure_team(
    work: Function, name: str, members: tuple[Member, ...], *parts: Any
) -> Function:
    if not members or not all(isinstance(team_member, Member) for team_member in members):
        raise TypeError("A team is made of one or more member(work, scope=...).")
    names = [team_member.name for team_member in members]
    if duplicates := [
        team_member for team_member in names if [*names, DONE].count(team_member) > 1
    ]:
        raise ValueError(f"The name {duplicates[0]!r} is taken. Give the member another: name=...")
    work.__name__ = name
    vars(work)["fingerprint_parts"] = (
        *(team_member.fingerprint_parts for team_member in members),
        *parts,
    )
    return work


def sequential(*members: Member, name: str = "sequential") -> Function:
    """Return a team called `name` in which each of `members` receives the previous result."""

    async def run_team(run: Run, given: Any) -> Any:
        sender = USER
        for team_member in members:
            given = await _hand_off(run, sender, team_member, team_member.scope, given)
            sender = team_member.name
        return given

    return _configure_team(run_team, name, members)


def supervisor(
    *members: Member,
    choose: Function | None = None,
    until: Callable[[Brief], Any] | None = None,
    max_turns: int = 6,
    name: str = "supervisor",
    **options: Any,
) -> Function:
    """Return a team in which the model selects the next member until it answers "done".

    The last report is the team's result.

    Args:
        members: The members to select from.
        choose: `choose(run, brief)` returns a member's name or "done", instead of the model.
        until: A predicate on the brief that ends the work.
        max_turns: The maximum number of hand-offs.
        name: The name in traces and results.
        options: Keyword arguments for `run.ask`, such as `examples` of a brief and a choice.
    """
    require_positive(max_turns=max_turns)
    by_name = {
        team_member.name: team_member for team_member in members if isinstance(team_member, Member)
    }
    roster = "\n".join(
        f"- {team_member.name}: {team_member.scope}" for team_member in by_name.values()
    )
    system = f"You lead a team.\n{roster}\nChoose who works next, or {DONE} if the task is done."

    async def ask_model(run: Run, brief: Brief) -> Any:
        choices: Any = Literal[*by_name, DONE]
        return await run.ask(to_text(brief), choices, **{"system": system, **options})

    async def run_team(run: Run, task: Any) -> Any:
        brief = Brief(task=task)
        result = None
        for turn in range(max_turns + 1):
            if turn and until and await create_caller(until)(run, brief):
                return result
            chosen = await run_as_step(run, name, choose or ask_model, brief)
            if chosen == DONE:
                if not turn:
                    raise TrialError("bad_handoff", f"{name} was done before anyone had worked.")
                return result
            if chosen not in by_name:
                raise TrialError("bad_handoff", f"{name} chose {chosen!r}, who is no member.")
            if turn < max_turns:
                result = await _hand_off(run, name, by_name[chosen], by_name[chosen].scope, brief)
                brief = Brief(task=task, reports=brief.reports | {chosen: result})
        raise TrialError("step_limit", f"{name} was not done after {max_turns} turns.")

    return _configure_team(run_team, name, members, choose, until)


def debate(
    *members: Member,
    rounds: int = 2,
    judge: Function | None = None,
    key: Callable[[Any], Any] | None = None,
    name: str = "debate",
) -> Function:
    """Return a team whose members answer, read all answers and repeat until they agree.

    Args:
        members: The participants.
        rounds: The maximum number of rounds, after which the members vote.
        judge: As in `vote`.
        key: As in `vote`.
        name: The name in traces and results.
    """
    require_positive(rounds=rounds)

    async def run_team(run: Run, task: Any) -> Any:
        reports: dict[str, Any] = {}
        for turn in range(rounds):
            brief = Brief(task=task, reports=reports)
            intent = "reconsider" if turn else "answer"
            messages = [
                await _create_message(run, name, team_member, intent, brief)
                for team_member in members
            ]
            voters = [(m.name, m.work, sent) for m, sent in zip(members, messages, strict=True)]
            votes = await collect_votes(run, voters)
            reports = {members[index].name: answer for index, answer in votes.items()}
            if count_agreements(list(reports.values()), key)[0] == len(members):
                break
        return await select_winner(run, task, list(reports.values()), judge, key)

    return _configure_team(run_team, name, members, judge, key)
