"""`ctx.memory`. Permissions and scopes are applied here, for handlers and models alike.

Reads are journalled, so every attempt of a task sees the same. A write needs the lease, and happens once.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Literal

from rolemesh_agents.guards.recalled import TO_SCREEN, screen
from rolemesh_agents.memory.thread import Conversation, load_conversation
from rolemesh_agents.models.text import clip, words_of
from rolemesh_agents.models.tokens import estimate_text
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.conversion.declared_type import ANY_JSON
from rolemesh_protocol.errors import CallFailed, Code
from rolemesh_protocol.memory import MemoryChange, MemoryScope
from rolemesh_protocol.runs.calls import JournalEntry
from rolemesh_protocol.wording import listing

if TYPE_CHECKING:
    from rolemesh_agents.roles.attempt import Calls

MOST_RECALLED = 100
_ITEM_CHARS, _ID_CHARS, _QUERY_CHARS = 4000, 100, 20_000
_ITEM_OVERHEAD = 20
"""Tokens for the date and keys that a model is shown with each text."""


@dataclass(frozen=True)
class Recalled:
    id: str
    text: str
    score: float
    at: datetime
    """When it was written."""
    run_id: str
    role: str
    """Who wrote it."""


class Memory:
    def __init__(self, calls: "Calls") -> None:
        self._calls, self._session, self._library = calls, calls.session, calls.kit.library
        self._conversation: Conversation | None = None
        self._loading = asyncio.Lock()

    async def conversation(self) -> Conversation:
        """The last turns of the run's thread, and a summary of those before. Empty without a thread."""
        if not self._library.spec.turns:
            raise CallFailed(Code.NOT_PERMITTED, "this role gets no turns. Give it `memory: {turns: N}` in mesh.yaml")

        async def load() -> Conversation:
            async with self._loading:
                if self._conversation is None:
                    self._conversation = await load_conversation(self._calls)
                return self._conversation

        return await self._calls.at_home(load())

    async def recall(self, namespace: str, query: Any, *, limit: int = 5) -> list[Recalled]:
        """The items that best match the query, within the role's `recall_tokens`."""
        shelf = self._shelf(namespace, "read")
        if type(limit) is not int or not 1 <= limit <= MOST_RECALLED:
            raise CallFailed(Code.INVALID_INPUT, f"limit must be a whole number from 1 to {MOST_RECALLED}")
        words, session = words_of(ANY_JSON.plain(query))[:_QUERY_CHARS], self._session
        tokens = self._library.spec.recall_tokens
        if shelf is None or not words.strip():
            return []

        async def search() -> Any:
            found = await self._library.index(namespace, shelf).search(session, words, limit)
            fitting = within(found, tokens)
            if not self._calls.kit.role.guards.input:
                return fitting
            names = {item["id"] for item in fitting}  # A guard needs the whole text, so none is cut short yet.
            return [item | {TO_SCREEN: True} for item in found if item["id"] in names]

        async def screened() -> Any:
            found = (await session.checkpoint(f"recall {namespace}", [words, limit], search)).result
            items = [{key: item[key] for key in item.keys() - {TO_SCREEN}} for item in found]
            if not any(TO_SCREEN in item for item in found):
                return items
            texts = await screen(self._calls, [item["text"] for item in items])
            return within([item | {"text": text} for item, text in zip(items, texts, strict=True) if text], tokens)

        items = await self._calls.at_home(screened())
        return [Recalled(**item | {"at": datetime.fromtimestamp(item["at"], UTC)}) for item in items]

    async def remember(self, namespace: str, text: str, *, id: str | None = None) -> str:
        """Returns the item's id. It replaces any item of that id, which by default is a digest of the text."""
        shelf, request = self._writable(namespace), self._session.request
        if not (isinstance(text, str) and text.strip() and len(text) <= _ITEM_CHARS):
            raise CallFailed(Code.INVALID_INPUT, f"a memory must be text of 1 to {_ITEM_CHARS:,} characters")
        text = self._calls.kit.scrub(text.strip())
        name, embedder = jsonvalue.fingerprint(text)[:12] if id is None else _id(id), self._library.embedder(namespace)

        async def change() -> MemoryChange:
            item = jsonvalue.dumps([text, request.run_id, request.receiver, embedder and embedder.identity])
            vector = (await embedder.embed(self._session, [text]))[0] if embedder else b""
            return MemoryChange("remember", name, item, vector)

        await self._write(shelf, f"remember {namespace}", {"id": name, "text": text}, change)
        return name

    async def forget(self, namespace: str, id: str) -> bool:
        """Returns whether the item was there."""
        shelf = self._writable(namespace)
        return bool(await self._write(shelf, f"forget {namespace}", {"id": id}, MemoryChange("forget", _id(id))))

    async def clear(self, namespace: str) -> int:
        """Forget all items of this run's scope. Returns how many there were."""
        return await self._write(self._writable(namespace), f"clear {namespace}", None, MemoryChange("clear"))

    def _shelf(self, namespace: str, use: Literal["read", "write"]) -> MemoryScope | None:
        if namespace not in (allowed := getattr(self._library.spec, use)):
            message = f"this role may not {use} memory {namespace!r:.80}. It may {use}: {listing(allowed) or 'none'}"
            raise CallFailed(Code.NOT_PERMITTED, message)
        return self._library.shelf(namespace, self._session.request)

    def _writable(self, namespace: str) -> MemoryScope:
        if (shelf := self._shelf(namespace, "write")) is None:
            scope = self._library.namespaces[namespace].scope
            message = f"memory {namespace} is kept by `{scope}`, which this run lacks. Submit the run with it"
            raise CallFailed(Code.INVALID_INPUT, message)
        return shelf

    async def _write(
        self, shelf: MemoryScope, name: str, request: Any, change: MemoryChange | Callable[[], Awaitable[MemoryChange]]
    ) -> int:
        session = self._session
        key = session.journal.key("memory", name, request)

        async def record() -> JournalEntry:
            made = change if isinstance(change, MemoryChange) else await change()
            await session.save()  # What led up to the write, so that a retry asks for the same one.
            touched = await session.ledger.memory.change(shelf, key, made)
            entry = session.journal.add(key, "checkpoint", name, request, acts=True, done=True, result=touched)
            await session.save()
            return entry

        entry = session.journal.find(key) or await self._calls.at_home(session.fly(record, acts=True))
        return int(entry.result)


def _id(given: Any) -> str:
    if not (isinstance(given, str) and 0 < len(given) <= _ID_CHARS and given.isprintable()):
        raise CallFailed(Code.INVALID_INPUT, f"{given!r:.120} cannot be a memory's id. Use 1 to {_ID_CHARS} characters")
    return given


def within(items: list[dict[str, Any]], tokens: int) -> list[dict[str, Any]]:
    """Those that fit, in order. Only the first is cut short rather than left out."""
    fitting: list[dict[str, Any]] = []
    for item in items:
        overhead = _ITEM_OVERHEAD + estimate_text(item["id"])
        text = item["text"] if fitting else clip(item["text"], max(1, tokens - overhead))
        if (size := overhead + estimate_text(text)) <= tokens:
            fitting.append(item | {"text": text})
            tokens -= size
    return fitting
