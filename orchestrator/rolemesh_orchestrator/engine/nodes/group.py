"""Group is the base class of the nodes that can have thousands of children: a graph and a `for_each`."""

from abc import abstractmethod
from collections import deque
from typing import Any

from rolemesh_orchestrator.engine.tree import Node, S
from rolemesh_protocol.runs.states import Status


class Group(Node[S]):
    """A group starts and halts its children one at a time, so that it can pause between any two."""

    passes_halt_slowly = True

    def __init__(self, state: S) -> None:
        super().__init__(state)
        self._unhalted: deque[Node[Any]] = deque()

    @abstractmethod
    def recount(self) -> None:
        """Work out from the children's states which of them are active, and which have yet to start."""

    @abstractmethod
    def has_work(self) -> bool:
        """Whether the group could start a child, or end, without waiting for an event."""

    @abstractmethod
    def advance(self) -> None:
        """Start the children that may start, and end if none is left."""

    def on_restored(self) -> None:
        if self.state.status is Status.RUNNING:
            self.recount()
            self._find_unhalted()
            if self._unhalted or self.has_work():
                self.pause()

    def proceed(self) -> None:
        self._halt_children()
        self.advance()

    def on_halt(self) -> None:
        self._find_unhalted()
        self._halt_children()

    def _find_unhalted(self) -> None:
        halt = self.state.halt
        self._unhalted = deque(child for child in self.children.values() if child.state.halt < halt and not child.ended)

    def _halt_children(self) -> None:
        while self._unhalted and self.may_continue():
            self._unhalted.popleft().halt(self.state.halt)
