"""Values, outcomes and errors pass unchanged through flows, votes, shadows and cascades."""

import functools
import math

import pytest
from pydantic import BaseModel
from stub import make_reply

from agentlab import Case, Run, TrialError, compare
from agentlab.decisions import Classifier, ask_with_confidence, cascade, decisions_in
from agentlab.errors import StudyError, UsageError
from agentlab.flows import Rule, failure, otherwise, rules, shadow, step, success, vote
from agentlab.run.effects import execute_effect
from agentlab.trace import Span


class Ticket:
    def __init__(self, number):
        self.number = number


@pytest.fixture
def run(stub):
    return Run(stub.model())


async def test_an_iterator_reaches_the_next_step(run):
    flow = rules(
        Rule(lambda state: isinstance(state, str), step(lambda text: (int(c) for c in text))),
        otherwise(sum, final=True),
    )
    assert await flow(run, "456") == 15


async def test_votes_shadows_and_labels_distinguish_plain_instances(run):
    voters = [lambda _, number=number: Ticket(number) for number in (5, 7, 7)]
    assert (await vote(run, voters, "")).number == 7
    await shadow(voters[0], voters[1])(run, "")
    await shadow(voters[1], voters[2])(run, "")
    assert [result.agree for result in run.trace.shadows] == [False, True]
    classifier = Classifier([("invoice", Ticket(1)), ("flight", Ticket(2))], embed=None)
    assert (await classifier(run, "invoice")).value.number == 1


async def test_an_unchanged_field_is_stored_once_and_a_mutated_one_is_traced(run):
    def advance(state):
        state["count"] += 1
        if state["count"] == 4:
            state["rows"][0] = False
        return state

    flow = rules(Rule(lambda state: state["count"] == 6, len, final=True), otherwise(step(advance)))
    await flow(run, {"rows": list(range(1000)), "count": 0})
    rows = [span.input["rows"] for span in run.trace.transitions]
    assert len(set(map(id, rows))) == 2
    assert [row[0] is False for row in rows] == [False] * 4 + [True] * 3


@pytest.mark.parametrize("error_class", [UsageError, StudyError])
@pytest.mark.parametrize(
    "build",
    [
        lambda fail: step(fail, retries=2, fallback="fallback"),
        lambda fail: cascade(step(fail, fallback=failure("None.")), str, 0.5),
        lambda fail: lambda run, text: vote(run, [str, fail], text),
        lambda fail: shadow(str, fail),
    ],
)
async def test_fatal_error_propagates(run, build, error_class):
    inputs = []

    def fail(text):
        inputs.append(text)
        raise error_class("Stop.")

    with pytest.raises(error_class):
        await build(fail)(run, "x")
    assert inputs == ["x"]


async def test_fatal_error_in_a_group_propagates(run):
    def fail(_):
        raise ExceptionGroup("tasks", [ValueError(), UsageError("Stop.")])

    with pytest.raises(UsageError):
        await step(fail, fallback=0)(run, "")


async def test_an_infrastructure_failure_is_neither_agreement_nor_disagreement(run):
    async def call_server(run, _):
        async def fail(span):
            raise TrialError("tool_unavailable", "The server exited.")

        return await execute_effect(run, Span("value", "server"), fail, store=False)

    await shadow(str, call_server)(run, "x")
    await shadow(str, step(call_server, fallback="other"))(run, "x")
    await shadow(step(call_server, fallback="other"), str)(run, "x")
    await shadow(str, int)(run, "x")
    assert [result.agree for result in run.trace.shadows] == [None, None, None, False]


async def test_confidence_passes_through_nested_wrappers(run):
    def guess(confidence):
        return success("cheap", confidence)

    for cheap in (step(guess), step(step(guess), retries=1), shadow(step(guess), guess)):
        route = cascade(cheap, step(lambda _: success("dear")), 0.5)
        assert [await route(run, 0.9), await route(run, 0.1)] == ["cheap", "dear"]
        assert await cheap(run, 0.9) == "cheap"

    @functools.wraps(step(guess))
    def decorated(_):
        return success("decorated")

    decorated.__wrapped__ = guess
    assert await cascade(decorated, str, 0.5)(run, 0.9) == "decorated"


@pytest.mark.parametrize(
    ("output", "probabilities", "expected"),
    [
        (None, {">": 0.4}, 0.4),
        (None, {"-": 0.5, "3": 0.8, ".": 0.1}, 0.4),
        (None, {".": 0.4}, 0.4),
        (None, {"pay": 0.4, "_": 0.5, "bill": 1}, 0.4),
        (int, {'{"': 0.1, "value": 1, '":': 0.1, "-": 0.5, "3": 0.8, "}": 0.1}, 0.4),
        (list[str], {'{"': 0.1, "value": 1, '":': 0.1, '["': 0.1, ":": 0.4, '"]}': 0.1}, 0.4),
    ],
)
async def test_confidence_counts_the_symbols_of_an_answer(stub, output, probabilities, expected):
    answer = make_reply("".join(probabilities))
    tokens = [{"token": text, "logprob": math.log(p)} for text, p in probabilities.items()]
    answer.body["choices"][0]["logprobs"] = {"content": tokens}
    stub.script(answer)
    assert (await ask_with_confidence(Run(stub.model()), "Q", output)).confidence == expected


async def test_each_decision_is_paired_with_its_own_prompt(stub):
    class Desk(BaseModel):
        name: str

    async def route(run, _):
        await run.ask("truncated", name="route")
        with pytest.raises(TrialError):
            await run.ask("never valid", Desk, name="route")
        await run.ask("repaired", Desk, name="route")
        return await run.ask("text", name="route")

    stub.script(make_reply("bil", finish="length"), {}, {}, {}, {"name": "bills"}, "travel")
    results = await compare([route], [Case(id="a", input="")], model=stub.model())
    expected = [("repaired", {"name": "bills"}), ("text", "travel")]
    assert decisions_in(results, "route", "route") == expected
