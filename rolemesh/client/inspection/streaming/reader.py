"""This module gives one reader the stream of one run: from its start, or from the last event that the reader got."""

import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from functools import partial
from itertools import dropwhile
from typing import Any

from rolemesh.client.inspection.events import EventReader, withhold
from rolemesh.client.inspection.streaming.merge import Item, Merge
from rolemesh.client.inspection.streaming.shown import Cursor, ShownText, TextChange
from rolemesh.client.reads import read_head, through_outage
from rolemesh.client.views import StreamEvent, to_datetime
from rolemesh_broker.store.client.store import ClientStore
from rolemesh_protocol.errors import Code
from rolemesh_protocol.runs.records import RunStatus

_QUOTING_CODES = (Code.INVALID_OUTPUT, Code.REFUSED, Code.REVIEW_FAILED, Code.NO_QUORUM)
"""The messages of these errors quote text that did not pass."""


class StreamReader:
    """Reads one run's history events together with its streamed text, and that of its child runs.

    No replica keeps anything about a reader. To go on after an event, the run is merged again as far as that event's
    cursor. If that gives another text than the reader has, each path is reset and its text is sent again.
    """

    def __init__(self, store: ClientStore, run_id: str, after: str | None) -> None:
        """Raises InvalidInput if `after` is not the id of an event."""
        self._store = store
        self._run_id = run_id
        self._after = Cursor() if after is None else Cursor.decode(after)
        self._merge = Merge(store, run_id)
        self._sent = ShownText()
        self._last_cursor = Cursor(self._after.seen)
        self._reset_paths: set[str] | None = None
        """If the reader came with text that is not known: the paths that have since been reset."""

    async def is_over(self) -> bool:
        """Whether the run has ended, and the reader has had all of its events."""
        head = await read_head(self._store, self._run_id)
        return await EventReader(self._store, head.follows or self._run_id).is_over(self._after.seen)

    async def batches(self, quiet_seconds: float | None = None) -> AsyncGenerator[list[StreamEvent]]:
        """Yield events as they come, until the run ends. A list, which may be empty, comes every `quiet_seconds`."""
        read = partial(through_outage, partial(read_head, self._store, self._run_id))
        head = await read()
        if head.thread and head.status is RunStatus.QUEUED:
            with self._store.followers.follow(self._run_id) as follower:
                # The run's second event settles whether it does its own work, or answers another run's question.
                # A run that the leader has given up on may end with only one event.
                history = partial(through_outage, partial(self._store.history, self._run_id, 1))
                while not (await history() or (await read()).status.ended):
                    yield []
                    await follower.wait(quiet_seconds)
            head = await read()
        batches = self._of_followed(head.follows, quiet_seconds) if head.follows else self.own_batches(quiet_seconds)
        async with aclosing(batches):
            async for events in batches:
                yield events

    async def _of_followed(self, run_id: str, quiet_seconds: float | None) -> AsyncGenerator[list[StreamEvent]]:
        """The stream of a run that answered a question is that of the run which asked, from the answer on."""
        has_begun = self._after != Cursor()
        reader = StreamReader(self._store, run_id, self._after.encode() if has_begun else None)
        async with aclosing(reader.batches(quiet_seconds)) as batches:
            async for events in batches:
                if not has_begun:
                    events = list(dropwhile(lambda event: not self._is_own_answer(event), events))
                    has_begun = bool(events)
                yield events

    def _is_own_answer(self, event: StreamEvent) -> bool:
        return event.type == "user_answered" and event.details["run"] == self._run_id

    async def own_batches(self, quiet_seconds: float | None) -> AsyncGenerator[list[StreamEvent]]:
        """Yield as `batches` does, with fewer reads of the store, for a run that is known to be no answering run."""
        with self._store.followers.follow(self._run_id, text=True) as follower:
            async for events in self._first_batches():
                yield events
            while not self._merge.ended:
                changed, entries = await follower.wait(quiet_seconds)
                if changed is None or changed:
                    async for items in self._merge.catch_up(changed):
                        yield self._events(items)
                else:
                    yield self._events(await self._merge.add(entries))

    async def _first_batches(self) -> AsyncIterator[list[StreamEvent]]:
        if not self._after.resets:
            if self._after != Cursor():
                await self._merge.skip_to(self._after)
                self._sent = self._merge.shown.copy()
            async with aclosing(self._merge.catch_up(None)) as batches:
                items = await anext(batches)
                if (seen := self._skip_seen(items)) is not None:
                    yield self._events(items[seen:])
                    async for items in batches:
                        yield self._events(items)
                    return
        if self._after.checksum or self._after.resets:
            yield await self._reset_all()
        self._merge = Merge(self._store, self._run_id)
        self._sent = ShownText()
        async for items in self._merge.catch_up(None):
            yield self._events(items)

    def _skip_seen(self, items: list[Item]) -> int | None:
        """Return how many of these items the reader already has, or None if its text matches at no point.

        One event can cause several changes, and a child run's events have no place in a cursor.
        """
        seen = 0
        while self._sent.checksum != self._after.checksum:
            if seen == len(items) or not isinstance(change := items[seen].what, TextChange):
                return None
            self._sent.apply(change)
            seen += 1
        return seen

    async def _reset_all(self) -> list[StreamEvent]:
        """Reset every path so far. Each id counts the resets, so a reader that reconnects does not start over."""
        paths: set[str] = set()
        async for items in Merge(self._store, self._run_id).catch_up(None):
            paths.update(item.what.path for item in items if isinstance(item.what, TextChange))
        self._reset_paths = paths
        return [
            _text_event(TextChange(path, ""), Cursor(self._after.seen, resets=0 if count == len(paths) else count))
            for count, path in enumerate(sorted(paths), 1)
            if count > self._after.resets
        ]

    def _events(self, items: list[Item]) -> list[StreamEvent]:
        if len(items) > 1:
            # No cursor can describe text that was left out. So a reader that has reconnected gets all of it.
            items = _joined(_without_discarded(items) if self._after == Cursor() else items)
        events = []
        for item in items:
            if not isinstance(change := item.what, TextChange):
                if item.merged > self._after.seen:
                    events.append(_history_event(change, self._cursor(item)))
                continue
            if self._reset_paths is not None and change.path not in self._reset_paths:
                self._reset_paths.add(change.path)
                events.append(_text_event(TextChange(change.path, ""), self._last_cursor))
            if change.text or self._sent.length(change.path):
                self._sent.apply(change)
                events.append(_text_event(change, self._cursor(item)))
        return events

    def _cursor(self, item: Item) -> Cursor:
        self._last_cursor = Cursor(max(item.merged, self._after.seen), item.merged, item.entry, self._sent.checksum)
        return self._last_cursor


def _text_event(change: TextChange, cursor: Cursor) -> StreamEvent:
    kind = "delta" if change.text else "reset"
    return StreamEvent(to_datetime(time.time()), kind, change.path, {}, change.text, cursor.encode())


def _history_event(stored: dict[str, Any], cursor: Cursor) -> StreamEvent:
    if stored.get("code") in _QUOTING_CODES or stored.get("dropped"):
        withhold(stored)
    at = to_datetime(stored.pop("at"))
    text = stored["question"] if stored["type"] == "user_asked" else ""
    return StreamEvent(at, stored.pop("type"), stored.pop("path", None), stored, text, cursor.encode())


def _without_discarded(items: list[Item]) -> list[Item]:
    """Leave out the changes to a path that come before its last reset."""
    kept = []
    discarded: set[str] = set()
    for item in reversed(items):
        if isinstance(change := item.what, TextChange):
            if change.path in discarded:
                continue
            if not change.text:
                discarded.add(change.path)
        kept.append(item)
    return kept[::-1]


def _joined(items: list[Item]) -> list[Item]:
    """Join the additions to one path that follow each other."""
    joined: list[Item] = []
    for item in items:
        match joined[-1].what if joined else None, item.what:
            case TextChange(path, earlier), TextChange() as change if path == change.path and earlier and change.text:
                joined[-1] = item._replace(what=TextChange(path, earlier + change.text))
            case _:
                joined.append(item)
    return joined
