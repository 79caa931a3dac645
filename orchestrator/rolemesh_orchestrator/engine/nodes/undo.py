"""After a run fails or is cancelled, the steps' `undo` tasks reverse its work, latest first and one at a time."""

from collections import deque
from typing import Any

from rolemesh_orchestrator.engine.nodes.graph import Graph
from rolemesh_orchestrator.engine.nodes.suspension import SuspendableTask
from rolemesh_orchestrator.engine.tasks.spec import TaskSpec
from rolemesh_orchestrator.engine.tree import Node, Scope
from rolemesh_protocol.messages.result import readable
from rolemesh_protocol.runs import history
from rolemesh_protocol.runs.paths import step_of
from rolemesh_protocol.runs.states import UndoState


class UndoSequence(Node[UndoState]):
    """The node that runs the undo tasks. One that fails does not stop the rest.

    This node is not a child of the graph, so halting the run does not halt it.
    """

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
        return SuspendableTask(self._specs[step_of(self.state.targets[int(key)])])

    def on_restored(self) -> None:
        self._find_pending()
        self.pause_if_between_children()

    def _find_pending(self) -> None:
        keys = map(str, range(len(self.state.targets)))
        self._pending = deque(key for key in keys if key not in self.children or key in self.state.redriven)

    def start(self) -> None:
        self.begin()
        self._find_pending()
        self.proceed()

    def on_child_ended(self, child: Node[Any]) -> None:
        target = self._target(child.key)
        if child.succeeded:
            target.state.undone = True
            target.mark_changed()
            self.run.record(history.Undone(target.path))
        else:
            self.run.warn(readable(f"undoing {target.path} failed: {child.state.error.message}"))
        self.proceed()

    def proceed(self) -> None:
        if not self._pending:
            self.succeed(None)
            return
        if not self.may_continue():
            return
        key = self._pending.popleft()
        if key in self.state.redriven:
            self.state.redriven = tuple(other for other in self.state.redriven if other != key)
            self.mark_changed()
        self.start_child(key)

    def scope_of(self, key: str) -> Scope:
        target = self._target(key)
        scope = target.scope()
        # A for_each that failed has items to undo, but no output of its own.
        has_output = self._graph.children[target.step].succeeded
        own = {target.step: self._graph.view_of(target.step)} if has_output else {}
        return {**scope, "steps": scope["steps"] | own, "output": self.run.values.get(target.state.output)}
