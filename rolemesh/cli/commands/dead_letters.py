"""dead-letters list, show, redrive and discard."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rolemesh.cli.confirmation import Yes, confirmed
from rolemesh.cli.options import DEFAULT_MESH, Json, MeshFile, RowLimit
from rolemesh.cli.output import BAD_USAGE, as_json, count, local_time, print_data, print_note, shorten, table
from rolemesh_protocol.errors import Conflict, InvalidInput

if TYPE_CHECKING:
    from rolemesh.cli.connection import MeshConnection
    from rolemesh_protocol.runs.records import DeadLetter

Ids = Annotated[list[str] | None, typer.Argument(metavar="ID...", show_default=False)]
Role = Annotated[str | None, typer.Option(help="Those of this role.")]
Code = Annotated[str | None, typer.Option(help="Those with this error code.")]
Everything = Annotated[bool, typer.Option("--all", help="All of them, or all that --role and --code select.")]


def _line(letter: DeadLetter) -> dict[str, Any]:
    from rolemesh.client.views import to_datetime

    error = {"code": letter.code, "message": letter.message, "step": letter.step}
    return letter.model_dump() | {"at": to_datetime(letter.at), "error": error}


def list_letters(
    role: Role = None, code: Code = None, most: RowLimit = None, mesh: MeshFile = DEFAULT_MESH, json: Json = False
) -> None:
    """List open dead letters, newest first."""
    from rolemesh.cli.connection import MeshConnection, newest
    from rolemesh.client.views import to_datetime

    letters = MeshConnection(mesh).do(
        lambda session: newest(session.client.dead_letters(role=role, code=code), most, as_json=json)
    )
    if json:
        for letter in letters:
            print_data(as_json(_line(letter)))
    elif letters:
        rows = ((x.id, x.role, x.path, local_time(to_datetime(x.at)), x.code, shorten(x.message, 70)) for x in letters)
        print_data(table(("ID", "ROLE", "STEP", "AT", "CODE", "MESSAGE"), rows))
    else:
        print_note("There are no such dead letters." if role or code else "There are no dead letters.")


def show_letters(
    letter_ids: Annotated[list[str], typer.Argument(metavar="ID...", show_default=False)],
    mesh: MeshFile = DEFAULT_MESH,
    json: Json = False,
) -> None:
    """Show dead letters with their input and each attempt's traceback."""
    from rolemesh.cli.connection import MeshConnection
    from rolemesh.cli.descriptions import describe_letter

    async def work(session: MeshConnection) -> None:
        for letter in [await session.client.dead_letter(letter_id) for letter_id in letter_ids]:
            print_data(as_json(_line(letter)) if json else describe_letter(letter))

    MeshConnection(mesh).do(work)


async def _select(
    session: MeshConnection, letter_ids: list[str] | None, role: str | None, code: str | None, everything: bool
) -> list[DeadLetter]:
    if bool(letter_ids) == bool(role or code or everything):
        raise InvalidInput("name the dead letters, or select them with --role, --code or --all")
    if letter_ids:
        return [await session.client.dead_letter(letter_id) for letter_id in dict.fromkeys(letter_ids)]
    return [letter async for letter in session.client.dead_letters(role=role, code=code)][::-1]


def redrive(
    letter_ids: Ids = None,
    role: Role = None,
    code: Code = None,
    everything: Everything = False,
    input: Annotated[str | None, typer.Option(metavar="JSON", help="A corrected input, for one dead letter.")] = None,
    yes: Yes = False,
    mesh: MeshFile = DEFAULT_MESH,
    json: Json = False,
) -> None:
    """Try dead letters again, and print the ids of the runs that go on."""
    from rolemesh.cli.batch.inputs import json_option
    from rolemesh.cli.connection import MeshConnection
    from rolemesh.client.asynchronous import UNCHANGED
    from rolemesh_protocol.ids import root_of

    corrected = UNCHANGED if input is None else json_option("--input", input)

    async def work(session: MeshConnection) -> int:
        letters = await _select(session, letter_ids, role, code, everything)
        if input is not None and len(letters) != 1:
            raise InvalidInput(f"--input goes with exactly one dead letter, and {len(letters)} are selected")
        by_run: dict[str, list[str]] = {}
        for letter in letters:
            if letter.run_id or letter_ids:
                by_run.setdefault(root_of(letter.run_id or letter.id), []).append(letter.id)
        if not by_run:
            print_note("There are no such tasks among the dead letters.")
            return 0
        await session.start_orchestrator()
        status = 0
        for source, own in by_run.items():
            again = partial(session.client.redrive, *own, input=corrected)
            try:
                runs = await confirmed(f"redriving run {source}", again, yes=yes)
            except Conflict as conflict:
                print_note(f"error: {conflict}")
                status = BAD_USAGE
                continue
            for run in runs:
                forked_from = None if root_of(run.id) == source else source
                print_data(as_json({"id": run.id, "forked_from": forked_from, "letters": own}) if json else run.id)
        await session.note_if_outdated(by_run)
        await session.note_if_idle()
        return status

    raise typer.Exit(MeshConnection(mesh).do(work))


def discard(
    letter_ids: Ids = None,
    role: Role = None,
    code: Code = None,
    everything: Everything = False,
    mesh: MeshFile = DEFAULT_MESH,
    json: Json = False,
) -> None:
    """Close dead letters without trying them again."""
    from rolemesh.cli.connection import MeshConnection

    async def work(session: MeshConnection) -> None:
        chosen = [letter.id for letter in await _select(session, letter_ids, role, code, everything)]
        if chosen:
            await session.start_orchestrator()
        for start in range(0, len(chosen), 500):
            await session.client.discard(*chosen[start : start + 500])
        for letter_id in chosen if json else ():
            print_data(as_json({"id": letter_id}))
        print_note(f"Discarded {count(len(chosen), 'dead letter')}.")

    MeshConnection(mesh).do(work)


SUMMARY = "Inspect, redrive and discard what the mesh gave up on."
COMMANDS = {"list": list_letters, "show": show_letters, "redrive": redrive, "discard": discard}
