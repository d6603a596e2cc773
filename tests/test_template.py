"""Notebook 11, through the commands that it tells its reader to run."""

import re
import shlex
from pathlib import Path

import nbformat
import pandas as pd
import pytest
import yaml
from helpers import ROOT

from agentlab.cli import main

pytestmark = pytest.mark.slow
NOTEBOOK = ROOT / "notebooks" / "11_your_own_task.ipynb"


def test_notebook_ci_step_passes_against_the_committed_baseline(tmp_path, monkeypatch):
    text = "\n".join(cell.source for cell in nbformat.read(NOTEBOOK, as_version=4).cells)
    (step,) = yaml.safe_load(re.search(r"```yaml\n(.*?)```", text, re.DOTALL)[1])
    summary = tmp_path / "summary.md"
    command = shlex.split(step["run"].replace("$GITHUB_STEP_SUMMARY", summary.as_posix()))
    monkeypatch.chdir(ROOT)
    assert main([*command[1:], "--out", str(tmp_path)]) == 0
    assert "code_decides" in summary.read_text("utf-8")


def test_notebook_runs_with_variant_case_and_model_overrides(stub):
    stub.script({"country": "Spain", "kg": 2})
    Path("mine.csv").write_text("input,expected\n2 kg to Spain,11\n2 kg to Japan,25\n")
    options = f"--variant code_decides --cases mine.csv --model m --base-url {stub.url} --out out"
    assert main(["run", str(NOTEBOOK), *options.split()]) == 0
    assert list(pd.read_csv("out/trials.csv")["passed"]) == [True, False]
    assert len(stub.requests) == 2


def test_template_is_one_study_whose_workflow_passes(tmp_path, monkeypatch, capsys):
    assert main(["init", "mine", "--template"]) == 0
    assert "Copied 9 files" in capsys.readouterr().out
    monkeypatch.chdir("mine")
    assert [path.name for path in Path().rglob("*.ipynb")] == ["study.ipynb"]
    assert "data/" not in Path("study.ipynb").read_text("utf-8")
    workflow = yaml.safe_load(Path(".github/workflows/study.yml").read_text("utf-8"))
    command = workflow["jobs"]["check"]["steps"][-1]["run"]
    assert main(shlex.split(command.replace("$GITHUB_STEP_SUMMARY", "summary.md"))[1:]) == 0
    assert "code_decides" in Path("summary.md").read_text("utf-8")
