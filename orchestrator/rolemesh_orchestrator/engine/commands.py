"""These are the commands that the engine gives to the service. They are committed together with the run's changes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import dataclass_transform

from rolemesh_protocol.cache_keys import CacheInput, RunAttribute
from rolemesh_protocol.dispatch.tickets import Ticket
from rolemesh_protocol.inbox.events import PostedEvent
from rolemesh_protocol.messages.result import AttemptError, Usage
from rolemesh_protocol.messages.teamwork import EmittedEvent
from rolemesh_protocol.messages.wait_reasons import WaitReason
from rolemesh_protocol.messages.waits import Approval, Settlement
from rolemesh_protocol.runs.records import DeadLetter, RunHead


@dataclass_transform()
class Command:
    """The base class of all commands. It makes each subclass a dataclass."""

    def __init_subclass__(cls) -> None:
        dataclass(cls)


class Enqueue(Command):
    """Hand a ready task to dispatch, which offers it when its role has a free slot."""

    ticket: Ticket


class Dequeue(Command):
    """Take a ready task back from dispatch."""

    task: str


class BeginBackoff(Command):
    """Count a task that waits outside dispatch. Without a reason from a worker, it waits for a retry."""

    task: str
    role: str
    reason: WaitReason | None
    wake_at: float


class EndBackoff(Command):
    """Stop counting a task that was in backoff."""

    task: str


class CountLostAttempt(Command):
    """Count an attempt that was lost with its process. Unlike a failed one, it is not reported to the breaker."""

    role: str


class WithdrawOffer(Command):
    """Take back an offer that no worker has claimed. The engine then gets Returned, or Started if it was too late."""

    role: str
    offer: str


class StopAttempt(Command):
    """Ask a worker to end an attempt."""

    worker: str
    offer: str


class RevokeLease(Command):
    """End a worker's lease on an offer. The engine then gets Lost, or Replied if it was too late."""

    worker: str
    offer: str


class PostEvent(Command):
    """Put an event in the inbox, usually for another run."""

    event: PostedEvent


class StartChild(Command):
    """Store and submit a child run."""

    head: RunHead
    values: dict[str, bytes]


class StoreDeadLetter(Command):
    """Store a failed task as a dead letter."""

    letter: DeadLetter


class CloseDeadLetter(Command):
    """Remove a dead letter that was redriven or discarded."""

    id: str
    role: str


class ReportAttempt(Command):
    """Tell the role's circuit breaker how an attempt went."""

    role: str
    first: bool
    """Whether the task has used no retry yet."""
    error: AttemptError | None
    task: str
    waits: bool = False
    """Whether the attempt has not ended, but waits for a person or a delegate."""


class CacheResult(Command):
    """Put a result in the cache."""

    role: str
    revision: str
    input: CacheInput
    result: bytes
    seconds: float
    reads: Sequence[RunAttribute]


class FindStaleResult(Command):
    """Look up a cached result of any age, and call `Execution.stale_result_found` within the same batch."""

    path: str
    role: str
    input: CacheInput


class StoreApproval(Command):
    """Store a question for a person, when it is asked and again when it is closed."""

    approval: Approval


class SettleWait(Command):
    """Write how a wait ended into a task's journal."""

    journal: str
    key: int
    settlement: Settlement


class ChargeUsage(Command):
    """Add usage to a role's totals, and to the budgets in `scopes`, which have not counted it yet."""

    role: str
    usage: Usage
    scopes: tuple[str, ...]
    reported: bool
    """Whether a handler reported the usage, for calls of its own."""


class JoinThread(Command):
    """Queue the run in its thread. The engine gets FirstInThread when the run may start."""

    thread: str


class LeaveThread(Command):
    """Take the run out of its thread's queue, so that the next run may start."""

    thread: str


class AssignThread(Command):
    """Give a thread's later turns to a person. With no reason, give them back to the roles."""

    thread: str
    reason: str | None


class AnnounceEnd(Command):
    """Act on the end of a run: add its turn to its thread, and send its webhooks."""

    head: RunHead


class EmitEvent(Command):
    """Start the runs that an emitted event triggers. `key` makes sure that each starts only once."""

    key: str
    event: EmittedEvent
