"""agentlab, with recording, tracing and pricing on."""

from functools import partial
from typing import Any

import work
from agentlab import Case, Model, Price, Run, Tools, compare, react
from work import Figures, Job

run_study = partial(compare, recording="recording", progress=False)


def create_model(job: Job) -> Model:
    return Model(work.MODEL, job.url, work.KEY, price=Price(input=0.01, output=0.04))


async def three_steps(run: Run, number: str) -> str:
    for _ in range(work.STEPS):
        number = await run.ask(work.build_question(number), system=work.SYSTEM)
    return number


async def cases(job: Job, mode: Any = "record") -> Figures:
    clock = work.Clock()
    case_list = [
        Case(id=number, input=number, expected=expected) for number, expected in job.cases.items()
    ]
    results = await run_study(
        [three_steps], case_list, model=create_model(job), concurrency=work.CONCURRENCY, mode=mode
    )
    compare_seconds = clock.seconds
    results.summary()
    figures = {"seconds": clock.seconds, "compare": compare_seconds}
    work.check_answers([trial.output for trial in results.runs], list(job.cases.values()))
    work.check_answers({len(trial.trace.calls) for trial in results.runs}, {work.STEPS})
    return figures


async def loop(job: Job, tool: Any = work.read_page) -> Figures:
    model = create_model(job)
    tools = Tools(tool)

    async def agent(run: Run, task: str) -> Any:
        return await react(run, task, tools, system=work.SYSTEM, max_steps=work.LOOP_STEPS)

    async def solve_all(tasks: list[str]) -> list[str]:
        case_list = [
            Case(id=task, input=task, expected=work.build_page_request(0)[1]) for task in tasks
        ]
        results = await run_study([agent], case_list, model=model, concurrency=1)
        return [trial.output for trial in results.runs]

    return await work.measure_cpu_per_step(solve_all)


replay = partial(cases, mode="replay")
loop_with_plain_tool = partial(loop, tool=work.read_page_plainly)
