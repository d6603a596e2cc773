import re

import nbformat
import pytest
from helpers import ROOT

NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


@pytest.fixture(params=NOTEBOOKS, ids=lambda path: path.stem)
def notebook(request):
    return nbformat.read(request.param, as_version=4)


def test_it_was_saved_after_one_run_from_the_top(notebook):
    # nbval compares nothing in a cell that has no count.
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    nbformat.validate(notebook)


def test_it_holds_no_machine_path_or_widget_state(notebook):
    assert not re.search(r"/(home|root|tmp|work|Users)/|site-packages", nbformat.writes(notebook))
    assert "widgets" not in notebook.metadata


def test_its_results_are_visible_without_javascript(notebook):
    outputs = [out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", [])]
    charts = [data for data in outputs if "application/vnd.plotly.v1+json" in data]
    assert charts and all("image/svg+xml" in data for data in charts)
    assert any("<table" in data.get("text/html", "") for data in outputs)


def get_saved_text(path):
    cells = nbformat.read(path, as_version=4).cells
    outputs = [out.get("data", {}) for cell in cells for out in cell.get("outputs", [])]
    return "\n".join(data.get("text/plain", "") for data in outputs)


@pytest.mark.parametrize("page", ["README.md", "docs/studies.md"])
def test_published_tables_are_the_notebooks_own(page):
    lines = [line for path in NOTEBOOKS for line in get_saved_text(path).splitlines()]
    rows = re.findall(r"^\| `(\w+)` \| (\d.*) \|$", (ROOT / page).read_text("utf-8"), re.MULTILINE)
    assert rows
    for variant, cells in rows:
        figures = r"\s(?:.*\s)?".join(map(re.escape, [variant, *cells.split(" | ")]))
        assert any(re.match(rf"{figures}(\s|$)", line) for line in lines), (variant, cells)
