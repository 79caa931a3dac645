"""Who is told what the leader has committed. A batch that is discarded reaches no observer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import structlog

from rolemesh_broker.store.leader.totals import StoreTotals
from rolemesh_orchestrator.engine.tree import RunState
from rolemesh_orchestrator.service.dispatch.demand import RoleLoad
from rolemesh_protocol.messages.result import Usage
from rolemesh_protocol.runs.records import DeadLetter

log = structlog.get_logger()


class RunUpdate(NamedTuple):
    run: RunState
    """The next batch may have taken it further. Its nodes may be released once the observers have returned."""
    events: list[dict[str, Any]]
    """What the batch added to its history."""
    ended: bool


@dataclass(frozen=True, slots=True)
class MeshSnapshot:
    """The state of the mesh."""

    roles: dict[str, RoleLoad]
    waiting: dict[str, int]
    """The tasks in line for each limit."""
    totals: StoreTotals


@dataclass(frozen=True, slots=True)
class CommittedBatch:
    runs: Sequence[RunUpdate]
    letters: Sequence[DeadLetter]
    """Stray messages too, which are in no run's history."""
    reported: Sequence[tuple[str, Usage]]
    """By role, what handlers say they have used in calls of their own."""
    sample: MeshSnapshot | None
    """About once a second."""


class Observer(Protocol):
    """Called on the leader's loop, so it must not block."""

    def committed(self, batch: CommittedBatch) -> None: ...

    def term_ended(self) -> None:
        """What happens from now on may be told to another process."""


def notify(observers: Sequence[Observer], batch: CommittedBatch) -> None:
    for observer in observers:
        try:
            observer.committed(batch)
        except Exception:  # Watching the work must not stop it.
            log.exception("an observer failed", observer=type(observer).__name__)
