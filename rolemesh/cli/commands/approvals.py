"""The `approvals` commands list and decide the requests that wait for a person."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rolemesh.cli.confirmation import Yes, confirmed
from rolemesh.cli.decorators import connected
from rolemesh.cli.options import DEFAULT_MESH, Json, MeshFile, OfTenant, RowLimit, json_option
from rolemesh.cli.output import as_json, local_time, print_data, print_note, shorten, table
from rolemesh_protocol.errors import InvalidInput, NotFound

if TYPE_CHECKING:
    from rolemesh.cli.connection import MeshConnection
    from rolemesh_protocol.messages.waits import Approval

Ids = Annotated[list[str], typer.Argument(metavar="ID...", show_default=False)]
By = Annotated[str | None, typer.Option(metavar="NAME", help="Who decides. Default: your user name.")]
Note = Annotated[
    str | None, typer.Option("--note", "--reason", help="Why. A model is told the reason for a rejection.")
]
Release = Annotated[bool, typer.Option("--release", help="Give a thread that was handed over back to the roles.")]
_CUT_OFF_NOTE = (
    "note: a call of the kind outcome_unknown was cut off, and may have acted. Approving it calls the tool again. "
    "If it did act, give its result with `rolemesh approvals answer ID JSON`"
)


def _json_fields(approval: "Approval") -> dict[str, Any]:
    from rolemesh.client.views import optional_datetime

    times = {name: optional_datetime(getattr(approval, name)) for name in ("asked_at", "expires_at", "decided_at")}
    return {"id": approval.id, **approval.model_dump(exclude={"expires_in"}), **times}


@connected
async def list_approvals(
    connection: "MeshConnection",
    run: Annotated[
        str | None, typer.Option(metavar="ID", help="Only the requests of this run and its children.")
    ] = None,
    tenant: OfTenant = None,
    most: RowLimit = None,
    json: Json = False,
) -> None:
    """List what waits for a person, newest first."""
    from rolemesh.cli.connection import newest
    from rolemesh.client.views import to_datetime

    pending = await newest(connection.client.approvals(run=run, tenant=tenant), most, as_json=json)
    if json:
        for approval in pending:
            print_data(as_json(_json_fields(approval)))
    elif pending:
        rows = []
        for each in pending:
            about = f"{each.tool} {as_json(each.arguments)}" if each.tool else each.question
            rows.append((each.id, each.kind, each.step, local_time(to_datetime(each.asked_at)), shorten(about, 120)))
        print_data(table(("ID", "KIND", "STEP", "ASKED", "ABOUT"), rows))
        print_note("`rolemesh approvals show ID` prints one in full.")
        if any(each.kind == "outcome_unknown" for each in pending):
            print_note(_CUT_OFF_NOTE)
    else:
        print_note("Nothing waits for a person.")


@connected
async def show_approvals(connection: "MeshConnection", approval_ids: Ids, json: Json = False) -> None:
    """Show requests with their exact arguments, and who decided them."""
    from rolemesh.cli.descriptions import describe_approval

    for approval in [await connection.client.approval(each) for each in approval_ids]:
        print_data(as_json(_json_fields(approval)) if json else describe_approval(approval))


async def _decide(
    connection: "MeshConnection", approval_ids: list[str], decide: Callable[[str], Awaitable["Approval"]], json: bool
) -> None:
    for each in approval_ids if connection.may("read") else ():  # An unknown id raises before anything is decided.
        await connection.client.approval(each)
    await connection.start_orchestrator()
    for each in approval_ids:
        approval = await decide(each)
        text = f"{approval.id}  {approval.status} by {shorten(approval.by or '')}"
        print_data(as_json(_json_fields(approval)) if json else text)
    await connection.note_if_idle()


def approve(
    approval_ids: Ids,
    arguments: Annotated[
        str | None, typer.Option(metavar="JSON", help="Call the tool with these arguments instead. Give all of them.")
    ] = None,
    by: By = None,
    note: Note = None,
    yes: Yes = False,
    mesh: MeshFile = DEFAULT_MESH,
    json: Json = False,
) -> None:
    """Approve requests. For a write that was cut off, this calls the tool again."""
    from rolemesh.cli.connection import MeshConnection

    changed = None if arguments is None else json_option("--arguments", arguments)
    if arguments is not None and not (isinstance(changed, dict) and len(approval_ids) == 1):
        raise InvalidInput("--arguments takes one JSON object, for one request")

    async def work(connection: MeshConnection) -> None:
        async def decide(id: str) -> "Approval":
            approve = partial(connection.client.approve, id, arguments=changed, by=by, note=note)
            return await confirmed(f"approving {id}", approve, yes=yes)

        await _decide(connection, approval_ids, decide, json)

    MeshConnection(mesh).run(work)


@connected
async def reject(
    connection: "MeshConnection",
    approval_ids: Ids,
    by: By = None,
    note: Note = None,
    release: Release = False,
    json: Json = False,
) -> None:
    """Reject requests."""
    await _decide(connection, approval_ids, partial(connection.client.reject, by=by, note=note, release=release), json)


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
    from rolemesh.cli.connection import MeshConnection

    if (value is None) == (option is None):
        raise InvalidInput("give the answer once, as JSON")
    given = json_option("the answer", option or value or "")

    async def work(connection: MeshConnection) -> None:
        decide = partial(connection.client.answer, value=given, by=by, note=note, release=release)
        await _decide(connection, [approval_id], decide, json)

    MeshConnection(mesh).run(work)


@connected
async def release(
    connection: "MeshConnection",
    thread: Annotated[str, typer.Argument(metavar="THREAD")],
    tenant: Annotated[str | None, typer.Option(metavar="NAME", help="The tenant that has the thread.")] = None,
) -> None:
    """Give a thread that was handed over back to the roles."""
    if not await connection.client.release(thread, tenant=tenant):
        raise NotFound(f"thread {thread} is not with a person")
    print_note(f"The next runs of thread {thread} go to the roles again.")


SUMMARY = "Decide what waits for a person."
COMMANDS = {
    "list": list_approvals,
    "show": show_approvals,
    "approve": approve,
    "reject": reject,
    "answer": answer,
    "release": release,
}
