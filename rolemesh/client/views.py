"""These are the read-only values that the client returns."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Self, cast

from rolemesh_broker.store.client.store import MeshCounts, RoleCounts
from rolemesh_protocol.access import Scope, grants
from rolemesh_protocol.errors import Code, RolemeshError
from rolemesh_protocol.ids import trace_of
from rolemesh_protocol.mesh.graph import reachable_roles, with_child_workflows
from rolemesh_protocol.mesh.model import Mesh
from rolemesh_protocol.messages.result import Failure, Usage
from rolemesh_protocol.messages.wait_reasons import WaitKind
from rolemesh_protocol.runs.records import RunHead, RunStatus


def to_datetime(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def optional_datetime(seconds: float | None) -> datetime | None:
    return None if seconds is None else to_datetime(seconds)


@dataclass(frozen=True)
class RunInfo:
    """A snapshot of one run."""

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
    tenant: str | None = None
    parent: str | None = None
    """For a child run, the id of the run that started it."""
    handled_failures: int = 0
    """Once the run has ended, the number of steps and items that failed under `on_error`, in child runs too."""
    preview: str | None = field(default=None, compare=False)
    """In a list of runs, the start of the input on one line."""

    @classmethod
    def of(cls, head: RunHead, output: Any = None, preview: str | None = None) -> Self:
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
            head.tenant,
            head.parent.run_id if head.parent else None,
            head.handled_failures,
            preview,
        )


@dataclass(frozen=True)
class StepInfo:
    """A snapshot of a step, or of a node inside it. Its `path` is like `draft`, `draft/3` or `draft/3/try`."""

    path: str
    kind: str
    status: str
    error: Failure | None
    """The error is also set if `on_error` handled it."""
    started_at: datetime | None
    ended_at: datetime | None
    undone: bool
    outdated: bool
    """Whether the step used a blackboard key that has since been corrected."""
    role: str | None = None
    task_id: str | None = None
    attempts: int | None = None
    cached: bool = False
    child: str | None = None
    usage: Usage | None = None


@dataclass(frozen=True)
class Steps:
    """A slice of a run's steps, with their total number."""

    items: list[StepInfo]
    total: int


@dataclass(frozen=True)
class RunWait:
    """One thing that a run waits for."""

    kind: WaitKind
    message: str
    """The reason in words, which reads well after "waits for"."""
    name: str | None
    """The limit, model, role, signal, thread or approval that the wait is about."""
    until: datetime | None
    """When the wait ends, expires or resets, if that is known."""
    run_id: str
    """The run that waits, which may be a child run. A signal has to be sent to this one."""
    path: str | None
    role: str | None
    """The role of the task, if a task waits to start or to go on with a call."""
    count: int = 1
    """How many parts wait for the same thing. The other fields describe the one whose wait ends first."""

    def describe(self) -> str:
        """Say what is waited for and until when, in local time."""
        if self.until is None:
            return self.message
        word = {"sleep": "at", "retry": "at", "start": "at", "signal": "expires", "person": "expires"}.get(
            self.kind, "until"
        )
        return f"{self.message} ({word} {self.until.astimezone():%Y-%m-%d %H:%M:%S %Z})"


@dataclass(frozen=True)
class RunEvent:
    """One event of a run's history. `details` holds the fields that are particular to its `type`."""

    at: datetime
    type: str
    path: str | None
    details: dict[str, Any]


@dataclass(frozen=True)
class StreamEvent(RunEvent):
    """One event of a run's stream: a `delta` or `reset` of the text at `path`, or else a history event."""

    text: str
    """The text that a `delta` adds, or the question of a `user_asked`. It is empty in every other event."""
    id: str
    """Give this to `stream` as `after`, to go on after this event."""


@dataclass(frozen=True)
class RoleHold:
    """One reason for which a role's tasks do not start, or would not if it had any."""

    kind: WaitKind
    message: str
    """The reason in words, which reads well after "waits for"."""
    name: str | None
    until: datetime | None
    tasks: int | None
    """How many tasks wait for it, if that is known."""


@dataclass(frozen=True)
class RoleStatus:
    """A snapshot of one role's workers, backlog and breaker."""

    name: str
    workers: int
    capacity: int
    backlog: int
    running: int
    dead_letters: int
    paused: bool
    breaker: str
    """This is `closed` or `open`, or `exhausted` once the breaker has held tasks for as long as it may."""
    breaker_reason: str | None
    pids: tuple[int, ...]
    usage: Usage
    """The total usage of all the role's tasks so far."""
    holds: tuple[RoleHold, ...] = ()
    """Every reason for which the role is held, if waits were asked for."""

    @classmethod
    def of(cls, name: str, role: RoleCounts) -> Self:
        breaker = "closed"
        if role.breaker:
            breaker = "open" if role.breaker.holding else "exhausted"
        return cls(
            name=name,
            workers=len(role.workers),
            capacity=sum(worker.capacity for worker in role.workers),
            backlog=max(0, role.tickets - role.running) + sum(group.backlog for group in role.backoffs),
            running=role.running,
            dead_letters=role.letters,
            paused=role.paused,
            breaker=breaker,
            breaker_reason=role.breaker.reason if role.breaker else None,
            pids=tuple(worker.pid for worker in role.workers),
            usage=role.usage,
        )


@dataclass(frozen=True)
class MeshStatus:
    """A snapshot of the whole mesh: its leader, its counts of runs, and its roles."""

    leader: str | None
    inbox: int
    """The number of inbox events that the orchestrator has yet to handle."""
    dead_letters: int
    approvals: int
    runs: dict[RunStatus, int]
    roles: dict[str, RoleStatus]
    waits: tuple[RunWait, ...] = ()
    """What the oldest unfinished runs wait for, if that was asked for."""

    @classmethod
    def of(cls, counts: MeshCounts) -> Self:
        roles = {name: RoleStatus.of(name, role) for name, role in counts.roles.items()}
        return cls(counts.leader, counts.inbox, counts.letters, counts.approvals, counts.runs, roles)


@dataclass(frozen=True)
class RunIds:
    """The runs that a request has started, or has made go on."""

    ids: list[str]


@dataclass(frozen=True)
class RedrivePreview:
    """What a redrive would do in one run."""

    run_id: str
    forks: bool
    """Whether the run has succeeded, so that a fork of it would go on."""
    writes: list[str]
    """The writes that may be repeated."""


@dataclass(frozen=True)
class Identity:
    """The mesh that a server belongs to, and what a caller's token may do there."""

    mesh: str
    scopes: tuple[str, ...]
    tenant: str | None

    def may(self, scope: Scope) -> bool:
        return grants(cast(tuple[Scope, ...], self.scopes), scope)


@dataclass(frozen=True)
class WorkflowSummary:
    """What a caller needs in order to submit many runs of a workflow."""

    input: dict[str, Any] | None = None
    """The JSON Schema of the input."""
    shortest_timeout: float | None = None
    """The shortest deadline or queue timeout that a run can meet, in seconds."""

    @classmethod
    def of(cls, mesh: Mesh, name: str) -> Self:
        workflows = [mesh.workflows[each] for each in with_child_workflows(mesh, name)]
        timeouts = [each.deadline for each in workflows]
        timeouts += [step.queue_timeout for each in workflows for step in each.steps.values()]
        timeouts += [mesh.roles[role].queue_timeout for role in reachable_roles(mesh, name)]
        return cls(mesh.workflows[name].input, min(filter(None, timeouts), default=None))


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
