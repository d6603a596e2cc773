import json
import textwrap
from pathlib import Path

import nbformat
from pydantic import BaseModel

from agentlab import Case, Tools, compare, react

ROOT = Path(__file__).parents[1]


class Sum(BaseModel):
    a: int
    b: int


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


async def asks(run, question):
    return await run.ask(question)


def make_action(name, arguments):
    return {"action": {"tool": name, "arguments": arguments}}


def make_agent(*tools, loop=react, **options):
    async def model_decides(run, question):
        return await loop(run, question, Tools(*tools), **options)

    return model_decides


def make_cases(count=1, expected="ok", **fields):
    return [
        Case(id=f"c{n}", input=f"question {n}", expected=expected, **fields) for n in range(count)
    ]


async def run_single_trial(variant, model, expected="ok", case=None, **options):
    """The single row of a comparison of one variant on one case."""
    results = await compare(
        [variant], make_cases(1, expected, **(case or {})), model=model, **options
    )
    return results.trials.iloc[0]


def get_recording_path(directory="rec"):
    (path,) = Path(directory).rglob("*.jsonl")
    return path


def read_recorded_calls(directory="rec"):
    rows = map(json.loads, get_recording_path(directory).read_text().splitlines()[1:])
    return [row for row in rows if row["kind"] == "model"]


def write_notebook(path, *sources, main=None):
    cells = [nbformat.v4.new_code_cell(textwrap.dedent(source).strip()) for source in sources]
    if main is not None:
        cells[main].metadata["tags"] = ["main"]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), path)
    return str(path)
