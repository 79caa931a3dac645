"""Memory across runs as it is stored, and an attempt's way to it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from rolemesh_protocol import jsonvalue

SPARE_TURNS = 100
"""Kept beyond the most that a role asks for, until a summary takes them in."""

_TURN_BYTES = 16 * 1024


@dataclass(frozen=True, slots=True)
class Turn:
    """A run of the thread that succeeded."""

    run_id: str
    workflow: str
    input: Any
    output: Any

    @property
    def cut(self) -> bool:
        """Whether its input or output was too large to keep, and is only the start of its JSON, as text."""
        return is_cut(self.input) or is_cut(self.output)


def is_cut(value: Any) -> bool:
    """With its ellipsis, a value that `encode_turn` has cut is longer than any that it keeps whole."""
    return isinstance(value, str) and value.endswith("…") and len(jsonvalue.dumps(value)) > _TURN_BYTES


def encode_turn(run_id: str, workflow: str, input: bytes, output: bytes) -> bytes:
    """From encoded values. A large one becomes text: the start of its JSON."""

    def bounded(data: bytes) -> bytes:
        if len(data) <= _TURN_BYTES:
            return data
        return jsonvalue.dumps(data[:_TURN_BYTES].removeprefix(b'"').decode(errors="ignore") + "…")

    return b"[%b,%b,%b,%b]" % (jsonvalue.dumps(run_id), jsonvalue.dumps(workflow), bounded(input), bounded(output))


@dataclass(frozen=True, slots=True)
class Transcript:
    summary: str
    turns: list[Turn]
    """Those that the summary does not cover, oldest first."""
    count: int
    """The number of the last turn."""
    origin: str
    """Changes when a turn is erased, and differs from that of an expired thread of the same name."""


@dataclass(frozen=True, slots=True)
class MemoryScope:
    """The items of one namespace in one scope."""

    name: str
    seconds: float
    max_items: int


@dataclass(frozen=True, slots=True)
class MemoryChange:
    kind: Literal["remember", "forget", "clear"]
    id: str = ""
    item: bytes = b""
    vector: bytes = b""


@dataclass(frozen=True, slots=True)
class MemoryListing:
    version: int
    stamps: dict[str, int]
    """When each item was written, in microseconds."""


class MemoryStore(Protocol):
    """Each method outwaits an outage, and is safe to repeat."""

    async def transcript(self, thread: str, summary: str) -> Transcript:
        """`summary` names one way of summarising."""

    async def save_summary(self, thread: str, origin: str, summary: str, through: int, text: str) -> None:
        """Unless one that goes as far is stored, or the origin has changed. Raises Fenced."""

    async def change(self, shelf: MemoryScope, call: str, change: MemoryChange) -> int:
        """Once for each `call` of the task. Returns how many items it touched. Raises Fenced."""

    async def listing(self, shelf: MemoryScope, known: int) -> MemoryListing | None:
        """None if the version is still the known one."""

    async def items(self, shelf: MemoryScope, ids: Sequence[str]) -> list[tuple[bytes | None, bytes | None]]:
        """Each item and its vector."""
