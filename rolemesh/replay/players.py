"""The roles of today's mesh, built to play recorded tasks."""

import os
import pdb
import sys
import threading
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

from rolemesh.replay.recording import PLAYING, LiveModel, RecordedModel, RecordedTool, Tape
from rolemesh.replay.seal import sealed
from rolemesh_agents.attempt.context import Context
from rolemesh_agents.attempt.kit import StandIns
from rolemesh_agents.attempt.outcome import Outcome
from rolemesh_agents.attempt.runner import Runner
from rolemesh_agents.models.chat import Provider
from rolemesh_agents.models.providers import api_key, open_provider
from rolemesh_agents.tools.toolbox import Implementation
from rolemesh_agents.worker.role import LoadedRole
from rolemesh_protocol.errors import InvalidMesh
from rolemesh_protocol.mesh.parse import MeshDocument
from rolemesh_protocol.messages.envelope import Envelope
from rolemesh_protocol.messages.records import RoleContract


class ReachesOutside(Exception):
    """The role's own code does, so it cannot be replayed."""


class Players:
    def __init__(
        self, document: MeshDocument, mesh_file: Path, *, live_model: bool, debug: bool, whole_process: bool
    ) -> None:
        self._document, self._file, self._debug = document, mesh_file, debug
        self.live_model, self._whole_process = live_model, whole_process
        self._roles: dict[str, LoadedRole] = {}
        self._runners: dict[str, Runner | str] = {}
        self.resources = AsyncExitStack()

    def _model(self, name: str) -> Provider:
        if not self.live_model:
            return RecordedModel(name)
        return LiveModel(partial(self._open, name))

    def _open(self, name: str) -> Provider:
        self._document.require("models", name)
        return open_provider(name, self._document.mesh.models[name], os.environ)

    def _tool(self, name: str, real: Any) -> Implementation:
        needed = self.live_model or self._document.mesh.tools[name].mcp is None
        return RecordedTool(name, real() if needed else None)

    def _role(self, name: str) -> LoadedRole:
        if name not in self._roles:
            mesh = self._document.mesh
            if self.live_model and (model := mesh.roles[name].model):
                self._document.require("models", model)
                api_key(model, mesh.models[model], os.environ)
            stand_ins = StandIns(models={model: self._model(model) for model in mesh.models}, around_tool=self._tool)
            self._roles[name] = LoadedRole(self._document, self._file, name, stand_ins)
        return self._roles[name]

    def contract(self, role: str) -> RoleContract:
        return self._role(role).job.contract

    async def _runner(self, name: str) -> Runner:
        if name not in self._runners:
            role = self._role(name)
            with sealed(whole_process=self._whole_process) as seal:
                try:
                    self._runners[name] = await role.build(self.resources)
                except InvalidMesh:
                    if not seal.tried:
                        raise
            if seal.tried:
                self._runners[name] = f"{seal.tried[0]} as it starts"
        runner = self._runners[name]
        if isinstance(runner, str):
            raise ReachesOutside(runner)
        return runner

    async def play(self, request: Envelope, payload: Any, tape: Tape) -> Outcome:
        runner = await self._runner(request.receiver)
        PLAYING.set(tape)
        if self._debug:
            sys.setprofile(self._break)
            threading.setprofile(self._break)
        # A live model's client looks up its host on a thread of the loop's.
        with sealed(whole_process=self._whole_process and not self.live_model) as seal:
            try:
                outcome = await runner.run(request, payload, Context(request), lambda: tape)
            finally:
                if self._debug:
                    sys.setprofile(None)
                    threading.setprofile(None)
        if seal.tried:
            raise ReachesOutside(seal.tried[0])
        return outcome

    def _break(self, frame: FrameType, event: str, _argument: Any) -> None:
        """Stop at the first line of the user's own code."""
        file = Path(frame.f_code.co_filename)
        if event == "call" and self._debug and file.parent == self._file.parent.resolve():
            self._debug = False
            sys.setprofile(None)
            threading.setprofile(None)
            pdb.Pdb(nosigint=True).set_trace(frame)
