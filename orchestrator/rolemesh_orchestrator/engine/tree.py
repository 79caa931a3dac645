"""A run in memory: its head, nodes and values, and what has changed since they were last committed."""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from rolemesh_orchestrator.engine.blackboard import RunBlackboard
from rolemesh_orchestrator.engine.commands import Command
from rolemesh_orchestrator.engine.values import Values
from rolemesh_protocol import ids
from rolemesh_protocol.bounds import MAX_TASKS, SLICE_BYTES
from rolemesh_protocol.errors import TooLarge
from rolemesh_protocol.runs import history
from rolemesh_protocol.runs.history import HistoryEvent
from rolemesh_protocol.runs.records import RunHead, RunStatus

if TYPE_CHECKING:
    from rolemesh_orchestrator.engine.nodes.base import Node

_MAX_RELAYED_WARNINGS = 20
_LEFT_OUT = "more warnings were left out"

_COMMAND_BYTES = SLICE_BYTES // 250
"""What a command counts as in a time slice. It is quick to make, but the leader has yet to carry it out."""


@dataclass(slots=True)
class Changes:
    paths: set[str] = field(default_factory=set)
    """Nodes that were changed or dropped."""
    history: list[dict[str, Any]] = field(default_factory=list)
    events: list[HistoryEvent] = field(default_factory=list)


class RunState:
    def __init__(self, head: RunHead, values: dict[str, bytes]) -> None:
        self.head = head
        self.id = head.id
        self.values = Values(values)
        self.nodes: dict[str, Node[Any]] = {}
        self.tasks: dict[str, str] = {}
        """The path of each task and open question, by id."""
        self.busy: set[str] = set()
        self.asking: set[str] = set()
        """The paths that are working, and those that wait for a person."""
        self.board = RunBlackboard(self, {})
        self.now = head.submitted_at
        self.held_roles: frozenset[str] = frozenset()
        """The roles whose breakers hold their tasks through a provider's outage. The leader sets this."""
        self.changes = Changes()
        self.commands: list[Command] = []
        self.ended: deque[Node[Any]] = deque()
        """Nodes whose parents have yet to hear that they ended. A queue keeps long chains off the stack."""
        self.paused: dict[str, Node[Any]] = {}
        """By path, the nodes that have work left for a later time slice."""
        self.slice_is_over: Callable[[int], bool] = lambda written: False
        """Whether to pause, given the bytes written. The leader sets this; without it a run never pauses."""
        self.is_traced: Callable[[str], bool] = ids.is_sampled
        self._timers: list[tuple[float, str]] = []

    def record(self, type: str, **details: Any) -> None:
        """Append to the history. Users' data goes in as a digest, and other text must be `readable`."""
        self.changes.history.append({"at": round(self.now, 3), "type": type, **details})
        self.changes.events.append(history.parse(self.changes.history[-1]))

    def must_pause(self) -> bool:
        return self.slice_is_over(self.values.written + _COMMAND_BYTES * len(self.commands))

    def next_number(self) -> int:
        if self.head.numbered >= MAX_TASKS:
            raise TooLarge(f"a run may have {MAX_TASKS:,} tasks. Use batch_size, or split the work over several runs")
        self.head.numbered += 1
        return self.head.numbered

    def mark_running(self) -> None:
        if self.head.status is RunStatus.QUEUED:
            self.head.status = RunStatus.RUNNING
            self.head.started_at = self.head.started_at or self.now

    def classify(self, path: str, *, busy: bool = False, asking: bool = False) -> None:
        (self.busy.add if busy else self.busy.discard)(path)
        (self.asking.add if asking else self.asking.discard)(path)

    def warn(self, warning: str, *, relayed: bool = False) -> None:
        """A `relayed` warning is a handler's or a child run's. Those fill half of the list at most."""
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
        """The earliest timer that its node still wants."""
        while self._timers:
            at, path = self._timers[0]
            node = self.nodes.get(path)
            if node is not None and node.state.wake_at == at:
                return at, node
            heapq.heappop(self._timers)
        return None

    def release(self) -> None:
        """Break the tree's cycles, so that its values are freed now and not at some later collection."""
        for node in self.nodes.values():
            node.children.clear()
        self.nodes.clear()
        self.paused.clear()
        del self.board
