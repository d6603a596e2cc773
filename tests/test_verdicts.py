import numpy as np
import pandas as pd
import pytest
from helpers import asks, make_cases
from stub import get_last_message

from agentlab import Price, Results, compare, grid
from agentlab.results import paired_tests, statistics
from agentlab.results.data import Trial
from agentlab.study import sampling
from agentlab.trace import Trace


def make_variant(passing_indexes, calls=0):
    async def variant(run, question):
        for _ in range(calls):
            await run.ask(question)
        return "ok" if int(question.split()[1]) in passing_indexes else "no"

    return variant


async def test_each_verdict_is_computed_and_described(stub):
    pass_counts = {"base": 120, "up": 150, "down": 90, "same": 120}
    variants = {name: make_variant(range(count)) for name, count in pass_counts.items()}
    variants["unsure"] = make_variant(range(12, 130))
    results = await compare(variants, make_cases(200), model=stub.model())
    table = results.versus("base")
    assert list(table.verdict) == ["better", "worse", "no worse", "undecided"]
    assert table.difference_low["same"] == pytest.approx(-3.8415 / 203.8415, abs=1e-5)
    assert table.more_cases.isna().tolist() == [True, True, True, False]
    assert results.versus("base", margin=0).verdict["same"] == "undecided"
    text = repr(results.verdict(min_completion=0.6))
    assert "same is no worse than base, within 5 points." in text
    assert f"undecided: about {table.more_cases['unsure']} more cases" in text
    assert "up is the cheapest design" in text


def test_estimated_additional_cases_give_a_verdict():
    differences = np.array([1.0] * 3 + [-1.0] + [0.0] * 16)
    scale = 1 + paired_tests.build_verdict_rows([differences], 0, False)[0]["more_cases"] / 20
    outcomes = [
        paired_tests.build_verdict_rows([np.tile(differences, n)], 0, False)[0]
        for n in (int(scale) - 1, int(scale) + 1)
    ]
    assert [row["verdict"] == "undecided" for row in outcomes] == [True, False]


async def test_repeats_are_not_independent_samples_and_yield_pass_k(stub):
    variants = {"a": make_variant(range(5)), "b": make_variant(range(9))}
    tables = [
        (await compare(variants, make_cases(10), model=stub.model(), repeats=n))
        .versus("a")
        .iloc[:, :10]
        for n in (1, 5)
    ]
    assert tables[0].equals(tables[1])
    stub.script("ok", "ok", "ok", "no")
    results = await compare([asks], make_cases(), model=stub.model(), repeats=4, concurrency=1)
    assert [results.pass_k(k)["asks"] for k in (1, 2, 3, 4)] == pytest.approx([0.75, 0.5, 0.25, 0])


async def test_recommend_selects_the_cheapest_qualified_variant(stub):
    variants = {
        "expensive": make_variant(range(100), calls=2),
        "cheap": make_variant(range(98), calls=1),
        "lucky": make_variant(range(91)),
    }
    results = await compare(
        variants, make_cases(100), model=stub.model(price=Price(input=1, output=1))
    )
    assert results.recommend(min_completion=0.9).variant == "cheap"
    assert "More cases might show the same of lucky" in str(results.recommend(0.9))
    assert not results.recommend(0.99) and "No design is shown" in str(results.recommend(0.99))
    with pytest.raises(ValueError, match="min_completion is a fraction"):
        results.recommend(90)


def simulate_differences(rng, variant_rate, baseline_rate, count, repeats=1, studies=1500):
    """Return paired differences for `studies` studies of `count` cases of varying difficulty."""
    case_effects = rng.uniform(-1, 1, (studies, count)) * min(
        variant_rate, baseline_rate, 1 - variant_rate, 1 - baseline_rate
    )
    return (
        rng.binomial(repeats, variant_rate + case_effects)
        - rng.binomial(repeats, baseline_rate + case_effects)
    ) / repeats


@pytest.mark.parametrize("repeats", [1, 4])
@pytest.mark.parametrize("count", [20, 100])
@pytest.mark.parametrize(("variant_rate", "baseline_rate"), [(0.5, 0.5), (0.85, 0.6), (0.97, 0.99)])
def test_difference_intervals_have_nominal_coverage(variant_rate, baseline_rate, count, repeats):
    differences = simulate_differences(
        np.random.default_rng(1), variant_rate, baseline_rate, count, repeats, 4000
    )
    low, high = statistics.compute_difference_interval(
        differences.clip(0).sum(1), (-differences).clip(0).sum(1), count
    )
    assert (
        (low <= variant_rate - baseline_rate) & (variant_rate - baseline_rate <= high)
    ).mean() >= 0.94


def test_ratio_intervals_have_nominal_coverage():
    rng = np.random.default_rng(2)
    draws = rng.lognormal(0, 0.6, (2000, 1, 40)) * rng.lognormal(0, 0.5, (2000, 2, 40))
    outcomes = [
        statistics.compute_ratio_interval(3 * current, baseline) for current, baseline in draws
    ]
    assert np.mean([low <= 3 <= high for _, low, high in outcomes]) >= 0.93


@pytest.mark.parametrize(("variants", "repeats"), [(1, 1), (4, 1), (1, 5)])
def test_familywise_error_rate_is_at_most_alpha(variants, repeats):
    differences = simulate_differences(
        np.random.default_rng(3), 0.7, 0.7, 60, repeats, 2000 * variants
    )
    p_values = np.reshape(
        [statistics.compute_paired_p_value(study) for study in differences], (-1, variants)
    )
    assert np.mean([statistics.adjust_p_values(study).min() <= 0.05 for study in p_values]) <= 0.05


@pytest.mark.parametrize(
    "test", [statistics.compute_paired_p_value, statistics.compute_anytime_p_value]
)
def test_false_positive_rate_is_bounded_with_unequal_variances(test):
    rng = np.random.default_rng(5)
    differences = rng.binomial(1, 0.8, (2000, 100)) - rng.binomial(3, 0.8, (2000, 100)) / 3
    assert np.mean([test(study) <= 0.05 for study in differences]) <= 0.05


def find_stopping_points(differences):
    checkpoints = range(sampling.ROUND_SIZE, differences.shape[1] + 1, sampling.ROUND_SIZE)
    return [
        next(
            (n for n in checkpoints if statistics.compute_anytime_p_value(study[:n]) <= 0.05), None
        )
        for study in differences
    ]


def test_stopping_early_stays_valid_and_saves_half():
    rng = np.random.default_rng(4)
    assert (
        np.mean(
            [
                n is not None
                for n in find_stopping_points(simulate_differences(rng, 0.6, 0.6, 400, 1, 500))
            ]
        )
        <= 0.05
    )
    for variant_rate, baseline_rate in ((0.85, 0.6), (0.625, 0.375)):
        differences = simulate_differences(rng, variant_rate, baseline_rate, 200, 1, 600)
        stops = np.array([n or 200 for n in find_stopping_points(differences)])
        assert stops.mean() <= 100
        observed = differences * (np.arange(200) < stops[:, None])
        sums = observed.clip(0).sum(1), (-observed).clip(0).sum(1)
        low, high = statistics.compute_difference_interval(*sums, stops, 0.005)
        assert ((low <= 0.25) & (high >= 0.25)).mean() >= 0.95


async def test_a_comparison_stops_early_and_replays_the_same(stub):
    variants = {"base": make_variant(range(100), 1), "good": make_variant(range(200), 1)}
    for mode, concurrency in (("record", 3), ("replay", 64)):
        options = {"mode": mode, "concurrency": concurrency, "stop_early": True}
        results = await compare(variants, make_cases(200), model=stub.model(), **options)
        assert len(stub.requests) == 2 * len(results.cases) <= 60 and not results.stopped
    results.save("saved.json")
    row = Results.load("saved.json").versus("base").iloc[0]
    assert row.verdict == "better" and row.p_value > 2 * 0.5**row.wins


async def test_a_pilot_estimates_the_full_cost_and_its_replies_are_reused(stub):
    async def prepared(run, question):
        await run.shared(asks, "history")
        return await run.ask(question)

    model = stub.model(price=Price(input=1, output=1))
    pilot = await compare([asks, prepared], make_cases(50), model=model, pilot=5)
    assert len(stub.requests) == 11 and "All 50 cases would take about 10,100 tokens" in repr(pilot)
    full_study = await compare([asks, prepared], make_cases(50), model=model)
    assert len(stub.requests) == 101
    assert pilot.estimate().cost["(all)"] == pytest.approx(full_study.trials["cost"].sum())


async def test_grid_combines_prompts_models_and_settings(stub):
    async def variant(run, question, prompt):
        return await run.ask(f"{prompt} {question}")

    large_model, small_model = (
        stub.model(n, price=Price(input=p, output=0)) for n, p in (("big", 10), ("small", 1))
    )
    settings = [{"temperature": 0}, {}]
    variants = grid(
        variant, prompt={"a": "A", "b": "B"}, model=[large_model, small_model], settings=settings
    )
    for mode in ("record", "replay"):
        results = await compare(variants, make_cases(), model=large_model, mode=mode)
    assert (
        len({(get_last_message(r), r["model"], r.get("temperature")) for r in stub.requests}) == 8
    )
    results.save("saved.json")
    cost = Results.load("saved.json").summary()["cost"] * 1e6
    assert cost[["a, big, default", "b, small, temperature=0"]].tolist() == pytest.approx([900, 90])
    assert f"small at {small_model.host}, priced at $1 in" in results.label
    results.to_csv("trials.csv")
    assert pd.read_csv("trials.csv")["model"][1:3].tolist() == [
        "big",
        f"small at {small_model.host}",
    ]
    with pytest.raises(TypeError, match=r"does not fit these axes.*settings="):
        grid(variant, prompt=["A"], temperature=[0, 1])


async def test_a_second_model_with_no_price_makes_the_cost_unknown(stub):
    async def ask_both_models(run, question):
        return await run.using(stub.model("unpriced")).ask(await run.ask(question))

    results = await compare(
        [ask_both_models], make_cases(), model=stub.model(price=Price(input=1, output=1))
    )
    assert results.trials["cost"].isna().all()
    assert results.priced_as(Price(input=1, output=1)).trials["cost"][0] == pytest.approx(200e-6)


def test_incremental_sequential_test_agrees_with_the_verdict():
    passes = np.random.default_rng(0).random((200, 2)) < [0.55, 0.75]
    evidence = sampling.SequentialTest("ab", "a")
    trials = []
    settled = []
    for observed in range(10, 201, 10):
        trials += [
            Trial(name, str(case), 0, Trace(""), passed=passes[case, n])
            for case in range(observed - 10, observed)
            for n, name in enumerate("ab")
        ]
        differences = np.diff(passes[:observed].astype(float)).ravel()
        settled.append(evidence.is_settled(trials))
        assert settled[-1] == (
            paired_tests.build_verdict_rows([differences], 0.05, True)[0]["verdict"] == "better"
        )
    assert not settled[0] and settled[-1]
