"""status, and pausing roles."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rolemesh.cli.options import DEFAULT_MESH, Json, MeshFile
from rolemesh.cli.output import as_json, count, format_usage, print_data, print_note, table

if TYPE_CHECKING:
    from rolemesh.client.views import MeshStatus

RoleName = Annotated[str, typer.Argument(metavar="ROLE")]


def status(
    mesh: MeshFile = DEFAULT_MESH,
    json: Json = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it up to date until Ctrl-C.")] = False,
) -> None:
    """Show each role's workers, backlog and dead letters."""
    from rolemesh.cli.connection import MeshConnection

    if watch:
        from rolemesh.cli.live_status import keep_showing

        keep_showing(MeshConnection(mesh), _as_lines if json else _as_table, redraw=not json)
        return
    found = MeshConnection(mesh).do(lambda session: session.client.status(list(session.mesh.roles)))
    if text := _as_lines(found) if json else _as_table(found):
        print_data(text)
    if json and not found.leader:
        print_note("note: no orchestrator is running")


def _as_lines(found: "MeshStatus") -> str:
    lines = []
    for name, role in found.roles.items():
        fields = {key: value for key, value in vars(role).items() if key != "name"}
        lines.append(as_json({"id": name, "role": name, **fields}))
    return "\n".join(lines)


def _as_table(found: "MeshStatus") -> str:
    rows = []
    for name, role in found.roles.items():
        notes = [
            "paused" if role.paused else "",
            "no worker" if role.backlog and not role.workers else "",
            f"breaker {role.breaker}: {role.breaker_reason}" if role.breaker_reason else "",
        ]
        counts = (role.workers, role.capacity, role.backlog, role.running, role.dead_letters, format_usage(role.usage))
        rows.append((name, *counts, "; ".join(filter(None, notes))))
    roles = table(("ROLE", "WORKERS", "SLOTS", "BACKLOG", "RUNNING", "DEAD LETTERS", "USED", ""), rows)
    runs = ", ".join(f"{number:,} {state}" for state, number in found.runs.items() if number)
    waiting = f"{count(found.dead_letters, 'dead letter')}. {count(found.approvals, 'approval')} waiting."
    return f"{roles}\n\nRuns: {runs or 'none'}. {waiting}\nOrchestrator: {found.leader or 'none is running'}"


def _set_paused(role: str, mesh: Path, *, paused: bool) -> None:
    from rolemesh.cli.connection import MeshConnection, require

    async def work(session: MeshConnection) -> None:
        require("role", role, (await session.client.status(list(session.mesh.roles))).roles)
        await (session.client.pause if paused else session.client.unpause)(role)

    MeshConnection(mesh).do(work)
    print_note(f"Role {role} is {'paused. Its running tasks finish' if paused else 'no longer paused'}.")


def pause(role: RoleName, mesh: MeshFile = DEFAULT_MESH) -> None:
    """Hold a role's tasks until it is resumed."""
    _set_paused(role, mesh, paused=True)


def resume(role: RoleName, mesh: MeshFile = DEFAULT_MESH) -> None:
    """Let a paused role go on."""
    _set_paused(role, mesh, paused=False)


SUMMARY = "Pause and resume roles."
COMMANDS = {"pause": pause, "resume": resume}
