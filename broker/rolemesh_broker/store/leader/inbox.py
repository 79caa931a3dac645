"""Read the orchestrator's inbox, each of its streams in order."""

import math
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from rolemesh_broker.store.connection import Connection, translate_redis_errors

_BATCH = 1000
_BLOCK_MS = 1000
_SILENT_SECONDS = 10


@dataclass(slots=True)
class InboxEntry:
    position: str
    at: float
    kind: str
    body: bytes
    large_body_id: bytes | None
    """Where a large body is, instead."""
    arrival: bool
    """It is from a stream of new runs."""
    offer: str = ""
    run_id: str = ""
    """A parcel may name the offer that it answers, or the run that it is for."""


class Inbox:
    """Redis ends a blocking read up to 100 ms late, so one read stays open and the waiting is timed here."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._positions = dict.fromkeys(connection.keys.inbox_streams, "0-0")
        self.caught_up = False
        """Whether the last read found all events that there were, arrivals aside."""
        self._blocking = False
        self._waited: float | None = None
        """None unless a read is open."""
        with translate_redis_errors(connection.url):
            self._socket: Any = connection.redis.connection_pool.get_connection()

    def ask(self, without: Container[str]) -> None:
        """Open a read of all streams but these, unless one is open. Only a read of all waits for entries."""
        if self._waited is None:
            wanted = {stream: position for stream, position in self._positions.items() if stream not in without}
            self._blocking, self._waited = self.caught_up and len(wanted) == len(self._positions), 0
            block = ("BLOCK", _BLOCK_MS) if self._blocking else ()
            with translate_redis_errors(self._connection.url):
                self._socket.send_command("XREAD", "COUNT", _BATCH, *block, "STREAMS", *wanted, *wanted.values())

    def answered(self) -> bool:
        with translate_redis_errors(self._connection.url):
            return self._waited is not None and bool(self._socket.can_read(timeout=0))

    def read(self, timeout: float) -> dict[str, list[InboxEntry]]:
        """What the open read has found, by stream."""
        with translate_redis_errors(self._connection.url):
            if self._blocking and not self._socket.can_read(timeout=timeout):
                self._waited = (self._waited or 0) + timeout
                if self._waited > _SILENT_SECONDS:
                    raise TimeoutError("no answer to a read of the inbox")
                return {}
            answer = self._socket.read_response()
        news, streams = self._connection.keys.inbox, {name.decode(): entries for name, entries in answer or ()}
        found = {name: [_entry(at, words, name != news) for at, words in each] for name, each in streams.items()}
        self._positions |= {stream: entries[-1].position for stream, entries in found.items()}
        self.caught_up, self._waited = len(found.get(news, ())) < _BATCH, None
        return found

    def first_unread(self) -> float:
        """The time of the oldest event that `read` has yet to give, arrivals aside."""
        stream = self._connection.keys.inbox
        (found,) = self._connection.read(("XRANGE", stream, f"({self._positions[stream]}", "+", "COUNT", 1))
        return entry_time(found[0][0]) if found else math.inf

    def body(self, entry: InboxEntry) -> bytes:
        if entry.large_body_id is None:
            return entry.body
        return self._connection.read(("HGET", self._connection.keys.large_bodies, entry.large_body_id))[0] or b""

    def close(self) -> None:
        self._socket.disconnect()
        self._connection.redis.connection_pool.release(self._socket)


def entry_time(position: bytes) -> float:
    """Runs are served by age, so two of the same millisecond must not be equally old."""
    milliseconds, _, sequence = position.partition(b"-")
    return (int(milliseconds) + min(int(sequence), 999) / 1000) / 1000


def _entry(position: bytes, words: list[bytes], arrival: bool) -> InboxEntry:
    at = entry_time(position)
    if len(words) == 4 and words[0] == b"kind" and words[2] == b"body":  # Nearly every entry.
        return InboxEntry(position.decode(), at, words[1].decode(errors="replace"), words[3], None, arrival)
    pairs = iter(words)
    fields = dict(zip(pairs, pairs, strict=True))
    kind, body = fields.get(b"kind", b"").decode(errors="replace"), fields.get(b"body")
    body = b" ".join(words) if body is None else body
    entry = InboxEntry(position.decode(), at, kind, body, fields.get(b"parcel"), arrival)
    if entry.large_body_id:
        entry.offer = fields.get(b"offer", b"").decode(errors="replace")
        entry.run_id = fields.get(b"run", b"").decode(errors="replace")
    return entry
