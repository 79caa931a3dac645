"""This module connects an agent's MCP servers when they are first needed, and journals their lists of tools."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar, cast

from agents.mcp import MCPServer
from mcp.types import Tool

from rolemesh_agents.integrations.calls import AgentCalls
from rolemesh_agents.integrations.openai_agents.copies import extended

T = TypeVar("T")


class JournalledServer:
    """This extends a copy of an MCP server. The copy has the server's rules, and the server makes the requests."""

    original: MCPServer
    calls: AgentCalls
    listed: list[Tool] | None = None

    async def list_tools(self, run_context: Any = None, agent: Any = None) -> list[Tool]:
        async def fetch() -> Any:
            tools = await self._send_connected(lambda: self.original.list_tools(run_context, agent))
            return [tool.model_dump(mode="json", by_alias=True, exclude_unset=True) for tool in tools]

        if self.listed is None:
            recorded = await self.calls.checkpoint("mcp_tools", [agent.name, self.original.name], fetch)
            self.listed = [Tool.model_validate(tool) for tool in recorded]
        return self.listed

    async def call_tool(self, *args: Any, **kwargs: Any) -> Any:
        return await self._send_connected(lambda: self.original.call_tool(*args, **kwargs))

    async def _send_connected(self, send: Callable[[], Coroutine[Any, Any, T]]) -> T:
        server = self.original
        if id(server) not in _CONNECTIONS and getattr(server, "session", True) is not None:
            return await send()  # The user has connected it, or it is of a kind that needs no connection.
        new = _Connection(server)
        connection = _CONNECTIONS.setdefault(id(server), new)
        if connection is new:
            await asyncio.shield(self.calls.keep_open(connection.run()))
        return await connection.request(send)


def journalled_server(server: MCPServer, calls: AgentCalls) -> MCPServer:
    return extended(server, JournalledServer, calls=calls)


class _Connection:
    """A connection is opened and closed by one asyncio task, as MCP requires. All tasks of a worker share it."""

    def __init__(self, server: MCPServer) -> None:
        self._server = server
        self._opened: Future[asyncio.Task[Any]] = Future()
        self._opened.set_running_or_notify_cancel()  # A waiter that is cancelled must not cancel it for the others.

    async def run(self) -> None:
        server: Any = self._server
        try:
            await server.connect()
            self._opened.set_result(cast(asyncio.Task[Any], asyncio.current_task()))
            await asyncio.Event().wait()
        except (Exception, asyncio.CancelledError) as error:  # noqa: BLE001 - it is raised in the requests that wait
            if not self._opened.done():
                self._opened.set_exception(ConnectionError(f"MCP server {server.name} did not connect: {error}"))
        finally:
            with suppress(Exception, asyncio.CancelledError):
                await server.cleanup()
            del _CONNECTIONS[id(server)]

    async def request(self, send: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """If a request fails and the server no longer answers, the next request connects again."""
        owner = await asyncio.wrap_future(self._opened)

        async def send_or_close() -> T:
            try:
                return await send()
            except Exception:
                if not await _is_alive(self._server) and not owner.cancelling():
                    owner.cancel()
                    await asyncio.wait([owner])
                raise

        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(send_or_close(), owner.get_loop()))


_CONNECTIONS: dict[int, _Connection] = {}
"""The connections that this module has opened, by the id of their server."""


async def _is_alive(server: Any) -> bool:
    with suppress(Exception):
        await server.session.list_tools()
        return True
    return False
