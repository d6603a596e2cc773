import pytest
from helpers import add, make_cases, run_single_trial
from pydantic import BaseModel
from stub import get_last_message

from agentlab import Budget, Run, Tools, TrialError, compare
from agentlab.flows import (
    Brief,
    Handoff,
    debate,
    member,
    otherwise,
    rules,
    sequential,
    shadow,
    step,
    supervisor,
)


class Note(BaseModel):
    order: int


async def reader(run, message: Handoff[str]):
    return await run.ask(message.data, Note)


async def clerk(run, message: Handoff[Note]):
    await run.ask(message)
    return await run.ask(str(message.data.order))


async def test_sequential_team_passes_typed_messages_and_bills_each_member(stub):
    stub.script({"order": 7}, "ok")
    team = sequential(member(reader, scope="read"), member(clerk, scope="file"))
    for mode in ("record", "replay"):  # the time is in a prompt, so it has to be recorded
        results = await compare([team], make_cases(), model=stub.model(), mode=mode)
        assert results.steps()["tokens"].to_dict() == {
            ("sequential", "reader"): 100,
            ("sequential", "clerk"): 200,
        }
    handoff = Handoff[Note].model_validate_json(get_last_message(stub.requests[1]))
    assert (handoff.conversation, handoff.sender, handoff.intent) == (
        "sequential/c0/0",
        "reader",
        "file",
    )
    assert handoff.data == Note(order=7) and handoff.at.tzinfo


async def test_a_hand_off_of_the_wrong_type_names_both_members(stub):
    team = sequential(member(lambda m: "text", name="chatty", scope=""), member(clerk, scope=""))
    row = await run_single_trial(team, stub.model())
    assert row.status == "bad_handoff" and "clerk cannot take what chatty handed" in row.error


async def test_a_member_calls_only_its_own_tools(stub):
    async def call_add_tool(run, message):
        return (await Tools(add).call(run, "add", {"a": 1, "b": 2})).status

    statuses = [
        await sequential(member(call_add_tool, scope="", tools=tools))(Run(stub.model()), "")
        for tools in (["add"], ["search"])
    ]
    assert statuses == ["ok", "out_of_scope"]


async def test_member_runs_until_its_exit_condition_or_budget(stub):
    def extend_draft(message):
        return (message.draft or "") + "x"

    run = Run(stub.model())
    assert (
        await sequential(member(extend_draft, scope="", until=lambda t: len(t) == 2))(run, "")
        == "xx"
    )
    with pytest.raises(TrialError, match="extend_draft did not meet its exit condition in 2 turns"):
        await sequential(member(extend_draft, scope="", until=lambda text: False))(run, "")
    with pytest.raises(TrialError, match=r"clerk reached Budget\(calls=1\)"):
        await sequential(member(clerk, scope="", budget=Budget(calls=1)))(run, Note(order=1))


def writer(message: Handoff[Brief]):
    return f"draft of {message.data.task}"


def editor(message: Handoff[Brief]):
    return message.data.reports["writer"].upper()


MEMBERS = member(writer, scope="writes"), member(editor, scope="edits")


async def test_a_supervisor_chooses_by_scope_until_done(stub):
    stub.script({"value": "writer"}, {"value": "editor"}, {"value": "done"})
    team = supervisor(*MEMBERS, examples=[(Brief(task="y", reports={"editor": "Y"}), "done")])
    assert await team(Run(stub.model()), "x") == "DRAFT OF X"
    assert (
        await run_single_trial(team, stub.model())
    ).status == "bad_handoff"  # "done" before any report
    assert "- editor: edits" in stub.requests[0]["messages"][0]["content"]


async def test_a_supervisor_is_bounded(stub):
    stub.script({"value": "writer"})
    assert (
        await run_single_trial(supervisor(*MEMBERS, max_turns=2), stub.model())
    ).status == "step_limit"
    bounded_team = supervisor(*MEMBERS, until=lambda brief: "writer" in brief.reports)
    assert (
        await run_single_trial(bounded_team, stub.model(), "draft of question 0", mode="fresh")
    ).calls == 1
    invalid_team = supervisor(*MEMBERS, choose=lambda brief: "nobody")
    assert (await run_single_trial(invalid_team, stub.model())).status == "bad_handoff"


async def test_a_debate_stops_at_agreement_or_votes(stub):
    def make_constant_member(answer, name):
        return member(lambda message: answer, name=name, scope="")

    follower = member(lambda m: m.data.reports.get("a", "no"), name="swayed", scope="")
    run = Run(stub.model())
    assert await debate(follower, make_constant_member("yes", "a"), rounds=5)(run, "") == "yes"
    intents = [span.input["intent"] for span in run.trace.spans if span.name == "swayed"]
    assert intents == ["answer", "reconsider"]
    disagreeing_members = (
        make_constant_member("no", "a"),
        make_constant_member("yes", "b"),
        make_constant_member("yes", "c"),
    )
    assert await debate(*disagreeing_members)(run, "") == "yes"
    assert (
        await debate(*disagreeing_members, judge=lambda task, answers: answers[0])(run, "") == "no"
    )


async def test_teams_flows_and_wrapped_steps_can_be_members(stub):
    def to_uppercase(text: str):
        return text.upper()

    inner = sequential(member(step(shadow(to_uppercase, to_uppercase)), scope=""), name="inner")
    team = sequential(member(inner, scope=""), member(rules(otherwise(len, final=True)), scope=""))
    assert await team(Run(stub.model()), "abc") == 3


def test_invalid_team_is_rejected():
    def omit_message(run): ...

    with pytest.raises(TypeError, match="omit_message must take a message"):
        member(omit_message, scope="")
    with pytest.raises(ValueError, match="'writer' is taken"):
        debate(MEMBERS[0], MEMBERS[0])
    with pytest.raises(TypeError, match="member"):
        sequential(writer)
