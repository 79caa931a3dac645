"""These commands work on a project's files, and need no store: init, deployment, check, graph and schema."""

import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from rolemesh.cli.options import DEFAULT_MESH, Json, MeshFile
from rolemesh.cli.output import as_json, print_data, print_note
from rolemesh.cli.templates import FIRST_RUN, ProjectTemplate, template_files
from rolemesh_protocol.errors import InvalidInput, InvalidMesh, Misconfigured
from rolemesh_protocol.wording import count


def init(
    folder: Annotated[Path | None, typer.Argument(metavar="[DIR]", help="Default: that of the mesh file.")] = None,
    mesh: MeshFile = DEFAULT_MESH,
    template: Annotated[ProjectTemplate, typer.Option(help="What to start from.")] = ProjectTemplate.STARTER,
) -> None:
    """Start a project."""
    import shlex

    from rolemesh_protocol.mesh.parsing.editor_schema import mesh_schema

    folder = folder or mesh.parent
    name = re.sub(r"\W+", "_", folder.resolve().name, flags=re.ASCII).strip("_")[:60]
    name = name if name.isidentifier() else f"mesh_{name}".rstrip("_")
    texts = template_files(template, name, mesh.name)
    texts["mesh.schema.json"] = as_json(mesh_schema(), indent=1) + "\n"
    if taken := sorted(file for file in texts if (folder / file).exists()):
        raise InvalidInput(f"{folder} already has {', '.join(taken)}. Name another folder")
    try:
        for file, text in texts.items():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_text(text, "utf-8")
    except OSError as error:
        raise InvalidInput(f"cannot write to {folder}: {error.strerror}") from None
    deployment(folder / mesh.name)
    where = "" if folder.resolve() == Path.cwd() else f"  cd {shlex.quote(str(folder))}\n"
    print_note(f"Created {', '.join(sorted(texts))}. Try it:\n{where}  {FIRST_RUN[template]}")


def deployment(mesh: MeshFile = DEFAULT_MESH) -> None:
    """Write or refresh the Dockerfile, Compose file and Helm chart."""
    from rolemesh.deploy.project import write_deployment

    outcome = write_deployment(mesh)
    for name in outcome.foreign:
        print_note(f"note: {name} is not Rolemesh's, so it was left alone. Move it and run `rolemesh deployment`")
    if outcome.written:
        print_note(f"Wrote {', '.join(sorted(outcome.written))}, for Compose and Kubernetes.")
    elif not outcome.foreign:
        print_note("The deployment files are up to date.")


def check(
    mesh: MeshFile = DEFAULT_MESH,
    json: Json = False,
    handlers: Annotated[bool, typer.Option(help="Import each handler, and start it as a worker would.")] = True,
) -> None:
    """Validate the mesh file and its handlers."""
    import asyncio
    import sys
    from contextlib import AsyncExitStack, redirect_stdout, suppress

    from rolemesh.server.exposed.a2a.extra import NEEDS_EXTRA, lacks_sdk_for
    from rolemesh_agents.conversation.prompts import read_prompt
    from rolemesh_agents.models.price_check import check_prices
    from rolemesh_agents.models.provider_check import check_providers
    from rolemesh_agents.roles.loaded import LoadedRole
    from rolemesh_broker.database.archive import folder_for
    from rolemesh_broker.process.mesh_file import read_mesh
    from rolemesh_protocol.conversion.written_schema import written_schema
    from rolemesh_protocol.mesh.checks import design_warnings
    from rolemesh_protocol.mesh.checks.declared_types import check_declared_types

    async def start(role: LoadedRole) -> None:
        async with AsyncExitStack() as resources:
            await role.build(resources)

    document = read_mesh(mesh)
    mistakes = list(check_prices(document))
    notes = {NEEDS_EXTRA} if lacks_sdk_for(document.mesh) else set()
    code_warnings: list[str] = []
    outputs = {}
    if (archive := document.mesh.archive) and archive.url:
        try:
            folder_for(archive.url, document.mesh.name)
        except Misconfigured as error:
            mistakes.append(f"{document.locate('archive', 'url')}: {error}")
    for role in document.mesh.roles if handlers else ():
        try:
            with redirect_stdout(sys.stderr):
                loaded = LoadedRole(document, mesh, role)
                outputs[role] = written_schema(loaded.implementation.declared_output)
                place = f"{document.locate('roles', role, 'handler')}: role {role}"
                code_warnings += [f"{place}: {each}" for each in loaded.warnings()]
                asyncio.run(start(loaded))
        except InvalidMesh as error:
            mistakes.append(str(error))
        except Misconfigured as error:  # An API key is missing, which only the role's workers need.
            notes.add(str(error))
    check_providers(document, mistakes, notes)
    type_mistakes, type_warnings = check_declared_types(document, outputs)
    mistakes += type_mistakes
    prompt_files = {}
    for name, spec in document.mesh.roles.items():
        if spec.prompt_file:
            with suppress(InvalidMesh):  # Loading the role reports a file that cannot be read.
                prompt_files[name] = read_prompt(spec, mesh.parent)
    warnings = [*design_warnings(document, prompt_files), *code_warnings, *type_warnings]
    for warning in warnings:
        print_note(f"warning: {warning}")
    for note in sorted(notes):
        print_note(f"note: {note}")
    if mistakes:
        raise InvalidMesh("\n".join(dict.fromkeys(mistakes)))
    roles = list(document.mesh.roles)
    workflows = list(document.mesh.workflows)
    if json:
        print_data(as_json({"id": document.mesh.name, "roles": roles, "workflows": workflows, "warnings": warnings}))
    else:
        print_data(f"{mesh} is valid: {count(len(roles), 'role')}, {count(len(workflows), 'workflow')}")


def graph(
    workflow: Annotated[str | None, typer.Argument(metavar="[WORKFLOW]", help="Default: each of them.")] = None,
    mesh: MeshFile = DEFAULT_MESH,
    json: Json = False,
) -> None:
    """Draw a workflow as a Mermaid flowchart."""
    from rolemesh_broker.process.mesh_file import for_client, read_mesh
    from rolemesh_protocol.mesh.mermaid import mermaid

    model = read_mesh(mesh, for_client).mesh
    for name in [workflow] if workflow else model.workflows:
        chart = mermaid(model, name)
        print_data(as_json({"id": name, "mermaid": chart}) if json else chart)


class SchemaName(StrEnum):
    """The documents whose JSON Schema `rolemesh schema` prints."""

    MESH = "mesh"
    ENVELOPE = "envelope"
    RESULT = "result"


def schema(
    of: Annotated[SchemaName, typer.Argument()] = SchemaName.MESH, mesh: MeshFile = DEFAULT_MESH, json: Json = False
) -> None:
    """Print the JSON Schema of mesh.yaml, the envelope or a result."""
    from rolemesh_protocol.mesh.parsing.editor_schema import mesh_schema
    from rolemesh_protocol.messages.envelope import Envelope
    from rolemesh_protocol.messages.result import RESULT

    schemas = {
        SchemaName.MESH: mesh_schema,
        SchemaName.ENVELOPE: Envelope.model_json_schema,
        SchemaName.RESULT: RESULT.json_schema,
    }
    print_data(as_json(schemas[of](), indent=None if json else 2))
