"""These are the options and arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from rolemesh.cli.output import print_note
from rolemesh_protocol.errors import InvalidInput

DEFAULT_MESH = Path("mesh.yaml")
LOOPBACK = "127.0.0.1"


def json_option(option: str, text: str) -> Any:
    """Parse the JSON that was given for an option. `option` names it in the error."""
    from rolemesh_protocol import jsonvalue

    try:
        value = jsonvalue.loads(text)
        jsonvalue.encode_payload(value)
    except InvalidInput as error:
        example = """'{"text": "hello"}', or '"hello"' for plain text"""
        raise InvalidInput(f"{option}: {error}. It takes JSON in single quotes, such as {example}") from None
    return value


def mesh_file_at(path: Path) -> Path:
    return path / DEFAULT_MESH if path.is_dir() else path


def _open_project(context: typer.Context, path: Path) -> Path:
    """Find the mesh file, and read the variables beside it. Provider keys stay out of the processes that need none."""
    mesh_file = mesh_file_at(path)
    if any(mesh_file.parent.glob("*.env")):
        from rolemesh.local.env_files import load_env_files

        for note in load_env_files(mesh_file.parent, for_workers=context.info_name not in ("orchestrator", "serve")):
            print_note(f"note: {note}")
    return mesh_file


MeshFile = Annotated[
    Path,
    typer.Option("--mesh", envvar="ROLEMESH_MESH_FILE", metavar="PATH", callback=_open_project, help="The mesh file."),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")]
Encoding = Annotated[
    str, typer.Option("--encoding", metavar="NAME", help="The file's encoding, if it has no byte-order mark.")
]
Sheet = Annotated[str | None, typer.Option("--sheet", metavar="NAME", help="The sheet to read in an .xlsx file.")]
RowLimit = Annotated[
    int | None, typer.Option("--limit", min=1, metavar="N", help="Show the newest N. Default: 50, or all with --json.")
]
Host = Annotated[str, typer.Option("--host", metavar="ADDRESS", help="Where --port listens. 0.0.0.0 is everywhere.")]
OfTenant = Annotated[
    str | None,
    typer.Option("--tenant", metavar="NAME", help="Only what this tenant has. A run can then be named by its --id."),
]
RunIds = Annotated[list[str], typer.Argument(metavar="RUN...", show_default=False)]
