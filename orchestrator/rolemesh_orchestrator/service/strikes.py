"""Find the job that kills or hangs every leader that does it.

A leader that has taken over notes each of its first jobs in the store before it begins it, and removes the note once
it has got past it. A note that stays is a strike. So a leader that dies for another reason leaves at most one
strike, on whatever it was doing, and the next leader clears that within moments.
"""

from collections import Counter

from rolemesh_broker.store.commit import Commit
from rolemesh_broker.store.leader import Leadership

MAX_STRIKES = 2

_NOTED = 300
"""Jobs of each kind at the start of a term. A job that stopped the last leader is among the first of its kind."""

LOAD = "load"
"""The kind of job that reads part of a large run. No commit records that progress, so all of these are noted."""


class Strikes:
    def __init__(self, store: Leadership) -> None:
        self._store = store
        self._struck = store.strikes()
        self.is_noting = store.epoch > 1
        """The first leader of a store follows none that could have died."""
        self._counts: Counter[str] = Counter()
        self._unnoted: set[str] = set()
        """The kinds of job that this term no longer notes."""
        self._passed: list[str] = []

    def begin(self, kind: str, name: str) -> int | None:
        """The job's strikes so far, or None if it is not noted."""
        if not self.is_noting:
            return None
        job = f"{kind} {name}"
        if kind in self._unnoted and job not in self._struck:
            return None
        self._counts[kind] += 1
        self._struck.discard(job)
        passed, self._passed = self._passed, []
        return self._store.strike(job, passed)

    def passed(self, kind: str, name: str, commit: Commit | None = None) -> None:
        """Give the commit if the job has added much to it. The note then stays unless the store survives that."""
        if commit is None:
            self._passed.append(f"{kind} {name}")
        else:
            commit.clear_strikes(f"{kind} {name}")

    def end_batch(self) -> None:
        """Call this before the commit, so that its failure is not blamed on the batch's last job."""
        if self._passed:
            self._store.strike("", self._passed)
            self._passed = []
            self._unnoted = {kind for kind, count in self._counts.items() if count >= _NOTED and kind != LOAD}
