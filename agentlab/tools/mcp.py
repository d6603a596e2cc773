"""The tools of an MCP server, through the official SDK."""

import asyncio
import json
import re
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from agentlab.errors import ToolError, TrialError, UsageError
from agentlab.plain import compute_digest, to_text
from agentlab.tools.mcp_connection import Connection, Server
from agentlab.tools.registry import Tools
from agentlab.tools.schema import InvalidSchemaError
from agentlab.tools.tool import DEFAULT_TIMEOUT_SECONDS, Tool, tool

_MAX_NAME_LENGTH = 64


class MCP(Tools):
    """`async with MCP(server) as tools`, or `tools = await MCP(server).open()` across cells.

    Args:
        server: An http(s) URL, or a command as a list, such as ["uvx", "mcp-server-time"].
        env: Environment variables for the command, which inherits only a few, such as PATH.
        headers: HTTP headers for the URL, such as `Authorization`.
        options: `tool` options for every tool, such as `timeout` or `recorded`.
    """

    def __init__(
        self,
        server: str | Sequence[Any],
        *,
        env: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        **options: Any,
    ) -> None:
        if find_spec("mcp") is None:
            raise ImportError('MCP needs its extra. In the checkout: pip install ".[mcp]"')
        if not server or (isinstance(server, str) and not re.match("https?://", server)):
            raise ValueError('MCP takes an http(s) address or a command, as ["python", "s.py"].')
        if headers and not isinstance(server, str):
            raise UsageError("headers= requires an http(s) address. For a command, use env=.")
        super().__init__()
        self._server = Server(server, env or {}, headers or {})
        self._options = options
        self._connections: list[Connection] = []  # The last one is current.

    async def open(self) -> "MCP":
        """Connect to the server, load its tools and return this object."""
        await self.close()
        connection = Connection(self._server)
        self._connections.append(connection)
        try:
            await connection.get_client()
            self._tools.clear()
            names = _assign_names([server_tool.name for server_tool in connection.listed_tools])
            for server_tool in connection.listed_tools:
                try:
                    self._add_tools([self._create_tool(server_tool, names[server_tool.name])])
                except InvalidSchemaError as error:
                    warnings.warn(f"{error}. The tool is omitted.", stacklevel=2)
        except BaseException:
            await self.close()
            raise
        return self

    async def close(self) -> None:
        """Close every connection to the server."""
        connections = self._connections
        self._connections = []
        await asyncio.gather(*(connection.close() for connection in connections))

    __aenter__ = open

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _call_server(self, name: str, arguments: dict[str, Any]) -> Any:
        """Send one request. A lost connection is replaced first; the request is never resent."""
        from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

        if not self._connections:
            raise TrialError("tool_unavailable", "The connection to the MCP server is closed.")
        if self._connections[-1].is_closed:
            self._connections.append(Connection(self._server))
        connection = self._connections[-1]
        # Shorter than the tool's timeout, whose expiry would count against the variant.
        timeout = 0.8 * (self._options.get("timeout") or DEFAULT_TIMEOUT_SECONDS)
        try:
            async with asyncio.timeout(timeout):
                client = await connection.get_client()
        except (ConnectionError, TimeoutError) as error:
            message = str(error) or f"Cannot reconnect to the MCP server in {timeout:g} s."
            raise TrialError("tool_unavailable", message) from None
        try:
            return await client.call_tool(name, arguments)
        except (ConnectionClosedError, SessionNotFoundError) as error:
            # An HTTP connection survives the failure of one request, and others may be using it.
            if isinstance(error, SessionNotFoundError) or not isinstance(self._server.address, str):
                connection.request_close()
            message = f"The MCP server is unavailable: {connection.describe_error(error)}"
            raise TrialError("tool_unavailable", message) from None

    def _create_tool(self, server_tool: Any, name: str) -> Tool:
        async def call_tool(**arguments: Any) -> Any:
            return _read_result(await self._call_server(server_tool.name, arguments))

        hints = server_tool.annotations
        risk = "destructive"
        if hints and hints.read_only_hint:
            risk = "read"
        elif hints and hints.destructive_hint is False:
            risk = "write"
        options = {
            "name": name,
            "description": server_tool.description,
            "parameters": server_tool.input_schema,
            "risk": risk,
            "confirm": risk != "read",
            "idempotent": bool(hints and hints.idempotent_hint),
        }
        return tool(call_tool, **(options | self._options))


def _assign_names(server_names: list[str]) -> dict[str, str]:
    """Map each of `server_names` to a distinct name that model APIs accept."""
    names = {name: re.sub(r"[^A-Za-z0-9_-]", "_", name)[:_MAX_NAME_LENGTH] for name in server_names}
    counts = Counter(names.values())
    for server_name, name in names.items():
        if counts[name] > 1 and name != server_name:
            suffix = f"_{compute_digest(server_name, 8)}"
            names[server_name] = name[: _MAX_NAME_LENGTH - len(suffix)] + suffix
    return names


def _read_result(result: Any) -> Any:
    """Return the data of a `CallToolResult`, or raise its error as a ToolError."""
    parts = [_format_part(part) for part in result.content]
    data = result.structured_content
    if data is None:
        data = "\n".join(parts)
    elif text := "\n".join(part for part in parts if not _repeats_data(part, data)):
        if isinstance(data, dict) and "text" not in data:
            data = data | {"text": text}
        else:
            data = {"result": data, "text": text}
    if result.is_error:
        raise ToolError(to_text(data) or "The MCP server reported an error without a message.")
    return data


def _format_part(part: Any) -> str:
    if part.type == "text":
        return str(part.text)
    if part.type == "resource_link":
        return f"[resource_link {part.uri}] {part.name} {part.description or ''}".strip()
    if part.type == "resource":
        return f"[resource {part.resource.uri}] {getattr(part.resource, 'text', '')}".strip()
    return f"[{part.type}]"


def _repeats_data(text: str, data: Any) -> bool:
    """Return whether `text` only serializes `data`, its single value, or an item of that value."""
    values = [data]
    if isinstance(data, dict) and len(data) == 1:
        values += data.values()
    if isinstance(values[-1], list):
        values += values[-1]
    if text in values:
        return True
    with suppress(ValueError, RecursionError):
        return json.loads(text) in values
    return False
