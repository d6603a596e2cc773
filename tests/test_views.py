import io
import json
import subprocess
import sys
from dataclasses import replace
from itertools import combinations
from xml.etree import ElementTree

import nbformat
import pytest
from nbclient import NotebookClient
from sample_study import make_grid_study, sample_study
from stub import get_last_message, make_error, make_reply, make_tool_reply

from agentlab import Case, Price, Tools, compare, react
from agentlab.run.budget import Spending
from agentlab.views import formatting, label_layout, notebook, progress
from agentlab.views.charts import CHARTS, build_charts
from agentlab.views.trace import render_trace_html

PLOTLY = "application/vnd.plotly.v1+json"
PRICE = Price(input=1, output=5, cached=0.1)
CACHED = {
    "prompt_tokens": 90,
    "completion_tokens": 10,
    "prompt_tokens_details": {"cached_tokens": 50},
}
CASES = [
    Case(
        id=f"c{n}", input=f"q{n}", expected="no" if n == 3 else "yes", tags=["odd"] if n % 2 else []
    )
    for n in range(4)
]


async def asks(run, question):
    return await run.ask(question)


async def guesses(run, question):
    return "no"


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@pytest.fixture
async def results(stub):
    stub.script(make_reply("yes", usage=CACHED))
    return await compare([asks, guesses], CASES, model=stub.model(price=PRICE))


def get_table_row(results, variant):
    return next(" ".join(r.split()) for r in repr(results).splitlines() if r.startswith(variant))


def get_plotted_values(results, name):
    data = notebook.render_chart(results, name).bundle[PLOTLY]["data"]
    return {trace["name"]: trace["x"] for trace in data}


def render_all_views(results, tmp_path):
    """Return the markup of every view of `results`."""
    results.report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    dashboard = results.dashboard()
    dashboard.picker.chosen = 0
    parts = [page, dashboard.picker.html, dashboard._repr_mimebundle_()["text/html"]]
    parts += [
        part.value for part in (dashboard.table, dashboard.charts, dashboard.bill, dashboard.trace)
    ]
    parts.append(notebook.render_summary(results).bundle["text/html"])
    for name in CHARTS:
        chart = notebook.render_chart(results, name)
        ElementTree.fromstring(chart.bundle["image/svg+xml"])
        chart.figure()  # plotly checks every property
        parts += [chart.bundle["image/svg+xml"], json.dumps(chart.bundle[PLOTLY], allow_nan=False)]
    return parts


@pytest.mark.parametrize(
    ("format_value", "value", "text"),
    [
        (formatting.format_money, 0.0000123, "$0.0000123"),
        (formatting.format_money, 12.3, "$12.30"),
        (formatting.format_money, 0, "$0"),
        (formatting.format_money, None, "unknown"),
        (formatting.format_count, 5060.4, "5,060"),
        (formatting.format_count, 0.0125, "0.013"),
        (formatting.format_seconds, 0.0001, "<1 ms"),
        (formatting.format_seconds, 0.9999, "1.00 s"),
        (formatting.format_percent, 0.999, ">99%"),
        (formatting.format_line, "a\n\x1b[2J\ud800", r"a \x1b[2J\ud800"),
    ],
)
def test_value_formatting(format_value, value, text):
    assert format_value(value) == text


async def test_table(results):
    assert repr(results).startswith("scripted, live, priced at $1 in and $5 out")
    assert get_table_row(results, "asks").startswith(
        "asks 4 75% (30-95) 100 1 0% $0.0950 $0.140 $0.127 "
    )
    assert get_table_row(results, "guesses").startswith("guesses 4 25% (5-70) 0 0 100% $0 $0 $0 ")
    assert repr(results).endswith("Spent just now: 4 live calls, 400 tokens, $0.000380.")
    assert max(map(len, repr(sample_study(5)).splitlines())) <= 115


async def test_charts(results):
    assert get_plotted_values(results, "tokens") == {
        "cached input": [50, 0],
        "new input": [40, 0],
        "output": [10, 0],
    }
    assert get_plotted_values(results, "cost") == {
        "with the prompt cache": [0.095, 0],
        "without it": [0.14, 0],
    }
    assert get_plotted_values(results, "frontier")["on the frontier"] == [0, 0.095]
    assert [label.text for label in build_charts(results, ["tags"])[0].labels] == [
        "100%",
        "0%",
        "50%",
        "50%",
    ]
    for name in CHARTS:
        bundle = notebook.render_chart(results, name).bundle
        assert all("scripted, live" in str(representation) for representation in bundle.values())
        assert len(json.dumps(bundle)) < 10_000
    with pytest.raises(ValueError, match="Choose from: completion"):
        notebook.render_chart(results, "pie")


def test_frontier_excludes_dominated_variants_and_labels_do_not_overlap():
    assert len(get_plotted_values(sample_study(), "frontier")["beaten by another"]) == 3
    single_variant = sample_study(2).only("react")
    names = [f"same_result_{n}" for n in range(10)]
    runs = [replace(trial, variant=name) for name in names for trial in single_variant.runs]
    (drawing,) = build_charts(replace(single_variant, variants=names, runs=runs), ["frontier"])
    for a, b in combinations(
        [label_layout._compute_bounds(drawing, label) for label in drawing.labels], 2
    ):
        assert a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1]


async def test_no_price(stub, tmp_path):
    results = await compare([asks], CASES, model=stub.model())
    assert "0% (0-49) 100 1 0% unknown unknown no success" in get_table_row(results, "asks")
    assert "cost unknown" in repr(results)
    assert [drawing.title for drawing in build_charts(results)][1:] == [
        "Tokens per case",
        "Latency per case",
        "Completion against tokens",
    ]
    assert not any("$0" in part for part in render_all_views(results, tmp_path))


async def test_repriced_table_omits_the_unknown_live_cost(stub):
    results = await compare([asks], CASES, model=stub.model())
    repriced = replace(results.priced_as(PRICE), spent=results.spent)
    assert repr(repriced).endswith("Spent just now: 4 live calls, 400 tokens.")


async def test_no_usage(stub, tmp_path):
    stub.script(make_reply("yes", usage=None))
    results = await compare([asks, guesses], CASES, model=stub.model(price=PRICE))
    assert "unknown 1 0% unknown unknown unknown" in get_table_row(results, "asks")
    assert "4 trials had calls with no reported usage (asks: 4)" in repr(results)
    assert build_charts(results)[-1].title == "Completion against calls"
    assert [label.text for label in build_charts(results, ["tokens"])[0].labels] == ["unknown", "0"]
    render_all_views(results, tmp_path)


async def test_notes_show_the_most_frequent_error(stub, tmp_path):
    stub.script(make_error(400, "rare"), make_error(400, "no such thing"))
    results = await compare([asks], CASES, model=stub.model())
    text = " ".join(repr(results).split())
    assert "(asks: 4)" in text
    assert "no such thing" in text
    assert "rare" not in text
    render_all_views(results, tmp_path)


@pytest.mark.parametrize("started_count", [0, 3])
async def test_views_render_without_finished_trials(results, tmp_path, started_count):
    runs = [
        replace(t, passed=None, status="stopped", latency=None)
        for t in results.runs[:started_count]
    ]
    stopped = replace(results, runs=runs, stopped="Stopped after 0 of 8 trials.")
    assert "Stopped after 0 of 8 trials.\nNo trial finished." in repr(stopped)
    assert build_charts(stopped) == []
    render_all_views(stopped, tmp_path)


async def test_users_text_is_escaped(stub, tmp_path):
    unsafe_text = '<u>"$1 $2"</script>\x07'

    async def fail_with_note(run, question):
        run.note(unsafe_text)
        raise ValueError(await run.ask(question, system=unsafe_text, name=unsafe_text))

    stub.script(unsafe_text)
    case = Case(id=unsafe_text, input=unsafe_text, expected=unsafe_text, tags=[unsafe_text])
    results = await compare(
        {unsafe_text: fail_with_note, "b": asks}, [case], model=stub.model(unsafe_text)
    )
    parts = [
        *render_all_views(results, tmp_path),
        notebook.render_trace(results, unsafe_text, unsafe_text).bundle["text/html"],
    ]
    assert not any("<u>" in part or "\x07" in part for part in parts)
    assert "\x07" not in repr(results)
    assert all("&lt;u&gt;" in part for part in parts)
    assert parts[0].count("</script>") == 2
    assert "$" not in json.dumps(notebook.render_chart(results, "tags").bundle[PLOTLY])


async def test_trace_shows_new_messages_and_decision_source(stub):
    async def agent(run, question):
        return await react(run, question, Tools(add), system="Be exact.")

    stub.script(
        lambda request: (
            "5" if "data" in get_last_message(request) else make_tool_reply("add", {"a": 2, "b": 3})
        )
    )
    cases = [Case(id="sum", input="2 + 3?", expected="5")]
    await compare([agent], cases, model=stub.model())
    first, second = [await compare([agent], cases, model=stub.model()) for _ in range(2)]
    html = render_trace_html(first.runs[0])
    assert (html.count("2 + 3?"), html.count("Be exact."), html.count("decided by model")) == (
        1,
        1,
        1,
    )
    assert html.index("<details>") < html.index("Be exact.") < html.index("</details>")
    assert "90 tokens in, 10 out" in html
    assert "→ add(" in html
    for trial in second.runs:
        for span in trial.trace.spans:
            span.start += 0.5
            span.seconds += span.kind == "tool"
    assert notebook.render_trace(first, "agent", "sum") == notebook.render_trace(
        second, "agent", "sum"
    )


@pytest.mark.parametrize(
    "names",
    [
        [f"a_prompt_with_a_long_name_number_{n}" for n in range(15)],
        [f"{'x' * 40}, k={k}, {'y' * 40}, t={t}, {'z' * 40}" for k in range(3) for t in range(3)],
        ["a b", "a  b", "a\nb"],
    ],
)
def test_abbreviated_names_are_distinct(names):
    labels = formatting.abbreviate_names(names, 28)
    assert len(set(labels)) == len(names)
    assert max(map(len, labels)) <= 28


def test_an_abbreviation_keeps_the_difference():
    names = [f"{'x' * 40} k={k} {'y' * 40}" for k in (1, 2)]
    assert formatting.abbreviate_names(names, 24) == ["xxxx…x k=1 yyy…", "xxxx…x k=2 yyy…"]


def test_every_chart_and_control_names_each_variant_of_a_grid():
    results = make_grid_study(5)
    for drawing in build_charts(results, CHARTS):
        texts = [*drawing.y.ticks.values(), *(text for _, _, text in drawing.key_entries)]
        names = {" ".join(text.split()).rpartition(": ")[2] for text in texts}
        assert names >= set(results.variants), drawing.title
    dashboard = results.dashboard()
    assert [button.description for button in dashboard.variants.values()] == results.variants
    for name in results.variants:
        assert name in dashboard.picker.html


def test_frontier_has_intervals():
    results = sample_study(20).only("react")
    row = results.summary().iloc[0]
    bottom, top, left, right = build_charts(results, ["frontier"])[0].series[0].points
    assert (bottom.y, top.y) == (row.completion_low, row.completion_high)
    assert left.x <= row.cost * 1000 <= right.x


@pytest.mark.parametrize(
    ("path", "kind", "detail"),
    [
        (["add", "refund"], "wrong tool", "called add; missing refund"),
        (["add", "add"], "wrong tool", "called add; missing add after add"),
        (
            [{"tool": "add", "arguments": {"a": 9}}],
            "bad arguments",
            "called add; expected add(a=9), got add(a=2)",
        ),
    ],
)
async def test_a_wrong_path_names_the_expected_call(stub, path, kind, detail):
    async def calls_add(run, question):
        await Tools(add).call(run, "add", {"a": 2, "b": 3})

    results = await compare([calls_add], [Case(id="c", input="", paths=[path])], model=stub.model())
    assert results.runs[0].reason == f"wrong path: {detail}"
    for text in results.trace("calls_add", "c").bundle.values():
        assert kind in text and detail in text
    dashboard = results.dashboard()
    dashboard.outcome.value = f"failed: {kind}"
    assert f'<span class="tag bad">{kind}</span>' in dashboard.picker.html
    await results.explain("calls_add", "c")
    assert "wrong path: called add\n" in get_last_message(stub.requests[0]) + "\n"


async def test_a_trace_names_the_wrong_field_for_a_grader_with_no_reason(stub):
    async def extract(run, question):
        return {"day": "Monday", "total": 12}

    cases = [Case(id="c", input="", expected={"day": "Monday", "total": 13})]
    results = await compare([extract], cases, model=stub.model(), grade=lambda a, b: a == b)
    assert "total: expected 13, got 12" in results.trace("extract", "c").bundle["text/html"]


async def test_dashboard(results):
    dashboard = results.dashboard()
    assert "$9.50 $14.00 25,000" in " ".join(repr(dashboard).split())
    dashboard.tag.label = "odd"
    dashboard.variants["guesses"].value = False
    assert list(dashboard.filtered_results.trials["case"]) == ["c1", "c3"]
    dashboard.outcome.value = "failed"
    dashboard.picker.chosen = 0
    assert "q3" in dashboard.trace.value

    dashboard.other_price.value = "gpt-6.3-astra"
    assert "priced as gpt-6.3-astra" in dashboard.charts.value
    dashboard.other_price.value = "<nothing>"
    assert "No price is listed for &#39;&lt;nothing&gt;" in dashboard.message.value
    assert dashboard.price.value == "gpt-6.3-astra"
    assert "q3" in dashboard.trace.value
    for _, name in dashboard.price.options:
        dashboard.price.value = name
        assert dashboard.filtered_results.summary()["cost"].gt(0).all()

    dashboard.variants["asks"].value = False
    assert "Choose at least one variant" in dashboard.message.value
    assert (dashboard.diagnosis.value, dashboard.bill.value, dashboard.picker.html) == ("", "", "")


def test_dashboard_pages():
    dashboard = sample_study(12).dashboard()
    dashboard.page.value = 2
    assert "51 to 60 of 60 trials" in dashboard.picker.html
    dashboard.search.value = "003"
    assert "1 to 5 of 5 trials" in dashboard.picker.html


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "started", "enabled", "mode", "shown"),
    [
        (FakeTerminal, True, True, "", True),
        (FakeTerminal, False, True, "", True),
        (FakeTerminal, False, True, "replay", False),
        (FakeTerminal, True, False, "", False),
        (io.StringIO, True, True, "", False),
    ],
)
def test_progress_in_a_terminal(monkeypatch, stream, started, enabled, mode, shown):
    monkeypatch.setattr(sys, "stderr", stream())
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", 60 if started else -1)
    monkeypatch.setenv("AGENTLAB_MODE", mode)
    with progress.display_progress(9, lambda: None, enabled) as show:
        show(3, Spending(1, 1, started=started))
    assert ("3/9" in sys.stderr.getvalue()) == shown


@pytest.mark.slow
def test_a_replayed_notebook_passes_nbval(stub, tmp_path, monkeypatch):
    cells = [
        "from agentlab import Case, Model, compare\n"
        "from agentlab.views import notebook, progress\n"
        "progress.DISPLAY_DELAY_SECONDS = -1\n"
        "async def ask(run, text):\n    return await run.ask(text)\n"
        f"model = Model('stub', {stub.url!r}, price='gpt-6-luna')\n"
        "results = await compare([ask], [Case(id=n, input='hi') for n in range(2)], model=model)",
        "results",
        "notebook.render_trace(results, 'ask', '0')",
        "results.dashboard()",
    ]
    document = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    stub.script(make_reply("ok", delay=0.5))
    monkeypatch.setenv("AGENTLAB_PROGRESS", "text")
    NotebookClient(document, store_widget_state=False).execute()
    assert "0/2" in document.cells[0].outputs[0].text

    NotebookClient(document, store_widget_state=False).execute()
    assert document.cells[0].outputs == []
    assert sum("image/svg+xml" in output.data for output in document.cells[1].outputs) == 5
    nbformat.write(document, tmp_path / "study.ipynb")
    monkeypatch.delenv("AGENTLAB_PROGRESS")
    command = [sys.executable, "-m", "pytest", "--nbval", "--nbval-current-env", "study.ipynb"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert "4 passed" in process.stdout, process.stdout
