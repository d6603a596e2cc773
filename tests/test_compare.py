import asyncio
import csv
import gc
import json
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pytest
from helpers import Sum, asks, make_cases, read_recorded_calls, run_single_trial
from pandas.testing import assert_frame_equal
from stub import USAGE, get_last_message, make_reply

from agentlab import Budget, Case, Price, Results, Run, compare, load_cases, rubric
from agentlab.cases.grading.answers import matches

ONE_DOLLAR_PER_CALL = Price(input=10_000, output=10_000)


async def ask_forever(run, question):
    while True:
        await run.ask(question)


async def test_a_crash_counts_as_failed_and_its_tokens_count(stub):
    async def crash_on_some_cases(run, question):
        answer = await run.ask(question)
        return {}["missing"] if question.endswith("3") else answer

    results = await compare(
        [crash_on_some_cases], make_cases(4), model=stub.model(price=ONE_DOLLAR_PER_CALL)
    )
    row = results.summary().loc["crash_on_some_cases"]
    assert (row.completion, row.tokens, row.errors) == (0.75, 100, 1)
    assert (row.cost, row.cost_per_success) == pytest.approx((1, 4 / 3))
    assert results.trials.error[3] == "KeyError: 'missing'"
    assert "in crash_on_some_cases" in results.trial("crash_on_some_cases", "c3").traceback


@pytest.mark.parametrize(
    ("budget", "status", "calls"),
    [
        (Budget(calls=3), "call_limit", 3),
        (Budget(steps=2), "step_limit", 2),
        (Budget(tokens=350), "token_limit", 4),
        (Budget(call_input_tokens=1), "token_limit", 0),
        (Budget(cost=1.5), "cost_limit", 2),
    ],
)
async def test_each_limit_has_a_status(stub, budget, status, calls):
    row = await run_single_trial(ask_forever, stub.model(price=ONE_DOLLAR_PER_CALL), budget=budget)
    assert (row.status, row.passed, row.calls, row.output_tokens) == (
        status,
        False,
        calls,
        10 * calls,
    )
    assert len(stub.requests) == calls


async def test_default_budget_stops_an_infinite_loop(stub):
    assert (await run_single_trial(ask_forever, stub.model())).status == "call_limit"


async def test_limits_hold_without_usage_and_across_parallel_calls(stub):
    async def ask_in_parallel(run, question):
        await asyncio.gather(*(run.ask(question) for _ in range(20)))

    stub.script(make_reply("x" * 400, usage=None))
    assert (await run_single_trial(ask_forever, stub.model(), budget=Budget(tokens=300))).calls == 3
    await run_single_trial(ask_in_parallel, stub.model(), budget=Budget(calls=5))
    assert len(stub.requests) <= 3 + 5


async def test_the_output_limit_is_sent(stub):
    budget = Budget(call_output_tokens=50)
    await run_single_trial(lambda run, q: run.ask(q, max_tokens=999), stub.model(), budget=budget)
    assert stub.requests[0]["max_tokens"] == 50


@pytest.mark.parametrize(
    ("price", "cap"), [(ONE_DOLLAR_PER_CALL, {"max_cost": 3}), (None, {"max_tokens": 300})]
)
async def test_the_cap_stops_a_comparison_and_a_rerun_continues_it(stub, price, cap):
    options = {"model": stub.model(price=price), "concurrency": 1} | cap
    with pytest.warns(UserWarning, match="Stopped after 3 of 5 trials: it reached max_"):
        results = await compare([asks], make_cases(5), **options)
    assert results.trials.status.tolist() == ["ok", "ok", "ok", "stopped"]
    assert results.summary().trials["asks"] == 3
    assert (await compare([asks], make_cases(5), **options)).stopped is None
    assert len(stub.requests) == 5


async def test_interrupt_cancels_all_tasks_and_keeps_recorded_calls(stub):
    stub.script("ok", "ok", make_reply("ok", delay=30))
    before = asyncio.all_tasks()
    study = compare([asks], make_cases(9), model=stub.model(), recording="rec", concurrency=1)
    task = asyncio.create_task(study)
    while len(stub.requests) < 3:
        await asyncio.sleep(0.01)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert asyncio.all_tasks() == before and len(read_recorded_calls()) == 2


async def test_concurrency_is_bounded_and_queueing_is_not_latency(stub):
    running, concurrency_samples = set(), []

    async def sleep_briefly(run, question):
        running.add(question)
        concurrency_samples.append(len(running))
        await asyncio.sleep(0.1)
        running.remove(question)

    results = await compare([sleep_briefly], make_cases(30), model=stub.model(), concurrency=3)
    assert max(concurrency_samples) == 3 and results.summary().latency_median["sleep_briefly"] < 0.4


async def test_sub_agent_tokens_count_toward_the_parent(stub):
    async def parent(run, question):
        await run.ask(question)
        for _ in range(2):
            with run.step("helper") as inner:
                await asks(inner, question)

    results = await compare([parent], make_cases(), model=stub.model())
    trace = results.runs[0].trace
    assert results.summary().tokens["parent"] == 300 and trace.task_id == "parent/c0/0"
    assert [span.parent for span in trace.calls] == [None, 1, 3]


async def test_plain_functions_are_variants_and_cannot_change_a_case(stub):
    def pop_from_input(run, numbers):
        return numbers.pop()

    case = Case(id="c", input=[1, 2], expected=2)
    assert (
        await compare([pop_from_input], [case], model=stub.model(), repeats=2)
    ).trials.passed.all()


async def grade_async(output, expected):
    return output == expected


@pytest.mark.parametrize(
    "grade",
    [
        lambda got, want: got == want,
        lambda case, output: output == case.expected,
        lambda answer, case: answer == case.expected,
        lambda output, trace: output == "ok" and len(trace.calls) == 1,
        grade_async,
    ],
)
async def test_grader_arguments_are_matched_by_parameter_name(stub, grade):
    stub.script("ok", "no")
    results = await compare([asks], make_cases(2), model=stub.model(), grade=grade, concurrency=1)
    assert results.trials.passed.tolist() == [True, False]


@pytest.mark.parametrize("grade", [lambda a, b: 1 / 0])
async def test_grader_exception_sets_the_grader_error_status(stub, grade):
    row = await run_single_trial(asks, stub.model(), grade=grade)
    assert row.status == "grader_error" and "grader error" in row.reason


@pytest.mark.parametrize(
    ("output", "expected", "same"),
    [
        (0.1 + 0.2, 0.3, True),
        (5, "5", True),
        (" yes\n", "yes", True),
        (Sum(a=1, b=2), {"b": 2, "a": 1}, True),
        (7, "007", False),
        (True, 1, False),
        (10**20, 10**20 + 1, False),
        (None, "", False),
    ],
)
def test_default_grader_matches_equivalent_values(output, expected, same):
    assert matches(output, expected) is same


def make_variant_passing(count):
    async def variant(run, question):
        return "ok" if int(question.split()[1]) < count else "no"

    return variant


async def test_full_completion_has_a_wilson_interval(stub):
    row = (
        await compare(
            {"v": make_variant_passing(10)}, make_cases(10), model=stub.model(), repeats=3
        )
    ).summary()
    assert row.loc["v", ["completion_low", "completion_high"]].tolist() == pytest.approx(
        [0.7225, 1], abs=1e-4
    )


async def test_versus_is_an_exact_paired_test(stub):
    variants = {
        "a": make_variant_passing(50),
        "b": make_variant_passing(58),
        "same": make_variant_passing(50),
        "bad": make_variant_passing(20),
    }
    results = await compare(variants, make_cases(100), model=stub.model())
    table = results.versus("a")
    assert table.difference.tolist() == pytest.approx([0.08, 0, -0.3])
    assert table.p_value["b"] == pytest.approx(0.0078125) and table.p_adjusted[
        "b"
    ] == pytest.approx(0.015625)
    assert table.verdict.tolist() == ["better", "undecided", "worse"]
    assert results.only("a").versus("a").empty


async def test_results_save_and_load_with_traces(stub):
    async def typed(run, question):
        return await run.ask(question, Sum, system="北京")

    stub.script({"a": 1, "b": 2})
    tagged_cases = [
        Case(id="007", input={"x": None}, tags=["t"]),
        Case(id="b", input="?", expected=3),
    ]
    results = await compare([typed, asks], tagged_cases, model=stub.model(price="gpt-6-luna"))
    results.save("saved/results.json")
    loaded = Results.load("saved/results.json")
    assert_frame_equal(loaded.trials, results.trials, check_exact=True)
    assert loaded.runs == results.runs and loaded.label == results.label
    assert loaded.only(tags="t").trials.case.tolist() == ["007", "007"]


async def test_csv_export_escapes_formulas(stub):
    stub.script(get_last_message)
    inputs = ["=1+1", "@cmd", "北京"]
    results = await compare([asks], [Case(id=t, input=t) for t in inputs], model=stub.model())
    results.to_csv("trials.csv")
    rows = list(csv.DictReader(Path("trials.csv").read_text("utf-8").splitlines()))
    assert (
        [row["output"] for row in rows]
        == [row["case"] for row in rows]
        == ["'=1+1", "'@cmd", "北京"]
    )
    assert {row["error"] for row in rows} == {""} and pd.read_csv("trials.csv").cost.isna().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variants": [asks, asks]}, "same name"),
        ({"cases": make_cases() * 2}, "'c0' is used by 2"),
        ({"cases": []}, "no cases"),
        ({"mode": "live"}, "mode is"),
        ({"repeats": 0}, "repeats must"),
    ],
)
async def test_invalid_arguments_raise_descriptive_errors(stub, options, message):
    with pytest.raises(ValueError, match=message):
        await compare(
            **{"variants": [asks], "cases": make_cases(), "model": stub.model()} | options
        )


ROW = {"id": "007", "input": "line\u2028break", "expected": 5}
LINE = json.dumps(ROW, ensure_ascii=False)


@pytest.mark.parametrize("text", [LINE, f"\ufeff{LINE}\r\n\r\n", json.dumps([ROW], indent=2)])
def test_json_cases_load_with_bom_crlf_or_indentation(text):
    Path("cases.jsonl").write_bytes(text.encode())
    assert load_cases("cases.jsonl") == [Case(**ROW)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"{LINE}\n{{oops".encode(), "line 2: not valid JSON"),
        (b'{"id": 1, "input": 1, "answer": 2}', "line 1: answer"),
        (f"{LINE}\n{LINE}".encode(), "'007' is used by 2"),
        (LINE.encode("utf-16"), "not UTF-8"),
    ],
)
def test_invalid_case_file_error_names_the_file_and_cause(content, message):
    Path("cases.jsonl").write_bytes(content)
    with pytest.raises(ValueError, match=f"cases.jsonl.*{message}"):
        load_cases("cases.jsonl")


@pytest.mark.parametrize("tries", [3, 10**12])
async def test_catching_a_limit_error_does_not_bypass_the_limit(stub, tries):
    async def catch_limit_errors(run, question):
        for _ in range(tries):
            with suppress(Exception):
                await run.ask(question)
        return "ok"

    row = await run_single_trial(catch_limit_errors, stub.model(), budget=Budget(calls=2))
    assert (row.status, row.passed, row.calls) == ("call_limit", False, 2)


async def test_calls_in_flight_at_the_cap_are_not_resent(stub):
    stub.script("ok", make_reply("ok", delay=0.3))
    with pytest.warns(match="max_tokens"):
        await compare([asks], make_cases(10), model=stub.model(), max_tokens=50)
    await compare([asks], make_cases(10), model=stub.model())
    assert len(stub.requests) == 10


@pytest.mark.parametrize("price", [ONE_DOLLAR_PER_CALL, "gpt-6-luna"])
async def test_the_cost_cap_holds_beside_an_unpriced_judge_and_for_a_named_price(stub, price):
    stub.script({"why": "", "met": True})
    options = {"judge": stub.model("judge"), "grade": rubric("Fine."), "concurrency": 1}
    with pytest.warns(match="max_cost"):
        await compare(
            [asks], make_cases(9), model=stub.model(price=price), max_cost=1e-9, **options
        )
    assert len(stub.requests) == 1


@pytest.mark.parametrize(("first", "tokens"), [(None, None), (USAGE, 100 * 2 / 3)])
async def test_unknown_usage_is_not_imputed_from_trials_without_calls(stub, first, tokens):
    async def ask_on_some_cases(run, question):
        return "ok" if question.endswith("2") else await run.ask(question)

    stub.script(make_reply("ok", usage=first), make_reply("ok", usage=None))
    results = await compare(
        [ask_on_some_cases], make_cases(3), model=stub.model(price=ONE_DOLLAR_PER_CALL)
    )
    row = results.summary().iloc[0]
    assert (
        row.tokens == pytest.approx(tokens) if tokens else pd.isna(row.tokens) and pd.isna(row.cost)
    )
    assert pd.isna(row.cached_tokens) and results.spent.cost is None and "about" in repr(results)


async def test_returned_coroutine_and_bytes_input_are_accepted(stub):
    async def return_unawaited_call(run, _):
        return run.ask("hello")

    case = Case(id="picture", input=b"\x89PNG\xff", expected="ok")
    assert (await compare([return_unawaited_call], [case], model=stub.model())).trials.passed.all()


def test_a_run_can_be_made_before_its_event_loop(stub):
    assert asyncio.run(asks(Run(stub.model()), "hello")) == "ok"


async def test_long_comparison_restores_the_garbage_collector(stub):
    async def report_frozen_objects(run, question):
        await asyncio.sleep(0.5 * (question == "question 2199"))
        return question == "question 2199" and gc.get_freeze_count() > 0

    results = await compare([report_frozen_objects], make_cases(2200), model=stub.model())
    assert results.runs[-1].output and gc.get_freeze_count() == 0
