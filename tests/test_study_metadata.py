"""Grid axes, provenance, and the warning about worked examples."""

import itertools
import subprocess
import warnings
from datetime import UTC, datetime

import pandas as pd
import pytest
from helpers import add, asks, make_agent, make_cases, run_single_trial

from agentlab import Case, Results, compare, grid

QUESTION = "What is the capital of France?"
CASES = [Case(id="other", input="What is the capital of Peru?"), Case(id="leaked", input=QUESTION)]


async def test_grid_axes_are_columns_of_trials(stub):
    async def variant(run, question, prompt, size, output):
        return "ok"

    axes = {"prompt": {"short": "A"}, "size": [1, 2], "output": ["a=b"], "model": [stub.model("m")]}
    variants = grid(variant, **axes, settings=[{"temperature": 0}]) | {"plain": asks}
    stub.script("ok")
    results = await compare(variants, make_cases(), model=stub.model())
    table = results.trials[["prompt", "size", "axis_output", "model", "settings"]]
    assert table.iloc[1].tolist() == ["short", 2, "a=b", "m", "temperature=0"]
    assert table.iloc[2].isna().all() and results.trials["output"].eq("ok").all()
    results.save("results.json")
    assert Results.load("results.json").trials.equals(results.trials)
    assert results.only(results.variants[:2]).trials["size"].tolist() == [1, 2]
    results.to_csv("trials.csv")
    assert pd.read_csv("trials.csv")["size"].tolist()[:2] == [1, 2]


async def test_saved_results_carry_the_time_commit_and_digests(stub):
    def run_git(*arguments):
        command = ["git", "-c", "user.name=t", "-c", "user.email=t@example.com", *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    run_git("init")
    run_git("commit", "--allow-empty", "--no-gpg-sign", "-m", "Start")
    stub.script("ok")
    start = datetime.now(UTC)
    results = await compare([asks], make_cases(2), model=stub.model())
    results.save("results.json")
    loaded = Results.load("results.json")
    assert start <= loaded.created_at <= datetime.now(UTC)
    assert loaded.git_commit == run_git("rev-parse", "HEAD")
    assert loaded.grader_digest == results.grader_digest
    reordered = await compare([asks], make_cases(2)[::-1], model=stub.model())
    changed = await compare([asks], make_cases(2, expected="no"), model=stub.model())
    assert loaded.cases_digest == reordered.cases_digest != changed.cases_digest


async def ask_with_example(run, question):
    return await run.ask(question, examples=[(QUESTION.lower(), "Paris")])


async def ask_with_template(run, question):
    await run.ask(f"Q: {question}")
    return await run.ask(
        f"Q: {question}", system="Be brief.", examples=[(f"Q: {QUESTION}", "Paris")]
    )


async def ask_with_example_in_system(run, question):
    return await run.ask(question, system=f"Example: {QUESTION} Paris")


async def ask_again_with_history(run, question):
    first = {"role": "user", "content": question}
    reply = {"role": "assistant", "content": await run.ask([first])}
    return await run.ask([first, reply, first], system=f"The task: {question}")


async def ask_with_other_example(run, question):
    example = next(case.input for case in CASES if case.input != question)
    return await run.ask(question, examples=[(example, "A city")])


@pytest.mark.parametrize(
    "variant",
    [
        ask_with_example,
        ask_with_template,
        ask_with_example_in_system,
        make_agent(add, examples=[(QUESTION, [("add", {"a": 1, "b": 2}, 3)], "Paris")]),
    ],
)
async def test_compare_warns_when_a_worked_example_is_scored(stub, variant):
    stub.script("ok")
    with pytest.warns(UserWarning, match=r"worked examples.*\(a: leaked\)"):
        await compare({"a": variant}, CASES, model=stub.model())


async def test_history_and_leave_one_out_examples_cause_no_warning(stub):
    stub.script("ok")
    with warnings.catch_warnings(action="error"):
        await compare([ask_again_with_history, ask_with_other_example], CASES, model=stub.model())


async def test_an_endless_iterator_output_fails_its_trial(stub):
    async def count_forever(run, question):
        return itertools.repeat(0)

    row = await run_single_trial(count_forever, stub.model(), grade=lambda output: True)
    assert (row.status, row.passed) == ("error", False)
    assert "at most 1,000,000 items" in row.error
