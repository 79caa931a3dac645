"""The leader uses this module to read the events that wait for a webhook, in order."""

from dataclasses import dataclass

from rolemesh_broker.store.connection import AsyncConnection

_BLOCK_MILLISECONDS = 5000


@dataclass(frozen=True, slots=True)
class OutboxEntry:
    """An OutboxEntry is an encoded event that has not yet been delivered to its webhook."""

    position: str
    body: bytes

    @property
    def at(self) -> float:
        """The time at which the event was committed, by Redis's clock."""
        return int(self.position.partition("-")[0]) / 1000


class Outbox:
    """An Outbox reads one webhook's stream. It removes nothing: a commit does that after the delivery."""

    def __init__(self, url: str, mesh: str, webhook: str) -> None:
        self._connection = AsyncConnection(url, mesh)
        self._key = self._connection.keys.outbox + webhook
        self._position = "0"

    async def take(self) -> OutboxEntry:
        """Wait for the oldest entry that this reader has not returned yet."""
        while True:
            command = ("XREAD", "COUNT", 1, "BLOCK", _BLOCK_MILLISECONDS, "STREAMS", self._key, self._position)
            if found := (await self._connection.read(command))[0]:
                position, fields = found[0][1][0]
                self._position = position.decode()
                return OutboxEntry(self._position, fields.get(b"body", b""))

    async def holds(self, entry: OutboxEntry) -> bool:
        """Return False if the entry's run was deleted or redacted, or if newer entries have pushed it out."""
        return bool((await self._connection.read(("XRANGE", self._key, entry.position, entry.position)))[0])

    async def aclose(self) -> None:
        await self._connection.close()
