"""This module builds the current mesh's roles for a replay. Their code is both imported and run in the sandbox."""

import asyncio
import os
from collections.abc import Callable
from contextlib import AsyncExitStack, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

from rolemesh.replay.debugger import Debugger
from rolemesh.replay.imports import ProjectImports
from rolemesh.replay.journal import CURRENT_JOURNAL, LiveModel, RecordedJournal, RecordedModel, RecordedTool
from rolemesh.replay.sandbox import ContextKeepingExecutor, Sandbox
from rolemesh_agents.models.chat import Provider
from rolemesh_agents.models.providers import open_provider
from rolemesh_agents.models.providers.keys import api_key
from rolemesh_agents.roles.context import Context
from rolemesh_agents.roles.loaded import LoadedRole
from rolemesh_agents.roles.outcome import Outcome
from rolemesh_agents.roles.overrides import Overrides
from rolemesh_agents.roles.runner import AttemptRunner
from rolemesh_agents.tools.gateway import ToolImplementation
from rolemesh_protocol.errors import InvalidMesh
from rolemesh_protocol.mesh.parsing.parser import MeshDocument
from rolemesh_protocol.messages.envelope import Envelope
from rolemesh_protocol.runs.records import RoleContract


class SandboxViolation(Exception):
    """A role's own code attempted a side effect that the sandbox blocks, so the role cannot be replayed."""


class ReplayRoles:
    """Builds each role on first use, with recorded models and tools, and runs its attempts in the sandbox."""

    def __init__(self, document: MeshDocument, mesh_file: Path, *, live_model: bool, debug: bool) -> None:
        self._document = document
        self._file = mesh_file
        self.live_model = live_model
        self._debugger = Debugger(mesh_file.absolute().parent.resolve()) if debug else None
        self._sandbox = Sandbox()
        self._roles: dict[str, LoadedRole] = {}
        self._runners: dict[str, AttemptRunner | str] = {}
        """By role: its runner, or the side effect that kept it from starting."""
        self._resources = AsyncExitStack()
        self._imports = ProjectImports(mesh_file)

    async def __aenter__(self) -> Self:
        asyncio.get_running_loop().set_default_executor(ContextKeepingExecutor())
        return self

    async def __aexit__(self, *_: object) -> None:
        with self._sandbox.active(), suppress(PermissionError):
            await self._resources.aclose()
        # A module that was imported in the sandbox may lack its connections, so later code must import it anew.
        self._imports.forget()

    def _model(self, name: str) -> Provider:
        return LiveModel(partial(self._open, name)) if self.live_model else RecordedModel(name)

    def _open(self, name: str) -> Provider:
        self._document.require("models", name)
        return open_provider(name, self._document.mesh.models[name], os.environ)

    def _tool(self, name: str, make: Callable[[], ToolImplementation]) -> ToolImplementation:
        """Wrap a tool so that it never runs. Its module may fail to load in the sandbox, unless the model is live."""
        spec = self._document.mesh.tools.get(name)  # An agent's own tool has no entry there.
        on_server = spec is not None and spec.mcp is not None
        real = None
        if self.live_model:
            real = make()
        elif not on_server:
            with Sandbox().active() as blocked:
                try:
                    real = make()
                except InvalidMesh:
                    if not blocked:
                        raise
        return RecordedTool(name, real, on_server=on_server)

    def _role(self, name: str) -> LoadedRole:
        if name not in self._roles:
            mesh = self._document.mesh
            if self.live_model and (model := mesh.roles[name].model):
                self._document.require("models", model)
                api_key(model, mesh.models[model], os.environ)
            overrides = Overrides(models={model: self._model(model) for model in mesh.models}, around_tool=self._tool)
            self._roles[name] = LoadedRole(self._document, self._file, name, overrides)
        return self._roles[name]

    def contract(self, role: str) -> RoleContract:
        return self._role(role).contract

    async def _runner(self, name: str) -> AttemptRunner:
        if name not in self._runners:
            with self._sandbox.active() as blocked:
                try:
                    self._runners[name] = await self._role(name).build(self._resources)
                except InvalidMesh:
                    if not blocked:
                        raise
            if blocked:
                self._runners[name] = f"{blocked[0]} as it starts"
        runner = self._runners[name]
        if isinstance(runner, str):
            raise SandboxViolation(runner)
        return runner

    async def play(self, request: Envelope, payload: Any, journal: RecordedJournal, *, chosen: bool) -> Outcome:
        runner = await self._runner(request.receiver)
        CURRENT_JOURNAL.set(journal)
        with (
            self._debugger.watching() if self._debugger and chosen else nullcontext(),
            self._sandbox.active() as blocked,
        ):
            outcome = await asyncio.create_task(runner.run(request, payload, Context(request), lambda: journal))
        if blocked:
            raise SandboxViolation(blocked[0])
        return outcome
