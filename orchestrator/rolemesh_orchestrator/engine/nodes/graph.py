"""A graph runs the steps of a workflow or of a plan. A step starts once, after all its dependencies have ended."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rolemesh_orchestrator.engine import blackboard
from rolemesh_orchestrator.engine.nodes.group import Group
from rolemesh_orchestrator.engine.nodes.inherited import InheritedStep
from rolemesh_orchestrator.engine.tasks.spec import Renderable
from rolemesh_orchestrator.engine.tree import Node, NodeFactory, Scope
from rolemesh_protocol.errors import Code, RolemeshError
from rolemesh_protocol.expressions import Template
from rolemesh_protocol.messages.result import Failure
from rolemesh_protocol.runs import history
from rolemesh_protocol.runs.records import Inheritance
from rolemesh_protocol.runs.states import DONE, BlackboardEntry, GraphState, Halt, NodeState, PlainState, Status


@dataclass(frozen=True)
class GraphStep:
    """One step of a graph: how to make its node, and when to start it."""

    build: NodeFactory
    needs: frozenset[str]
    dependents: tuple[str, ...]
    when: Template | None = None
    run_if: str = "all_succeeded"
    reads: frozenset[str] = frozenset()
    """The blackboard's keys that its expressions mention."""


def graph_steps(builds: Mapping[str, NodeFactory], needs: Mapping[str, frozenset[str]]) -> dict[str, GraphStep]:
    """Make a graph's steps, and work out the dependents of each."""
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


class Graph(Group[GraphState]):
    """The node whose children are steps. Without an `output`, it gives the outputs of its final steps."""

    def __init__(self, steps: dict[str, GraphStep], output: Renderable | None) -> None:
        super().__init__(GraphState(kind="graph"))
        self.steps = steps
        self._output = output
        self._active: set[str] = set()
        self._blockers: dict[str, int] = {}
        """For each step that is not done, how many of its dependencies are not done."""
        self._ready: deque[str] = deque()
        """The steps that nothing blocks, and that have yet to begin."""
        self._views: dict[str, dict[str, Any]] = {}
        self._scopes: dict[str, Scope] = {}

    def build(self, key: str) -> Node[Any]:
        return self.steps[key].build()

    def rebuild(self, key: str, stored: NodeState) -> Node[Any]:
        if stored.kind == "kept":
            return InheritedStep(stored)
        return UnstartedStep() if stored.kind == "unstarted" else self.build(key)

    def recount(self) -> None:
        done = {key for key, child in self.children.items() if child.state.status in DONE}
        self._active = {key for key, child in self.children.items() if not child.ended}
        self._blockers = {key: len(step.needs - done) for key, step in self.steps.items() if key not in done}
        self._ready = deque(key for key, count in self._blockers.items() if count == 0 and key not in self._active)
        self.forget_views()

    def start(self) -> None:
        self.begin()
        self.set_timer(None if self.parent else self.run.head.deadline)
        for child in list(self.children.values()):
            if isinstance(child, UnstartedStep) and child.state.status is not Status.SKIPPED:
                child.drop()
        self.recount()
        self.advance()

    def has_work(self) -> bool:
        return bool(self._ready and not self.state.halt) or not self._active

    def advance(self) -> None:
        while self._ready and not self.state.halt:
            if not self.may_continue():
                return
            self._begin_step(self._ready.popleft())
        self._end_if_idle()

    def _begin_step(self, key: str) -> None:
        self._active.add(key)
        # A step that starts again keeps the input that it rendered, so it does not read the blackboard again.
        rendered = key in self.children and getattr(self.children[key].state, "input", None)
        try:
            should_run = key in self.children or self._should_run(key)
        except RolemeshError as error:
            self._unstarted(key).fail(error)
            return
        if should_run:
            self.start_child(key)
        else:
            self._unstarted(key).start()
        if not rendered:
            blackboard.read(self.children[key], self.steps[key].reads)

    def _should_run(self, key: str) -> bool:
        step = self.steps[key]
        if step.needs and step.run_if != "always":
            ran = (self.children[need].succeeded for need in step.needs)
            if not (all(ran) if step.run_if == "all_succeeded" else any(ran)):
                return False
        return step.when is None or step.when.test(self.scope_of(key))

    def _unstarted(self, key: str) -> UnstartedStep:
        node = UnstartedStep()
        node.attach(self.run, self, key)
        return node

    def on_child_ended(self, child: Node[Any]) -> None:
        self._active.remove(child.key)
        self.run.record(history.StepEnded(child.path, child.state.status))
        if child.state.status is Status.FAILED:
            self.fail_fast(child.state.error)
        elif not self.state.halt:
            for key in self.steps[child.key].dependents:
                self._blockers[key] -= 1
                if self._blockers[key] == 0:
                    self._ready.append(key)
        self.advance()

    def on_halt(self) -> None:
        super().on_halt()
        if self.state.status is Status.NEW:  # The run was still queued in its thread.
            self._end_if_idle()

    def _end_if_idle(self) -> None:
        if self._active:
            return
        if self.state.halt:
            for key in self.steps.keys() - self.children.keys():
                self._unstarted(key).set_status(Status.CANCELLED)
            self.end_halted()
            return
        if not self.may_continue():
            return
        try:
            self.succeed(self.run.values.put(self._render_output()))
        except RolemeshError as error:
            self.fail(Failure(code=error.code, message=f"the workflow's output: {error}"))

    def _render_output(self) -> Any:
        if self._output is not None:
            return self._output.render(self._scope(self._output.steps))
        return {key: self.view_of(key).get("output") for key, step in self.steps.items() if not step.dependents}

    def on_timer(self) -> None:
        """Abort the run, because its deadline has passed."""
        if self.ended or self.state.halt is Halt.ABORT:
            return
        unfinished = sorted([*self._active, *self._ready])
        when = f"with {', '.join(unfinished[:10])} unfinished" if unfinished else "before its output was ready"
        if self.state.status is Status.NEW:
            when = "before its turn in the thread"
        message = f"the run's deadline passed {when}"
        step = unfinished[0] if unfinished else None
        self.state.error = self.state.error or Failure(code=Code.DEADLINE_EXCEEDED, message=message, step=step)
        self.halt(Halt.ABORT)

    def view_of(self, key: str) -> dict[str, Any]:
        if key not in self._views:
            self._views[key] = self.children[key].view()
        return self._views[key]

    def _scope(self, steps: frozenset[str]) -> Scope:
        above = self.scope() or {
            "input": self.run.values.get(self.run.head.input),
            "tenant": self.run.head.tenant,
            "board": blackboard.values(self.run),
        }
        return {**above, "steps": {key: self.view_of(key) for key in steps}}

    def forget_views(self) -> None:
        self._views, self._scopes = {}, {}

    def handles(self, child: Node[Any]) -> bool:
        return self.failure_is_handled

    def scope_of(self, key: str) -> Scope:
        if key not in self._scopes or self.steps[key].reads:
            self._scopes[key] = self._scope(self.steps[key].needs)
        return self._scopes[key]

    def dependents_of(self, key: str) -> list[Node[Any]]:
        found: dict[str, Node[Any]] = {}
        pending = list(self.steps[key].dependents)
        while pending:
            later = pending.pop()
            if later in self.children and later not in found:
                found[later] = self.children[later]
                pending.extend(self.steps[later].dependents)
        return list(found.values())

    def inherit(self, inheritance: Inheritance) -> None:
        """Take over steps from a fork's original. A step is kept only if all that it now depends on is kept too."""
        kept = inheritance.steps.keys() & self.steps.keys()
        dropped = list(self.steps.keys() - kept)
        while dropped:
            later = kept.intersection(self.steps[dropped.pop()].dependents)
            kept -= later
            dropped += later
        for name in kept:
            step = inheritance.steps[name]
            status = Status.SKIPPED if step.skipped else Status.SUCCEEDED
            state = PlainState(kind="kept", status=status, output=step.output, notes=step.notes)
            InheritedStep(state).attach(self.run, self, name)
        self.state.board = {key: BlackboardEntry(*entry) for key, entry in inheritance.board.items()} or None
        if inheritance.step_input:
            self.state.corrections = {inheritance.step: inheritance.step_input}
        self.run.record(history.StepsKept(sorted(kept), self.run.head.forked_from))
