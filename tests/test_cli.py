import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from helpers import get_recording_path, read_recorded_calls, write_notebook
from stub import Stub, get_last_message, make_error

from agentlab.cli import main

SETUP = """
    from agentlab import Case, Model, compare

    async def plain(run, question):
        return await run.ask(question)

    async def polite(run, question):
        return await run.ask("Please: " + question)

    cases = [Case(id=name, input=name, expected="ok") for name in {names!r}]
    model = Model("scripted", base_url={url!r}, price="gpt-6-luna")
"""
STUDY = """
    results = await compare([plain, polite], cases, model=model, recording="rec")
    print(results.summary().tokens.sum())
"""


def study(stub, names="ab", **options):
    return write_notebook("study.ipynb", SETUP.format(url=stub.url, names=names), STUDY, **options)


def nbval(notebook):
    command = [sys.executable, "-m", "pytest", "--nbval", "--nbval-current-env", notebook]
    return subprocess.run(command, capture_output=True).returncode


@pytest.mark.slow
def test_run_reports_then_replays_and_nbval_sees_a_changed_number(stub, capsys):
    notebook = study(stub)
    assert main(["run", notebook, "--out", "first", "--save"]) == 0
    assert "polite" in capsys.readouterr().out
    trials = pd.read_csv("first/trials.csv")
    assert trials.passed.all() and trials.input_tokens.tolist() == [90] * 4
    assert "polite" in Path("first/report.html").read_text("utf-8")

    assert main(["run", notebook, "--mode", "replay", "--variant", "polite"]) == 0
    replayed = pd.read_csv("out/study/trials.csv")
    assert replayed.latency.tolist() == trials.latency[2:].tolist() and len(stub.requests) == 4

    assert nbval(notebook) == 0
    saved = Path(notebook).read_text()
    Path(notebook).write_text(saved.replace("200.0", "201.0"))
    assert nbval(notebook) == 1


@pytest.mark.slow
def test_options_reach_the_main_comparison_and_leave_its_recording_alone(stub, monkeypatch):
    side = 'await compare([plain], cases[:1], model=model, recording="side");'
    setup = SETUP.format(url=stub.url, names="ab")
    notebook = write_notebook("study.ipynb", setup, side, STUDY, main=2)
    assert main(["run", notebook]) == 0
    before = {path: path.read_bytes() for path in Path().glob("[rs]*/*/*.jsonl")}

    other = Stub()
    Path("mine.jsonl").write_text(json.dumps({"id": "007", "input": "mine", "expected": "ok"}))
    monkeypatch.setenv("OPENAI_API_KEY", "for-openai-only")
    options = ["--model", "other", "--base-url", other.url, "--cases", "mine.jsonl", "--out", "o"]
    assert main(["run", notebook, *options, "--variant", "plain", "--set", "seed=3"]) == 0
    other.stop()
    assert [(get_last_message(sent), sent["seed"]) for sent in other.requests] == [("mine", 3)]
    assert "for-openai-only" not in str(other.headers)
    assert len(read_recorded_calls("o")) == 1 and len(stub.requests) == 5
    assert before == {path: path.read_bytes() for path in Path().glob("[rs]*/*/*.jsonl")}
    assert pd.read_csv("o/trials.csv").price[0] == "priced as gpt-6-luna"


@pytest.mark.slow
def test_a_failure_is_one_plain_line(stub, capsys):
    notebook = study(stub)
    stub.script(make_error(401, "bad key"))
    for options, problem in [
        (["--mode", "replay"], "No recorded reply for variant 'plain', case 'a'"),
        (["--variant", "nope"], "Choose from: plain, polite"),
        ([], "401"),
    ]:
        assert main(["run", notebook, *options]) == 1
        error = capsys.readouterr().err
        assert problem in error and "Traceback" not in error
    assert not Path("out/study/trials.csv").exists()


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["missing.ipynb"], "There is no notebook missing.ipynb"),
        (["text.jsonl"], "not a Jupyter notebook"),
        (["--cases", "text.jsonl"], "text.jsonl, line 1"),
        (["--api-key-env", "sk-secret"], "not the key"),
    ],
)
def test_bad_arguments_are_named(arguments, problem, capsys):
    Path("text.jsonl").write_text("just text")
    assert main(["run", *arguments]) == 1
    error = capsys.readouterr().err
    assert problem in error and "sk-secret" not in error


@pytest.mark.slow
def test_prune_finds_and_removes_only_unused_rows(stub, capsys):
    assert main(["run", study(stub, "ab"), "--variant", "plain"]) == 0
    only_plain = STUDY.replace(", polite", "")
    notebook = write_notebook("study.ipynb", SETUP.format(url=stub.url, names="a"), only_plain)
    before = get_recording_path().read_bytes()
    assert main(["prune", "--check", notebook]) == 1
    assert (
        "2 unused rows" in capsys.readouterr().out and get_recording_path().read_bytes() == before
    )
    assert main(["prune", notebook]) == 0
    assert [row["case"] for row in read_recorded_calls()] == ["a"]
    assert main(["prune", "--check", notebook]) == 0


def test_init_never_overwrites():
    mine = Path("lab/notebooks/01_expenses.ipynb")
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    assert main(["init", "lab"]) == 0
    assert mine.read_text() == "mine" and Path("lab/data/cases/expenses/test.jsonl").exists()
    assert not list(Path("lab").rglob("__pycache__"))


@pytest.mark.slow
def test_one_servers_replies_are_not_shown_as_anothers(stub):
    notebook, other = study(stub), Stub()
    for server in (stub, other):
        assert main(["run", notebook, "--model", "same", "--base-url", server.url]) == 0
    other.stop()
    assert len(stub.requests) == len(other.requests) == 4


@pytest.mark.slow
def test_a_sheet_and_a_decimal_mark_reach_the_notebook(stub):
    with pd.ExcelWriter("cases.xlsx") as book:
        for name in ("old", "new"):
            sheet = pd.DataFrame({"input": [name], "expected": ["1,5"]})
            sheet.to_excel(book, sheet_name=name, index=False)
    options = ["--cases", "cases.xlsx", "--sheet", "new", "--decimal", ",", "--out", "."]
    assert main(["run", study(stub), *options]) == 0
    (case,) = json.loads(Path("results.json").read_text())["cases"]
    assert (case["input"], case["expected"]) == ("new", "1.5")


@pytest.mark.slow
@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_run_and_its_kernel_quietly(sent):
    cell = "import os, sys, time; print(os.getpid(), file=sys.stderr, flush=True); time.sleep(99)"
    program = "from agentlab.cli import main; raise SystemExit(main())"
    command = [sys.executable, "-c", program, "run", write_notebook("slow.ipynb", cell)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        kernel = next(int(line) for line in process.stderr if line.strip().isdigit())
        process.send_signal(sent)
        said = process.stderr.read()
    assert said.strip() == "agentlab: interrupted. The replies so far are recorded."
    assert process.returncode == 128 + sent
    with pytest.raises(ProcessLookupError):
        os.kill(kernel, 0)
