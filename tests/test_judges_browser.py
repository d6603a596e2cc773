"""The labelling widget in JupyterLab. Screenshots are written to out/screenshots/."""

import json

import nbformat
import pytest
from helpers import ROOT
from lab import launch_chromium, open_notebook, run_all_cells, start_jupyter_lab
from playwright.sync_api import expect

pytestmark = pytest.mark.browser
SCREENSHOTS = ROOT / "out" / "screenshots"
STUDY = """
from agentlab import Case, Model, compare, label_trials, validate_judge
async def reply(run, message):
    await run.reply_to_user("Which order? <b>1042</b> costs $89 and 1041 costs $34.")
    await run.reply_to_user("It is cancelled.")
cases = [Case(id=f"c{n}", input=f"Cancel an order ({n})", user_turns=["1042"]) for n in range(3)]
variants = {"first_design": reply, "second_design": reply}
results = await compare(variants, cases, model=Model("local"), progress=False)
label_trials(results, "labels.jsonl", question="Are the replies true?")
"""
# Runs in the page, so that a slow machine cannot delay the second and third clicks.
CLICK_REPEATEDLY = """(button) => new Promise((resolve) => {
  new MutationObserver((_, observer) => { observer.disconnect(); button.click(); resolve(); })
    .observe(button.closest(".agentlab-labelling").lastChild, { childList: true });
  button.click();
  button.click();
})"""


def test_labels_are_blind_saved_once_and_correctable(tmp_path):
    cells = [nbformat.v4.new_code_cell(STUDY), nbformat.v4.new_code_cell("")]
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=metadata), tmp_path / "a.ipynb")
    with start_jupyter_lab(tmp_path, PYTHONPATH=str(ROOT)) as get_url, launch_chromium() as browser:
        page = open_notebook(browser, get_url("a.ipynb"))
        run_all_cells(page)
        widget = page.locator(".agentlab-labelling")
        pass_button = widget.get_by_role("button", name="Pass")
        expect(pass_button).to_be_enabled()
        expect(widget).to_contain_text("<b>1042</b> costs $89 and 1041 costs $34.")
        assert "_design" not in widget.evaluate("element => element.outerHTML")
        pass_button.evaluate(CLICK_REPEATEDLY)
        expect(pass_button).to_be_enabled()
        expect(widget).to_contain_text("Trial 2 of 6")
        pass_button.click()
        expect(widget).to_contain_text("Trial 3 of 6")
        expect(pass_button).to_be_enabled()
        page.keyboard.press("ArrowLeft")
        expect(widget).to_contain_text("your label: pass")
        expect(pass_button).to_be_enabled()
        widget.screenshot(path=SCREENSHOTS / "labelling.png")
        page.keyboard.press("f")
        expect(widget).to_contain_text("Trial 3 of 6")
        lines = (tmp_path / "labels.jsonl").read_text().splitlines()
        assert [json.loads(line)["label"] for line in lines] == [True, False]

        cell = page.locator(".jp-Cell").nth(1)
        cell.locator(".cm-content").fill("validate_judge(results, 'labels.jsonl')")
        page.keyboard.press("Control+Enter")
        expect(cell).to_contain_text("Agreement 50%")
        cell.screenshot(path=SCREENSHOTS / "judge-validation.png")
