"""The OpenAI Agents SDK over Chat Completions, with tracing off."""

from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled

import work
from contestants.sdk import create_client
from work import Figures, Job


async def loop(job: Job) -> Figures:
    async def solve(task: str) -> str:
        return str((await Runner.run(agent, task, max_turns=work.LOOP_STEPS)).final_output)

    set_tracing_disabled(True)
    async with create_client(job) as client:
        agent = Agent(
            name="clerk",
            instructions=work.SYSTEM,
            model=OpenAIChatCompletionsModel(work.MODEL, client),
            tools=[function_tool(work.read_page)],
        )
        return await work.measure_loop_cpu(solve)
