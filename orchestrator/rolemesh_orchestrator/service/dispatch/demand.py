"""Each role's load, and its demand: the tasks that would be running if it had all the workers it could use.

Autoscalers follow the demand, so it leaves out what more workers would not move, and needs no worker to be right.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rolemesh_broker.store.leader.commit import Commit
from rolemesh_broker.store.leader.store import WorkerCheck

if TYPE_CHECKING:
    from rolemesh_orchestrator.service.batches.batch import Parts

MOST_STORED = 10_000
"""The store has the demand as the size of a set, because that is what KEDA can read."""

_EVERY = 1.0
_THROTTLED_SHARE = 0.25
_THROTTLED_SECONDS = 15.0
"""Longer than a call waits in its worker before its task steps aside again."""


@dataclass(frozen=True, slots=True)
class RoleLoad:
    backlog: int
    running: int
    demand: int
    oldest_wait: float
    workers: int
    capacity: int
    paused: bool
    breaker_open: bool


class DemandMeter:
    def __init__(self, parts: "Parts", stored: Mapping[str, int], began: float) -> None:
        self._parts, self._began = parts, began
        self._stored = {role: size for role, size in stored.items() if size}
        self._throttled_until: dict[str, float] = {}
        self._due = 0.0

    def save(self, commit: Commit, check_workers: WorkerCheck, now: float) -> dict[str, RoleLoad] | None:
        """Gives the loads if it was time to measure them. A role's set goes at once with its last ticket."""
        tickets = self._parts.board.by_role
        for role in [role for role in self._stored if not tickets.get(role)]:
            commit.set_demand(role, self._stored.pop(role), 0)
        if now < self._due:
            return None
        self._due = now + _EVERY
        unclaimed = self._parts.dispatcher.unclaimed()
        roles = dict.fromkeys([*self._parts.mesh.roles, *(role for role in tickets if tickets[role])])
        loads = {role: self._load(role, unclaimed, check_workers, now) for role in roles}
        for role, load in loads.items():
            commit.set_demand(role, self._stored.pop(role, 0), size := min(load.demand, MOST_STORED))
            if size:
                self._stored[role] = size
        return loads

    def _load(self, role: str, unclaimed: Counter[str], check_workers: WorkerCheck, now: float) -> RoleLoad:
        parts, paused = self._parts, role in check_workers.paused
        tickets, offered = parts.board.by_role.get(role, {}), parts.dispatcher.offers(role)
        crew = [worker.capacity for worker in check_workers.workers if worker.role == role]
        breaker = parts.breakers[role].state if role in parts.breakers else None
        running = len(offered) - unclaimed[role]

        # A model's or tool's limit is met inside the attempt. All that shows here is tasks that stepped aside for it.
        throttled = sum(ticket.throttled for ticket in offered)
        if throttled and throttled >= _THROTTLED_SHARE * len(offered):
            self._throttled_until[role] = now + _THROTTLED_SECONDS
        if paused:
            demand = running
        elif (breaker and breaker.holding) or now < self._throttled_until.get(role, 0):
            # Only an attempt can find out that the way is clear, so one worker has to stay.
            demand = max(len(offered) - throttled, min(1, len(tickets)))
        else:
            demand = len(offered) + parts.dispatcher.admissible(role) + parts.cache.unchecked(role)

        oldest = next((ticket.since or self._began for ticket in tickets.values() if not ticket.offer), now)
        return RoleLoad(
            backlog=len(tickets) - running,
            running=running,
            demand=demand,
            oldest_wait=max(0, now - oldest),
            workers=len(crew),
            capacity=sum(crew),
            paused=paused,
            breaker_open=breaker is not None,
        )
