"""`on_error`: try one node, and turn to another when it fails."""

from typing import Any

from rolemesh_orchestrator.engine.commands import FindStaleResult
from rolemesh_orchestrator.engine.nodes.base import Node, NodeFactory, Scope
from rolemesh_orchestrator.engine.nodes.decision import Decision
from rolemesh_orchestrator.engine.nodes.task import Task
from rolemesh_orchestrator.engine.tasks.results import store_result
from rolemesh_protocol.duration import format_duration
from rolemesh_protocol.errors import RolemeshError
from rolemesh_protocol.messages.result import Failure, Result
from rolemesh_protocol.messages.waits import Question
from rolemesh_protocol.runs.states import OnErrorState, PlainState, Status

TRY, FALLBACK = "try", "fallback"


class OnError(Node[OnErrorState]):
    """With no fallback this is `continue`: the output is null, and the failed task is a dead letter."""

    def __init__(self, first: NodeFactory, fallback: NodeFactory | None) -> None:
        super().__init__(OnErrorState(kind="recover"))
        self._first = first
        self._fallback = fallback

    def build(self, key: str) -> Node[Any]:
        return self._fallback() if key == FALLBACK and self._fallback else self._first()

    def handles(self, child: Node[Any]) -> bool:
        return child.key == TRY and self._fallback is not None

    def doom(self, error: Failure) -> None:
        """A failure below is for `on_error` to deal with, so it stops nothing above."""

    def start(self) -> None:
        self.begin()
        self.state.handled = None
        self.launch(TRY)

    def child_ended(self, child: Node[Any]) -> None:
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
            self.touch()
            if self._fallback is None:
                self.succeed(None)
                return
            if FALLBACK in self.children and self.children[FALLBACK].state.status is Status.SUCCEEDED:
                self.children[FALLBACK].drop()
            if self.may_work():
                self.launch(FALLBACK)

    def restored(self) -> None:
        if self.state.status is Status.RUNNING and all(child.ended for child in self.children.values()):
            self.pause()

    def proceed(self) -> None:
        self.child_ended(self.children[TRY])

    def _fallback_failed(self, fallback: Node[Any]) -> None:
        first = self.children[TRY]
        if fallback.state.status is Status.CANCELLED and self.state.halt:
            self.end(Status.CANCELLED)
            return
        if not isinstance(fallback, Task):
            first.give_up()
        self.fail(fallback.state.error or first.state.error)

    def scope_of(self, key: str) -> Scope:
        error = self.state.handled
        if key == TRY or error is None:
            return self.scope()
        return {**self.scope(), "error": {"code": error.code, "message": error.message}}

    def view(self) -> dict[str, Any]:
        view, error = super().view(), self.state.handled
        if error:
            view["errors"] = [{"code": error.code, "message": error.message}]
            if self._fallback is None:
                view["status"] = str(Status.FAILED)
        return view


def ask_about_failure(node: Node[Any]) -> Question:
    """`on_error: human`."""
    assert node.parent
    failed = node.parent.children[TRY].state
    question = (
        f"Step {node.step} failed with {failed.error.code}: {failed.error.message}\n"
        "Approve to try it again, answer with its output, or reject to let it fail."
    )
    about = getattr(failed, "detail", None) or getattr(failed, "input", None)
    return Question(kind="error", question=question, arguments=node.run.values.get(about))


class StaleResult(Node[PlainState]):
    """`on_error: cached`: the last result for the failed task's input, however old."""

    def __init__(self) -> None:
        super().__init__(PlainState(kind="stale"))

    def start(self) -> None:
        self.begin()
        task = self.parent and self.parent.children[TRY]
        if isinstance(task, Task) and task.state.input:
            self.run.commands.append(FindStaleResult(self.path, task.state.role, task.cache_input()))
        else:
            self.recalled(None, 0)

    def recalled(self, result: Result[Any] | None, stored_at: float) -> None:
        """With no result this ends without an error of its own, so the task's error stands."""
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
        self.run.record("stale_result_used", path=self.path, stored_at=stored_at)
        self.succeed(*stored)
