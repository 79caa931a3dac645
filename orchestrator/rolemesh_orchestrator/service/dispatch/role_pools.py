"""Tasks that any of several roles may do. Each waits here until one of them has room, and goes to the one with most."""

from collections import defaultdict
from collections.abc import Callable

from rolemesh_orchestrator.service.dispatch.priority_queue import PriorityQueue
from rolemesh_protocol.dispatch.tickets import Ticket


class RolePools:
    def __init__(self) -> None:
        self._lines: defaultdict[tuple[str, ...], PriorityQueue] = defaultdict(PriorityQueue)

    def add(self, ticket: Ticket) -> None:
        self._lines[ticket.choices].add(ticket)

    def remove(self, ticket: Ticket) -> None:
        self._lines[ticket.choices].discard(ticket.task)

    def assign(self, room_for: Callable[[str, Ticket], int], give: Callable[[Ticket, str], bool]) -> None:
        """`give` puts a ticket in its role's line. If it will do so only later, it says False, and that pool waits."""
        lines = dict(self._lines)
        while heads := [head for line in lines.values() if (head := line.head())]:
            ticket = min(heads, key=lambda head: head.rank)
            room, _, role = max((room_for(role, ticket), -rank, role) for rank, role in enumerate(ticket.choices))
            if room > 0:
                self.remove(ticket)
            if room <= 0 or not give(ticket, role):
                del lines[ticket.choices]
