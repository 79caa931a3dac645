"""All that one role can reach: its models, tools, guards and delegates. A worker builds this once."""

import asyncio
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rolemesh_agents.calls.admission import Admission
from rolemesh_agents.calls.tracker import CallTracker, Suspend
from rolemesh_agents.functions.loading import import_object
from rolemesh_agents.guards.screening import GuardFunction, Guards
from rolemesh_agents.models.chat import Provider
from rolemesh_agents.models.gateway import ModelEndpoint, ModelGateway
from rolemesh_agents.models.providers import open_provider
from rolemesh_agents.tools.functions import FunctionTool
from rolemesh_agents.tools.gateway import ToolGateway, ToolImplementation
from rolemesh_protocol.errors import CallFailed, Code, InvalidMesh, Misconfigured
from rolemesh_protocol.mesh.graph import model_chain
from rolemesh_protocol.mesh.model import LimitedSection
from rolemesh_protocol.mesh.parsing.parser import MeshDocument
from rolemesh_protocol.secrets import Scrubber
from rolemesh_protocol.wording import listing

if TYPE_CHECKING:
    from rolemesh_agents.memory.namespaces import Namespaces
    from rolemesh_agents.tools.mcp_servers import McpClient

_CONTRACT_SECONDS = 30


@dataclass(frozen=True)
class Overrides:
    """What a test puts in the place of the real things, by name."""

    handlers: Mapping[str, Any] = field(default_factory=dict)
    tools: Mapping[str, Any] = field(default_factory=dict)
    models: Mapping[str, Provider] = field(default_factory=dict)
    around_tool: Callable[[str, Callable[[], ToolImplementation]], ToolImplementation] = lambda _name, real: real()
    """Gives the tool of a name, given a way to make the real one."""


class Kit:
    def __init__(
        self, document: MeshDocument, name: str, folder: Path, environ: Mapping[str, str], stand_ins: Overrides
    ) -> None:
        """Imports the role's tools and guards. Nothing is reached until it is used."""
        self.mesh, self.role, self.folder, self.stand_ins = document.mesh, document.mesh.roles[name], folder, stand_ins
        self._document, self.environ = document, environ
        servers = filter(None, (self.mesh.tools[tool].mcp for tool in self.role.tools))
        handed = [self.mesh.mcp_servers[server].env for server in servers if server in self.mesh.mcp_servers]
        self.scrub = Scrubber(environ, self.mesh.secret_variables, handed)
        self._endpoints: dict[str, ModelEndpoint] = {}
        self._servers: dict[str, McpClient] = {}
        self._contracts: dict[str, tuple[float, dict[str, Any]]] = {}
        admission = Admission(self.role, self.mesh.limits)
        tools = {
            tool: (self.mesh.tools[tool], stand_ins.around_tool(tool, partial(self._tool, tool)))
            for tool in self.role.tools
        }
        self.toolbox = ToolGateway(tools, self.role.max_tool_calls, admission, self.scrub)
        self.desk = ModelGateway(self._chain, admission, self.scrub)
        functions = {}
        for reference in filter(None, (guard.handler for guard in self.role.guards.all)):
            with self.located(f"a guard of role {name}", "roles", name, "guards"):
                functions[reference] = GuardFunction(import_object(reference, folder))
        self.screening = Guards(self.role.guards.on, functions, lambda name: self.library.embedders[name])
        self._library: Namespaces | None = None

    @property
    def library(self) -> "Namespaces":
        return self._library or self.open_library()

    def open_library(self) -> "Namespaces":
        """Raises if a key, a variable or an extra is missing."""
        from rolemesh_agents.memory.namespaces import Namespaces

        self._library = Namespaces(self)
        return self._library

    @contextmanager
    def located(self, what: str, *path: str) -> Iterator[None]:
        try:
            yield
        except InvalidMesh as error:
            raise InvalidMesh(self.scrub(f"{self._document.locate(*path)}: {what}: {error}")) from None

    def require(self, section: str, name: str, user: LimitedSection | None = None) -> None:
        self._document.require(section, name)
        for use in user.limit_uses if user else ():
            self._document.require("limits", use.name)

    def _tool(self, name: str) -> ToolImplementation:
        spec = self.mesh.tools[name]
        self.require("tools", name, spec)
        if spec.mcp is None or name in self.stand_ins.tools:
            with self.located(f"tool {name}", "tools", name, "handler"):
                function = self.stand_ins.tools.get(name) or import_object(spec.handler or "", self.folder)
                return FunctionTool(name, function, spec.description)
        from rolemesh_agents.tools.mcp_servers import McpClient, McpTool

        if spec.mcp not in self._servers:
            self._document.require("mcp_servers", spec.mcp)
            self._servers[spec.mcp] = McpClient(spec.mcp, self.mesh.mcp_servers[spec.mcp], self.folder, self.environ)
        return McpTool(name, self._servers[spec.mcp], spec.name or name, spec.description)

    def open_models(self, model: str) -> list[ModelEndpoint]:
        """A model and its fallbacks. Raises if a key or a variable is missing."""
        names = model_chain(self.mesh, model)
        for name in names:
            if name not in self._endpoints:
                spec = self.mesh.models[name]
                if (provider := self.stand_ins.models.get(name)) is None:
                    self.require("models", name, spec)
                    provider = open_provider(name, spec, self.environ)
                self._endpoints.setdefault(name, ModelEndpoint(name, spec, provider))
        return [self._endpoints[name] for name in names]

    async def _chain(self, model: str) -> list[ModelEndpoint]:
        if model not in self.mesh.models:
            raise CallFailed(
                Code.MISCONFIGURED, f"the mesh has no model {model!r}. It has: {listing(self.mesh.models)}"
            )
        try:
            if not self._endpoints and model not in self.stand_ins.models:
                await asyncio.to_thread(import_module, "pydantic_ai.models.openai")  # Too slow for the loop.
            return self.open_models(model)
        except (InvalidMesh, Misconfigured) as error:
            raise CallFailed(Code.MISCONFIGURED, str(error)) from None

    async def delegate_schema(self, session: CallTracker, role: str) -> dict[str, Any]:
        """What a delegate takes. Its code may not be installed here, so this is what its workers have registered."""
        if role not in self._contracts or time.monotonic() - self._contracts[role][0] > _CONTRACT_SECONDS:
            contract = await session.ledger.contract(role)
            if contract is None:
                raise Suspend(1)
            self._contracts[role] = time.monotonic(), contract.input_schema
        return self._contracts[role][1]

    async def close(self) -> None:
        closers: list[Callable[[], Any]] = [endpoint.provider.close for endpoint in self._endpoints.values()]
        closers += [self._library.close] if self._library else []
        await asyncio.gather(*(close() for close in (*closers, *(server.close for server in self._servers.values()))))
