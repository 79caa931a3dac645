"""The command `schedules list` shows each cron trigger's next firing, last run and skipped firings."""

import time
from typing import TYPE_CHECKING

from rolemesh.cli.decorators import connected
from rolemesh.cli.options import Json
from rolemesh.cli.output import as_json, local_time, print_data, print_note, table

if TYPE_CHECKING:
    from rolemesh.cli.connection import MeshConnection


@connected
async def list_schedules(connection: "MeshConnection", json: Json = False) -> None:
    """List the schedules. Times are in this machine's time zone."""
    from rolemesh.cli.connection import is_over_http
    from rolemesh_protocol.runs.schedules import schedules_of

    states = await connection.client.schedules()
    if not (await connection.client.status()).leader:
        if not is_over_http():
            stored = {state.id: state for state in states}
            states = [each.state(stored.get(each.id), time.time()) for each in schedules_of(connection.mesh)]
        print_note("note: no orchestrator is running, so no schedule fires")
    if json:
        for state in states:
            print_data(as_json(state))
    elif states:
        rows = []
        for state in states:
            skipped = state.last_skipped_at and (
                f"{state.skipped:,}, last at {local_time(state.last_skipped_at)}: {state.last_skip_reason}"
            )
            next_at = f"{local_time(state.next_at)} {state.next_at.astimezone():%Z}"
            rows.append((state.workflow, state.cron, state.timezone, next_at, state.last_run, skipped))
        print_data(table(("WORKFLOW", "CRON", "TIME ZONE", "NEXT", "LAST RUN", "SKIPPED"), rows))
    else:
        print_note("There are no schedules. Give a workflow a trigger with `cron`.")


SUMMARY = "List the workflows' cron triggers."
COMMANDS = {"list": list_schedules}
