"""`cache:` before dispatch. A hit needs no worker, and of identical tasks only one goes on while the rest wait."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from rolemesh_broker.store.leader.commit import Commit
from rolemesh_broker.store.leader.store import LeaderStore
from rolemesh_orchestrator.engine.commands import CacheResult
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.bounds import SLICE_BYTES
from rolemesh_protocol.cache_keys import SCOPES, CacheInput, entry_name
from rolemesh_protocol.dispatch.tickets import Ticket
from rolemesh_protocol.messages.result import RESULT, Result

_LOOKUPS = 200
_Key = tuple[str, str]


@dataclass(slots=True)
class _Flight:
    task: str
    followers: dict[str, Ticket] = field(default_factory=dict)


class ResultCache:
    def __init__(self, store: LeaderStore, retention: float) -> None:
        self._store = store
        self._retention = retention
        self._unchecked: defaultdict[str, dict[str, Ticket]] = defaultdict(dict)
        self._flights: dict[_Key, _Flight] = {}
        self._flight_of: dict[str, _Key] = {}
        """The flight that each task leads or follows."""
        self._scopes: dict[str, int] = {}
        """What each role's last result depended on, as an index of SCOPES. Tasks that differ in that do not wait."""
        self._uncommitted: dict[str, tuple[float, bytes]] = {}

    def add(self, ticket: Ticket) -> None:
        if ticket.offer:
            self._join_flight(ticket)
        else:
            self._unchecked[ticket.role][ticket.task] = ticket

    def remove(self, ticket: Ticket) -> None:
        self._unchecked[ticket.role].pop(ticket.task, None)
        if (key := self._flight_of.pop(ticket.task, None)) and (flight := self._flights.get(key)):
            flight.followers.pop(ticket.task, None)
            if flight.task == ticket.task:
                self._unchecked[ticket.role].update(self._flights.pop(key).followers)

    def _join_flight(self, ticket: Ticket) -> _Flight:
        """The flight of the tasks that would get the same result. This task leads it if it is new."""
        keys = ticket.cache_keys or (ticket.task,) * len(SCOPES)  # A ticket of release 0.1.0 has none.
        key = self._flight_of[ticket.task] = (ticket.role, keys[self._scopes.get(ticket.role, 0)])
        return self._flights.setdefault(key, _Flight(ticket.task))

    def unchecked(self, role: str) -> int:
        return len(self._unchecked.get(role, ()))

    def has_work(self, revisions: Mapping[str, str]) -> bool:
        return any(tickets and role in revisions for role, tickets in self._unchecked.items())

    def check(self, revisions: Mapping[str, str], now: float) -> Iterator[tuple[Ticket, Result[Any] | None]]:
        """Some hits, and with None the misses that should run.

        Only a live worker can say which code is deployed, so the tickets of a role without one stay here.
        """
        for role in [role for role, tickets in self._unchecked.items() if tickets and role in revisions]:
            waiting = self._unchecked[role]
            tickets = [ticket for ticket, _ in zip(waiting.values(), range(_LOOKUPS), strict=False)]
            entries = self._newest(role, revisions[role], [ticket.cache_keys for ticket in tickets])
            for ticket, entry in zip(tickets, entries, strict=False):
                if waiting.pop(ticket.task, None) is None:
                    continue
                if entry and now - entry[0] <= ticket.cache_age:
                    yield ticket, _result(entry[1])
                elif (flight := self._join_flight(ticket)).task == ticket.task:
                    yield ticket, None
                else:
                    flight.followers[ticket.task] = ticket

    def recall(self, role: str, revision: str | None, task_input: CacheInput) -> tuple[Result[Any] | None, float]:
        """The last result, however old, and when it was stored."""
        if revision is None and (contract := self._store.contract(role)):
            revision = contract.revision
        (entry,) = self._newest(role, revision, [task_input.keys()])
        return (_result(entry[1]), entry[0]) if entry else (None, 0)

    def _newest(
        self, role: str, revision: str | None, tasks: Sequence[Sequence[str]]
    ) -> list[tuple[float, bytes] | None]:
        """The newest entry under any of its keys, for as many of the first tasks as make about SLICE_BYTES."""
        names = [[entry_name(role, revision, key) for key in keys] for keys in tasks]
        stored = list({name for own in names for name in own} - self._uncommitted.keys())
        sizes = dict(zip(stored, self._store.cached_sizes(stored), strict=True))
        sizes |= {name: len(result) for name, (_, result) in self._uncommitted.items()}
        totals = list(accumulate(sum(sizes[name] for name in own) for own in names))
        names = names[: bisect_left(totals, SLICE_BYTES) + 1]
        wanted = list({name for own in names for name in own if sizes[name]} - self._uncommitted.keys())
        found = dict(zip(wanted, self._store.cached(wanted), strict=True))
        entries = ([self._uncommitted.get(name) or found.get(name) for name in own] for own in names)
        return [max(filter(None, own), default=None) for own in entries]

    def remember(self, command: CacheResult, commit: Commit, now: float) -> None:
        """Kept for the retention at least: another step may accept an older result than this one does."""
        key = entry_name(command.role, command.revision, command.input.key(command.reads))
        self._scopes[command.role] = [{*scope} for scope in SCOPES].index({*command.reads})
        self._uncommitted[key] = (now, command.result)
        commit.cache(key, command.result, now, max(command.seconds, self._retention))

    def committed(self) -> None:
        self._uncommitted.clear()


def _result(data: bytes) -> Result[Any]:
    return RESULT.validate_python(jsonvalue.loads(data))
