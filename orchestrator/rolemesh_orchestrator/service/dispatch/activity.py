"""This module records each role's backlog and attempts by the minute, in the store, where every server reads them."""

from collections import Counter
from collections.abc import Mapping

from rolemesh_broker.store.leader.commit import Commit
from rolemesh_orchestrator.service.dispatch.demand import RoleLoad
from rolemesh_protocol.runs.role_activity import ActivityMeasure


class ActivityRecorder:
    """The recorder writes whenever the loads are measured, and only for the roles that have something new."""

    def __init__(self) -> None:
        self._attempts: Counter[tuple[str, ActivityMeasure]] = Counter()
        self._minute = 0
        self._peaks: dict[str, int] = {}

    def count_attempt(self, role: str, *, succeeded: bool) -> None:
        self._attempts[role, "succeeded" if succeeded else "failed"] += 1

    def save(self, commit: Commit, loads: Mapping[str, RoleLoad], now: float) -> None:
        if self._minute != now // 60:
            self._minute = int(now // 60)
            self._peaks = {}
        peaks = {role: load.backlog for role, load in loads.items() if load.backlog > self._peaks.get(role, 0)}
        if peaks or self._attempts:
            commit.add_activity(self._minute, peaks, self._attempts)
            self._peaks |= peaks
            self._attempts.clear()
