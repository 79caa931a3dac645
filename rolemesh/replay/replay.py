"""`replay` feeds an export to the engine and the attempt runner, under today's mesh.yaml and code, with no store."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from rolemesh.replay.recording import Recording, read_export
from rolemesh.replay.replayer import Replayer
from rolemesh.replay.result import ReplayResult, StopReplay
from rolemesh.replay.roles import ReplayRoles
from rolemesh.replay.tasks import TaskReplayer
from rolemesh_broker.process.mesh_file import for_client, read_mesh
from rolemesh_orchestrator.engine.compiler import CompiledMesh
from rolemesh_protocol.errors import NotFound
from rolemesh_protocol.mesh.definition import Definition
from rolemesh_protocol.runs.export import Export
from rolemesh_protocol.wording import listing


def replay(
    export: Export | str | Path,
    mesh_file: str | Path = "mesh.yaml",
    *,
    task: str | None = None,
    live_model: bool = False,
    debug: bool = False,
) -> ReplayResult:
    """Run a recorded run, or only the task at the path `task`, on its recorded model and tool results."""
    whole = export if isinstance(export, Export) else read_export(export)
    root = Recording(whole, whole.run)
    result = ReplayResult()
    if root.head.redacted:
        result.diverge("", "the recording was redacted, so the replay runs on blanked values")
    document = read_mesh(Path(mesh_file), for_client)
    mesh = CompiledMesh(Definition.of(document.mesh).encode())
    mesh.workflow(root.head.workflow)
    if task is not None and task not in (known := list(root.task_paths())):
        raise NotFound(f"run {whole.run} has no task at {task!r}. It has: {listing(known) or 'none'}")

    async def play() -> None:
        async with ReplayRoles(document, Path(mesh_file), live_model=live_model, debug=debug) as roles:
            with suppress(StopReplay):
                await Replayer(root, mesh, TaskReplayer(roles, result, task), result, task).play(whole.root.values)

    if _in_a_loop():
        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, play()).result()
    else:
        asyncio.run(play())
    return result


def _in_a_loop() -> bool:
    with suppress(RuntimeError):
        return asyncio.get_running_loop().is_running()
    return False
