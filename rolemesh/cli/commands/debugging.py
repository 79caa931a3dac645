"""runs export, replay, fork and diff."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rolemesh.cli.confirmation import Yes, confirmed
from rolemesh.cli.options import DEFAULT_MESH, Json, MeshFile
from rolemesh.cli.output import FAILED, as_json, format_usage, print_data, print_note, shorten, table
from rolemesh_protocol.errors import InvalidInput

if TYPE_CHECKING:
    from rolemesh.replay.run_diff import DiffSide

RunId = Annotated[str, typer.Argument(metavar="RUN")]
RunOrFile = Annotated[str, typer.Argument(metavar="RUN|FILE")]


def export(
    run_id: RunId,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Write here instead of to stdout.")] = None,
    mesh: MeshFile = DEFAULT_MESH,
    json: Json = False,
) -> None:
    """Print a run and its children, whole, as one JSON document."""
    from rolemesh.cli.connection import MeshConnection

    async def work(session: MeshConnection) -> str:
        whole = await (await session.client.get(run_id)).export()
        return as_json(whole.model_dump(), indent=None if json else 1)

    text = MeshConnection(mesh).do(work)
    if output is None:
        print_data(text)
        return
    try:
        output.write_text(text + "\n", "utf-8", errors="backslashreplace")
    except OSError as error:
        raise InvalidInput(f"cannot write {output}: {error.strerror}") from None


def replay(
    file: Annotated[Path, typer.Argument(metavar="FILE")],
    task: Annotated[str | None, typer.Option(metavar="PATH", help="Only this task, as `runs show` names it.")] = None,
    live_model: Annotated[bool, typer.Option("--live-model", help="Call the models; keep the recorded tools.")] = False,
    debug: Annotated[bool, typer.Option("--debug", help="Stop in pdb at the first line of your code.")] = False,
    mesh: MeshFile = DEFAULT_MESH,
    json: Json = False,
) -> None:
    """Run an export again on its recorded results, offline, and name the first divergence."""
    import atexit
    from contextlib import nullcontext, redirect_stdout

    from rolemesh.replay.recording import read_export
    from rolemesh.replay.replay import replay as play
    from rolemesh.replay.sandbox import enter_sandbox_permanently
    from rolemesh_broker.process.logs import configure_logs
    from rolemesh_broker.process.mesh_file import for_client, read_mesh
    from rolemesh_broker.process.settings import Settings

    recording = read_export(file)
    configure_logs(Settings.load(log_level="error"), read_mesh(mesh, for_client).mesh)
    with nullcontext() if debug else redirect_stdout(sys.stderr):
        result = play(recording, mesh, task=task, live_model=live_model, debug=debug)
    atexit.register(enter_sandbox_permanently)  # It runs before whatever the replayed code has registered.
    first = next(iter(result.divergences), None)
    if json:
        print_data(
            as_json(
                {"id": recording.run, "workflow": recording.root.head.workflow, "divergence": first, **vars(result)}
            )
        )
    elif result.status == "succeeded":
        print_data(as_json(result.output, indent=2))
    for role, why in result.not_run.items():
        print_note(f"note: role {role} was not run again, as {why}. Its recorded results were used")
    if result.error:
        print_note(f"The replay {result.status}: {result.error.code}: {result.error.message}")
    if first:
        print_note(f"First divergence, at {first}")
    else:
        print_note(
            "The replay ends here, with no divergence so far." if result.status == "stopped" else "No divergence."
        )
    if spent := format_usage(result.usage):
        print_note(f"The live calls used {spent}.")
    raise typer.Exit(FAILED if (result.status != "succeeded" if live_model else first) else 0)


def fork(
    run_id: RunId,
    step: Annotated[str, typer.Option("--from", metavar="STEP", help="Run this step, and all after it, again.")],
    input: Annotated[str | None, typer.Option(metavar="JSON", help="Another input for the run.")] = None,
    step_input: Annotated[str | None, typer.Option(metavar="JSON", help="Another input for that step alone.")] = None,
    current: Annotated[bool, typer.Option("--current", help="Use today's workflow, not the run's own.")] = False,
    yes: Yes = False,
    mesh: MeshFile = DEFAULT_MESH,
    json: Json = False,
) -> None:
    """Start a new run from a step of an old one, reusing what is upstream, and print its id."""
    from functools import partial

    from rolemesh.cli.batch.inputs import json_option
    from rolemesh.cli.connection import MeshConnection

    given = {"input": input, "step_input": step_input}
    changes = {
        name: json_option(f"--{name.replace('_', '-')}", text) for name, text in given.items() if text is not None
    }

    async def work(session: MeshConnection) -> None:
        start = partial((await session.client.get(run_id)).fork, step, current=current, **changes)
        forked = await confirmed("the fork", start, yes=yes)
        print_data(as_json({"id": forked.id, "forked_from": run_id}) if json else forked.id)
        await session.note_if_idle()

    MeshConnection(mesh).do(work)


def _cost(side: DiffSide | None) -> str:
    from rolemesh_protocol.duration import format_duration

    if side is None:
        return "-"
    took = "" if side.seconds is None else format_duration(max(0, side.seconds))
    return ", ".join(filter(None, (side.status, took, format_usage(side.usage))))


def diff(first: RunOrFile, second: RunOrFile, mesh: MeshFile = DEFAULT_MESH, json: Json = False) -> None:
    """Compare two runs, or exports, step by step: outputs, tokens, cost and time."""
    from rolemesh.cli.connection import MeshConnection
    from rolemesh.replay.recording import read_export
    from rolemesh.replay.run_diff import compare

    exports = {name: read_export(name) for name in (first, second) if Path(name).is_file()}

    async def fetch(session: MeshConnection) -> None:
        for name in {first, second} - exports.keys():
            exports[name] = await (await session.client.get(name)).export()

    if {first, second} - exports.keys():
        MeshConnection(mesh).do(fetch)
    steps = list(compare(exports[first].root, exports[second].root))
    if json:
        for step in steps:
            print_data(as_json({**vars(step), "same": not step.changes}))
        return
    rows = ((step.id, "differs" if step.changes else "same", _cost(step.a), _cost(step.b)) for step in steps)
    print_data(table(("STEP", "", exports[first].run, exports[second].run), rows))
    for step in steps:
        if step.changes:
            print_data(f"\n{step.id}\n" + "\n".join(f"  {shorten(change, 300)}" for change in step.changes))
