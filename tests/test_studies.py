"""The notebooks' support code: the shop simulator and the public dataset loaders."""

import hashlib
import subprocess
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from unittest import SkipTest

import public_data
import pytest
from helpers import ROOT, write_notebook
from public_data.bfcl import arguments_fit
from shop import Shop

from agentlab import Model, Run, load_cases
from agentlab.cli import main


@pytest.mark.parametrize("name", ["dev", "test"])
async def test_every_path_of_a_support_case_reaches_its_end_state(name):
    for case in load_cases(ROOT / f"data/cases/orders/{name}.jsonl"):
        for path in case.paths:
            with Shop() as shop:
                for step in path:
                    await shop.tools().call(Run(Model("local")), step.tool, step.arguments)
                assert shop.changes() == case.expected, case.id


@pytest.mark.parametrize(
    ("action", "order_id", "status"),
    [
        ("start_return", 1068, "returning"),
        ("start_return", 1072, None),
        ("start_return", 1079, None),
        ("refund_order", 1090, "refunded"),
        ("refund_order", 1095, None),
        ("refund_order", 2215, None),
        ("cancel_order", 1057, None),
        ("cancel_order", 10**30, None),
    ],
)
async def test_the_shop_enforces_its_policy(action, order_id, status):
    with Shop() as shop:
        result = await shop.tools().call(Run(Model("local")), action, {"order_id": order_id})
        assert result.status == ("ok" if status else "declined")
        assert shop.changes() == ({str(order_id): status} if status else {})


@pytest.mark.parametrize(
    ("given", "fits"),
    [
        ({"city": "new-york"}, True),
        ({"city": "New York", "days": 2.0}, True),
        ({"city": "New York", "days": 3}, False),
        ({"city": "New York", "more": 1}, False),
        ({"days": 2}, False),
    ],
)
def test_bfcl_arguments_are_scored_by_its_rules(given, fits):
    assert arguments_fit(given, {"city": ["New York"], "days": ["", 2]}) == fits


def test_public_data_is_checksummed_and_skipped_when_absent(tmp_path, monkeypatch):
    Path("rows.json").write_text("[1]")
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    checksum = hashlib.sha256(b"[1]").hexdigest()
    files = {name: (f"{url}/{name}", checksum) for name in ("rows.json", "gone.json")}
    monkeypatch.setattr(public_data, "FILES", files)
    monkeypatch.setattr(public_data.pooch, "os_cache", lambda _: tmp_path / "cache")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    for directory in ("", str(tmp_path)):
        monkeypatch.setenv("AGENTLAB_DATASETS", directory)
        assert public_data.fetch("rows.json") == "[1]"
        with pytest.raises(SkipTest, match="AGENTLAB_DATASETS"):
            public_data.fetch("gone.json")
    server.shutdown()
    Path("rows.json").write_text("[2]")
    with pytest.raises(ValueError, match="differs from the pinned"):
        public_data.fetch("rows.json")


@pytest.mark.slow
def test_a_notebook_without_its_data_is_skipped_with_the_reason(capsys):
    Path("conftest.py").write_text((ROOT / "notebooks/conftest.py").read_text())
    notebook = write_notebook(
        "a.ipynb", "import unittest\nraise unittest.SkipTest('no rows')", "1 / 0"
    )
    command = [sys.executable, "-m", "pytest", "--nbval", "--nbval-current-env", "-rs", notebook]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0 and "2 skipped" in process.stdout and "no rows" in process.stdout
    assert main(["prune", "--check", notebook]) == 0 and "no rows" in capsys.readouterr().out
    assert main(["prune", notebook]) == 1 and "Nothing was removed" in capsys.readouterr().err
