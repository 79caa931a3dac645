"""orchestrator and worker: one process each, for a cluster."""

from typing import Annotated

import typer

from rolemesh.cli.options import DEFAULT_MESH, MeshFile


def orchestrator(mesh: MeshFile = DEFAULT_MESH) -> None:
    """Run an orchestrator. One leads, and any others stand by."""
    from rolemesh_orchestrator.service.main import main

    main(mesh)


def worker(role: Annotated[str, typer.Argument(metavar="ROLE")], mesh: MeshFile = DEFAULT_MESH) -> None:
    """Run a worker for one role."""
    from rolemesh_agents.worker.main import main

    main(mesh, role)
