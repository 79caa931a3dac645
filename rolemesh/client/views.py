"""What the client gives back."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Self

from rolemesh_broker.store.client.store import MeshCounts
from rolemesh_protocol.errors import Code, RolemeshError
from rolemesh_protocol.ids import trace_of
from rolemesh_protocol.messages.result import Failure, Usage
from rolemesh_protocol.runs.records import RunHead, RunStatus


def to_datetime(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def optional_datetime(seconds: float | None) -> datetime | None:
    return None if seconds is None else to_datetime(seconds)


@dataclass(frozen=True)
class RunInfo:
    """A run at one moment."""

    id: str
    workflow: str
    status: RunStatus
    output: Any
    error: Failure | None
    usage: Usage
    warnings: tuple[str, ...]
    priority: int
    trace_id: str
    submitted_at: datetime
    started_at: datetime | None
    ended_at: datetime | None
    deadline: datetime | None
    forked_from: str | None
    thread: str | None

    @classmethod
    def of(cls, head: RunHead, output: Any = None) -> Self:
        return cls(
            head.id,
            head.workflow,
            head.status,
            output,
            head.error,
            head.usage,
            head.warnings,
            head.priority,
            trace_of(head.traceparent),
            to_datetime(head.submitted_at),
            optional_datetime(head.started_at),
            optional_datetime(head.ended_at),
            optional_datetime(head.deadline),
            head.forked_from,
            head.thread,
        )


@dataclass(frozen=True)
class StepInfo:
    """A step, an item of one, or a try inside either. `path` says which: `draft`, `draft/3`, `draft/3/try`."""

    path: str
    kind: str
    status: str
    error: Failure | None
    """Also set where `on_error` dealt with it."""
    started_at: datetime | None
    ended_at: datetime | None
    undone: bool
    outdated: bool
    """It was built on a key of the blackboard that has since been corrected."""
    role: str | None = None
    task_id: str | None = None
    attempts: int | None = None
    cached: bool = False
    child: str | None = None
    usage: Usage | None = None


@dataclass(frozen=True)
class RunEvent:
    """One entry of a run's history."""

    at: datetime
    type: str
    path: str | None
    details: dict[str, Any]


@dataclass(frozen=True)
class RoleStatus:
    name: str
    workers: int
    capacity: int
    backlog: int
    running: int
    dead_letters: int
    paused: bool
    breaker: str
    """`closed`, `open`, or `exhausted` once it has held tasks for as long as it may."""
    breaker_reason: str | None
    pids: tuple[int, ...]
    usage: Usage
    """Of all its tasks so far."""


@dataclass(frozen=True)
class MeshStatus:
    leader: str | None
    inbox: int
    """Events that the orchestrator has yet to handle."""
    dead_letters: int
    approvals: int
    runs: dict[RunStatus, int]
    roles: dict[str, RoleStatus]

    @classmethod
    def of(cls, census: MeshCounts) -> Self:
        roles = {
            name: RoleStatus(
                name,
                len(role.workers),
                sum(worker.capacity for worker in role.workers),
                max(0, role.tickets - role.running),
                role.running,
                role.letters,
                role.paused,
                "closed" if role.breaker is None else "open" if role.breaker.holding else "exhausted",
                role.breaker.reason if role.breaker else None,
                tuple(worker.pid for worker in role.workers),
                role.usage,
            )
            for name, role in census.roles.items()
        }
        return cls(census.leader, census.inbox, census.letters, census.approvals, census.runs, roles)


class RunFailed(RolemeshError):
    """The run failed or was cancelled. `code` and `step` say why and where."""

    def __init__(self, run: RunInfo) -> None:
        self.run = run
        self.error = error = run.error or Failure(code=Code.INTERNAL_ERROR, message="no cause was recorded")
        self.step = error.step
        where = f" at step {error.step}" if error.step else ""
        super().__init__(f"run {run.id} {run.status}{where}: {error.code}: {error.message}", code=error.code)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.run,)
