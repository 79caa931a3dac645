"""This module calls tools on MCP servers, over stdio or HTTP."""

import asyncio
from collections.abc import Mapping
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx2
import mcp
from mcp.client.streamable_http import streamable_http_client

from rolemesh_agents.calls.tool_schema import ToolSchema
from rolemesh_agents.functions.context import BaseContext
from rolemesh_agents.tools.gateway import BoundCall, OutcomeUnknown, checked_result
from rolemesh_protocol.conversion.declared_type import ANY_JSON, DeclaredType
from rolemesh_protocol.errors import CallFailed, Code, Misconfigured, PermanentError, RetryableError
from rolemesh_protocol.mesh.model import McpServer
from rolemesh_protocol.validation.checker import is_valid_schema
from rolemesh_protocol.wording import listing

_CONNECT_SECONDS = 30
_REFUSED = (mcp.types.INVALID_PARAMS, mcp.types.METHOD_NOT_FOUND)
"""With these codes the server has refused the call, so the tool has not run."""

_GONE = (mcp.types.CONNECTION_CLOSED, mcp.types.INVALID_REQUEST)
"""With these codes the server's process has ended, or an HTTP server no longer knows the session."""


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    # An HTTP client's message may quote the URL, which may hold a key.
    return type(error).__name__ if isinstance(error, httpx2.HTTPError) else f"{type(error).__name__}: {error}"


class _Connection:
    """This is one connection to a server. One asyncio task both opens and closes it, as anyio requires."""

    client: mcp.Client
    tools: dict[str, Any]

    def __init__(self, server: "McpClient") -> None:
        self.ready: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        """Its result is None once the connection is open, or else the reason why it failed."""
        self.closing = asyncio.Event()
        self.task = asyncio.create_task(self._keep_open(server))

    async def _keep_open(self, server: "McpClient") -> None:
        cause = "it was closed"
        try:
            async with asyncio.timeout(_CONNECT_SECONDS) as connecting, AsyncExitStack() as resources:
                self.client = await resources.enter_async_context(mcp.Client(await server.transport(resources)))
                pages = [await self.client.list_tools()]
                while pages[-1].next_cursor:
                    pages.append(await self.client.list_tools(cursor=pages[-1].next_cursor))
                self.tools = {tool.name: tool for page in pages for tool in page.tools}
                connecting.reschedule(None)
                self.ready.set_result(None)
                await self.closing.wait()
        except Exception as error:  # noqa: BLE001 - transports raise all kinds, and in groups
            cause = _cause(error)
        finally:
            self.closing.set()
            if not self.ready.done():
                self.ready.set_result(cause)

    async def is_alive(self) -> bool:
        """Even an error counts as an answer, because newer servers do not implement ping."""
        try:
            await self.client.session.send_ping()
        except Exception as error:  # noqa: BLE001 - transports raise all kinds, and in groups
            return isinstance(error, mcp.MCPError) and error.code not in _GONE
        return True


class McpClient:
    """The client keeps a worker's one connection to an MCP server, and reconnects when it breaks."""

    def __init__(self, name: str, spec: McpServer, folder: Path, environ: Mapping[str, str]) -> None:
        if spec.api_key_env and not environ.get(spec.api_key_env):
            raise Misconfigured(f"MCP server {name} needs its key in {spec.api_key_env}, which is not set")
        self.name = name
        self._spec = spec
        self._folder = folder
        self._headers = {"Authorization": f"Bearer {environ[spec.api_key_env].strip()}"} if spec.api_key_env else {}
        self._connection: _Connection | None = None

    async def transport(self, resources: AsyncExitStack) -> Any:
        spec = self._spec
        if spec.url is None:
            program, *arguments = spec.command
            return mcp.StdioServerParameters(command=program, args=arguments, env=spec.env, cwd=self._folder)
        http = httpx2.AsyncClient(headers=self._headers, timeout=httpx2.Timeout(None, connect=10))
        return streamable_http_client(spec.url, http_client=await resources.enter_async_context(http))

    async def connection(self) -> _Connection:
        if self._connection is None or self._connection.closing.is_set():
            self._connection = _Connection(self)
        connection = self._connection
        if cause := await asyncio.shield(connection.ready):
            where = (urlsplit(self._spec.url).netloc.rpartition("@")[2]) if self._spec.url else self._spec.command[0]
            raise CallFailed(Code.TOOL_ERROR, f"cannot reach MCP server {self.name} ({where}): {cause}", retryable=True)
        return connection

    async def checked_connection(self) -> _Connection:
        """Ping first, because a call on a connection that had already broken would look as if it was cut off."""
        connection = await self.connection()
        if not await connection.is_alive():
            connection.closing.set()
        return await self.connection()

    async def close(self) -> None:
        if self._connection:
            self._connection.closing.set()
            await asyncio.wait([self._connection.task], timeout=3)


class McpTool:
    """This is one tool on an MCP server, which may know it by another name."""

    def __init__(self, name: str, server: McpClient, remote_name: str, description: str | None) -> None:
        self._name = name
        self._server = server
        self._remote_name = remote_name
        self._description = description
        self._parameters: dict[str, Any] | None = None
        self._arguments = ANY_JSON

    async def schema(self) -> ToolSchema:
        tools = (await self._server.connection()).tools
        if self._remote_name not in tools:
            message = f"MCP server {self._server.name} has no tool {self._remote_name}. It has: {listing(tools)}"
            raise CallFailed(Code.MISCONFIGURED, message)
        tool = tools[self._remote_name]
        return ToolSchema(self._name, self._description or tool.description or "", tool.input_schema)

    async def bind(self, arguments: dict[str, Any]) -> tuple[dict[str, Any], BoundCall]:
        if (parameters := (await self.schema()).parameters) is not self._parameters:
            self._parameters = parameters
            # The user cannot correct a server's schema. So if it is not valid, only the server checks the call.
            self._arguments = DeclaredType.of(parameters, "args") if is_valid_schema(parameters) else ANY_JSON
        self._arguments.load(arguments)

        async def run(ctx: BaseContext) -> Any:
            try:
                connection = await self._server.checked_connection()
            except CallFailed as failure:
                raise RetryableError(str(failure)) from None  # Nothing was sent.
            try:
                meta: Any = {"rolemesh/idempotency-key": ctx.idempotency_key}
                result = await connection.client.call_tool(self._remote_name, arguments, meta=meta)
            except Exception as error:  # noqa: BLE001 - transports raise all kinds, and in groups
                if isinstance(error, mcp.MCPError) and error.code in _REFUSED:
                    raise PermanentError(str(error)) from None
                raise OutcomeUnknown(f"MCP server {self._server.name} gave no valid answer: {_cause(error)}") from None
            return checked_result(ANY_JSON, _result(result))

        return arguments, run


def _result(result: Any) -> Any:
    """Structured content if there is any, else the text. Other content is named and left out."""
    parts = [part.text if part.type == "text" else f"[{part.type} content left out]" for part in result.content]
    if result.is_error:
        raise PermanentError("\n".join(parts))
    structured = result.structured_content
    if structured is None:
        return "\n".join(parts)
    # Servers wrap a result that is not an object.
    return structured["result"] if isinstance(structured, dict) and structured.keys() == {"result"} else structured
