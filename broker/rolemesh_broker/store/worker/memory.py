"""A thread's turns and long-term memory, for one attempt. Writes need its lease."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from rolemesh_broker.store.keys import Keys
from rolemesh_protocol import ids, jsonvalue
from rolemesh_protocol.memory import MemoryChange, MemoryListing, MemoryScope, Transcript, Turn
from rolemesh_protocol.messages.envelope import Envelope
from rolemesh_protocol.runs.calls import LeaseLost

_Send = Callable[..., Awaitable[Any]]

_CHUNK = 200


class RedisMemoryStore:
    def __init__(self, keys: Keys, call: _Send, read: _Send, worker: str, request: Envelope) -> None:
        self._keys, self._call, self._read = keys, call, read
        self._lease = (worker, request.msg_id)
        self._journal = (request.idempotency_key or request.task_id, ids.root_of(request.run_id))

    async def transcript(self, thread: str, summary: str) -> Transcript:
        count, origin, text, *turns = await self._call("worker/read_transcript", thread, summary)
        return Transcript(jsonvalue.loads(text), [Turn(*jsonvalue.loads(t)) for t in turns], count, origin.decode())

    async def save_summary(self, thread: str, origin: str, summary: str, through: int, text: str) -> None:
        if not await self._call(
            "worker/save_summary", *self._lease, thread, origin, summary, through, jsonvalue.dumps(text)
        ):
            raise LeaseLost

    async def change(self, shelf: MemoryScope, call: str, change: MemoryChange) -> int:
        what = (change.kind, change.id, change.item, change.vector, shelf.max_items)
        touched = await self._call("worker/change_memory", *_terms(shelf), *self._lease, *self._journal, call, *what)
        if touched is None:
            raise LeaseLost
        return int(touched)

    async def listing(self, shelf: MemoryScope, known: int) -> MemoryListing | None:
        if (found := await self._call("worker/list_memory", *_terms(shelf), known)) is None:
            return None
        version, pairs = found
        stamps = zip(pairs[::2], pairs[1::2], strict=True)
        return MemoryListing(int(version), {name.decode(): int(float(stamp)) for name, stamp in stamps})

    async def items(self, shelf: MemoryScope, ids: Sequence[str]) -> list[tuple[bytes | None, bytes | None]]:
        found: list[bytes | None] = []
        for start in range(0, len(ids), _CHUNK):
            fields = (prefix + name for name in ids[start : start + _CHUNK] for prefix in ("i:", "v:"))
            found += await self._read("HMGET", self._keys.memories + shelf.name, *fields)
        return list(zip(found[::2], found[1::2], strict=True))


def _terms(shelf: MemoryScope) -> tuple[str, int]:
    return shelf.name, max(1, round(shelf.seconds * 1000))
