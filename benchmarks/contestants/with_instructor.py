"""instructor has no loop of its own, so each step asks for a typed action."""

from instructor import from_openai
from pydantic import BaseModel

import work
from contestants.sdk import build_messages, create_client
from work import Figures, Job


class Action(BaseModel):
    """Read one page of the ledger, or answer."""

    page: int = 0
    answer: str | None = None


async def loop(job: Job) -> Figures:
    async def solve(task: str) -> str:
        messages = build_messages(task)
        while True:
            action, completion = await instructor_client.create_with_completion(
                model=work.MODEL, messages=messages, response_model=Action
            )
            if action.answer:
                return str(action.answer)
            message = completion.choices[0].message
            page = await work.read_page(action.page)
            result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": page}
            messages += [message.to_dict(), result]

    async with create_client(job) as client:
        instructor_client = from_openai(client)
        return await work.measure_loop_cpu(solve)
