"""agentlab alone on many trials: one typed call against a `react` loop with one tool call."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel

import work
from agentlab import Case, Run, Tools, react
from contestants.ours import create_model, run_study
from work import Figures, Job

TOOLS = Tools(work.read_page)


class Sum(BaseModel):
    total: int


async def code_decides(run: Run, number: int) -> int:
    return (await run.ask(work.build_question(str(number)), Sum, system=work.SYSTEM)).total


async def model_decides(run: Run, number: int) -> int:
    task, answer = work.build_page_request(number, steps=2)
    work.check_answers(await react(run, task, TOOLS, system=work.SYSTEM), answer)
    return number + (number % 7 != 0)


VARIANTS: list[Any] = [code_decides, model_decides]


def make_case(index: int) -> Case:
    """A fifth of the cases expect another answer, so that the views have failures to sort."""
    n = index % work.DISTINCT
    return Case(id=str(index), input=n, expected=n + (n % 5 != 0), tags=[f"ledger {n % 8}"])


async def record(job: Job) -> Figures:
    cases = [make_case(index) for index in range(work.DISTINCT)]
    await run_study(VARIANTS, cases, model=create_model(job), concurrency=work.CONCURRENCY)
    for path in Path("recording").rglob("*.jsonl"):
        header, *rows = map(json.loads, path.read_text().splitlines())
        with path.open("w") as file:
            print(json.dumps(header), file=file)
            for row in rows:
                for index in range(int(row["case"]), job.size // 2, work.DISTINCT):
                    print(json.dumps(row | {"case": str(index)}), file=file)
    return {}


async def replay(job: Job) -> Figures:
    cases = [make_case(index) for index in range(job.size // 2)]
    model = create_model(job)
    clock = work.Clock()
    results = await run_study(
        VARIANTS, cases, model=model, concurrency=work.CONCURRENCY, mode="replay"
    )
    figures = {"compare": clock.seconds}
    for name, view in (
        ("summary", results.summary),
        ("versus", lambda: results.versus("code_decides")),
        ("dashboard", results.dashboard),
    ):
        clock = work.Clock()
        view()
        figures[name] = clock.seconds
    inputs = [case.input for case in cases]
    expected = [n + 1 for n in inputs] + [n + (n % 7 != 0) for n in inputs]
    work.check_answers([trial.output for trial in results.runs], expected)
    return figures
