"""What each role did, over many runs and their children."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field

from rolemesh.evaluation.report import RoleStats
from rolemesh.replay.recording import states_of
from rolemesh_protocol.messages.result import NO_USAGE, Usage
from rolemesh_protocol.runs.export import RunExport
from rolemesh_protocol.runs.states import Status, TaskState

_REVISION = re.compile(r"(.+)/draft(?!1$)\d+")


@dataclass
class _Role:
    tasks: int = 0
    succeeded: int = 0
    retries: int = 0
    revisions: int = 0
    usage: Usage = NO_USAGE
    seconds: list[float] = field(default_factory=list)


def _working_seconds(run: RunExport) -> dict[str, float]:
    """By path. Time in a queue says how many cases were sent at once, and nothing about the role."""
    began: dict[str, float] = {}
    worked: defaultdict[str, float] = defaultdict(float)
    for event in run.history:
        if event["type"] == "attempt_started":
            began[event["path"]] = event["at"]
        elif event["type"].startswith("attempt_") and event.get("path") in began:
            worked[event["path"]] += event["at"] - began.pop(event["path"])
    return worked


def _percentile(values: list[float], share: float) -> float | None:
    return round(sorted(values)[math.ceil(share * len(values)) - 1], 3) if values else None


class RoleStatsCollector:
    def __init__(self) -> None:
        self._roles: defaultdict[str, _Role] = defaultdict(_Role)

    def add(self, run: RunExport) -> None:
        states, worked = states_of(run), _working_seconds(run)
        for path, state in states.items():
            if isinstance(state, TaskState) and state.number:
                role, succeeded = self._roles[state.role], state.status is Status.SUCCEEDED
                role.tasks += 1
                role.succeeded += succeeded
                role.retries += max(0, state.attempt - 1 - (state.ended_at is not None and not succeeded))
                role.revisions += bool((draft := _REVISION.fullmatch(path)) and states[draft[1]].kind == "review")
                role.usage += state.usage or NO_USAGE
                role.seconds += [worked[path]] if path in worked else []

    def figures(self) -> dict[str, RoleStats]:
        return {
            name: RoleStats(
                **vars(role), p50_seconds=_percentile(role.seconds, 0.5), p95_seconds=_percentile(role.seconds, 0.95)
            )
            for name, role in sorted(self._roles.items())
        }
