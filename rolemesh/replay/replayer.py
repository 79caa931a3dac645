"""Stands in for the orchestrator: feeds the engine what happened, in the recorded order and on the recorded clock."""

import heapq
import math
from collections import deque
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
from rolemesh_orchestrator.engine.nodes.base import Node
from rolemesh_orchestrator.engine.nodes.decision import Decision
from rolemesh_orchestrator.engine.nodes.task import Task, TaskOffer
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.dispatch.tickets import Ticket
from rolemesh_protocol.inbox import events
from rolemesh_protocol.messages.envelope import Envelope
from rolemesh_protocol.messages.result import Result
from rolemesh_protocol.messages.waits import Approval
from rolemesh_protocol.runs.records import RunHead
from rolemesh_protocol.runs.states import Status

_SUBMITTED = {
    *("format", "id", "workflow", "priority", "input", "metadata", "traceparent", "submitted_at", "pinned"),
    *("inheritance", "forked_from", "raised"),
}
_FINISHED = (Status.SUCCEEDED, Status.FAILED)


@dataclass(frozen=True)
class _Run:
    execution: Execution
    recording: Recording | None
    prefix: str
    """The path that leads to it."""


@dataclass(order=True, frozen=True)
class _Due:
    rank: tuple[float, int, int]
    at: float = field(compare=False)
    happen: Callable[[], Awaitable[None]] = field(compare=False)


class Replayer:
    def __init__(
        self, root: Recording, plan: CompiledMesh, tasks: TaskReplayer, result: ReplayResult, only: str | None
    ) -> None:
        self._root, self._plan, self._tasks, self._result, self._only = root, plan, tasks, result, only
        self._runs: dict[str, _Run] = {}
        self._inbox: deque[events.PostedEvent] = deque()
        self._due: list[_Due] = []
        self._serial = count()
        self._now = root.began if root.states else root.head.ended_at or root.began

    async def play(self, values: dict[str, Any]) -> None:
        then = self._root.head
        head = RunHead.model_validate(then.model_dump(include=_SUBMITTED))
        self._start(head, {digest: jsonvalue.dumps(value) for digest, value in values.items()}, self._root, "")
        top = self._runs[head.id]
        if then.status == "cancelled" and not self._root.states:
            await self._cancel(top)
        elif at := self._root.cancelled_at:
            self._expect((at, 0), at, partial(self._cancel, top))
        self._expect((math.inf, 2), then.ended_at or 0, self._nothing)
        self._settle()
        while self._due:
            due = heapq.heappop(self._due)
            self._advance(due.at)
            await due.happen()
            self._settle()
        conclude(self._result, self._root, top.execution, self._only)

    # The clock, the inbox and the engine's commands.

    def _expect(self, rank: tuple[float, int], at: float, happen: Callable[[], Awaitable[None]]) -> None:
        heapq.heappush(self._due, _Due((*rank, next(self._serial)), at, happen))

    def _expect_end(self, run: _Run, node: Node[Any], happen: Callable[[], Awaitable[None]]) -> None:
        """What never finished comes last, as something else should end it first, such as a task that hands over."""
        then = run.recording.states.get(node.path) if run.recording else None
        if then and then.status in _FINISHED and then.ended_at:
            self._expect((then.ended_at, then.order), then.ended_at, happen)
        else:
            stepped_aside = run.recording and run.recording.events("attempt_suspended", node.path)
            at = then.ended_at if then else self._root.head.ended_at if isinstance(node, Task) else None
            self._expect((math.inf, 0 if stepped_aside else 1), at or 0, happen)

    def _advance(self, until: float) -> None:
        self._now = max(self._now, until)
        for run in list(self._runs.values()):
            if (timer := run.execution.run.next_timer()) and timer[0] <= self._now:
                self._act(run, lambda execution: execution.advance(self._now))
        self._settle()

    def _act(self, run: _Run, action: Callable[[Execution], None]) -> None:
        inner = run.execution.run
        inner.now = self._now
        action(run.execution)
        while inner.commands:
            batch, inner.commands = inner.commands, []
            for command in batch:
                self._carry_out(run, command)
        touched, inner.changes.paths = inner.changes.paths, set()
        steps = (inner.nodes[path] for path in touched if path and "/" not in path and path in inner.nodes)
        for step in sorted(steps, key=lambda step: step.state.order):
            compare_step(self._result, run.recording, step, run.prefix + step.path)

    def _start(self, head: RunHead, values: dict[str, bytes], recording: Recording | None, prefix: str) -> None:
        self._runs[head.id] = _Run(Execution(head, self._plan, values, {}), recording, prefix)
        self._inbox.append(events.Submitted(run_id=head.id))

    def _carry_out(self, run: _Run, command: commands.Command) -> None:
        inner, recording = run.execution.run, run.recording
        match command:
            case commands.Enqueue(ticket):
                self._enqueue(run, ticket)
            case commands.StoreApproval(Approval(status="pending", id=approval)) if approval in inner.tasks:
                node = inner.nodes[inner.tasks[approval]]
                assert isinstance(node, Decision)
                self._expect_end(run, node, partial(self._decide, run, node))
            case commands.StartChild(head, values) if head.parent:
                path = head.parent.path
                self._start(head, values, recording.child(path) if recording else None, f"{run.prefix}{path}/")
            case commands.PostEvent(event):
                self._inbox.append(event)
            case commands.SettleWait(key, number, settlement):
                self._tasks.deliver(key, number, settlement)
            case commands.FindStaleResult(path):
                found = recording.outcome(path) if recording else None
                run.execution.recalled(path, found if isinstance(found, Result) else None, self._now)

    def _settle(self) -> None:
        while self._inbox:
            self._deliver(self._inbox.popleft())

    def _deliver(self, event: events.PostedEvent) -> None:
        match event:
            case events.Submitted():
                self._act(self._runs[event.run_id], partial(self._submit, self._runs[event.run_id].recording))
            case events.ChildEnded() | events.ChildWaiting():
                self._act(self._runs[event.parent.run_id], lambda run: run.child_event(event))
            case events.Cancel():
                self._act(self._runs[event.run_id], lambda run: run.cancel(gently=event.gently))
            case events.HandOver():
                self._act(self._runs[self._root.head.id], lambda run: run.hand_over(event.reason))

    def _submit(self, recording: Recording | None, execution: Execution) -> None:
        head = execution.run.head
        reason = recording.handed_over_in_line if recording else None
        if recording and reason is not None:
            head.thread, head.inheritance = recording.head.thread, None
        execution.submitted(recording.began if recording else self._now)
        if reason is not None:
            execution.turn(events.FirstInThread(run_id=head.id, handover=reason))

    # What happened.

    async def _nothing(self) -> None:
        """Only time passed."""

    async def _cancel(self, run: _Run) -> None:
        self._act(run, Execution.cancel)

    def _enqueue(self, run: _Run, ticket: Ticket) -> None:
        task = run.execution.task(ticket.task)
        if task is None or task.state.status is not Status.READY:
            return
        pair = MatchedTask(task, run.recording, run.prefix + task.path)
        then = pair.then
        if ticket.choices:
            run.execution.assign(task.id, then.role if then and then.role in ticket.choices else ticket.role)
            return
        pair.restore_circumstances()
        # A task that finished is under way from now on, so that a failure elsewhere lets it finish again.
        request = self._begin(task) if then and then.status in _FINISHED else None
        if pair.has_waits_ahead:
            self._expect((self._now, 0), self._now, partial(self._work, run, pair, request))
        else:
            self._expect_end(run, task, partial(self._work, run, pair, request))

    def _begin(self, task: Task) -> TaskOffer:
        request = task.offer()
        task.started(None)
        return request

    async def _work(self, run: _Run, pair: MatchedTask, request: TaskOffer | None) -> None:
        task = pair.task
        if task.ended:
            return
        offer = request or self._begin(task)
        envelope = Envelope.decode(offer.envelope)
        ended = await self._tasks.play(pair, envelope)
        if ended is None:
            task.move(Status.WAITING)  # Until whatever cut it short comes round.
            return
        self._act(run, lambda run: run.offer_event(events.Replied(offer.offer, envelope.receiver, None, ended)))
        if task.state.status is Status.BACKOFF:  # It stepped aside, or wrote to the board out of turn.
            task.timer()
            self._act(run, Execution.settle)
        if pair.where == self._only and task.ended:
            self._result.status, self._result.error = task.state.status, task.state.error
            self._result.output = task.run.values.get(task.state.output)
            raise StopReplay

    async def _decide(self, run: _Run, node: Decision) -> None:
        if node.ended:
            return
        asked, then = node.approval, run.recording.take_decision(node.path) if run.recording else None
        compared = {"tool", "arguments", "question"} if asked.kind == "step" else {"tool", "arguments"}
        change = then and first_difference(then.model_dump(include=compared), asked.model_dump(include=compared))
        if then is None or change:
            what = f"changed: {change}" if change else f"is new: {asked.question}"
            self._result.diverge(run.prefix + node.path, f"the question for a person {what}")
            raise StopReplay
        if then.status == "expired":
            node.timer()
            self._act(run, Execution.settle)
        elif then.status != "pending" and then.status != "cancelled":
            said = events.Decide(
                approval=asked.id, verdict=then.status, by=then.by or "", note=then.note, answer=then.answer
            )
            self._act(run, lambda run: run.decide(said))
