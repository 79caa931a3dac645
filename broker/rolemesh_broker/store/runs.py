"""A run as it lies in its hash."""

from dataclasses import dataclass
from typing import Self

from rolemesh_broker.store.keys import DEFINITION, HEAD, NODE, VALUE
from rolemesh_protocol.runs.records import RunHead


@dataclass(slots=True)
class StoredRun:
    head: RunHead
    nodes: dict[str, bytes]
    values: dict[str, bytes]
    pinned: bool
    """It is counted among the users of its definition."""

    @classmethod
    def of(cls, stored: dict[bytes, bytes]) -> Self:
        run = cls(RunHead.model_validate_json(stored.get(HEAD.encode(), b"")), {}, {}, False)
        run.add(stored)
        return run

    def add(self, stored: dict[bytes, bytes]) -> None:
        """Take in more fields of the hash."""
        for field, data in stored.items():
            name = field.decode()
            if name.startswith(NODE):
                self.nodes[name[len(NODE) :]] = data
            elif name.startswith(VALUE):
                self.values[name[len(VALUE) :]] = data
            elif name == DEFINITION:
                self.pinned = True
