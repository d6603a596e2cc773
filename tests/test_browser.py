"""The views in real JupyterLab and Chromium. Screenshots are left in out/screenshots/."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path

import nbformat
import pytest
from lab import (
    TIMEOUT_MS,
    launch_chromium,
    open_notebook,
    run_all_cells,
    set_theme,
    start_jupyter_lab,
)
from playwright.sync_api import expect
from sample_study import make_grid_study, sample_study
from stub import make_reply

pytestmark = pytest.mark.browser
TESTS = Path(__file__).parent
SCREENSHOTS = TESTS.parent / "out" / "screenshots"
LAPTOP = {"width": 1366, "height": 768}
# The texts of a chart that overlap another or are clipped
FIND_ILLEGIBLE_TEXTS = """(chart) => {
  const frame = chart.getBoundingClientRect();
  const texts = [...chart.querySelectorAll("text")].filter((text) => text.textContent);
  const boxes = texts.map((text) => text.getBoundingClientRect());
  const overlaps = (a, b) => a !== b && a.left < b.right - 1 && b.left < a.right - 1
    && a.top < b.bottom - 4 && b.top < a.bottom - 4;
  const isClipped = (a) => a.left < frame.left || a.right > frame.right || a.bottom > frame.bottom;
  return texts.filter((_, n) => isClipped(boxes[n]) || boxes.some((b) => overlaps(boxes[n], b)))
    .map((text) => text.textContent);
}"""
MARKUP = "<b id=odd>$1 or $2</b></script>"


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def run_notebook(browser, tmp_path_factory):
    root = tmp_path_factory.mktemp("lab")

    def run_cells(name, *cells, is_laptop=False):
        kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
        cells = [nbformat.v4.new_code_cell(cell) for cell in cells]
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), root / name)
        for context in browser.contexts:
            context.close()
        if is_laptop:
            page = open_notebook(browser, get_url(name, "lab"), **LAPTOP, file_browser=True)
        else:
            page = open_notebook(browser, get_url(name), height=1900)
        run_all_cells(page)
        return page

    with start_jupyter_lab(root, PYTHONPATH=f"{TESTS.parent}{os.pathsep}{TESTS}") as get_url:
        yield run_cells


def test_charts_and_dashboard(run_notebook):
    page = run_notebook(
        "study.ipynb",
        "from sample_study import sample_study\nresults = sample_study()\nresults",
        "display(results.chart('tags'), results.trace('react', 'case-001'))",
        "results.dashboard()",
    )
    expect(page.locator(".js-plotly-plot")).to_have_count(6)
    expect(page.locator(".modebar-btn[data-title*=Share]")).to_have_count(0)
    dashboard = page.locator(".agentlab-dashboard")
    trials = dashboard.locator("[data-trial]")
    expect(dashboard.get_by_label("Tag", exact=True)).to_have_value("all cases")
    trials.nth(5).click()
    timeline = dashboard.locator(".timeline")
    expect(timeline).to_contain_text("Taxi yesterday $1, and lunch for $12")
    expect(timeline).to_contain_text("decided by model")
    for theme in ("dark", "light"):
        set_theme(page, theme)
        for index, name in enumerate(["results", "trace", "dashboard"]):
            output = page.locator(".jp-Cell-outputArea").nth(index)
            output.screenshot(path=SCREENSHOTS / f"{name}-{theme}.png")
    expect(page.locator("mjx-container")).to_have_count(0)

    expect(dashboard).to_contain_text("Failures by kind")
    dashboard.get_by_label("Beside").select_option(index=1)
    expect(timeline).to_have_count(2)
    expect(dashboard.locator("mark").first).to_have_text("first difference")
    dashboard.screenshot(path=SCREENSHOTS / "side-by-side.png")

    dashboard.get_by_role("button", name="react", exact=True).click()
    dashboard.get_by_label("Tag", exact=True).select_option("words")
    expect(dashboard).to_contain_text("1 to 50 of 64 trials")
    trials.first.click()
    expect(timeline).to_have_count(1)
    expect(timeline).to_contain_text("one_call on case-004")

    dashboard.get_by_label("Price").select_option("claude-haiku-5-5")
    dashboard.get_by_label("Cases a month").fill("2000000")
    page.keyboard.press("Enter")
    expect(dashboard).to_contain_text(re.compile("2,000,000 cases a month.*as claude-haiku-5-5"))
    for name, answer in (("no-such", "No price is listed"), ("gpt-6.3-astra", "as gpt-6.3-astra")):
        dashboard.get_by_placeholder("any hosted model").fill(name)
        page.keyboard.press("Enter")
        expect(dashboard).to_contain_text(answer)


def test_a_fork_from_the_dashboard(run_notebook, stub):
    stub.script(lambda request: request["messages"][-1]["content"])
    page = run_notebook(
        "fork.ipynb",
        "from agentlab import Model, compare\nfrom helpers import asks, make_cases\n"
        f"model = Model('echo', base_url='{stub.url}')\n"
        "(await compare([asks], make_cases(), model=model, progress=False)).dashboard()",
    )
    dashboard = page.locator(".agentlab-dashboard")
    dashboard.locator("[data-trial]").first.click()
    dashboard.get_by_label("Fork at").select_option("1. ask: prompt")
    expect(dashboard.locator("textarea")).to_have_value("question 0")
    dashboard.locator("textarea").fill("ok")
    dashboard.get_by_role("button", name="Run the fork").click()
    expect(dashboard).to_contain_text("paid for 1 call")
    expect(dashboard.locator(".timeline").last).to_contain_text("passed")
    dashboard.screenshot(path=SCREENSHOTS / "fork.png")


def test_stop_keeps_the_finished_trials(run_notebook, stub):
    stub.script(
        make_reply("ok"),
        make_reply("ok"),
        make_reply("ok"),
        make_reply("late", delay=TIMEOUT_MS / 1000),
    )
    page = run_notebook(
        "stop.ipynb",
        "from agentlab import Case, Model, Price, compare\n"
        "async def ask(run, text):\n    return await run.ask(text)\n"
        f"model = Model('stub', {stub.url!r}, price=Price(input=1, output=1))\n"
        "cases = [Case(id=n, input='hello') for n in range(9)]\n"
        f"results = await compare({{{MARKUP!r}: ask}}, cases, model=model, concurrency=1)",
        "results",
        "results.dashboard()",
    )
    running = page.locator(".jp-Cell-outputArea").first
    expect(running).to_contain_text("3 of 9 trials. Spent so far: 300 tokens, $0.000300")
    running.screenshot(path=SCREENSHOTS / "progress.png")
    running.get_by_role("button", name="Stop").click()
    expect(page.locator(".agentlab").first).to_contain_text("Stopped after 3 of 9 trials")
    expect(running.get_by_role("button", name="Stop")).to_have_count(0)
    assert len(stub.requests) == 4
    outputs = page.evaluate("jupyterapp.shell.currentWidget.model.toJSON().cells[0].outputs")
    assert "widget" not in json.dumps(outputs)

    expect(page.locator(".js-plotly-plot .ytick").first).to_contain_text(MARKUP[:22])
    page.locator("[data-trial]").first.click()
    expect(page.locator(".timeline")).to_contain_text(MARKUP)
    expect(page.locator("#odd, mjx-container")).to_have_count(0)


def test_a_job_asks_in_a_widget_and_resumes_after_a_kernel_restart(run_notebook):
    page = run_notebook(
        "job.ipynb",
        "from agentlab import Model, Tools, start, tool\n"
        "def refund(amount: str):\n    print(amount, file=open('ledger', 'a'), flush=True)\n"
        "async def support(run, amount):\n"
        "    await Tools(tool(refund, confirm=True)).call(run, 'refund', {'amount': amount})\n"
        "    name = await run.human('Who signs?')\n"
        "    return f'{name} paid {len(open(\"ledger\").readlines())} refund'\n"
        f"await start(support, {MARKUP!r}, model=Model('local'), journal='job.jsonl')",
    )
    job = page.locator(".agentlab-job")
    expect(job).to_contain_text(MARKUP)
    job.screenshot(path=SCREENSHOTS / "job.png")
    expect(page.locator("#odd, mjx-container")).to_have_count(0)
    job.get_by_role("button", name="Yes").click()
    expect(job).to_contain_text("Who signs?")

    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    page.evaluate("jupyterapp.commands.execute('notebook:clear-all-cell-outputs')")
    expect(job).to_have_count(0)
    run_all_cells(page)
    job.get_by_role("textbox").fill("Support")
    job.get_by_role("button", name="Send").click()
    expect(job).to_contain_text("ok: Support paid 1 refund")


def test_a_conversation_is_a_chat_box_that_survives_a_kernel_restart(run_notebook, stub):
    stub.script(*(make_reply(text, delay=0.3) for text in ("Which order?", MARKUP, "Done.")))
    page = run_notebook(
        "chat.ipynb",
        "from agentlab import Case, Model, Tools, compare, react, start\n"
        f"model = Model('scripted', base_url={stub.url!r})\n"
        "async def converse(run, message):\n"
        "    history = []\n"
        "    while message is not None:\n"
        "        reply = await react(run, message, Tools(), history=history)\n"
        "        message = await run.reply_to_user(reply)\n"
        "await start(converse, 'Cancel my order', model=model, journal='chat.jsonl')",
    )
    job = page.locator(".agentlab-job")
    box = job.get_by_role("textbox")
    box.fill("The lamp")
    box.press("Enter")
    transcript = ["Cancel my order", "Which order?", "The lamp", MARKUP]
    expect(job.locator(".message")).to_contain_text(transcript)
    expect(box).to_have_value("")
    expect(box).to_be_focused()
    expect(page.locator("#odd, mjx-container")).to_have_count(0)

    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    page.evaluate("jupyterapp.commands.execute('notebook:clear-all-cell-outputs')")
    expect(job).to_have_count(0)
    run_all_cells(page)
    box.fill("Yes")
    box.press("Enter")
    expect(job.locator(".message")).to_contain_text([*transcript, "Yes", "Done."])
    job.screenshot(path=SCREENSHOTS / "chat.png")
    job.get_by_role("button", name="End conversation").click()
    expect(job).to_contain_text("ended")
    expect(box).to_have_count(0)
    assert [len(request["messages"]) for request in stub.requests] == [1, 3, 5]


def test_a_grid_is_legible_on_a_laptop_and_after_the_kernel_is_gone(run_notebook):
    page = run_notebook(
        "grid.ipynb",
        "from sample_study import make_grid_study\nresults = make_grid_study()\n"
        "from dataclasses import replace\nname = 'extract_then_compute_with_tools'\n"
        "runs = [replace(trial, variant=name) for trial in results.runs[:20]]\n"
        "renamed = replace(results, variants=[name], runs=runs)\n"
        "display(results.table(), results.verdict(), renamed.table())",
        "display(results.chart('frontier'), results.chart('tags'), results.chart('tokens'))",
        "results.dashboard()",
        "from agentlab import Model, playground, start\n"
        "from agentlab.flows import wire\n"
        "def count_words(text: str) -> int:\n    return len(text.split())\n"
        "wire(count_words, start=str, goal=int)",
        "async def refund(run, _):\n"
        "    return 'paid' if await run.human('Refund?', bool) else 'refused'\n"
        "await start(refund, '', model=Model('local'), journal='refund.jsonl')",
        "playground([refund], model=Model('local'))",
        is_laptop=True,
    )
    expect(page.locator(".agentlab-playground")).to_be_visible()
    expect(page.locator(".agentlab-snapshot:visible")).to_have_count(0)
    outputs = page.locator(".jp-Cell-outputArea")
    table_widths = outputs.first.locator(".wide").evaluate_all(
        "(tables) => tables.map((table) => [table.scrollWidth, table.clientWidth])"
    )
    expect(page.locator(".js-plotly-plot")).to_have_count(3)
    charts = page.locator(".js-plotly-plot, svg.chart").all()
    illegible_texts = [text for chart in charts for text in chart.evaluate(FIND_ILLEGIBLE_TEXTS)]

    dashboard = page.locator(".agentlab-dashboard")
    trials = dashboard.locator("[data-trial]")
    trace = dashboard.locator(".opened .agentlab")
    trials.first.click()
    expect(trace).to_contain_text("example_count=0 on case-000")
    assert trace.evaluate("(element) => { element.scrollTop = 99; return element.scrollTop; }")
    trials.nth(1).click()
    expect(trace).to_contain_text("example_count=4 on case-000")
    expect(trace).to_have_js_property("scrollTop", 0)
    trials.last.scroll_into_view_if_needed()
    dashboard.get_by_label("Page").fill("2")
    page.keyboard.press("Enter")
    expect(dashboard).to_contain_text("51 to 100 of 300 trials")
    expect(dashboard.locator(".trials")).to_have_js_property("scrollTop", 0)
    trials.first.click()
    expect(trace).to_contain_text("on case-003")
    dashboard.locator(".browser").screenshot(path=SCREENSHOTS / "grid-trace.png")
    dashboard.get_by_label("Beside").select_option(index=1)
    expect(dashboard.locator(".timeline")).to_have_count(2)
    left, right = (timeline.bounding_box() for timeline in dashboard.locator(".timeline").all())
    assert left["y"] == right["y"] and min(left["width"], right["width"]) > 400

    flow = outputs.nth(3).locator("img")
    sections = {"table": outputs.first, "charts": outputs.nth(1), "flow": flow}
    sections["pair"] = dashboard.locator(".browser")
    for theme in ("dark", "light"):
        set_theme(page, theme)
        for name, section in sections.items():
            section.evaluate("(element) => element.scrollIntoView()")
            page.screenshot(path=SCREENSHOTS / f"grid-{name}-{theme}.png")
        # The drawing selects its colours by the scheme of the element that holds it.
        expect(flow).to_have_css("color-scheme", theme)

    page.locator(".agentlab-job").get_by_role("button", name="Yes").click()
    expect(outputs.nth(4).locator(".agentlab-snapshot")).to_contain_text("ok: paid")
    page.evaluate("jupyterapp.shell.currentWidget.context.save()")
    saved = page.evaluate("jupyterapp.shell.currentWidget.model.toJSON().cells[4].outputs")
    assert "waiting" not in json.dumps(saved)
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    page.reload()
    snapshots = page.locator(".agentlab-snapshot:visible")
    expect(snapshots).to_contain_text(["cases a month", "ok: paid", "Playground: refund"])
    errors = page.get_by_text("Error displaying widget")
    expect(errors).to_have_count(3)
    assert errors.locator("visible=true").count() == 0
    snapshots.first.scroll_into_view_if_needed()
    page.screenshot(path=SCREENSHOTS / "grid-reopened.png")
    assert all(needed <= available for needed, available in table_widths), table_widths
    assert illegible_texts == []


@pytest.mark.parametrize(("scripts", "theme"), [(True, "light"), (True, "dark"), (False, "dark")])
def test_report_works_offline(browser, tmp_path, scripts, theme):
    report = tmp_path / "report.html"
    results = sample_study(40) if theme == "light" else make_grid_study()
    results.cases[3].input = MARKUP
    replace(results, model=MARKUP).report(report)
    page = browser.new_page(java_script_enabled=scripts, color_scheme=theme, viewport=LAPTOP)
    page.set_default_timeout(TIMEOUT_MS)
    requests = []
    errors = []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.goto(report.as_uri())
    expect(page.locator("#recommendation")).to_be_in_viewport(ratio=1)
    expect(page.locator("svg.chart").first).to_contain_text(MARKUP)
    height = page.locator("body").bounding_box()["height"]
    if scripts:
        assert page.evaluate("document.documentElement.scrollWidth") == LAPTOP["width"]
        assert page.locator("svg.chart").first.evaluate(FIND_ILLEGIBLE_TEXTS) == []
        names = page.locator("#verdicts tbody th")
        assert names.evaluate_all("(all) => all.every((th) => th.scrollWidth <= th.clientWidth)")
        page.screenshot(path=SCREENSHOTS / f"report-{theme}.png", full_page=True)
        check_trial_filters(page, results)
        page.screenshot(path=SCREENSHOTS / f"report-trace-{theme}.png")
    else:
        page.locator("#traces summary").first.click()
        page.get_by_text("9 earlier messages").first.click()
        page.get_by_role("link", name="Prompt opening 1").first.click()
        expect(page.get_by_text("Worked example 0").first).to_be_visible()
    expect(page.locator("#odd")).to_have_count(0)
    assert height < (1_800 if theme == "light" else 3_200)
    assert (requests, errors) == ([report.as_uri()], [])
    page.close()


def check_trial_filters(page, results):
    status = page.get_by_role("status")
    page.get_by_role("button", name="Next").click()
    expect(status).to_have_text(f"16 to 30 of {len(results.runs)} trials")
    page.get_by_label("Design", exact=True).select_option(index=1)
    page.get_by_label("Outcome").select_option(label="all failures")
    page.get_by_label("Tag", exact=True).select_option(label="words")
    count = int((~results.only(results.variants[0], "words").trials["passed"]).sum())
    expect(status).to_contain_text(f"1 to {count} of {count} trial")
    page.get_by_label("Search").fill("no such text")
    expect(status).to_have_text("No trial matches.")
    for label in ("Outcome", "Tag"):
        page.get_by_label(label, exact=True).select_option(index=0)
    page.get_by_label("Search").fill("ID=ODD")
    expect(page.locator("tr.trial")).to_have_count(1)
    page.get_by_role("button", name="case-003").click()
    trace = page.locator("#browser .timeline")
    expect(trace).to_contain_text(MARKUP)
    trace.get_by_text("9 earlier messages").first.click()
    expect(trace.get_by_text("Worked example 0").first).to_be_visible()
