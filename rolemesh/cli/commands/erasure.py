"""runs delete and redact."""

from typing import Annotated

import typer

from rolemesh.cli.options import DEFAULT_MESH, Json, MeshFile, RunIds
from rolemesh.cli.output import as_json, print_data


def delete(run_ids: RunIds, mesh: MeshFile = DEFAULT_MESH, json: Json = False) -> None:
    """Remove ended runs for good, with their children, dead letters and archived copies."""
    from rolemesh.cli.connection import MeshConnection

    async def work(session: MeshConnection) -> None:
        runs = [await session.client.get(run_id) for run_id in dict.fromkeys(run_ids)]
        await session.start_orchestrator()
        for run in runs:
            await run.delete()
            print_data(as_json({"id": run.id, "deleted": True}) if json else f"{run.id}  deleted")

    MeshConnection(mesh).do(work)


def redact(
    run_ids: RunIds,
    fields: Annotated[list[str], typer.Option("--field", metavar="NAME", help="A field to blank. Repeat for more.")],
    mesh: MeshFile = DEFAULT_MESH,
    json: Json = False,
) -> None:
    """Blank fields, and all copies of their values, in ended runs. They can then not be resumed or forked."""
    from rolemesh.cli.connection import MeshConnection

    async def work(session: MeshConnection) -> None:
        runs = [await session.client.get(run_id) for run_id in dict.fromkeys(run_ids)]
        await session.start_orchestrator()
        for run in runs:
            changed = await run.redact(*fields)
            outcome = "redacted" if changed else "unchanged: it holds no value of such a field"
            print_data(as_json({"id": run.id, "redacted": changed}) if json else f"{run.id}  {outcome}")

    MeshConnection(mesh).do(work)
