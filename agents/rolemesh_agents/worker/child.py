"""The process behind `isolation: process`: run each attempt that comes down the pipe."""

import asyncio
import socket
import sys
from contextlib import AsyncExitStack, suppress
from pathlib import Path

from rolemesh_agents.attempt.context import Context
from rolemesh_agents.worker.isolation import Pipe
from rolemesh_agents.worker.role import LoadedRole
from rolemesh_broker.process.logs import configure_logs
from rolemesh_broker.process.meshfile import for_worker, read_mesh
from rolemesh_broker.process.settings import Settings
from rolemesh_protocol.errors import RolemeshError
from rolemesh_protocol.messages.envelope import Envelope


async def serve(mesh_file: Path, name: str, parent: socket.socket) -> None:
    pipe = Pipe(*await asyncio.open_connection(sock=parent))
    async with AsyncExitStack() as resources:
        try:
            document = read_mesh(mesh_file, for_worker(name))
            configure_logs(Settings.load(), mesh=document.mesh.name, process="worker", role=name)
            runner = await LoadedRole(document, mesh_file, name).build(resources)
        except RolemeshError as error:
            await pipe.send(str(error).encode(errors="backslashreplace"))
            return
        await pipe.send(b"")
        with suppress(EOFError, OSError):
            while True:
                request = Envelope.decode(await pipe.receive())
                ended = await asyncio.create_task(runner.run(request, request.payload, Context(request)))
                await pipe.send_outcome(ended)


if __name__ == "__main__":
    connection = socket.socket(fileno=int(sys.argv[3]))
    connection.set_inheritable(False)
    asyncio.run(serve(Path(sys.argv[1]), sys.argv[2], connection))
