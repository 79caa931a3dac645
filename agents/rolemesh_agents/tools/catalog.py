"""This module loads a role's tools, and keeps them and their MCP connections for the worker's lifetime."""

import asyncio
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rolemesh_agents.functions.loading import import_object, locating_errors, require_variables
from rolemesh_agents.tools.functions import FunctionTool
from rolemesh_agents.tools.gateway import LoadedTool, ToolImplementation
from rolemesh_protocol.dispatch.limit_needs import LimitNeeds
from rolemesh_protocol.expressions import Template
from rolemesh_protocol.mesh.model import Tool
from rolemesh_protocol.mesh.parsing.parser import MeshDocument

if TYPE_CHECKING:
    from rolemesh_agents.tools.mcp_connection import McpClient

ToolWrapper = Callable[[str, Callable[[], ToolImplementation]], ToolImplementation]
"""A wrapper takes a tool's name and a function that loads the real tool, and returns the tool to use."""


@dataclass
class ToolCatalog:
    """The catalog holds a worker's loaded tools by name."""

    document: MeshDocument
    folder: Path
    scrub: Callable[[str], str]
    overrides: Mapping[str, Any]
    """These functions are used instead of the tools with the same names."""
    wrap: ToolWrapper
    loaded: dict[str, LoadedTool] = field(default_factory=dict)
    connection_tasks: set[asyncio.Task[None]] = field(default_factory=set)
    """Each of these tasks keeps one of an agent's connections open, until it is cancelled."""
    _servers: dict[str, "McpClient"] = field(default_factory=dict)

    def load(self, names: Iterable[str]) -> None:
        for name in names:
            implementation = self.wrap(name, partial(self._implementation, name))
            self.loaded[name] = _loaded(name, self.document.mesh.tools[name], implementation)

    def of_agent(self, name: str, spec: Tool, own: ToolImplementation) -> LoadedTool:
        """An agent's own tool, for one call. Overrides apply to it as they do to the tools of mesh.yaml."""
        implementation = FunctionTool(name, self.overrides[name], None) if name in self.overrides else own
        return _loaded(name, spec, self.wrap(name, lambda: implementation))

    def _implementation(self, name: str) -> ToolImplementation:
        spec = self.document.mesh.tools[name]
        require_variables(self.document, "tools", name, spec)
        if spec.mcp is None or name in self.overrides:
            with locating_errors(self.document, self.scrub, f"tool {name}", "tools", name, "handler"):
                function = self.overrides.get(name) or import_object(spec.handler or "", self.folder)
                return FunctionTool(name, function, spec.description)
        from rolemesh_agents.tools.mcp_connection import McpClient
        from rolemesh_agents.tools.mcp_servers import McpTool

        if spec.mcp not in self._servers:
            self.document.require("mcp_servers", spec.mcp)
            server = self.document.mesh.mcp_servers[spec.mcp]
            self._servers[spec.mcp] = McpClient(spec.mcp, server, self.folder, os.environ)
        return McpTool(name, self._servers[spec.mcp], spec.name or name, spec.description)

    async def close(self) -> None:
        for task in self.connection_tasks:
            task.cancel()
        await asyncio.gather(*self.connection_tasks, return_exceptions=True)
        await asyncio.gather(*(server.close() for server in self._servers.values()))


def _loaded(name: str, spec: Tool, implementation: ToolImplementation) -> LoadedTool:
    return LoadedTool(name, spec, implementation, LimitNeeds(spec), Template(spec.approval_rule.when))
