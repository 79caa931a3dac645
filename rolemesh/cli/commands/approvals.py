"""approvals list, show, approve, reject, answer and release."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rolemesh.cli.confirmation import Yes, confirmed
from rolemesh.cli.options import DEFAULT_MESH, Json, MeshFile, RowLimit
from rolemesh.cli.output import as_json, local_time, print_data, print_note, shorten, table
from rolemesh_protocol.errors import InvalidInput, NotFound

if TYPE_CHECKING:
    from rolemesh.client.asynchronous import AsyncClient
    from rolemesh_protocol.messages.waits import Approval

Ids = Annotated[list[str], typer.Argument(metavar="ID...", show_default=False)]
By = Annotated[str | None, typer.Option(metavar="NAME", help="Who decides. Default: your user name.")]
Note = Annotated[
    str | None, typer.Option("--note", "--reason", help="Why. A model is told the reason for a rejection.")
]
Release = Annotated[bool, typer.Option("--release", help="Give a thread that was handed over back to the roles.")]


def _line(approval: Approval) -> dict[str, Any]:
    from rolemesh.client.views import optional_datetime

    times = {name: optional_datetime(getattr(approval, name)) for name in ("asked_at", "expires_at", "decided_at")}
    return {"id": approval.id, **approval.model_dump(exclude={"expires_in"}), **times}


def list_approvals(
    run: Annotated[str | None, typer.Option(metavar="ID", help="Only those of this run and its children.")] = None,
    most: RowLimit = None,
    mesh: MeshFile = DEFAULT_MESH,
    json: Json = False,
) -> None:
    """List what waits for a person, newest first."""
    from rolemesh.cli.connection import MeshConnection, newest
    from rolemesh.client.views import to_datetime

    pending = MeshConnection(mesh).do(lambda session: newest(session.client.approvals(run=run), most, as_json=json))
    if json:
        for approval in pending:
            print_data(as_json(_line(approval)))
    elif pending:
        rows = (
            (
                *(each.id, each.kind, each.step, local_time(to_datetime(each.asked_at))),
                shorten(f"{each.tool} {as_json(each.arguments)}" if each.tool else each.question, 120),
            )
            for each in pending
        )
        print_data(table(("ID", "KIND", "STEP", "ASKED", "ABOUT"), rows))
        print_note("`rolemesh approvals show ID` prints one in full.")
    else:
        print_note("Nothing waits for a person.")


def show_approvals(approval_ids: Ids, mesh: MeshFile = DEFAULT_MESH, json: Json = False) -> None:
    """Show requests with their exact arguments, and who decided them."""
    from rolemesh.cli.connection import MeshConnection
    from rolemesh.cli.descriptions import describe_approval

    async def work(session: MeshConnection) -> None:
        for approval in [await session.client.approval(each) for each in approval_ids]:
            print_data(as_json(_line(approval)) if json else describe_approval(approval))

    MeshConnection(mesh).do(work)


def _decide(
    approval_ids: list[str], decide: Callable[[AsyncClient, str], Awaitable[Approval]], mesh: Path, *, json: bool
) -> None:
    from rolemesh.cli.connection import MeshConnection

    async def work(session: MeshConnection) -> None:
        for each in approval_ids:
            await session.client.approval(each)
        await session.start_orchestrator()
        for each in approval_ids:
            approval = await decide(session.client, each)
            print_data(
                as_json(_line(approval))
                if json
                else f"{approval.id}  {approval.status} by {shorten(approval.by or '')}"
            )
        await session.note_if_idle()

    MeshConnection(mesh).do(work)


def approve(
    approval_ids: Ids,
    by: By = None,
    note: Note = None,
    yes: Yes = False,
    mesh: MeshFile = DEFAULT_MESH,
    json: Json = False,
) -> None:
    """Let it go ahead."""

    async def decide(client: AsyncClient, id: str) -> Approval:
        return await confirmed(f"approving {id}", partial(client.approve, id, by=by, note=note), yes=yes)

    _decide(approval_ids, decide, mesh, json=json)


def reject(
    approval_ids: Ids,
    by: By = None,
    note: Note = None,
    release: Release = False,
    mesh: MeshFile = DEFAULT_MESH,
    json: Json = False,
) -> None:
    """Refuse it."""
    _decide(approval_ids, lambda client, each: client.reject(each, by=by, note=note, release=release), mesh, json=json)


def answer(
    approval_id: Annotated[str, typer.Argument(metavar="ID")],
    value: Annotated[str | None, typer.Argument(metavar="JSON", show_default=False)] = None,
    option: Annotated[str | None, typer.Option("--input", metavar="JSON", help="The answer, as an option.")] = None,
    by: By = None,
    note: Note = None,
    release: Release = False,
    mesh: MeshFile = DEFAULT_MESH,
    json: Json = False,
) -> None:
    """Give the value that is asked for."""
    from rolemesh.cli.batch.inputs import json_option

    if (value is None) == (option is None):
        raise InvalidInput("give the answer once, as JSON")
    given = json_option("the answer", option or value or "")
    _decide(
        [approval_id], lambda client, id: client.answer(id, given, by=by, note=note, release=release), mesh, json=json
    )


def release(thread: Annotated[str, typer.Argument(metavar="THREAD")], mesh: MeshFile = DEFAULT_MESH) -> None:
    """Give a thread that was handed over back to the roles."""
    from rolemesh.cli.connection import MeshConnection

    if not MeshConnection(mesh).do(lambda session: session.client.release(thread)):
        raise NotFound(f"thread {thread} is not with a person")
    print_note(f"The next runs of thread {thread} go to the roles again.")


SUMMARY = "Decide what waits for a person."
COMMANDS: dict[str, Callable[..., None]] = {
    "list": list_approvals,
    "show": show_approvals,
    "approve": approve,
    "reject": reject,
    "answer": answer,
    "release": release,
}
