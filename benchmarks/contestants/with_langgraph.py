"""The LangGraph agent that `create_agent` builds, with no checkpoints."""

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from openai import DefaultAioHttpClient

import work
from work import Figures, Job


async def loop(job: Job) -> Figures:
    async def solve(task: str) -> str:
        start = {"messages": [{"role": "user", "content": task}]}
        state = await agent.ainvoke(start, {"recursion_limit": 2 * work.LOOP_STEPS + 1})
        return str(state["messages"][-1].content)

    async with DefaultAioHttpClient() as transport:
        model = ChatOpenAI(
            model=work.MODEL, base_url=job.url, api_key=work.KEY, http_async_client=transport
        )
        agent = create_agent(model, [work.read_page], system_prompt=work.SYSTEM)
        return await work.measure_loop_cpu(solve)
