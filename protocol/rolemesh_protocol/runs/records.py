"""What is kept about runs and dead letters, and read by clients."""

from enum import StrEnum
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from rolemesh_protocol.mesh.model import Guards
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

FORMAT = 1
"""The version of everything that is stored."""

REDACTION_WARNING = "the run was redacted: "
"""The start of the warning that a redacted run carries. The names of the redacted fields follow it."""


class RunStatus(StrEnum):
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
    """The node that waits for a child run."""

    run_id: Id
    path: Id


class KeptStep(Message):
    skipped: bool
    output: str
    notes: str


class Inheritance(Message):
    """What a fork from a step takes over from its original. Values appear as digests."""

    step: str
    step_input: str | None
    steps: dict[str, KeptStep]
    board: dict[str, tuple[int, str | None, str | None, float]]


class RunHead(BaseModel):
    """A run without its nodes. `input`, `output` and `metadata` are digests of its stored values."""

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
    root_submitted_at: float | None = None
    """A child run's tasks are as old as the run that was submitted."""
    started_at: float | None = None
    ended_at: float | None = None
    deadline: float | None = None
    error: Failure | None = None
    usage: Usage = NO_USAGE
    warnings: tuple[Readable, ...] = ()
    definition: str | None = None
    """The digest of the workflows and role policies that the run is pinned to."""
    parent: Parent | None = None
    depth: int = 0
    has_fallback: bool = False
    """If this child run fails, an `on_error` in a run above it has another way to get the output."""
    forked_from: str | None = None
    last_fork: str | None = None
    """The fork in which a redrive last went on with this run."""
    inheritance: str | None = None
    """The digest of its Inheritance."""
    thread: Id | None = None
    in_line: bool = False
    """It has a place in its thread's order, which it gives up when it ends or waits for a person."""
    handover: Readable | None = None
    """Why the run has been handed over to a person."""
    budgets: tuple[ScopedBudget, ...] = ()
    """Its own, and those of the runs above it."""
    raised: ScopedBudget | None = None
    """The budget that it was resumed with."""
    pinned: str | None = None
    """The digest of its constraints, those of the runs above it first."""
    chain: int = 0
    """How many events in a row led to it."""
    origin: Id | None = None
    """The submitted run that began that chain."""
    numbered: int = 0
    """Tasks and child runs so far."""
    descendants: int = 0
    """Child runs at all depths so far."""
    clock: int = 0
    """Counts the nodes that have ended, to put them in order."""
    redacted: bool = False
    """Whether values of the run were blanked. A redacted run cannot be resumed or forked."""

    @model_validator(mode="after")
    def _read_redaction_warning(self) -> Self:
        """Release 0.1.0 stored no `redacted` field, and marked a redacted run only with the warning."""
        if self.warnings and any(warning.startswith(REDACTION_WARNING) for warning in self.warnings):
            self.redacted = True
        return self

    def encode(self) -> bytes:
        return self.__pydantic_serializer__.to_json(self, exclude_defaults=True)


class FailedAttempt(AttemptError):
    attempt: int
    at: float
    worker: str | None = None


class DeadLetter(Message):
    """A task or a message that the mesh gave up on."""

    id: str
    kind: Literal["task", "undo", "message"]
    at: float
    code: Readable
    message: Readable
    role: str | None = None
    run_id: str | None = None
    workflow: str | None = None
    step: str | None = None
    path: str | None = None
    attempts: tuple[FailedAttempt, ...] = ()
    envelope: Any = None
    """A task's request. For a stray message, the start of its text."""


class WorkerInfo(Message):
    """A worker, as it describes itself."""

    id: str
    role: str
    host: str
    pid: int
    started_at: float
    capacity: int
    """Its concurrency less its stuck handlers. Nothing while it drains."""
    revision: str


class RoleContract(Message):
    """What the newest worker of a role takes and gives."""

    revision: str
    input_schema: dict[str, Any]
    output_schema: dict[str, Any]


class BreakerState(Message):
    """A circuit breaker that is not closed."""

    opened_at: float
    reason: Readable
    successes_needed: int
    holding: bool = True
    """False once `max_hold` has passed."""


class Catalogue(Message):
    """What the leading orchestrator's mesh.yaml defines."""

    roles: tuple[str, ...]
    workflows: tuple[str, ...]
    max_backlog: int
    guards: dict[str, Guards] = Field(default_factory=dict)
    """By role. Workers apply them also to runs that are pinned to an earlier definition."""
