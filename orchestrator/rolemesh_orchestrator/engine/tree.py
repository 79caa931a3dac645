"""A run in memory is a tree of nodes. This module holds the run, and the base class of its nodes."""

from __future__ import annotations

import heapq
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from rolemesh_orchestrator.engine.commands import Command, PostEvent
from rolemesh_orchestrator.engine.values import Values
from rolemesh_protocol import ids
from rolemesh_protocol.bounds import MAX_TASKS, SLICE_BYTES
from rolemesh_protocol.errors import RolemeshError, TooLarge
from rolemesh_protocol.inbox.events import ChildEnded, ChildWaiting
from rolemesh_protocol.mesh.model import BoardKey
from rolemesh_protocol.messages.result import NO_USAGE, Failure, Usage
from rolemesh_protocol.runs.history import HistoryEvent
from rolemesh_protocol.runs.paths import ROOT, step_of
from rolemesh_protocol.runs.records import Parent, RunHead, RunStatus
from rolemesh_protocol.runs.states import ENDED, GraphState, Halt, NodeState, Status
from rolemesh_protocol.runs.step_views import step_view

S = TypeVar("S", bound=NodeState)

Scope = dict[str, Any]
"""The variables that expressions see."""

NodeFactory = Callable[[], "Node[Any]"]
"""Makes a node that is not yet attached to a run."""

_MAX_RELAYED_WARNINGS = 20
_LEFT_OUT = "more warnings were left out"

_COMMAND_BYTES = SLICE_BYTES // 250
"""What a command counts as in a time slice. It is quick to make, but the leader has yet to carry it out."""


@dataclass(slots=True)
class Changes:
    """What has happened to a run since it was last committed."""

    paths: set[str] = field(default_factory=set)
    """The nodes that were changed or dropped."""
    events: list[HistoryEvent] = field(default_factory=list)
    """The history events that were recorded."""


class RunState:
    """All that the engine knows of one run: its head, nodes, values and timers, and its uncommitted changes."""

    def __init__(self, head: RunHead, values: dict[str, bytes]) -> None:
        self.head = head
        self.id = head.id
        self.values = Values(values)
        self.nodes: dict[str, Node[Any]] = {}
        self.paths_by_id: dict[str, str] = {}
        """The path of each task and of each open question."""
        self.busy: set[str] = set()
        """The paths of the tasks and child runs that are working, or are queued to."""
        self.waiting: set[str] = set()
        """The paths of the nodes that wait for a person, a signal or a time."""
        self.held_back: dict[str, Node[Any]] = {}
        """By path, the tasks with a wait that has ended, whose delegates or child runs have not."""
        self.listeners: dict[str, dict[str, Node[Any]]] = {}
        """For each signal's name, the nodes that wait for it, by path."""
        self.board_keys: Mapping[str, BoardKey] = {}
        self.board_readers: defaultdict[str, set[str]] = defaultdict(set)
        """For each key of the blackboard, the paths of the nodes that have read it."""
        self.just_ended: deque[Node[Any]] = deque()
        """Nodes whose parents have not yet been told that they ended. A queue keeps long chains off the stack."""
        self.paused: dict[str, Node[Any]] = {}
        """By path, the nodes that have work left for a later time slice."""
        self._timers: list[tuple[float, str]] = []

        # The engine's caller sets these inputs before each call.
        self.now = head.submitted_at
        self.held_roles: frozenset[str] = frozenset()
        """The roles whose breakers hold their tasks through a provider's outage."""
        self.slice_is_over: Callable[[int], bool] = lambda written: False
        """Says whether to pause, given the bytes written so far."""
        self.is_traced: Callable[[str], bool] = ids.is_sampled
        """Says whether a traceparent is sampled. The answer goes into each envelope, and workers follow it."""

        # The engine's caller collects these outputs after each call.
        self.changes = Changes()
        self.commands: list[Command] = []

    @property
    def root(self) -> Node[GraphState]:
        return self.nodes[ROOT]

    def state_at(self, path: str) -> NodeState | None:
        node = self.nodes.get(path)
        return node.state if node else None

    def node_by_id(self, id: str) -> Node[Any] | None:
        """The task or the open question with this id."""
        path = self.paths_by_id.get(id)
        return None if path is None else self.nodes.get(path)

    def record(self, event: HistoryEvent, at: float | None = None) -> None:
        """Add an event to the history. Users' data goes in as a digest, and other text must be `readable`."""
        event.at = round(self.now, 3) if at is None else at
        self.changes.events.append(event)

    def must_pause(self) -> bool:
        return self.slice_is_over(self.values.written + _COMMAND_BYTES * len(self.commands))

    def next_number(self) -> int:
        """Count a new task, child run, wait or round towards the run's bound. Ids are made from the number."""
        if self.head.numbered >= MAX_TASKS:
            raise TooLarge(f"a run may have {MAX_TASKS:,} tasks. Use batch_size, or split the work over several runs")
        self.head.numbered += 1
        return self.head.numbered

    def mark_running(self) -> None:
        if self.head.status is RunStatus.QUEUED:
            self.head.status = RunStatus.RUNNING
            self.head.started_at = self.head.started_at or self.now

    def report_end(self, parent: Parent, usage: Usage = NO_USAGE) -> None:
        """Tell a run that waits for this one how this one has ended."""
        head = self.head
        ended = ChildEnded(
            parent=parent,
            child=self.id,
            status=head.status,
            output=self.values.get(head.output),
            error=head.error,
            usage=usage,
            warnings=head.warnings,
            handled_failures=head.handled_failures,
        )
        self.commands.append(PostEvent(ended))

    def report_waiting(self, parent: Parent) -> None:
        """Tell a run that waits for this one whether this one's status is `waiting`."""
        waiting = self.head.status is RunStatus.WAITING
        self.commands.append(PostEvent(ChildWaiting(parent=parent, child=self.id, waiting=waiting)))

    def set_activity(self, path: str, *, busy: bool = False, waiting: bool = False) -> None:
        """Note what a node is doing. A run's status is `waiting` when some node is waiting and none is busy."""
        self.busy.discard(path)
        self.waiting.discard(path)
        if busy:
            self.busy.add(path)
        if waiting:
            self.waiting.add(path)

    def warn(self, warning: str, *, relayed: bool = False) -> None:
        """Add a warning. A `relayed` one comes from a handler or a child run; those fill half of the list at most."""
        warnings = self.head.warnings
        if warning in warnings:
            return
        kept = tuple(each for each in warnings if each != _LEFT_OUT)
        if len(kept) < (_MAX_RELAYED_WARNINGS if relayed else 2 * _MAX_RELAYED_WARNINGS):
            self.head.warnings = (*kept, warning, *warnings[len(kept) :])
        else:
            self.head.warnings = (*kept, _LEFT_OUT)

    def schedule(self, at: float, path: str) -> None:
        heapq.heappush(self._timers, (at, path))

    def next_timer(self) -> tuple[float, Node[Any]] | None:
        """The earliest timer that its node has not changed or cleared since."""
        while self._timers:
            at, path = self._timers[0]
            node = self.nodes.get(path)
            if node is not None and node.state.wake_at == at:
                return at, node
            heapq.heappop(self._timers)
        return None

    def release(self) -> None:
        """Break the tree's reference cycles, so that its values are freed now and not by a later garbage collection."""
        for node in self.nodes.values():
            node.children.clear()
        self.nodes.clear()
        self.paused.clear()
        self.listeners.clear()
        self.held_back.clear()


class Node(ABC, Generic[S]):
    """The base class of all nodes. A node has a path, a stored state, and children under keys of its own choice."""

    run: RunState
    parent: Node[Any] | None
    key: str
    path: str
    defers_effects = False
    """Whether this node decides which of its tasks' blackboard writes and events apply."""
    passes_halt_slowly = False
    """Whether this node may pause before all of its children have been halted."""

    def __init__(self, state: S) -> None:
        self.state = state
        self.children: dict[str, Node[Any]] = {}

    def attach(self, run: RunState, parent: Node[Any] | None, key: str, stored: Any = None) -> None:
        """Take a place in the run's tree, as a new node or with the state that was stored."""
        self.run = run
        self.parent = parent
        self.key = key
        self.path = f"{parent.path}/{key}" if parent and parent.path else key
        run.nodes[self.path] = self
        if parent:
            parent.children[key] = self
        if stored is None:
            self.mark_changed()
            return
        self.state = stored
        for board_key in stored.read or ():
            run.board_readers[board_key].add(self.path)
        if stored.wake_at is not None:
            run.schedule(stored.wake_at, self.path)

    # What can happen to a node.

    @abstractmethod
    def start(self) -> None:
        """Begin the node's work. After a failure it is called again, and then keeps the work that succeeded."""

    def on_child_ended(self, child: Node[Any]) -> None:
        raise TypeError(f"{self.path} has no children")

    def on_timer(self) -> None:
        raise TypeError(f"{self.path} set no timer")

    def on_restored(self) -> None:
        """Rebuild what is not stored, after the run was loaded. The children are already attached.

        Some nodes also call this after a change of their state, to bring the run's indexes up to date.
        """

    def halt(self, how: Halt) -> None:
        """Start no more work, and end once all that is under way has ended."""
        if self.ended or self.state.halt >= how:
            return
        self.state.halt = how
        self.mark_changed()
        self.on_halt()

    def on_halt(self) -> None:
        for child in list(self.children.values()):
            child.halt(self.state.halt)

    # Work that takes more than one time slice.

    def may_continue(self) -> bool:
        """Call this before each piece of work that can repeat without an event. On False, stop until `proceed`."""
        if self.path in self.run.paused or self.run.must_pause():
            self.pause()
            return False
        return True

    def pause(self) -> None:
        """A pause is not stored, so `on_restored` must recognise it from the states and call this again."""
        self.run.paused[self.path] = self

    def pause_if_between_children(self) -> None:
        """For a node that runs one child at a time: if it is running and no child is, it was stored while paused."""
        if self.state.status is Status.RUNNING and all(child.ended for child in self.children.values()):
            self.pause()

    def proceed(self) -> None:
        """Continue after a pause. The node may have been halted in the meantime."""
        raise TypeError(f"{self.path} never pauses")

    def apply_pending_halt(self) -> None:
        """Apply a halt that a paused ancestor has not yet passed down to this node."""
        if parent := self.parent:
            parent.apply_pending_halt()
            if parent.passes_halt_slowly:
                self.halt(parent.state.halt)

    # The tree.

    def build(self, key: str) -> Node[Any]:
        """Make the child that belongs under this key."""
        raise TypeError(f"{self.path} has no children")

    def rebuild(self, key: str, stored: NodeState) -> Node[Any]:
        """Make the child that this stored state belongs to."""
        return self.build(key)

    def start_child(self, key: str) -> None:
        if key not in self.children:
            self.build(key).attach(self.run, self, key)
        self.children[key].start()

    def drop(self) -> None:
        """Remove this node and its children from the run, so that their work is done anew."""
        for child in list(self.children.values()):
            child.drop()
        del self.run.nodes[self.path]
        self.run.paused.pop(self.path, None)
        if self.parent:
            del self.parent.children[self.key]
        self.mark_changed()

    def dependents_of(self, key: str) -> list[Node[Any]]:
        """The existing children that depend on this child, directly or not."""
        return []

    def undo_targets(self) -> list[Node[Any]]:
        """The nodes at or below this one whose work an `undo` reverses."""
        return [target for child in self.children.values() for target in child.undo_targets()]

    @property
    def step(self) -> str:
        return step_of(self.path)

    # What expressions see.

    def scope(self) -> Scope:
        return self.parent.scope_of(self.key) if self.parent else {}

    def scope_of(self, key: str) -> Scope:
        """The variables for the child under this key."""
        return self.scope()

    def view(self) -> dict[str, Any]:
        """What expressions see as `steps.NAME`, once this node has ended."""
        return step_view(self.path, self.run.state_at, self.run.values.get)

    def forget_views(self) -> None:
        """Discard any cached views of the children, because their states have changed."""

    # The node's own state.

    @property
    def ended(self) -> bool:
        return self.state.status in ENDED

    @property
    def succeeded(self) -> bool:
        return self.state.status is Status.SUCCEEDED

    def mark_changed(self) -> None:
        """Have the state stored with the next commit."""
        self.run.changes.paths.add(self.path)

    def set_status(self, status: Status) -> None:
        self.state.status = status
        self.mark_changed()

    def set_timer(self, at: float | None) -> None:
        """Have `on_timer` called at this time. A node has one timer, and None clears it."""
        if at is not None and at != self.state.wake_at:
            self.run.schedule(at, self.path)
        self.state.wake_at = at
        self.mark_changed()

    def begin(self, status: Status = Status.RUNNING) -> None:
        """Clear the outcome of any earlier start."""
        state = self.state
        state.halt = Halt.NONE
        state.output = state.notes = state.error = state.ended_at = None
        state.started_at = state.started_at or self.run.now
        self.set_status(status)

    def end(self, status: Status) -> None:
        self.set_status(status)
        self.run.head.clock += 1
        self.state.order = self.run.head.clock
        self.state.ended_at = self.run.now
        self.state.wake_at = None
        self.run.paused.pop(self.path, None)
        self.run.just_ended.append(self)

    def succeed(self, output: str | None, notes: str | None = None) -> None:
        """End with the values that have these digests."""
        self.state.output = output
        self.state.notes = notes
        self.end(Status.SUCCEEDED)

    def fail(self, error: Failure | RolemeshError) -> None:
        self.state.error = error if isinstance(error, Failure) else Failure.of(error, self.step or None)
        self.end(Status.FAILED)

    def end_halted(self) -> None:
        self.end(Status.FAILED if self.state.error else Status.CANCELLED)

    # Failures of children.

    def fail_fast(self, error: Failure) -> None:
        """Note at once that this node will fail, so that nothing new starts while its running tasks finish."""
        if self.state.error is None:
            self.state.error = error
            self.mark_changed()
            self.halt(Halt.DRAIN)
            if self.parent and not self.failure_is_handled:
                self.parent.fail_fast(error)

    def handles(self, child: Node[Any]) -> bool:
        """Whether this node deals with the child's failure. If it does, the child becomes no dead letter."""
        return False

    @property
    def failure_is_handled(self) -> bool:
        """Whether the parent deals with this node's failure."""
        return self.parent is not None and self.parent.handles(self)

    def tolerates(self, key: str) -> bool:
        """Whether this node goes on without the child under this key, if that child fails."""
        return False

    def store_dead_letters(self) -> None:
        """Store the tasks that made this node fail as dead letters."""
        for child in self.children.values():
            if child.state.status is Status.FAILED and not self.tolerates(child.key):
                child.store_dead_letters()
