"""The bare openai SDK, which records and traces nothing."""

import asyncio
import json
from functools import partial
from typing import Any

from openai import AsyncOpenAI, DefaultAioHttpClient
from openai.types.chat import ChatCompletion

import work
from work import Figures, Job

TOOL = {
    "name": "read_page",
    "description": work.read_page.__doc__,
    "parameters": {
        "type": "object",
        "properties": {"page": {"type": "integer"}},
        "required": ["page"],
    },
}


def create_client(job: Job, aiohttp: bool = True) -> AsyncOpenAI:
    transport = DefaultAioHttpClient() if aiohttp else None
    return AsyncOpenAI(base_url=job.url, api_key=work.KEY, http_client=transport)


def build_messages(prompt: str) -> list[Any]:
    return [{"role": "system", "content": work.SYSTEM}, {"role": "user", "content": prompt}]


async def request_message(client: AsyncOpenAI, post: bool, **fields: Any) -> Any:
    body: dict[str, Any] = {"model": work.MODEL, **fields}
    if post:  # skips the SDK's transformation of typed parameters
        completion = await client.post("/chat/completions", body=body, cast_to=ChatCompletion)
    else:
        completion = await client.chat.completions.create(**body)
    return completion.choices[0].message


async def run_three_steps(client: AsyncOpenAI, number: str, post: bool = False) -> str:
    for _ in range(work.STEPS):
        messages = build_messages(work.build_question(number))
        number = (await request_message(client, post, messages=messages)).content
    return number


async def cases(job: Job, aiohttp: bool = True, post: bool = False) -> Figures:
    clock = work.Clock()
    semaphore = asyncio.Semaphore(work.CONCURRENCY)

    async def solve(number: str) -> str:
        async with semaphore:
            return await run_three_steps(client, number, post)

    async with create_client(job, aiohttp) as client:
        answers = await asyncio.gather(*map(solve, job.cases))
    work.check_answers(answers, list(job.cases.values()))
    return {"seconds": clock.seconds}


async def loop(job: Job, aiohttp: bool = True, post: bool = False) -> Figures:
    async def solve(task: str) -> str:
        messages = build_messages(task)
        tools = [{"type": "function", "function": TOOL}]
        while (
            message := await request_message(client, post, messages=messages, tools=tools)
        ).tool_calls:
            messages.append(message.to_dict())
            for call in message.tool_calls:
                page = await work.read_page(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": page})
        return str(message.content)

    async with create_client(job, aiohttp) as client:
        return await work.measure_loop_cpu(solve)


cases_by_default = partial(cases, aiohttp=False)
cases_by_post = partial(cases, post=True)
loop_by_default = partial(loop, aiohttp=False)
loop_by_post = partial(loop, post=True)
