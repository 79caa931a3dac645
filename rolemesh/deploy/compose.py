"""This module generates a Compose file with one service for each role of a mesh."""

import json
import re
from collections.abc import Mapping
from hashlib import sha256
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, StrictUndefined

from rolemesh.deploy.variables import ProcessVariables
from rolemesh_broker.process.mesh_file import read_mesh

GENERATED_HEADER = "# Written by Rolemesh"


class _Process(NamedTuple):
    service: str
    words: list[str]
    variables: list[str]


def service_name(role: str) -> str:
    """Return a DNS label that is unique to the role. The chart's _names.tpl has the same rule."""
    label = role.lower().replace("_", "-")
    if re.fullmatch(r"[a-z0-9]+(_[a-z0-9]+)*", role) and len(role) <= 22:
        return f"worker-{label}"
    return f"worker-{label[:12].strip('-')}--{sha256(role.encode()).hexdigest()[:8]}"


def compose_file(mesh_file: Path, *, build: Mapping[str, str], monitoring: str, refresh: str) -> str:
    """Return the text of the Compose file.

    `build` must give an image with the mesh file's folder at /app. `refresh` is the command that writes the file again.
    """
    read_mesh(mesh_file, lambda _: False)  # This gives the usual message for a file that cannot be read.
    variables = ProcessVariables.of(mesh_file.read_text("utf-8-sig"), str(mesh_file))
    processes = [_Process("orchestrator", ["orchestrator"], sorted(variables.orchestrator))]
    processes += [_Process("api", ["serve"], sorted(variables.api))]
    processes += [_Process(service_name(role), ["worker", role], sorted(own)) for role, own in variables.roles.items()]
    jinja = Environment(trim_blocks=True, keep_trailing_newline=True, undefined=StrictUndefined)
    jinja.filters["literal"] = lambda text: json.dumps(text.replace("$", "$$"), ensure_ascii=False)
    template = jinja.from_string(files(__package__).joinpath("compose.yml.jinja").read_text("utf-8"))
    return template.render(
        header=f"{GENERATED_HEADER}. Run `{refresh}` after changing the mesh's roles or variables.",
        mesh_file=mesh_file.name,
        processes=processes,
        build=dict(build),
        monitoring=monitoring,
    )
