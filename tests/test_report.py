import html
import json
import re
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import pytest
from helpers import asks, make_cases
from sample_study import sample_study
from stub import get_last_message, make_error, make_tool_reply

from agentlab import Case, Grade, Price, Tools, TrialError, compare, grade_fields, load_logs, react
from agentlab.views import report_trials

MARKER = "zqxsecret"
PRICE = Price(input=1, output=5)


def render_report(results, **options):
    results.report("report.html", **options)
    return Path("report.html").read_text("utf-8")


def get_section(page, name):
    section = re.search(f'<section id="{name}"[^>]*>(.*?)</section>', page, re.DOTALL)[1]
    return " ".join(html.unescape(re.sub("<[^>]+>", " ", section)).split())


def get_index(page):
    return json.loads(re.search('<script id="index"[^>]*>(.*?)</script>', page)[1])


def remove_marker(text):
    return re.sub(rf"{MARKER}\d*@example\.com|{MARKER}\b|{MARKER}_|José|5550199", "[x]", text)


def test_report_opens_with_the_recommendation_and_its_saving():
    results = replace(sample_study(), created_at=datetime(2026, 3, 4, tzinfo=UTC))
    page = render_report(results, title="Expenses & receipts")
    parts = ["<h1>Expenses &amp; receipts", "4 March 2026", "Use code_first", "Verdicts against"]
    indexes = [page.index(part) for part in [*parts, "Cost by step", "<h2>Trials"]]
    assert indexes == sorted(indexes)
    cost = results.summary()["cost"]
    text = get_section(page, "recommendation")
    assert f"it costs {1 - cost['code_first'] / cost['react']:.0%} less than react" in text
    assert f"Saving per 1,000 cases ${(cost['react'] - cost['code_first']) * 1000:.3g}" in text
    assert "no_model is cheaper, but its completion is" in text


@pytest.mark.parametrize(
    ("variants", "options", "expected"),
    [
        (None, {"baseline": "code_first"}, "Keep code_first"),
        (None, {"min_completion": 0.5}, "Use no_model: it costs 100% less than react"),
        (None, {"min_completion": 0.99}, "No recommendation No design is shown to complete 99%"),
        (["code_first", "no_model"], {"baseline": "no_model"}, "Extra cost per 1,000 cases"),
        (
            ["one_call", "extract_then_compute"],
            {},
            "it is not yet shown to be as good as the baseline",
        ),
        (["react"], {}, "No recommendation There is only one design"),
    ],
)
def test_recommendation(variants, options, expected):
    page = render_report(sample_study().only(variants), **options)
    assert expected in get_section(page, "recommendation")


def test_an_unpriced_saving_is_in_tokens():
    page = render_report(replace(sample_study(), pricing=None))
    assert "it uses 96% fewer tokens than react" in get_section(page, "recommendation")
    assert "$" not in get_section(page, "recommendation")


def test_a_partial_run_has_no_recommendation():
    results = sample_study()
    runs = [trial for trial in results.runs if trial.case < "case-010"]
    page = render_report(replace(results, runs=runs, stopped="Stopped after 50 of 400 trials."))
    assert "No recommendation The run is partial. Stopped" in get_section(page, "recommendation")


async def test_a_cheaper_design_with_a_lower_score_is_not_recommended(stub):
    async def guesses(run, question):
        return "guess"

    graders = {"style": lambda output: Grade(score=float(output == "ok")), "length": count_letters}
    model = stub.model(price=PRICE)
    page = render_report(await compare([asks, guesses], make_cases(30), model=model, grade=graders))
    assert "Keep asks" in page
    assert "guesses is cheaper, but it is worse than the baseline" in page
    verdicts = get_section(page, "verdicts")
    assert "style (95% CI) length (95% CI)" in verdicts
    assert re.search(r"0\.00 \([^)]*\) worse 5\.00 \([^)]*\) higher", verdicts)


def count_letters(output):
    return len(output)


def test_every_trial_is_listed_and_traces_are_bounded(monkeypatch):
    monkeypatch.setattr(report_trials, "MAX_TRACES", 10)
    page = render_report(sample_study())
    assert "full trace of 10 of 400 trials" in page
    assert len(get_index(page)["rows"]) == 400
    assert len(re.findall("<summary>no_model on [^<]*: wrong answer", page)) == 2
    assert page.count("Add up the expenses") == 20  # 20 in the one copy of the system prompt


@pytest.mark.parametrize("redact", [None, remove_marker])
def test_a_log_with_no_labels_usage_or_times(redact):
    messages = [{"role": "user", "content": MARKER}, {"role": "assistant", "content": "Hello"}] * 2
    Path("log.jsonl").write_text(json.dumps({"messages": messages}))
    page = render_report(load_logs("log.jsonl", price=PRICE), redact=redact)
    text = get_section(page, "recommendation")
    assert "No trial has a pass or fail label" in text
    assert "Estimated cost per 1,000 cases" in text
    assert "time" not in text
    assert get_index(page)["outcomes"] == [["no label", "unscored"]]
    assert get_index(page)["latencies"] == ["unknown"]
    assert (MARKER in page) == (redact is None)


@pytest.fixture
async def marked_results(stub):
    """A study with the marker in every text, also where a display or a grader cuts the text."""
    email = f"{MARKER}1234567890@example.com"

    def zqxsecret_lookup(name: str, phone: int) -> dict:
        """Find zqxsecret."""
        return {MARKER: [name, phone], "long": f"{'x ' * 1980}{email}{' y' * 2000}"}

    async def converses(run, message):
        run.note(MARKER)
        reply = await react(run, message, Tools(zqxsecret_lookup), system=f"{MARKER} " * 200)
        await run.using(stub.model(f"{MARKER} other")).ask(MARKER, name=MARKER)
        await run.reply_to_user(reply)
        return {"a": f"{'x ' * 32}{email}", MARKER: await run.human(f"{MARKER}?")}

    async def crashes(run, message):
        raise ValueError(f"{'x ' * 135}{email}")

    async def gives_up(run, message):
        raise TrialError(f"{MARKER}_status", MARKER)

    async def is_excluded(run, message):
        return await run.ask("outage")

    def respond(request):
        if get_last_message(request) == "outage":
            return make_error(503, MARKER)
        if request.get("tools") and request["messages"][-1]["role"] == "user":
            return make_tool_reply("zqxsecret_lookup", {"name": f"José {MARKER}", "phone": 5550199})
        return f"Hello {MARKER}"

    stub.script(respond)
    cases = [
        Case(
            id=f"{MARKER}{n}@example.com",
            input=f"{'x ' * 72}{email}",
            expected={"a": MARKER},
            tags=[f"{MARKER}{n}@example.com"],
            answers=[MARKER],
            paths=[[{"tool": "zqxsecret_lookup", "arguments": {"name": MARKER}}]],
            **{"user_turns": [MARKER]} if n else {"user_instructions": MARKER, "max_turns": 2},
        )
        for n in range(3)
    ]
    functions = [converses, crashes, gives_up, is_excluded]
    variants = {f"{MARKER}{n}@example.com": function for n, function in enumerate(functions)}
    graders = {MARKER: lambda output: Grade(False, MARKER, 0.5), "fields": grade_fields()}
    model = stub.model(MARKER, price=PRICE, retries=0)
    results = await compare(variants, cases, model=model, grade=graders)
    return replace(results, stopped=f"Stopped by {MARKER}.")


@pytest.mark.parametrize("redact", [remove_marker, lambda _: "[x]", lambda _: ""])
async def test_redact_covers_all_text(marked_results, redact):
    original = render_report(marked_results)
    assert all(text in original for text in (MARKER, "5550199", "José", "Jos\\u00e9"))
    page = render_report(marked_results, redact=redact)
    assert re.findall(f"(?:{MARKER[:3]}|5550199|Jos).{{0,60}}", page) == []
    before = get_index(original)
    after = get_index(page)
    assert (after["rows"], after["costs"]) == (before["rows"], before["costs"])
    assert len(set(after["variants"])) == 4
    assert page.count('class="timeline"') == 12
    assert render_report(marked_results) == original


def test_redact_sees_through_json_escapes():
    results = sample_study(1)
    results.runs[0].output = json.dumps({"note": "Call\n5550199"})
    assert "5550199" not in render_report(results, redact=partial(re.sub, r"\b\d{7}\b", "[x]"))


def test_redact_changes_no_figure():
    results = replace(sample_study(20), created_at=datetime(2026, 3, 4, tzinfo=UTC))
    redacted = render_report(results, redact=lambda text: text)
    assert redacted.replace(" · Text is redacted", "") == render_report(results)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"redact": lambda text: None}, "redact must return a str; got NoneType"),
        ({"redact": True}, "redact must be a function"),
        ({"baseline": "other"}, "There is no variant 'other'"),
        ({"min_completion": 90}, "min_completion is a fraction"),
    ],
)
def test_a_bad_option_writes_no_file(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sample_study(2).report("report.html", **options)
    assert not Path("report.html").exists()
