"""pydantic-evals, which times and grades any function. It stores no replies."""

from collections.abc import Awaitable, Callable

from pydantic_evals import Case, Dataset
from pydantic_evals.evaluators import EqualsExpected

import work
from contestants import sdk
from work import Figures, Job


async def evaluate(job: Job, task: Callable[[str], Awaitable[str]], clock: work.Clock) -> Figures:
    case_list = [
        Case(name=number, inputs=number, expected_output=expected)
        for number, expected in job.cases.items()
    ]
    dataset = Dataset(name="ledger", cases=case_list, evaluators=[EqualsExpected()])
    report = await dataset.evaluate(task, max_concurrency=work.CONCURRENCY, progress=False)
    report.averages()
    figures = {"seconds": clock.seconds}
    work.check_answers({case.inputs: case.output for case in report.cases}, job.cases)
    return figures


async def cases(job: Job) -> Figures:
    # Imported here, so that `cases_by_sdk` does not load pydantic-ai.
    from contestants.with_pydantic_ai import create_agent

    async def three_steps(number: str) -> str:
        for _ in range(work.STEPS):
            number = (await agent.run(work.build_question(number))).output
        return number

    clock = work.Clock()
    async with sdk.create_client(job) as client:
        agent = create_agent(client)
        return await evaluate(job, three_steps, clock)


async def cases_by_sdk(job: Job) -> Figures:
    async def three_steps(number: str) -> str:
        return await sdk.run_three_steps(client, number)

    clock = work.Clock()
    async with sdk.create_client(job) as client:
        return await evaluate(job, three_steps, clock)
