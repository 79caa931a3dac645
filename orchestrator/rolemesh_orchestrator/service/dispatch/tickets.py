"""The ticket registry holds the ticket of every ready or offered task, and saves the changes to them."""

from collections import defaultdict
from collections.abc import Iterable

from rolemesh_broker.store.leader.commit import Commit
from rolemesh_orchestrator.service.dispatch.dispatcher import Dispatcher
from rolemesh_orchestrator.service.dispatch.result_cache import ResultCache
from rolemesh_orchestrator.service.dispatch.role_pools import RolePools
from rolemesh_protocol import ids
from rolemesh_protocol.dispatch.tickets import Ticket


class TicketRegistry:
    """The registry passes each ticket to the place where it waits: a role pool, the result cache or the dispatcher."""

    def __init__(self, dispatcher: Dispatcher, result_cache: ResultCache, pools: RolePools) -> None:
        self._dispatcher = dispatcher
        self._result_cache = result_cache
        self._pools = pools
        self._by_task: dict[str, Ticket] = {}
        self.by_role: defaultdict[str, dict[str, Ticket]] = defaultdict(dict)
        self._unsaved: defaultdict[str, dict[str, Ticket | None]] = defaultdict(dict)
        """The changed tickets, by role and task. None stands for a ticket that was removed."""

    def restore(self, stored: Iterable[tuple[Ticket, bool]], offered_at: float) -> None:
        """Load the stored tickets, each with whether its offer is unclaimed. All offers date from `offered_at`."""
        for ticket, unclaimed in sorted(stored, key=lambda found: found[0].since):
            self._register(ticket)
            if ticket.offer:
                self._dispatcher.offered(ticket, offered_at)
                if not unclaimed:
                    self._dispatcher.claimed(ticket, offered_at)

    def add(self, ticket: Ticket) -> None:
        self._register(ticket)
        self.mark_changed(ticket)

    def _register(self, ticket: Ticket) -> None:
        self._by_task[ticket.task] = self.by_role[ticket.role][ticket.task] = ticket
        if ticket.choices:
            self._pools.add(ticket)
        elif ticket.cache_input:
            self._result_cache.add(ticket)
        elif not ticket.offer:
            self._dispatcher.add(ticket)

    def mark_changed(self, ticket: Ticket) -> None:
        self._unsaved[ticket.role][ticket.task] = ticket

    def mark_claimed(self, ticket: Ticket, now: float) -> None:
        self._dispatcher.claimed(ticket, now)

    def remove(self, task: str, now: float) -> None:
        if ticket := self._by_task.pop(task, None):
            del self.by_role[ticket.role][task]
            self._unsaved[ticket.role][task] = None
            self._dispatcher.remove(ticket, now)
            if ticket.choices:
                self._pools.remove(ticket)
            elif ticket.cache_input:
                self._result_cache.remove(ticket)

    def is_current(self, ticket: Ticket) -> bool:
        return self._by_task.get(ticket.task) is ticket

    def find_by_offer(self, offer: str) -> Ticket | None:
        """Return the ticket whose current offer this is."""
        ticket = self._by_task.get(ids.task_of(offer))
        return ticket if ticket and ticket.offer == offer else None

    def save(self, commit: Commit) -> None:
        for role, tickets in self._unsaved.items():
            commit.save_tickets(role, tickets)
        self._unsaved.clear()
