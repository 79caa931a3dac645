"""The replayer stands in for the orchestrator. It feeds the engine events in the recorded order, at recorded times."""

import heapq
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

from rolemesh.replay.json_diff import first_difference
from rolemesh.replay.recording import Recording
from rolemesh.replay.result import ReplayResult, StopReplay, compare_step, conclude
from rolemesh.replay.tasks import MatchedTask, TaskReplayer
from rolemesh_orchestrator.engine import commands
from rolemesh_orchestrator.engine.compiler import CompiledMesh
from rolemesh_orchestrator.engine.execution import Execution
from rolemesh_orchestrator.engine.interpreter import InMemoryInterpreter
from rolemesh_orchestrator.engine.nodes.decision import Decision
from rolemesh_orchestrator.engine.nodes.repeat import Repeat
from rolemesh_orchestrator.engine.nodes.signal import WaitForSignal
from rolemesh_orchestrator.engine.nodes.sleep import Sleep
from rolemesh_orchestrator.engine.nodes.suspension import SuspendableTask
from rolemesh_orchestrator.engine.nodes.task import Task, TaskOffer
from rolemesh_orchestrator.engine.tree import Node
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.dispatch.tickets import Ticket
from rolemesh_protocol.inbox import events
from rolemesh_protocol.messages.envelope import Envelope
from rolemesh_protocol.messages.result import Result
from rolemesh_protocol.messages.waits import Approval
from rolemesh_protocol.runs import history
from rolemesh_protocol.runs.paths import parent_path
from rolemesh_protocol.runs.records import RunHead
from rolemesh_protocol.runs.states import SignalState, Status

_SET_ON_SUBMISSION = {
    *("format", "id", "workflow", "priority", "input", "metadata", "traceparent", "submitted_at", "pinned"),
    *("inheritance", "forked_from", "raised", "tenant"),
}
_FINISHED = (Status.SUCCEEDED, Status.FAILED)

_Action = Callable[[], Awaitable[None]]


@dataclass(order=True, frozen=True)
class _Scheduled:
    """An action that is due. `rank` orders the actions, and the clock is moved on to `at` before each."""

    rank: tuple[float, int, int]
    at: float = field(compare=False)
    action: _Action | None = field(compare=False)


class Replayer(InMemoryInterpreter):
    """Replays one recorded run with its child runs. With `only`, it stops when the task at that path has ended."""

    def __init__(
        self, root: Recording, mesh: CompiledMesh, tasks: TaskReplayer, result: ReplayResult, only: str | None
    ) -> None:
        super().__init__(mesh, root.began if root.states else root.head.ended_at or root.began)
        self._root = root
        self._tasks = tasks
        self._result = result
        self._only = only
        self._recordings: dict[str, Recording | None] = {root.head.id: root}
        self._prefixes = {root.head.id: ""}
        """For each run, the path that leads to it from the top run."""
        self._scheduled: list[_Scheduled] = []
        self._serial = count()
        self._awaited: set[tuple[str, str, float | None]] = set()

    async def play(self, values: dict[str, Any]) -> None:
        recorded = self._root.head
        recorded.refuse_if_following("Replay")
        head = RunHead.model_validate(recorded.model_dump(include=_SET_ON_SUBMISSION))
        self.admit(head, {digest: jsonvalue.dumps(value) for digest, value in values.items()})
        if recorded.status == "cancelled" and not self._root.states:
            await self._cancel()
        elif at := self._root.cancelled_at:
            self._schedule((at, 0), at, self._cancel)
        self._schedule((math.inf, 2), recorded.ended_at or 0, None)  # Last, fire timers such as the deadline.
        self._drain_inbox()
        while self._scheduled:
            due = heapq.heappop(self._scheduled)
            self._advance(due.at)
            if due.action:
                await due.action()
                self._drain_inbox()
        conclude(self._result, self._root, self.loaded[head.id], self._only)

    # The clock, the inbox and the engine's commands.

    def _schedule(self, rank: tuple[float, int], at: float, action: _Action | None) -> None:
        heapq.heappush(self._scheduled, _Scheduled((*rank, next(self._serial)), at, action))

    def _schedule_end(self, node: Node[Any], action: _Action) -> None:
        """Schedule the action for when the node ended in the recording.

        A node that never finished comes last, because something else should end it first, such as a handover.
        """
        recording = self._recordings[node.run.id]
        recorded = recording.states.get(node.path) if recording else None
        if recorded and recorded.status in _FINISHED and recorded.ended_at:
            self._schedule((recorded.ended_at, recorded.order), recorded.ended_at, action)
            return
        was_suspended = recording and recording.events(history.AttemptSuspended, node.path)
        at = self._root.head.ended_at if isinstance(node, Task) else None
        if recorded:
            at = recorded.ended_at
        self._schedule((math.inf, 0 if was_suspended else 1), at or 0, action)

    def _advance(self, until: float) -> None:
        self.now = max(self.now, until)
        for run_id, execution in list(self.loaded.items()):
            if execution.has_due_timer(self.now):
                self.act(run_id, lambda run: run.advance(self.now))
        self._drain_inbox()

    def _drain_inbox(self) -> None:
        while self.inbox:
            self.deliver()

    def _full_path(self, node: Node[Any]) -> str:
        return self._prefixes[node.run.id] + node.path

    def commit(self, execution: Execution) -> None:
        """Carry out the commands, and then compare each step that has changed with its recording."""
        super().commit(execution)
        run = execution.run
        steps = [run.nodes[path] for path in run.changes.paths if path and "/" not in path and path in run.nodes]
        for path in sorted(run.changes.paths & run.nodes.keys()):
            self._take_over_wait(run.nodes[path])
        run.changes.paths.clear()
        for step in sorted(steps, key=lambda step: step.state.order):
            compare_step(self._result, self._recordings[run.id], step, self._full_path(step))

    def _take_over_wait(self, node: Node[Any]) -> None:
        """End a new sleep, pause or wait for a signal when it ended in the recording, and not by its own timer."""
        if node.state.status is not Status.WAITING or not isinstance(node, Sleep | WaitForSignal | Repeat):
            return
        recording = self._recordings[node.run.id]
        recorded = recording.states.get(node.path) if recording else None
        if isinstance(node, WaitForSignal):
            if (wait := (node.run.id, node.path, node.state.number)) not in self._awaited:
                self._awaited.add(wait)
                node.set_timer(None)
                self._schedule_end(node, partial(self._signal, node))
        elif node.state.wake_at is not None:
            node.set_timer(None)
            if isinstance(node, Repeat) and recording:
                recorded = recording.states.get(f"{node.path}/{node.state.round}")
                if recorded or recording.outcome(node.path):
                    at = (recorded and recorded.started_at) or self.now
                    self._schedule((at, 0), at, partial(self._wake, node))
            elif recorded is None or recorded.kind != "sleep":  # The sleep is new, and changes no result.
                self._schedule((self.now, 0), self.now, partial(self._wake, node))
            elif recorded.status is Status.SUCCEEDED:
                self._schedule_end(node, partial(self._wake, node))

    async def _wake(self, node: Node[Any]) -> None:
        if not node.ended:
            self.act(node.run.id, partial(_fire_timer, node))

    async def _signal(self, node: WaitForSignal) -> None:
        if node.ended:
            return
        recording = self._recordings[node.run.id]
        recorded = recording.state(node.path, SignalState) if recording else None
        if not (recording and recorded) or recorded.name != node.state.name:
            self._result.diverge(self._full_path(node), f"the wait for signal {node.state.name} is new")
            raise StopReplay
        if recorded.status is Status.SUCCEEDED:
            self.act(node.run.id, partial(_read_signal, node, recording.value(recorded.output)))
        elif recorded.status is Status.FAILED:
            await self._wake(node)

    def carry_out(self, command: commands.Command, execution: Execution) -> None:
        super().carry_out(command, execution)
        run = execution.run
        recording = self._recordings[run.id]
        match command:
            case commands.Enqueue(ticket):
                self._enqueue(execution, ticket)
            case commands.StoreApproval(Approval(status="pending", id=approval)) if approval in run.paths_by_id:
                node = run.nodes[run.paths_by_id[approval]]
                assert isinstance(node, Decision)
                self._schedule_end(node, partial(self._decide, node))
            case commands.StartChild(head) if head.parent:
                self._recordings[head.id] = recording.child(head.parent.path) if recording else None
                self._prefixes[head.id] = f"{self._prefixes[run.id]}{head.parent.path}/"
            case commands.SettleWait(key, number, settlement):
                self._tasks.settle_wait(key, number, settlement)
            case commands.FindStaleResult(path):
                found = recording.outcome(path) if recording else None
                execution.stale_result_found(path, found if isinstance(found, Result) else None, self.now)

    def route(self, event: events.PostedEvent) -> None:
        match event:
            case events.Submitted():
                self.act(event.run_id, self._submit)
            case events.HandOver():  # If the export is of a child run, the run that the event names is not here.
                self.act(self._root.head.id, lambda run: run.hand_over(event.reason))
            case _:
                super().route(event)

    def _submit(self, execution: Execution) -> None:
        head = execution.run.head
        recording = self._recordings[head.id]
        reason = recording.handover_before_start if recording else None
        if recording and reason is not None:
            head.thread = recording.head.thread
            head.inheritance = None
        execution.submitted(recording.began if recording else self.now)
        if reason is not None:
            execution.first_in_thread(events.FirstInThread(run_id=head.id, handover=reason))

    # What clients, workers and people did in the recording.

    async def _cancel(self) -> None:
        self.act(self._root.head.id, Execution.cancel)

    def _enqueue(self, execution: Execution, ticket: Ticket) -> None:
        task = execution.task(ticket.task)
        if task is None or task.state.status is not Status.READY:
            return
        matched = MatchedTask(task, self._recordings[task.run.id], self._full_path(task))
        recorded = matched.recorded
        if ticket.choices:
            execution.assign(task.id, recorded.role if recorded and recorded.role in ticket.choices else ticket.role)
            return
        matched.restore_outside_influences()
        # A task that finished in the recording starts now, so that a failure elsewhere lets it finish again.
        offer = _start(task) if recorded and recorded.status in _FINISHED else None
        if matched.has_waits_ahead:
            self._schedule((self.now, 0), self.now, partial(self._work, matched, offer))
        else:
            self._schedule_end(task, partial(self._work, matched, offer))

    async def _work(self, matched: MatchedTask, offer: TaskOffer | None) -> None:
        task = matched.task
        if task.ended:
            return
        offer = offer or _start(task)
        envelope = Envelope.decode(offer.envelope)
        outcome = await self._tasks.play(matched, envelope)
        if outcome is None:
            task.set_status(Status.WAITING)  # It waits for whatever stopped it in the recording.
            return
        reply = events.Replied(offer.offer, envelope.receiver, None, outcome)
        self.act(task.run.id, lambda run: run.offer_event(reply))
        if task.state.status is Status.BACKOFF:  # A replay does not wait out a limit, or a refused blackboard write.
            self.act(task.run.id, partial(_fire_timer, task))
        if matched.full_path == self._only and task.ended:
            self._result.status = task.state.status
            self._result.error = task.state.error
            self._result.output = task.run.values.get(task.state.output)
            raise StopReplay

    async def _decide(self, node: Decision) -> None:
        if node.ended:
            return
        asked = node.approval
        recording = self._recordings[node.run.id]
        recorded = recording.take_decision(node.path) if recording else None
        if recording and recorded is None and self._tasks.live_model:  # A live model gives an agent's calls new ids.
            recorded = recording.decision_on(asked, parent_path(node.path))
        fields = {"tool", "arguments", "question"} if asked.kind in ("step", "user") else {"tool", "arguments"}
        change = recorded and first_difference(recorded.model_dump(include=fields), asked.model_dump(include=fields))
        if recorded is None or change:
            what = f"changed: {change}" if change else f"is new: {asked.question}"
            self._result.diverge(self._full_path(node), f"the question for a person {what}")
            raise StopReplay
        verdict = recorded.status
        if verdict == "expired":
            self.act(node.run.id, partial(_fire_timer, node))
        elif verdict != "pending" and verdict != "cancelled":
            decision = events.Decide(
                approval=asked.id,
                verdict=verdict,
                by=recorded.by or "",
                note=recorded.note,
                answer=recorded.answer,
                arguments=recorded.approved_arguments,
            )
            self.act(node.run.id, lambda run: run.decide(decision))


def _start(task: Task) -> TaskOffer:
    assert isinstance(task, SuspendableTask)
    offer = task.offer()
    task.on_started(None)
    return offer


def _fire_timer(node: Node[Any], execution: Execution) -> None:
    node.on_timer()
    execution.settle()


def _read_signal(node: WaitForSignal, value: Any, execution: Execution) -> None:
    node.read(node.run.values.put(value))
    execution.settle()
