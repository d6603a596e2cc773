"""Verdicts on studies with excluded or unfinished trials, and other limits on their validity."""

import itertools
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from helpers import asks, make_cases

from agentlab import Case, Price, Results, compare
from agentlab.results.data import Trial
from agentlab.run.budget import Spending
from agentlab.study.sampling import SequentialTest
from agentlab.trace import Trace

OUTCOMES = {"P": ("ok", True), "F": ("ok", False), "C": ("error", False)}
OUTCOMES["X"] = ("endpoint_error", None)


def make_results(tags=lambda index: [], **outcomes):
    """Each variant is a string with a key of OUTCOMES for each case."""
    case_count = max(map(len, outcomes.values()))
    study_cases = [Case(id=f"c{n}", input=n, tags=tags(n)) for n in range(case_count)]
    runs = [
        Trial(name, f"c{n}", 0, Trace(""), *OUTCOMES[key], latency=1.0)
        for name, keys in outcomes.items()
        for n, key in enumerate(keys)
    ]
    return Results("m", None, list(outcomes), study_cases, runs, Spending(1, 1))


def test_excluded_trials_are_counted_and_not_scored():
    results = make_results(old="PPPP", new="PPXX", down="XXXX")
    summary = results.summary()
    assert summary["completion"].tolist()[:2] == [1, 1]
    assert summary.loc["down", ["completion", "cost"]].isna().all()
    assert summary["excluded"].tolist() == [0, 2, 4]
    assert (summary.iloc[1] / summary.iloc[0])["trials"] < 1
    assert results.versus("old")["excluded"].tolist() == [2, 4]
    assert results.steps().loc["down", "excluded"].tolist() == [4]
    assert results.failures()["excluded"].tolist() == [True, True]
    results.report("report.html")
    for text in (repr(results), repr(results.verdict()), Path("report.html").read_text("utf-8")):
        assert "6 trials excluded from every rate because of endpoint_error" in text
    with pytest.raises(ValueError, match="endpoint_error: 6"):
        results.save_baseline("baseline.json")


@pytest.mark.parametrize(
    ("scored", "verdict"),
    [("F" * 20 + "P" * 177, "worse"), ("F" * 6 + "P" * 191, None), ("P" * 197, "no worse")],
    ids=["worse", "withheld", "no_worse"],
)
def test_a_verdict_is_given_only_if_every_imputation_agrees(scored, verdict):
    old = "P" * 198 + "FF"
    row = make_results(old=old, new=scored + "XXX").versus("old").iloc[0]
    possible_verdicts = {
        make_results(old=old, new=scored + "".join(imputed)).versus("old")["verdict"].iloc[0]
        for imputed in itertools.product("PF", repeat=3)
    }
    assert (row.verdict, row.withheld) == (verdict or "undecided", verdict is None)
    assert (possible_verdicts == {verdict}) if verdict else len(possible_verdicts) > 1


def test_trials_that_never_started_are_missing():
    complete = make_results(old="P" * 40, new="F" * 10 + "P" * 30)
    runs = [trial for trial in complete.runs if int(trial.case[1:]) < 10]
    results = replace(complete, runs=runs, stopped="Stopped after 20 of 80 trials.")
    text = repr(results.verdict())
    assert "partial" in text and "60 missing trials could change it" in text
    assert results.failures().loc[("old", "stopped (partial run)"), "trials"] == 30
    assert not results.recommend(0.5) and "partial" in results.recommend(0.5).reason


def test_recommend_needs_the_same_choice_under_each_imputation():
    assert make_results(a="P" * 99 + "X").recommend(0.9).variant == "a"
    assert not make_results(a="P" * 80 + "X" * 20).recommend(0.9)


def test_the_gate_is_inconclusive_when_excluded_trials_could_fail_it():
    before = make_results(a="P" * 40)
    check = make_results(a="P" * 39 + "X").check(before)
    assert check and check.notes == ["Excluded trials of a now: endpoint_error: 1."]
    check = make_results(a="P" * 30 + "X" * 10).check(before)
    assert not check and "inconclusive" in check.changes[0].faults[0]


@pytest.mark.parametrize(
    ("old", "new", "is_settled"),
    [("P", "P", True), ("P", "X", False), ("C", "C", False), ("P", "F", True)],
)
def test_stop_early_needs_a_verdict(old, new, is_settled):
    results = make_results(old=old * 200, new=new * 200)
    assert SequentialTest(results.variants, "old").is_settled(results.runs) == is_settled


def test_zero_completion_does_not_get_the_no_worse_verdict():
    results = make_results(old="C" * 100, new="C" * 100)
    assert results.versus("old")["verdict"]["new"] == "undecided"
    assert "new completed no case: every trial ended in an error." in repr(results.verdict())


def test_a_regressed_tag_is_named_among_many():
    results = make_results(
        lambda index: [f"tag{index // 8}"],
        old="P" * 392 + "F" * 8,
        new="F" * 8 + "P" * 8 + "FP" + "P" * 382,
    )
    assert results.versus("old")["worse_tags"]["new"] == ["tag0"]
    assert "new is worse than old on cases tagged tag0." in repr(results.verdict())


def test_the_best_of_a_grid_has_a_simultaneous_interval():
    results = make_results(**{f"v{n}": "P" * (20 + n % 4) + "F" * (10 - n % 4) for n in range(8)})
    row = results.summary().loc["v3"]
    assert row.simultaneous_low == pytest.approx(0.515, abs=0.005)
    assert "v3 has the highest completion of 8 variants" in repr(results.verdict())


def test_the_report_names_the_score_test_for_fractional_differences():
    results = make_results(old="PPPP", new="PFFP")
    results.runs += [replace(trial, repeat=1, passed=True) for trial in results.runs]
    results.report("report.html")
    assert "Paired by case, with the score test." in Path("report.html").read_text("utf-8")


def test_each_grader_has_its_own_score_column():
    results = make_results(a="PP")
    results.runs[0].scores = {"similarity": 0.9, "length": 120}
    assert results.summary().loc["a", ["score_similarity", "score_length"]].tolist() == [0.9, 120]


def test_the_latency_ratio_is_withheld_with_its_reason():
    results = make_results(old="PPP", new="PPP")
    for trial in results.runs[:3]:
        trial.loop_delay = 5.0
    assert pd.isna(results.versus("old")["latency_ratio"]["new"])
    assert "Latency ratios are withheld for old." in repr(results.verdict())


async def test_an_unpriced_call_makes_the_mean_cost_unknown(stub):
    async def escalate(run, question):
        if question.endswith("0"):
            return await run.ask(question)
        return await run.using(stub.model("unpriced")).ask(question)

    model = stub.model(price=Price(input=1, output=1))
    results = await compare([asks, escalate], make_cases(3), model=model)
    assert results.summary()["cost"].isna().tolist() == [False, True]
