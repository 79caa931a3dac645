"""A task's recorded calls. A later attempt replays them instead of paying or acting again.

A call is known by a digest of its request and its occurrence, not by its position, which `asyncio.gather` would change.
"""

import threading
import time
from collections import Counter
from collections.abc import Iterable
from typing import Any

from rolemesh_protocol import jsonvalue
from rolemesh_protocol.bounds import MAX_JOURNAL_BYTES, MAX_JOURNAL_ENTRIES, MIB
from rolemesh_protocol.errors import CallFailed, Code
from rolemesh_protocol.messages.calls import Entry
from rolemesh_protocol.messages.envelope import Envelope


class Journal:
    def __init__(self, request: Envelope, entries: Iterable[Entry] = (), revision: int = 0) -> None:
        self._revision = revision
        self._attempt, self._round = request.attempt, request.round or 0
        self._entries = {entry.number: entry for entry in entries}
        self._recorded = len(self._entries)
        self._bytes = sum(len(entry.encode()) for entry in self._entries.values())
        self._live = {entry.key: entry for entry in self._entries.values() if not self._past(entry.void_from)}
        self._occurrences: Counter[str] = Counter()
        self._unsaved: dict[int, Entry] = {}
        self._lock = threading.RLock()
        """`ctx.now` and `ctx.uuid` come straight from a sync handler's thread."""
        self.unmatched = {
            key: entry
            for key, entry in self._live.items()
            if entry.acts and entry.kind == "tool" and not entry.error and not self._past(entry.excused_from)
            if entry.revision == revision
        }
        """Writes of earlier attempts that this one has not asked for yet."""

    def _past(self, round: int | None) -> bool:
        return round is not None and round <= self._round

    def key(self, *request: Any) -> str:
        """For the next occurrence of this request."""
        digest = jsonvalue.fingerprint(request)
        with self._lock:
            self._occurrences[digest] += 1
            return f"{digest}:{self._occurrences[digest]}"

    def find(self, key: str) -> Entry | None:
        self.unmatched.pop(key, None)
        return self._live.get(key)

    def written_for_earlier_draft(self, name: str, arguments: Any) -> Entry | None:
        """A revision repeats no write."""
        earlier = (entry for entry in self._live.values() if entry.revision < self._revision and entry.kind == "tool")
        same = (entry for entry in earlier if entry.name == name and entry.request == arguments)
        return next((entry for entry in same if entry.acts and entry.done and not entry.error), None)

    def add(self, key: str, kind: str, name: str, request: Any = None, **fields: Any) -> Entry:
        """It takes the place of any earlier entry with this key."""
        if len(self._entries) >= MAX_JOURNAL_ENTRIES or self._bytes > MAX_JOURNAL_BYTES:
            message = (
                f"a task's journal holds {MAX_JOURNAL_ENTRIES:,} calls and {MAX_JOURNAL_BYTES // MIB} MiB. "
                "Split the work with for_each"
            )
            raise CallFailed(Code.TOO_LARGE, message)
        fields |= {"key": key, "kind": kind, "name": name, "request": request, "revision": self._revision}
        with self._lock:
            entry = Entry(
                number=max(self._entries, default=0) + 1, attempt=self._attempt, at=round(time.time(), 3), **fields
            )
            self._entries[entry.number] = self._live[key] = entry
            self.changed(entry)
        return entry

    def changed(self, entry: Entry) -> None:
        with self._lock:
            self._unsaved[entry.number] = entry

    def take_unsaved(self) -> list[tuple[int, bytes]]:
        with self._lock:
            taken = [(number, entry.encode()) for number, entry in self._unsaved.items()]
            self._unsaved.clear()
        self._bytes += sum(len(data) for _, data in taken)
        return taken

    def excuse_unmatched(self) -> None:
        for entry in self.unmatched.values():
            entry.excused_from = self._round + 1
            self.changed(entry)

    def failed_on(self, failure: CallFailed) -> None:
        """The calls that an attempt failed on are made anew: by its retry, or else once a person redrives it."""
        for number in failure.entries:
            self._void(self._entries[number], now=failure.retryable)

    def handler_failed(self, *, on_output: bool) -> None:
        """Whether it failed on what a model said is known only when it fails again with nothing new to go on.

        What led up to a write is always kept, so that the write is matched.
        """
        if not on_output and len(self._entries) > self._recorded:
            return
        for entry in sorted(self._live.values(), key=lambda entry: -entry.number):
            if entry.revision < self._revision:
                return
            if entry.acts and not (entry.error or (entry.settlement and entry.settlement.error)):
                return
            if entry.kind == "model" or entry.error:
                self._void(entry, now=not entry.acts)

    def _void(self, entry: Entry, *, now: bool) -> None:
        entry.void_from = self._round + (not now)
        self.changed(entry)
