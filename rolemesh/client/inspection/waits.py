"""This module works out why runs wait, from their stored states. So the reasons cost the leader nothing."""

import time
from collections.abc import Iterable
from dataclasses import replace

from rolemesh.client.views import RunWait, optional_datetime
from rolemesh_broker.store.client.store import ClientStore, MeshCounts
from rolemesh_protocol import ids
from rolemesh_protocol.messages.wait_reasons import WaitReason
from rolemesh_protocol.runs.paths import ROOT, step_of
from rolemesh_protocol.runs.records import RunHead, RunStatus
from rolemesh_protocol.runs.states import (
    ENDED,
    ChildRunState,
    DecisionState,
    NodeState,
    RepeatState,
    SignalState,
    SleepState,
    Status,
    TaskState,
    decode_state,
)

_RUNS_PER_STATUS = 10
_NODES_PER_KIND = 20
"""Of a step's nodes that wait in the same way, this many are looked into. The others count as the last of them."""


class WaitReader:
    """A reader answers one question about waits. It reads the state of the roles at most once."""

    def __init__(self, store: ClientStore, counts: MeshCounts | None = None) -> None:
        self._store = store
        self._counts = counts
        self._scans_per_run = 1000
        self._child_runs_left = 50

    async def of_mesh(self) -> list[RunWait]:
        """Return the waits of the oldest unfinished runs. Reading all runs could take minutes."""
        self._scans_per_run = 2
        self._child_runs_left = _RUNS_PER_STATUS
        heads = await self._store.heads(await self._store.waits.oldest_runs(_RUNS_PER_STATUS))
        # An answering run has no waits of its own.
        waits = [wait for head in heads if head and not head.follows for wait in await self.of_run(head)]
        return _merged(((wait.kind, wait.name, wait.role), wait) for wait in waits)

    async def of_run(self, head: RunHead) -> list[RunWait]:
        """Return the waits of a run and of its child runs."""
        if head.status.ended:
            return []
        if head.follows:
            (followed,) = await self._store.heads([head.follows])
            return await self.of_run(followed) if followed else []
        nodes = await self._store.waits.nodes(head.id, self._scans_per_run)
        states = {path: state for path, data in nodes.items() if (state := decode_state(data)).status not in ENDED}
        waits = [_shown(reason, head, None) for reason in await self._of_run(head, states.get(ROOT))]
        if any(wait.kind == "memory" for wait in waits):
            return waits  # Its first tasks would each give the same reason.
        alike: dict[tuple[object, ...], list[str]] = {}
        for path in sorted(states, key=lambda path: (states[path].wake_at or 0, len(path), path)):
            state = states[path]
            alike.setdefault((step_of(path), state.kind, state.status, _role_of(state)), []).append(path)
        for paths in alike.values():
            for path in paths[:_NODES_PER_KIND]:
                count = 1 + len(paths[_NODES_PER_KIND:]) if path == paths[:_NODES_PER_KIND][-1] else 1
                waits += (replace(wait, count=wait.count * count) for wait in await self._at(head, path, states[path]))
        return _merged(
            ((wait.run_id, step_of(wait.path or ""), wait.kind, wait.name, wait.role), wait) for wait in waits
        )

    async def _mesh(self) -> MeshCounts:
        self._counts = self._counts or await self._store.counts()
        return self._counts

    async def _of_run(self, head: RunHead, graph: NodeState | None) -> list[WaitReason]:
        """What holds up the whole run."""
        if not (await self._mesh()).leader:
            return [WaitReason(kind="orchestrator", message="an orchestrator: none is running")]
        if graph and graph.status is Status.NEW and head.in_line:
            return [WaitReason(kind="thread", name=head.thread, message=f"the earlier runs of thread {head.thread}")]
        has_start_ahead = graph.status is Status.NEW if graph else (head.start_at or 0) > time.time()
        if has_start_ahead:
            return [WaitReason(kind="start", message="its time to start", until=head.start_at)]
        if head.status is RunStatus.QUEUED and (why := await self._store.waits.backpressure()):
            return [WaitReason(kind="memory", message=why)]
        if graph is None and head.definition is None:
            return [WaitReason(kind="orchestrator", message="the orchestrator to take it up, after earlier runs")]
        return []

    async def _at(self, head: RunHead, path: str, state: NodeState) -> list[RunWait]:
        if isinstance(state, ChildRunState) and state.child and self._child_runs_left:
            self._child_runs_left -= 1
            (child,) = await self._store.heads([state.child])
            return await self.of_run(child) if child else []
        reason = await self._of_node(head, state)
        return [_shown(reason, head, path, _role_of(state))] if reason else []

    async def _of_node(self, head: RunHead, state: NodeState) -> WaitReason | None:
        match state:
            case SleepState():
                return WaitReason(kind="sleep", message="the end of its sleep", until=state.until)
            case RepeatState(status=Status.WAITING):
                return WaitReason(kind="sleep", message=f"the start of round {state.round}", until=state.wake_at)
            case SignalState(name=name):
                return WaitReason(kind="signal", name=name, message=f"signal {name}", until=state.wake_at)
            case DecisionState():
                (asked,) = await self._store.values([(head.id, state.approval)])
                if asked["kind"] == "user":
                    message = f"the user's answer to: {asked['question']}"
                    return WaitReason(kind="user", name=asked["id"], message=message, until=state.wake_at)
                message = f"a person to decide {asked['id']}" + (f", on tool {asked['tool']}" if asked["tool"] else "")
                if asked["kind"] == "outcome_unknown":
                    message += ", whose call was cut off and may have acted"
                return WaitReason(kind="person", name=asked["id"], message=message, until=state.wake_at)
            case TaskState():
                return await self._of_task(head, state)
        return None

    async def _of_task(self, head: RunHead, state: TaskState) -> WaitReason | None:
        task = ids.task_id(head.id, state.number)
        if state.status is Status.READY:
            return await self._of_ready_task(head, task, state.role)
        if state.status is Status.BACKOFF and state.throttled:
            unknown = WaitReason(
                kind="retry", message="another try of a call that could not start", until=state.wake_at
            )
            return state.reason or unknown
        if state.status is Status.BACKOFF:
            return WaitReason(kind="retry", message=f"attempt {state.attempt}, after a backoff", until=state.wake_at)
        if state.status is Status.RUNNING and state.throttled and state.worker:
            # The call is back on a worker, where it waits for some seconds before it is suspended again.
            is_admitted = await self._store.waits.has_reserved(state.worker, ids.offer_id(task, state.turn))
            return None if is_admitted else state.reason
        return state.reason if state.status is Status.WAITING or (state.throttled and not state.halt) else None

    async def _of_ready_task(self, head: RunHead, task: str, name: str) -> WaitReason:
        mesh = await self._mesh()
        role = mesh.roles.get(name)
        if role and role.paused:
            return WaitReason(kind="paused", name=name, message=f"role {name}, which is paused")
        if not (role and role.workers):
            return WaitReason(kind="no_workers", name=name, message=f"a worker of role {name}: none is running")
        if role.breaker and role.breaker.holding:
            return WaitReason(kind="breaker", name=name, message=f"the open breaker of role {name} to close")
        needs = await self._store.waits.needs(name, task)
        if mesh.catalogue and (reason := await self._store.waits.refusal(needs, mesh.catalogue.limits)):
            return reason
        is_full = role.running >= sum(worker.capacity for worker in role.workers)
        if not is_full and (why := await self._store.waits.backpressure()):
            return WaitReason(kind="memory", message=why)
        if needs and not is_full:
            return WaitReason(kind="limit", name=needs[0].limit, message=f"its turn at limit {needs[0].limit}")
        if head.tenant and not is_full:
            return WaitReason(kind="tenant", name=head.tenant, message="its turn within its tenant's concurrency")
        return WaitReason(kind="busy_workers", name=name, message=f"a free slot of role {name}")


def _role_of(state: NodeState) -> str | None:
    return state.role if isinstance(state, TaskState) else None


def _shown(reason: WaitReason, head: RunHead, path: str | None, role: str | None = None) -> RunWait:
    return RunWait(reason.kind, reason.message, reason.name, optional_datetime(reason.until), head.id, path, role)


def _merged(keyed: Iterable[tuple[tuple[object, ...], RunWait]]) -> list[RunWait]:
    """Make one wait of those that have the same key. It is the one that ends first, with the count of all."""
    merged: dict[tuple[object, ...], RunWait] = {}
    for key, wait in keyed:
        if first := merged.get(key):
            sooner = wait if wait.until and first.until and wait.until < first.until else first
            wait = replace(sooner, count=first.count + wait.count)
        merged[key] = wait
    return list(merged.values())
