"""The playground in real JupyterLab and Chromium."""

import threading

import nbformat
import pytest
from helpers import ROOT
from lab import launch_chromium, open_notebook, run_all_cells, set_theme, start_jupyter_lab
from playwright.sync_api import expect
from stub import get_last_message, make_reply

pytestmark = pytest.mark.browser
MARKUP = "<b id=odd>$1 or $2</b>"
STUDY = """
import asyncio, pathlib
from agentlab import Model, playground
PROMPTS = {"system": "Be brief."}
async def once(run, question):
    return await run.ask(question, system=PROMPTS["system"])
async def twice(run, question):
    return await once(run, await once(run, question))
model = Model("scripted", base_url=URL, price="gpt-6-luna")
playground([once, twice], model=model, input="Hello", prompts=PROMPTS)
"""
SECOND_CELL = """
print("The cell reads:", PROMPTS["system"])
while pathlib.Path("hold").exists():
    await asyncio.sleep(0.05)
"""


def test_run_edit_and_stop(stub, tmp_path):
    request_received = threading.Event()

    def build_reply(request):
        if get_last_message(request) == "slow":
            request_received.set()
            return make_reply("late", delay=600)
        return f"{request['messages'][0]['content']} {get_last_message(request)}"

    stub.script(build_reply)
    cells = map(nbformat.v4.new_code_cell, [STUDY.replace("URL", repr(stub.url)), SECOND_CELL])
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=list(cells), metadata=kernel), "play.ipynb")
    with start_jupyter_lab(tmp_path) as get_url, launch_chromium() as browser:
        page = open_notebook(browser, get_url("play.ipynb"))
        run_all_cells(page)
        widget = page.locator(".agentlab-playground")
        second_cell = page.locator(".jp-Cell").nth(1)
        run, stop = (widget.get_by_role("button", name=name) for name in ("Run", "Stop"))
        expect(second_cell.locator(".jp-InputPrompt")).to_have_text("[2]:")
        widget.get_by_label("Input").fill(MARKUP)
        widget.get_by_label("system").fill("Be kind.")
        assert not stub.requests
        run.click()
        expect(widget.locator(".timeline").nth(1)).to_contain_text(f"Be kind. Be kind. {MARKUP}")
        first_box, second_box = (side.bounding_box() for side in widget.locator(".timeline").all())
        assert first_box["y"] == second_box["y"] and first_box["x"] < second_box["x"]
        expect(page.locator("#odd, mjx-container")).to_have_count(0)
        expect(widget.get_by_text("passed").first).to_be_hidden()
        for theme in ("dark", "light"):
            set_theme(page, theme)
            widget.screenshot(path=ROOT / "out" / "screenshots" / f"playground-{theme}.png")

        widget.get_by_label("Input").fill("slow")
        run.click()
        assert request_received.wait(180)
        stop.click()
        expect(widget).to_contain_text("Stopped")

        # A cell never sees an edit, whether the cell or the run starts first.
        run.click()
        expect(widget).to_contain_text("Running on scripted")
        (tmp_path / "hold").touch()
        second_cell.locator(".cm-content").click()
        page.keyboard.press("Control+Enter")
        expect(widget).to_contain_text("Stopped")
        run.click()
        expect(widget).to_contain_text("A cell is running")
        (tmp_path / "hold").unlink()
        expect(second_cell.locator(".jp-InputPrompt")).to_have_text("[3]:")
        expect(second_cell).to_contain_text("The cell reads: Be brief.")
