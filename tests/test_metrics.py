"""Named graders: their columns, means, verdicts, recommendations and gate."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import asks, make_cases
from stub import make_error

from agentlab import Case, Grade, Price, Results, UsageError, compare
from agentlab.cli import main
from agentlab.results import score_statistics
from agentlab.results.data import Trial
from agentlab.results.metric_gate import MetricPair
from agentlab.results.metrics import CaseValues, Metric
from agentlab.results.paired_tests import build_verdict_rows
from agentlab.run.budget import Spending
from agentlab.trace import Span, Trace
from agentlab.views.charts import build_charts

GRADERS = {
    "correct": lambda output, expected: output.startswith(expected),
    "brevity": lambda output: Grade(score=1 / len(output.split())),
    "word_count": lambda output: len(output.split()),
}
SCORE = Metric("quality", "score_quality", "score")


async def answer_briefly(run, question):
    return "ok"


async def answer_at_length(run, question):
    return "ok and three more"


async def crash_on_odd_cases(run, question):
    if int(question.split()[1]) % 2:
        raise RuntimeError("odd")
    return "ok"


def make_results(seed=None, **scores):
    """Each variant is a list of scores, where None is excluded. `seed` adds a distinct reply."""
    case_count = max(map(len, scores.values()))
    cases = [Case(id=f"c{n}", input=n, tags=[f"t{n % 4}"]) for n in range(case_count)]
    spans = [] if seed is None else [Span("value", "random", output=seed)]
    runs = [
        Trial(name, f"c{n}", 0, Trace("", spans), "endpoint_error")
        if score is None
        else Trial(name, f"c{n}", 0, Trace("", spans), "ok", True, scores={"quality": score})
        for name, values in scores.items()
        for n, score in enumerate(values)
    ]
    return Results("m", None, list(scores), cases, runs, Spending(1, 1), grader_names=["quality"])


async def test_each_named_grader_has_a_column_an_interval_and_a_chart(stub):
    variants = {"brief": answer_briefly, "long": answer_at_length, "crashes": crash_on_odd_cases}
    results = await compare(variants, make_cases(20), model=stub.model(), grade=GRADERS)
    summary = results.summary()
    assert summary["completion"].tolist() == [1, 1, 0.5]
    assert summary["score_correct"].tolist() == [1, 1, 0.5]
    assert summary["score_brevity"].tolist() == [1, 0.25, 0.5]
    assert summary["score_word_count"].tolist() == [1, 4, 1]
    assert summary["score_correct_low"].tolist() == summary["completion_low"].tolist()
    assert 0.8 < summary.loc["brief", "score_brevity_low"] < 0.9
    assert results.trials["score_word_count"].isna().sum() == 10
    titles = [drawing.title for drawing in build_charts(results)]
    assert titles[1:4] == [f"Mean {name}, with its 95% interval" for name in GRADERS]
    assert "Mean word_count" in repr(results.chart("word_count"))
    assert "0.25 (0.21 to 0.37)" in repr(results)
    assert results.only("crashes").summary()["score_brevity"].tolist() == [0.5]
    results.save("results.json")
    assert Results.load("results.json").summary().equals(summary)
    results.report("report.html")
    assert "long is worse than brief" in Path("report.html").read_text("utf-8")


async def test_metric_selects_the_paired_comparison(stub):
    variants = {"brief": answer_briefly, "long": answer_at_length}
    results = await compare(variants, make_cases(80), model=stub.model(), grade=GRADERS)
    expected = {
        None: ("worse", 0),
        "completion": ("no worse", 0),
        "correct": ("no worse", 0),
        "brevity": ("worse", -0.75),
        "score_word_count": ("higher", 3),
    }
    for metric, (verdict, difference) in expected.items():
        row = results.versus("brief", metric=metric).loc["long"]
        assert (row.verdict, row.difference) == (verdict, difference)
        assert f"long is {verdict} than brief" in repr(results.verdict(metric=metric))
    with pytest.raises(ValueError, match="Choose from: completion, correct, brevity, word_count"):
        results.versus("brief", metric="words")


async def test_a_measurement_decides_neither_passing_nor_the_default_gate(stub):
    options = {"model": stub.model(), "grade": {"zero_or_more": lambda output: output.count(" ")}}
    cases = [Case(id=f"c{n}", input=n) for n in range(10)]
    before = await compare({"a": answer_at_length}, cases, **options)
    now = await compare({"a": answer_briefly}, cases, **options)
    assert now.trials["passed"].all() and (now.trials["score_zero_or_more"] == 0).all()
    before.save_baseline("baseline.json")
    assert now.check("baseline.json")
    assert "zero_or_more fell" in now.check("baseline.json", metric="zero_or_more").markdown()
    assert not before.check(now, metric="zero_or_more")
    wrong = await compare([answer_at_length], make_cases(), **options)
    assert not wrong.trials["passed"].any()  # The default comparison still applies.


@pytest.mark.parametrize(
    "wrap", [lambda f: f, lambda f: [f, lambda output: True], lambda f: {"q": f}]
)
async def test_a_quality_score_counts_in_the_verdict_recommendation_and_gate(stub, wrap):
    async def good(run, question):
        await run.ask(question)
        return 0.93

    async def poor(run, question):
        return 0.36

    stub.script("ok")
    options = {
        "model": stub.model(price=Price(input=1, output=1)),
        "grade": wrap(lambda output: Grade(True, score=output)),
    }
    results = await compare([good, poor], make_cases(12), **options)
    assert results.versus("good").loc["poor", "verdict"] == "worse"
    assert results.versus("poor").loc["good", "verdict"] == "better"
    assert results.recommend(0.5).variant == "good"
    assert "0.36 against 0.93 for good" in results.recommend(0.5).reason
    results.only("good").save_baseline("baseline.json")
    now = await compare({"good": poor}, make_cases(12), **options)
    assert not now.check("baseline.json")
    assert now.check("baseline.json", metric="completion")
    assert results.only("good").check("baseline.json")


async def test_a_crash_scores_the_minimum_and_an_outage_is_excluded(stub):
    stub.script(make_error(500))
    results = await compare(
        [crash_on_odd_cases, asks],
        make_cases(4),
        model=stub.model(retries=0),
        grade=lambda output: Grade(score=0.8),
    )
    assert results.trials["score"].fillna(-1).tolist() == [0.8, 0, 0.8, 0, -1, -1, -1, -1]
    assert results.summary()["score"].fillna(-1).tolist() == [0.4, -1]
    assert results.versus("asks", metric="score").iloc[0].verdict == "undecided"
    assert "unknown" in repr(results) and results.chart("score")


async def test_a_failure_with_no_score_gets_the_minimum_and_nan_is_omitted(stub):
    values = [False, Grade(score=-2), Grade(score=math.nan), Grade(score=4)]

    async def echo(run, index):
        return index

    cases = [Case(id=n, input=n) for n in range(4)]
    grade = {"q": lambda output: values[output], "m": lambda output: np.float32(output or "nan")}
    results = await compare([echo], cases, model=stub.model(), grade=grade)
    assert results.trials["score_q"].fillna(99).tolist() == [-2, -2, 99, 4]
    assert results.trials["score_m"].fillna(99).tolist() == [99, 1, 2, 3]
    assert build_charts(results, ["q"])[0].x.start < 0


@pytest.mark.parametrize(
    ("grade", "message"),
    [
        ({"a": lambda case: case.id == "c0" or 0}, "a number for every trial or for none"),
        ({"a": lambda output: "good"}, "a returned 'good'"),
        ({"a": lambda output: Grade(score=math.inf)}, "finite"),
        ({"a": "exact"}, "list or dict of functions"),
        ({1: bool}, "printable string"),
        ({"completion": bool}, "already use the name"),
        (lambda output: 0.5, "named grader"),
    ],
)
async def test_an_invalid_metric_raises_usage_error(stub, grade, message):
    with pytest.raises(UsageError, match=message):
        await compare([answer_briefly], make_cases(2), model=stub.model(), grade=grade)


async def test_stop_early_waits_for_the_verdict_on_a_score(stub):
    variants = {"brief": answer_briefly, "long": answer_at_length}
    options = {"model": stub.model(), "grade": GRADERS, "stop_early": True}
    results = await compare(variants, make_cases(100), **options)
    assert len(results.cases) == 20 and results.versus("brief").iloc[0].verdict == "worse"


def test_missing_trials_withhold_a_verdict_on_a_score():
    results = make_results(old=[0.6] * 20, new=[0.5] * 10 + [None] * 10)
    assert results.versus("old", metric="quality").iloc[0].withheld
    assert results.versus("old").iloc[0].verdict == "undecided"
    check = make_results(1, old=[0.5] * 10 + [None] * 10).check(make_results(2, old=[0.6] * 20))
    assert "inconclusive" in check.markdown() and not check


def test_the_gate_finds_a_loss_on_one_tag_or_on_unchanged_replies():
    before = [0.5] * 40
    uneven = [0.2 if n % 4 == 0 else 0.6 for n in range(40)]
    assert (
        "fell on the tag t0"
        in make_results(1, a=uneven).check(make_results(2, a=before)).markdown()
    )
    one_loss = [0.1, *before[1:]]
    assert make_results(1, a=one_loss).check(make_results(2, a=before))
    check = make_results(1, a=one_loss).check(make_results(1, a=before))
    assert not check and "`a` has a lower `quality`: `c0`" in check.markdown()


async def test_the_gate_names_a_score_that_only_one_side_has(stub):
    plain = await compare([answer_briefly], make_cases(2), model=stub.model())
    scored = await compare([answer_briefly], make_cases(2), model=stub.model(), grade=GRADERS)
    assert plain.check(scored).faults == ["The metric brevity is missing."]
    assert scored.check(plain) and "brevity has no baseline" in scored.check(plain).markdown()
    with pytest.raises(ValueError, match="The baseline has no metric 'brevity'"):
        scored.check(plain, metric="brevity")


def test_the_permutation_test_is_exact():
    assert score_statistics.compute_paired_p_value(np.full(8, -0.3)) == 2 / 256
    # Of the 16 assignments of signs, 2 give a sum of at most -0.8.
    assert score_statistics.compute_loss_p_value(np.array([0.1, -0.2, -0.3, -0.4, 0])) == 2 / 16


DISTRIBUTIONS = {
    "uniform": (lambda rng, size: rng.random(size), 0.5),
    "skewed": (lambda rng, size: rng.beta(8, 1, size), 8 / 9),
    "rare crash": (lambda rng, size: rng.beta(18, 2, size) * (rng.random(size) > 0.1), 0.81),
    "thirds": (lambda rng, size: rng.binomial(3, 0.9, size) / 3, 0.9),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_false_alarms_and_coverage_by_simulation(name):
    sample, mean = DISTRIBUTIONS[name]
    rng = np.random.default_rng(0)
    pairs = sample(rng, (500, 2, 30))
    rows = [build_verdict_rows([a - b], 0.05, False, metric=SCORE)[0] for a, b in pairs]
    assert np.mean([row["verdict"] in ("better", "worse") for row in rows]) < 0.07
    assert np.mean([row["difference_low"] <= 0 <= row["difference_high"] for row in rows]) > 0.93
    intervals = [score_statistics.compute_mean_interval(a, (0, 1)) for a, _ in pairs]
    assert np.mean([low <= mean <= high for low, high in intervals]) > 0.93


def test_a_rare_total_loss_at_the_margin_is_seldom_no_worse():
    rng = np.random.default_rng(0)
    samples = rng.normal(0, 0.01, (300, 60)) - (rng.random((300, 60)) < 0.05)
    rows = [build_verdict_rows([d.clip(-1)], 0.05, False, metric=SCORE)[0] for d in samples]
    assert np.mean([row["verdict"] == "no worse" for row in rows]) < 0.04


def test_false_alarms_of_the_gate_on_a_score_with_tags():
    rng = np.random.default_rng(0)
    cases = make_results(a=[0] * 32).cases
    alarm_count = 0
    for _ in range(400):
        frames = (pd.DataFrame({"a": rng.beta(8, 2, 32)}, [c.id for c in cases]) for _ in range(2))
        now, before = (CaseValues(SCORE, frame, frame, frame) for frame in frames)
        pair = MetricPair(now, before, lambda new, old: pd.concat([new, old], axis=1))
        alarm_count += bool(pair.calculate_change(cases, 0.05, False, lambda _: False).faults)
    assert alarm_count / 400 < 0.065


async def crash_always(run, question):
    raise RuntimeError("always")


async def test_a_saved_subset_of_crashed_trials_keeps_the_minimum(stub):
    variants = [answer_briefly, crash_always]
    results = await compare(variants, make_cases(2), model=stub.model(), grade=GRADERS)
    results.only("crash_always").save("crashed.json")
    row = Results.load("crashed.json").summary().iloc[0]
    assert [row["score_correct"], row["score_brevity"]] == [0, 0]
    assert math.isnan(row["score_word_count"])


async def test_the_check_command_takes_a_metric(stub, capsys):
    for variant in (answer_briefly, answer_at_length):
        results = await compare({"a": variant}, make_cases(8), model=stub.model(), grade=GRADERS)
        results.save(f"{variant.__name__}.json")
    arguments = ["check", "answer_at_length.json", "--baseline", "answer_briefly.json", "--metric"]
    assert main([*arguments, "correct"]) == 0
    assert main([*arguments, "word_count"]) == 1
    assert "word_count rose" in capsys.readouterr().out.replace("\\", "")
    assert main([*arguments, "length"]) == 1
    assert "There is no metric 'length'" in capsys.readouterr().err


async def test_scores_are_the_minimum_when_every_trial_crashes(stub):
    def is_correct(output, expected) -> bool:
        return output == expected

    graders = GRADERS | {"correct": is_correct}
    results = await compare([crash_always], make_cases(2), model=stub.model(), grade=graders)
    for graded in (results, await results.regrade(graders)):
        row = graded.summary().iloc[0]
        assert [row["score_correct"], row["score_brevity"]] == [0, 0]
        assert math.isnan(row["score_word_count"])


async def test_the_cases_of_results_gain_no_expected_value(stub):
    results = await compare([answer_briefly], [Case(id="a", input="b")], model=stub.model())
    assert (await compare([answer_briefly], results.cases, model=stub.model())).runs[0].passed
