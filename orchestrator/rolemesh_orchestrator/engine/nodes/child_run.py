"""A `workflow` step or `ctx.run` starts a child run. That is a run of its own, and the two talk through the inbox."""

from collections.abc import Callable
from typing import Any

from rolemesh_orchestrator.engine.commands import PostEvent, StartChild
from rolemesh_orchestrator.engine.tasks.outage import has_fallback
from rolemesh_orchestrator.engine.tree import Node, Scope
from rolemesh_protocol import ids, jsonvalue
from rolemesh_protocol.bounds import MAX_DEPTH
from rolemesh_protocol.errors import Code, RolemeshError
from rolemesh_protocol.inbox.events import Cancel, ChildEnded, ChildWaiting, Redrive, Resume
from rolemesh_protocol.messages.result import NO_USAGE, Failure, readable
from rolemesh_protocol.runs import history
from rolemesh_protocol.runs.records import FORMAT, Parent, RunHead, RunStatus
from rolemesh_protocol.runs.states import ChildRunState, Halt, Status


class ChildRun(Node[ChildRunState]):
    """The node that stands for a child run in its parent. The child shares the parent's deadline and budgets."""

    def __init__(self, workflow: str, input: Callable[[Scope], Any]) -> None:
        super().__init__(ChildRunState(kind="child"))
        self.workflow = workflow
        self.input = input

    def on_restored(self) -> None:
        running = self.state.status is Status.RUNNING
        self.run.set_activity(
            self.path, busy=running and not self.state.waiting, waiting=running and self.state.waiting
        )

    def set_status(self, status: Status) -> None:
        super().set_status(status)
        self.state.waiting = False
        self.on_restored()

    def on_run_waiting(self, event: ChildWaiting) -> None:
        if not self.ended and event.child == self.state.child:
            self.state.waiting = event.waiting
            self.mark_changed()
            self.on_restored()

    def undo_targets(self) -> list[Node[Any]]:
        return [self] if self.succeeded else []

    def start(self) -> None:
        self.begin()
        try:
            if self.state.child:
                self._resume(self.state.child)
            else:
                self._submit()
        except RolemeshError as error:
            self.fail(error)
        else:
            self.run.mark_running()
            self.run.record(history.ChildStarted(self.path, self.state.child))

    def _submit(self) -> None:
        run, head, state = self.run, self.run.head, self.state
        if head.depth >= MAX_DEPTH:
            message = f"child runs are nested {MAX_DEPTH} deep, which is the limit"
            raise RolemeshError(message, code=Code.DEPTH_EXCEEDED)
        state.input = run.values.put(self.input(self.scope()))
        state.child = ids.child_id(run.id, run.next_number())
        child = RunHead(
            format=FORMAT,
            id=state.child,
            workflow=self.workflow,
            priority=head.priority,
            input=state.input,
            metadata=head.metadata,
            traceparent=head.traceparent,
            submitted_at=run.now,
            root_submitted_at=head.root_submitted_at or head.due_at,
            deadline=head.deadline,
            definition=head.definition,
            parent=Parent(run_id=run.id, path=self.path),
            depth=head.depth + 1,
            has_fallback=has_fallback(self),
            tenant=head.tenant,
            thread=head.thread,
            budgets=head.budgets,
            raised=head.raised,
            pinned=head.pinned,
            chain=head.chain,
            origin=head.origin,
            origin_thread=head.origin_thread,
        )
        run.commands.append(StartChild(child, run.values.copy([state.input, head.metadata, head.pinned])))

    def _resume(self, child: str) -> None:
        """Resume the child run. If this run is a fork and the child belongs to its original, fork the child too."""
        run, state = self.run, self.state
        fork_id = None
        if ids.parent_of(child) != run.id:
            state.child = fork_id = ids.child_id(run.id, run.next_number())
            state.usage = None
        event = Resume(
            run_id=child,
            tasks=run.values.get(state.redrives) or {},
            fork_id=fork_id,
            parent=Parent(run_id=run.id, path=self.path),
            deadline=run.head.deadline,
            budgets=run.head.budgets,
            raised=run.head.raised,
        )
        state.redrives = None
        run.commands.append(PostEvent(event))

    def redrive(self, tasks: dict[str, Redrive]) -> None:
        """Keep these redrives, to pass them on when the child run is resumed."""
        plain = {task: redrive.model_dump() for task, redrive in tasks.items()}
        self.state.redrives = self.run.values.put_record(jsonvalue.dumps(plain))
        self.mark_changed()

    def on_halt(self) -> None:
        if self.state.child:
            gently = self.state.halt is Halt.DRAIN
            self.run.commands.append(PostEvent(Cancel(run_id=self.state.child, gently=gently)))

    def on_run_ended(self, event: ChildEnded) -> None:
        run, state = self.run, self.state
        if self.ended or event.child != state.child:
            return
        run.head.usage += event.usage - (state.usage or NO_USAGE)
        state.usage = event.usage
        state.handled_failures = 0 if event.error else event.handled_failures
        for warning in event.warnings:
            run.warn(readable(f"step {self.step}: {warning}"), relayed=True)
        if event.error is None:
            try:
                self.succeed(run.values.put(event.output))
            except RolemeshError as error:
                self.fail(error)
        elif state.halt is Halt.ABORT or (state.halt and event.status is RunStatus.CANCELLED):
            self.end(Status.CANCELLED)
        else:
            where = f"child run {event.child}" + (f", step {event.error.step}" if event.error.step else "")
            self.fail(Failure(code=event.error.code, message=f"{where}: {event.error.message}", step=self.step))
