"""This module wakes those who follow a run, when it has new history events or new streamed text."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, Self

from rolemesh_broker.store.keys import Keys
from rolemesh_broker.store.subscription import Subscription
from rolemesh_protocol import ids
from rolemesh_protocol.bounds import KIB
from rolemesh_protocol.errors import Unavailable
from rolemesh_protocol.runs.text_updates import TextUpdate

_MAX_WAITING_BYTES = 64 * KIB

EntryId = tuple[int, int]
"""The id of a text log's entry: the milliseconds on the store's clock, and a number within that millisecond."""


class TextEntry(NamedTuple):
    """This is one entry of a run's text log."""

    id: EntryId
    events_before: int
    """How many history events the task's own run had when the entry was added."""
    update: TextUpdate

    @classmethod
    def decode(cls, id: bytes, entry: bytes) -> Self:
        milliseconds, _, number = id.partition(b"-")
        events_before, _, update = entry.partition(b" ")
        return cls((int(milliseconds), int(number)), int(events_before), TextUpdate.decode(update))


class Progress(NamedTuple):
    """This is what is new for a follower of one run. The fields were read from the store in this order."""

    has_ended: bool
    events: list[dict[str, Any]]
    entries: list[TextEntry]


class Follower:
    """A follower collects what has happened to a submitted run and its children while its reader was busy.

    It keeps only a little text. A reader that is too slow is told to read the text log instead.
    """

    def __init__(self) -> None:
        self._changed: set[str] = set()
        self._entries: list[TextEntry] = []
        self._bytes = 0
        self._missed = False
        self._stopped = False
        self._woken = asyncio.Event()

    async def wait(self, timeout: float | None = None) -> tuple[set[str] | None, list[TextEntry]]:
        """Return the runs that have new history events, and the new entries of the text log.

        None in place of the runs means that anything may have changed. After the timeout, both are empty.
        """
        timer = asyncio.get_running_loop().call_later(timeout, self._woken.set) if timeout else None
        try:
            await self._woken.wait()
        finally:
            if timer:
                timer.cancel()
        if self._stopped:
            raise Unavailable("the client was closed")
        changes = (None, []) if self._missed else (self._changed, self._entries)
        self._woken.clear()
        self._changed = set()
        self._entries = []
        self._bytes = 0
        self._missed = False
        return changes

    def on_changed(self, run_id: str) -> None:
        self._changed.add(run_id)
        self._woken.set()

    def on_entry(self, entry: TextEntry, size: int) -> None:
        self._bytes += size
        if self._bytes > _MAX_WAITING_BYTES:
            self.on_missed()
        else:
            self._entries.append(entry)
            self._woken.set()

    def on_missed(self) -> None:
        self._missed = True
        self._woken.set()

    def stop(self) -> None:
        self._stopped = True
        self._woken.set()


class Followers:
    """These are all of one client's followers. They share its subscription, so an idle one costs nothing."""

    def __init__(self, subscription: Subscription, keys: Keys) -> None:
        self._subscription = subscription
        self._keys = keys
        self._of_events: dict[str, set[Follower]] = {}
        self._of_text: dict[str, set[Follower]] = {}
        self._stopped_for_good = False

    @contextmanager
    def follow(self, run_id: str, *, text: bool = False) -> Iterator[Follower]:
        """Read the store inside this block, and again whenever the follower says so. Then nothing is missed."""
        root = ids.root_of(run_id)
        follower = Follower()
        if self._stopped_for_good:
            follower.stop()
        self._of_events.setdefault(root, set()).add(follower)
        self._subscription.add(self._keys.changed, self._on_changed)
        if text:
            self._of_text.setdefault(root, set()).add(follower)
            self._subscription.add(self._keys.text + root, partial(self._on_entry, root))
        try:
            yield follower
        finally:
            _discard(self._of_events, root, follower)
            _discard(self._of_text, root, follower)
            if not self._of_events:
                self._subscription.remove(self._keys.changed)
            if root not in self._of_text:
                self._subscription.remove(self._keys.text + root)

    def stop(self, *, for_good: bool = False) -> None:
        """Make every follower's `wait` raise Unavailable. With `for_good`, that holds for later followers too."""
        self._stopped_for_good |= for_good
        for follower in set[Follower]().union(*self._of_events.values()):
            follower.stop()

    def _on_changed(self, message: bytes | None) -> None:
        if message is None:
            for follower in set[Follower]().union(*self._of_events.values()):
                follower.on_missed()
            return
        for run_id in message.decode().split("\n"):
            for follower in self._of_events.get(ids.root_of(run_id), ()):
                follower.on_changed(run_id)

    def _on_entry(self, root: str, message: bytes | None) -> None:
        if message is None:
            for follower in self._of_text[root]:
                follower.on_missed()
            return
        entry = TextEntry.decode(*message.split(b" ", 1))
        for follower in self._of_text[root]:
            follower.on_entry(entry, len(message))


def _discard(followers: dict[str, set[Follower]], root: str, follower: Follower) -> None:
    if root in followers:
        followers[root].discard(follower)
        if not followers[root]:
            del followers[root]
