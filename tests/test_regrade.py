"""Grading finished or saved results again."""

from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from enum import Enum
from pathlib import Path

import pytest
from helpers import asks, make_cases
from pydantic import BaseModel
from stub import get_last_message, make_error

from agentlab import (
    Case,
    Grade,
    Price,
    ReplayMiss,
    Results,
    UsageError,
    compare,
    grade_step,
    rubric,
)


class Colour(Enum):
    RED = "red"


class Order(BaseModel):
    items: list[str]
    due: date


async def echo(run, value):
    return value


def reply_or_judge(request):
    if request.get("response_format"):
        return {"why": "because", "met": "polite" in get_last_message(request)}
    return "ok"


def reload_results(results):
    results.save("results.json")
    return Results.load("results.json")


@pytest.mark.parametrize("is_loaded", [False, True])
async def test_regrade_returns_new_results_and_calls_no_variant(stub, is_loaded):
    stub.script("ok")
    results = await compare([asks], make_cases(3, expected="no"), model=stub.model(), repeats=2)
    results = reload_results(results) if is_loaded else results
    before = results.trials
    grade = {"short": lambda output: len(output) < 3, "calls": lambda trace: len(trace.calls)}
    regraded = await results.regrade(grade)
    assert len(stub.requests) == 6 and regraded.spent.calls == 0
    assert isinstance(regraded, Results) and regraded.grader_digest != results.grader_digest
    assert regraded.trials["passed"].all() and regraded.trials["reason"].isna().all()
    assert regraded.summary()["score_calls"].tolist() == [1]
    assert regraded.trials["input_tokens"].equals(before["input_tokens"])
    assert not any(trial.passed for trial in results.runs)
    assert (await regraded.regrade(None)).trials.equals(before)


async def test_graders_get_the_original_types_after_loading(stub):
    @dataclass
    class Local:
        amount: Decimal

    values = [
        Order(items=["lamp"], due=date(2025, 3, 4)),
        [Local(Decimal("1.50")), Local(Decimal(2))],
        {1: (Colour.RED, {date(2025, 1, 1)}), "b": b"bytes"},
        {"a": [1.5, None]},
        None,
    ]
    cases = [Case(id=n, input=value, expected=value) for n, value in enumerate(values)]
    results = reload_results(await compare([echo], cases, model=stub.model()))
    seen = []
    await results.regrade(lambda output, expected: seen.append((output, expected)) or True)
    assert seen == [(value, value) for value in values]


async def test_no_expected_value_differs_from_an_expected_none(stub):
    cases = [Case(id="absent", input=1), Case(id="none", input=1, expected=None)]
    results = reload_results(await compare([echo], cases, model=stub.model()))
    assert (await results.regrade(None)).trials["passed"].tolist() == [True, False]


async def test_a_class_that_cannot_be_restored_is_named(stub):
    order = Order(items=["lamp"], due=date(2025, 3, 4))
    results = await compare([echo], [Case(id="a", input=order, expected=order)], model=stub.model())
    results.save("results.json")
    path = Path("results.json")
    path.write_text(path.read_text().replace(":Order", ":Removed"))
    assert (await Results.load(path).regrade(None)).runs[0].passed
    with pytest.raises(UsageError, match=r"saved Removed .* Define or import"):
        await Results.load(path).regrade(lambda output: output.due.year == 2025)
    opaque = await compare([echo], [Case(id="a", input=object())], model=stub.model())
    with pytest.raises(UsageError, match="saved object"):
        await opaque.regrade(lambda output, expected: output == expected)
    assert (await opaque.regrade(lambda trace: True)).runs[0].passed


async def test_regrade_repairs_grader_errors_and_keeps_other_failures(stub):
    async def variant(run, question):
        return await run.ask(question) if question.endswith("0") else 1 / int(question[-1] == "1")

    stub.script(make_error(500))
    options = {"model": stub.model(retries=0), "grade": lambda output: output.missing}
    results = await compare([variant], make_cases(3), **options)
    assert results.trials["status"].tolist() == ["endpoint_error", "grader_error", "error"]
    trials = (await results.regrade({"q": lambda output: Grade(score=0.5)})).trials
    assert trials["status"].tolist() == ["endpoint_error", "ok", "error"]
    assert trials["score_q"].fillna(-1).tolist() == [-1, 0.5, 0]
    assert trials["error"].notna().tolist() == [True, False, True]


async def test_regrade_refuses_a_world_a_baseline_and_an_unknown_judge(stub):
    results = await compare([echo], make_cases(), model=stub.model(), world=dict)
    with pytest.raises(UsageError, match="'state' takes `world`, which is gone"):
        await results.regrade({"state": lambda world: not world})
    with pytest.raises(UsageError, match="judge=Model"):
        await reload_results(results).regrade(rubric("Is polite."))
    results.save_baseline("baseline.json")
    with pytest.raises(UsageError, match="baseline holds no outputs"):
        await Results.load("baseline.json").regrade(lambda output: True)


async def test_judge_calls_are_recorded_and_billed(stub):
    stub.script(reply_or_judge)
    judge = stub.model("judge", price=Price(input=10, output=10))
    options = {"model": stub.model(), "judge": judge, "recording": "rec"}
    results = await compare([asks], make_cases(2), grade=rubric("Is polite."), **options)
    grade = {"tone": rubric("Is polite.", "Rhymes.")}
    with pytest.raises(ReplayMiss):
        await results.regrade(grade, mode="replay")
    regraded = await results.regrade(grade)
    assert len(stub.requests) == 6 and regraded.spent.calls == 2  # only the new criterion
    assert regraded.trials["score_tone"].tolist() == [0.5, 0.5]
    assert regraded.trials["judge_cost"].tolist() == pytest.approx([2e-3, 2e-3])
    again = await reload_results(results).regrade(
        grade, judge=judge, recording="rec", mode="replay"
    )
    direct = await compare([asks], make_cases(2), grade=grade, mode="replay", **options)
    assert again.trials.equals(regraded.trials) and direct.trials.equals(regraded.trials)
    forked = await regraded.fork("asks", "c0", 1, result="ok")
    assert forked.trials["score_tone"].tolist() == [0.5]
    assert "judge_cost" not in (await regraded.regrade(None)).trials


async def test_a_spending_cap_stops_regrade_and_a_rerun_continues(stub):
    stub.script(reply_or_judge)
    results = await compare([echo], make_cases(5), model=stub.model())
    with pytest.warns(UserWarning, match="Stopped after 2 of 5"):
        partial = await results.regrade(rubric("Is polite."), max_tokens=200, concurrency=1)
    assert partial.trials["status"].tolist() == ["ok"] * 2 + ["stopped"] * 3
    complete = await results.regrade(rubric("Is polite."))
    assert complete.trials["passed"].all() and len(stub.requests) == 5


async def test_regrading_with_only_measurements_keeps_each_outcome(stub):
    options = {"model": stub.model(), "world": dict}
    results = await compare([echo], make_cases(2), grade=lambda case: case.id == "c0", **options)
    trials = (await results.regrade({"length": lambda output: len(output)})).trials
    assert trials["passed"].tolist() == [True, False]
    assert trials["score_length"].tolist() == [10, 10]


async def test_a_crashed_trial_that_passed_one_step_fails_a_new_check(stub):
    async def crash_on_first_case(run, question):
        return 1 / int(question.split()[1])

    cases = make_cases(2, expected=None)
    results = await compare([crash_on_first_case], cases, model=stub.model(), grade=grade_step())
    assert list(results.trials["passed"]) == [True, True]
    regraded = await results.regrade({"is_one": lambda output: output == 1})
    assert list(regraded.trials["passed"]) == [False, True]


async def test_infinity_and_nan_are_restored_after_loading(stub):
    value = {"limits": [float("-inf"), 1.5, float("inf")], "mean": float("nan")}
    results = await compare([echo], [Case(id="a", input=value, expected=value)], model=stub.model())
    regraded = await reload_results(results).regrade(
        lambda output, expected: repr(output) == repr(expected) == repr(value)
    )
    assert regraded.runs[0].passed
