"""runs export, replay, fork and diff."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rolemesh.cli.confirming import Yes, confirmed
from rolemesh.cli.options import DEFAULT_MESH, Json, MeshFile
from rolemesh.cli.output import FAILED, as_json, brief, say, show, table, used
from rolemesh_protocol.errors import InvalidInput

if TYPE_CHECKING:
    from rolemesh.replay.diff import Side

RunId = Annotated[str, typer.Argument(metavar="RUN")]
RunOrFile = Annotated[str, typer.Argument(metavar="RUN|FILE")]


def export(
    run_id: RunId,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Write here instead of to stdout.")] = None,
    mesh: MeshFile = DEFAULT_MESH,
    json: Json = False,
) -> None:
    """Print a run and its children, whole, as one JSON document."""
    from rolemesh.cli.session import Session

    async def work(session: Session) -> str:
        whole = await (await session.client.get(run_id)).export()
        return as_json(whole.model_dump(), indent=None if json else 1)

    text = Session(mesh).do(work)
    if output is None:
        show(text)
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
    from rolemesh.replay.seal import seal_for_good
    from rolemesh_broker.process.logs import configure_logs
    from rolemesh_broker.process.meshfile import for_client, read_mesh
    from rolemesh_broker.process.settings import Settings

    recording = read_export(file)
    configure_logs(Settings.load(log_level="error"), read_mesh(mesh, for_client).mesh)
    with nullcontext() if debug else redirect_stdout(sys.stderr):
        result = play(recording, mesh, task=task, live_model=live_model, debug=debug)
    atexit.register(seal_for_good)  # It runs before whatever the replayed code has registered.
    first = next(iter(result.divergences), None)
    if json:
        show(
            as_json(
                {"id": recording.run, "workflow": recording.root.head.workflow, "divergence": first, **vars(result)}
            )
        )
    elif result.status == "succeeded":
        show(as_json(result.output, indent=2))
    for role, why in result.not_run.items():
        say(f"note: role {role} was not run again, as {why}. Its recorded results were used")
    if result.error:
        say(f"The replay {result.status}: {result.error.code}: {result.error.message}")
    if first:
        say(f"First divergence, at {first}")
    else:
        say("The replay ends here, with no divergence so far." if result.status == "stopped" else "No divergence.")
    if spent := used(result.usage):
        say(f"The live calls used {spent}.")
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

    from rolemesh.cli.job import json_option
    from rolemesh.cli.session import Session

    given = {"input": input, "step_input": step_input}
    changes = {
        name: json_option(f"--{name.replace('_', '-')}", text) for name, text in given.items() if text is not None
    }

    async def work(session: Session) -> None:
        start = partial((await session.client.get(run_id)).fork, step, current=current, **changes)
        forked = await confirmed("the fork", start, yes=yes)
        show(as_json({"id": forked.id, "forked_from": run_id}) if json else forked.id)
        await session.note_if_idle()

    Session(mesh).do(work)


def _cost(side: Side | None) -> str:
    from rolemesh_protocol.mesh.duration import format_duration

    if side is None:
        return "-"
    took = "" if side.seconds is None else format_duration(max(0, side.seconds))
    return ", ".join(filter(None, (side.status, took, used(side.usage))))


def diff(first: RunOrFile, second: RunOrFile, mesh: MeshFile = DEFAULT_MESH, json: Json = False) -> None:
    """Compare two runs, or exports, step by step: outputs, tokens, cost and time."""
    from rolemesh.cli.session import Session
    from rolemesh.replay.diff import compare
    from rolemesh.replay.recording import read_export

    exports = {name: read_export(name) for name in (first, second) if Path(name).is_file()}

    async def fetch(session: Session) -> None:
        for name in {first, second} - exports.keys():
            exports[name] = await (await session.client.get(name)).export()

    if {first, second} - exports.keys():
        Session(mesh).do(fetch)
    steps = list(compare(exports[first].root, exports[second].root))
    if json:
        for step in steps:
            show(as_json({**vars(step), "same": not step.changes}))
        return
    rows = ((step.id, "differs" if step.changes else "same", _cost(step.a), _cost(step.b)) for step in steps)
    show(table(("STEP", "", exports[first].run, exports[second].run), rows))
    for step in steps:
        if step.changes:
            show(f"\n{step.id}\n" + "\n".join(f"  {brief(change, 300)}" for change in step.changes))
