"""The mover copies ended runs to the history database in batches, and removes copies whose time is over.

A run's copy is committed before its Move is returned, and the leader makes the move only if the run is unchanged.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from rolemesh_broker.database.archive import ArchiveError
from rolemesh_broker.store.archive.copies import MissingCopy, decode_copy
from rolemesh_broker.store.archive.store import ArchiveStore, Move, PendingWork
from rolemesh_broker.store.archive.trees import RunOverview, RunTree, TreeReader
from rolemesh_broker.store.history.markers import Marker
from rolemesh_orchestrator.service.archive.policy import ArchivePolicy
from rolemesh_protocol.bounds import MIB
from rolemesh_protocol.redaction.exports import blanker_for, redaction_warning

if TYPE_CHECKING:
    from rolemesh_broker.database.connection import Database

_BUSY_SECONDS = 1.0
"""A run that a client or a worker is using is looked at again after this long."""

_UNREADABLE_SECONDS = 600.0
"""A run whose file or copy cannot be read is tried again after this long, as there may be very many of them."""

_SLOW_FAILURE_SECONDS = 2.0
_FORKED_SECONDS = 5.0
_RUNS_IN_A_PAGE = 500
_RUNS_IN_A_RECOVERY = 100


@dataclass
class Round:
    """A Round says what the archiver has to do with a batch of due runs."""

    moves: list[Move] = field(default_factory=list)
    to_redact: list[str] = field(default_factory=list)
    unreadable: dict[str, str] = field(default_factory=dict)
    """The error for each run whose file or copy could not be read."""
    size: int = 0
    """The bytes that were read."""


class Mover:
    """A mover decides what happens to each due run, and does all the work that needs only the database."""

    def __init__(
        self,
        policy: ArchivePolicy,
        store: ArchiveStore,
        trees: TreeReader,
        database: Callable[[], "Database"],
        now: Callable[[], float],
    ) -> None:
        self._policy = policy
        self._store = store
        self._trees = trees
        self._database = database
        self._now = now

    def copy_due_runs(self, run_ids: Sequence[str], move_after: float) -> Round:
        """Copy the runs that may move now, name those that must first be redacted, and postpone or drop the others."""
        began = self._now()
        again_at: dict[str, float | None] = dict.fromkeys(run_ids)
        in_use = self._trees.leased_runs()
        wanted = []
        for overview in self._trees.overviews(run_ids):
            if overview.is_held or overview.id in in_use:
                again_at[overview.id] = began + _BUSY_SECONDS
            elif overview.status.ended:
                moves_at = self._moves_at(overview, move_after)
                again_at[overview.id] = moves_at
                if self._may_need_redacting(overview, began) or (moves_at is not None and moves_at <= began):
                    wanted.append(overview)
        outcome = Round()
        movable = []
        trees, outcome.unreadable = self._read(wanted)
        again_at |= dict.fromkeys(outcome.unreadable, began + _UNREADABLE_SECONDS)
        for tree in trees:
            run_id = tree.overview.id
            moves_at = again_at[run_id]
            if _is_in_use(tree):
                again_at[run_id] = began + _FORKED_SECONDS
            elif self._needs_redacting(tree):  # The values must not reach the database.
                redacts_at = (tree.copy.retention_start or 0) + self._policy.redact_after
                again_at[run_id] = None if tree.overview.letters else redacts_at  # Closing the letter makes it due.
                if redacts_at <= began and not tree.overview.letters:
                    outcome.to_redact.append(run_id)
            elif moves_at is not None and moves_at <= began:
                if all(fork.marker for fork in tree.forks):
                    movable.append(tree)
                else:
                    again_at[run_id] = began + _FORKED_SECONDS
        outcome.size = self._trees.size
        outcome.moves = self._save(movable, outcome.size // max(1, len(wanted)))
        for run_id in {tree.overview.id for tree in movable} - {move.run_id for move in outcome.moves}:
            again_at[run_id] = began + _FORKED_SECONDS  # The database has a later copy, so Redis's clock went back.
        self._store.reschedule(began, again_at)
        return outcome

    def _read(self, overviews: Sequence[RunOverview]) -> tuple[list[RunTree], dict[str, str]]:
        """Return the runs that can be read, and the error for each of the others."""
        trees = self._trees.trees([each for each in overviews if each.in_redis])
        errors: dict[str, str] = {}
        elsewhere = [each for each in overviews if not each.in_redis]
        for at, overview in enumerate(elsewhere):
            began = self._now()
            try:
                trees += self._trees.trees([overview])
            except (ArchiveError, MissingCopy) as error:
                errors[overview.id] = str(error)
                if self._now() - began > _SLOW_FAILURE_SECONDS:  # The archive hangs, and would do so for each run.
                    return trees, errors | {each.id: str(error) for each in elsewhere[at:]}
        return trees, errors

    def _moves_at(self, overview: RunOverview, move_after: float) -> float | None:
        """Return None if the run has moved, or there is no database."""
        if overview.marker or not self._policy.database_url:
            return None
        return (overview.retention_start or 0) + (0 if overview.address else move_after)

    def _may_need_redacting(self, overview: RunOverview, now: float) -> bool:
        is_old = (overview.retention_start or 0) + self._policy.redact_after <= now
        return bool(self._policy.redact and is_old and not overview.letters)

    def _needs_redacting(self, tree: RunTree) -> bool:
        fields = self._policy.redact
        return redaction_warning(fields) not in tree.copy.root.head.warnings and bool(blanker_for(fields, [tree.copy]))

    def _save(self, trees: Sequence[RunTree], size: int) -> list[Move]:
        if not trees:
            return []
        database = self._database()
        from rolemesh_broker.database import runs

        run_ids = [tree.overview.id for tree in trees]
        self._store.mark_copied(run_ids)
        copies = []
        for tree in trees:
            overview = tree.overview
            since = None if overview.letters else overview.retention_start
            copies.append(runs.CopyToSave(tree.copy, overview.version, since, overview.listed_at))
        inherited = {tree.overview.id: self._trees.inherited_journals(tree.copy.root.head) for tree in trees}
        saved = set(runs.save(database, copies, scrub=bool(self._store.orphaned_copies(run_ids))))
        return [Move.of(tree, size, inherited[tree.overview.id]) for tree in trees if tree.overview.id in saved]

    def delete_copies(self, versions: Mapping[str, int], *, scrub_later: bool) -> None:
        database = self._database()
        from rolemesh_broker.database import runs

        runs.delete(database, versions, later=scrub_later)
        self._store.forget_orphaned_copies(versions)

    def expire(self) -> None:
        """Delete some of the moved runs whose retention is over. The markers go first, so no reader misses a copy."""
        database = self._database()
        from rolemesh_broker.database import orphans, runs

        oldest = runs.ended(database, None, _RUNS_IN_A_PAGE)
        ended_by = self._now() - self._policy.retention
        if expired := {run_id: version for run_id, version, since in oldest if since <= ended_by}:
            self._store.remove_markers(expired)
            runs.delete(database, expired, scrub=False)
        orphans.sweep(database)
        if len(expired) < _RUNS_IN_A_PAGE:
            self._store.set_oldest_moved(oldest[len(expired)][2] if oldest[len(expired) :] else None)

    def rescan(self, pending: PendingWork) -> None:
        """Make due some of the runs that moved before `redact` got its present fields."""
        database = self._database()
        from rolemesh_broker.database import runs

        page = runs.ended(database, pending.rescan_after, _RUNS_IN_A_PAGE)
        page = [(run_id, version, since) for run_id, version, since in page if since <= (pending.rescan_until or 0)]
        now = self._now()
        self._store.set_due({run_id: max(now, since + self._policy.redact_after) for run_id, _, since in page})
        self._store.set_rescan_position((page[-1][2], page[-1][0]) if page else None)

    def recover(self, after: str) -> None:
        """Give markers to some of the runs that only the database knows of, as it does after Redis was lost."""
        database = self._database()
        from rolemesh_broker.database import inventory, runs

        page = inventory.copies(database, after, _RUNS_IN_A_RECOVERY)
        known = {overview.id for overview in self._trees.overviews([run_id for run_id, *_ in page]) if overview.marker}
        for run_id, version, since in (row for row in page if row[0] not in known):
            try:
                data = runs.read(database, run_id) or b""
                copy = decode_copy(run_id, data)
            except MissingCopy:
                continue  # The run has just been deleted, or its copy is of no use.
            self._store.recover(copy, Marker(copy.root.head.status, version, len(data) // MIB), since)
        self._store.set_recovery_position(page[-1][0] if page else None)


def _is_in_use(tree: RunTree) -> bool:
    """Return whether a child run, or a fork that shares the run's journals, has yet to end."""
    statuses = (*(run.head.status for run in tree.copy.runs.values()), *(fork.status for fork in tree.forks))
    return not all(status.ended for status in statuses)
