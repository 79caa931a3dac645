"""Execution is the entry point of the engine. It takes a run from its submission to its end, one event at a time.

An event costs time in proportion to what it unblocks. An event that is late, repeated or from the wrong role
changes nothing. Work that outlasts the run's time slice pauses, and continues with `proceed`.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rolemesh_orchestrator.engine import answering_runs, budgets
from rolemesh_orchestrator.engine.commands import AnnounceEnd, AssignThread, Dequeue, JoinThread, LeaveThread, PostEvent
from rolemesh_orchestrator.engine.compiler import CompiledMesh, CompiledWorkflow
from rolemesh_orchestrator.engine.nodes import signal
from rolemesh_orchestrator.engine.nodes.child_run import ChildRun
from rolemesh_orchestrator.engine.nodes.decision import Decision, ask_to_take_over
from rolemesh_orchestrator.engine.nodes.graph import Graph
from rolemesh_orchestrator.engine.nodes.on_error import StaleResult
from rolemesh_orchestrator.engine.nodes.suspension import SuspendableTask
from rolemesh_orchestrator.engine.nodes.task import Task, TaskOffer
from rolemesh_orchestrator.engine.nodes.undo import UndoSequence
from rolemesh_orchestrator.engine.tree import Node, RunState
from rolemesh_protocol import ids
from rolemesh_protocol.errors import Code, Conflict, RolemeshError
from rolemesh_protocol.inbox.events import (
    Cancel,
    ChildEnded,
    ChildWaiting,
    Decide,
    FirstInThread,
    Lost,
    OfferEvent,
    Replied,
    Returned,
    Signal,
    Started,
    UsageReported,
    UserAsked,
)
from rolemesh_protocol.mesh.guarded_text import WITHHELD, GuardedText
from rolemesh_protocol.messages.result import AttemptError, Failure, Result, readable
from rolemesh_protocol.messages.waits import Suspension
from rolemesh_protocol.runs import history
from rolemesh_protocol.runs.paths import PERSON, ROOT, UNDO
from rolemesh_protocol.runs.records import Inheritance, RunHead, RunStatus
from rolemesh_protocol.runs.states import Halt, NodeState, SleepState, Status
from rolemesh_protocol.runs.step_views import count_handled_failures

_TOP_PATHS = (ROOT, UNDO, PERSON)
"""The nodes that have no parent: the graph, and the two that may follow it."""

_CANCELLED = Failure(code=Code.CANCELLED, message="the run was cancelled")


class Execution:
    """One run under its compiled mesh. Set `run.now` before each call, and collect `run.commands` after it."""

    def __init__(
        self, head: RunHead, mesh: CompiledMesh, values: dict[str, bytes], states: Mapping[str, NodeState]
    ) -> None:
        self.run = RunState(head, values)
        self.compiled_mesh = mesh
        self.unreadable: Failure | None = None
        """Why the run's stored nodes could not be read. It then has no nodes in memory, and must not be resumed."""
        if states:
            for _ in self.restore(states):
                pass

    def restore(self, states: Mapping[str, NodeState]) -> Iterator[None]:
        """Rebuild the tree of a run that has no nodes yet. Yields after each small piece of that work."""
        run = self.run
        if states:
            run.board_keys = self.workflow.spec.board
        for path in sorted(states, key=lambda path: path.count("/") if path else -1):
            self._restore(path, states[path])
            yield
        for node in run.nodes.values():
            node.on_restored()
            yield

    def _restore(self, path: str, state: NodeState) -> None:
        above, _, key = path.rpartition("/")
        if path in _TOP_PATHS:
            self._new_top(path).attach(self.run, None, key, state)
        else:
            parent = self.run.nodes[above]
            parent.rebuild(key, state).attach(self.run, parent, key, state)

    @property
    def workflow(self) -> CompiledWorkflow:
        return self.compiled_mesh.workflow(self.run.head.workflow)

    @property
    def graph(self) -> Graph:
        graph = self.run.root
        assert isinstance(graph, Graph)
        return graph

    def _new_top(self, path: str) -> Node[Any]:
        if path == UNDO:
            return UndoSequence(self.graph, self.workflow.undo)
        return Decision(ask_to_take_over) if path == PERSON else Graph(self.workflow.steps, self.workflow.output)

    def task(self, task_id: str) -> SuspendableTask | None:
        node = self.run.node_by_id(task_id)
        return node if isinstance(node, SuspendableTask) else None

    def apply_pending_halt(self, task_id: str) -> None:
        """Apply any halt that has not yet reached this task or question. Call this before acting on either."""
        if self.run.paused and (node := self.run.node_by_id(task_id)):
            node.apply_pending_halt()
            self.settle()

    # Events.

    def submitted(self, at: float) -> None:
        """Start a new run. Child runs and forks from a step do not queue in their thread."""
        run, head = self.run, self.run.head
        if run.nodes or head.status.ended:
            return
        head.definition = self.compiled_mesh.digest
        head.submitted_at = at
        run.record(history.RunSubmitted(head.workflow), at)
        for early in head.signals:
            run.record(history.SignalReceived(early.name, early.value))
        self.begin(head.due_at, join_thread=not (head.depth or head.inheritance), delay=head.due_at > at)

    def begin(self, at: float, *, join_thread: bool = False, delay: bool = False) -> None:
        """Start the graph, or start it again. The workflow's deadline runs from `at`, and `delay` waits until then."""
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
        if ROOT not in run.nodes:
            run.board_keys = workflow.spec.board
            if pinned := workflow.spec.pinned:
                given = run.values.get(head.pinned) or []
                head.pinned = run.values.put([*given, *(each for each in pinned if each not in given)])
            self._new_top(ROOT).attach(run, None, ROOT)
            if head.inheritance:
                self.graph.inherit(Inheritance.model_validate(run.values.get(head.inheritance)))
        head.budgets = budgets.for_run(head, workflow.spec.budget)
        if delay:
            self.graph.set_timer(at)
        elif join_thread and head.thread:
            head.in_line = True
            self.graph.set_timer(head.deadline)
            run.commands.append(JoinThread(head.thread_key))
        else:
            self.graph.start()
            self.settle()

    @property
    def is_queued_in_thread(self) -> bool:
        head = self.run.head
        return head.in_line and not head.answered and self.graph.state.status is Status.NEW

    def first_in_thread(self, event: FirstInThread) -> None:
        """Start a run that was queued in its thread, or hand it over if a person has the thread."""
        if self.is_queued_in_thread:
            if event.handover is None:
                self.graph.start()
                self.settle()
            else:
                self.hand_over(event.handover)

    def user_asked(self, event: UserAsked) -> None:
        """Show the question, and let the thread's next message through, even while other steps are at work."""
        if not self.run.head.status.ended:
            self.run.record(history.UserAsked(event.approval, event.question))
            self._leave_thread()
            answering_runs.tell_of_question(self.run, event)

    def follow(self, approval: str) -> None:
        """This run's input has answered a question. The run keeps its place in the thread until the asker waits."""
        run = self.run
        run.head.answered = approval
        run.head.deadline = None
        self.graph.set_timer(None)
        run.mark_running()
        run.record(history.UserAnswered(approval, run.id))

    def refuse_message(self, error: RolemeshError) -> None:
        """Fail a run whose input had to answer a question, and cannot."""
        self.graph.fail(error)
        self.settle()

    def _on_followed(self, event: ChildEnded | ChildWaiting) -> None:
        run = self.run
        if run.head.status.ended:
            return
        if isinstance(event, ChildEnded):
            run.head.output = run.values.put(event.output) if event.status is RunStatus.SUCCEEDED else None
            run.head.warnings = event.warnings
            run.head.handled_failures = event.handled_failures
            self.finish(event.status, event.error)
        elif event.waiting:
            run.head.status = RunStatus.WAITING
            self._leave_thread()
        else:
            run.head.status = RunStatus.RUNNING

    def hand_over(self, reason: str) -> None:
        """Stop all work, and let a person give the run's output."""
        head = self.run.head
        if head.status.ended or self.graph.ended or self.graph.state.halt:
            return
        head.handover = readable(reason)
        self.run.record(history.HandedOver(head.handover))
        if head.thread:
            self.run.commands.append(AssignThread(head.thread_key, head.handover))
        self.graph.halt(Halt.ABORT)
        self.settle()

    def decide(self, event: Decide) -> None:
        self.apply_pending_halt(event.approval)
        node = self.run.node_by_id(event.approval)
        if isinstance(node, Decision):
            node.decide(event)
            self.settle()

    def signal(self, event: Signal) -> None:
        """Deliver or keep a signal. Raises RolemeshError, having changed nothing, if its sender is to be refused."""
        head = self.run.head
        if signal.is_repeat(self.run, event):
            return
        if head.status.ended:
            raise Conflict(f"run {head.id} has ended as {head.status}, so it takes no more signals")
        head.refuse_if_following("Signal")
        signal.deliver(self.run, event, self.workflow.spec.signal_schemas(event.name))
        if self.run.nodes:
            self.settle()

    def skip_time(self, seconds: float) -> None:
        """Bring the deadline and every wait's end this much nearer, for a test. Tasks keep their real timeouts."""
        head = self.run.head
        if head.deadline is not None:
            head.deadline -= seconds
        if head.start_at is not None:
            head.start_at -= seconds
        for node in self.run.nodes.values():
            if node.state.wake_at is not None and not isinstance(node, Task):
                node.set_timer(node.state.wake_at - seconds)
                if isinstance(node.state, SleepState) and node.state.until:
                    node.state.until -= seconds

    def record_model_call(self, event: UsageReported) -> None:
        """Charge a model call to the run, even if its attempt or its task has ended since."""
        task = self.task(event.task)
        usage = event.usage
        if task:
            task.charge(usage, budgeted=True)
        else:
            self.run.head.usage += usage
        path = task.path if task else None
        amounts = (usage.input_tokens, usage.output_tokens, usage.usd)
        self.run.record(history.ModelCall(path, event.estimated, event.model, *amounts, event.seconds, event.call))

    def warn_of_budget(self, scope: str) -> None:
        self.run.record(history.BudgetWarning(scope))
        self.run.warn("80% of the budget has been spent")

    def offer_event(self, event: OfferEvent) -> None:
        """Apply what became of an offer. Only the task's current offer counts, and only a reply from its own role."""
        task_id = ids.task_of(event.offer)
        self.apply_pending_halt(task_id)
        task = self.task(task_id)
        if task is None or task.offer_id != event.offer or task.state.status not in (Status.OFFERED, Status.RUNNING):
            return
        if isinstance(event, Started):
            task.on_started(event.worker)
        elif isinstance(event, Returned):
            task.on_returned(event)
        elif isinstance(event, Lost):
            task.on_lost(event)
        elif event.sender == task.state.role:
            if self._hit_deadline(event):
                self.graph.on_timer()
            if isinstance(event.outcome, Suspension):
                task.suspend(event.outcome)
            else:
                task.on_replied(event.outcome, event.revision)
                if event.outcome.usage and not self.graph.ended and (over := budgets.overspent(self.run.head)):
                    self.graph.fail_fast(over)
        self.settle()

    def _hit_deadline(self, reply: Replied) -> bool:
        """Whether the worker saw the run's deadline pass. It may do so a moment before the orchestrator does."""
        late = isinstance(reply.outcome, AttemptError) and reply.outcome.code == Code.DEADLINE_EXCEEDED
        return late and self.run.head.deadline is not None

    def child_event(self, event: ChildEnded | ChildWaiting) -> None:
        node = self.run.nodes.get(event.parent.path)
        if self.run.head.answered:
            self._on_followed(event)
        elif isinstance(node, ChildRun):
            node.apply_pending_halt()
            if isinstance(event, ChildEnded):
                node.on_run_ended(self._without_guarded_text(node, event))
            else:
                node.on_run_waiting(event)
            self.settle()

    def _without_guarded_text(self, node: ChildRun, event: ChildEnded) -> ChildEnded:
        """No reader knows which workflows a handler runs, so an error that it gets must quote no guarded text."""
        workflow = node.state.workflow
        if workflow and event.error and GuardedText(self.compiled_mesh.definition, workflow, {}).hides_errors(None):
            return event.model_copy(update={"error": event.error.model_copy(update={"message": WITHHELD})})
        return event

    def cancel(self, *, gently: bool = False) -> None:
        """Cancel the run. With `gently`, running attempts may finish."""
        if self.run.head.status.ended:
            return
        if followed := self.run.head.follows:
            self.run.commands.append(PostEvent(Cancel(run_id=followed, gently=gently)))
        if followed or not self.run.nodes:
            self.finish(RunStatus.CANCELLED, _CANCELLED)
            return
        how = Halt.DRAIN if gently else Halt.ABORT
        self.run.head.handover = None
        top = self.run.nodes.get(PERSON, self.graph)
        if not top.ended and top.state.halt < how:
            self.run.record(history.CancelRequested())
            top.halt(how)
            self.settle()

    def discard(self, task_id: str) -> None:
        """Close a task's dead letter without running the task again."""
        if (task := self.task(task_id)) and task.state.letter:
            task.close_dead_letter()
            self.run.record(history.DeadLetterDiscarded(task.path, task_id))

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
                node.set_timer(None)
                if node is run.root and node.state.status is Status.NEW and not run.head.in_line:
                    self.begin(at, join_thread=True)  # The run's `start_at` has come.
                else:
                    node.on_timer()
            self.settle()
            if run.must_pause():
                return

    def proceed(self) -> None:
        """Give the paused nodes a time slice. A node that pauses again goes behind the others."""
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
        return bool(self.run.paused) and self.graph.state.halt is Halt.ABORT and not self.graph.ended

    # What dispatch decides about a ready task.

    def offer(self, task_id: str) -> TaskOffer | None:
        """Make the next offer of a task, or return None if the task is no longer ready."""
        task = self._ready_task(task_id)
        return task.offer() if task else None

    def assign(self, task_id: str, role: str) -> None:
        """Choose the role of a task that may go to any of several."""
        self._if_ready(task_id, lambda task: task.assign(role))

    def cache_hit(self, task_id: str, result: Result[Any]) -> None:
        self._if_ready(task_id, lambda task: task.cache_hit(result))

    def refuse(self, task_id: str, error: RolemeshError) -> None:
        """Fail a ready task that dispatch can never offer."""
        self._if_ready(task_id, lambda task: task.fail(error))

    def _if_ready(self, task_id: str, act: Callable[[Task], None]) -> None:
        if task := self._ready_task(task_id):
            act(task)
            self.settle()

    def _ready_task(self, task_id: str) -> SuspendableTask | None:
        self.apply_pending_halt(task_id)
        task = self.task(task_id)
        return task if task and task.state.status is Status.READY else None

    def stale_result_found(self, path: str, result: Result[Any] | None, stored_at: float) -> None:
        node = self.run.nodes.get(path)
        if isinstance(node, StaleResult) and not node.ended:
            node.on_result(result, stored_at)
            self.settle()

    # Ending.

    def settle(self) -> None:
        """Tell each parent about its children that have ended, until none is left. Then update the run's status."""
        run = self.run
        while run.just_ended or (run.held_back and self._resume_held_back()):
            node = run.just_ended.popleft()
            if node.parent:
                node.parent.on_child_ended(node)
            elif node.path == ROOT and run.head.handover:
                self._new_top(PERSON).attach(run, None, PERSON)
                run.nodes[PERSON].start()
            elif node.path == UNDO or node.succeeded or not self._start_undo():
                self._conclude()
        head = run.head
        waiting = bool(run.waiting and not run.busy and not run.paused)
        if waiting != (head.status is RunStatus.WAITING) and not head.status.ended and not head.answered:
            head.status = RunStatus.WAITING if waiting else RunStatus.RUNNING
            self._leave_thread()
            answering_runs.tell_of_status(run)
            if head.parent:
                run.report_waiting(head.parent)

    def _resume_held_back(self) -> bool:
        """Resume the held-back tasks if nothing is busy, and the run waits for more than people's decisions.

        Return whether that has ended any node.
        """
        run = self.run
        if not run.busy and any(not isinstance(run.nodes[path], Decision) for path in run.waiting):
            for task in list(run.held_back.values()):
                assert isinstance(task, SuspendableTask)
                task.resume_now()
        return bool(run.just_ended)

    def _leave_thread(self) -> None:
        head = self.run.head
        if head.in_line and head.thread:
            head.in_line = False
            self.run.commands.append(LeaveThread(head.thread_key))

    def _start_undo(self) -> bool:
        """Start the `undo` tasks, and return whether there are any."""
        undo = UndoSequence(self.graph, self.workflow.undo)
        undo.state.targets = undo.find_targets()
        if undo.state.targets:
            undo.attach(self.run, None, UNDO)
            undo.start()
        return bool(undo.state.targets)

    def _conclude(self) -> None:
        """End the run with the outcome of its graph, or of the person it was handed to."""
        state = self.run.nodes.get(PERSON, self.graph).state
        self.run.head.output = state.output
        states = (node.state for node in self.run.nodes.values())
        self.run.head.handled_failures = count_handled_failures(states, self.run.values.get)
        if state.status is Status.SUCCEEDED:
            signal.warn_of_unread(self.run)
        self.finish(RunStatus(state.status), _CANCELLED if state.status is Status.CANCELLED else state.error)

    def finish(self, status: RunStatus, error: Failure | None) -> None:
        run, head = self.run, self.run.head
        head.status = status
        head.error = error
        head.ended_at = run.now
        self._leave_thread()
        run.record(history.RunEnded(status, error.code, error.message) if error else history.RunEnded(status))
        run.commands.append(AnnounceEnd(head))
        answering_runs.tell_of_end(run)
        if head.parent:
            run.report_end(head.parent, head.usage)

    def abandon(self, error: Failure, *, cancelled: bool = False) -> None:
        """End the run at once, whatever state it is in, because the engine or the leader has failed on it."""
        run = self.run
        for node in run.nodes.values():
            if node.ended:
                continue
            if isinstance(node, Task) and node.state.status is Status.READY:
                run.commands.append(Dequeue(node.id))
            elif isinstance(node, Task | ChildRun | Decision):
                node.halt(Halt.ABORT)
            node.state.status = Status.CANCELLED
            node.state.wake_at = None
            node.mark_changed()
        run.just_ended.clear()
        run.paused.clear()
        run.held_back.clear()
        self.finish(RunStatus.CANCELLED if cancelled else RunStatus.FAILED, error)
