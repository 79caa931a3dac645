"""These routes follow a run with server-sent events."""

import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, suppress
from typing import Annotated, Any, TypeVar

from fastapi import Header, HTTPException, Response
from fastapi.responses import StreamingResponse

from rolemesh.client.views import StreamEvent
from rolemesh.server.api.common import Client, api_router
from rolemesh.server.api.runs import Run
from rolemesh_protocol.errors import RolemeshError

T = TypeVar("T")

router = api_router()

KEEP_ALIVE_SECONDS = 15
UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_EVENT = {"type": "object", "properties": {"data": {"type": "string"}, "id": {"type": "string"}}}
EVENT_STREAM = {"content": {"text/event-stream": {"itemSchema": _EVENT}}}
_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: EVENT_STREAM,
    204: {"description": "The run has ended and nothing is left, so an EventSource stops."},
}


@router.get("/runs/{id}/events", response_class=StreamingResponse, responses=_RESPONSES)
async def follow_run(
    client: Client,
    run: Run,
    follow: bool = True,
    replies: bool = True,
    last_event_id: Annotated[int, Header(ge=0, le=10**12)] = 0,
) -> Response:
    """The run's history, until it ends. A `model_call` has the reply's `text`, unless a guard applies to it."""
    reader = client.inspector.events(run.id)
    if await reader.is_over(last_event_id):
        raise HTTPException(204)
    batches = reader.numbered(last_event_id, follow=follow, replies=replies, quiet_seconds=KEEP_ALIVE_SECONDS)
    return event_stream(_chunks(batches, lambda numbered: _format(*numbered)))


@router.get("/runs/{id}/stream", response_class=StreamingResponse, responses=_RESPONSES)
async def stream_run(client: Client, run: Run, last_event_id: Annotated[str | None, Header()] = None) -> Response:
    """The text of the run and its child runs as it is written, with the run's history, until it ends.

    Each event has `type`, `path` and `text`. A `delta` adds to the text at its path, and a `reset` discards that text.
    """
    reader = client.inspector.stream(run.id, last_event_id or None)
    if await reader.is_over():
        raise HTTPException(204)
    return event_stream(_chunks(reader.batches(KEEP_ALIVE_SECONDS), _format_stream_event))


def event_stream(chunks: AsyncIterator[str]) -> Response:
    """FastAPI's own event streams pass each event through three tasks, which is too slow for tokens and long runs."""
    return StreamingResponse(chunks, media_type="text/event-stream", headers=UNBUFFERED)


async def _chunks(batches: AsyncGenerator[list[T]], format_event: Callable[[T], str]) -> AsyncIterator[str]:
    sent_at = time.monotonic()
    with suppress(RolemeshError):  # The stream ends. The reader reconnects, and then gets the error.
        async with aclosing(batches):
            async for events in batches:
                if events or time.monotonic() - sent_at > KEEP_ALIVE_SECONDS / 2:
                    sent_at = time.monotonic()
                    yield "".join(map(format_event, events)) or ": ping\n\n"


def _format_stream_event(event: StreamEvent) -> str:
    fields = {"type": event.type, "path": event.path, "text": event.text, "at": event.at.isoformat(), **event.details}
    return _format(event.id, fields)


def _format(id: int | str, fields: dict[str, Any]) -> str:
    """The JSON is ASCII, because some readers break lines at U+2028."""
    return f"data: {json.dumps(fields)}\nid: {id}\n\n"
