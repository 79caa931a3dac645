"""The journal records a task's calls, so that a later attempt replays them instead of paying or acting again.

A call's key is a digest of its request, plus a count of how often that request has occurred. Its position is not used,
because `asyncio.gather` would change it.
"""

import asyncio
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from rolemesh_protocol import jsonvalue
from rolemesh_protocol.bounds import MAX_JOURNAL_BYTES, MAX_JOURNAL_ENTRIES, MIB
from rolemesh_protocol.cache_keys import RunAttribute
from rolemesh_protocol.errors import CallFailed, Code
from rolemesh_protocol.messages.envelope import Envelope
from rolemesh_protocol.messages.waits import Settlement
from rolemesh_protocol.runs.calls import AttemptStore, EntriesLost, JournalEntry, Receipt

ENCLOSING_TOOL: ContextVar[str | None] = ContextVar("enclosing_tool", default=None)
"""The key of the tool call that the current code runs in. An agent's tool may make calls, such as to another agent."""


class ReplayedOnRetry(CallFailed):
    """The calls behind this failure would only fail again, so a retry replays them. A redrive makes them again."""


def caused_by(failure: CallFailed, *entries: JournalEntry) -> CallFailed:
    """Attach the entries that caused a failure. If it fails the attempt, those calls are made again, not replayed."""
    failure.entries = tuple(entry.number for entry in entries)
    return failure


def newest_first(entries: Iterable[JournalEntry]) -> list[JournalEntry]:
    return sorted(entries, key=lambda entry: -entry.number)


def _digest(request: tuple[Any, ...]) -> str:
    """Each tool call counts its own calls, because they are not made again once the tool's result is recorded."""
    tool = ENCLOSING_TOOL.get()
    return jsonvalue.fingerprint([tool, request] if tool else request)


class Journal:
    """A journal holds one task's entries during one attempt, and saves the changed ones to the store."""

    def __init__(
        self,
        request: Envelope,
        store: AttemptStore,
        recorded: list[JournalEntry],
        revision: int,
        reads: set[RunAttribute],
    ) -> None:
        """`reads` collects the run's attributes that the attempt reads. Those of the recorded entries are added."""
        self._request = request
        self._store = store
        self._round = request.round or 0
        self.revision = revision
        self.recorded = recorded
        """The entries of earlier attempts, oldest first."""
        self._entries = {entry.number: entry for entry in recorded}
        self._last_number = recorded[-1].number if recorded else 0
        self._last_before_resume = self._last_number
        self._bytes = sum(len(entry.encode()) for entry in recorded)
        # A failed delegation is never replaced, because a new delegate would not know what the first one wrote.
        self._live = {entry.key: entry for entry in recorded if entry.delegate_failed or not self.is_void(entry)}
        self._earlier_revisions = [entry for entry in self._live.values() if entry.revision < revision]
        self._occurrences: Counter[str] = Counter()
        self._unsaved: dict[int, JournalEntry] = {}
        self._delegates_wrote: dict[str, bool] = {}
        self._saving = asyncio.Lock()
        self._lock = threading.RLock()
        """`ctx.now` and `ctx.uuid` use the journal directly from a sync handler's thread."""
        self.must_replay = [
            entry
            for entry in self._live.values()
            if (entry.acts or (entry.kind == "question" and entry.name in ("tool", "user")))
            and not self._reached(entry.excused_from)
        ]
        """The recorded writes, delegations and requests for approval. The turns that led to them must be replayed."""
        self._unreplayed = {entry.key: entry.number for entry in self.must_replay}
        self.unmatched = {
            entry.key: entry
            for entry in self.must_replay
            if (entry.kind == "delegation" or entry.may_have_written) and entry.revision == revision
        }
        """The writes and delegations of earlier attempts that this attempt has not asked for yet."""
        self._to_match = dict(self.unmatched)
        self._made_within: defaultdict[str, list[JournalEntry]] = defaultdict(list)
        """By the key of a tool call: the entries of `must_replay` that the tool made, at any depth."""
        for entry in self.must_replay:
            for tool in self.enclosing(entry):
                self._made_within[tool.key].append(entry)
        self._rejected: defaultdict[str, list[JournalEntry]] = defaultdict(list)
        for entry in recorded:
            if entry.sent and entry.rejected_in == self._round:
                self._rejected[entry.sent].append(entry)
        self.voided: list[JournalEntry] = []
        """The entries that this attempt's failure has made void for the retry."""
        self.failure_for_bad_output: Callable[[], CallFailed] | None = None
        """A role whose output comes from calls other than a model's sets this, to name those calls."""
        self._reads = reads
        for entry in recorded:
            reads.update(entry.reads, entry.settlement.reads if entry.settlement else ())

    def resume(self, settlements: Mapping[int, Settlement]) -> None:
        """Add how these waits ended, by the numbers of their entries, before a warm handler goes on."""
        self._last_before_resume = self._last_number
        for number, settlement in settlements.items():
            entry = self._entries[number]
            entry.settlement = settlement
            self._reads.update(settlement.reads)
            self._delegates_wrote.pop(entry.delegate_key or "", None)

    def _reached(self, round: int | None) -> bool:
        return round is not None and round <= self._round

    def is_new(self, entry: JournalEntry) -> bool:
        """Whether this attempt made the call, instead of replaying it."""
        return not self.recorded or entry.number > self.recorded[-1].number

    def is_void(self, entry: JournalEntry) -> bool:
        """Whether the call must be made again. A delegation stops being void once its delegate has run again."""
        if entry.kind == "delegation" and entry.settlement and entry.settlement.round >= (entry.void_from or 0):
            return False
        return self._reached(entry.void_from)

    def settlement_of(self, entry: JournalEntry) -> Settlement | None:
        """How the entry's wait ended. A delegate's failure counts only until a person redrives the task."""
        return None if entry.delegate_failed and self.is_void(entry) else entry.settlement

    def holds(self, *request: Any) -> bool:
        """Whether the next occurrence of this request is recorded."""
        digest = _digest(request)
        return f"{digest}:{self._occurrences[digest] + 1}" in self._live

    def next_key(self, *request: Any) -> str:
        """Count one more occurrence of this request, and return its key."""
        digest = _digest(request)
        with self._lock:
            self._occurrences[digest] += 1
            return f"{digest}:{self._occurrences[digest]}"

    def find(self, key: str) -> JournalEntry | None:
        """Return the entry with this key, and mark it as replayed. That includes the calls that a tool made."""
        for replayed in (key, *(entry.key for entry in self._made_within.get(key, ()))):
            self.unmatched.pop(replayed, None)
            self._unreplayed.pop(replayed, None)
        return self._live.get(key)

    def has(self, key: str) -> bool:
        return key in self._live

    def enclosing(self, entry: JournalEntry) -> Iterator[JournalEntry]:
        """The tool calls inside which this call was made, the innermost first."""
        while entry.within and (tool := self._live.get(entry.within)):
            yield tool
            entry = tool

    def enter_tool(self, key: str) -> None:
        """Note that the current asyncio task runs this tool call. A tool that runs again must replay its own writes."""
        ENCLOSING_TOOL.set(key)
        for entry in self._made_within.get(key, ()):
            self._unreplayed[entry.key] = entry.number
            if entry.key in self._to_match:
                self.unmatched[entry.key] = entry

    def last_unreplayed(self) -> int:
        """The highest number in `must_replay` that this attempt has not asked for yet, or 0."""
        return max(self._unreplayed.values(), default=0)

    def of_earlier_revisions(self, kind: str, name: str, request: Any) -> list[JournalEntry]:
        """The entries of the same call from before a reviewer sent the output back."""
        earlier = (entry for entry in self._earlier_revisions if entry.kind == kind and self._live[entry.key] is entry)
        return [entry for entry in earlier if entry.name == name and entry.asks_for(request)]

    def add(self, key: str, kind: str, name: str, request: Any = None, **fields: Any) -> JournalEntry:
        """Add an entry, which replaces any earlier entry with this key. The next `save` stores it."""
        if len(self._entries) >= MAX_JOURNAL_ENTRIES or self._bytes > MAX_JOURNAL_BYTES:
            size = f"{MAX_JOURNAL_ENTRIES:,} calls and {MAX_JOURNAL_BYTES // MIB} MiB"
            raise CallFailed(Code.TOO_LARGE, f"a task's journal holds {size}. Split the work with for_each")
        fields |= {"key": key, "kind": kind, "name": name, "request": request, "revision": self.revision}
        fields["within"] = ENCLOSING_TOOL.get()
        with self._lock:
            self._last_number = number = self._last_number + 1
            entry = JournalEntry(number=number, attempt=self._request.attempt, at=round(time.time(), 3), **fields)
            self._entries[number] = self._live[key] = entry
            self.mark_changed(entry)
        return entry

    def add_checkpoint(self, key: str, name: str, result: Any) -> JournalEntry:
        return self.add(key, "checkpoint", name, done=True, result=result)

    def mark_changed(self, entry: JournalEntry) -> None:
        with self._lock:
            self._unsaved[entry.number] = entry

    async def save(self, receipt: Receipt | None = None) -> None:
        """Store the changed entries and settle the receipt, in one step. Raises LeaseLost."""
        async with self._saving:
            if (encoded := self.take_unsaved()) or receipt:
                try:
                    await self._store.write(encoded, receipt)
                except EntriesLost:
                    with self._lock:
                        self._unsaved |= self._entries
                    self._bytes = 0
                    await self._store.write(self.take_unsaved())

    @property
    def is_saving(self) -> bool:
        return self._saving.locked()

    def take_unsaved(self) -> list[tuple[int, bytes]]:
        """Encode the changed entries. The caller has to store them."""
        with self._lock:
            for entry in self._unsaved.values():
                entry.reads = tuple(sorted(self._reads))
            encoded = [(number, entry.encode()) for number, entry in self._unsaved.items()]
            self._unsaved.clear()
        self._bytes += sum(len(data) for _, data in encoded)
        return encoded

    async def wrote(self, entry: JournalEntry) -> bool:
        """Whether the call made a write. A delegation did if its delegate did, at any depth."""
        if entry.kind != "delegation":
            return entry.may_have_written
        if entry.delegate_key is None or (entry.settlement and entry.settlement.emitted):
            return entry.acts  # An entry of release 0.1.0 does not name its delegate's journal.
        if entry.delegate_key not in self._delegates_wrote:
            inner = await self._store.journal(entry.delegate_key)
            self._delegates_wrote[entry.delegate_key] = any([await self.wrote(each) for each in inner])
        return self._delegates_wrote[entry.delegate_key]

    async def last_write_among(self, entries: Iterable[JournalEntry]) -> int:
        """The highest number among these entries, or 0. A delegate that failed without a write does not count."""
        for entry in newest_first(entries):
            if not entry.delegate_failed or await self.wrote(entry):
                return entry.number
        return 0

    def excuse_unmatched(self) -> None:
        """Let the task go on without its unmatched writes once a person has redriven it."""
        for entry in self.unmatched.values():
            entry.excused_from = self._round + 1
            self.mark_changed(entry)

    def reject(self, entry: JournalEntry) -> None:
        """Note that a model's reply was not accepted. The note holds until a person redrives or resumes the task."""
        if entry.sent and entry.rejected_in != self._round:
            entry.rejected_in = self._round
            self._rejected[entry.sent].append(entry)
            self.mark_changed(entry)

    def rejected_replies(self, sent: str) -> list[JournalEntry]:
        """The rejected replies to the model request with this digest."""
        return self._rejected.get(sent, [])

    def void_causes_of(self, failure: CallFailed) -> None:
        """Have the calls behind a failure made again: by the retry if there is one, or else after a redrive."""
        now = failure.retryable and not isinstance(failure, ReplayedOnRetry)
        for number in failure.entries:
            self._void(self._entries[number], now=now)

    async def void_since_last_write(self, *, bad_output: bool) -> None:
        """After the handler has failed, have its model calls and failed calls made again, back to the last write.

        Unless its output was refused, a model's reply is suspected only when the handler fails without any new call.
        The calls that led to a write are always kept, so that the next attempt asks for the same write.
        """
        if bad_output and self.failure_for_bad_output:
            self.void_causes_of(self.failure_for_bad_output())
        acted = [entry for entry in self._live.values() if entry.acts and (entry.returned or not entry.error)]
        last_write = await self.last_write_among(acted)
        if not bad_output and self._last_number > self._last_before_resume:
            return
        for entry in newest_first(self._live.values()):
            if entry.revision < self.revision:
                return
            if entry.kind == "model" or entry.error or entry.delegate_failed:
                self._void(entry, now=not entry.acts)
            if entry.number <= last_write:
                return

    def _void(self, entry: JournalEntry, *, now: bool) -> None:
        entry.void_from = self._round if now else self._round + 1
        self.mark_changed(entry)
        if now:
            self.voided.append(entry)
            self.reject(entry)
        if entry.kind == "tool":  # It may have failed because a call of its own did.
            for inner in [each for each in self._live.values() if each.within == entry.key and each.error]:
                self._void(inner, now=now and not inner.acts)
