"""`undo`: after a run fails or is cancelled, reverse what it did, latest first and one at a time."""

from collections import deque
from typing import Any

from rolemesh_orchestrator.engine.nodes.base import Node, Scope
from rolemesh_orchestrator.engine.nodes.graph import Graph
from rolemesh_orchestrator.engine.nodes.suspension import SuspendableTask
from rolemesh_orchestrator.engine.tasks.spec import TaskSpec
from rolemesh_protocol.messages.result import readable
from rolemesh_protocol.runs.states import Status, UndoState

UNDO = "!undo"


class UndoSequence(Node[UndoState]):
    """It stands beside the graph, so halting the run does not halt it. One failed undo does not stop the rest."""

    def __init__(self, graph: Graph, specs: dict[str, TaskSpec]) -> None:
        super().__init__(UndoState(kind="unwind"))
        self._graph = graph
        self._specs = specs
        self._pending: deque[str] = deque()

    def find_targets(self) -> tuple[str, ...]:
        """The paths of the tasks and child runs that have something to undo."""
        steps = self._specs.keys() & self._graph.children.keys()
        done = [node for step in steps for node in self._graph.children[step].undo_targets()]
        return tuple(node.path for node in sorted(done, key=lambda node: -node.state.order))

    def _target(self, key: str) -> Node[Any]:
        return self.run.nodes[self.state.targets[int(key)]]

    def build(self, key: str) -> Node[Any]:
        return SuspendableTask(self._specs[self.state.targets[int(key)].partition("/")[0]])

    def restored(self) -> None:
        self._find_pending()
        if self.state.status is Status.RUNNING and all(child.ended for child in self.children.values()):
            self.pause()

    def _find_pending(self) -> None:
        keys = map(str, range(len(self.state.targets)))
        self._pending = deque(key for key in keys if key not in self.children or key in self.state.redriven)

    def start(self) -> None:
        self.begin()
        self._find_pending()
        self.proceed()

    def child_ended(self, child: Node[Any]) -> None:
        target = self._target(child.key)
        if child.state.status is Status.SUCCEEDED:
            target.state.undone = True
            target.touch()
            self.run.record("undone", path=target.path)
        else:
            self.run.warn(readable(f"undoing {target.path} failed: {child.state.error.message}"))
        self.proceed()

    def proceed(self) -> None:
        if not self._pending:
            self.succeed(None)
            return
        if not self.may_work():
            return
        key = self._pending.popleft()
        if key in self.state.redriven:
            self.state.redriven = tuple(other for other in self.state.redriven if other != key)
            self.touch()
        self.launch(key)

    def scope_of(self, key: str) -> Scope:
        target = self._target(key)
        scope, graph = target.scope(), self._graph
        # A for_each that failed has items to undo, but no output of its own.
        whole = graph.children[target.step].state.status is Status.SUCCEEDED
        own = {target.step: graph.view_of(target.step)} if whole else {}
        return {**scope, "steps": scope["steps"] | own, "output": self.run.values.get(target.state.output)}
