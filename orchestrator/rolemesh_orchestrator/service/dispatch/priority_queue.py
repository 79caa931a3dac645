"""This module provides the priority queue in which tickets wait."""

import heapq
from collections.abc import Iterator

from rolemesh_protocol.dispatch.tickets import Ticket

_Entry = tuple[tuple[int, float, int], str]


class PriorityQueue:
    """The queue orders tickets by rank, and lets any ticket leave. The heap drops a removed ticket's entry lazily."""

    def __init__(self) -> None:
        self._heap: list[_Entry] = []
        self._tickets: dict[str, tuple[_Entry, Ticket]] = {}

    def __len__(self) -> int:
        return len(self._tickets)

    def __iter__(self) -> Iterator[Ticket]:
        return (ticket for _, ticket in self._tickets.values())

    def add(self, ticket: Ticket) -> None:
        entry = (ticket.rank, ticket.task)
        self._tickets[ticket.task] = (entry, ticket)
        heapq.heappush(self._heap, entry)

    def discard(self, task: str) -> None:
        self._tickets.pop(task, None)
        if len(self._heap) > 2 * len(self._tickets) + 64:
            self._heap = sorted(entry for entry, _ in self._tickets.values())

    def head(self) -> Ticket | None:
        while self._heap:
            entry = self._heap[0]
            found = self._tickets.get(entry[1])
            if found and found[0] is entry:
                return found[1]
            heapq.heappop(self._heap)
        return None

    def take(self, count: int) -> list[Ticket]:
        taken: list[Ticket] = []
        while len(taken) < count and (ticket := self.head()):
            del self._tickets[ticket.task]
            taken.append(ticket)
        return taken
