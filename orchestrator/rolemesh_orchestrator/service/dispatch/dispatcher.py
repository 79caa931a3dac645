"""The one place that decides which ready tasks are offered.

A task is offered only into its role's room, past the role's pause and breaker, and when its limits would admit it.
So a backlog holds no worker, and a new worker gets work at once.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice

from rolemesh_broker.store.limits import EncodedNeed, encode_need
from rolemesh_orchestrator.service.dispatch.breaker import CircuitBreaker
from rolemesh_orchestrator.service.dispatch.limit_queues import LimitQueues
from rolemesh_orchestrator.service.dispatch.priority_queue import PriorityQueue
from rolemesh_protocol.dispatch.limit_needs import too_small_error
from rolemesh_protocol.dispatch.tickets import LimitNeed, Ticket
from rolemesh_protocol.errors import RolemeshError
from rolemesh_protocol.mesh.model import Limit
from rolemesh_protocol.runs.records import WorkerInfo

Admit = Callable[[list[list[EncodedNeed]], list[list[EncodedNeed]]], list[dict[str, float]]]

_SUSPECTS = "!suspects"
_SUSPECTS_AT_ONCE = Limit(concurrency=8)
"""Each needs a process of its own."""

_ASSIGNED_AT_ONCE = 32
"""To a role with limits. Each costs a question to the store."""

_SOON = 0.005
_LOOK_AHEAD = 200


@dataclass(slots=True)
class _Role:
    line: PriorityQueue = field(default_factory=PriorityQueue)
    with_fallback: PriorityQueue = field(default_factory=PriorityQueue)
    """The tickets in `line` that need not wait for the end of an outage."""
    offered: dict[str, Ticket] = field(default_factory=dict)
    alone: bool = False
    """Its one offered ticket must have the role to itself."""


class Dispatcher:
    def __init__(self, limits: Mapping[str, Limit], breakers: Mapping[str, CircuitBreaker], admit: Admit) -> None:
        self._limits = {**limits, _SUSPECTS: _SUSPECTS_AT_ONCE}
        self._breakers = breakers
        self._admit = admit
        self._roles: defaultdict[str, _Role] = defaultdict(_Role)
        self._gates = LimitQueues()
        self._capacity: Counter[str] = Counter()
        self._unclaimed: dict[str, tuple[float, Ticket]] = {}
        """By task, oldest first, with the time of the offer."""
        self._recheck = float("inf")
        """When a limit may admit a ticket that has no role yet."""

    def staff(self, workers: Iterable[WorkerInfo], paused: frozenset[str]) -> None:
        self._capacity = Counter()
        for worker in workers:
            if worker.role not in paused:
                self._capacity[worker.role] += worker.capacity

    # Limits.

    def _needs(self, ticket: Ticket) -> list[LimitNeed]:
        """A limit that the mesh no longer has holds nothing back."""
        needs = [need for need in ticket.needs if need.limit in self._limits]
        return [*needs, LimitNeed(_SUSPECTS, ticket.role)] if ticket.suspect else needs

    def _buckets(self, ticket: Ticket) -> list[str]:
        return [need.bucket for need in self._needs(ticket)]

    def terms(self, ticket: Ticket) -> list[EncodedNeed]:
        insist = self._gates.insists(ticket.task)
        return [encode_need(need, self._limits[need.limit], insist=insist) for need in self._needs(ticket)]

    def impossible(self, ticket: Ticket) -> RolemeshError | None:
        """Why no amount of waiting would admit this ticket."""
        return next(
            filter(None, (too_small_error(need, self._limits[need.limit]) for need in self._needs(ticket))), None
        )

    # Tickets coming and going.

    def add(self, ticket: Ticket) -> None:
        role = self._roles[ticket.role]
        role.line.add(ticket)
        if ticket.has_fallback and not ticket.alone:
            role.with_fallback.add(ticket)

    def offered(self, ticket: Ticket, at: float) -> None:
        role = self._roles[ticket.role]
        role.offered[ticket.task], role.alone = ticket, ticket.alone
        self._unclaimed[ticket.task] = (at, ticket)
        self._gates.forget(ticket.task)

    def claimed(self, ticket: Ticket, now: float) -> None:
        self._unclaimed.pop(ticket.task, None)
        if ticket.needs or ticket.suspect:
            self._gates.poke(self._buckets(ticket), now)

    def remove(self, ticket: Ticket, now: float) -> None:
        role = self._roles[ticket.role]
        if role.offered.pop(ticket.task, None):
            role.alone = False
        else:
            role.line.discard(ticket.task)
            role.with_fallback.discard(ticket.task)
            self._gates.forget(ticket.task)
        self.claimed(ticket, now)

    def overdue(self, before: float, now: float) -> Iterator[Ticket]:
        """Offers that no worker has claimed since then. Their envelopes may be lost."""
        for task, (at, ticket) in list(self._unclaimed.items()):
            if at >= before:
                return
            del self._unclaimed[task]
            self._unclaimed[task] = (now, ticket)
            yield ticket

    def has_slots_to_refill(self) -> bool:
        """Whether a role has room, and more tickets in line than that."""
        return any(0 < self._capacity[name] - len(role.offered) < len(role.line) for name, role in self._roles.items())

    def next_due(self) -> float:
        return min(self._gates.next_due(), self._recheck)

    # For measuring demand. None of this changes anything.

    def offers(self, role: str) -> Collection[Ticket]:
        return self._roles[role].offered.values()

    def unclaimed(self) -> Counter[str]:
        return Counter(ticket.role for _, ticket in self._unclaimed.values())

    def waiting(self) -> Counter[str]:
        return self._gates.waiting()

    def admissible(self, role: str) -> int:
        """How many of the tickets that lack room their limits would admit. If all the first do, so does the rest."""
        line = self._roles[role].line
        first = [self.terms(ticket) for ticket in islice(line, _LOOK_AHEAD)]
        if not any(first):
            return len(line)
        promised = [terms for _, ticket in self._unclaimed.values() if (terms := self.terms(ticket))]
        refused = sum(map(bool, self._admit(promised, first)))
        return len(first) - refused if refused else len(line)

    # Admission.

    def room_for(self, name: str, ticket: Ticket, now: float) -> int:
        """The role's free slots that no better-ranked ticket is waiting for, or none if its limits would hold this."""
        role, breaker = self._roles[name], self._breakers.get(name)
        room, head = self._capacity[name] - len(role.offered), role.line.head()
        allowed = breaker.allows(now) if breaker else "all"
        if head and head.rank > ticket.rank:
            room = min(room, 1)
        else:
            room = (room if allowed == "all" else min(room, 1)) - len(role.line)
        return room if room > 0 and allowed != "none" and self._would_admit(name, ticket, now) else 0

    def _would_admit(self, name: str, ticket: Ticket, now: float) -> bool:
        """Limits with a key are left to the gates, where a busy key holds up no other ticket."""
        options = {
            role: replace(ticket, role=role, needs=needs)
            for role, needs in zip(ticket.choices, ticket.choice_needs, strict=False)
        }
        option = options.get(name, ticket)
        if self.impossible(option):
            return all(map(self.impossible, options.values()))  # Then it is assigned, and fails.
        option = replace(option, needs=tuple(need for need in option.needs if not need.key), suspect=False)
        if not (buckets := self._buckets(option)):
            return True
        if self._gates.ahead_of(option, buckets):
            return False
        wait = _SOON
        if len(self._roles[name].line) < _ASSIGNED_AT_ONCE:
            lines = (role.line for role in self._roles.values() if len(role.line) <= _ASSIGNED_AT_ONCE)
            ahead = [
                terms for line in lines for each in line if each.rank < ticket.rank and (terms := self.terms(each))
            ]
            if not (refusals := self._admit(self._promised(), [*ahead, self.terms(option)])[-1]):
                return True
            wait = max(_SOON, *refusals.values())
        self._recheck = min(now + wait, self._recheck if self._recheck > now else float("inf"))
        return False

    def _promised(self) -> list[list[EncodedNeed]]:
        return [terms for _, ticket in self._unclaimed.values() if (terms := self.terms(ticket))]

    def choose(self, now: float) -> list[Ticket]:
        """The tickets to offer now. They count as offered from here on."""
        chosen: list[Ticket] = []
        probed: set[str] = set()
        if self._recheck <= now:
            self._recheck = float("inf")
        while True:
            for ticket in self._gates.open(now):
                self.add(ticket)
            candidates = [ticket for name in self._roles for ticket in self._candidates(name, now, probed)]
            if not candidates:
                return chosen
            chosen += self._admit_in_order(candidates, now)

    def _candidates(self, name: str, now: float, probed: set[str]) -> list[Ticket]:
        role, breaker = self._roles[name], self._breakers.get(name)
        allowed = breaker.allows(now) if breaker else "all"
        room = self._capacity[name] - len(role.offered)
        if room <= 0 or not role.line or role.alone:
            return []
        if breaker and allowed != "all" and role.with_fallback and breaker.releases_fallbacks(now):
            released = role.with_fallback.take(room)
            for ticket in released:
                role.line.discard(ticket.task)
            return released
        if allowed == "none" or name in probed:
            return []
        if allowed == "probe":
            probed.add(name)
            probe = min(role.line, key=lambda ticket: (ticket.alone, ticket.failures, ticket.rank))
            if probe.alone and role.offered:
                return []
            role.line.discard(probe.task)
            return [probe]
        taken: list[Ticket] = []
        while len(taken) < room and (head := role.line.head()):
            if head.alone:
                return taken if taken or role.offered else role.line.take(1)
            taken += role.line.take(1)
        return taken

    def _admit_in_order(self, candidates: list[Ticket], now: float) -> list[Ticket]:
        admitted: list[Ticket] = []
        asking: list[Ticket] = []
        for ticket in sorted(candidates, key=lambda ticket: ticket.rank):
            if ticket.has_fallback:
                self._roles[ticket.role].with_fallback.discard(ticket.task)
            if not (buckets := self._buckets(ticket)):
                admitted.append(ticket)
            elif ahead := self._gates.ahead_of(ticket, buckets):
                self._gates.park(ticket, buckets, dict.fromkeys(ahead), now)
            else:
                asking.append(ticket)
        if asking:
            promised = self._promised()
            for ticket, refusals in zip(asking, self._admit(promised, list(map(self.terms, asking))), strict=True):
                if refusals:
                    self._gates.park(ticket, self._buckets(ticket), refusals, now)
                else:
                    self._gates.poke(self._buckets(ticket), now, admitted=True)
                    admitted.append(ticket)
        for ticket in admitted:
            self.offered(ticket, now)
            if (breaker := self._breakers.get(ticket.role)) and breaker.state:
                breaker.probed(now, ticket.task)
        return admitted
