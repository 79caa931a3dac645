"""A workflow's steps. A step starts once, after all of its dependencies have ended."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rolemesh_orchestrator.engine.nodes.base import Node, NodeFactory, Scope
from rolemesh_orchestrator.engine.nodes.group import Group
from rolemesh_orchestrator.engine.nodes.inherited import InheritedStep
from rolemesh_orchestrator.engine.tasks.spec import Renderable
from rolemesh_protocol.errors import Code, RolemeshError
from rolemesh_protocol.expressions import Template
from rolemesh_protocol.messages.result import Failure
from rolemesh_protocol.runs.states import DONE, GraphState, Halt, NodeState, PlainState, Status


@dataclass(frozen=True)
class GraphStep:
    build: NodeFactory
    needs: frozenset[str]
    dependents: tuple[str, ...]
    when: Template | None = None
    run_if: str = "all_succeeded"
    reads: frozenset[str] = frozenset()
    """The blackboard's keys that its expressions mention."""


def graph_steps(builds: Mapping[str, NodeFactory], needs: Mapping[str, frozenset[str]]) -> dict[str, GraphStep]:
    dependents: dict[str, list[str]] = {name: [] for name in needs}
    for name, earlier in needs.items():
        for need in earlier:
            dependents[need].append(name)
    return {name: GraphStep(build, needs[name], tuple(dependents[name])) for name, build in builds.items()}


class UnstartedStep(Node[PlainState]):
    """A step that was skipped, whose `when` failed, or that a halted run never reached."""

    def __init__(self) -> None:
        super().__init__(PlainState(kind="unstarted"))

    def start(self) -> None:
        self.end(Status.SKIPPED)

    def view(self) -> dict[str, Any]:
        return {key: value for key, value in super().view().items() if key != "output"}


class Graph(Group[GraphState]):
    def __init__(self, steps: dict[str, GraphStep], output: Renderable | None) -> None:
        super().__init__(GraphState(kind="graph"))
        self.steps = steps
        self._output = output
        self._active: set[str] = set()
        self._blockers: dict[str, int] = {}
        self._ready: deque[str] = deque()
        """The steps that nothing blocks, and that have yet to begin."""
        self._views: dict[str, dict[str, Any]] = {}
        self._scopes: dict[str, Scope] = {}

    def build(self, key: str) -> Node[Any]:
        return self.steps[key].build()

    def rebuild(self, key: str, stored: NodeState) -> Node[Any]:
        if stored.kind == "kept":
            return InheritedStep()
        return UnstartedStep() if stored.kind == "unstarted" else self.build(key)

    def recount(self) -> None:
        done = {key for key, child in self.children.items() if child.state.status in DONE}
        self._active = {key for key, child in self.children.items() if not child.ended}
        self._blockers = {key: len(step.needs - done) for key, step in self.steps.items() if key not in done}
        self._ready = deque(key for key, count in self._blockers.items() if count == 0 and key not in self._active)
        self.forget_views()

    def start(self) -> None:
        self.begin()
        self.wake(None if self.parent else self.run.head.deadline)
        for child in list(self.children.values()):
            if isinstance(child, UnstartedStep) and child.state.status is not Status.SKIPPED:
                child.drop()
        self.recount()
        self.advance()

    def has_work(self) -> bool:
        return bool(self._ready and not self.state.halt) or not self._active

    def advance(self) -> None:
        while self._ready and not self.state.halt:
            if not self.may_work():
                return
            self._begin_step(self._ready.popleft())
        self._end_if_idle()

    def _begin_step(self, key: str) -> None:
        self._active.add(key)
        rendered = key in self.children and getattr(self.children[key].state, "input", None)
        try:
            wanted = key in self.children or self._wanted(key)
        except RolemeshError as error:
            self._unstarted(key).fail(error)
            return
        if wanted:
            self.launch(key)
        else:
            self._unstarted(key).start()
        if not rendered:
            self.run.board.note_reading(self.children[key], self.steps[key].reads)

    def _wanted(self, key: str) -> bool:
        step = self.steps[key]
        if step.needs and step.run_if != "always":
            ran = (self.children[need].state.status is Status.SUCCEEDED for need in step.needs)
            if not (all if step.run_if == "all_succeeded" else any)(ran):
                return False
        return step.when is None or step.when.test(self.scope_of(key))

    def _unstarted(self, key: str) -> UnstartedStep:
        node = UnstartedStep()
        node.place(self.run, self, key)
        return node

    def child_ended(self, child: Node[Any]) -> None:
        self._active.remove(child.key)
        self.run.record(f"step_{child.state.status}", path=child.path)
        if child.state.status is Status.FAILED:
            self.doom(child.state.error)
        elif not self.state.halt:
            for key in self.steps[child.key].dependents:
                self._blockers[key] -= 1
                if self._blockers[key] == 0:
                    self._ready.append(key)
        self.advance()

    def halted(self) -> None:
        super().halted()
        if self.state.status is Status.NEW:  # It was waiting for its turn in a thread.
            self._end_if_idle()

    def _end_if_idle(self) -> None:
        if self._active:
            return
        if self.state.halt:
            for key in self.steps.keys() - self.children.keys():
                self._unstarted(key).move(Status.CANCELLED)
            self.end_halted()
            return
        if not self.may_work():
            return
        try:
            self.succeed(self.run.values.put(self._render_output()))
        except RolemeshError as error:
            self.fail(Failure(code=error.code, message=f"the workflow's output: {error}"))

    def _render_output(self) -> Any:
        if self._output is not None:
            return self._output.render(self._scope(self._output.steps))
        return {key: self.view_of(key).get("output") for key, step in self.steps.items() if not step.dependents}

    def timer(self) -> None:
        """The run's deadline has passed."""
        if self.ended or self.state.halt is Halt.ABORT:
            return
        unfinished = sorted([*self._active, *self._ready])
        when = f"with {', '.join(unfinished[:10])} unfinished" if unfinished else "before its output was ready"
        if self.state.status is Status.NEW:
            when = "before its turn in the thread"
        message, step = f"the run's deadline passed {when}", next(iter(unfinished), None)
        self.state.error = self.state.error or Failure(code=Code.DEADLINE_EXCEEDED, message=message, step=step)
        self.halt(Halt.ABORT)

    def view_of(self, key: str) -> dict[str, Any]:
        if key not in self._views:
            self._views[key] = self.children[key].view()
        return self._views[key]

    def _scope(self, steps: frozenset[str]) -> Scope:
        above = self.scope() or {"input": self.run.values.get(self.run.head.input), "board": self.run.board.values()}
        return {**above, "steps": {key: self.view_of(key) for key in steps}}

    def forget_views(self) -> None:
        self._views, self._scopes = {}, {}

    def handles(self, child: Node[Any]) -> bool:
        return bool(self.parent and self.parent.handles(self))

    def scope_of(self, key: str) -> Scope:
        if key not in self._scopes or self.steps[key].reads:
            self._scopes[key] = self._scope(self.steps[key].needs)
        return self._scopes[key]

    def after(self, key: str) -> list[Node[Any]]:
        """Every step so far that depends on this one, directly or not."""
        found: dict[str, Node[Any]] = {}
        pending = list(self.steps[key].dependents)
        while pending:
            later = pending.pop()
            if later in self.children and later not in found:
                found[later] = self.children[later]
                pending.extend(self.steps[later].dependents)
        return list(found.values())
