"""What an attempt keeps in the store, and asks of it, for the calls that it makes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, Self

from pydantic import BaseModel

from rolemesh_protocol import jsonvalue
from rolemesh_protocol.cache_keys import RUN_ATTRIBUTES, RunAttribute
from rolemesh_protocol.dispatch.tickets import LimitNeed
from rolemesh_protocol.memory import MemoryStore
from rolemesh_protocol.mesh.model import Limit
from rolemesh_protocol.messages.result import AttemptError, ScopedBudget, Usage
from rolemesh_protocol.messages.waits import Settlement
from rolemesh_protocol.runs.records import RoleContract
from rolemesh_protocol.wording import shorten


class JournalEntry(BaseModel):
    """One call in a task's journal."""

    number: int
    key: str
    """A digest of the request, and which occurrence of it this is."""
    kind: Literal["model", "tool", "delegation", "question", "checkpoint"]
    name: str
    request: Any = None
    attempt: int
    revision: int = 0
    """Drafts under review share one journal."""
    at: float
    acts: bool = False
    """It changes something outside."""
    done: bool = False
    result: Any = None
    error: AttemptError | None = None
    seconds: float | None = None
    void_from: int | None = None
    """From this round on it is not replayed, because an attempt failed on it."""
    excused_from: int | None = None
    """From this round on nothing has to match it, because a person has seen that nothing did."""
    settlement: Settlement | None = None
    """How its wait ended. Stored apart, by the orchestrator."""
    follows: int | None = None
    """For a turn of a conversation: the number of the turn before it."""
    opening: str | None = None
    """For a turn of a conversation: the key of its first call, under the prompt that this turn was made with."""
    setting: str | None = None
    """For the first turn of a conversation: a digest of the role's code and of the blackboard's versions."""
    owned: dict[str, int] = {}
    """For the first turn of a conversation: the versions of the blackboard keys that the task may write."""
    returned: bool = False
    """For a tool with an `error`: it finished, and only its result was refused."""
    delegate_key: str | None = None
    """For a delegation: the delegate's idempotency key, which names its journal."""
    reads: tuple[RunAttribute, ...] = RUN_ATTRIBUTES
    """What the task had read of its run when this was stored. An entry that does not say may depend on all."""

    @property
    def is_tool_write(self) -> bool:
        """Whether this is a call of a tool that is not a `read`. One that raised may have acted first."""
        return self.kind == "tool" and self.acts

    @property
    def may_have_written(self) -> bool:
        """Whether this is a write that finished, or was cut off. One that raised does not count."""
        return self.is_tool_write and (self.returned or not self.error)

    @property
    def delegate_failed(self) -> bool:
        return self.kind == "delegation" and bool(self.settlement and self.settlement.error)

    def describe(self) -> str:
        """The call in one line, for a person."""
        return f"{self.name} {shorten(jsonvalue.dumps(self.request).decode(), 300)}"

    def encode(self) -> bytes:
        return jsonvalue.dumps(self.model_dump(exclude_defaults=True, exclude={"settlement"}))

    @classmethod
    def decode_all(cls, stored: dict[bytes, bytes]) -> list[Self]:
        """From a journal's hash, in order."""
        entries = []
        for number in sorted(int(name) for name in stored if name.isdigit()):
            settlement = jsonvalue.loads(stored.get(b"s:%d" % number, b"null"))
            entries.append(cls.model_validate(jsonvalue.loads(stored[b"%d" % number]) | {"settlement": settlement}))
        return entries


@dataclass(frozen=True, slots=True)
class Reservation:
    """All that one call takes, at once or not at all. It stands until it is settled or its attempt has stopped."""

    id: str
    needs: Sequence[tuple[LimitNeed, Limit]]
    arrived_at: float
    model: str | None = None
    usage: Usage = field(default_factory=Usage)
    """The most that the call can use."""
    budgets: Sequence[ScopedBudget] = ()


@dataclass(frozen=True, slots=True)
class Refusal:
    """`limit` and `budget` may pass in time; `held` is the provider's own request to wait; `spent` is final."""

    reason: Literal["limit", "held", "budget", "spent"]
    seconds: float = 0
    scope: str = ""
    unit: str = ""
    spent: float = 0


@dataclass(frozen=True, slots=True)
class Receipt:
    """Settles a reservation."""

    id: str
    usage: Usage | None = None
    """None for a call that cost nothing."""
    estimated: bool = False
    seconds: float | None = None
    call: int | None = None
    """The number of the journal entry that holds the model's reply. None for an embedding, or if no reply came."""


class LeaseLost(Exception):
    """The attempt's lease is gone, so it may do nothing more."""


class AttemptStore(Protocol):
    """One attempt's way to the store. Each method outwaits an outage, and is safe to repeat."""

    strict: bool
    """Whether a request that has changed must never get a recorded reply. An offline replay reports the change."""

    @property
    def memory(self) -> MemoryStore: ...

    async def journal(self, key: str | None = None) -> list[JournalEntry]:
        """The task's own journal, or that of the delegate with this idempotency key."""

    async def write(self, entries: Sequence[tuple[int, bytes]], receipt: Receipt | None = None) -> None:
        """Raises Fenced, having settled the receipt all the same."""

    async def reserve(self, reservation: Reservation) -> Refusal | None:
        """Raises Fenced."""

    async def hold_back(self, model: str, seconds: float | None) -> int:
        """Make all workers wait with this model. Returns how often that has happened since its last answer."""

    async def value(self, digest: str) -> Any:
        """One of the run's stored values."""

    async def contract(self, role: str) -> RoleContract | None: ...
