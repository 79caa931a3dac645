"""The command `up` runs the whole mesh on this machine, and `url` prints the address of its store."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from rolemesh.cli.options import DEFAULT_MESH, LOOPBACK, Host, Json, MeshFile
from rolemesh.cli.output import as_json, print_data, print_note
from rolemesh_protocol.errors import InvalidInput, InvalidMesh, Unavailable
from rolemesh_protocol.wording import count

if TYPE_CHECKING:
    from rolemesh.local.logs import LogLine
    from rolemesh.local.stack import Stack
    from rolemesh_protocol.mesh.model import Mesh

_MAX_WORKERS = 64


def up(
    mesh: MeshFile = DEFAULT_MESH,
    scale: Annotated[
        list[str] | None, typer.Option(metavar="ROLE=N", help="Workers for a role. Default: 1.", show_default=False)
    ] = None,
    host: Host = LOOPBACK,
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, metavar="N", help="For all metrics. Default: 9464, or the next that is free."),
    ] = None,
    api_port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, metavar="N", help="For the console and API. Default: 8700, or the next free."),
    ] = None,
    reload: Annotated[
        bool, typer.Option("--reload", help="Restart what an edit of the code, a prompt or the mesh file affects.")
    ] = False,
) -> None:
    """Run the whole mesh on this machine until Ctrl-C."""
    import asyncio
    import signal
    from contextlib import suppress

    from rolemesh.cli.connection import MeshConnection, is_local, refuse_over_http, require
    from rolemesh.local.console import LocalConsole
    from rolemesh.local.metrics import StackMetrics, listen
    from rolemesh.server.exposed.a2a.extra import NEEDS_EXTRA, lacks_sdk_for

    refuse_over_http("`rolemesh up`")
    connection = MeshConnection(mesh)
    workers = dict.fromkeys(connection.mesh.roles, 1)
    for setting in scale or ():
        role, _, number = setting.partition("=")
        if not (number.isdecimal() and int(number) <= _MAX_WORKERS):
            raise InvalidInput(f"--scale takes ROLE=N, with N from 0 to {_MAX_WORKERS}, not {setting!r}")
        require("role", role, workers)
        workers[role] = int(number)
    reloader = None
    if reload:
        from rolemesh.local.reload.reloader import Reloader

        reloader = Reloader(mesh, workers, print_note)
    endpoint = listen(host, port)
    console = LocalConsole(mesh, api_port)
    if lacks_sdk_for(connection.mesh):
        print_note(f"note: {NEEDS_EXTRA}")

    def current_mesh() -> Mesh:
        return MeshConnection(mesh).mesh if reload else connection.mesh

    async def follow(connection: MeshConnection) -> None:
        await connection.client.status()
        already_running = connection.stack.pids() if connection.stack else {}
        await connection.start(workers, embedded=is_local(), metrics=True)
        assert connection.stack
        StackMetrics(connection.stack.endpoints).serve_on(endpoint)
        print_note(f"Metrics: {endpoint.url}/metrics")
        if without_metrics := [
            name for name, url in connection.stack.endpoints().items() if url is None and name in already_running
        ]:
            print_note(
                f"note: no metrics come from {', '.join(without_metrics)}, which another command had already started"
            )
        # The console stops before the store does, so that it can end its event streams.
        with console.serving(connection.mesh.name, connection.stack.url, current_mesh) as link:
            print_note(f"Console: {link}")
            print_note(
                f"Mesh {connection.mesh.name} is up with {count(sum(workers.values()), 'worker')}. Ctrl-C stops it."
            )
            logs = _print_logs(connection.stack, reloads=reload)
            await asyncio.gather(logs, *([reloader.watch(connection.stack)] if reloader else []))

    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        connection.run(follow)


async def _print_logs(stack: Stack, *, reloads: bool) -> None:
    """Print the stack's logs until it fails. With `reloads`, a process that cannot start waits for the next edit."""
    import asyncio

    reported = None
    while True:
        try:
            stack.check()
        except InvalidMesh as mistake:
            if not reloads:
                raise
            if mistake is not reported:
                print_note(f"mistake: {mistake}\nThat process starts again after your next edit.")
            reported = mistake
        if lines := [_format_log_line(line) for line in stack.follow() if line.process != "store"]:
            print_note("\n".join(lines))
        await asyncio.sleep(0.1)


def _format_log_line(line: LogLine) -> str:
    """Format a log line. It is turned from JSON into text on a terminal, or if ROLEMESH_LOG_FORMAT asks for text."""
    import json
    import os
    import sys

    from rolemesh_broker.process.logs import text_renderer

    wanted = os.environ.get("ROLEMESH_LOG_FORMAT", "auto")
    try:
        event = json.loads(line.text)
    except ValueError:
        event = None
    if not (isinstance(event, dict) and "event" in event):
        return f"{line.process}: {line.text}"
    if wanted == "json" or (wanted != "text" and not sys.stderr.isatty()):
        return line.text
    return str(text_renderer(colors=False)(None, "", event))


def url(mesh: MeshFile = DEFAULT_MESH, json: Json = False) -> None:
    """Print the URL of the embedded store, password included, for a Client."""
    from rolemesh.cli.connection import is_local, refuse_over_http
    from rolemesh.local import attach
    from rolemesh_broker.process.mesh_file import for_client, read_mesh

    refuse_over_http("`rolemesh url`")
    if not is_local():
        raise InvalidInput("ROLEMESH_REDIS_URL is set, so the embedded store is not in use. Give a Client that URL")
    name = read_mesh(mesh, for_client).mesh.name
    with attach(mesh) as stack:
        if not stack.joined:
            raise Unavailable("the mesh is not running here. Start it with `rolemesh up`")
        print_data(as_json({"id": name, "url": stack.url}) if json else stack.url)
