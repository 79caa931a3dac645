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
from rolemesh_protocol.cache_keys import RunAttribute
from rolemesh_protocol.errors import CallFailed, Code
from rolemesh_protocol.messages.envelope import Envelope
from rolemesh_protocol.messages.waits import Settlement
from rolemesh_protocol.runs.calls import JournalEntry


class Journal:
    def __init__(
        self,
        request: Envelope,
        entries: Iterable[JournalEntry] = (),
        revision: int = 0,
        reads: set[RunAttribute] | None = None,
    ) -> None:
        """`reads` is where the attempt notes what it reads of its run. What the entries depend on is added to it."""
        self.revision = revision
        self._attempt, self._round = request.attempt, request.round or 0
        self._entries = {entry.number: entry for entry in entries}
        self.recorded = list(self._entries.values())
        """The entries of earlier attempts, oldest first."""
        self._bytes = sum(len(entry.encode()) for entry in self.recorded)
        # A failed delegation is never replaced, because a new delegate would not know what the first one wrote.
        self._live = {entry.key: entry for entry in self.recorded if entry.delegate_failed or not self.is_void(entry)}
        self._occurrences: Counter[str] = Counter()
        self._unsaved: dict[int, JournalEntry] = {}
        self._lock = threading.RLock()
        """`ctx.now` and `ctx.uuid` come straight from a sync handler's thread."""
        self.binding = [
            entry
            for entry in self._live.values()
            if (entry.acts or (entry.kind, entry.name) == ("question", "tool")) and not self._past(entry.excused_from)
        ]
        """The recorded writes, delegations and requests for approval. The turns that led to them are kept."""
        self._unreplayed = {entry.key: entry.number for entry in self.binding}
        self.unmatched = {
            entry.key: entry
            for entry in self.binding
            if (entry.kind == "delegation" or entry.may_have_written) and entry.revision == revision
        }
        """Writes and delegations of earlier attempts that this one has not asked for yet."""
        self.reads = set() if reads is None else reads
        for entry in self.recorded:
            self.reads.update(entry.reads, entry.settlement.reads if entry.settlement else ())

    def _past(self, round: int | None) -> bool:
        return round is not None and round <= self._round

    def is_void(self, entry: JournalEntry) -> bool:
        """Whether the call is to be made anew. A delegate that has been run again since is no longer void."""
        if entry.kind == "delegation" and entry.settlement and entry.settlement.round >= (entry.void_from or 0):
            return False
        return self._past(entry.void_from)

    def settlement_of(self, entry: JournalEntry) -> Settlement | None:
        """How the entry's wait ended. A delegate's failure counts only until a person sends the task back."""
        return None if entry.delegate_failed and self.is_void(entry) else entry.settlement

    def holds(self, *request: Any) -> bool:
        """Whether the next occurrence of this request is recorded."""
        digest = jsonvalue.fingerprint(request)
        return f"{digest}:{self._occurrences[digest] + 1}" in self._live

    def key(self, *request: Any) -> str:
        """For the next occurrence of this request."""
        digest = jsonvalue.fingerprint(request)
        with self._lock:
            self._occurrences[digest] += 1
            return f"{digest}:{self._occurrences[digest]}"

    def find(self, key: str) -> JournalEntry | None:
        self.unmatched.pop(key, None)
        self._unreplayed.pop(key, None)
        return self._live.get(key)

    def last_unreplayed(self) -> int:
        """The highest number in `binding` that this attempt has not asked for yet, or 0."""
        return max(self._unreplayed.values(), default=0)

    def of_earlier_drafts(self, kind: str, name: str, request: Any) -> list[JournalEntry]:
        """The same call, as it was made before a reviewer sent the output back."""
        earlier = (entry for entry in self._live.values() if entry.revision < self.revision and entry.kind == kind)
        return [entry for entry in earlier if entry.name == name and entry.request == request]

    def written_for_earlier_draft(self, name: str, arguments: Any) -> JournalEntry | None:
        """A revision repeats no write."""
        same = self.of_earlier_drafts("tool", name, arguments)
        return next((entry for entry in same if entry.may_have_written and entry.done), None)

    def add(self, key: str, kind: str, name: str, request: Any = None, **fields: Any) -> JournalEntry:
        """It takes the place of any earlier entry with this key."""
        if len(self._entries) >= MAX_JOURNAL_ENTRIES or self._bytes > MAX_JOURNAL_BYTES:
            message = (
                f"a task's journal holds {MAX_JOURNAL_ENTRIES:,} calls and {MAX_JOURNAL_BYTES // MIB} MiB. "
                "Split the work with for_each"
            )
            raise CallFailed(Code.TOO_LARGE, message)
        fields |= {"key": key, "kind": kind, "name": name, "request": request, "revision": self.revision}
        with self._lock:
            entry = JournalEntry(
                number=max(self._entries, default=0) + 1, attempt=self._attempt, at=round(time.time(), 3), **fields
            )
            self._entries[entry.number] = self._live[key] = entry
            self.changed(entry)
        return entry

    def changed(self, entry: JournalEntry) -> None:
        with self._lock:
            self._unsaved[entry.number] = entry

    def take_unsaved(self) -> list[tuple[int, bytes]]:
        with self._lock:
            for entry in self._unsaved.values():
                entry.reads = tuple(sorted(self.reads))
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

    def acting(self) -> list[JournalEntry]:
        """The calls, of this attempt too, that have changed something outside or may have."""
        return [entry for entry in self._live.values() if entry.acts and (entry.returned or not entry.error)]

    def handler_failed(self, *, on_output: bool, last_write: int) -> None:
        """Whether it failed on what a model said is known only when it fails again with nothing new to go on.

        What led up to a write is always kept, so that the write is matched.
        """
        if not on_output and len(self._entries) > len(self.recorded):
            return
        for entry in sorted(self._live.values(), key=lambda entry: -entry.number):
            if entry.revision < self.revision:
                return
            if entry.kind == "model" or entry.error or entry.delegate_failed:
                self._void(entry, now=not entry.acts)
            if entry.number <= last_write:
                return

    def _void(self, entry: JournalEntry, *, now: bool) -> None:
        entry.void_from = self._round + (not now)
        self.changed(entry)
