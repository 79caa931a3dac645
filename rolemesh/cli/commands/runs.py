"""runs list, show, cancel and resume."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from rolemesh.cli.commands import debugging
from rolemesh.cli.commands import erasure as erasing
from rolemesh.cli.confirmation import Yes, confirmed
from rolemesh.cli.options import DEFAULT_MESH, Json, MeshFile, RowLimit, RunIds
from rolemesh.cli.output import as_json, local_time, print_data, print_note, run_line, shorten, table, took
from rolemesh_protocol.errors import InvalidInput

if TYPE_CHECKING:
    from rolemesh.cli.connection import MeshConnection


def list_runs(
    status: Annotated[str | None, typer.Option(help="Only runs in this status.")] = None,
    workflow: Annotated[str | None, typer.Option(help="Only runs of this workflow.")] = None,
    most: RowLimit = None,
    mesh: MeshFile = DEFAULT_MESH,
    json: Json = False,
) -> None:
    """List runs, newest first."""
    from rolemesh.cli.connection import MeshConnection, newest

    runs = MeshConnection(mesh).do(
        lambda session: newest(session.client.runs(status=status, workflow=workflow), most, as_json=json)
    )
    if json:
        for run in runs:
            print_data(as_json({name: value for name, value in vars(run).items() if name != "output"}))
    elif runs:
        rows = (
            (
                *(
                    run.id,
                    run.workflow,
                    run.status,
                    local_time(run.submitted_at),
                    took(run.submitted_at, run.ended_at),
                ),
                run.error and shorten(f"{run.error.code}: {run.error.message}", 70),
            )
            for run in runs
        )
        print_data(table(("ID", "WORKFLOW", "STATUS", "SUBMITTED", "TOOK", "ERROR"), rows))
    else:
        print_note("There are no such runs." if status or workflow else "There are no runs.")


def show_runs(
    run_ids: RunIds,
    history: Annotated[bool, typer.Option("--history", help="Add every event of the run.")] = False,
    step: Annotated[str | None, typer.Option(metavar="PATH", help="Print only this step's output.")] = None,
    journal: Annotated[str | None, typer.Option(metavar="PATH", help="Print only this task's recorded calls.")] = None,
    mesh: MeshFile = DEFAULT_MESH,
    json: Json = False,
) -> None:
    """Show runs step by step."""
    from rolemesh.cli.connection import MeshConnection
    from rolemesh.cli.descriptions import ITEMS_SHOWN, describe_run
    from rolemesh.client.inspection.tree import read_tree

    async def work(session: MeshConnection) -> None:
        for run in [await session.client.get(run_id) for run_id in run_ids]:
            if step:
                print_data(as_json(await run.output_of(step), indent=None if json else 2))
                continue
            if journal:
                for entry in await run.journal(journal):
                    print_data(as_json(entry.model_dump(exclude_none=True), indent=None if json else 2))
                continue
            info, given = await run.info(), await run.input()
            events = [event async for event in run.events(follow=False)] if history else []
            if json:
                extra = {"input": given, "steps": await run.steps()} | ({"history": events} if history else {})
                print_data(as_json(run_line(info) | vars(info) | extra))
            else:
                print_data(describe_run(info, given, await read_tree(run, items=ITEMS_SHOWN), events))

    MeshConnection(mesh).do(work)


def cancel(
    run_ids: Annotated[list[str] | None, typer.Argument(metavar="RUN...", show_default=False)] = None,
    everything: Annotated[bool, typer.Option("--all", help="Every unfinished run.")] = False,
    mesh: MeshFile = DEFAULT_MESH,
    json: Json = False,
) -> None:
    """Stop runs, with their running tasks and child runs, and undo what can be undone."""
    import asyncio

    from rolemesh.cli.connection import MeshConnection
    from rolemesh.client.asynchronous import AsyncRun

    if bool(run_ids) == everything:
        raise InvalidInput("name the runs to cancel, or give --all")

    async def work(session: MeshConnection) -> None:
        client = session.client
        runs = [await client.get(run_id) for run_id in run_ids or ()]
        for status in ("queued", "running", "waiting") if everything else ():
            runs += [AsyncRun(client, run.id) async for run in client.runs(status=status)]
        if not runs:
            print_note("There are no unfinished runs.")
            return
        await session.start_orchestrator()
        await asyncio.gather(*(run.cancel() for run in runs))
        await _report(session, [run.id for run in runs], json=json)

    MeshConnection(mesh).do(work)


def resume(
    run_ids: RunIds,
    tokens: Annotated[int | None, typer.Option(metavar="N", help="A new budget of tokens, in all.")] = None,
    usd: Annotated[float | None, typer.Option(metavar="N", help="A new budget of money, in all.")] = None,
    yes: Yes = False,
    mesh: MeshFile = DEFAULT_MESH,
    json: Json = False,
) -> None:
    """Go on with failed or cancelled runs, keeping the steps that succeeded."""
    from rolemesh.cli.connection import MeshConnection

    async def work(session: MeshConnection) -> None:
        runs = [await session.client.get(run_id) for run_id in run_ids]
        await session.start_orchestrator()
        for run in runs:
            await confirmed(f"resuming {run.id}", partial(run.resume, tokens=tokens, usd=usd), yes=yes)
        await session.note_if_outdated(run_ids)
        await _report(session, run_ids, json=json)

    MeshConnection(mesh).do(work)


async def _report(session: MeshConnection, run_ids: list[str], *, json: bool) -> None:
    runs = [await (await session.client.get(run_id)).info() for run_id in dict.fromkeys(run_ids)]
    for run in runs:
        print_data(as_json(run_line(run)) if json else f"{run.id}  {run.status}")
    if not all(run.status.ended for run in runs):
        await session.note_if_idle()


SUMMARY = "List, inspect, cancel, resume and debug runs."
COMMANDS = {
    "list": list_runs,
    "show": show_runs,
    "cancel": cancel,
    "resume": resume,
    "export": debugging.export,
    "replay": debugging.replay,
    "fork": debugging.fork,
    "diff": debugging.diff,
    "delete": erasing.delete,
    "redact": erasing.redact,
}
