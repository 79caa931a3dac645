"""A run's history from any point on, with the text of each model reply."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable
from typing import Any

from rolemesh.client.views import moment
from rolemesh.client.watcher import no_such_run
from rolemesh_broker.store.frontdesk import FrontDesk
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.messages.calls import Entry
from rolemesh_protocol.messages.records import RunHead

_POLL_SECONDS = 0.2


def _mark(model: str, usage: dict[str, Any]) -> tuple[object, ...]:
    return model, usage.get("input_tokens"), usage.get("output_tokens")


class Feed:
    """The history says that a model was called, and the journal what it said. One write stores both.

    They are paired by model, tokens and order. Drafts under review share a journal, so order is counted by journal.
    """

    def __init__(self, desk: FrontDesk, run_id: str) -> None:
        self._desk, self._run_id = desk, run_id
        self._keys: dict[str, str | None] = {}
        self._calls: Counter[tuple[object, ...]] = Counter()
        self._read: tuple[str, list[Entry]] = "", []

    async def _head(self) -> RunHead:
        (head,) = await self._desk.heads([self._run_id]) if self._run_id.isprintable() else [None]
        if head is None:
            raise no_such_run(self._run_id)
        return head

    async def is_over(self, after: int) -> bool:
        """Whether the run has ended, with no event past this one."""
        return (await self._head()).status.ended and not await self._desk.history(self._run_id, after)

    async def events(self, after: int, until: Callable[[], bool]) -> AsyncIterator[tuple[int, dict[str, Any]]]:
        """Numbered from 1. It ends with the run, or once it has caught up and `until` holds."""
        number = 0
        while True:
            head, self._read = await self._head(), ("", [])
            for event in await self._desk.history(self._run_id, number):
                number += 1
                if event["type"] == "model_call":
                    event["text"] = await self._text(head, event, wanted=number > after)
                if number > after:
                    yield number, {"path": None, **event, "at": moment(event["at"]).isoformat()}
            if head.status.ended or until():
                return
            await asyncio.sleep(_POLL_SECONDS)

    async def _text(self, head: RunHead, event: dict[str, Any], *, wanted: bool) -> str | None:
        if event["seconds"] is None or not (path := event["path"]):  # It was billed, and no reply came.
            return None
        if path not in self._keys:
            self._keys[path] = jsonvalue.loads(await self._desk.node(self._run_id, path) or b"{}").get("key")
        key, mark = self._keys[path], _mark(event["model"], event)
        earlier = self._calls[key, *mark]
        self._calls[key, *mark] += 1
        if not (key and wanted):
            return None
        if self._read[0] != key:
            self._read = key, (await self._desk.journals([key]))[0]
        since = head.submitted_at if head.forked_from else 0  # A fork takes over its original's journals.
        replies = (entry.result for entry in self._read[1] if entry.kind == "model" and entry.at >= since)
        texts = [reply["text"] for reply in replies if _mark(reply["model"], reply["usage"] or {}) == mark]
        return texts[earlier] if earlier < len(texts) else None
