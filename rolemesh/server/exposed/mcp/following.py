"""This module waits a short time for a run to end or to ask its user, and reports its progress meanwhile."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress

from mcp import types

from rolemesh.client.asynchronous import AsyncClient
from rolemesh.client.run import AsyncRun
from rolemesh.client.views import StreamEvent
from rolemesh.server.exposed.mcp import results
from rolemesh.server.exposed.questions import open_question
from rolemesh_protocol.errors import Unavailable
from rolemesh_protocol.runs.records import RunStatus

ReportProgress = Callable[[float, float | None, str | None], Awaitable[None]]

_READ_SECONDS = 5
_PROGRESS = {
    "attempt_started": "{path} started",
    "attempt_failed": "an attempt at {path} failed",
    "step_succeeded": "{path} succeeded",
    "step_failed": "{path} failed",
    "sleep_started": "{path} sleeps",
    "signal_awaited": "{path} waits for a signal",
    "person_asked": "{path} waits for a person",
}
"""These messages quote none of the run's text, which a guard may have yet to pass."""


async def follow(client: AsyncClient, run: AsyncRun, seconds: float, report: ReportProgress) -> types.CallToolResult:
    """Return the run's state. If the store fails or the server stops, the caller still gets the run's id."""
    await report(0, None, f"run {run.id}")
    if seconds:
        with suppress(TimeoutError, Unavailable):
            async with asyncio.timeout(seconds):
                await _until_ended_or_asking(client, run, report)
    try:
        async with asyncio.timeout(_READ_SECONDS):
            info = await run.info()
            question = None if info.status.ended else await open_question(client, run)
        if info.status.ended:
            return await results.ended(client, info)
    except (TimeoutError, Unavailable):
        return results.unfinished(run.id, RunStatus.RUNNING)
    return results.asking(run.id, question) if question else results.unfinished(run.id, info.status)


async def _until_ended_or_asking(client: AsyncClient, run: AsyncRun, report: ReportProgress) -> None:
    count = 0
    async with aclosing(client.inspector.stream(run.id, None).batches()) as batches:
        async for events in batches:
            if noted := [event for event in events if event.type in _PROGRESS]:
                count += len(noted)
                await report(count, None, f"run {run.id}: {_describe(noted[-1])}")
            if any(event.type == "user_asked" for event in events) and await open_question(client, run):
                return


def _describe(event: StreamEvent) -> str:
    return _PROGRESS[event.type].format(path=event.path)
