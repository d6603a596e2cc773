"""A command replaces only the files that it was asked to replace."""

import tempfile
from pathlib import Path

import nbformat
import pytest
from helpers import make_cases, write_notebook
from stub import make_error

from agentlab import compare
from agentlab.cli import main


@pytest.fixture
async def results(stub):
    async def ask_once(run, question):
        return await run.ask(question)

    results = await compare([ask_once], make_cases(2), model=stub.model())
    results.save("results.json")
    results.save_baseline("baseline.json")
    return results


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "command",
    [
        "check results.json --baseline ./results.json --update",
        "check baseline.json --baseline results.json --update",
        "check results.json --baseline report.html --update",
        "check results.json --baseline baseline.json --markdown baseline.json",
        "check results.json --baseline baseline.json --markdown results.json",
        "check results.json --baseline baseline.json --markdown report.html",
        "check study.ipynb --baseline results.json --out .",
        "run study.ipynb --out .",
    ],
)
def test_command_refuses_to_overwrite_another_file(results, command, capsys):
    Path("report.html").write_text("<p>Sales</p>")
    write_notebook("study.ipynb", "pass")
    files = read_files()
    assert main(command.split()) == 1
    assert "--" in capsys.readouterr().err
    assert read_files() == files


def test_markdown_file_keeps_its_other_text(results):
    notes = Path("notes.md")
    notes.write_text("# Notes\n")
    command = ["check", "results.json", "--baseline", "baseline.json", "--markdown", "notes.md"]
    assert main(command) == main(command) == 0
    assert notes.read_text("utf-8").count("## agentlab check") == 1
    assert main([*command, "--update"]) == 0
    assert notes.read_text() == "# Notes\n"


def test_check_reports_why_a_study_stopped(results, capsys):
    results.stopped = "Stopped after 2 of 9 trials: HTTP 503."
    results.save("results.json")
    for options in ([], ["--update"]):
        assert main(["check", "results.json", "--baseline", "baseline.json", *options]) == 1
        assert "HTTP 503" in capsys.readouterr().err


STUDY = """
    from agentlab import Case, Model, compare

    async def ask_once(run, question):
        return await run.ask(question)

    cases = [Case(id=str(index), input=str(index)) for index in range(20)]
    await compare([ask_once], cases, model=Model("m", base_url={url!r}, retries=0), concurrency=1)
"""


@pytest.mark.slow
def test_save_keeps_concurrent_edits_under_a_long_temporary_directory(stub, tmp_path, monkeypatch):
    def edit_notebook(request):
        notebook = nbformat.read("study.ipynb", as_version=4)
        notebook.cells[1].source = "edited = True"
        nbformat.write(notebook, "study.ipynb")
        return "ok"

    temporary_directory = tmp_path / ("t" * 110)
    temporary_directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    stub.script(edit_notebook)
    write_notebook("study.ipynb", STUDY.format(url=stub.url), "print(1)")
    assert main(["run", "study.ipynb", "--save"]) == 0
    study_cell, edited_cell = nbformat.read("study.ipynb", as_version=4).cells
    assert study_cell.outputs
    assert (edited_cell.source, edited_cell.outputs) == ("edited = True", [])


@pytest.mark.slow
def test_outage_fails_the_run_and_leaves_the_notebook_unchanged(stub, capsys):
    stub.script("ok", make_error(503))
    notebook = Path(write_notebook("study.ipynb", STUDY.format(url=stub.url)))
    content = notebook.read_bytes()
    assert main(["run", "study.ipynb", "--save"]) == 1
    assert "503" in capsys.readouterr().err.splitlines()[-1]
    assert notebook.read_bytes() == content and Path("out/study/results.json").exists()
