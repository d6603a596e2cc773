"""pydantic-ai, with no instrumentation."""

from typing import Any

from pydantic_ai import Agent, UsageLimits
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import work
from contestants.sdk import create_client
from work import Figures, Job


def create_agent(client: Any, *tools: Any) -> Any:
    model = OpenAIChatModel(work.MODEL, provider=OpenAIProvider(openai_client=client))
    return Agent(model, instructions=work.SYSTEM, tools=tools)


async def loop(job: Job) -> Figures:
    async def solve(task: str) -> str:
        result = await agent.run(task, usage_limits=UsageLimits(request_limit=work.LOOP_STEPS))
        return str(result.output)

    async with create_client(job) as client:
        agent = create_agent(client, work.read_page)
        return await work.measure_loop_cpu(solve)
