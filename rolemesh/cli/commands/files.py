"""The commands `files put` and `files get` copy a file into and out of the mesh."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rolemesh.cli.decorators import connected
from rolemesh.cli.output import as_json, print_data, print_note, writing_stdout
from rolemesh_protocol.errors import Conflict, InvalidInput

if TYPE_CHECKING:
    from rolemesh.cli.connection import MeshConnection
    from rolemesh_protocol.files.reader import FileReader

SUMMARY = "Store files for runs, and fetch the files that runs have made."

Tenant = Annotated[str | None, typer.Option("--tenant", metavar="NAME", help="The tenant that the file belongs to.")]


@connected
async def put(
    connection: "MeshConnection",
    path: Annotated[str, typer.Argument(metavar="PATH", help="The file, or - for stdin.", show_default=False)],
    name: Annotated[str | None, typer.Option("--name", metavar="NAME", help="Default: the name in PATH.")] = None,
    media_type: Annotated[str | None, typer.Option("--media-type", metavar="TYPE", help="Default: by name.")] = None,
    tenant: Tenant = None,
    thread: Annotated[str | None, typer.Option("--thread", metavar="NAME", help="Erase it with this thread.")] = None,
) -> None:
    """Store a file, and print the JSON that refers to it in a run's input."""
    await connection.start_orchestrator()
    source = sys.stdin.buffer if path == "-" else Path(path)
    name = name or ("stdin" if path == "-" else None)
    file = await connection.client.files.put(source, name=name, media_type=media_type, tenant=tenant, thread=thread)
    print_data(as_json(file.model_dump()))


@connected
async def get(
    connection: "MeshConnection",
    file_id: Annotated[str, typer.Argument(metavar="ID", show_default=False)],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="PATH", help="Write to this file, and not to stdout.")
    ] = None,
    tenant: Tenant = None,
) -> None:
    """Write a file's bytes to stdout, or to a file."""
    if output is None and sys.stdout.isatty():
        raise InvalidInput("a file's bytes are not printed on a terminal. Give --output PATH, or redirect stdout")
    if output and output.exists() and not output.is_file():
        raise Conflict(f"{output} is not a regular file. Give --output a file's path")
    await connection.start_orchestrator()
    reader = await connection.client.files.open(file_id, tenant=tenant)
    if output:
        await _save(reader, output)
        print_note(f"wrote {output}")
        return
    with writing_stdout():
        async for chunk in reader:
            sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()


async def _save(reader: "FileReader", path: Path) -> None:
    """The path changes only once the whole file has passed its check."""
    partial = path.with_name(f".rolemesh-{os.urandom(8).hex()}.part")
    try:
        with partial.open("xb") as file:
            async for chunk in reader:
                file.write(chunk)
        partial.replace(path)
    except OSError as error:
        raise InvalidInput(f"cannot write {path}: {error.strerror}") from None
    finally:
        partial.unlink(missing_ok=True)


COMMANDS = {"put": put, "get": get}
