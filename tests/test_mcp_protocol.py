"""MCP servers that are valid but unusual, or that fail."""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from helpers import run_single_trial

from agentlab import MCP, Model, Run

EXITING_SERVER = """
import json, sys
for request in map(json.loads, sys.stdin):
    params = request.get("params", {})
    if params.get("arguments", {}).get("exit"):
        sys.exit(1)
    result = {
        "initialize": {"protocolVersion": params.get("protocolVersion"), "capabilities": {},
                       "serverInfo": {"name": "s", "version": "1"}},
        "tools/list": {"tools": [{"name": "write", "inputSchema": {"type": "object"}}]},
        "tools/call": {"content": [{"type": "text", "text": "done"}]},
    }.get(request["method"])
    body = {"result": result} if result else {"error": {"code": -32601, "message": "Unknown"}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"]} | body), flush=True)
"""
HEADERS = {"Authorization": "Bearer test-token"}


def describe_tool(name, **schema):
    hints = {"readOnlyHint": True}
    return {"name": name, "inputSchema": {"type": "object", **schema}, "annotations": hints}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        params = request.get("params", {})
        status = self.server.status if "id" in request else 202
        if self.headers["Authorization"] != HEADERS["Authorization"]:
            status = 401
        body = {"error": {"code": -32601, "message": "Unknown"}}
        if request["method"] == "initialize":
            info = {"capabilities": {}, "serverInfo": {"name": "s", "version": "1"}}
            body = {"result": info | {"protocolVersion": params["protocolVersion"]}}
        elif request["method"] == "tools/list":
            body = {"result": self.server.pages[params.get("cursor")]}
        elif request["method"] == "tools/call":
            default = {"content": [{"type": "text", "text": params["name"]}]}
            body = {"result": self.server.result or default}
        data = b""
        if status == 200:
            data = json.dumps({"jsonrpc": "2.0", "id": request["id"]} | body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/mcp"
        server.status = 200
        server.result = None
        server.pages = {None: {"tools": [describe_tool("find")]}}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def run():
    return Run(Model("local"), human=lambda _: True)


async def test_server_that_exits_is_restarted_without_resending_the_write(run):
    async with MCP([sys.executable, "-c", EXITING_SERVER]) as tools:
        assert (await tools.call(run, "write", {"exit": True})).status == "tool_unavailable"
        assert (await tools.call(run, "write")).data == "done"
    assert [span.status for span in run.trace.tool_calls] == ["tool_unavailable", "ok"]


async def test_http_failures_name_their_cause(server, run):
    with pytest.raises(ConnectionError, match=r"HTTP 401.*headers="):
        await MCP(server.url).open()
    async with MCP(server.url, headers=HEADERS, retries=0) as tools:
        server.status = 503
        result = await tools.call(run, "find")
        assert result.status == "tool_unavailable" and "503" in result.error
        server.status = 200
        assert (await tools.call(run, "find")).success
        server.shutdown()
        server.server_close()
        assert (await tools.call(run, "find")).status == "tool_unavailable"


async def test_every_page_is_listed_and_colliding_names_reach_their_own_tools(server, run):
    names = ["a.b", "a_b", "x" * 64 + "1", "x" * 64 + "2"]
    server.pages = {
        None: {"tools": [describe_tool(name) for name in names[:1]], "nextCursor": ""},
        "": {"tools": [describe_tool(name) for name in names[1:]]},
    }
    async with MCP(server.url, headers=HEADERS) as tools:
        assert [(await tools.call(run, item.name)).data for item in tools] == names


async def test_ecmascript_patterns_are_enforced(server, run):
    patterns = {r"^\p{L}+$": {"pattern": r"^(?<year>\d{4})$"}}
    listed = describe_tool("find", patternProperties=patterns, additionalProperties=False)
    server.pages = {None: {"tools": [listed]}}
    async with MCP(server.url, headers=HEADERS) as tools:
        inputs = [{"år": "2020"}, {"år": "20"}, {"1": "2020"}]
        statuses = [(await tools.call(run, "find", arguments)).status for arguments in inputs]
    assert statuses == ["ok", "bad_arguments", "bad_arguments"]


@pytest.mark.parametrize(
    ("part", "structured", "expected"),
    [
        ({"type": "text", "text": '{"n": 1}'}, {"n": 1}, {"n": 1}),
        ({"type": "text", "text": "Oslo"}, {"n": 1}, {"n": 1, "text": "Oslo"}),
        (
            {"type": "resource", "resource": {"uri": "a://b", "text": "c"}},
            None,
            "[resource a://b] c",
        ),
    ],
)
async def test_result_keeps_each_part_once(server, run, part, structured, expected):
    server.result = {"content": [part], "structuredContent": structured}
    async with MCP(server.url, headers=HEADERS) as tools:
        assert (await tools.call(run, "find")).data == expected


async def test_recorded_result_replays_on_a_new_connection(server):
    async def call_find(run, _):
        return (await tools.call(run, "find")).data

    for mode in ("record", "replay"):
        async with MCP(server.url, headers=HEADERS, recorded=True) as tools:
            trial = await run_single_trial(
                call_find, Model("local"), "find", recording="rec", mode=mode
            )
        assert trial.passed
        server.result = {"content": [{"type": "text", "text": "changed"}]}
