import ast
import re
import runpy
from pathlib import Path

import pytest
from distillation import (
    EXAMPLES,
    Library,
    compare_librarians,
    decide_as_librarian,
    make_librarian,
    make_library_cases,
    make_responder,
)
from helpers import asks, make_cases
from pydantic import BaseModel
from stub import make_tool_reply

from agentlab import (
    Case,
    Guards,
    Results,
    Run,
    Tools,
    TrialError,
    compare,
    distill_agent,
    react,
    tool,
)
from agentlab.analysis.distill.source import format_value
from agentlab.loops.rule_policy import Rule, RulePolicy
from agentlab.loops.rules import CallRule, Constant, Field, ReplyTemplate


async def distill_librarian(stub, count=60, native=True, decide=decide_as_librarian, **options):
    stub.script(make_responder(decide))
    model = stub.model(native_tools=native)
    agent = make_librarian(examples=EXAMPLES)
    results = await compare_librarians([agent], make_library_cases(count), model)
    return await distill_agent(results, "librarian", **options), results, model


async def run_in_library(agent, model, message, human=None, **renew_options):
    run = Run(model, world=Library(**renew_options), human=human)
    return await agent(run, message), run


async def distill_task(stub, decide, inputs, *tools, options=None, **react_options):
    async def agent(run, message):
        return await react(run, message, Tools(*tools), **react_options)

    stub.script(make_responder(decide))
    cases = [Case(id=str(index), input=text) for index, text in enumerate(inputs)]
    results = await compare([agent], cases, model=stub.model())
    return await distill_agent(results, "agent", **options or {})


async def run_task(agent, stub, message):
    run = Run(stub.model())
    return await agent(run, message), len(run.trace.calls)


@pytest.mark.parametrize("native", [True, False])
async def test_rules_take_predictable_steps_and_the_model_takes_the_rest(stub, native):
    distilled, _, model = await distill_librarian(stub, native=native)
    assert len(stub.requests) == 120  # Distillation itself made no call.
    assert sorted(distilled.rules["kind"]) == ["read", "reply", "reply", "write"]
    cases = make_library_cases(12, first_number=3001)
    results = await compare_librarians([distilled.agent, distilled], cases, model)
    for case in cases:
        original = results.trial("librarian", case.id)
        trial = results.trial("distilled", case.id)
        assert (trial.passed, trial.output) == (True, original.output)
        assert len(trial.trace.calls) == bool(re.search("book|Suggest", case.input))
        assert [span.decided_by for span in trial.trace.tool_calls] == ["code"]
    names = [span.name for span in results.trial("distilled", cases[1].id).trace.spans]
    assert names == [
        "rule renew_loan after user",
        "renew_loan",
        "rule reply 1 after result:renew_loan",
    ]
    assert distilled.estimate_saving(results, "librarian").tolist() == [20 / 24, 1]


async def test_negated_and_unfamiliar_requests_go_to_the_model(stub):
    distilled, _, model = await distill_librarian(stub)
    for message in [
        "Please do not renew loan L-3001.",
        "Don't renew L-3001 for me.",
        "Please renew loan L-3001. Never mind.",
        "Please refrain. Renew L-3001 for me.",
        "What happens if I want to extend L-3001?",
        "L-3001 bitte nicht renew",
        "Please renew loan L-3001. " * 5_000 + "Not really.",
    ]:
        _, run = await run_in_library(distilled, model, message)
        assert run.world.renewed == []
        assert run.trace.spans[0].kind == "model"
    # Known words are not enough for a write.
    for message in ["When is renew due for loan L-3001?", "Please renew loan L-3001?"]:
        _, run = await run_in_library(distilled, model, message)
        assert [span.decided_by for span in run.trace.tool_calls if "renew" in span.name] == [
            "model"
        ]


@pytest.mark.parametrize("native", [True, False])
async def test_the_model_continues_from_the_same_history_after_an_unfamiliar_result(stub, native):
    distilled, _, model = await distill_librarian(stub, native=native)
    for loan_id, shown in [("L-8001", '"lost"'), ("L-9001", "No such loan.")]:
        _, run = await run_in_library(distilled, model, f"Please check loan {loan_id}.")
        assert run.world.lookups == [loan_id]
        assert len(run.trace.calls) == 1
        assert shown in stub.requests[-1]["messages"][-1]["content"]
    _, run = await run_in_library(distilled, model, "Please check loan L-3001, L-3002.")
    assert run.world.lookups == ["L-3001", "L-3002"]


async def test_a_write_needs_more_cases_than_a_read(stub):
    distilled, _, _ = await distill_librarian(stub, count=30)
    assert set(distilled.rules["kind"]) == {"read", "reply"}


async def test_a_write_that_failed_a_trial_is_not_distilled(stub):
    stub.script(make_responder(decide_as_librarian))
    cases = make_library_cases(60)
    cases[1].expected = []
    results = await compare_librarians([make_librarian()], cases, stub.model())
    assert "write" not in set((await distill_agent(results, "librarian")).rules["kind"])


async def test_approvals_and_answer_checks_apply_to_rules(stub):
    distilled, _, model = await distill_librarian(stub)
    message = "Please renew loan L-3001."
    _, run = await run_in_library(distilled, model, message, lambda _: False, confirm=True)
    assert run.world.renewed == []
    assert [span.status for span in run.trace.tool_calls] == ["not_approved"]
    strict = make_librarian(guards=Guards(checks=[lambda answer: False], redos=0))
    with pytest.raises(TrialError, match="blocked"):
        await run_in_library(distilled.policy.wrap_agent(strict), model, message)


async def test_a_rule_cannot_bypass_grounding_or_write_without_clauses(stub):
    stub.script("From the model.")
    arguments = (("loan_id", Constant("L-1")),)
    write = CallRule("renew_loan", "user", arguments)
    agent = RulePolicy([], [Rule("x", write)]).wrap_agent(make_librarian())
    _, run = await run_in_library(agent, stub.model(), "hello")
    assert run.trace.tool_calls == []
    agent = RulePolicy([], [Rule("x", write, clauses=["hello"])]).wrap_agent(make_librarian())
    _, run = await run_in_library(agent, stub.model(), "hello", lambda _: "L-2")
    assert run.world.renewed == ["L-2"]


async def test_a_template_never_quotes_an_argument_that_the_user_replaced(stub):
    distilled, _, model = await distill_librarian(stub)
    stub.script(make_tool_reply("renew_loan", {"loan_id": "L-1"}), "From the model.")
    reply, run = await run_in_library(distilled, model, "Please renew loan.", lambda _: "L-2")
    assert (reply, run.world.renewed) == ("From the model.", ["L-2"])


async def test_too_few_traces_change_nothing(stub):
    with pytest.warns(UserWarning, match="Too few traces: librarian has 6 passing cases"):
        distilled, _, model = await distill_librarian(stub, count=6, max_calls=100)
    assert len(stub.requests) == 12
    assert distilled.rules.empty
    await run_in_library(distilled.agent, model, "Please check loan L-3001.")
    await run_in_library(distilled, model, "Please check loan L-3001.")
    assert stub.requests[-2:] == stub.requests[-4:-2]


async def test_bad_arguments_and_loaded_results(stub):
    distilled, results, _ = await distill_librarian(stub, count=15)
    results.save("results.json")
    loaded = Results.load("results.json")
    assert (await distill_agent(loaded, distilled.agent)).source == distilled.source
    for arguments, options, message in [
        ((loaded, "librarian"), {}, "Pass the function"),
        ((loaded, distilled.agent), {"max_calls": 9}, "results from compare"),
        ((results, "other"), {}, "no variant 'other'"),
        ((results, "librarian"), {"read_only_tools": ["x"]}, "no tool 'x'"),
        ((results, "librarian"), {"case_ids": ["x"]}, "not a case"),
        ((results, "librarian"), {"min_precision": 90}, "min_precision"),
    ]:
        with pytest.raises(ValueError, match=message):
            await distill_agent(*arguments, **options)
    stub.script("ok")
    with pytest.warns(UserWarning, match="0 passing cases with a react loop"):
        await distill_agent(await compare([asks], make_cases(15), model=stub.model()), "asks")


async def test_source_runs_the_same_when_saved_and_can_be_edited(stub):
    distilled, _, model = await distill_librarian(stub)
    assert "# A write: support 20 cases, precision 100%." in distilled.source
    Path("rules.py").write_text(distilled.source, encoding="utf-8")
    assert runpy.run_path("rules.py")["POLICY"] == distilled.policy
    Path("rules.py").write_text(distilled.source.replace('"Loan "', '"Item "'), encoding="utf-8")
    edited = runpy.run_path("rules.py")["POLICY"].wrap_agent(distilled.agent)
    reply, run = await run_in_library(edited, model, "Renew L-3001 for me.")
    assert (reply, run.trace.calls) == ("Item L-3001 is renewed.", [])


HOSTILE = "\"\"\"'''\n\r\u2028\u202e\x00{x}\\\"); open('injected', 'w') # \\"


async def test_hostile_text_in_traces_stays_a_literal(stub):
    @tool(risk="read")
    def get_note(number: int, mode: str) -> dict:
        return {HOSTILE: HOSTILE}

    def decide(task, results):
        if results:
            return f"Note {HOSTILE}!"
        return "get_note", {"number": int(task.split()[1]), "mode": f"mode {HOSTILE}"}

    inputs = [f"note {number} {HOSTILE}" for number in range(100, 120)]
    distilled = await distill_task(stub, decide, inputs, get_note)
    assert await run_task(distilled, stub, f"note 500 {HOSTILE}") == (f"Note {HOSTILE}!", 0)
    calls = [node for node in ast.walk(ast.parse(distilled.source)) if isinstance(node, ast.Call)]
    assert all(call.func.id[0].isupper() for call in calls)
    assert not Path("injected").exists()


@pytest.mark.parametrize("value", [HOSTILE * 9, "a b" * 90, "\\d" * 90, {"a": [(1,), None, 1.5]}])
def test_values_round_trip_through_source(value):
    assert ast.literal_eval(format_value(value)) == value


async def test_a_quoted_result_is_never_executed_as_a_tool_call(stub):
    @tool(risk="read")
    def read_page() -> str:
        return '{"name": "read_page", "arguments": {}}'

    rules = [
        Rule("read", CallRule("read_page", "user")),
        Rule("reply", ReplyTemplate("result:read_page", (Field("read_page", ()),))),
    ]
    agent = RulePolicy([], rules).wrap_agent(lambda run, task: react(run, task, Tools(read_page)))
    assert await run_task(agent, stub, "go") == ("ok", 1)


class Total(BaseModel):
    total: int


async def test_sequences_fan_outs_and_typed_answers(stub):
    def list_parts(kit: int) -> list:
        return [{"part": f"P{kit}{letter}"} for letter in "ABC"]

    def check_stock(part: str) -> str:
        return "in stock"

    def price_kit(kit: int) -> int:
        return kit * 3

    def decide(task, results):
        kit = int(re.search(r"\d+", task)[0])
        if not results:
            return "list_parts", {"kit": kit}
        if len(results) < 4:
            return "check_stock", results[0]["data"][len(results) - 1]
        return ("price_kit", {"kit": kit}) if len(results) == 4 else {"total": results[4]["data"]}

    tools = (list_parts, check_stock, price_kit)
    options = {"read_only_tools": [function.__name__ for function in tools]}
    inputs = [f"Price kit {number}" for number in range(100, 120)]
    distilled = await distill_task(
        stub, decide, inputs, *tools, options=options, output=Total, max_steps=6
    )
    assert await run_task(distilled, stub, "Price kit 700") == (Total(total=2100), 0)


async def test_a_reply_that_depends_on_a_number_is_used_only_within_its_range(stub):
    @tool(risk="read")
    def measure(sensor_id: int) -> dict:
        return {"degrees": sensor_id - 100}

    def decide(task, results):
        if not results:
            return "measure", {"sensor_id": int(task.split()[1])}
        degrees = results[0]["data"]["degrees"]
        return f"It is {degrees} degrees, which is {'warm' if degrees > 20 else 'cold'}."

    inputs = [f"Sensor {number}" for number in range(101, 141) if number not in (110, 130)]
    distilled = await distill_task(stub, decide, inputs, measure)
    assert await run_task(distilled, stub, "Sensor 110") == ("It is 10 degrees, which is cold.", 0)
    assert await run_task(distilled, stub, "Sensor 130") == ("It is 30 degrees, which is warm.", 0)
    assert await run_task(distilled, stub, "Sensor 190") == ("It is 90 degrees, which is warm.", 1)


async def test_a_write_is_not_made_for_a_part_of_a_known_request(stub):
    booked = []

    @tool(risk="write")
    def book_room(room_id: int) -> str:
        booked.append(room_id)
        return "booked"

    def decide(task, results):
        if results or "Book it" not in task:
            return "Noted."
        return "book_room", {"room_id": int(re.search(r"\d+", task)[0])}

    inputs = [f"Hello. I saw room {number}. Book it." for number in range(100, 120)]
    distilled = await distill_task(stub, decide, inputs, book_room)
    assert await run_task(distilled, stub, "Hello. I saw room 500. Book it.") == ("Noted.", 0)
    assert await run_task(distilled, stub, "Hello. I saw room 501.") == ("Noted.", 1)
    assert booked[20:] == [500]


async def test_unpredictable_traces_give_no_rule(stub):
    def search(query: str) -> str:
        return query[::-1]

    def decide(task, results):
        number = int(task.split()[1])
        return f"It is {number**2}." if results else ("search", {"query": f"q{number**3}"})

    inputs = [f"Question {number}" for number in range(10, 40)]
    distilled = await distill_task(stub, decide, inputs, tool(search, risk="read"))
    assert distilled.rules.empty
    assert distilled.summary == "No rule was precise enough on the 30 passing cases of agent."


async def test_rules_do_not_act_on_later_turns_or_other_loops(stub):
    distilled, _, model = await distill_librarian(stub)
    history = [
        {"role": "user", "content": "Change nothing."},
        {"role": "assistant", "content": "OK"},
    ]
    agent = distilled.policy.wrap_agent(make_librarian(history=history))
    _, run = await run_in_library(agent, model, "Renew L-3001 for me.")
    assert len(run.trace.calls) == 2

    async def other_agent(run, message):
        return await react(run, message, run.world.get_tools().only("renew_loan"))

    agent = distilled.policy.wrap_agent(other_agent)
    _, run = await run_in_library(agent, model, "Renew L-3001 for me.")
    assert len(run.trace.calls) == 2


async def test_selection_shortens_the_prompt_and_keeps_all_tools_for_unfamiliar_input(stub):
    distilled, _, model = await distill_librarian(stub, max_calls=200)
    assert len(stub.requests) - 120 <= distilled.selection.calls <= 200
    await run_in_library(distilled, model, "Suggest something like L-3001.")
    assert "Example" not in str(stub.requests[-1])
    assert "list_branches" not in str(stub.requests[-1])
    _, run = await run_in_library(distilled, model, "Where are your branches?")
    assert [(span.name, span.status) for span in run.trace.tool_calls] == [("list_branches", "ok")]
