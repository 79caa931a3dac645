"""The events that the leader has read and has yet to handle.

News of runs that are under way comes first, and then new runs by priority. So a large submission holds up neither.
"""

from collections import defaultdict, deque
from collections.abc import Iterator

from rolemesh_broker.store.connection import Connection
from rolemesh_broker.store.leader.commit import Commit
from rolemesh_broker.store.leader.inbox import Inbox, InboxEntry
from rolemesh_orchestrator.service.inbox.router import runs_of
from rolemesh_protocol.errors import InvalidInput
from rolemesh_protocol.inbox.events import InboxEvent, Started, UsageReported, decode_event

_LINGER_SECONDS = 0.003
"""No work waits for a claim or a charge to be committed, so these give an answer this long to share their commit."""

_Read = tuple[InboxEntry, InboxEvent | InvalidInput | None]
"""A parcel is decoded only when its turn comes."""


class InboxBuffer:
    def __init__(self, connection: Connection) -> None:
        self._inbox = Inbox(connection)
        self._streams: dict[str, deque[_Read]] = {stream: deque() for stream in connection.keys.inbox_streams}
        self._news = self._streams[connection.keys.inbox]
        self._unfinished: dict[str, int] = dict.fromkeys(self._streams, 0)
        """For each stream, how many events have been taken and not yet handled."""
        self._last_taken: dict[str, str] = {}
        self._handled: defaultdict[str, list[str]] = defaultdict(list)
        self.newest = 0.0
        """The time of the latest event so far."""

    def close(self) -> None:
        self._inbox.close()

    @property
    def has_news(self) -> bool:
        return bool(self._news)

    @property
    def caught_up(self) -> bool:
        """Whether all news of the runs that are under way has been handled."""
        return self._inbox.caught_up and not self._news

    def first_at_hand(self) -> float:
        """The time of the oldest news that has been read and not taken."""
        return self._news[0][0].at if self._news else float("inf")

    def first_unread(self) -> float:
        return self._inbox.first_unread()

    def at_hand(self) -> bool:
        """Whether there is something to handle without waiting for the store."""
        return any(self._streams.values()) or self._inbox.answered()

    def ask(self) -> None:
        """Let the store look for more in the meantime."""
        if not self._news:
            self._inbox.ask({stream for stream, events in self._streams.items() if events})

    def fill(self, timeout: float) -> None:
        if self._news:
            return
        self._read(timeout)
        can_wait = self._news and all(type(event) in (Started, UsageReported) for _, event in self._news)
        if can_wait and self._inbox.caught_up and sum(map(len, self._streams.values())) == len(self._news):
            self._inbox.ask(())
            self._read(min(timeout, _LINGER_SECONDS))

    def _read(self, timeout: float) -> None:
        self.ask()
        for stream, entries in self._inbox.read(timeout).items():
            self._streams[stream].extend(
                (each, None if each.large_body_id else _decode(each, each.body)) for each in entries
            )
            self.newest = max(self.newest, entries[-1].at)

    def take(self) -> Iterator[tuple[str, InboxEntry, InboxEvent | InvalidInput | None]]:
        """Each event with its stream and entry. One that is yielded is taken, and stays stored until it is `handled`.

        A parcel that says whose it is comes as None, to be opened when that run's turn comes.
        """
        for stream, events in self._streams.items():
            while events:
                entry, event = events.popleft()
                self._unfinished[stream] += 1
                self._last_taken[stream] = entry.position
                yield stream, entry, event if event or entry.offer or entry.run_id else self.open(entry)

    def body(self, entry: InboxEntry) -> bytes:
        return self._inbox.body(entry)

    def open(self, entry: InboxEntry) -> InboxEvent | InvalidInput:
        return _decode(entry, self.body(entry))

    def handled(self, stream: str, entry: InboxEntry, commit: Commit) -> None:
        self._unfinished[stream] -= 1
        self._handled[stream].append(entry.position)
        if entry.large_body_id:
            commit.delete_large_body(entry.large_body_id)

    def save(self, commit: Commit) -> None:
        for stream, positions in self._handled.items():
            if self._unfinished[stream]:
                commit.consume(stream, positions)
            else:
                commit.consume_through(stream, self._last_taken[stream])
        self._handled.clear()

    def runs(self) -> Iterator[str]:
        """The runs that the next events are for."""
        for events in self._streams.values():
            for entry, event in events:
                yield from runs_of(entry, event)


def _decode(entry: InboxEntry, body: bytes) -> InboxEvent | InvalidInput:
    try:
        return decode_event(entry.kind, body)
    except InvalidInput as error:
        return error
