"""The command `status` shows each role's load, and `roles pause` and `roles resume` hold and release its tasks."""

from typing import TYPE_CHECKING, Annotated

import typer

from rolemesh.cli.decorators import connected
from rolemesh.cli.options import DEFAULT_MESH, Json, MeshFile
from rolemesh.cli.output import as_json, format_usage, print_data, print_note, table
from rolemesh_protocol.wording import count

if TYPE_CHECKING:
    from rolemesh.cli.connection import MeshConnection
    from rolemesh.client.views import MeshStatus

RoleName = Annotated[str, typer.Argument(metavar="ROLE")]

_SHOWN_ELSEWHERE = ("paused", "no_workers", "busy_workers", "breaker", "orchestrator")
"""The table and the last line already show these kinds of hold."""


def status(
    mesh: MeshFile = DEFAULT_MESH,
    json: Json = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it up to date until Ctrl-C.")] = False,
) -> None:
    """Show each role's workers, backlog and dead letters, and what runs wait for."""
    from rolemesh.cli.connection import MeshConnection

    if watch:
        from rolemesh.cli.live_status import keep_showing

        keep_showing(MeshConnection(mesh), _as_lines if json else _as_table, redraw=not json)
        return
    mesh_status = MeshConnection(mesh).run(
        lambda connection: connection.client.status(connection.role_names, waits=True)
    )
    if text := _as_lines(mesh_status) if json else _as_table(mesh_status):
        print_data(text)
    if json and not mesh_status.leader:
        print_note("note: no orchestrator is running")


def _as_lines(mesh_status: "MeshStatus") -> str:
    lines = []
    for name, role in mesh_status.roles.items():
        fields = {key: value for key, value in vars(role).items() if key != "name"}
        waits = [wait for wait in mesh_status.waits if wait.role == name]
        lines.append(as_json({"id": name, "role": name, **fields, "waits": waits}))
    return "\n".join(lines)


def _as_table(mesh_status: "MeshStatus") -> str:
    from rolemesh.cli.descriptions import describe_wait

    rows = []
    for name, role in mesh_status.roles.items():
        notes = [
            "paused" if role.paused else "",
            "no worker" if role.backlog and not role.workers else "",
            f"breaker {role.breaker}: {role.breaker_reason}" if role.breaker_reason else "",
        ]
        counts = (role.workers, role.capacity, role.backlog, role.running, role.dead_letters, format_usage(role.usage))
        rows.append((name, *counts, "; ".join(filter(None, notes))))
    roles = table(("ROLE", "WORKERS", "SLOTS", "BACKLOG", "RUNNING", "DEAD LETTERS", "USED", ""), rows)
    runs = ", ".join(f"{number:,} {state}" for state, number in mesh_status.runs.items() if number)
    waiting = f"{count(mesh_status.dead_letters, 'dead letter')}. {count(mesh_status.approvals, 'approval')} waiting."
    lines = [roles, "", f"Runs: {runs or 'none'}. {waiting}"]
    for name, role in mesh_status.roles.items():
        for hold in (hold for hold in role.holds if hold.kind not in _SHOWN_ELSEWHERE):
            tasks = f" ({count(hold.tasks, 'task')})" if hold.tasks else ""
            lines.append(f"Role {name} waits for {hold.message}{tasks}.")
    if mesh_status.waits:
        lines += ["The oldest runs wait for:", *(f"  {describe_wait(wait)}" for wait in mesh_status.waits)]
    return "\n".join([*lines, f"Orchestrator: {mesh_status.leader or 'none is running'}"])


async def _require_role(connection: "MeshConnection", role: str) -> None:
    from rolemesh.cli.connection import require

    require("role", role, (await connection.client.status(connection.role_names)).roles)


@connected
async def pause(connection: "MeshConnection", role: RoleName) -> None:
    """Hold a role's tasks until it is resumed."""
    await _require_role(connection, role)
    await connection.client.pause(role)
    print_note(f"Role {role} is paused. Its running tasks finish.")


@connected
async def resume(connection: "MeshConnection", role: RoleName) -> None:
    """Let a paused role go on."""
    await _require_role(connection, role)
    await connection.client.unpause(role)
    print_note(f"Role {role} is no longer paused.")


SUMMARY = "Pause and resume roles."
COMMANDS = {"pause": pause, "resume": resume}
