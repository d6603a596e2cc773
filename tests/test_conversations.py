import re
from typing import Annotated

import pandas as pd
import pytest
from helpers import make_action
from pydantic import BaseModel
from stub import get_last_message, make_error, make_reply, make_tool_call, make_tool_reply

from agentlab import (
    Case,
    Grounded,
    Guards,
    Price,
    Results,
    Run,
    Tools,
    TrialError,
    UsageError,
    compare,
    load_cases,
    plan_execute,
    react,
    start,
    tool,
)
from agentlab.memory import ShortTerm
from agentlab.plain import compute_digest, digest_value

SCRIPTED = Case(id="a", input="Hello", user_turns=["The lamp", "Yes please"])
SIMULATED = Case(id="b", input="Hello", user_instructions="You want order 1042 cancelled.")


@tool(risk="read")
def find_order(item: str) -> dict:
    """Find an order."""
    return {"item": item, "order_id": 1041}


@tool(risk="write")
def cancel_order(order_id: Annotated[int, Grounded]) -> str:
    """Cancel an order."""
    return "cancelled"


TOOLS = Tools(find_order, cancel_order)
FIND = make_tool_reply("find_order", {"item": "lamp"})
CANCEL = make_tool_reply("cancel_order", {"order_id": 1041})


def make_conversation(tools=TOOLS, create_history=list, loop=react, **options):
    async def converse(run, message):
        history = create_history()
        while message is not None:
            reply = await loop(run, message, tools, history=history, **options)
            message = await run.reply_to_user(reply)
        return reply

    return converse


def get_roles(messages):
    return [message["role"] for message in messages]


def script_user(stub, *messages, **options):
    """Script a user who sends `messages` and an agent who says "ok". Return the user's model."""

    def respond(request):
        if request["model"] != "user":
            return "ok"
        return messages[min(get_roles(request["messages"]).count("assistant"), len(messages)) - 1]

    stub.script(respond)
    return stub.model("user", **options)


async def test_history_keeps_calls_and_results_and_grounds_a_later_run(stub):
    stub.script(FIND, make_reply("Found.", reasoning_content="hm"), CANCEL, "Done.")
    history = []
    await react(Run(stub.model()), "The lamp?", TOOLS, history=history, system="Be brief.")
    first_turn = list(history)
    await react(Run(stub.model()), "Cancel it", TOOLS, history=history, system="Be brief.")
    assert get_roles(history) == ["user", "assistant", "tool", "assistant"] * 2
    assert stub.requests[2]["messages"][1:5] == first_turn
    assert history[3]["reasoning_content"] == "hm"
    assert "cancelled" in history[6]["content"]


async def test_an_echoed_argument_or_a_summary_grounds_nothing(stub):
    stub.script(make_tool_reply("find_order", {"item": "9999"}), "Order 9999?")
    history = ShortTerm(turns=2, summary="rolling")
    await react(Run(stub.model()), "Hi", TOOLS, history=history)
    invented = make_tool_reply("cancel_order", {"order_id": 9999})
    for script in ([invented], ["Notes: order 9999.", invented]):
        stub.script(*script)
        with pytest.raises(TrialError, match="Nobody answered"):
            await react(Run(stub.model()), "Cancel it", TOOLS, history=history)
    assert history.summary == "Notes: order 9999."


async def test_a_summary_follows_the_examples_and_an_evicted_message_still_grounds(stub):
    stub.script("Noted.", "They have an order.", CANCEL, "Done.")
    run = Run(stub.model())
    history = ShortTerm(turns=1, summary="rolling", system="Be brief.")
    for message in ("My order is 1041", "Cancel it"):
        await react(run, message, TOOLS, history=history, examples=[("Hi", [], "Hello")])
    assert [call.name for call in run.trace.calls] == ["react", "summary", "react", "react"]
    assert stub.requests[2]["messages"][:3] == stub.requests[0]["messages"][:3]
    assert get_last_message(stub.requests[2]).endswith("They have an order.\n\nCancel it")
    assert run.trace.tool_calls[0].status == "ok"


@pytest.mark.parametrize("create_history", [list, ShortTerm])
async def test_history_is_valid_after_an_error_and_keeps_a_completed_write(stub, create_history):
    calls = [make_tool_call("cancel_order", {"order_id": n}, id=f"c{n}") for n in (1041, 7)]
    stub.script(make_reply(None, tool_calls=calls), "Sorry.")
    history = create_history()
    with pytest.raises(TrialError, match="Nobody answered"):
        await react(Run(stub.model()), "Cancel 1041", TOOLS, history=history)
    await react(Run(stub.model()), "Well?", TOOLS, history=history)
    sent = stub.requests[1]["messages"]
    assert get_roles(sent) == ["user", "assistant", "tool", "tool", "assistant", "user"]
    assert "cancelled" in sent[2]["content"]
    assert "unknown" in sent[3]["content"]


async def test_rejected_answers_stay_out_of_the_history(stub):
    stub.script("", "rude", "polite")
    history = []
    guards = Guards(checks=[lambda answer: answer != "rude"])
    await react(Run(stub.model()), "Hi", TOOLS, history=history, guards=guards)
    assert [message["content"] for message in history] == ["Hi", "polite"]


async def test_generated_call_ids_differ_between_turns(stub):
    unnamed = make_reply(None, tool_calls=[make_tool_call("find_order", {"item": "a"}, id=None)])
    stub.script(unnamed, "One.", unnamed, "Two.")
    history = []
    for message in ("A", "B"):
        await react(Run(stub.model()), message, TOOLS, history=history)
    assert len({m["tool_call_id"] for m in history if m["role"] == "tool"}) == 2


async def test_json_actions_and_plans_share_one_history(stub):
    class Answer(BaseModel):
        text: str

    plan = {"steps": [{"tool": "cancel_order", "arguments": {"order_id": 1041}}]}
    answer = make_action("final_answer", {"value": "Found."})
    stub.script(
        make_action("find_order", {"item": "lamp"}), answer, plan, {"text": "Done."}, answer
    )
    history = ShortTerm(turns=3)
    model = stub.model(native_tools=False)
    await react(Run(model), "The lamp?", TOOLS, history=history)
    await plan_execute(Run(model), "Cancel it", TOOLS, history=history, output=Answer)
    await react(Run(model), "Thanks", TOOLS, history=history)
    assert get_roles(history.messages()).count("user") == 3
    for request in stub.requests[2], stub.requests[4]:
        roles = get_roles(request["messages"])
        assert roles == ["system", *["user", "assistant"] * (len(roles) // 2 - 1), "user"]
        assert '"order_id": 1041' in request["messages"][3]["content"]
    assert "cancelled" in stub.requests[4]["messages"][7]["content"]


async def test_an_invalid_history_is_a_usage_error(stub):
    with pytest.raises(UsageError, match="list of chat messages"):
        await react(Run(stub.model()), "Hi", TOOLS, history=["Hello"])


async def test_a_scripted_conversation_is_measured_by_turn(stub):
    stub.script("Which?", FIND, "Cancel it?", CANCEL, "Done.")
    results = await compare([make_conversation()], [SCRIPTED], model=stub.model())
    row = results.trials.iloc[0]
    assert (row.turn_count, row.user_tokens, row.user_cost, row.questions) == (3, 0, 0, 0)
    turns = results.turns()
    assert turns["message"].tolist() == ["Hello", "The lamp", "Yes please"]
    assert turns["reply"].tolist() == ["Which?", "Cancel it?", "Done."]
    assert turns["tokens"].tolist() == [100, 200, 200]
    assert 0 < turns["latency"].sum() <= row.latency + 1e-3


async def test_a_later_turn_may_repeat_a_write_and_revisit_a_refusal(stub):
    stub.script(CANCEL, "Left.", CANCEL, "Done.", CANCEL, CANCEL, "Done.")
    tools = Tools(tool(cancel_order, risk="write", confirm=True))
    turns = ["No, thanks", "Do it after all", "Yes please", "Once more", "yes"]
    case = Case(id="a", input="Cancel 1041", user_turns=turns)
    results = await compare([make_conversation(tools)], [case], model=stub.model())
    statuses = [span.status for span in results.runs[0].trace.tool_calls]
    assert statuses == ["not_approved", "ok", "ok", "repeated"]


async def test_answers_come_before_turns_and_never_end_one(stub):
    async def converse(run, message):
        return [
            await run.reply_to_user("?"),
            await run.human("?"),
            await run.human("?"),
            await run.reply_to_user("?"),
        ]

    case = SCRIPTED.model_copy(update={"answers": ["M"]})
    results = await compare([converse], [case], model=stub.model())
    assert results.runs[0].output == ["The lamp", "M", "Yes please", None]


async def test_a_standalone_conversation_ends_on_blank_input(stub):
    messages = iter(["More", ""])
    run = Run(stub.model(), human=lambda reply: next(messages))
    assert await make_conversation()(run, "Hi") == "ok"
    assert len(run.trace.split_turns()) == 2
    assert await Run(stub.model()).reply_to_user("Bye") is None


async def test_a_simulated_user_is_private_recorded_billed_and_timed_apart(stub):
    slow = make_reply("1042", delay=0.4)
    user_model = script_user(stub, slow, "Yes. [END]", price=Price(input=1000, output=1000))
    options = {
        "model": stub.model(price=Price(input=1, output=1)),
        "user_model": user_model,
        "recording": "rec",
    }
    results = await compare([make_conversation()], [SIMULATED], **options)
    assert results.turns()["message"].tolist() == ["Hello", "1042", "Yes."]
    assert all(("You want" in str(r)) == (r["model"] == "user") for r in stub.requests)
    row = results.trials.iloc[0]
    assert (row.calls, row.user_tokens, row.user) == (3, 200, "simulated")
    assert (row.cost, row.user_cost) == pytest.approx((0.0003, 0.2))
    assert row.user_seconds >= 0.4
    assert results.spent.tokens == 500
    assert "users simulated by user" in results.label
    replayed = await compare([make_conversation()], [SIMULATED], mode="replay", **options)
    assert len(stub.requests) == 5
    assert replayed.turns()["latency"].sum() < row.latency + 0.3
    results.save("results.json")
    for other in replayed, Results.load("results.json"):
        pd.testing.assert_frame_equal(other.trials, results.trials)
        assert other.runs[0].user_trace.calls[1].messages == stub.requests[3]["messages"]


async def test_a_simulated_user_is_bounded_and_answers_typed_questions(stub):
    async def converse(run, message):
        is_approved = await run.human("Allow it?", bool)
        while await run.reply_to_user("ok") is not None:
            pass
        return is_approved

    user_model = script_user(stub, {"value": True}, "And another thing")
    case = SIMULATED.model_copy(update={"max_turns": 4})
    results = await compare([converse], [case], model=stub.model(), user_model=user_model)
    assert (results.runs[0].output, len(stub.requests)) == (True, 3)
    assert "Allow it?" in str(stub.requests[-1])


@pytest.mark.parametrize("failure", [make_error(400), make_reply("I wan", finish="length"), " "])
async def test_a_failure_of_the_user_excludes_the_trial_even_if_caught(stub, failure):
    async def converse(run, message):
        try:
            return await run.reply_to_user("ok")
        except TrialError:
            return "ok"

    user_model = script_user(stub, failure)
    results = await compare([converse], [SIMULATED], model=stub.model(), user_model=user_model)
    assert (results.runs[0].status, results.runs[0].passed) == ("user_error", None)
    assert "user_error" in repr(results)


async def test_simulated_and_scripted_trials_are_never_averaged_together(stub):
    user_model = script_user(stub, "[END]")
    cases = [SCRIPTED, SIMULATED.model_copy(update={"expected": "other"})]
    variants = dict.fromkeys("xy", make_conversation())
    results = await compare(variants, cases, model=stub.model(), user_model=user_model)
    results.save("results.json")
    results.save_baseline("baseline.json")
    for current in results, Results.load("results.json"):
        assert current.trials["user"].tolist() == ["scripted", "simulated"] * 2
        assert current.summary()["completion"].tolist() == [1, 1]
        assert current.versus("x")["cases"].tolist() == [1]
        assert current.only(user="simulated").summary()["completion"].tolist() == [0, 0]
        assert "leave out 1 case with a simulated user" in repr(current)
        assert current.check("baseline.json")


async def test_a_fork_replaces_one_message_of_either_kind_of_user(stub):
    user_model = script_user(stub, "The lamp", "Yes please", "[END]")
    results = await compare(
        [make_conversation()], [SCRIPTED, SIMULATED], model=stub.model(), user_model=user_model
    )
    for case in "ab":
        forked = await results.fork("converse", case, 2, result="The kettle")
        assert forked.turns()["message"].tolist() == ["Hello", "The kettle", "Yes please"]
    assert "The kettle" in str(stub.requests[-1]["messages"])


async def test_a_job_resumes_in_the_middle_of_a_conversation(stub):
    stub.script("Which?", FIND, "Cancel it?", CANCEL, "Done.")
    options = {"model": stub.model(), "journal": "chat.jsonl"}
    job = await start(make_conversation(), "Hello", **options)
    await job.answer("The lamp")
    job = await start(make_conversation(), "Hello", **options)
    assert (job.question.text, len(stub.requests)) == ("Cancel it?", 3)
    assert "The lamp" in job._repr_mimebundle_()["text/html"]
    await job.answer("Yes")
    await job.answer(None)
    job = await start(make_conversation(), "Hello", **options)
    assert (job.status, job.output, len(stub.requests)) == ("ok", "Done.", 5)


def test_a_case_with_no_conversation_keeps_its_digests():
    case = Case(id="a", input="Hello")
    assert case.digest_content() == compute_digest(["Hello", None, [], [], None, ["ok"]])
    released_fields = {"id": "a", "input": "Hello", "expected": None, "tags": [], "answers": []}
    released_fields |= {"paths": [], "detours": None, "endings": ["ok"]}
    assert digest_value(case) == compute_digest(released_fields)
    assert len({c.digest_content() for c in (case, SCRIPTED, SIMULATED)}) == 3


@pytest.mark.parametrize(
    "fields",
    [
        {"user_turns": ["a"], "user_instructions": "b"},
        {"user_turns": [" "]},
        {"user_turns": "a"},
        {"max_turns": 3},
    ],
)
def test_an_ambiguous_user_is_refused(fields):
    with pytest.raises(ValueError, match="user_"):
        Case(id="a", input="Hello", **fields)


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_turns_are_read_from_a_table(suffix):
    cells = ["The lamp, please\r\n\r\n007", '["a\\nb", 1042]', "[angry] Well?", 1042, None]
    frame = pd.DataFrame({"Input": "Hi", "Expected": "ok", "User turns": cells, "Last": "Bye"})
    frame["user_instructions"] = [None] * 4 + ["[Rude] Complain; then leave."]
    getattr(frame, "to_csv" if suffix == "csv" else "to_excel")(f"cases.{suffix}", index=False)
    cases = load_cases(f"cases.{suffix}")
    expected = [["The lamp, please", "007"], ["a\nb", "1042"], ["[angry] Well?"], ["1042"], []]
    assert [case.user_turns for case in cases] == expected
    assert cases[4].user_instructions == "[Rude] Complain; then leave."
    columns = {"user_turns": ["User turns", "Last"], "user_instructions": None}
    cases = load_cases(f"cases.{suffix}", columns)
    assert [case.user_turns for case in cases[3:]] == [["1042", "Bye"], ["Bye"]]


async def test_a_trace_reads_as_a_chat(stub):
    user_model = script_user(stub, "<b>1042</b>", "[END]")
    model = stub.model()
    results = await compare([make_conversation()], [SIMULATED], model=model, user_model=user_model)
    bundle = results.trace("converse", "b").bundle
    messages = re.findall(r'class="message[^>]*><b>(.*?)</b>(.*?)</div>', bundle["text/html"])
    assert messages == [
        ("simulated user", "Hello"),
        ("agent", "ok"),
        ("simulated user", "&lt;b&gt;1042&lt;/b&gt;"),
        ("agent", "ok"),
    ]
    assert '<ol start="3">' in bundle["text/html"]
    for text in bundle.values():
        assert "Turn 2: 1 model call, 100 tokens" in text


async def test_waiting_for_the_user_after_a_rate_limited_call_does_not_deadlock(stub):
    user_model = script_user(stub, make_reply("[END]", delay=0.02))
    model = stub.model(requests_per_minute=60_000)
    results = await compare([make_conversation()], [SIMULATED], model=model, user_model=user_model)
    assert results.runs[0].status == "ok"
