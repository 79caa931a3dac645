"""The commands `runs delete` and `runs redact` erase users' data from ended runs."""

from typing import TYPE_CHECKING, Annotated

import typer

from rolemesh.cli.decorators import connected
from rolemesh.cli.options import Json, RunIds
from rolemesh.cli.output import as_json, print_data

if TYPE_CHECKING:
    from rolemesh.cli.connection import MeshConnection


@connected
async def delete(connection: "MeshConnection", run_ids: RunIds, json: Json = False) -> None:
    """Remove ended runs for good, with their children, dead letters and archived copies."""
    runs = [await connection.client.get(run_id) for run_id in dict.fromkeys(run_ids)]
    await connection.start_orchestrator()
    for run in runs:
        await run.delete()
        print_data(as_json({"id": run.id, "deleted": True}) if json else f"{run.id}  deleted")


@connected
async def redact(
    connection: "MeshConnection",
    run_ids: RunIds,
    fields: Annotated[list[str], typer.Option("--field", metavar="NAME", help="A field to blank. Repeat for more.")],
    json: Json = False,
) -> None:
    """Blank fields, and all copies of their values, in ended runs. They can then not be resumed or forked."""
    runs = [await connection.client.get(run_id) for run_id in dict.fromkeys(run_ids)]
    await connection.start_orchestrator()
    for run in runs:
        changed = await run.redact(*fields)
        outcome = "redacted" if changed else "unchanged: it holds no value of such a field"
        print_data(as_json({"id": run.id, "redacted": changed}) if json else f"{run.id}  {outcome}")
