"""Backpressure keeps the work in flight within what Redis can hold. All levels are shares of Redis's cap.

A run is small when it starts, and grows as its tasks run. So new runs are held well below the cap, and the number of
attempts shrinks as Redis fills. Redis lets accepted work write past the cap, and only an ended run frees memory.
"""

import sys
from collections import OrderedDict
from math import inf

from rolemesh_broker.store.leader.memory_use import MemoryUse
from rolemesh_protocol import ids
from rolemesh_protocol.bounds import KIB, MIB
from rolemesh_protocol.dispatch.tickets import Ticket

_HOLD_LEVEL = 0.75
_HYSTERESIS = 0.05
"""New runs are held from the first level on, until memory has fallen this much below it."""

_HEADROOM = 0.1
_HIGHEST_HOLD_LEVEL = 1.15
_PATIENCE_SECONDS = 60
"""Queued and sleeping runs free nothing by waiting. If they fill Redis, new runs get this headroom above them."""

_ATTEMPT_BYTES = 128 * KIB
_ATTEMPTS_LEVEL = 1.3
"""Every attempt in flight is expected to add these bytes, and all of them together must fit below this level."""

_STOP_LEVEL = 1.45
"""Up to this level one attempt at a time still runs, so that the oldest run can end and make room for the next."""

_LAST_STOP_LEVEL = 1.8
"""If there is a database but no ended run to move, stopping frees nothing. Attempts then stop only at this level."""

_IGNORED_LEVEL = 2
"""Redis gets this far only if its cap was lowered, or it filled without backpressure. The cap is then not what its
machine can hold, so accepted runs go on, one attempt at a time.
"""

_FASTEST_GROWTH = 1024 * MIB
"""Redis takes in fewer bytes than this in a second."""

_TICKETS_IN_A_BATCH = 1000
_REMEMBERED_RUNS = 20_000


class Backpressure:
    """Backpressure decides from measurements of Redis whether runs may start, and how many attempts may run."""

    def __init__(self, *, has_database: bool = False) -> None:
        self._has_database = has_database
        self._floor = 0.0
        """The level that waiting has failed to get below."""
        self._held_since = inf
        self.holds_new_runs = False
        self.most_attempts = sys.maxsize
        self.memory = MemoryUse()
        self._set_aside: OrderedDict[str, Ticket] = OrderedDict()
        self._moves_left = _TICKETS_IN_A_BATCH
        self._begun: OrderedDict[str, None] = OrderedDict()
        """The latest runs that got their first offer. Their other tickets still have `starts_run`."""

    def update(self, memory: MemoryUse, attempts: int, now: float) -> None:
        """Take a measurement. `attempts` counts the tasks that are offered or running."""
        self.memory = memory
        level = memory.used / memory.cap if memory.cap else 0
        self._floor = min(self._floor, level)
        nothing_to_wait_for = not attempts and not memory.ended_runs
        waited_in_vain = self._has_database and now - self._held_since > _PATIENCE_SECONDS
        if self.holds_new_runs and (nothing_to_wait_for or waited_in_vain):
            self._floor = level
        hold_level = min(_HIGHEST_HOLD_LEVEL, max(_HOLD_LEVEL, self._floor + _HEADROOM))
        self.holds_new_runs = level >= hold_level - _HYSTERESIS * self.holds_new_runs
        if level >= _IGNORED_LEVEL and nothing_to_wait_for:
            self.holds_new_runs = False
        self._held_since = min(self._held_since, now) if self.holds_new_runs else inf

        fitting = int((_ATTEMPTS_LEVEL - level) * memory.cap / _ATTEMPT_BYTES) if memory.cap else sys.maxsize
        stop_level = _LAST_STOP_LEVEL if self._has_database and not memory.ended_runs else _STOP_LEVEL
        self.most_attempts = max(fitting, int(not stop_level <= level < _IGNORED_LEVEL))

    def seconds_to_next_measurement(self) -> float:
        """A measurement makes the leader wait for its commit, so one is taken only when Redis may have filled."""
        if not self.memory.cap:
            return 1
        room = _HOLD_LEVEL * self.memory.cap - self.memory.used
        return min(1, max(0.05, room / _FASTEST_GROWTH))

    def reason(self) -> str | None:
        """Return what held work waits for, in words that follow "waits for"."""
        if not self.holds_new_runs:
            return None
        if self._has_database:
            advice = "Ended runs are moving to the database. If this lasts, check the database or raise maxmemory"
        else:
            advice = (
                "With no database, ended runs stay in it. "
                "Set ROLEMESH_DATABASE_URL for the orchestrator, raise maxmemory, or shorten `retention`"
            )
        return f"memory, because Redis is nearly full. {advice}"

    # The tickets that would start a run wait here, so that they stand in front of no running work.

    def begin_batch(self) -> list[Ticket]:
        """Return some of the tickets that were set aside, if runs may start again."""
        count = 0 if self.holds_new_runs else min(_TICKETS_IN_A_BATCH, len(self._set_aside))
        self._moves_left = _TICKETS_IN_A_BATCH - count
        return [self._set_aside.popitem(last=False)[1] for _ in range(count)]

    def has_more_to_move(self) -> bool:
        """Return whether this batch has set aside, or given back, as many tickets as it may."""
        return self._moves_left <= 0

    def sets_aside(self, ticket: Ticket) -> bool:
        if not (self.holds_new_runs and ticket.starts_run) or ids.run_of(ticket.task) in self._begun:
            return False
        self._set_aside[ticket.task] = ticket
        self._moves_left -= 1
        return True

    def offered(self, ticket: Ticket) -> None:
        if ticket.starts_run:
            self._begun[ids.run_of(ticket.task)] = None
            if len(self._begun) > _REMEMBERED_RUNS:
                self._begun.popitem(last=False)

    def discard(self, task: str) -> None:
        self._set_aside.pop(task, None)
