import math
import random
import sys
from enum import Enum

import pytest
from helpers import asks, make_cases, run_single_trial
from stub import get_last_message, make_error, make_reply

from agentlab import Case, ModelUnavailable, Run, compare
from agentlab.decisions import (
    Classifier,
    ask_with_confidence,
    cascade,
    decisions_in,
    take_back,
    trade_off,
)
from agentlab.flows import Outcome, failure, step, success


class Desk(Enum):
    BILLS = "bills"
    TRAVEL = "travel"


WORDS = {Desk.BILLS: ["invoice", "payment", "refund"], Desk.TRAVEL: ["flight", "hotel", "luggage"]}


def make_examples(count, seed):
    """Return `count` examples, of which every fifth has no keyword for its label."""
    rng = random.Random(seed)
    examples = []
    for n in range(count):
        desk = rng.choice(list(Desk))
        topic = rng.choice(WORDS[desk]) if n % 5 else "thing"
        examples.append((f"about my {topic} {rng.randrange(1000)}", desk))
    return examples


async def decide(run, text) -> Desk:
    return await run.ask(text, Desk, name="desk")


@pytest.mark.parametrize("held_out", [None, make_examples(300, 1)], ids=["folds", "given"])
async def test_model_is_called_only_at_low_classifier_confidence(stub, monkeypatch, held_out):
    stub.script({"value": "travel"})
    test_cases = [
        Case(id="plain", input="my invoice", expected=Desk.BILLS),
        Case(id="vague", input="about my thing", expected=Desk.TRAVEL),
    ]
    for mode in ("record", "replay"):
        classifier = Classifier(make_examples(300, 0), embed=None)
        variant = take_back(decide, classifier, held_out=held_out, margin=0.02)
        results = await compare([variant], test_cases, model=stub.model(), mode=mode)
        assert results.trials[["passed", "calls"]].values.tolist() == [[True, 0], [True, 1]]
        monkeypatch.setitem(sys.modules, "sklearn.feature_extraction.text", None)


async def test_direct_call_returns_the_declared_label_type(stub):
    as_data = [(text, desk.value) for text, desk in make_examples(200, 0)]
    variant = take_back(decide, Classifier(as_data, embed=None))
    run = Run(stub.model())
    assert [await variant(run, "lost luggage") for _ in range(2)] == [Desk.TRAVEL] * 2


async def test_take_back_accepts_a_decision_that_returns_an_outcome(stub):
    async def decide_with_outcome(run, text) -> Outcome[Desk]:
        return success(await decide(run, text))

    variant = take_back(decide_with_outcome, Classifier(make_examples(200, 0), embed=None))
    assert await variant(Run(stub.model()), "lost luggage") == Desk.TRAVEL and not stub.requests


def test_too_few_examples_are_rejected():
    with pytest.raises(ValueError, match="20 examples cannot show"):
        take_back(decide, make_examples(20, 0) * 9)
    with pytest.raises(ValueError, match="two labels"):
        Classifier([("a", 1), ("b", 1)])


async def test_recorded_calls_become_examples(stub):
    stub.script("nonsense", {"value": "bills"})
    results = await compare([decide], make_cases(2), model=stub.model(), concurrency=1)
    expected = [("question 0", "bills"), ("question 1", "bills")]
    assert decisions_in(results, "decide", "desk") == decisions_in(results, "decide") == expected


async def test_trade_off_predicts_the_cascade_results(stub):
    async def cheap(run, question):
        number = int(question.split()[1])
        if number == 0:
            return failure("no guess")
        return success("ok" if number >= 30 or number % 2 else "no", number / 200)

    async def dear(run, question):
        return await run.ask(question)

    stub.script(lambda request: "no" if get_last_message(request).endswith("199") else "ok")
    curve = trade_off(
        await compare([cheap, dear], make_cases(200), model=stub.model()), "cheap", "dear"
    )
    assert len(stub.requests) == 200 and curve.choose(margin=0.001) > 1
    threshold = curve.choose()
    row = curve.at(threshold)
    assert row.difference_low > -0.05 and 0.1 < threshold < 0.15
    actual = (
        await compare([cascade(cheap, dear, threshold)], make_cases(200), model=stub.model())
    ).summary()
    assert actual[["completion", "tokens", "no_call"]].iloc[0].tolist() == pytest.approx(
        [row.completion, row.tokens, row.calls_saved]
    )
    assert row.calls_saved_low < row.calls_saved < row.calls_saved_high
    assert "never trusted" in curve.chart().bundle["image/svg+xml"]


async def test_confidence_is_computed_from_answer_tokens(stub):
    answer = make_reply({"value": "bills"})
    tokens = [{"token": '{"', "logprob": -9}, {"token": "bills", "logprob": math.log(0.4)}]
    answer.body["choices"][0]["logprobs"] = {"content": tokens}
    stub.script(answer, {"value": "bills"})

    async def ask_desk(run, text):
        return await ask_with_confidence(run, text, Desk)

    row = await run_single_trial(ask_desk, stub.model(), "bills")
    assert (row.passed, row.confidence) == (True, 0.4)


@pytest.mark.parametrize("mode", ["record", "replay"])
async def test_an_endpoint_without_log_probabilities_stops_the_comparison(stub, mode):
    variant = cascade(step(ask_with_confidence, fallback=failure("none")), asks, 0.5)
    for current_mode in ("record", mode):
        with pytest.raises(ModelUnavailable, match="no log-probabilities"):
            await compare(
                [variant], make_cases(9), model=stub.model(), concurrency=1, mode=current_mode
            )
    assert len(stub.requests) == 1


async def test_cascade_propagates_errors_of_the_cheap_step(stub):
    def raise_key_error(text):
        return {}[text]

    async def ask_typed(run, text):
        return success(await decide(run, text))

    row = await run_single_trial(cascade(raise_key_error, asks, 0.5), stub.model())
    assert (row.status, row.calls) == ("error", 0) and "KeyError" in row.error
    assert (
        await run_single_trial(
            cascade(step(raise_key_error, fallback=failure("no")), asks, 0.5), stub.model()
        )
    ).passed
    assert (
        await run_single_trial(cascade(ask_typed, asks, 0.5), stub.model())
    ).passed  # "ok" is not a valid Desk
    stub.script(make_error(400), "ok")
    row = await run_single_trial(cascade(ask_typed, asks, 0.5), stub.model(), mode="fresh")
    assert row.status == "bad_request"


async def test_trade_off_counts_a_step_exception_as_a_failure(stub):
    async def cheap(run, question):
        return success("ok", 0.5 / int(question.split()[1]))

    curve = trade_off(
        await compare([cheap, asks], make_cases(4), model=stub.model()), "cheap", "asks"
    )
    actual = await compare([cascade(cheap, asks, 0.3)], make_cases(4), model=stub.model())
    assert curve.at(0.3).completion == actual.summary()["completion"].iloc[0] == 0.75
