"""This route sends the text that a run is writing to the pages of the run and of its thread."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress

from fastapi import APIRouter, Request, Response

from rolemesh.client.inspection.streaming.reader import StreamReader
from rolemesh.client.views import StreamEvent
from rolemesh.server.api.following import KEEP_ALIVE_SECONDS, event_stream
from rolemesh.server.auth import client_of
from rolemesh.server.console.formatting import escape_controls
from rolemesh.server.console.rendering import PageRoute
from rolemesh_protocol.errors import RolemeshError

_SHOWN_TEXTS = 4
_SHOWN_CHARS = 12_000
_SECONDS_BETWEEN_UPDATES = 0.08
_ENDINGS = ("attempt_succeeded", "step_succeeded", "step_failed", "step_cancelled")

router = APIRouter(route_class=PageRoute)


class LiveTexts:
    """Follows a run's stream, and keeps the ends of the texts that are being written."""

    def __init__(self) -> None:
        self._open: dict[str, str] = {}
        self._finished: dict[str, str] = {}
        """The text that was finished last. It stays until another begins, so that a page does not flicker."""

    def apply(self, event: StreamEvent) -> None:
        path = event.path or ""
        if event.type == "delta":
            self._open[path] = (self._open.get(path, "") + event.text)[-_SHOWN_CHARS - 1 :]
            self._finished = {}
        elif event.type == "reset":
            self._open.pop(path, None)
            self._finished.pop(path, None)
        elif event.type in _ENDINGS:
            for each in [each for each in self._open if each == path or each.startswith((f"{path}/", f"{path}#"))]:
                self._finished = {each: self._open.pop(each)}

    def shown(self) -> list[tuple[str, str]]:
        """Return each path with its text."""
        texts = list((self._open or self._finished).items())[:_SHOWN_TEXTS]
        return [(path, escape_controls(text if len(text) <= _SHOWN_CHARS else f"…{text[1:]}")) for path, text in texts]


@router.get("/run/text")
async def live_text(request: Request, id: str) -> Response:
    """Each event has all the text to show, so a browser that reconnects needs no cursor."""
    client = client_of(request)
    reader = client.inspector.stream((await client.get(id)).id, None)
    return event_stream(_events(reader))


async def _events(reader: StreamReader) -> AsyncIterator[str]:
    texts = LiveTexts()
    sent = None
    with suppress(RolemeshError):  # The browser reconnects, and the page's own updates report the error.
        async with aclosing(reader.batches(KEEP_ALIVE_SECONDS)) as batches:
            async for events in batches:
                for event in events:
                    texts.apply(event)
                if any(event.type == "user_asked" for event in events):
                    yield "event: asked\ndata: -\n\n"
                if (shown := texts.shown()) != sent:
                    sent = shown
                    yield f"data: {json.dumps(shown)}\n\n"
                    if shown:  # The first text does not wait behind the empty update that every stream begins with.
                        await asyncio.sleep(_SECONDS_BETWEEN_UPDATES)
                elif not events:
                    yield ": ping\n\n"
        yield "event: ended\ndata: -\n\n"
