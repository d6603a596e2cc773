import subprocess
import sys
import venv
from pathlib import Path

import pandas as pd
import pytest
from helpers import ROOT


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_a_wheel_with_no_extras_does_the_main_job(tmp_path, monkeypatch):
    run(sys.executable, "-m", "build", "--wheel", "--outdir", "dist", ROOT)
    (wheel,) = Path("dist").glob("*.whl")
    venv.create("env", symlinks=True)
    scripts = tmp_path / "env" / "bin"
    pip = [sys.executable, "-m", "pip", "--python", scripts / "python"]
    run(*pip, "install", "--no-compile", "--constraint", ROOT / "constraints.txt", wheel)
    assert "xllamacpp" not in run(*pip, "list")

    monkeypatch.setenv("AGENTLAB_CACHE", str(tmp_path / "models"))
    run(scripts / "agentlab", "init", "lab")
    printed = run(scripts / "agentlab", "run", "notebooks/01_expenses.ipynb", cwd="lab")
    assert "SmolLM2-1.7B-Instruct-Q4_0, recorded" in printed and not Path("models").exists()
    assert len(pd.read_csv("lab/out/01_expenses/trials.csv")) == 5 * 80
    assert Path("lab/out/01_expenses/report.html").exists()
