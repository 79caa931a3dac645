"""Where tickets wait for a limit. Each bucket has its own line, so a busy key holds up no other key."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from rolemesh_orchestrator.service.dispatch.priority_queue import PriorityQueue
from rolemesh_protocol.dispatch.tickets import Ticket

_SHORTEST_WAIT = 0.005
_LONGEST_WAIT = 5.0
_RECHECK = 0.25

_PATIENCE = 4
"""A ticket that has been sent from one bucket to another this often keeps its place at all of them."""


@dataclass(slots=True)
class _Gate:
    line: PriorityQueue = field(default_factory=PriorityQueue)
    due: float = float("inf")
    admitted: int = 0
    """Since it last opened: a measure of how many to let through next time."""


@dataclass(slots=True)
class _Wait:
    refused_by: frozenset[str] = frozenset()
    switches: int = 0
    at: tuple[str, ...] = ()


class LimitQueues:
    def __init__(self) -> None:
        self._gates: dict[str, _Gate] = {}
        self._waits: dict[str, _Wait] = {}
        self._due: list[tuple[float, str]] = []

    def ahead_of(self, ticket: Ticket, buckets: Iterable[str]) -> list[str]:
        """The buckets at which a better-ranked ticket is waiting."""
        heads = ((bucket, self._gates[bucket].line.head()) for bucket in buckets if bucket in self._gates)
        return [bucket for bucket, head in heads if head and head.rank < ticket.rank]

    def waiting(self) -> Counter[str]:
        """By limit, over all its keys."""
        counts: Counter[str] = Counter()
        for bucket, gate in self._gates.items():
            counts[bucket.partition(":")[0]] += len(gate.line)
        return counts

    def insists(self, task: str) -> bool:
        return task in self._waits and self._waits[task].switches >= _PATIENCE

    def park(self, ticket: Ticket, buckets: Iterable[str], refusals: Mapping[str, float | None], now: float) -> None:
        """`refusals` gives the seconds until each bucket may have room, or None to leave that as it is."""
        wait = self._waits.setdefault(ticket.task, _Wait())
        wait.switches += wait.refused_by.isdisjoint(refusals)
        wait.refused_by = frozenset(refusals)
        wait.at = tuple(buckets if self.insists(ticket.task) else refusals)
        for bucket in wait.at:
            gate = self._gates.get(bucket) or self._gates.setdefault(bucket, _Gate())
            gate.line.add(ticket)
            if (seconds := refusals.get(bucket)) is not None:
                self._schedule(bucket, now + min(max(seconds, _SHORTEST_WAIT), _LONGEST_WAIT))
            elif gate.due == float("inf"):
                self._schedule(bucket, now + _RECHECK)

    def _schedule(self, bucket: str, due: float) -> None:
        if self._gates[bucket].due != due:
            self._gates[bucket].due = due
            heapq.heappush(self._due, (due, bucket))

    def poke(self, buckets: Iterable[str], now: float, *, admitted: bool = False) -> None:
        """These buckets may have room."""
        for bucket in buckets:
            if gate := self._gates.get(bucket):
                gate.admitted += admitted
                self._schedule(bucket, min(now, gate.due))

    def next_due(self) -> float:
        while self._due:
            due, bucket = self._due[0]
            if bucket in self._gates and self._gates[bucket].due == due:
                return due
            heapq.heappop(self._due)
        return float("inf")

    def open(self, now: float) -> Iterator[Ticket]:
        """The first tickets of each gate that is due. They ask again, and come back if they are refused."""
        while self.next_due() <= now:
            bucket = heapq.heappop(self._due)[1]
            gate = self._gates[bucket]
            if not gate.line:
                del self._gates[bucket]
                continue
            tickets, gate.admitted = gate.line.take(2 * gate.admitted + 2), 0
            self._schedule(bucket, now + _RECHECK)
            for ticket in tickets:
                self._leave(ticket.task)
                yield ticket

    def _leave(self, task: str) -> None:
        wait = self._waits[task]
        for bucket in wait.at:
            self._gates[bucket].line.discard(task)
        wait.at = ()

    def forget(self, task: str) -> None:
        if task in self._waits:
            self._leave(task)
            del self._waits[task]
