"""One role of a mesh file, loaded and ready to be built."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path

from rolemesh_agents.attempt.handler import Handler
from rolemesh_agents.attempt.runner import Runner
from rolemesh_protocol.errors import InvalidMesh, NotFound
from rolemesh_protocol.mesh.parse import MeshDocument
from rolemesh_protocol.secrets import Scrubber
from rolemesh_protocol.wording import suggestion


class LoadedRole:
    def __init__(self, document: MeshDocument, mesh_file: Path, name: str, stand_in: object = None) -> None:
        roles = document.mesh.roles
        if name not in roles:
            raise NotFound(f"{mesh_file} has no role {name!r}. {suggestion(name, roles)}".strip())
        self.mesh, self.name, self.spec = document.mesh.name, name, roles[name]
        self.mesh_file = mesh_file.absolute()
        self._where = document.locate("roles", name, "handler")
        self._scrub = Scrubber(os.environ)
        with self._located():
            self.handler = Handler(self.spec.handler, self.mesh_file.parent.resolve(), stand_in)

    @contextmanager
    def _located(self) -> Iterator[None]:
        try:
            yield
        except InvalidMesh as error:
            raise InvalidMesh(self._scrub(f"{self._where}: the handler of role {self.name}: {error}")) from None

    async def build(self, resources: AsyncExitStack) -> Runner:
        threads = ThreadPoolExecutor(self.spec.concurrency, thread_name_prefix=self.name)
        resources.callback(threads.shutdown, wait=False)
        with self._located():
            return Runner(self.handler, await self.handler.build(resources), threads, self._scrub)
