"""A Chat Completions stub. It prints its port, and `/MS/v1` answers after MS milliseconds."""

import asyncio
import json
import time
from typing import Any

from aiohttp import web

from work import PAGE

request_count = 0


def build_reply(request: dict[str, Any]) -> dict[str, Any]:
    """Derive the reply from `request`, so that a contestant that skips a call fails the check."""
    messages = request["messages"]
    task = next(message["content"] for message in messages if message["role"] == "user")
    number = int((task if isinstance(task, str) else task[0]["text"]).split()[-1])
    if "response_format" in request:
        return {"content": json.dumps({"total": number + 1})}
    if not request.get("tools"):
        return {"content": str(number + 1)}
    pages_read = sum(
        message["role"] == "tool" and PAGE in str(message["content"]) for message in messages
    )
    arguments: dict[str, Any] = {"page": pages_read + 1}
    if pages_read == number:
        arguments = {"answer": f"Read {pages_read} pages"}
        # With a forced tool choice, the answer is also sent as a tool call.
        if not isinstance(request.get("tool_choice"), dict):
            return {"content": arguments["answer"]}
    function = {"name": request["tools"][0]["function"]["name"], "arguments": json.dumps(arguments)}
    call = {"id": f"call_{pages_read}", "type": "function", "function": function}
    return {"content": None, "tool_calls": [call]}


async def handle_completion(request: web.Request) -> web.Response:
    global request_count
    request_count += 1
    completion_id = f"chatcmpl-{request_count}"
    body = await request.read()
    message = {"role": "assistant"} | build_reply(json.loads(body))
    finish_reason = "tool_calls" if "tool_calls" in message else "stop"
    prompt_tokens = len(body) // 4
    reply = {
        "id": completion_id,
        "object": "chat.completion",
        "created": int(time.time()),
        "model": "stub",
        "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": 12,
            "total_tokens": prompt_tokens + 12,
        },
    }
    await asyncio.sleep(int(request.match_info["delay"]) / 1000)
    return web.json_response(reply)


async def handle_totals(_: web.Request) -> web.Response:
    return web.json_response({"requests": request_count, "cpu": time.process_time()})


async def main() -> None:
    app = web.Application()
    app.add_routes(
        [
            web.post("/{delay}/v1/chat/completions", handle_completion),
            web.get("/totals", handle_totals),
        ]
    )
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
    print(runner.addresses[0][1], flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main())
