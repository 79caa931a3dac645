"""One role of a mesh file, loaded and ready to be built."""

import os
from contextlib import AbstractContextManager, AsyncExitStack
from pathlib import Path

from rolemesh_agents.functions.loading import Handler, RoleImplementation
from rolemesh_agents.functions.thread_pool import HandlerThreads
from rolemesh_agents.roles.overrides import Kit, Overrides
from rolemesh_agents.roles.runner import AttemptRunner
from rolemesh_protocol.errors import NotFound
from rolemesh_protocol.mesh.parsing.parser import MeshDocument
from rolemesh_protocol.runs.records import RoleContract
from rolemesh_protocol.wording import suggestion


class LoadedRole:
    def __init__(self, document: MeshDocument, mesh_file: Path, name: str, stand_ins: Overrides | None = None) -> None:
        mesh, stand_ins = document.mesh, stand_ins or Overrides()
        if name not in mesh.roles:
            raise NotFound(f"{mesh_file} has no role {name!r}. {suggestion(name, mesh.roles)}".strip())
        self.mesh, self.name, self.spec = mesh.name, name, mesh.roles[name]
        self.mesh_file = mesh_file.absolute()
        self._kit = kit = Kit(document, name, self.mesh_file.parent.resolve(), os.environ, stand_ins)
        stand_in = stand_ins.handlers.get(name)
        with self._located():
            if self.spec.model and stand_in is None:
                from rolemesh_agents.roles.model_role import ModelRole

                self.job: RoleImplementation = ModelRole(kit)
            else:
                # A handler may ask any model, so each of them decides its results.
                models = {name: (model.model, model.base_url, model.temperature) for name, model in mesh.models.items()}
                definition = [mesh.instructions, models, self.spec.guards.model_dump(), self.spec.evidence]
                self.job = Handler(self.spec.handler or name, kit.folder, stand_in, definition)

    @property
    def contract(self) -> RoleContract:
        return self.job.contract

    def _located(self) -> AbstractContextManager[None]:
        if self.spec.model:
            return self._kit.located(f"role {self.name}", "roles", self.name)
        return self._kit.located(f"the handler of role {self.name}", "roles", self.name, "handler")

    async def build(self, resources: AsyncExitStack) -> AttemptRunner:
        threads = HandlerThreads(self.spec.concurrency, self.name)
        resources.callback(threads.shutdown)
        resources.push_async_callback(self._kit.close)
        with self._located():
            if self.spec.memory or any(guard.embeddings for guard in self.spec.guards.all):
                self._kit.open_library()
            return AttemptRunner(self.job, await self.job.build(resources), self._kit, threads)
