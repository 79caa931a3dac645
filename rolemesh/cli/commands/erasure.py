"""The commands `runs delete`, `runs redact` and `erase` remove users' data."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from rolemesh.cli.decorators import connected
from rolemesh.cli.options import Json, OfTenant, RunIds
from rolemesh.cli.output import as_json, print_data, print_note
from rolemesh_protocol.errors import InvalidInput
from rolemesh_protocol.wording import count

if TYPE_CHECKING:
    from rolemesh.cli.connection import MeshConnection


@connected
async def delete(connection: "MeshConnection", run_ids: RunIds, tenant: OfTenant = None, json: Json = False) -> None:
    """Remove ended runs for good, with their children, dead letters and copies in the database."""
    runs = [await connection.client.get(run_id, tenant=tenant) for run_id in dict.fromkeys(run_ids)]
    await connection.start_orchestrator()
    for run in runs:
        await run.delete()
        print_data(as_json({"id": run.id, "deleted": True}) if json else f"{run.id}  deleted")


@connected
async def redact(
    connection: "MeshConnection",
    run_ids: RunIds,
    fields: Annotated[list[str], typer.Option("--field", metavar="NAME", help="A field to blank. Repeat for more.")],
    tenant: OfTenant = None,
    json: Json = False,
) -> None:
    """Blank fields, and all copies of their values, in ended runs. They can then not be resumed or forked."""
    runs = [await connection.client.get(run_id, tenant=tenant) for run_id in dict.fromkeys(run_ids)]
    await connection.start_orchestrator()
    for run in runs:
        changed = await run.redact(*fields)
        outcome = "redacted" if changed else "unchanged: it holds no value of such a field"
        print_data(as_json({"id": run.id, "redacted": changed}) if json else f"{run.id}  {outcome}")


@connected
async def erase(
    connection: "MeshConnection",
    thread: Annotated[str | None, typer.Option("--thread", metavar="NAME", help="The thread to erase.")] = None,
    tenant: Annotated[
        str | None, typer.Option("--tenant", metavar="NAME", help="The tenant to erase, or the thread's tenant.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Erase without asking.")] = False,
    json: Json = False,
) -> None:
    """Cancel and remove all runs of a thread or tenant, with its turns, memory, cached results and files."""
    named = [f"{kind} {name!r}" for kind, name in (("thread", thread), ("tenant", tenant)) if name is not None]
    if not (what := " of ".join(named)):
        raise InvalidInput("give --thread NAME, --tenant NAME, or both")
    if not yes:
        if not sys.stdin.isatty():
            raise InvalidInput(f"erasing {what} cannot be undone. Give --yes to go ahead")
        typer.confirm(f"Erase {what} for good?", abort=True, err=True)
    await connection.start_orchestrator()
    erased = await connection.client.erase(thread=thread, tenant=tenant)
    print_data(
        as_json(erased) if json else f"erased {what}: {count(erased.runs, 'run')}, {count(erased.files, 'file')}"
    )
    if tenant is None and not erased.runs:
        print_note("note: a thread of a tenant is erased only if you also give --tenant")
