"""This module defines how an attempt's calls are journalled and reserved, and the store interface that does both."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, Self

from pydantic import BaseModel

from rolemesh_protocol import jsonvalue
from rolemesh_protocol.cache_keys import RUN_ATTRIBUTES, RunAttribute
from rolemesh_protocol.caps import SpentCap
from rolemesh_protocol.dispatch.tickets import LimitNeed
from rolemesh_protocol.files.store import FileStore
from rolemesh_protocol.memory import MemoryStore
from rolemesh_protocol.mesh.model import Limit
from rolemesh_protocol.mesh.model.limits import TokenCounting
from rolemesh_protocol.messages.result import AttemptError, ScopedBudget, Usage
from rolemesh_protocol.messages.waits import Settlement
from rolemesh_protocol.packing import unpack
from rolemesh_protocol.runs.records import RoleContract
from rolemesh_protocol.wording import shorten


class JournalEntry(BaseModel):
    """A journal entry records one call of a task, so that a later attempt can replay it."""

    number: int
    key: str
    """A digest of the request, and which occurrence of it this is."""
    kind: Literal["model", "tool", "delegation", "question", "sleep", "signal", "checkpoint"]
    name: str
    request: Any = None
    attempt: int
    revision: int = 0
    """The number of the draft that made the call. All drafts of a task under review share one journal."""
    at: float
    acts: bool = False
    """Whether the call has side effects."""
    done: bool = False
    result: Any = None
    error: AttemptError | None = None
    seconds: float | None = None
    void_from: int | None = None
    """From this round on, the entry is not replayed, because an attempt failed on it."""
    excused_from: int | None = None
    """From this round on, no call has to match the entry, because a person has seen the mismatch."""
    settlement: Settlement | None = None
    """How the call's wait ended. The orchestrator stores this in a separate field of the journal."""
    follows: int | None = None
    """For a turn of a conversation: the number of the turn before it."""
    opening: str | None = None
    """For a turn of a conversation: the key that the first turn has under the prompt that this turn used."""
    setting: str | None = None
    """For the first turn of a conversation: a digest of the role's code and of the blackboard's versions."""
    owned: dict[str, int] = {}
    """For the first turn of a conversation: the versions of the blackboard keys that the task may write."""
    returned: bool = False
    """For a tool call with an `error`: whether the tool finished, and only its result was refused."""
    proposed: Any = None
    """For a tool call that an approver changed: the caller's arguments. `request` holds those that were used."""
    delegate_key: str | None = None
    """For a delegation: the delegate's idempotency key, which names its journal."""
    within: str | None = None
    """For a call that a tool made: the key of that tool's call."""
    sent: str | None = None
    """For a model call: a digest of the whole request. An entry of release 0.1.0 has none."""
    temperature: float | None = None
    """For a model call: the temperature that the answering model was given."""
    rejected_in: int | None = None
    """For a model call: the round in which its reply was last rejected, or was suspected of failing an attempt."""
    by_agent: bool = False
    """For a model call: whether an agent framework made it, and not a conversation of our own."""
    reads: tuple[RunAttribute, ...] = RUN_ATTRIBUTES
    """The run attributes that the task had read by then. An entry that was stored without this may depend on all."""

    def asks_for(self, request: Any) -> bool:
        """Whether this is the entry's request, before or after an approver changed it."""
        return bool(self.request == request or (self.proposed is not None and self.proposed == request))

    @property
    def is_tool_write(self) -> bool:
        """Whether the tool's effect is not `read`. A call that raised counts too, as it may have written first."""
        return self.kind == "tool" and self.acts

    @property
    def may_have_written(self) -> bool:
        """Whether this is a write that finished or was interrupted. A write that raised does not count."""
        return self.is_tool_write and (self.returned or not self.error)

    @property
    def delegate_failed(self) -> bool:
        return self.kind == "delegation" and bool(self.settlement and self.settlement.error)

    def describe(self) -> str:
        """Describe the call in one line, for a person."""
        return f"{self.name} {shorten(jsonvalue.dumps(self.request).decode(), 300)}"

    def encode(self) -> bytes:
        return jsonvalue.dumps(self.model_dump(exclude_defaults=True, exclude={"settlement"}))

    @classmethod
    def decode_all(cls, stored: dict[bytes, bytes]) -> list[Self]:
        """Decode the entries of a journal's Redis hash, in order."""
        entries = []
        for number in sorted(int(name) for name in stored if name.isdigit()):
            settlement = jsonvalue.loads(unpack(stored.get(b"s:%d" % number, b"null")))
            fields = jsonvalue.loads(unpack(stored[b"%d" % number]))
            entries.append(cls.model_validate(fields | {"settlement": settlement}))
        return entries


def unanswered_key(key: str) -> str:
    """Return the key of the journal that holds a task's failed and slow model calls. It is never replayed."""
    return f"{key}:unanswered"


Measure = Literal["requests", "tokens", "input_tokens", "output_tokens"]
"""What a provider's quota counts in each minute."""


@dataclass(frozen=True, slots=True)
class QuotaUse:
    """This says how a provider counts a model call, and which of its quotas the call takes from."""

    id: str = ""
    """Models of mesh.yaml that reach the same model with the same key have the same id."""
    counting: TokenCounting = "usage"
    measures: tuple[Measure, ...] = ()
    """The measures that the provider may report on."""


class QuotaReading(NamedTuple):
    """A reading is what a response's headers say about one measure. Either number may be missing."""

    per_minute: float | None
    remaining: float | None


@dataclass(frozen=True, slots=True)
class QuotaReport:
    """A report holds what one response tells about the provider's quota."""

    readings: Mapping[Measure, QuotaReading] = field(default_factory=dict)
    cached_tokens: int = 0
    refused: bool = False
    """Whether the provider refused the request because of its quota."""
    counted: bool = True
    """Whether the request got far enough for the provider to count it, even if it then failed."""


UNKNOWN_TURN = -1.0
"""This sorts before any real turn, so a tenant whose turn is not yet known is the first to ask the store."""


@dataclass(slots=True)
class Place:
    """A place says whose call waits for a limit, and when that tenant's next turn is due."""

    tenant: str | None = None
    priority: int = 5
    turn: float = UNKNOWN_TURN
    """The store sets this virtual time whenever its limits grant or refuse the reservation."""


@dataclass(frozen=True, slots=True)
class Reservation:
    """A reservation takes all that one call needs from limits and budgets, or else takes nothing.

    It lasts until a Receipt settles it or its attempt stops.
    """

    id: str
    needs: Sequence[tuple[LimitNeed, Limit]]
    arrived_at: float
    model: str | None = None
    usage: Usage = field(default_factory=Usage)
    """The most that the call can use."""
    budgets: Sequence[ScopedBudget] = ()
    quota: QuotaUse = QuotaUse()
    place: Place = field(default_factory=Place)
    may_shrink: bool = False
    """Whether the caller asks again for less if a cap refuses this. The cap is then not announced as spent."""


@dataclass(frozen=True, slots=True)
class Refusal:
    """A refusal says why a reservation was not granted.

    After `limit`, `quota` and `budget`, a later try may succeed. `held` means that the provider asked callers to wait.
    `spent` means that a budget is used up, which is final. The last three concern a tenant's cap: calls in flight have
    `reserved` the rest of it, the tenant is `capped`, or the cap is on money and the model is `unpriced`.
    """

    reason: Literal["limit", "quota", "held", "budget", "spent", "reserved", "capped", "unpriced"]
    seconds: float = 0
    scope: str = ""
    """The budget's scope, or the limit's bucket."""
    unit: str = ""
    """The budget's unit, or the limit's cap."""
    spent: float = 0
    cap: SpentCap | None = None


@dataclass(frozen=True, slots=True)
class Receipt:
    """A receipt settles a reservation with what the call really used."""

    id: str
    usage: Usage | None = None
    """The usage is None for a call that cost nothing."""
    estimated: bool = False
    seconds: float | None = None
    call: int | None = None
    """The number of the journal entry that holds the model's reply. None for an embedding, or if no reply came."""
    quota: QuotaReport = QuotaReport()


class LeaseLost(Exception):
    """The attempt's lease is gone, so it may do nothing more."""


class EntriesLost(Exception):
    """The store has lost journal entries in a failover, so the attempt has to write all of its entries again."""


class AttemptStore(Protocol):
    """One attempt reaches the store through this interface.

    Each method waits until an outage of the store is over, and is safe to repeat.
    """

    strict: bool
    """Whether a changed request must never get a recorded reply. An offline replay sets this to report changes."""

    @property
    def memory(self) -> MemoryStore: ...

    @property
    def files(self) -> FileStore: ...

    async def journal(self, key: str | None = None) -> list[JournalEntry]:
        """Read the task's own journal, or that of the delegate with this idempotency key."""

    async def write(self, entries: Sequence[tuple[int, bytes]], receipt: Receipt | None = None) -> None:
        """Store journal entries and settle the receipt. It is settled even after LeaseLost or EntriesLost."""

    async def write_unanswered(self, entry: JournalEntry) -> None:
        """Store a model call that has no reply, for people to read. Raises LeaseLost."""

    async def reserve(self, reservation: Reservation) -> Refusal | None:
        """Make the reservation, or return why it was refused. Raises LeaseLost."""

    async def hold_back(self, model: str, seconds: float | None) -> int:
        """Make all workers pause their calls to this model, and count the pauses since it last answered."""

    async def has_run_ended(self) -> bool:
        """Whether the task's run has ended or is gone. This needs no lease, so it works after the attempt too."""

    async def value(self, digest: str) -> Any:
        """Read one of the run's stored values."""

    async def contract(self, role: str) -> RoleContract | None: ...
