"""The leader uses this module to read the streams of its inbox, each in order."""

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
    """An InboxEntry is an inbox event that has been read but not decoded."""

    position: str
    at: float
    kind: str
    body: bytes
    large_body_id: bytes | None
    """The field of `Keys.large_bodies` that holds the body, if the body is too large for the stream."""
    is_new_run: bool
    """Whether the entry is from one of the streams of new runs."""
    offer: str = ""
    run_id: str = ""
    """An entry with a large body may name the offer that it answers, or the run that it is for."""


class Inbox:
    """An Inbox reads new events over a connection of its own.

    Redis ends a blocking read up to 100 ms late, so one read stays open and the timeout is measured here.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._positions = dict.fromkeys(connection.keys.inbox_streams, "0-0")
        self.caught_up = False
        """Whether the last read reached the end of the main stream."""
        self._blocking = False
        self._waited: float | None = None
        """The seconds spent waiting for the open read, or None if no read is open."""
        with translate_redis_errors(connection.url):
            self._socket: Any = connection.redis.connection_pool.get_connection()

    def ask(self, without: Container[str]) -> None:
        """Start reading all streams except these, unless a read is open. Only a read of all streams blocks."""
        if self._waited is None:
            wanted = {stream: position for stream, position in self._positions.items() if stream not in without}
            self._blocking = self.caught_up and len(wanted) == len(self._positions)
            self._waited = 0
            block = ("BLOCK", _BLOCK_MS) if self._blocking else ()
            with translate_redis_errors(self._connection.url):
                self._socket.send_command("XREAD", "COUNT", _BATCH, *block, "STREAMS", *wanted, *wanted.values())

    def answered(self) -> bool:
        with translate_redis_errors(self._connection.url):
            return self._waited is not None and bool(self._socket.can_read(timeout=0))

    def read(self, timeout: float) -> dict[str, list[InboxEntry]]:
        """Return the entries of the open read, by stream. The result is empty if none came within the timeout."""
        with translate_redis_errors(self._connection.url):
            if self._blocking and not self._socket.can_read(timeout=timeout):
                self._waited = (self._waited or 0) + timeout
                if self._waited > _SILENT_SECONDS:
                    raise TimeoutError("no answer to a read of the inbox")
                return {}
            answer = self._socket.read_response()
        main = self._connection.keys.inbox
        found = {}
        for name, entries in answer or ():
            stream = name.decode()
            found[stream] = [_decode_entry(position, words, stream != main) for position, words in entries]
            self._positions[stream] = found[stream][-1].position
        self.caught_up = len(found.get(main, ())) < _BATCH
        self._waited = None
        return found

    def first_unread(self) -> float:
        """Return the time of the oldest unread event in the main stream, or infinity if there is none."""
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
    """Return an entry's time in seconds. The sequence number breaks ties, because runs are served oldest first."""
    milliseconds, _, sequence = position.partition(b"-")
    return (int(milliseconds) + min(int(sequence), 999) / 1000) / 1000


def _decode_entry(position: bytes, words: list[bytes], is_new_run: bool) -> InboxEntry:
    at = entry_time(position)
    if len(words) == 4 and words[0] == b"kind" and words[2] == b"body":  # This fast path fits nearly every entry.
        return InboxEntry(position.decode(), at, words[1].decode(errors="replace"), words[3], None, is_new_run)
    fields = dict(zip(words[::2], words[1::2], strict=True))
    kind = fields.get(b"kind", b"").decode(errors="replace")
    body = fields.get(b"body", b" ".join(words))  # The dead letter of an invalid entry shows all of its words.
    entry = InboxEntry(position.decode(), at, kind, body, fields.get(b"parcel"), is_new_run)
    if entry.large_body_id:
        entry.offer = fields.get(b"offer", b"").decode(errors="replace")
        entry.run_id = fields.get(b"run", b"").decode(errors="replace")
    return entry
