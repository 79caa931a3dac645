"""A worker's calls that wait for the same limits stand in one queue, so that they do not all poll the store."""

import asyncio
from bisect import bisect_left, insort
from dataclasses import dataclass, field
from typing import NamedTuple

from rolemesh_protocol.runs.calls import UNKNOWN_TURN

_REMEMBERED_TURNS = 1000


class Waiter(NamedTuple):
    """A waiter is one call in a queue."""

    arrived_at: float
    order: int
    woken: asyncio.Event
    line: tuple[int, str | None]
    """The run's reversed priority and its tenant."""


@dataclass(slots=True)
class _Line:
    waiters: list[Waiter] = field(default_factory=list)
    turn: float = UNKNOWN_TURN

    def head(self) -> tuple[int, float, Waiter]:
        return self.waiters[0].line[0], self.turn, self.waiters[0]


class CallQueue:
    """The first call has the highest priority, then the tenant whose turn is due first, and then the oldest task.

    The store counts the turns over all workers. This queue knows each tenant's as of that tenant's last request, so a
    call that is first only by old knowledge asks, learns its real turn, and steps back.
    """

    def __init__(self) -> None:
        self._lines: dict[tuple[int, str | None], _Line] = {}
        self._heads: list[tuple[int, float, Waiter]] = []
        self._last_turns: dict[tuple[int, str | None], float] = {}
        """The turns of lines that have emptied. Otherwise a tenant that often has no call waiting would always come
        back in front, and could starve one that always has."""

    def first(self) -> Waiter | None:
        return self._heads[0][2] if self._heads else None

    def add(self, waiter: Waiter) -> None:
        line = self._take_out(waiter)
        insort(line.waiters, waiter)
        insort(self._heads, line.head())

    def set_turn(self, waiter: Waiter, turn: float) -> None:
        line = self._take_out(waiter)
        line.turn = turn
        insort(self._heads, line.head())

    def remove(self, waiter: Waiter) -> None:
        line = self._take_out(waiter)
        line.waiters.remove(waiter)
        if line.waiters:
            insort(self._heads, line.head())
        else:
            self._last_turns[waiter.line] = self._lines.pop(waiter.line).turn
            if len(self._last_turns) > _REMEMBERED_TURNS:
                del self._last_turns[next(iter(self._last_turns))]

    def _take_out(self, waiter: Waiter) -> _Line:
        """Take the waiter's line out of the order, so that the line can be changed."""
        if line := self._lines.get(waiter.line):
            del self._heads[bisect_left(self._heads, line.head())]
        else:
            line = self._lines[waiter.line] = _Line(turn=self._last_turns.pop(waiter.line, UNKNOWN_TURN))
        return line
