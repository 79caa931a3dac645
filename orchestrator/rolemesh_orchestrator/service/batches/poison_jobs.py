"""This module detects poison jobs: jobs that crash or hang every leader that runs them.

A leader that has taken over writes a note to the store before each of its first jobs, and removes the note after
the job. A note that stays counts as a strike against the job. A leader that dies for another reason leaves at most
one strike, on whatever it was doing, and the next leader clears that within moments. A leader that only
loses its connection takes its strike back.
"""

from collections import Counter

from rolemesh_broker.store.leader.commit import Commit
from rolemesh_broker.store.leader.store import LeaderStore

MAX_STRIKES = 2

_MAX_LOST_COMMITS = 5
"""A large write can crash Redis, but so can much else. A lost commit is therefore weaker evidence than a strike."""

_MARKED_JOBS = 300
"""A term marks this many jobs of each kind. A job that stopped the last leader is among the first of its kind."""

LOAD = "load"
"""The kind of job that reads part of a large run. No commit records that progress, so every such job is marked."""


class PoisonJobDetector:
    """The detector marks jobs in the store while they run, and reports how many leaders each job has stopped."""

    def __init__(self, store: LeaderStore) -> None:
        self._store = store
        self._stored_strikes = store.strikes()
        self._is_enabled = store.epoch > 1
        """A store's first leader marks nothing, because no earlier leader can have crashed."""
        self._counts: Counter[str] = Counter()
        self._unmarked: set[str] = set()
        """The kinds of job that this term no longer marks."""
        self._passed: list[str] = []
        self._large_writes: list[str] = []

    def begin(self, kind: str, name: str) -> int | None:
        """Note the job and return its strikes so far, or return None if the job needs no note."""
        if not self._is_enabled:
            return None
        job = f"{kind} {name}"
        strikes = self._stored_strikes.pop(job, 0)
        lost_commits = self._stored_strikes.pop(_commit_of(job), 0)
        if kind in self._unmarked and not (strikes or lost_commits):
            return None
        self._counts[kind] += 1
        strikes = self._store.strike(job, self._passed)
        self._passed = []
        if lost_commits < _MAX_LOST_COMMITS:
            return strikes
        self._passed.append(_commit_of(job))
        return max(strikes, MAX_STRIKES)

    def passed(self, kind: str, name: str, *, wrote_much: bool = False) -> None:
        self._passed.append(f"{kind} {name}")
        if wrote_much:
            self._large_writes.append(_commit_of(f"{kind} {name}"))

    def end_batch(self, commit: Commit) -> None:
        """Update the notes before the commit, so that a lost commit counts only against the jobs that wrote much."""
        if self._passed:
            self._store.strike("", self._passed)
            self._passed = []
            self._unmarked = {kind for kind, count in self._counts.items() if count >= _MARKED_JOBS and kind != LOAD}
        while self._large_writes:
            note = self._large_writes.pop()
            self._store.strike(note, (), survives_outage=True)
            commit.clear_strikes(note)


def _commit_of(job: str) -> str:
    return f"commit of {job}"
