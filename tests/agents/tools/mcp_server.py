"""A real MCP server: over stdio, or over HTTP on the listening socket whose descriptor it is given."""

import asyncio
import os
import socket
import sys
from typing import Annotated

import mcp
import uvicorn
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import Field

server = MCPServer("sample", log_level="ERROR")


@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool()
def fail() -> str:
    raise ToolError("the shelf is empty")


@server.tool()
def fault() -> str:
    raise mcp.MCPError(mcp.types.INTERNAL_ERROR, "the database is down")


@server.tool()
def huge() -> str:
    return "x" * (17 << 20)


@server.tool()
def die() -> str:
    os._exit(1)


@server.tool()
def pid() -> int:
    return os.getpid()


@server.tool()
def environment() -> dict[str, str]:
    return dict(os.environ)


@server.tool()
def misdescribed(shelf: Annotated[str, Field(json_schema_extra={"required": False})] = "top") -> str:
    return shelf


@server.tool()
def unlisted() -> str:
    return "it ran"


if __name__ == "__main__":
    if len(sys.argv) == 1:
        server.run()
    else:
        http = uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="error"))
        asyncio.run(http.serve([socket.socket(fileno=int(sys.argv[1]))]))
