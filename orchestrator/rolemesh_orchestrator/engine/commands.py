"""What the engine asks the service to do. All of it is committed together with the run's changes."""

from collections.abc import Sequence
from dataclasses import dataclass

from rolemesh_protocol.cache_keys import CacheInput, RunAttribute
from rolemesh_protocol.dispatch.tickets import Ticket
from rolemesh_protocol.inbox.events import PostedEvent
from rolemesh_protocol.messages.result import AttemptError, Usage
from rolemesh_protocol.messages.teamwork import EmittedEvent
from rolemesh_protocol.messages.waits import Approval, Settlement
from rolemesh_protocol.runs.records import DeadLetter, RunHead


@dataclass(frozen=True, slots=True)
class Enqueue:
    ticket: Ticket


@dataclass(frozen=True, slots=True)
class Dequeue:
    task: str


@dataclass(frozen=True, slots=True)
class WithdrawOffer:
    """Take back an offer, unless a worker has claimed it. Answered by Returned, or overtaken by Started."""

    role: str
    offer: str


@dataclass(frozen=True, slots=True)
class StopAttempt:
    """Ask a worker to end an attempt."""

    worker: str
    offer: str


@dataclass(frozen=True, slots=True)
class RevokeLease:
    """End a lease, unless the reply has been posted. Answered by Lost, or overtaken by Replied."""

    worker: str
    offer: str


@dataclass(frozen=True, slots=True)
class PostEvent:
    """An event for another run."""

    event: PostedEvent


@dataclass(frozen=True, slots=True)
class StartChild:
    head: RunHead
    values: dict[str, bytes]


@dataclass(frozen=True, slots=True)
class StoreDeadLetter:
    letter: DeadLetter


@dataclass(frozen=True, slots=True)
class CloseDeadLetter:
    id: str
    role: str


@dataclass(frozen=True, slots=True)
class ReportAttempt:
    """How an attempt went, for the role's circuit breaker."""

    role: str
    first: bool
    """The task has used no retry yet."""
    error: AttemptError | None
    task: str = ""
    waits: bool = False
    """The attempt has not ended: it waits for a person or a delegate."""


@dataclass(frozen=True, slots=True)
class CacheResult:
    """Put a result in the cache."""

    role: str
    revision: str
    input: CacheInput
    result: bytes
    seconds: float
    reads: Sequence[RunAttribute]


@dataclass(frozen=True, slots=True)
class FindStaleResult:
    """Look up a result of any age. Answered within the same batch."""

    path: str
    role: str
    input: CacheInput


@dataclass(frozen=True, slots=True)
class StoreApproval:
    """Store a question, new or decided."""

    approval: Approval


@dataclass(frozen=True, slots=True)
class SettleWait:
    """Write how a wait ended into a task's journal."""

    journal: str
    key: int
    settlement: Settlement


@dataclass(frozen=True, slots=True)
class ChargeUsage:
    """Add to a role's totals, and to budgets that have not counted this yet."""

    role: str
    usage: Usage
    scopes: tuple[str, ...] = ()
    reported: bool = False
    """By a handler, for calls of its own."""


@dataclass(frozen=True, slots=True)
class JoinThread:
    """Answered by Turn."""

    thread: str


@dataclass(frozen=True, slots=True)
class LeaveThread:
    thread: str


@dataclass(frozen=True, slots=True)
class AssignThread:
    """Give a thread's later turns to a person, or with no reason back to the roles."""

    thread: str
    reason: str | None


@dataclass(frozen=True, slots=True)
class AnnounceEnd:
    head: RunHead


@dataclass(frozen=True, slots=True)
class EmitEvent:
    key: str
    event: EmittedEvent


Command = (
    Enqueue
    | Dequeue
    | WithdrawOffer
    | StopAttempt
    | RevokeLease
    | PostEvent
    | StartChild
    | StoreDeadLetter
    | CloseDeadLetter
    | ReportAttempt
    | CacheResult
    | FindStaleResult
    | EmitEvent
    | AnnounceEnd
    | StoreApproval
    | SettleWait
    | ChargeUsage
    | JoinThread
    | LeaveThread
    | AssignThread
)
