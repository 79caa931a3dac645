"""Read the orchestrator's inbox in order."""

from dataclasses import dataclass
from typing import Any

from rolemesh_broker.store.connection import Connection, translated

_BATCH = 1000
_BLOCK_MS = 1000
_SILENT_SECONDS = 10


@dataclass(frozen=True, slots=True)
class Entry:
    position: str
    at: float
    kind: str
    body: bytes
    parcel: bytes | None
    """Where a large body is, instead."""


class Inbox:
    """Redis ends a blocking read up to 100 ms late, so one read stays open and the waiting is timed here."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._position = "0-0"
        self.caught_up = False
        """Whether the last read found all that there was."""
        self._waited: float | None = None
        with translated(connection.url):
            self._socket: Any = connection.redis.connection_pool.get_connection()

    def read(self, timeout: float) -> list[Entry]:
        with translated(self._connection.url):
            if self._waited is None:
                block = ("BLOCK", _BLOCK_MS) if self.caught_up else ()
                stream = ("STREAMS", self._connection.keys.inbox, self._position)
                self._socket.send_command("XREAD", "COUNT", _BATCH, *block, *stream)
                self._waited = 0
            if self.caught_up and not self._socket.can_read(timeout=timeout):
                self._waited += timeout
                if self._waited > _SILENT_SECONDS:
                    raise TimeoutError("no answer to a read of the inbox")
                return []
            streams = self._socket.read_response()
        self._waited = None
        entries = [_entry(position.decode(), fields) for position, fields in (streams[0][1] if streams else ())]
        if entries:
            self._position = entries[-1].position
        self.caught_up = len(entries) < _BATCH
        return entries

    def body(self, entry: Entry) -> bytes:
        if entry.parcel is None:
            return entry.body
        return self._connection.read(("HGET", self._connection.keys.parcels, entry.parcel))[0] or b""

    def close(self) -> None:
        self._socket.disconnect()
        self._connection.redis.connection_pool.release(self._socket)


def _entry(position: str, words: list[bytes]) -> Entry:
    fields = dict(zip(words[::2], words[1::2], strict=True))
    milliseconds, sequence = map(int, position.split("-"))
    return Entry(
        position,
        # Runs are served by age, so two of the same millisecond must not be equally old.
        (milliseconds + min(sequence, 999) / 1000) / 1000,
        fields.get(b"kind", b"").decode(errors="replace"),
        fields[b"body"] if b"body" in fields else b" ".join(words),
        fields.get(b"parcel"),
    )
