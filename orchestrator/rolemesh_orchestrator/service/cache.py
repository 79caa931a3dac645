"""`cache:` before dispatch. A hit needs no worker, and of identical tasks only one goes on while the rest wait."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rolemesh_broker.store.commit import Commit
from rolemesh_broker.store.leader import Leadership
from rolemesh_orchestrator.engine.commands import Remember
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.messages.result import RESULT, Result
from rolemesh_protocol.messages.tickets import Ticket

_LOOKUPS = 200
_Key = tuple[str, str | None]


@dataclass(slots=True)
class _Flight:
    task: str
    followers: dict[str, Ticket] = field(default_factory=dict)


class Cache:
    def __init__(self, store: Leadership, retention: float) -> None:
        self._store = store
        self._retention = retention
        self._unchecked: defaultdict[str, dict[str, Ticket]] = defaultdict(dict)
        self._flights: dict[_Key, _Flight] = {}
        self._uncommitted: dict[str, tuple[float, bytes]] = {}

    def add(self, ticket: Ticket) -> None:
        if ticket.offer:
            self._flights.setdefault((ticket.role, ticket.cache_input), _Flight(ticket.task))
        else:
            self._unchecked[ticket.role][ticket.task] = ticket

    def remove(self, ticket: Ticket) -> None:
        key = (ticket.role, ticket.cache_input)
        self._unchecked[ticket.role].pop(ticket.task, None)
        if flight := self._flights.get(key):
            flight.followers.pop(ticket.task, None)
            if flight.task == ticket.task:
                self._unchecked[ticket.role].update(self._flights.pop(key).followers)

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
            entries = self._entries([f"{role}:{revisions[role]}:{ticket.cache_input}" for ticket in tickets])
            for ticket, entry in zip(tickets, entries, strict=True):
                if waiting.pop(ticket.task, None) is None:
                    continue
                key = (role, ticket.cache_input)
                if entry and now - entry[0] <= ticket.cache_age:
                    yield ticket, _result(entry[1])
                elif key in self._flights:
                    self._flights[key].followers[ticket.task] = ticket
                else:
                    self._flights[key] = _Flight(ticket.task)
                    yield ticket, None

    def recall(self, role: str, revision: str | None, task_input: str) -> tuple[Result[Any] | None, float]:
        """The last result, however old, and when it was stored."""
        if revision is None and (contract := self._store.contract(role)):
            revision = contract.revision
        (entry,) = self._entries([f"{role}:{revision}:{task_input}"])
        return (_result(entry[1]), entry[0]) if entry else (None, 0)

    def _entries(self, keys: Sequence[str]) -> list[tuple[float, bytes] | None]:
        wanted = list({*keys} - self._uncommitted.keys())
        found = dict(zip(wanted, self._store.cached(wanted), strict=True)) if wanted else {}
        return [self._uncommitted.get(key) or found[key] for key in keys]

    def remember(self, command: Remember, commit: Commit, now: float) -> None:
        """Kept for the retention at least: another step may accept an older result than this one does."""
        key = f"{command.role}:{command.revision}:{command.input}"
        self._uncommitted[key] = (now, command.result)
        commit.cache(key, command.result, now, max(command.seconds, self._retention))

    def committed(self) -> None:
        self._uncommitted.clear()


def _result(data: bytes) -> Result[Any]:
    return RESULT.validate_python(jsonvalue.loads(data))
