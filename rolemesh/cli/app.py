"""This module builds the tree of commands. It is also the one place where an error becomes a message and a status."""

import gc
import io
import sys

import typer

from rolemesh.cli.commands import (
    access,
    approvals,
    dead_letters,
    erasure,
    evaluate,
    files,
    mcp,
    processes,
    project,
    roles,
    runs,
    schedules,
    serve,
    submit,
    tenants,
    up,
    usage,
)
from rolemesh.cli.output import BAD_USAGE, PIPE_CLOSED, PipeClosed, print_note
from rolemesh_protocol.errors import RolemeshError


def _group(summary: str) -> typer.Typer:
    return typer.Typer(
        help=summary, rich_markup_mode=None, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
    )


def _version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("rolemesh"))
        raise typer.Exit


def _options(_: bool = typer.Option(False, "--version", callback=_version, help="Show the version.")) -> None:
    """Run teams of agents as a distributed system."""


def build(first_word: str | None = None) -> typer.Typer:
    """If `first_word` names a command, the others are left out, because Typer is slow to prepare each one."""
    app = _group("Run teams of agents as a distributed system.")
    app.callback()(_options)
    for command in (
        *(project.init, project.check, project.graph, project.schema, project.deployment),
        *(submit.run, submit.submit, submit.wait),
        *(up.up, up.url, processes.orchestrator, processes.worker, serve.serve, mcp.mcp, roles.status),
        *(erasure.erase, usage.usage, access.audit),
    ):
        app.command()(command)
    app.command("eval")(evaluate.evaluate)
    groups = {
        "runs": runs,
        "dead-letters": dead_letters,
        "approvals": approvals,
        "files": files,
        "roles": roles,
        "schedules": schedules,
        "tenants": tenants,
        "keys": access,
    }
    for name, module in groups.items():
        group = _group(module.SUMMARY)
        for verb, function in module.COMMANDS.items():
            group.command(verb)(function)
        app.add_typer(group, name=name)
    if named := [each for each in app.registered_commands if each.callback and each.callback.__name__ == first_word]:
        app.registered_commands, app.registered_groups = named, []
    return app


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    gc.set_threshold(10_000)  # Imports create many objects but little garbage, so collect less often.
    try:
        build(*sys.argv[1:2])(prog_name="rolemesh")
    except RolemeshError as error:
        print_note(f"error: {str(error).removeprefix('error: ')}")
        sys.exit(BAD_USAGE)
    except PipeClosed:
        sys.exit(PIPE_CLOSED)
    finally:
        gc.freeze()  # Python's last collections would delay the exit.
