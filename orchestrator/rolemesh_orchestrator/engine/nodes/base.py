"""What all nodes share: a path, a stored state, and the things that can happen to one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from rolemesh_orchestrator.engine.tree import RunState
from rolemesh_protocol.errors import RolemeshError
from rolemesh_protocol.messages.result import Failure
from rolemesh_protocol.runs.states import ENDED, Halt, NodeState, Status

S = TypeVar("S", bound=NodeState)
Scope = dict[str, Any]
"""The variables that expressions see."""

NodeFactory = Callable[[], "Node[Any]"]
"""Makes a node that has yet to be placed in a run."""


class Node(ABC, Generic[S]):
    run: RunState
    parent: Node[Any] | None
    key: str
    path: str
    defers_effects = False
    """Whether it decides which of its tasks' writes and events apply."""
    passes_halt_slowly = False
    """Whether it may pause before all of its children have been halted."""

    def __init__(self, state: S) -> None:
        self.state = state
        self.children: dict[str, Node[Any]] = {}

    def place(self, run: RunState, parent: Node[Any] | None, key: str, stored: Any = None) -> None:
        """Take a place in the run's tree, as a new node or with the state that was stored."""
        self.run, self.parent, self.key = run, parent, key
        self.path = f"{parent.path}/{key}" if parent and parent.path else key
        run.nodes[self.path] = self
        if parent:
            parent.children[key] = self
        if stored is None:
            self.touch()
        else:
            self.state = stored
            run.board.restore_reading(self)
            if stored.wake_at is not None:
                run.schedule(stored.wake_at, self.path)

    # What can happen to a node.

    @abstractmethod
    def start(self) -> None:
        """Begin; or begin again after a failure, keeping what succeeded."""

    def child_ended(self, child: Node[Any]) -> None:
        raise TypeError(f"{self.path} has no children")

    def timer(self) -> None:
        raise TypeError(f"{self.path} set no timer")

    def halt(self, how: Halt) -> None:
        """Stop, and end once all that is under way has ended."""
        if self.ended or self.state.halt >= how:
            return
        self.state.halt = how
        self.touch()
        self.halted()

    def halted(self) -> None:
        for child in list(self.children.values()):
            child.halt(self.state.halt)

    # Work that takes more than one time slice.

    def may_work(self) -> bool:
        """Ask before each piece of work that can repeat without an event. On False, stop: `proceed` follows later."""
        if self.path in self.run.paused or self.run.must_pause():
            self.pause()
            return False
        return True

    def pause(self) -> None:
        """A pause is not stored, so `restored` must recognise it from the states and call this again."""
        self.run.paused[self.path] = self

    def proceed(self) -> None:
        """Go on after a pause. The node may have been halted since."""
        raise TypeError(f"{self.path} never pauses")

    def apply_pending_halt(self) -> None:
        """Apply any halt that is still on its way down to this node."""
        if parent := self.parent:
            parent.apply_pending_halt()
            if parent.passes_halt_slowly:
                self.halt(parent.state.halt)

    # The tree.

    def build(self, key: str) -> Node[Any]:
        """The node that belongs under this key."""
        raise TypeError(f"{self.path} has no children")

    def rebuild(self, key: str, stored: NodeState) -> Node[Any]:
        """The node that this stored state belongs to."""
        return self.build(key)

    def launch(self, key: str) -> None:
        if key not in self.children:
            self.build(key).place(self.run, self, key)
        self.children[key].start()

    def restored(self) -> None:
        """Work out again what is not stored. The children are in place."""

    def drop(self) -> None:
        """Leave the run, so that this work is done anew."""
        for child in list(self.children.values()):
            child.drop()
        del self.run.nodes[self.path]
        self.run.paused.pop(self.path, None)
        if self.parent:
            del self.parent.children[self.key]
        self.touch()

    def undo_targets(self) -> list[Node[Any]]:
        """The nodes here whose work an `undo` reverses."""
        return [target for child in self.children.values() for target in child.undo_targets()]

    def scope(self) -> Scope:
        return self.parent.scope_of(self.key) if self.parent else {}

    def scope_of(self, key: str) -> Scope:
        return self.scope()

    @property
    def step(self) -> str:
        return self.path.partition("/")[0]

    # Its own state.

    @property
    def ended(self) -> bool:
        return self.state.status in ENDED

    def touch(self) -> None:
        self.run.changes.paths.add(self.path)

    def move(self, status: Status) -> None:
        self.state.status = status
        self.touch()

    def wake(self, at: float | None) -> None:
        if at is not None and at != self.state.wake_at:
            self.run.schedule(at, self.path)
        self.state.wake_at = at
        self.touch()

    def begin(self, status: Status = Status.RUNNING) -> None:
        state = self.state
        state.halt, state.output, state.notes, state.error, state.ended_at = Halt.NONE, None, None, None, None
        state.started_at = state.started_at or self.run.now
        self.move(status)

    def end(self, status: Status) -> None:
        self.move(status)
        self.run.head.clock += 1
        self.state.order, self.state.ended_at, self.state.wake_at = self.run.head.clock, self.run.now, None
        self.run.paused.pop(self.path, None)
        self.run.ended.append(self)

    def succeed(self, output: str | None, notes: str | None = None) -> None:
        self.state.output, self.state.notes = output, notes
        self.end(Status.SUCCEEDED)

    def fail(self, error: Failure | RolemeshError) -> None:
        self.state.error = error if isinstance(error, Failure) else Failure.of(error, self.step or None)
        self.end(Status.FAILED)

    def end_halted(self) -> None:
        self.end(Status.FAILED if self.state.error else Status.CANCELLED)

    def doom(self, error: Failure) -> None:
        """This node will fail. Say so at once, so that nothing new starts while its tasks finish."""
        if self.state.error is None:
            self.state.error = error
            self.touch()
            self.halt(Halt.DRAIN)
            if self.parent and not self.parent.handles(self):
                self.parent.doom(error)

    def handles(self, child: Node[Any]) -> bool:
        """Whether this node has an answer to the child's failure."""
        return False

    def give_up(self) -> None:
        """File the tasks that made this node fail as dead letters."""
        for child in self.children.values():
            if child.state.status is Status.FAILED and not self.tolerates(child.key):
                child.give_up()

    def tolerates(self, key: str) -> bool:
        """Whether this node goes on when that child fails."""
        return False

    def view(self) -> dict[str, Any]:
        """What expressions see as `steps.NAME`."""
        notes = self.run.values.get(self.state.notes) or {}
        return {
            "output": self.run.values.get(self.state.output),
            "status": str(self.state.status),
            "confidence": notes.get("confidence"),
            "summary": notes.get("summary"),
            "evidence": notes.get("evidence", []),
            "stale": notes.get("stale", False),
            "outdated": self.state.outdated,
            "errors": [],
            "handoff": notes.get("handoff"),
            "plan": notes.get("plan"),
            "findings": notes.get("findings", []),
            "dissent": notes.get("dissent", []),
        }
