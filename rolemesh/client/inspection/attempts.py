"""What the branches of a run's tree did: in brief for all of them, and attempt by attempt for one."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from rolemesh.client.inspection.timeline import Event, Interval, events_by_path, intervals
from rolemesh.client.inspection.tree import Branch, NodeRef
from rolemesh_broker.store.client.store import ClientStore
from rolemesh_protocol.mesh.definition import Definition
from rolemesh_protocol.messages.result import NO_USAGE, Usage
from rolemesh_protocol.messages.waits import Approval
from rolemesh_protocol.runs import backoff as retry
from rolemesh_protocol.runs.calls import JournalEntry
from rolemesh_protocol.runs.records import FailedAttempt
from rolemesh_protocol.runs.states import DecisionState, TaskState

_OUTPUTS = 80
"""Outputs can be large, so only those of the first branches are read."""


@dataclass
class BranchHistory:
    """One branch over time."""

    events: Sequence[Event]
    failures: list[FailedAttempt]
    intervals: list[Interval]
    output: list[Any] = field(default_factory=list)
    """Its output, if it has one and that was read."""


@dataclass
class AttemptInfo:
    number: int
    worker: str | None = None
    started_at: float | None = None
    ended_at: float | None = None
    error: FailedAttempt | None = None
    calls: list[JournalEntry] = field(default_factory=list)
    """Those that it made itself. It may also have replayed calls of earlier attempts."""
    usage: Usage = NO_USAGE


@dataclass
class BranchDetail:
    values: dict[str, Any]
    """Those that it has of `input`, `briefing`, `output` and `notes`."""
    attempts: list[AttemptInfo]
    approval: Approval | None


async def read_histories(
    desk: ClientStore, branches: Sequence[Branch], definition: Definition | None, now: float
) -> dict[NodeRef, BranchHistory]:
    tasks: defaultdict[str, set[str]] = defaultdict(set)
    for branch in branches:
        if branch.step.kind == "task":
            tasks[branch.place.run].add(branch.step.path)
    events = {run: events_by_path(await desk.history(run, 0), paths) for run, paths in tasks.items()}
    errors = iter(await desk.values([(b.place.run, error) for b in branches for error in _errors(b)]))
    traces = {}
    for branch in branches:
        state, own = branch.state, events.get(branch.place.run, {}).get(branch.step.path, [])
        failures = [FailedAttempt.model_validate(next(errors)) for _ in _errors(branch)]
        delays = {}
        if isinstance(state, TaskState) and definition and (role := definition.roles.get(state.role)):
            delays = _delays(state, role.backoff, own, failures)
        traces[branch.place] = BranchHistory(own, failures, intervals(branch.step.path, state, own, delays, now))
    done = [b for b in branches if b.status in ("succeeded", "handled") and b.step.kind != "map"][:_OUTPUTS]
    for branch, output in zip(done, await desk.values([(b.place.run, b.state.output) for b in done]), strict=True):
        traces[branch.place].output.append(output)
    return traces


def _errors(branch: Branch) -> Sequence[str]:
    return branch.state.errors if isinstance(branch.state, TaskState) else ()


def _delays(state: TaskState, base: float, events: Iterable[Event], failures: list[FailedAttempt]) -> dict[int, float]:
    """The orchestrator's backoff depends only on what is stored, so it can be worked out again."""
    after = {failure.attempt: failure.after for failure in failures}
    delays, count = {}, 0
    for event in events:
        if event["type"] == "task_ready" and event["task"].endswith(f".{state.number}"):
            count = 0
        elif event["type"] == "attempt_failed" and event["attempt"] in after:
            count += 1
            delays[event["attempt"]] = retry.backoff(base, count, state.key, after[event["attempt"]])
    return delays


async def read_detail(desk: ClientStore, branch: Branch, trace: BranchHistory) -> BranchDetail:
    state = branch.state
    names = [name for name in ("input", "briefing", "output", "notes") if getattr(state, name, None)]
    if isinstance(state, DecisionState) and state.approval:
        names.append("approval")
    values = dict(zip(names, await desk.values([(branch.place.run, getattr(state, n)) for n in names]), strict=True))
    approval = Approval.model_validate(values.pop("approval")) if "approval" in values else None
    if not isinstance(state, TaskState):
        return BranchDetail(values, [], approval)
    (journal,) = await desk.journals([state.key])
    revision = len((values.get("briefing") or {}).get("feedback", ()))
    calls = [entry for entry in journal if entry.revision == revision]  # Drafts under review share one journal.
    return BranchDetail(values, _attempts(branch.step.path, trace, calls), None)


def _attempts(path: str, trace: BranchHistory, calls: Sequence[JournalEntry]) -> list[AttemptInfo]:
    attempts: dict[int, AttemptInfo] = {}

    def numbered(number: int) -> AttemptInfo:
        return attempts.setdefault(number, AttemptInfo(number))

    for event in trace.events:
        if event["path"] != path:
            continue
        if event["type"] == "attempt_started":
            attempt = numbered(event["attempt"])
            attempt.worker, attempt.started_at = event["worker"], attempt.started_at or event["at"]
        elif event["type"] in ("attempt_succeeded", "attempt_failed", "attempt_lost", "attempt_stopped"):
            numbered(event["attempt"]).ended_at = event["at"]
        elif event["type"] == "model_call" and attempts:
            attempts[max(attempts)].usage += Usage.model_validate(event)
    for failure in trace.failures:
        attempt = numbered(failure.attempt)
        attempt.error, attempt.usage = failure, attempt.usage + (failure.usage or NO_USAGE)
    for entry in calls:
        numbered(entry.attempt).calls.append(entry)
    return [attempts[number] for number in sorted(attempts)]
