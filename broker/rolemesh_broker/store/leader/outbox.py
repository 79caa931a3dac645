"""Read one webhook's announcements in order. The reader removes none."""

from dataclasses import dataclass

from rolemesh_broker.store.connection import AsyncConnection

_BLOCK_MILLISECONDS = 5000


@dataclass(frozen=True, slots=True)
class OutboxEntry:
    position: str
    body: bytes

    @property
    def at(self) -> float:
        """When it was committed, by the store's clock."""
        return int(self.position.partition("-")[0]) / 1000


class Outbox:
    def __init__(self, url: str, mesh: str, webhook: str) -> None:
        self._connection = AsyncConnection(url, mesh)
        self._key = self._connection.keys.outbox + webhook
        self._position = "0"

    async def take(self) -> OutboxEntry:
        """The oldest that this reader has not had yet, once there is one."""
        while True:
            command = ("XREAD", "COUNT", 1, "BLOCK", _BLOCK_MILLISECONDS, "STREAMS", self._key, self._position)
            if found := (await self._connection.read(command))[0]:
                position, fields = found[0][1][0]
                self._position = position.decode()
                return OutboxEntry(self._position, fields.get(b"body", b""))

    async def holds(self, notice: OutboxEntry) -> bool:
        """False once its run has been deleted or redacted, or it has made way for newer ones."""
        return bool((await self._connection.read(("XRANGE", self._key, notice.position, notice.position)))[0])

    async def aclose(self) -> None:
        await self._connection.close()
