"""Widgets must not act twice or mislead. Screenshots are written to out/screenshots/."""

import nbformat
import pytest
from helpers import ROOT
from lab import launch_chromium, open_notebook, run_all_cells, start_jupyter_lab
from playwright.sync_api import expect
from stub import get_last_message, make_error, make_reply

pytestmark = pytest.mark.browser
SCREENSHOTS = ROOT / "out" / "screenshots"
JOB = """
from agentlab import Model, start
async def ask_in_sequence(run, _):
    answers = [await run.human(f"Refund {index}?", bool) for index in range(3)]
    return answers + [await run.human(f"Name {index}?") for index in range(2)]
await start(ask_in_sequence, "", model=Model("local"), journal="job.jsonl")
"""
PLAYGROUND = """
from agentlab import Model, playground
async def answer(run, question):
    return "first version"
def wrap(function):
    async def wrapped(run, question):
        return await function(run, question)
    return wrapped
playground([answer, wrap(answer)], model=Model("m", base_url=URL), input="Hello")
"""
EDIT = 'async def answer(run, question):\n    return "second version"\nprint("edited")'
STUDY = """
from dataclasses import replace
from agentlab import Case, Model, compare
async def ask_model(run, question):
    return await run.ask(question)
async def unreachable(run, question):
    return await run.ask("outage")
async def use_rule(run, question):
    return "yes"
cases = [Case(id=f"c{index}", input=f"q{index}", expected="yes") for index in range(4)]
model = Model("m", base_url=URL, retries=0)
results = await compare([ask_model, unreachable, use_rule], cases, model=model, progress=False)
replace(results, stopped="Stopped after 12 of 30 trials.").dashboard()
"""
PROGRESS = """
from agentlab import Case, Model, compare
async def ask_model(run, question):
    return await run.ask(question)
cases = [Case(id=text, input=text) for text in ("fast", "slow")]
await compare([ask_model], cases, model=Model("m", base_url=URL, price="gpt-6-luna"));
"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    root = tmp_path_factory.mktemp("lab")
    with start_jupyter_lab(root, PYTHONPATH=str(ROOT)) as get_address, launch_chromium() as browser:
        yield root, get_address, browser


@pytest.fixture
def run_notebook(lab, stub, request):
    root, get_address, browser = lab

    def run_cells(*sources):
        name = f"{request.node.name}.ipynb"
        cells = [nbformat.v4.new_code_cell(s.replace("URL", repr(stub.url))) for s in sources]
        metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=metadata), root / name)
        page = open_notebook(browser, get_address(name))
        run_all_cells(page)
        return page

    yield run_cells
    for context in browser.contexts:
        context.close()


# Runs in the page, so that a slow machine cannot delay the second click.
CLICK_TWICE = """(button) => new Promise((resolve) => {
  const form = button.parentElement;
  new MutationObserver((_, observer) => {
    const next = [...form.querySelectorAll("button")].find(
      (other) => other !== button && other.textContent === button.textContent);
    if (next) { observer.disconnect(); next.click(); resolve(); }
  }).observe(form, { childList: true, subtree: true });
  button.click();
})"""


def test_double_click_answers_one_question(run_notebook):
    job = run_notebook(JOB).locator(".agentlab-job")
    for index, label in enumerate(["Yes", "No"]):
        expect(job).to_contain_text(f"Refund {index}?")
        expect(job.get_by_role("button", name=label)).to_be_enabled()
        job.get_by_role("button", name=label).evaluate(CLICK_TWICE)
    job.get_by_role("button", name="Yes").click()
    job.get_by_role("textbox").fill("Ada")
    expect(job.get_by_role("button", name="Send")).to_be_enabled()
    job.get_by_role("button", name="Send").evaluate(CLICK_TWICE)
    expect(job).to_contain_text("Name 1?")
    expect(job.get_by_role("button", name="Send")).to_be_enabled()
    job.get_by_role("textbox").fill("Bo")
    job.get_by_role("textbox").press("Enter")
    expect(job).to_contain_text("[True, False, True, 'Ada', 'Bo']")


def test_playground_runs_edited_code(run_notebook):
    page = run_notebook(PLAYGROUND, EDIT)
    expect(page.locator(".jp-Cell").nth(1).locator(".jp-InputPrompt")).to_have_text("[2]:")
    widget = page.locator(".agentlab-playground")
    widget.get_by_role("button", name="Run").click()
    expect(widget.locator(".timeline").first).to_contain_text("second version")
    expect(widget).to_contain_text("earlier definition of answer")
    widget.screenshot(path=SCREENSHOTS / "playground-edited.png")


def test_dashboard_shows_exclusions_and_rejects_an_audio_price(run_notebook, stub):
    stub.script(
        lambda request: make_error(503) if get_last_message(request) in ("outage", "q1") else "yes"
    )
    dashboard = run_notebook(STUDY).locator(".agentlab-dashboard")
    frontier = dashboard.locator("svg.chart").first
    expect(frontier).to_contain_text("Partial run. 5 trials excluded")
    expect(frontier).to_contain_text("use_rule")
    expect(dashboard.locator("tr", has_text="use_rule").first).to_contain_text("$0")
    dashboard.get_by_label("Show").select_option(label="excluded or stopped")
    expect(dashboard.locator("[data-trial]")).to_have_count(5)
    dashboard.locator("[data-trial]").first.click()
    expect(dashboard.locator(".timeline")).to_contain_text("excluded: endpoint error")
    dashboard.get_by_placeholder("any hosted model").fill("whisper-1")
    dashboard.get_by_placeholder("any hosted model").press("Enter")
    expect(dashboard).to_contain_text("No price is listed for 'whisper-1'")
    dashboard.screenshot(path=SCREENSHOTS / "dashboard-excluded.png")
    for view, title in [("Tokens and latency", "Latency per"), ("Completion by tag", "no tag")]:
        dashboard.get_by_label("Charts").select_option(label=view)
        expect(dashboard.locator("svg.chart").last).to_contain_text(title)


def test_progress_shows_cost_at_a_borrowed_price(run_notebook, stub):
    stub.script(
        lambda request: make_reply("yes", delay=600 * (get_last_message(request) == "slow"))
    )
    page = run_notebook(PROGRESS)
    expect(page.locator(".jp-OutputArea").first).to_contain_text("100 tokens, about $0.0000")
    page.get_by_role("button", name="Stop").click()
