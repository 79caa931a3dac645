"""The inbox buffer holds the events that the leader has read from the store and has yet to handle.

The main stream has the events of running work, and comes first. New runs wait in streams of their own, which are read
to their ends. So a large submission delays no running work, no run of higher priority and no other tenant.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from math import inf
from time import monotonic
from typing import NamedTuple

from rolemesh_broker.store.connection import Connection
from rolemesh_broker.store.leader.commit import Commit
from rolemesh_broker.store.leader.inbox import Inbox, InboxEntry
from rolemesh_orchestrator.service.dispatch.shares import Shares
from rolemesh_orchestrator.service.inbox.new_runs import NewRunQueue
from rolemesh_protocol import ids
from rolemesh_protocol.errors import InvalidInput
from rolemesh_protocol.inbox import events
from rolemesh_protocol.inbox.events import InboxEvent, decode_event

_LINGER_SECONDS: dict[type, float] = {events.Started: 0.003, events.UsageReported: 0.025}
"""No work waits for the commit of a claim or a charge, so these events wait this long to share one with others."""
_READ_AHEAD_SECONDS = 0.025
_NEXT_RUNS = 50


class BufferedEvent(NamedTuple):
    """A buffered event is an inbox entry together with its decoded body."""

    entry: InboxEntry
    event: InboxEvent | InvalidInput | None
    """This is the error for an invalid message, and None for a large body that has not been fetched yet."""

    def run_ids(self) -> tuple[str, ...]:
        """Return the runs that must be loaded to handle the event. The event's own run comes first."""
        match event := self.event:
            case events.Started() | events.Replied() | events.Returned() | events.Lost():
                return (ids.run_of(ids.task_of(event.offer)),)
            case events.Submitted():
                return (event.run_id, ids.root_of(event.run_id)) if ids.parent_of(event.run_id) else (event.run_id,)
            case events.Cancel() | events.Resume() | events.Signal() | events.UserAsked() | events.HandOver():
                return (event.run_id,)
            case events.FirstInThread():
                askers = [ids.run_of(approval) for approval, _ in event.questions]
                return tuple(dict.fromkeys((event.run_id, *askers, *map(ids.root_of, askers))))
            case events.SkipTime():
                return event.run_ids
            case events.UsageReported():
                return (ids.run_of(event.task), event.near_budget) if event.near_budget else (ids.run_of(event.task),)
            case events.ChildEnded() | events.ChildWaiting():
                return (event.parent.run_id,)
            case events.Decide():
                return (ids.run_of(event.approval),)
            case events.Discard():
                return tuple(filter(None, dict.fromkeys(map(ids.run_of, event.letters))))
            case None if run_id := self.entry.run_id or ids.run_of(ids.task_of(self.entry.offer)):
                return (run_id,)
        return ()


class InboxBuffer:
    """The inbox buffer reads ahead in the inbox streams, and removes each event from the store once it is handled."""

    def __init__(self, connection: Connection, shares: Shares) -> None:
        self.inbox = Inbox(connection)
        self._main_stream = connection.keys.inbox
        self._main: deque[BufferedEvent] = deque()
        self._new_runs = NewRunQueue(shares)
        self._next_runs: deque[BufferedEvent] = deque()
        """The new runs whose turns come next. They are known beforehand, so that they can be loaded together."""
        self._unfinished = 0
        """The number of the main stream's events that have been taken and not yet handled."""
        self._last_taken = ""
        self._handled: defaultdict[str, list[str]] = defaultdict(list)
        self.newest = 0.0
        """The time of the latest event that has been read."""
        self.holds_new_runs = False
        """While this is set, new runs stay in the buffer, and do not count as events that can be handled."""

    def _has_new_runs(self) -> bool:
        return not self.holds_new_runs and bool(self._next_runs or self._new_runs)

    def has_main_events(self) -> bool:
        return bool(self._main)

    def is_caught_up(self) -> bool:
        """Return whether every event of the main stream has been read and taken."""
        return self.inbox.caught_up and not self._main

    def oldest_main_event_at(self) -> float:
        return self._main[0].entry.at if self._main else inf

    def has_events(self) -> bool:
        """Return whether an event can be handled without waiting for the store."""
        return bool(self._main) or self._has_new_runs() or self.inbox.answered()

    def read_ahead(self) -> None:
        """Start a read if the main stream's buffer is empty, and do not wait for it."""
        if not self._main:
            self.inbox.ask(block=not self._has_new_runs())

    def fill(self, timeout: float) -> None:
        """Wait up to `timeout` for more events, unless the main stream still has some in the buffer."""
        if self._main:
            return
        deadline = monotonic() + timeout
        self.read_ahead()
        self._read(timeout)
        read_at = monotonic()
        while self.inbox.has_unread_runs and self._has_new_runs() and monotonic() < read_at + _READ_AHEAD_SECONDS:
            self.inbox.ask(block=False, main=False)
            self._read(0)
        while self._main and self.inbox.caught_up and not self._has_new_runs():
            linger = min(_LINGER_SECONDS.get(type(each.event), 0) for each in self._main)
            if (left := min(deadline, read_at + linger) - monotonic()) <= 0:
                return
            self.inbox.ask(block=True)
            self._read(left)

    def _read(self, timeout: float) -> None:
        for stream, entries in self.inbox.read(timeout).items():
            if stream == self._main_stream:
                self._main += map(_buffered, entries)
            else:
                for entry in entries:
                    self._new_runs.add(entry)
            self.newest = max(self.newest, entries[-1].at)

    def take(self) -> Iterator[BufferedEvent]:
        """Remove events from the buffer one at a time. Each stays in the store until `mark_handled` is called.

        A large body is left unfetched if its entry names its run, so that the fetch counts against that run's slice.
        """
        while self._main:
            taken = self._main.popleft()
            self._unfinished += 1
            self._last_taken = taken.entry.position
            if not (taken.event or taken.entry.offer or taken.entry.run_id):
                taken = taken._replace(event=self.fetch(taken.entry))
            yield taken
        while self._has_new_runs():
            if not self._next_runs:
                self._next_runs += map(_buffered, self._new_runs.take(_NEXT_RUNS))
            yield self._next_runs.popleft()

    def fetch(self, entry: InboxEntry) -> InboxEvent | InvalidInput:
        return _decode(entry, self.inbox.body(entry))

    def mark_handled(self, taken: BufferedEvent, commit: Commit) -> None:
        self._unfinished -= not taken.entry.is_new_run
        self._handled[taken.entry.stream].append(taken.entry.position)
        if taken.entry.large_body_id:
            commit.delete_large_body(taken.entry.large_body_id)

    def save(self, commit: Commit) -> None:
        for stream, positions in self._handled.items():
            if self._unfinished or stream != self._main_stream:
                commit.consume(stream, positions)
            else:
                commit.consume_through(stream, self._last_taken)
        self._handled.clear()

    def upcoming_runs(self) -> Iterator[str]:
        for buffered in (self._main, () if self.holds_new_runs else self._next_runs):
            for each in buffered:
                yield from each.run_ids()


def _buffered(entry: InboxEntry) -> BufferedEvent:
    return BufferedEvent(entry, None if entry.large_body_id else _decode(entry, entry.body))


def _decode(entry: InboxEntry, body: bytes) -> InboxEvent | InvalidInput:
    try:
        return decode_event(entry.kind, body)
    except InvalidInput as error:
        return error
