"""This module stages the rewrites that redact, delete or restore one ended run, wherever the run is stored.

The helper process calls only methods of RewritePreparer, so that class also passes on the work of the Mover.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from rolemesh_broker.database.moved_runs import ReadCopy
from rolemesh_broker.database.operation import DatabaseUnavailable
from rolemesh_broker.store.archive import rewrite
from rolemesh_broker.store.archive.audit import move_audit_entries
from rolemesh_broker.store.archive.copies import MissingCopy
from rolemesh_broker.store.archive.reader import BoundedReader
from rolemesh_broker.store.archive.related import find_related_data
from rolemesh_broker.store.archive.rewrite import RewriteCommand
from rolemesh_broker.store.archive.store import ArchiveStore, PendingWork, StagedRewrite
from rolemesh_broker.store.archive.trees import RunOverview, RunTree, TreeReader, expected_state
from rolemesh_broker.store.archive.usage import move_usage
from rolemesh_broker.store.connection import Connection
from rolemesh_orchestrator.service.archive import erasure
from rolemesh_orchestrator.service.archive.cache_entries import cache_entries_of
from rolemesh_orchestrator.service.archive.linked_runs import LinkedRuns, linked_trees
from rolemesh_orchestrator.service.archive.mover import Mover, Round
from rolemesh_orchestrator.service.archive.policy import ArchivePolicy
from rolemesh_protocol.errors import Conflict
from rolemesh_protocol.redaction.exports import blank, blanker_for, secrets_in

if TYPE_CHECKING:
    from rolemesh_broker.database.connection import Database


class RewritePreparer:
    """A preparer does one piece of the archiver's work, in the archiver's thread or in its helper process.

    If a method reads more than `limit` bytes, it raises ReadLimitExceeded before it has written anything.
    """

    def __init__(
        self,
        policy: ArchivePolicy,
        connection: Connection,
        database: Callable[[], "Database"],
        now: Callable[[], float],
        limit: float,
    ) -> None:
        self._now = now
        self._open_database = database
        self._connection = connection
        self._keys = connection.keys
        self._store = ArchiveStore(connection, policy.leader, policy.epoch)
        self._reader = BoundedReader(connection, limit)
        self._trees = TreeReader(connection, policy.mesh, self._reader, self._read_moved)
        self._mover = Mover(policy, self._store, self._trees, self._database, now)

    def _database(self) -> "Database":
        """Return the database, unless runs have moved to another one. They would then be split between the two."""
        database = self._open_database()
        if (found := database.identity()) != (expected := self._store.expected_database()):
            database.require_identity(expected)
            self._store.record_database(found)
        return database

    def _read_moved(self, run_id: str) -> bytes | None:
        data = ReadCopy(run_id=run_id).run(self._database())
        self._reader.count(len(data or b""))
        return data

    def copy_due_runs(self, run_ids: Sequence[str], move_after: float) -> Round:
        return self._mover.copy_due_runs(run_ids, move_after)

    def delete_copies(self, versions: dict[str, int], *, scrub_later: bool = False) -> None:
        self._mover.delete_copies(versions, scrub_later=scrub_later)

    def expire(self) -> None:
        self._mover.expire()

    def move_audit_entries(self) -> None:
        move_audit_entries(self._connection, self._database())

    def move_usage(self) -> None:
        move_usage(self._connection, self._database())

    def recover(self, after: str) -> None:
        self._mover.recover(after)

    def rescan(self, pending: PendingWork) -> None:
        self._mover.rescan(pending)

    def linked_runs(self, run_id: str, fields: Sequence[str]) -> LinkedRuns:
        """Return what a redaction of these fields, or else a deletion, covers. Raise Conflict unless all allow it."""
        if not (trees := linked_trees(self._trees, run_id)):
            return LinkedRuns([run_id])
        asker = trees[-1]
        if not fields and asker.overview.id != run_id:
            raise Conflict(f"run {asker.overview.id} holds the answer that run {run_id} gave. Delete that run instead")
        if fields:
            _require_no_letters(asker)
        _require_idle_forks(asker)
        self._settled_overview(asker.overview.id)
        return LinkedRuns([tree.overview.id for tree in trees], secrets_in(fields, [tree.copy for tree in trees]))

    def delete(self, run_id: str, request_id: str) -> StagedRewrite:
        overview = self._settled_overview(run_id)
        commands = [self._store.deletion_record(request_id)]
        try:
            tree = self._trees.tree(overview)
        except DatabaseUnavailable as error:  # A run whose copy is lost can still be deleted.
            if overview.address:
                tree = self._trees.tree(replace(overview, address=""))  # Redis has its head.
            elif isinstance(error, MissingCopy):
                return self._store.stage(run_id, expected_state(overview), rewrite.deletion(self._keys, commands))
            else:
                raise
        _require_idle_forks(tree)
        commands += self._cache_deletions(tree)
        commands += erasure.delete_related(tree.copy, find_related_data(self._reader, tree.copy))
        return self._store.stage(run_id, tree.expected, rewrite.deletion(self._keys, commands))

    def restore(self, run_id: str) -> StagedRewrite | None:
        """Stage the run's return to Redis. It moves again once no client holds it, unless it has been resumed."""
        overview = self._trees.overview(run_id)
        if overview.in_redis:
            return None
        tree = self._trees.tree(overview)
        commands = [*rewrite.restoration(self._keys, tree.copy), self._due_again(run_id)]
        return self._store.stage(run_id, tree.expected, commands)

    def redact(self, run_id: str, fields: Sequence[str], secrets: list[str] | None) -> StagedRewrite | None:
        """Stage the redaction of the run and its related data, or return None if it holds none of the fields.

        A moved run returns to Redis redacted, and moves again. So one rewrite changes the run and its related data.
        `secrets` are the fields' values in the linked runs.
        """
        tree = self._trees.tree(self._settled_overview(run_id))
        _require_no_letters(tree)
        _require_idle_forks(tree)
        related = outside = None
        if tree.copy.root.head.redacted:
            related = find_related_data(self._reader, tree.copy)
            outside = erasure.data_in(related)
        elsewhere = None if secrets is None else {fields[0]: secrets}
        if (blanker := blanker_for(fields, [tree.copy], [outside, elsewhere])) is None:
            return None
        related = related or find_related_data(self._reader, tree.copy)
        # The related data's commands write `remembered` anew, and none of the copy's dead letters is open.
        copy = blank(tree.copy.model_copy(update={"remembered": [], "letters": []}), fields, blanker)
        erasures = [*self._cache_deletions(tree), *erasure.redact_related(self._keys, copy, related, blanker)]
        commands = [*rewrite.redaction(self._keys, copy, erasures, in_redis=tree.overview.in_redis)]
        return self._store.stage(run_id, tree.expected, [*commands, self._due_again(run_id)])

    def _settled_overview(self, run_id: str) -> RunOverview:
        """A run that the leader abandoned ends before its attempts do. Their late writes would outlast a rewrite."""
        overview = self._trees.overview(run_id)
        if overview.in_redis and run_id in self._trees.leased_runs():
            raise Conflict(f"a worker is still stopping a task of run {run_id}. Try again in a moment")
        return overview

    def _due_again(self, run_id: str) -> RewriteCommand:
        return "ZADD", self._keys.due, self._now(), run_id

    def _cache_deletions(self, tree: RunTree) -> list[RewriteCommand]:
        return [("UNLINK", self._keys.cache + key) for key in cache_entries_of(tree.copy, self._store.code_versions())]


def _require_no_letters(tree: RunTree) -> None:
    if tree.overview.letters:
        raise Conflict(f"run {tree.overview.id} has an open dead letter. Redrive or discard it first")


def _require_idle_forks(tree: RunTree) -> None:
    for fork in tree.forks:
        if fork.letters or not fork.status.ended:
            raise Conflict(f"run {fork.id}, a fork of {tree.copy.run}, is not finished and needs its journals")
