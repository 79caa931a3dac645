"""A `repeat` does its step's work in rounds, one after another, until a condition holds."""

from dataclasses import dataclass
from typing import Any

from rolemesh_orchestrator.engine.nodes.sleep import mark_asleep
from rolemesh_orchestrator.engine.tree import Node, NodeFactory, Scope
from rolemesh_protocol.errors import Code, RolemeshError
from rolemesh_protocol.expressions import Template
from rolemesh_protocol.runs.states import RepeatState, Status


@dataclass(frozen=True)
class RepeatSpec:
    """The settings of a `repeat`. `build` makes the node for one round."""

    build: NodeFactory
    until: Template | None
    max_rounds: int
    every: float | None


class Repeat(Node[RepeatState]):
    """The node for a `repeat`. Its children's keys are the numbers of its rounds, from 1."""

    def __init__(self, spec: RepeatSpec) -> None:
        super().__init__(RepeatState(kind="repeat"))
        self._spec = spec

    def build(self, key: str) -> Node[Any]:
        return self._spec.build()

    def handles(self, child: Node[Any]) -> bool:
        return self.failure_is_handled

    def on_restored(self) -> None:
        if self.state.status is Status.WAITING:
            mark_asleep(self, self._spec.every or 0)
        self.pause_if_between_children()

    def start(self) -> None:
        """Go through the rounds from the first, because an undo or a redrive may have taken any of them back."""
        state = self.state
        if state.exhausted:
            state.rounds_before = state.round
        state.exhausted = False
        state.round = 1
        self.begin()
        self.proceed()

    def proceed(self) -> None:
        """Start the current round, unless it has already succeeded."""
        while self.may_continue():
            key = str(self.state.round)
            if key in self.children and self.children[key].succeeded:
                if self._next_round(self.children[key]):
                    continue
            elif self.state.halt:
                self.end_halted()
            else:
                self._start_round(key)
            return

    def _start_round(self, key: str) -> None:
        try:
            self.run.next_number()  # A round counts towards the bound on a run's size, even if it has no task.
        except RolemeshError as error:
            self.fail(error)
        else:
            self.start_child(key)

    def on_child_ended(self, child: Node[Any]) -> None:
        if child.succeeded:
            self.proceed()
        elif child.state.error:
            self.fail(child.state.error)
        else:
            self.end(Status.CANCELLED)

    def _next_round(self, last: Node[Any]) -> bool:
        """End with the last round's output, or move on to the next round. Return whether that may start at once."""
        state, spec = self.state, self._spec
        is_last = state.round >= state.rounds_before + spec.max_rounds
        try:
            scope = {**self.scope_of(last.key), "output": self.run.values.get(last.state.output)}
            is_done = spec.until.test(scope) if spec.until else is_last
        except RolemeshError as error:
            self.fail(error)
            return False
        if is_done:
            self.succeed(last.state.output, last.state.notes)
            return False
        if is_last:
            state.exhausted = True
            message = (
                f"`until` was still false after {state.round} rounds. Raise repeat.max, or resume the run for more"
            )
            self.fail(RolemeshError(message, code=Code.TOO_MANY_ROUNDS))
            return False
        state.round += 1
        self.mark_changed()
        if spec.every and not state.halt and str(state.round) not in self.children:
            self.set_status(Status.WAITING)
            self.set_timer(self.run.now + spec.every)
            self.on_restored()
            return False
        return True

    def on_timer(self) -> None:
        self.run.set_activity(self.path)
        self.set_status(Status.RUNNING)
        self.proceed()

    def on_halt(self) -> None:
        super().on_halt()
        if self.state.status is Status.WAITING:
            self.run.set_activity(self.path)
            self.end(Status.CANCELLED)

    def scope_of(self, key: str) -> Scope:
        before = self.children.get(str(int(key) - 1))
        previous = self.run.values.get(before.state.output) if before else None
        return {**self.scope(), "round": int(key), "previous": previous}
