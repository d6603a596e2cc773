"""One connection to an MCP server, over stdio or HTTP."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from contextvars import Context
from dataclasses import dataclass, field
from tempfile import TemporaryFile
from typing import IO, Any

from agentlab.errors import describe_error

_CONNECT_SECONDS = 60.0
_READ_SECONDS = 300.0
_UNAVAILABLE_HTTP_CODES = (401, 403, 408, 429)


@dataclass(frozen=True)
class Server:
    """The URL or command of a server, with its environment variables or HTTP headers."""

    address: str | Sequence[Any]
    env: Mapping[str, str] = field(repr=False)
    headers: Mapping[str, str] = field(repr=False)


class Connection:
    """Starts connecting to `server` when it is created."""

    def __init__(self, server: Server) -> None:
        self.client: Any = None
        self.listed_tools: list[Any] = []
        self._server = server
        self._error = "The connection to the MCP server is closed."
        self._http_error: str | None = None
        self._ready = asyncio.Event()
        self._closing = asyncio.Event()
        # One task must enter and leave the SDK's scopes, and it is not part of a trial.
        self._task = asyncio.create_task(self._serve(), context=Context())
        self._task.add_done_callback(lambda _: self._ready.set())

    @property
    def is_closed(self) -> bool:
        """Whether the connection is closing or has ended."""
        return self._closing.is_set() or self._task.done()

    async def get_client(self) -> Any:
        """Return the SDK's client once it has connected, or raise ConnectionError."""
        await self._ready.wait()
        if self.client is None:
            raise ConnectionError(self._error)
        return self.client

    def request_close(self) -> None:
        """Start closing the connection, without waiting."""
        self._closing.set()
        if not self._ready.is_set():
            self._task.cancel()

    async def close(self) -> None:
        """Close the connection and wait until it has ended."""
        self.request_close()
        await asyncio.wait([self._task])

    def describe_error(self, error: BaseException) -> str:
        """Return the root cause of `error`, without header values."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        return self._redact(describe_error(error.__cause__ or error))

    def _redact(self, text: str) -> str:
        for value in self._server.headers.values():
            for part in value.split():
                if len(part) >= 8:
                    text = text.replace(part, "[redacted]")
        return text

    async def _serve(self) -> None:
        with TemporaryFile("w+", errors="replace") as log:  # A kernel's stderr may have no fileno.
            deadline = asyncio.timeout(_CONNECT_SECONDS)
            try:
                async with deadline, AsyncExitStack() as stack:
                    client = await self._connect(stack, log)
                    self.listed_tools = await _list_tools(client)
                    deadline.reschedule(None)
                    self.client = client
                    self._ready.set()
                    await self._closing.wait()
            except Exception as error:
                cause = self._http_error or self.describe_error(error)
                if deadline.expired():
                    cause = f"No response in {_CONNECT_SECONDS:g} s."
                log.seek(0)
                self._error = f"Cannot reach the MCP server: {cause}\n{log.read()[-1000:]}".strip()
            finally:
                self.client = None

    async def _connect(self, stack: AsyncExitStack, log: IO[str]) -> Any:
        import httpx2
        from mcp import Client, StdioServerParameters, stdio_client
        from mcp.client.streamable_http import streamable_http_client

        server = self._server
        if isinstance(server.address, str):
            http_client = httpx2.AsyncClient(
                headers=dict(server.headers),
                timeout=httpx2.Timeout(_CONNECT_SECONDS, read=_READ_SECONDS),
                event_hooks={"response": [self._check_response]},
            )
            await stack.enter_async_context(http_client)
            transport = streamable_http_client(
                server.address, http_client=http_client, keep_open_on_network_error=True
            )
        else:
            command, *args = map(str, server.address)
            parameters = StdioServerParameters(command=command, args=args, env=dict(server.env))
            transport = stdio_client(parameters, errlog=log)  # type: ignore[arg-type]
        return await stack.enter_async_context(Client(transport))

    async def _check_response(self, response: Any) -> None:
        """Preserve the HTTP status, which the SDK replaces with a generic protocol error."""
        import httpx2

        if response.request.method != "POST":
            return
        code = response.status_code
        message = f"HTTP {code} {response.reason_phrase}."
        if code in (401, 403):
            message += ' Check the credentials in MCP(url, headers={"Authorization": ...}).'
        if self.client is None:  # Version negotiation recovers from some error responses.
            self._http_error = message if code >= 400 else None
            return
        has_session = "mcp-session-id" in response.request.headers
        is_json = "json" in response.headers.get("content-type", "")
        is_missing = code == 404 and not (has_session or is_json)
        if code >= 500 or code in _UNAVAILABLE_HTTP_CODES or is_missing:
            raise httpx2.RequestError(message, request=response.request)


async def _list_tools(client: Any) -> list[Any]:
    page = await client.list_tools()
    tools = {server_tool.name: server_tool for server_tool in page.tools}
    cursors = set()
    while page.next_cursor is not None and page.next_cursor not in cursors:
        cursors.add(page.next_cursor)
        page = await client.list_tools(cursor=page.next_cursor)
        tools |= {server_tool.name: server_tool for server_tool in page.tools}
    return list(tools.values())
