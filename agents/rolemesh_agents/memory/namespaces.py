"""What a worker keeps between tasks for its role's memory and relevance guards: embedders, and indexes."""

import asyncio
from collections import OrderedDict
from typing import TYPE_CHECKING, Any

from rolemesh_agents.functions.loading import import_object
from rolemesh_agents.guards.screening import GuardFunction
from rolemesh_agents.memory.index import SearchIndex
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.errors import ExpressionError
from rolemesh_protocol.expressions import Template
from rolemesh_protocol.memory import MemoryScope
from rolemesh_protocol.mesh.model import RoleMemory
from rolemesh_protocol.messages.envelope import Envelope

if TYPE_CHECKING:
    from rolemesh_agents.models.embeddings.embedder import Embedder
    from rolemesh_agents.roles.overrides import Kit

_MOST_INDEXES, _MOST_ITEMS = 500, 30_000
_IDLE_SECONDS = 300
"""An index learns of erased items when it is next searched. One that is not searched for this long is dropped."""


class Namespaces:
    def __init__(self, kit: "Kit") -> None:
        self.spec = kit.role.memory or RoleMemory()
        self.namespaces = {name: kit.mesh.memories[name] for name in (*self.spec.read, *self.spec.write)}
        for name in self.namespaces:
            kit.require("memories", name)
        self._scopes = {name: Template(each.scope) for name, each in self.namespaces.items()}
        self._indexes: OrderedDict[str, SearchIndex] = OrderedDict()
        self._expiries: dict[str, asyncio.TimerHandle] = {}
        references = filter(None, (guard.handler for guard in kit.role.guards.on("input")))
        self.guards = {reference: GuardFunction(import_object(reference, kit.folder)) for reference in references}
        """The functions among the role's input guards."""
        self.embedders: dict[str, Embedder] = {}
        named = [each.embeddings for each in self.namespaces.values()] + [g.embeddings for g in kit.role.guards.all]
        for name in dict.fromkeys(filter(None, named)):
            from rolemesh_agents.models.embeddings import embedder as embeddings  # numpy is slow to import

            self.embedders[name] = embeddings.Embedder(kit, name)

    def shelf(self, namespace: str, request: Envelope) -> MemoryScope | None:
        """None if the run has no scope. Such runs must not end up sharing one."""
        spec = self.namespaces[namespace]
        kind = spec.scope
        scope: Any = request.thread if kind == "thread" else kind
        if spec.scope not in ("thread", "shared"):
            visible = {"metadata": _without_blanks(request.metadata or {})}
            try:
                kind, scope = "", self._scopes[namespace].render(visible | _without_blanks({"thread": request.thread}))
            except ExpressionError:
                return None
        if isinstance(scope, bool) or scope in (None, "", [], {}):
            return None
        # The customer 7 and the customer "7" are one.
        digest = jsonvalue.fingerprint([kind, str(scope) if type(scope) is int else scope])
        return MemoryScope(f"{namespace}:{digest}", spec.expires, spec.max_items)

    def embedder(self, namespace: str) -> "Embedder | None":
        return self.embedders.get(self.namespaces[namespace].embeddings or "")

    def index(self, namespace: str, shelf: MemoryScope) -> SearchIndex:
        indexes = self._indexes
        if shelf.name not in indexes:
            while len(indexes) >= _MOST_INDEXES or sum(map(len, indexes.values())) > _MOST_ITEMS:
                self._drop(next(iter(indexes)))
            indexes[shelf.name] = SearchIndex(
                shelf, self.embedder(namespace), self.namespaces[namespace].min_similarity
            )
        else:
            self._expiries[shelf.name].cancel()
        indexes.move_to_end(shelf.name)
        self._expiries[shelf.name] = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._drop, shelf.name)
        return indexes[shelf.name]

    def _drop(self, name: str) -> None:
        del self._indexes[name]
        self._expiries.pop(name).cancel()

    async def close(self) -> None:
        for embedder in self.embedders.values():
            await embedder.close()


def _without_blanks(fields: dict[str, Any]) -> dict[str, Any]:
    """A blank counts as missing, or in a scope of several parts it would be a part that runs share."""
    return {
        key: _without_blanks(value) if isinstance(value, dict) else value
        for key, value in fields.items()
        if not (value is None or (isinstance(value, str) and not value.strip()))
    }
