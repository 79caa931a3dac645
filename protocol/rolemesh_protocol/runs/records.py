"""These are the stored records of runs, dead letters, workers and roles, which clients also read."""

from enum import StrEnum
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from rolemesh_protocol import ids, jsonvalue, tenants
from rolemesh_protocol.cache_keys import CacheInput
from rolemesh_protocol.errors import Conflict
from rolemesh_protocol.mesh.model import Guards, Limit
from rolemesh_protocol.messages.result import (
    NO_USAGE,
    AttemptError,
    Failure,
    Id,
    Message,
    Readable,
    ScopedBudget,
    Usage,
)

FORMAT = 2
"""This is the version number of the stored format."""

REDACTION_WARNING = "the run was redacted: "
"""The start of the warning that a redacted run carries. The names of the redacted fields follow it."""


class RunStatus(StrEnum):
    """A run's status says whether it has started, only waits, or has ended, and how."""

    QUEUED = "queued"
    RUNNING = "running"
    WAITING = "waiting"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def ended(self) -> bool:
        return self in ("succeeded", "failed", "cancelled")


class Parent(Message):
    """This names the node, in the parent run, that waits for a child run."""

    run_id: Id
    path: Id


class KeptStep(Message):
    """A kept step is a finished step that a fork takes over and does not run again."""

    skipped: bool
    output: str
    notes: str


class Inheritance(Message):
    """This is what a fork from a step takes over from the original run. Values appear as digests."""

    step: str
    step_input: str | None
    steps: dict[str, KeptStep]
    board: dict[str, tuple[int, str | None, str | None, float]]


class UnreadSignal(Message):
    """This is a signal that no node has waited for yet. `value` is a digest."""

    name: str
    value: str


class RunHead(BaseModel):
    """A run's head is its record without its nodes. `input`, `output` and `metadata` are digests of stored values."""

    format: int
    id: str
    workflow: str
    status: RunStatus = RunStatus.QUEUED
    priority: int = 5
    input: str
    output: str | None = None
    metadata: str | None = None
    traceparent: str
    submitted_at: float
    start_at: float | None = None
    """The run does not start before this time."""
    root_submitted_at: float | None = None
    """In a child run, the submission time of the root run. Dispatch orders the child's tasks by it."""
    started_at: float | None = None
    ended_at: float | None = None
    deadline: float | None = None
    error: Failure | None = None
    usage: Usage = NO_USAGE
    warnings: tuple[Readable, ...] = ()
    handled_failures: int = 0
    """Once the run has ended, the number of failures that `on_error` dealt with, in child runs too."""
    definition: str | None = None
    """The digest of the workflows and role policies that the run started with, and keeps to its end."""
    parent: Parent | None = None
    depth: int = 0
    has_fallback: bool = False
    """Whether an `on_error` in a run above this child run has another way to get the output if it fails."""
    forked_from: str | None = None
    last_fork: str | None = None
    """The fork in which the latest redrive continued this run."""
    inheritance: str | None = None
    """In a fork, the digest of its Inheritance."""
    tenant: Id | None = None
    """The customer that the run belongs to. Its children and the runs that it triggers have the same one."""
    thread: Id | None = None
    in_line: bool = False
    """Whether the run has a place in its thread's queue. It gives that up when it ends or waits for a person."""
    answered: Id | None = None
    """The id of the question that this run's input answered. The run then only follows the run that asked."""
    answering_runs: tuple[Id, ...] = ()
    """The runs that answered this run's questions, and that end when it does."""
    handover: Readable | None = None
    """Why the run has been handed over to a person."""
    budgets: tuple[ScopedBudget, ...] = ()
    """The run's own budget, and those of the runs above it."""
    raised: ScopedBudget | None = None
    """The budget that the run was resumed with."""
    pinned: str | None = None
    """The digest of the run's pinned constraints, which start with those of the runs above it."""
    chain: int = 0
    """The length of the chain of triggers that led to this run."""
    origin: Id | None = None
    """The submitted run that began that chain."""
    origin_thread: str | None = None
    """The tag of that run's thread. Erasing the thread erases this run too, even after that run has expired."""
    signals: tuple[UnreadSignal, ...] = ()
    """The unread signals, oldest first. They are here because they may come before the run has any node."""
    numbered: int = 0
    """The number of tasks, child runs, waits and rounds so far. Ids are made from it."""
    descendants: int = 0
    """The number of child runs so far, at all depths."""
    clock: int = 0
    """A logical clock that counts the nodes that have ended, to put them in order."""
    redacted: bool = False
    """Whether values of the run were blanked. A redacted run cannot be resumed or forked."""

    @model_validator(mode="after")
    def _read_redaction_warning(self) -> Self:
        """Release 0.1.0 stored no `redacted` field, and marked a redacted run only with the warning."""
        if self.warnings and any(warning.startswith(REDACTION_WARNING) for warning in self.warnings):
            self.redacted = True
        return self

    def cache_input(self, task_input: Any, min_confidence: float | None) -> CacheInput:
        """Return everything that the cached result of a task in this run may depend on."""
        request = jsonvalue.fingerprint([task_input, min_confidence, self.pinned])
        return CacheInput(request, self.metadata, self.thread, self.tenant)

    @property
    def follows(self) -> str | None:
        """The id of the run whose question this run answered, if any."""
        return ids.root_of(ids.run_of(self.answered)) if self.answered else None

    def refuse_if_following(self, verb: str) -> None:
        if self.follows:
            raise Conflict(f"run {self.id} only answered a question of run {self.follows}. {verb} that run instead")

    @property
    def due_at(self) -> float:
        """The time from which the run may start. Its deadline, its duration and its place in queues count from here."""
        return max(self.submitted_at, self.start_at or 0)

    @property
    def thread_key(self) -> str:
        """The name of the run's thread in the store, which differs from tenant to tenant. It is empty without one."""
        return tenants.thread_key(self.tenant, self.thread) if self.thread else ""

    def encode(self) -> bytes:
        return self.__pydantic_serializer__.to_json(self, exclude_defaults=True)


class FailedAttempt(AttemptError):
    """This records one failed attempt at a task: its error, its time and its worker."""

    attempt: int
    at: float
    worker: str | None = None


class DeadLetter(Message):
    """A dead letter is a task or a message that the mesh gave up on."""

    id: str
    kind: Literal["task", "undo", "message"]
    at: float
    code: Readable
    message: Readable
    role: str | None = None
    run_id: str | None = None
    tenant: str | None = None
    workflow: str | None = None
    step: str | None = None
    path: str | None = None
    attempts: tuple[FailedAttempt, ...] = ()
    envelope: Any = None
    """The task's request. For an invalid message, the start of its text."""


class WorkerInfo(Message):
    """This is what a worker reports about itself."""

    id: str
    role: str
    host: str
    pid: int
    started_at: float
    capacity: int
    """The worker's concurrency minus its stuck handlers, or 0 while it drains."""
    revision: str
    """The role's code version."""


class RoleContract(Message):
    """A role's contract holds the input and output schemas that its newest worker declared."""

    revision: str
    """That worker's code version."""
    input_schema: dict[str, Any]
    output_schema: dict[str, Any]


class BreakerState(Message):
    """This is the stored state of a circuit breaker that is not closed."""

    opened_at: float
    reason: Readable
    successes_needed: int
    holding: bool = True
    """Whether the breaker still holds tasks back. It stops once `max_hold` has passed."""


class Catalogue(Message):
    """The catalogue tells clients what the leader's mesh.yaml defines."""

    roles: tuple[str, ...]
    workflows: tuple[str, ...]
    max_backlog: int
    guards: dict[str, Guards] = Field(default_factory=dict)
    """The current guards, by role. Workers also apply them to runs that started under an earlier definition."""
    streams: dict[str, bool | Literal["drafts"]] = Field(default_factory=dict)
    """The setting `stream` of each role that has it."""
    limits: dict[str, Limit] = Field(default_factory=dict)
    """The limits, by which a client tells why a task waits."""
    evidence: tuple[str, ...] = ()
    """The roles whose evidence is checked."""
    files: tuple[str, ...] = ()
    """The ids of the files that mesh.yaml names. The sweep of files finds them here, and keeps them."""
