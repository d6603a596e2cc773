import asyncio
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import make_agent, run_single_trial
from stub import get_last_message, make_tool_reply

from agentlab import MCP, Model, Run

pytestmark = pytest.mark.slow
SERVER_SCRIPT = """
import socket, sys, uvicorn
from mcp.server import MCPServer
server = MCPServer("test")

@server.tool(name="math.add")
def add(a: int, b: int) -> int:
    "Add two numbers."
    return a + b

listening = socket.socket(fileno=int(sys.argv[1]))
uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="error")).run([listening])
"""


def create_run_with_answer(answer):
    return Run(Model("local"), human=lambda _: answer)


async def test_a_model_uses_the_reference_time_server(stub):
    zones = {"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"}
    stub.script(
        make_tool_reply("convert_time", {"time": 12}), make_tool_reply("convert_time", zones), "ok"
    )
    tools = await asyncio.create_task(MCP([sys.executable, "-m", "mcp_server_time"]).open())
    try:
        row = await run_single_trial(make_agent(tools), stub.model())
        bad_zone = await tools.call(
            create_run_with_answer(False), "get_current_time", {"timezone": "Nowhere"}
        )
    finally:
        await tools.close()  # from another task, as from another cell
    assert (row.passed, row.questions, bad_zone.status) == (True, 0, "declined")
    assert "Bad arguments" in get_last_message(stub.requests[1]) and "21:00" in get_last_message(
        stub.requests[2]
    )
    assert "closed" in (await tools.call(create_run_with_answer(True), "convert_time", zones)).error


async def test_a_write_to_the_reference_git_server_needs_approval(tmp_path):
    subprocess.run(["git", "init", "-q"], check=True)
    Path("a.txt").write_text("a")
    repository = {"repo_path": str(tmp_path)}
    async with MCP([sys.executable, "-m", "mcp_server_git", "-r", tmp_path]) as tools:
        assert (tools["git_status"].confirm, tools["git_reset"].risk) == (False, "destructive")
        for answer in (False, True):
            await tools.call(
                create_run_with_answer(answer), "git_add", repository | {"files": ["a.txt"]}
            )
            assert bool(subprocess.check_output(["git", "ls-files"])) == answer


async def test_http_tool_without_annotations_needs_approval():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        file_descriptor = listener.fileno()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        server = subprocess.Popen(
            [sys.executable, "-c", SERVER_SCRIPT, str(file_descriptor)], pass_fds=[file_descriptor]
        )
    try:
        async with MCP(url) as tools:
            terms = {"a": 2, "b": 3}
            assert (
                await tools.call(create_run_with_answer(False), "math_add", terms)
            ).status == "not_approved"
            assert (await tools.call(create_run_with_answer(True), "math_add", terms)).data == {
                "result": 5
            }
    finally:
        server.kill()
        server.wait()


async def test_connection_error_includes_the_server_stderr():
    with pytest.raises(ConnectionError, match="no licence"):
        await MCP([sys.executable, "-c", "raise SystemExit('no licence')"]).open()
