"""The leader uses this module to read the streams of its inbox, each in order."""

import math
import sys
from dataclasses import dataclass
from typing import Any

from rolemesh_broker.store.connection import Connection, translate_redis_errors
from rolemesh_broker.store.runs import as_hash
from rolemesh_protocol import tenants

_BATCH = 1000
_BLOCK_MS = 1000
_SILENT_SECONDS = 10
_ID_AT = len('{"run_id":"')


@dataclass(slots=True)
class InboxEntry:
    """An InboxEntry is an inbox event that has been read but not decoded."""

    stream: str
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
    priority: int = 0
    thread: bytes = b""
    """The priority of a new run, and the digest of its thread."""

    @property
    def tenant_prefix(self) -> str:
        """The prefix of a new run's id. This does not decode the body, as a whole backlog is read ahead."""
        return tenants.prefix_of(self.body[_ID_AT : _ID_AT + tenants.PREFIX_CHARS].decode(errors="replace"))


class Inbox:
    """An Inbox reads new events over a connection of its own.

    Redis ends a blocking read up to 100 ms late, so one read stays open and the timeout is measured here.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._positions = dict.fromkeys(connection.keys.inbox_streams, "0-0")
        self.caught_up = False
        """Whether the last read reached the end of the main stream."""
        self.has_unread_runs = False
        """Whether the last read stopped before the end of a stream of new runs."""
        self._reads_threads = False
        self._reads_main = True
        self._blocking = False
        self._waited: float | None = None
        """The seconds spent waiting for the open read, or None if no read is open."""
        with translate_redis_errors(connection.url):
            self._socket: Any = connection.redis.connection_pool.get_connection()

    def ask(self, *, block: bool, main: bool = True) -> None:
        """Start a read of the streams of new runs, and usually of the main stream, unless a read is open."""
        if self._waited is None:
            keys = self._connection.keys
            wanted = dict(self._positions)
            if not main:
                del wanted[keys.inbox]
            # Format 1 put the runs of a thread in the main stream. Those are older, so they are read first.
            self._reads_threads |= self.caught_up
            if not self._reads_threads:
                del wanted[keys.new_runs_in_threads]
            self._reads_main = main
            self._blocking = block and self.caught_up
            self._waited = 0
            blocking = ("BLOCK", _BLOCK_MS) if self._blocking else ()
            with translate_redis_errors(self._connection.url):
                self._socket.send_command("XREAD", "COUNT", _BATCH, *blocking, "STREAMS", *wanted, *wanted.values())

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
            found[stream] = [_decode_entry(stream, position, words, stream != main) for position, words in entries]
            if (priority := stream.rpartition(":")[2]).isdigit():
                for entry in found[stream]:
                    entry.priority = int(priority)
            self._positions[stream] = found[stream][-1].position
        if self._reads_main:
            self.caught_up = len(found.get(main, ())) < _BATCH
        self.has_unread_runs = any(len(entries) == _BATCH for stream, entries in found.items() if stream != main)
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


def _decode_entry(stream: str, position: bytes, words: list[bytes], is_new_run: bool) -> InboxEntry:
    at = entry_time(position)
    if len(words) == 4 and words[0] == b"kind" and words[2] == b"body":  # This fast path fits nearly every entry.
        return InboxEntry(
            stream, position.decode(), at, sys.intern(words[1].decode(errors="replace")), words[3], None, is_new_run
        )
    fields = as_hash(words)
    kind = fields.get(b"kind", b"").decode(errors="replace")
    body = fields.get(b"body", b" ".join(words))  # The dead letter of an invalid entry shows all of its words.
    entry = InboxEntry(stream, position.decode(), at, kind, body, fields.get(b"parcel"), is_new_run)
    if thread := fields.get(b"thread"):
        entry.priority = int(thread[:1]) if thread[:1].isdigit() else 0
        entry.thread = thread[1:]
    if entry.large_body_id:
        entry.offer = fields.get(b"offer", b"").decode(errors="replace")
        entry.run_id = fields.get(b"run", b"").decode(errors="replace")
    return entry
