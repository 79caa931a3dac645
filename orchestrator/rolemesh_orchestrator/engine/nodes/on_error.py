"""An `on_error` tries the step's own work, and turns to a fallback when that fails."""

from typing import Any

from rolemesh_orchestrator.engine.commands import FindStaleResult
from rolemesh_orchestrator.engine.nodes.decision import Decision
from rolemesh_orchestrator.engine.nodes.task import Task
from rolemesh_orchestrator.engine.tasks.results import store_result
from rolemesh_orchestrator.engine.tree import Node, NodeFactory, Scope
from rolemesh_protocol.duration import format_duration
from rolemesh_protocol.errors import RolemeshError
from rolemesh_protocol.messages.result import Failure, Result
from rolemesh_protocol.messages.waits import Question
from rolemesh_protocol.runs import history
from rolemesh_protocol.runs.paths import FALLBACK, TRY
from rolemesh_protocol.runs.states import OnErrorState, PlainState, Status


class OnError(Node[OnErrorState]):
    """The node for an `on_error`. With no fallback it means `continue`: null output, and a dead letter for the task."""

    def __init__(self, first: NodeFactory, fallback: NodeFactory | None) -> None:
        super().__init__(OnErrorState(kind="recover"))
        self._first = first
        self._fallback = fallback

    def build(self, key: str) -> Node[Any]:
        return self._fallback() if key == FALLBACK and self._fallback else self._first()

    def handles(self, child: Node[Any]) -> bool:
        return child.key == TRY and self._fallback is not None

    def fail_fast(self, error: Failure) -> None:
        """Do nothing: `on_error` deals with a failure below it, so that failure stops nothing above."""

    def start(self) -> None:
        self.begin()
        self.state.handled = None
        self.start_child(TRY)

    def on_child_ended(self, child: Node[Any]) -> None:
        state = child.state
        if isinstance(child, Decision) and child.key == FALLBACK and child.approved:
            if self.state.halt:
                self.end(Status.CANCELLED)
            else:
                self.start()
        elif state.status is Status.SUCCEEDED:
            if child.key == TRY and FALLBACK in self.children:
                self.children[FALLBACK].drop()
            self.succeed(state.output, state.notes)
        elif child.key == FALLBACK:
            self._fallback_failed(child)
        elif state.status is Status.CANCELLED or (self.state.halt and self._fallback):
            self.end(Status.CANCELLED)
        else:
            self.state.handled = state.error
            self.mark_changed()
            if self._fallback is None:
                self.succeed(None)
                return
            if FALLBACK in self.children and self.children[FALLBACK].succeeded:
                self.children[FALLBACK].drop()
            if self.may_continue():
                self.start_child(FALLBACK)

    def on_restored(self) -> None:
        self.pause_if_between_children()

    def proceed(self) -> None:
        self.on_child_ended(self.children[TRY])

    def _fallback_failed(self, fallback: Node[Any]) -> None:
        first = self.children[TRY]
        if fallback.state.status is Status.CANCELLED and self.state.halt:
            self.end(Status.CANCELLED)
            return
        if not isinstance(fallback, Task):
            first.store_dead_letters()
        self.fail(fallback.state.error or first.state.error)

    def scope_of(self, key: str) -> Scope:
        error = self.state.handled
        if key == TRY or error is None:
            return self.scope()
        return {**self.scope(), "error": {"code": error.code, "message": error.message}}


def ask_about_failure(node: Node[Any]) -> Question:
    """The question that `on_error: human` asks."""
    assert node.parent
    failed = node.parent.children[TRY].state
    question = (
        f"Step {node.step} failed with {failed.error.code}: {failed.error.message}\n"
        "Approve to try it again, answer with its output, or reject to let it fail."
    )
    about = getattr(failed, "detail", None) or getattr(failed, "input", None)
    return Question(kind="error", question=question, arguments=node.run.values.get(about))


class StaleResult(Node[PlainState]):
    """The fallback for `on_error: cached`. It gives the last result for the failed task's input, however old."""

    def __init__(self) -> None:
        super().__init__(PlainState(kind="stale"))

    def start(self) -> None:
        self.begin()
        task = self.parent and self.parent.children[TRY]
        if isinstance(task, Task) and task.state.input:
            self.run.commands.append(FindStaleResult(self.path, task.state.role, task.cache_input()))
        else:
            self.on_result(None, 0)

    def on_result(self, result: Result[Any] | None, stored_at: float) -> None:
        """End with what the cache had. With no result, end with no error, so that the task's own error is reported."""
        if result is None:
            self.end(Status.CANCELLED)
            return
        try:
            stored = store_result(self.run, result, stale=True)
        except RolemeshError as error:
            self.fail(error)
            return
        age = format_duration(max(0, self.run.now - stored_at))
        self.run.warn(f"step {self.step} failed, and used a stale result from {age} earlier")
        self.run.record(history.StaleResultUsed(self.path, stored_at))
        self.succeed(*stored)
