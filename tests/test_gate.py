from pathlib import Path

import pytest
from helpers import asks, make_cases, write_notebook
from stub import get_last_message

from agentlab import Case, assert_no_regression, compare
from agentlab.cli import main


@pytest.fixture
def run_scripted_study(stub):
    async def run_study(failing=(), calls=1, count=30, name="agent", ids="c{}", **options):
        async def agent(run, number):
            for _ in range(calls):
                await run.ask("a private prompt")
            return "a private answer" if number not in failing else "no"

        cases = [Case(id=ids.format(n), input=n, expected="a private answer") for n in range(count)]
        return await compare({name: agent}, cases, model=stub.model(), **options)

    return run_study


async def test_significant_regression_fails_and_names_its_cases(run_scripted_study):
    (await run_scripted_study(failing=[9])).save_baseline("base.json")
    assert "private" not in Path("base.json").read_text()
    assert_no_regression(await run_scripted_study(), "base.json")
    with pytest.raises(AssertionError, match="completion fell") as raised:
        assert_no_regression(await run_scripted_study(failing=range(8)), "base.json")
    assert "never does: `c0`, `c1`" in str(raised.value) and "often: `c9`" in str(raised.value)


@pytest.fixture
def run_sampled_study(stub):
    """A study whose failures come from the model's replies."""

    async def run_study(failing=(), tags=lambda index: [], case_count=10, **options):
        stub.script(lambda request: "no" if int(get_last_message(request)) in failing else "ok")
        cases = [
            Case(id=f"c{n}", input=str(n), expected="ok", tags=tags(n)) for n in range(case_count)
        ]
        return await compare([asks], cases, model=stub.model(), mode="fresh", **options)

    return run_study


@pytest.mark.parametrize(
    ("repeats", "strict", "passed"), [(1, False, True), (1, True, False), (3, False, False)]
)
async def test_one_regressed_case_is_named_at_any_completion_rate(
    run_sampled_study, repeats, strict, passed
):
    (await run_sampled_study(repeats=repeats)).save_baseline("base.json")
    check = (await run_sampled_study([4], repeats=repeats)).check("base.json", strict=strict)
    assert bool(check) == passed and "never does: `c4`" in check.markdown()


async def test_several_regressed_cases_fail(run_sampled_study):
    before = await run_sampled_study(repeats=3)
    assert not (await run_sampled_study([1, 2], repeats=3)).check(before)


async def test_a_regressed_tag_fails_under_an_unchanged_total(run_sampled_study):
    options = {"case_count": 20, "tags": lambda index: ["refunds"] if index < 6 else []}
    before = await run_sampled_study(range(6, 12), **options)
    check = (await run_sampled_study(range(6), **options)).check(before)
    assert check.changes[0].faults == ["completion fell on the tag refunds"]


@pytest.mark.parametrize(("calls", "cause"), [(0, "with no model call"), (1, "the same replies")])
async def test_one_deterministic_regression_fails(run_scripted_study, calls, cause):
    (await run_scripted_study(calls=calls)).save_baseline("base.json")
    check = (await run_scripted_study([4], calls=calls, mode="fresh")).check("base.json")
    assert not check and f"{cause}: `c4`" in check.markdown()


async def test_a_new_exception_fails_on_other_replies(stub):
    async def look_up(run, question):
        return {"ok": "ok"}[await run.ask(question)]

    (await compare([look_up], make_cases(9), model=stub.model())).save_baseline("base.json")
    stub.script("unknown key", "ok")
    current = await compare(
        [look_up], make_cases(9), model=stub.model(), mode="fresh", concurrency=1
    )
    assert current.check("base.json").changes[0].deterministic == {"raises a new exception": ["c0"]}


async def test_regression_on_another_random_seed_is_not_deterministic(stub):
    failing = []

    async def sample(run, question):
        await run.random()
        return "no" if question in failing else "ok"

    (await compare([sample], make_cases(9), model=stub.model())).save_baseline("base.json")
    failing.append("question 0")
    check = (await compare([sample], make_cases(9), model=stub.model(), mode="fresh")).check(
        "base.json"
    )
    assert check and check.changes[0].broke == ["c0"]


async def test_cases_are_matched_by_content_and_changes_are_named(stub):
    async def run_study(rows, **options):
        study_cases = [
            Case(id=n, input=text, expected=value) for n, (text, value) in enumerate(rows)
        ]
        variants = {"echo": lambda run, text: text}
        return await compare(variants, study_cases, model=stub.model(), **options)

    rows = [(text, text) for text in "abcdefgh"]
    (await run_study(rows)).save_baseline("base.json")
    shifted = (await run_study([("x", "y")] * 6 + rows)).check("base.json")
    assert shifted and (shifted.changes[0].cases, shifted.changes[0].now) == (8, 1)
    edited = await run_study([("z", "a"), ("b", "z"), *rows[2:]], grade=lambda output: True)
    assert edited.check("base.json").notes == [
        "Left out: 1 cases whose input changed: 0",
        "Left out: 1 cases whose expected value, answers, paths or endings changed: 1",
        "The graders changed since the baseline, which can change any outcome.",
    ]


async def test_renaming_one_variant_still_checks_the_others(stub):
    def return_expected(run, case_input):
        return 1

    def return_wrong(run, case_input):
        return 0

    cases = [Case(id=n, input=0, expected=1) for n in range(9)]
    before = await compare(
        {"old": return_expected, "other": return_expected}, cases, model=stub.model()
    )
    current = await compare(
        {"new": return_expected, "other": return_wrong}, cases, model=stub.model()
    )
    assert [bool(c.faults) for c in current.check(before, variants={"old": "new"}).changes] == [
        False,
        True,
    ]


async def test_a_cost_increase_above_the_margin_fails(run_scripted_study):
    no_calls, one_call, two_calls = [await run_scripted_study(calls=n) for n in (0, 1, 2)]
    assert "tokens rose by more than 10%" in two_calls.check(one_call).markdown()
    assert (
        two_calls.check(one_call, cost_margin=1.5)
        and one_call.check(two_calls)
        and no_calls.check(no_calls)
    )
    assert not one_call.check(no_calls)


async def test_a_study_that_cannot_be_compared_fails(run_scripted_study):
    before = await run_scripted_study()
    assert "agent is missing" in (await run_scripted_study(name="renamed")).check(before).markdown()
    assert (await run_scripted_study(name="renamed")).check(before, variants={"agent": "renamed"})
    assert (await run_scripted_study(ids="other{}")).check(before)
    assert (
        "Left out: 5 cases that were not run"
        in (await run_scripted_study(count=25)).check(before).markdown()
    )
    with pytest.warns(UserWarning, match="Stopped"):
        stopped = await run_scripted_study(mode="fresh", max_tokens=500, concurrency=1)
    assert not stopped.check(before) and not (await run_scripted_study(pilot=2)).check(before)
    with pytest.raises(ValueError, match="must be whole"):
        stopped.save_baseline("base.json")


async def test_names_are_escaped_in_markdown(run_scripted_study):
    options = {"name": "a|b", "ids": "`@team <b>\n{}", "count": 1}
    text = (
        (await run_scripted_study([0], **options))
        .check(await run_scripted_study(**options))
        .markdown()
    )
    assert r"| `a\|b` |" in text and "`` `@team <b> 0 ``" in text


@pytest.mark.slow
def test_check_command_updates_and_checks_a_baseline(stub, capsys):
    source = f"""
        from agentlab import Case, Model, compare
        async def agent(run, text):
            return await run.ask(text)
        cases = [Case(id=f"c{{n}}", input=str(n), expected="ok") for n in range(8)]
        await compare([agent], cases, model=Model("m", base_url="{stub.url}"))
    """
    options = ["--baseline", "base.json"]
    notebook = write_notebook("study.ipynb", source)
    assert main(["check", notebook, *options]) == 1 and "--update" in capsys.readouterr().err
    assert main(["check", notebook, *options, "--update"]) == 0
    assert main(["check", "out/study/results.json", *options]) == 0
    stub.script("no")
    assert main(["check", notebook, *options, "--model", "worse", "--markdown", "pr.md"]) == 1
    assert "check: failed" in Path("pr.md").read_text() and "`c7`" in capsys.readouterr().out
