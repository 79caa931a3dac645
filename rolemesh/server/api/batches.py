"""These routes submit many runs, and wait for many runs, in one request."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import Header, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import Field

from rolemesh.client.asynchronous import AsyncClient
from rolemesh.client.remote.problems import problem_of
from rolemesh.client.views import RunIds
from rolemesh.server.api.common import Body, Client, api_router
from rolemesh.server.api.following import EVENT_STREAM, KEEP_ALIVE_SECONDS, event_stream
from rolemesh.server.api.runs import SubmissionOptions
from rolemesh.server.responses import ExactJSONResponse, encode_json
from rolemesh_protocol.bounds import MAX_RUNS_PER_BATCH, MAX_RUNS_PER_WAIT
from rolemesh_protocol.errors import RolemeshError

router = api_router()

_CHECK_SECONDS = 0.5


class Batch(SubmissionOptions):
    """The body that submits a run for each input."""

    inputs: list[Any] = Field(max_length=MAX_RUNS_PER_BATCH)
    ids: list[str | None] | None = None
    """One for each input. With ids, it is safe to send the request again."""


class Awaited(Body):
    """The body that names the runs to wait for."""

    ids: list[str] = Field(max_length=MAX_RUNS_PER_WAIT)


@router.post("/runs/batch", status_code=202, response_model=RunIds)
async def submit_runs(client: Client, body: Batch, traceparent: Annotated[str | None, Header()] = None) -> Response:
    """Once this answers, all the runs are stored. After an error, only those in its `accepted` are."""
    runs = await client.submit_many(**dict(body), traceparent=traceparent)
    return ExactJSONResponse(RunIds([run.id for run in runs]), 202)


@router.post("/runs/wait", response_class=StreamingResponse, responses={200: EVENT_STREAM})
async def wait_for_runs(
    client: Client, request: Request, body: Awaited, wait: Annotated[float, Query(ge=0, le=60)] = 60
) -> Response:
    """Send an event for each run as it ends, with its `id` and either the `run` or an `error`.

    The response ends when no run is left, or after `wait` seconds. Then ask again for the rest.
    """
    return event_stream(_endings(client, request, set(body.ids), time.monotonic() + wait))


async def _ending(client: AsyncClient, run_id: str) -> str:
    event: dict[str, Any]
    try:
        event = {"id": run_id, "run": await client.inspector.wait(run_id)}
    except RolemeshError as error:
        event = {"id": run_id, "error": problem_of(error)}
    return f"data: {encode_json(event, ascii_only=True)}\n\n"


async def _endings(client: AsyncClient, request: Request, run_ids: set[str], until: float) -> AsyncIterator[str]:
    ended: list[asyncio.Task[str]] = []
    changed = asyncio.Event()

    def note(task: asyncio.Task[str]) -> None:
        waiting.remove(task)
        ended.append(task)
        changed.set()

    waiting = {asyncio.create_task(_ending(client, run_id)) for run_id in run_ids}
    for task in waiting:
        task.add_done_callback(note)
    sent_at = time.monotonic()
    try:
        while (waiting or ended) and not request.app.state.stopping:
            timer = asyncio.get_running_loop().call_later(_CHECK_SECONDS, changed.set)
            await changed.wait()
            timer.cancel()
            changed.clear()
            events = "".join(task.result() for task in ended)
            ended.clear()
            if events or time.monotonic() - sent_at > KEEP_ALIVE_SECONDS:
                sent_at = time.monotonic()
                yield events or ": ping\n\n"
            if time.monotonic() > until:
                return
    finally:
        for task in waiting:
            task.cancel()
