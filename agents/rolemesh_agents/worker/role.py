"""One role of a mesh file, loaded and ready to be built."""

import os
from contextlib import AbstractContextManager, AsyncExitStack
from pathlib import Path

from rolemesh_agents.attempt.handler import Handler, Job
from rolemesh_agents.attempt.kit import Kit, StandIns
from rolemesh_agents.attempt.runner import Runner
from rolemesh_agents.worker.threads import HandlerThreads
from rolemesh_protocol.errors import NotFound
from rolemesh_protocol.mesh.parse import MeshDocument
from rolemesh_protocol.wording import suggestion


class LoadedRole:
    def __init__(self, document: MeshDocument, mesh_file: Path, name: str, stand_ins: StandIns | None = None) -> None:
        mesh, stand_ins = document.mesh, stand_ins or StandIns()
        if name not in mesh.roles:
            raise NotFound(f"{mesh_file} has no role {name!r}. {suggestion(name, mesh.roles)}".strip())
        self.mesh, self.name, self.spec = mesh.name, name, mesh.roles[name]
        self.mesh_file = mesh_file.absolute()
        self._kit = kit = Kit(document, name, self.mesh_file.parent.resolve(), os.environ, stand_ins)
        stand_in = stand_ins.handlers.get(name)
        with self._located():
            if self.spec.model and stand_in is None:
                from rolemesh_agents.models.role import ModelRole

                self.job: Job = ModelRole(kit)
            else:
                # A handler may ask any model, so each of them decides its results.
                models = {name: (model.model, model.base_url, model.temperature) for name, model in mesh.models.items()}
                definition = [mesh.instructions, models, self.spec.guards.model_dump(), self.spec.evidence]
                self.job = Handler(self.spec.handler or name, kit.folder, stand_in, definition)

    def _located(self) -> AbstractContextManager[None]:
        if self.spec.model:
            return self._kit.located(f"role {self.name}", "roles", self.name)
        return self._kit.located(f"the handler of role {self.name}", "roles", self.name, "handler")

    async def build(self, resources: AsyncExitStack) -> Runner:
        threads = HandlerThreads(self.spec.concurrency, self.name)
        resources.callback(threads.shutdown)
        resources.push_async_callback(self._kit.close)
        with self._located():
            if self.spec.memory or any(guard.embeddings for guard in self.spec.guards.all):
                self._kit.open_library()
            return Runner(self.job, await self.job.build(resources), self._kit, threads)
