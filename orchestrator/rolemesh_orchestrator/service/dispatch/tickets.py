"""Every ticket, in memory, with the changes that the store has yet to get."""

from collections import defaultdict

from rolemesh_broker.store.leader.commit import Commit
from rolemesh_orchestrator.service.dispatch.dispatcher import Dispatcher
from rolemesh_orchestrator.service.dispatch.result_cache import ResultCache
from rolemesh_orchestrator.service.dispatch.role_pools import RolePools
from rolemesh_protocol import ids
from rolemesh_protocol.dispatch.tickets import Ticket


class TicketRegistry:
    def __init__(self, dispatcher: Dispatcher, cache: ResultCache, pools: RolePools) -> None:
        self._dispatcher = dispatcher
        self._cache = cache
        self._pools = pools
        self._tickets: dict[str, Ticket] = {}
        self.by_role: defaultdict[str, dict[str, Ticket]] = defaultdict(dict)
        self._changed: defaultdict[str, dict[str, Ticket | None]] = defaultdict(dict)

    def restore(self, ticket: Ticket, *, unclaimed: bool, offered_at: float) -> None:
        self._file(ticket)
        if ticket.offer:
            self._dispatcher.offered(ticket, offered_at)
            if not unclaimed:
                self._dispatcher.claimed(ticket, offered_at)

    def add(self, ticket: Ticket) -> None:
        self._file(ticket)
        self.changed(ticket)

    def _file(self, ticket: Ticket) -> None:
        self._tickets[ticket.task] = self.by_role[ticket.role][ticket.task] = ticket
        if ticket.choices:
            self._pools.add(ticket)
        elif ticket.cache_input:
            self._cache.add(ticket)
        elif not ticket.offer:
            self._dispatcher.add(ticket)

    def changed(self, ticket: Ticket) -> None:
        self._changed[ticket.role][ticket.task] = ticket

    def remove(self, task: str, now: float) -> None:
        if ticket := self._tickets.pop(task, None):
            del self.by_role[ticket.role][task]
            self._changed[ticket.role][task] = None
            self._dispatcher.remove(ticket, now)
            if ticket.choices:
                self._pools.remove(ticket)
            elif ticket.cache_input:
                self._cache.remove(ticket)

    def holds(self, ticket: Ticket) -> bool:
        return self._tickets.get(ticket.task) is ticket

    def offered_as(self, offer: str) -> Ticket | None:
        """The ticket whose current offer this is."""
        ticket = self._tickets.get(ids.task_of(offer))
        return ticket if ticket and ticket.offer == offer else None

    def save(self, commit: Commit) -> None:
        for role, tickets in self._changed.items():
            commit.save_tickets(role, tickets)
        self._changed.clear()
