"""A run from submission to its end: the engine's way in.

An event costs time in proportion to what it unblocks. One that is late, repeated or from the wrong role
changes nothing. Work that outlasts the run's time slice pauses, and goes on with `proceed`.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rolemesh_orchestrator.engine import budgets
from rolemesh_orchestrator.engine.blackboard import RunBlackboard
from rolemesh_orchestrator.engine.commands import AnnounceEnd, AssignThread, Dequeue, JoinThread, LeaveThread, PostEvent
from rolemesh_orchestrator.engine.compiler import CompiledMesh, CompiledWorkflow
from rolemesh_orchestrator.engine.nodes.base import Node
from rolemesh_orchestrator.engine.nodes.child_run import ChildRun
from rolemesh_orchestrator.engine.nodes.decision import PERSON, Decision, ask_to_take_over
from rolemesh_orchestrator.engine.nodes.graph import Graph
from rolemesh_orchestrator.engine.nodes.inherited import inherit
from rolemesh_orchestrator.engine.nodes.on_error import StaleResult
from rolemesh_orchestrator.engine.nodes.suspension import SuspendableTask
from rolemesh_orchestrator.engine.nodes.task import Task, TaskOffer
from rolemesh_orchestrator.engine.nodes.undo import UNDO, UndoSequence
from rolemesh_orchestrator.engine.tree import RunState
from rolemesh_protocol import ids
from rolemesh_protocol.errors import Code, RolemeshError
from rolemesh_protocol.inbox.events import (
    ChildEnded,
    ChildWaiting,
    Decide,
    FirstInThread,
    Lost,
    Replied,
    Returned,
    Started,
    UsageReported,
)
from rolemesh_protocol.messages.result import AttemptError, Failure, Result, readable
from rolemesh_protocol.messages.waits import Suspension
from rolemesh_protocol.runs.records import Inheritance, RunHead, RunStatus
from rolemesh_protocol.runs.states import Halt, NodeState, Status

_TOP = ("", UNDO, PERSON)
"""The graph, and what may follow it."""

_CANCELLED = Failure(code=Code.CANCELLED, message="the run was cancelled")


class Execution:
    """One run under its plan. Set `run.now` before each call, and collect `run.commands` after it."""

    def __init__(
        self, head: RunHead, plan: CompiledMesh, values: dict[str, bytes], states: Mapping[str, NodeState]
    ) -> None:
        self.run = RunState(head, values)
        self.plan = self.compiled_mesh = plan
        self.unreadable: Failure | None = None
        """Why the run's stored nodes could not be read. It then has none here, and must not be resumed."""
        if states:
            for _ in self.restore(states):
                pass

    def restore(self, states: Mapping[str, NodeState]) -> Iterator[None]:
        """Rebuild the tree of a run that has no nodes yet. Yields after each small piece of that work."""
        run = self.run
        if states:
            run.board = RunBlackboard(run, self.workflow.spec.board)
        for path in sorted(states, key=lambda path: path.count("/") if path else -1):
            self._restore(path, states[path])
            yield
        for node in run.nodes.values():
            node.restored()
            yield

    def _restore(self, path: str, state: NodeState) -> None:
        above, _, key = path.rpartition("/")
        if path in _TOP:
            self._new_top(path).place(self.run, None, key, state)
        else:
            parent = self.run.nodes[above]
            parent.rebuild(key, state).place(self.run, parent, key, state)

    @property
    def workflow(self) -> CompiledWorkflow:
        return self.plan.workflow(self.run.head.workflow)

    @property
    def graph(self) -> Graph:
        graph = self.run.nodes[""]
        assert isinstance(graph, Graph)
        return graph

    def _new_top(self, path: str) -> Node[Any]:
        if path == UNDO:
            return UndoSequence(self.graph, self.workflow.undo)
        return Decision(ask_to_take_over) if path == PERSON else Graph(self.workflow.steps, self.workflow.output)

    def task(self, task_id: str) -> SuspendableTask | None:
        path = self.run.tasks.get(task_id)
        node = None if path is None else self.run.nodes[path]
        return node if isinstance(node, SuspendableTask) else None

    def apply_pending_halt(self, task_id: str) -> None:
        """Before anything happens to a task or a question, let it hear of a halt that is on its way down."""
        if self.run.paused and task_id in self.run.tasks:
            self.run.nodes[self.run.tasks[task_id]].apply_pending_halt()
            self.settle()

    # Events.

    def submitted(self, at: float) -> None:
        run, head = self.run, self.run.head
        if run.nodes or head.status.ended:
            return
        head.definition, head.submitted_at = self.plan.digest, at
        run.record("run_submitted", workflow=head.workflow, at=at)
        self.begin(at, in_turn=not (head.depth or head.inheritance))

    def begin(self, at: float, *, in_turn: bool = False) -> None:
        """Start the graph, or start it again. The workflow's deadline runs from `at`."""
        run, head = self.run, self.run.head
        try:
            workflow = self.workflow
            if workflow.check_input:
                workflow.check_input(run.values.get(head.input))
        except RolemeshError as error:
            self.finish(RunStatus.FAILED, Failure.of(error))
            return
        if workflow.spec.deadline:
            head.deadline = min(at + workflow.spec.deadline, head.deadline or float("inf"))
        if head.deadline is not None and run.now >= head.deadline:
            message = "the run's deadline passed before an orchestrator could start it"
            self.finish(RunStatus.FAILED, Failure(code=Code.DEADLINE_EXCEEDED, message=message))
            return
        if "" not in run.nodes:
            run.board = RunBlackboard(run, workflow.spec.board)
            if pinned := workflow.spec.pinned:
                given = run.values.get(head.pinned) or []
                head.pinned = run.values.put([*given, *(each for each in pinned if each not in given)])
            self._new_top("").place(run, None, "")
            if head.inheritance:
                inherit(self.graph, Inheritance.model_validate(run.values.get(head.inheritance)))
        head.budgets = budgets.with_own(head, workflow.spec.budget)
        if in_turn and head.thread:
            head.in_line = True
            self.graph.wake(head.deadline)
            run.commands.append(JoinThread(head.thread))
        else:
            self.graph.start()
            self.settle()

    def turn(self, event: FirstInThread) -> None:
        if self.run.head.in_line and self.graph.state.status is Status.NEW:
            if event.handover is None:
                self.graph.start()
                self.settle()
            else:
                self.hand_over(event.handover)

    def hand_over(self, reason: str) -> None:
        """Stop all work, and let a person give the run's output."""
        head = self.run.head
        if head.status.ended or self.graph.ended or self.graph.state.halt:
            return
        head.handover = readable(reason)
        self.run.record("handed_over", reason=head.handover)
        if head.thread:
            self.run.commands.append(AssignThread(head.thread, head.handover))
        self.graph.halt(Halt.ABORT)
        self.settle()

    def decide(self, event: Decide) -> None:
        self.apply_pending_halt(event.approval)
        node = self.run.nodes.get(self.run.tasks.get(event.approval, "?"))
        if isinstance(node, Decision):
            node.decide(event)
            self.settle()

    def spent(self, event: UsageReported) -> None:
        task = self.task(event.task)
        if task:
            task.charge(event.usage, budgeted=True)
        else:
            self.run.head.usage += event.usage
        details = {"model": event.model, **event.usage.model_dump(), "seconds": event.seconds}
        self.run.record("model_call", path=task and task.path, estimated=event.estimated, **details)

    def near_budget(self, scope: str) -> None:
        self.run.record("budget_warning", scope=scope)
        self.run.warn("80% of the budget has been spent")

    def offer_event(self, event: Started | Replied | Returned | Lost) -> None:
        task_id = ids.task_of(event.offer)
        self.apply_pending_halt(task_id)
        task = self.task(task_id)
        if task is None or task.offer_id != event.offer or task.state.status not in (Status.OFFERED, Status.RUNNING):
            return
        if isinstance(event, Started):
            task.started(event.worker)
        elif isinstance(event, Returned):
            task.returned(event)
        elif isinstance(event, Lost):
            task.lost(event)
        elif event.sender == task.state.role:
            if self._met_deadline(event):
                self.graph.timer()
            if isinstance(event.outcome, Suspension):
                task.suspend(event.outcome)
            else:
                task.replied(event.outcome, event.revision)
                if event.outcome.usage and not self.graph.ended and (over := budgets.overspent(self.run.head)):
                    self.graph.doom(over)
        self.settle()

    def _met_deadline(self, reply: Replied) -> bool:
        """A worker may see the deadline pass a moment before the orchestrator does."""
        late = isinstance(reply.outcome, AttemptError) and reply.outcome.code == Code.DEADLINE_EXCEEDED
        return late and self.run.head.deadline is not None

    def child_event(self, event: ChildEnded | ChildWaiting) -> None:
        node = self.run.nodes.get(event.parent.path)
        if isinstance(node, ChildRun):
            node.apply_pending_halt()
            if isinstance(event, ChildEnded):
                node.run_ended(event)
            else:
                node.run_waiting(event)
            self.settle()

    def cancel(self, *, gently: bool = False) -> None:
        if self.run.head.status.ended:
            return
        if not self.run.nodes:
            self.finish(RunStatus.CANCELLED, _CANCELLED)
            return
        how = Halt.DRAIN if gently else Halt.ABORT
        self.run.head.handover = None
        top = self.run.nodes.get(PERSON, self.graph)
        if not top.ended and top.state.halt < how:
            self.run.record("cancel_requested")
            top.halt(how)
            self.settle()

    def discard(self, task_id: str) -> None:
        if (task := self.task(task_id)) and task.state.letter:
            task.close_letter()
            self.run.record("dead_letter_discarded", path=task.path, task=task_id)

    def has_due_timer(self, until: float) -> bool:
        timer = self.run.next_timer()
        return timer is not None and timer[0] <= until

    def advance(self, until: float) -> None:
        """Fire the timers that were due by then: at least one, and as many more as the time slice allows."""
        run = self.run
        while (timer := run.next_timer()) and timer[0] <= until:
            at, node = timer
            node.apply_pending_halt()
            if node.state.wake_at == at:
                node.wake(None)
                node.timer()
            self.settle()
            if run.must_pause():
                return

    def proceed(self) -> None:
        """Give the paused nodes a time slice. One that pauses again goes behind the others."""
        run = self.run
        while run.paused and not run.must_pause():
            node = next(iter(run.paused.values()))
            node.apply_pending_halt()
            del run.paused[node.path]
            node.proceed()
            self.settle()

    @property
    def is_aborting(self) -> bool:
        """Whether a cancellation or the deadline may have yet to reach some task."""
        graph = self.run.paused and self.graph
        return bool(graph and graph.state.halt is Halt.ABORT and not graph.ended)

    # What dispatch decides about a ready task.

    def offer(self, task_id: str) -> TaskOffer | None:
        """The request to publish, unless the task is no longer ready."""
        self.apply_pending_halt(task_id)
        task = self.task(task_id)
        return task.offer() if task and task.state.status is Status.READY else None

    def assign(self, task_id: str, role: str) -> None:
        self._if_ready(task_id, lambda task: task.assign(role))

    def cache_hit(self, task_id: str, result: Result[Any]) -> None:
        self._if_ready(task_id, lambda task: task.cache_hit(result))

    def refuse(self, task_id: str, error: RolemeshError) -> None:
        self._if_ready(task_id, lambda task: task.fail(error))

    def _if_ready(self, task_id: str, act: Callable[[Task], None]) -> None:
        self.apply_pending_halt(task_id)
        task = self.task(task_id)
        if task and task.state.status is Status.READY:
            act(task)
            self.settle()

    def recalled(self, path: str, result: Result[Any] | None, stored_at: float) -> None:
        node = self.run.nodes.get(path)
        if isinstance(node, StaleResult) and not node.ended:
            node.recalled(result, stored_at)
            self.settle()

    record_model_call = spent
    warn_of_budget = near_budget
    first_in_thread = turn
    stale_result_found = recalled

    # Ending.

    def settle(self) -> None:
        run = self.run
        while run.ended:
            node = run.ended.popleft()
            if node.parent:
                node.parent.child_ended(node)
            elif node.path == "" and run.head.handover:
                self._new_top(PERSON).place(run, None, PERSON)
                run.nodes[PERSON].start()
            elif node.path == UNDO or node.state.status is Status.SUCCEEDED or not self._unwind():
                self._conclude()
        head, waiting = run.head, bool(run.asking and not run.busy and not run.paused)
        if waiting != (head.status is RunStatus.WAITING) and not head.status.ended:
            head.status = RunStatus.WAITING if waiting else RunStatus.RUNNING
            self._leave_thread()
            if head.parent:
                run.commands.append(PostEvent(ChildWaiting(parent=head.parent, child=run.id, waiting=waiting)))

    def _leave_thread(self) -> None:
        head = self.run.head
        if head.in_line and head.thread:
            head.in_line = False
            self.run.commands.append(LeaveThread(head.thread))

    def _unwind(self) -> bool:
        unwind = UndoSequence(self.graph, self.workflow.undo)
        unwind.state.targets = unwind.find_targets()
        if unwind.state.targets:
            unwind.place(self.run, None, UNDO)
            unwind.start()
        return bool(unwind.state.targets)

    def _conclude(self) -> None:
        state = self.run.nodes.get(PERSON, self.graph).state
        self.run.head.output = state.output
        self.finish(RunStatus(state.status), _CANCELLED if state.status is Status.CANCELLED else state.error)

    def finish(self, status: RunStatus, error: Failure | None) -> None:
        run, head = self.run, self.run.head
        head.status, head.error, head.ended_at = status, error, run.now
        self._leave_thread()
        run.record(f"run_{status}", **({"code": error.code, "message": error.message} if error else {}))
        run.commands.append(AnnounceEnd(head))
        if head.parent:
            ended = ChildEnded(
                parent=head.parent,
                child=run.id,
                status=status,
                output=run.values.get(head.output),
                error=error,
                usage=head.usage,
                warnings=head.warnings,
            )
            run.commands.append(PostEvent(ended))

    def abandon(self, error: Failure, *, cancelled: bool = False) -> None:
        """End the run at once, whatever state it is in. For when the engine or the leader has failed on it."""
        run = self.run
        run.ended.clear()
        for node in run.nodes.values():
            if node.ended:
                continue
            if isinstance(node, Task) and node.state.status is Status.READY:
                run.commands.append(Dequeue(node.id))
            elif isinstance(node, Task | ChildRun | Decision):
                node.halt(Halt.ABORT)
            node.state.status, node.state.wake_at = Status.CANCELLED, None
            node.touch()
        run.ended.clear()
        run.paused.clear()
        self.finish(RunStatus.CANCELLED if cancelled else RunStatus.FAILED, error)
