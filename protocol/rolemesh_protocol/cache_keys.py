"""This module derives the keys under which task results are cached."""

from collections.abc import Collection
from typing import Literal, NamedTuple, get_args

from rolemesh_protocol import jsonvalue, tenants

RunAttribute = Literal["metadata", "thread"]
"""A handler can read these attributes of its run through `ctx`. They differ from customer to customer."""

RUN_ATTRIBUTES: tuple[RunAttribute, ...] = get_args(RunAttribute)

SCOPES: tuple[tuple[RunAttribute, ...], ...] = ((), ("metadata",), ("thread",), RUN_ATTRIBUTES)
"""These are all the combinations of run attributes that a result may depend on."""


class CacheInput(NamedTuple):
    """This holds everything that a task's result may depend on, apart from its role's code.

    `RunHead.cache_input` builds it.
    """

    request: str
    """A digest of the input, `min_confidence` and the pinned constraints."""
    metadata: str | None
    """A digest of the run's metadata."""
    thread: str | None
    tenant: str | None = None
    """Every key depends on the tenant, whether or not the task read it."""

    def key(self, reads: Collection[RunAttribute]) -> str:
        """Return the key of a result that read these attributes. Only a run with the same values derives that key."""
        digest = jsonvalue.fingerprint([self.request, {name: getattr(self, name) for name in reads}])
        return tenants.prefix(self.tenant) + digest

    def keys(self) -> tuple[str, ...]:
        """Return every key under which this task's result may be cached, in the order of SCOPES."""
        return tuple(map(self.key, SCOPES))


def entry_name(role: str, code_version: str | None, key: str) -> str:
    return f"{role}:{code_version}:{key}"
