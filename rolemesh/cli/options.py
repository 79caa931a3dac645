"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

DEFAULT_MESH = Path("mesh.yaml")
LOOPBACK = "127.0.0.1"


def _file(path: Path) -> Path:
    return path / DEFAULT_MESH if path.is_dir() else path


MeshFile = Annotated[
    Path,
    typer.Option("--mesh", envvar="ROLEMESH_MESH_FILE", metavar="PATH", callback=_file, help="The mesh file."),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")]
Encoding = Annotated[
    str, typer.Option("--encoding", metavar="NAME", help="The file's encoding, if it has no byte-order mark.")
]
Sheet = Annotated[str | None, typer.Option("--sheet", metavar="NAME", help="The sheet to read in an .xlsx file.")]
RowLimit = Annotated[
    int | None,
    typer.Option("--limit", min=1, metavar="N", help="Show the newest N. Default: 50, or all with --json."),
]
Host = Annotated[str, typer.Option("--host", metavar="ADDRESS", help="Where --port listens. 0.0.0.0 is everywhere.")]
RunIds = Annotated[list[str], typer.Argument(metavar="RUN...", show_default=False)]
