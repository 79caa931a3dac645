"""Find the job that kills or hangs every leader that does it.

A leader that has taken over notes each of its first jobs in the store before it begins it, and removes the note once
it has got past it. A note that stays is a strike. So a leader that dies for another reason leaves at most one
strike, on whatever it was doing, and the next leader clears that within moments.
"""

from collections import Counter

from rolemesh_broker.store.leader.commit import Commit
from rolemesh_broker.store.leader.store import LeaderStore

MAX_STRIKES = 2

_MAX_LOST_COMMITS = 5
"""A large write can kill Redis. So can much else, and the leader cannot tell which, so it takes more of those."""

_NOTED = 300
"""Jobs of each kind at the start of a term. A job that stopped the last leader is among the first of its kind."""

LOAD = "load"
"""The kind of job that reads part of a large run. No commit records that progress, so all of these are noted."""


class PoisonJobDetector:
    def __init__(self, store: LeaderStore) -> None:
        self._store = store
        self._struck = store.strikes()
        self.is_noting = store.epoch > 1
        """The first leader of a store follows none that could have died."""
        self._counts: Counter[str] = Counter()
        self._unnoted: set[str] = set()
        """The kinds of job that this term no longer notes."""
        self._passed: list[str] = []
        self._large_writes: list[str] = []

    def begin(self, kind: str, name: str) -> int | None:
        """The job's strikes so far, or None if it is not noted."""
        if not self.is_noting:
            return None
        job = f"{kind} {name}"
        strikes = self._struck.pop(job, 0)
        lost_commits = self._struck.pop(_commit_of(job), 0)
        if kind in self._unnoted and not (strikes or lost_commits):
            return None
        self._counts[kind] += 1
        passed, self._passed = self._passed, []
        strikes = self._store.strike(job, passed)
        if lost_commits < _MAX_LOST_COMMITS:
            return strikes
        self._passed.append(_commit_of(job))
        return max(strikes, MAX_STRIKES)

    def passed(self, kind: str, name: str, *, wrote_much: bool = False) -> None:
        self._passed.append(f"{kind} {name}")
        if wrote_much:
            self._large_writes.append(_commit_of(f"{kind} {name}"))

    def end_batch(self, commit: Commit) -> None:
        """Call this before the commit. Its failure then counts only against the jobs that wrote much to it."""
        if self._passed:
            self._store.strike("", self._passed)
            self._passed = []
            self._unnoted = {kind for kind, count in self._counts.items() if count >= _NOTED and kind != LOAD}
        while self._large_writes:
            note = self._large_writes.pop()
            self._store.strike(note, ())
            commit.clear_strikes(note)


def _commit_of(job: str) -> str:
    return f"commit of {job}"
