"""A worker's copy of one shelf. A recall fetches and indexes only what has changed since the last."""

import asyncio
import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rolemesh_agents.calls.tracker import CallTracker
from rolemesh_agents.memory.bm25 import Bm25
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.memory import MemoryListing, MemoryScope

if TYPE_CHECKING:
    from rolemesh_agents.models.embeddings.embedder import Embedder

_EMBEDDED_AT_ONCE = 16
"""What is done stays done if a limit makes the task step aside."""


@dataclass(slots=True)
class _Item:
    stamp: int
    text: str
    run_id: str
    role: str
    vector: bytes | None


class SearchIndex:
    def __init__(self, shelf: MemoryScope, embedder: "Embedder | None", least: float) -> None:
        self._shelf, self._embedder, self._least = shelf, embedder, least
        self._items: dict[str, _Item] = {}
        self._words = Bm25()
        self._version = 0
        self._refreshing = asyncio.Lock()
        self._using = threading.Lock()
        """A thread runs on when its attempt is cancelled, so the lock above is not enough."""

    def __len__(self) -> int:
        return len(self._items)

    async def search(self, session: CallTracker, query: str, limit: int) -> list[dict[str, Any]]:
        """The best first, and of equals the newest."""
        store, vector = session.ledger.memory, None
        async with self._refreshing:
            if listing := await store.listing(self._shelf, self._version):
                changed = await asyncio.to_thread(self._changed, listing)
                stored = dict(zip(changed, await store.items(self._shelf, changed), strict=True))
                await asyncio.to_thread(self._apply, listing, stored)
            if not self._items:
                return []
            if self._embedder:
                # Those that were written before the namespace had this model.
                bare = [item for item in list(self._items.values()) if item.vector is None]
                for start in range(0, len(bare), _EMBEDDED_AT_ONCE):
                    some = bare[start : start + _EMBEDDED_AT_ONCE]
                    vectors = await self._embedder.embed(session, [item.text for item in some])
                    for item, found in zip(some, vectors, strict=True):
                        item.vector = found
        if self._embedder:
            (vector,) = await self._embedder.embed(session, [query])
        return await asyncio.to_thread(self._best, query, vector, limit)

    def _changed(self, listing: MemoryListing) -> list[str]:
        with self._using:
            known = {name: item.stamp for name, item in self._items.items()}
        return [name for name, stamp in listing.stamps.items() if known.get(name) != stamp]

    def _apply(self, listing: MemoryListing, stored: dict[str, tuple[bytes | None, bytes | None]]) -> None:
        with self._using:
            for name in self._items.keys() - (listing.stamps.keys() - stored.keys()):
                del self._items[name]
                self._words.remove(name)
            for name, (data, vector) in stored.items():
                if data is None:
                    continue
                text, run_id, role, model = jsonvalue.loads(data)
                usable = self._embedder and model == self._embedder.identity
                self._items[name] = _Item(listing.stamps[name], text, run_id, role, vector if usable else None)
                if not self._embedder:
                    self._words.add(name, text)
            self._version = listing.version

    def _best(self, query: str, vector: bytes | None, limit: int) -> list[dict[str, Any]]:
        with self._using:
            items = self._items
            if vector is None:
                scores = self._words.scores(query)
            else:
                from rolemesh_agents.models.embeddings.vectors import similarities

                found = similarities(vector, [item.vector or b"" for item in items.values()])
                scores = {name: score for name, score in zip(items, found, strict=True) if score >= self._least}
            best = sorted(scores, key=lambda name: (scores[name], items[name].stamp), reverse=True)[:limit]
            return [
                {"id": name, "text": item.text, "score": round(scores[name], 4)}
                | {"at": item.stamp / 1e6, "run_id": item.run_id, "role": item.role}
                for name, item in ((name, items[name]) for name in best)
            ]
