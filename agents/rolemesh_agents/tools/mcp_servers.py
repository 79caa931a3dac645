"""Tools on MCP servers. A worker keeps one connection to each server, and makes it again when it breaks."""

import asyncio
from collections.abc import Mapping
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx2
import mcp
from mcp.client.streamable_http import streamable_http_client

from rolemesh_agents.models.chat import ToolSchema
from rolemesh_agents.roles.context import Context
from rolemesh_agents.tools.gateway import BoundCall, OutcomeUnknown, checked_result
from rolemesh_protocol.conversion.declared_type import ANY_JSON, DeclaredType
from rolemesh_protocol.errors import CallFailed, Code, Misconfigured, PermanentError, RetryableError
from rolemesh_protocol.mesh.model import McpServer
from rolemesh_protocol.validation.checker import is_valid_schema
from rolemesh_protocol.wording import listing

_CONNECT_SECONDS = 30
_REFUSED = (mcp.types.INVALID_PARAMS, mcp.types.METHOD_NOT_FOUND)
"""The server turned the call away, so the tool has not run."""

_GONE = (mcp.types.CONNECTION_CLOSED, mcp.types.INVALID_REQUEST)
"""The process has ended, or an HTTP server no longer knows the session."""


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    # An HTTP client's message may quote the URL, which may hold a key.
    return type(error).__name__ if isinstance(error, httpx2.HTTPError) else f"{type(error).__name__}: {error}"


class _Link:
    """One connection. A task of its own enters and leaves it, as anyio requires."""

    client: mcp.Client
    tools: dict[str, Any]

    def __init__(self, server: "McpClient") -> None:
        self.ready: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        """None, or why there is no connection."""
        self.closing = asyncio.Event()
        self.task = asyncio.create_task(self._hold(server))

    async def _hold(self, server: "McpClient") -> None:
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

    async def stands(self) -> bool:
        """Any answer will do: newer servers know no ping."""
        try:
            await self.client.session.send_ping()
        except Exception as error:  # noqa: BLE001 - as above
            return isinstance(error, mcp.MCPError) and error.code not in _GONE
        return True


class McpClient:
    def __init__(self, name: str, spec: McpServer, folder: Path, environ: Mapping[str, str]) -> None:
        if spec.api_key_env and not environ.get(spec.api_key_env):
            raise Misconfigured(f"MCP server {name} needs its key in {spec.api_key_env}, which is not set")
        self.name, self._spec, self._folder = name, spec, folder
        self._headers = {"Authorization": f"Bearer {environ[spec.api_key_env].strip()}"} if spec.api_key_env else {}
        self._link: _Link | None = None

    async def transport(self, resources: AsyncExitStack) -> Any:
        spec = self._spec
        if spec.url is None:
            program, *arguments = spec.command
            return mcp.StdioServerParameters(command=program, args=arguments, env=spec.env, cwd=self._folder)
        http = httpx2.AsyncClient(headers=self._headers, timeout=httpx2.Timeout(None, connect=10))
        return streamable_http_client(spec.url, http_client=await resources.enter_async_context(http))

    async def link(self) -> _Link:
        if self._link is None or self._link.closing.is_set():
            self._link = _Link(self)
        link = self._link
        if cause := await asyncio.shield(link.ready):
            where = (urlsplit(self._spec.url).netloc.rpartition("@")[2]) if self._spec.url else self._spec.command[0]
            raise CallFailed(Code.TOOL_ERROR, f"cannot reach MCP server {self.name} ({where}): {cause}", retryable=True)
        return link

    async def proven_link(self) -> _Link:
        """A call on a connection that had already broken would look like one that was cut off."""
        link = await self.link()
        if not await link.stands():
            link.closing.set()
        return await self.link()

    async def close(self) -> None:
        if self._link:
            self._link.closing.set()
            await asyncio.wait([self._link.task], timeout=3)


class McpTool:
    def __init__(self, name: str, server: McpClient, remote_name: str, description: str | None) -> None:
        self._name, self._server, self._remote_name, self._description = name, server, remote_name, description
        self._parameters: dict[str, Any] | None = None
        self._arguments = ANY_JSON

    async def schema(self) -> ToolSchema:
        tools = (await self._server.link()).tools
        if self._remote_name not in tools:
            message = f"MCP server {self._server.name} has no tool {self._remote_name}. It has: {listing(tools)}"
            raise CallFailed(Code.MISCONFIGURED, message)
        tool = tools[self._remote_name]
        return ToolSchema(self._name, self._description or tool.description or "", tool.input_schema)

    async def bind(self, arguments: dict[str, Any]) -> tuple[dict[str, Any], BoundCall]:
        if (parameters := (await self.schema()).parameters) is not self._parameters:
            self._parameters = parameters
            # A server's schema is not the user's to correct. If it is not valid, only the server checks the call.
            self._arguments = DeclaredType.of(parameters, "args") if is_valid_schema(parameters) else ANY_JSON
        self._arguments.load(arguments)

        async def run(ctx: Context) -> Any:
            try:
                link = await self._server.proven_link()
            except CallFailed as failure:
                raise RetryableError(str(failure)) from None  # Nothing was sent.
            try:
                meta: Any = {"rolemesh/idempotency-key": ctx.idempotency_key}
                result = await link.client.call_tool(self._remote_name, arguments, meta=meta)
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
