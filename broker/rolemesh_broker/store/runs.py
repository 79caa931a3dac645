"""A run as it lies in its hash."""

from dataclasses import dataclass
from typing import Self

from rolemesh_broker.store.keys import DEFINITION, HEAD, NODE, VALUE
from rolemesh_protocol.messages.records import RunHead


@dataclass(frozen=True, slots=True)
class StoredRun:
    head: RunHead
    nodes: dict[str, bytes]
    values: dict[str, bytes]
    pinned: bool
    """It is counted among the users of its definition."""

    @classmethod
    def of(cls, stored: dict[bytes, bytes]) -> Self:
        fields = {name.decode(): data for name, data in stored.items()}
        return cls(
            RunHead.model_validate_json(fields.get(HEAD, b"")),
            {name[len(NODE) :]: data for name, data in fields.items() if name.startswith(NODE)},
            {name[len(VALUE) :]: data for name, data in fields.items() if name.startswith(VALUE)},
            DEFINITION in fields,
        )
