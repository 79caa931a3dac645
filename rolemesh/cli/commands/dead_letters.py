"""The `dead-letters` commands list, show, redrive and discard the work that the mesh gave up on."""

from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rolemesh.cli.confirmation import Yes, confirmed
from rolemesh.cli.decorators import connected
from rolemesh.cli.options import DEFAULT_MESH, Json, MeshFile, RowLimit, json_option
from rolemesh.cli.output import BAD_USAGE, as_json, local_time, print_data, print_note, shorten, table
from rolemesh_protocol.errors import Conflict, InvalidInput
from rolemesh_protocol.wording import count

if TYPE_CHECKING:
    from rolemesh.cli.connection import MeshConnection
    from rolemesh_protocol.runs.records import DeadLetter

Ids = Annotated[list[str] | None, typer.Argument(metavar="ID...", show_default=False)]
Role = Annotated[str | None, typer.Option(help="Only the dead letters of this role.")]
Code = Annotated[str | None, typer.Option(help="Only the dead letters with this error code.")]
Tenant = Annotated[str | None, typer.Option(metavar="NAME", help="Only the dead letters of this tenant.")]
Everything = Annotated[bool, typer.Option("--all", help="All dead letters, or all that the other options select.")]


def _json_fields(letter: "DeadLetter") -> dict[str, Any]:
    from rolemesh.client.views import to_datetime

    error = {"code": letter.code, "message": letter.message, "step": letter.step}
    return letter.model_dump() | {"at": to_datetime(letter.at), "error": error}


@connected
async def list_letters(
    connection: "MeshConnection",
    role: Role = None,
    code: Code = None,
    tenant: Tenant = None,
    most: RowLimit = None,
    json: Json = False,
) -> None:
    """List open dead letters, newest first."""
    from rolemesh.cli.connection import newest
    from rolemesh.client.views import to_datetime

    letters = await newest(connection.client.dead_letters(role=role, code=code, tenant=tenant), most, as_json=json)
    if json:
        for letter in letters:
            print_data(as_json(_json_fields(letter)))
    elif letters:
        rows = ((x.id, x.role, x.path, local_time(to_datetime(x.at)), x.code, shorten(x.message, 70)) for x in letters)
        print_data(table(("ID", "ROLE", "STEP", "AT", "CODE", "MESSAGE"), rows))
    else:
        print_note("There are no such dead letters." if role or code or tenant else "There are no dead letters.")


@connected
async def show_letters(
    connection: "MeshConnection",
    letter_ids: Annotated[list[str], typer.Argument(metavar="ID...", show_default=False)],
    json: Json = False,
) -> None:
    """Show dead letters with their input and each attempt's traceback."""
    from rolemesh.cli.descriptions import describe_letter

    for letter in [await connection.client.dead_letter(letter_id) for letter_id in letter_ids]:
        print_data(as_json(_json_fields(letter)) if json else describe_letter(letter))


async def _select(
    connection: "MeshConnection",
    letter_ids: list[str] | None,
    role: str | None,
    code: str | None,
    tenant: str | None,
    everything: bool,
) -> list["DeadLetter"]:
    if bool(letter_ids) == bool(role or code or tenant is not None or everything):
        raise InvalidInput("name the dead letters, or select them with --role, --code, --tenant or --all")
    if letter_ids:
        return [await connection.client.dead_letter(letter_id) for letter_id in dict.fromkeys(letter_ids)]
    return [letter async for letter in connection.client.dead_letters(role=role, code=code, tenant=tenant)][::-1]


async def _redrive_runs(
    connection: "MeshConnection", by_run: dict[str, list[str]], corrected: Any, yes: bool, json: bool
) -> bool:
    """Redrive these runs at once, and then ask about those that would repeat writes. Return whether all go on."""
    import asyncio

    from rolemesh.client.reruns.writes import WouldRepeatWrites
    from rolemesh_protocol.ids import root_of

    actions = {source: partial(connection.client.redrive, *own, input=corrected) for source, own in by_run.items()}
    outcomes = await asyncio.gather(*(action() for action in actions.values()), return_exceptions=True)
    all_go_on = True
    # The runs that go on are printed first, because a question or an error may end the command.
    for source, outcome in sorted(zip(by_run, outcomes, strict=True), key=lambda each: not isinstance(each[1], list)):
        try:
            if isinstance(outcome, WouldRepeatWrites):
                outcome = await confirmed(f"redriving run {source}", actions[source], yes=yes)
            if isinstance(outcome, BaseException):
                raise outcome
        except Conflict as conflict:
            print_note(f"error: {conflict}")
            all_go_on = False
            continue
        for run in outcome:
            fields = {"id": run.id, "forked_from": None if root_of(run.id) == source else source}
            print_data(as_json({**fields, "letters": by_run[source]}) if json else run.id)
    return all_go_on


def redrive(
    letter_ids: Ids = None,
    role: Role = None,
    code: Code = None,
    tenant: Tenant = None,
    everything: Everything = False,
    input: Annotated[str | None, typer.Option(metavar="JSON", help="A corrected input, for one dead letter.")] = None,
    yes: Yes = False,
    mesh: MeshFile = DEFAULT_MESH,
    json: Json = False,
) -> None:
    """Try dead letters again, and print the ids of the runs that go on."""
    from rolemesh.cli.connection import MeshConnection
    from rolemesh.client.base import UNCHANGED
    from rolemesh.client.reruns.redrive import concurrent_groups, group_by_run, letter_thread

    corrected = UNCHANGED if input is None else json_option("--input", input)

    async def work(connection: MeshConnection) -> int:
        letters = await _select(connection, letter_ids, role, code, tenant, everything)
        if input is not None and len(letters) != 1:
            raise InvalidInput(f"--input goes with exactly one dead letter, and {len(letters)} are selected")
        by_run = group_by_run(letter for letter in letters if letter.run_id or letter_ids)
        if not by_run:
            print_note("There are no such tasks among the dead letters.")
            return 0
        await connection.start_orchestrator()
        threads = {letter.id: letter_thread(letter) for letter in letters}
        status = 0
        for group in concurrent_groups(by_run, lambda source: threads[by_run[source][0]]):
            if not await _redrive_runs(connection, {source: by_run[source] for source in group}, corrected, yes, json):
                status = BAD_USAGE
        await connection.note_if_outdated(by_run)
        await connection.note_if_idle()
        return status

    raise typer.Exit(MeshConnection(mesh).run(work))


@connected
async def discard(
    connection: "MeshConnection",
    letter_ids: Ids = None,
    role: Role = None,
    code: Code = None,
    tenant: Tenant = None,
    everything: Everything = False,
    json: Json = False,
) -> None:
    """Close dead letters without trying them again."""
    chosen = [letter.id for letter in await _select(connection, letter_ids, role, code, tenant, everything)]
    if chosen:
        await connection.start_orchestrator()
        await connection.client.discard(*chosen)
    for letter_id in chosen if json else ():
        print_data(as_json({"id": letter_id}))
    print_note(f"Discarded {count(len(chosen), 'dead letter')}.")


SUMMARY = "Inspect, redrive and discard what the mesh gave up on."
COMMANDS = {"list": list_letters, "show": show_letters, "redrive": redrive, "discard": discard}
