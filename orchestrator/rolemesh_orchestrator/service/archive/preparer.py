"""This module decides what happens to an ended run, and stages the rewrite that does it.

A run's copy is always written to the archive before any rewrite refers to it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rolemesh_broker.store.archive import files, rewrite
from rolemesh_broker.store.archive.copies import RunCopy
from rolemesh_broker.store.archive.reader import BoundedReader
from rolemesh_broker.store.archive.related import find_related_data
from rolemesh_broker.store.archive.rewrite import RewriteCommand
from rolemesh_broker.store.archive.store import ArchiveStore, RunTree, StagedRewrite
from rolemesh_broker.store.connection import Connection
from rolemesh_orchestrator.service.archive import erasure
from rolemesh_orchestrator.service.archive.cache_entries import cache_entries_of
from rolemesh_protocol.errors import Conflict
from rolemesh_protocol.redaction.exports import blank, blanker_for, refuse_if_redacted
from rolemesh_protocol.runs import history

_ORPHANED_SECONDS = 600
"""An archive file is deleted after this long if no run refers to it by then."""

_RESTORED_SECONDS = 120
"""A restored run is not archived again for this long, so that there is time to resume it."""


@dataclass(frozen=True)
class ArchivePolicy:
    """The policy holds the settings of mesh.yaml for ended runs, and names the leader that applies them."""

    mesh: str
    leader: str
    epoch: int
    folder: str | None
    """The folder for archive files, or None if the mesh has no archive."""
    archive_after: float
    redact: Sequence[str]
    redact_after: float


class RewritePreparer:
    """A preparer reads one run, and stages its archiving, redaction, deletion or restoration.

    If a method reads more than `limit` bytes, it raises ReadLimitExceeded before it has written anything.
    """

    def __init__(
        self, policy: ArchivePolicy, connection: Connection, now: Callable[[], float], limit: float = float("inf")
    ) -> None:
        self._policy = policy
        self._now = now
        self._keys = connection.keys
        self._store = ArchiveStore(connection, policy.mesh, policy.leader, policy.epoch)
        self._reader = BoundedReader(connection, limit)

    def apply_policy(self, run_id: str) -> StagedRewrite | None:
        """Stage the archiving or redaction that is due, if any. Conflict is raised if the run has to wait.

        A run that was resumed or has a dead letter is skipped, because it becomes due again later.
        """
        policy = self._policy
        overview = self._store.overview(run_id)
        if overview is None or overview.letters or overview.retention_start is None:
            return None
        age = self._now() - overview.retention_start
        archives = bool(policy.folder and age >= policy.archive_after and not overview.address)
        if not (archives or (policy.redact and age >= policy.redact_after)):
            return None
        tree = self._store.read(run_id, self._reader)
        if tree.overview != overview or (archives and not all(fork.address for fork in tree.forks)):
            raise Conflict(f"run {run_id} is still in use")
        return self._rewrite(tree, policy.redact, policy.folder if archives else None)

    def redact(self, run_id: str, fields: Sequence[str]) -> StagedRewrite | None:
        return self._rewrite(self._store.read(run_id, self._reader), fields, None)

    def delete(self, run_id: str, request_id: str) -> StagedRewrite:
        tree = self._store.read(run_id, self._reader, ignore_unreadable_copy=True)
        _require_idle_forks(tree)
        erasures = erasure.delete_related(tree.copy, find_related_data(self._reader, tree.copy))
        commands = [self._store.deletion_marker(request_id), *self._cache_deletions(tree), *erasures]
        return self._store.stage(tree, rewrite.deletion(self._keys, commands))

    def restore(self, run_id: str) -> tuple[StagedRewrite | None, str | None]:
        """Stage the run's return from the archive, and name the next run to restore, if any.

        A fork that was made for a redrive needs its original too, because the two share journals and child runs.
        """
        tree = self._store.read(run_id, self._reader)
        head = tree.overview.head
        refuse_if_redacted(head)
        staged = None
        if tree.overview.address:
            staged = self._store.stage(tree, rewrite.restoration(self._keys, tree.copy))
            self._store.set_due(head.id, self._now() + _RESTORED_SECONDS)
        match [history.parse(event) for event in tree.copy.root.history[:1]]:
            case [history.RunSubmitted(forked_from=str(original))] if self._store.overview(original):
                return staged, original
        return staged, None

    def _rewrite(self, tree: RunTree, fields: Sequence[str], folder: str | None) -> StagedRewrite | None:
        if tree.overview.letters:
            raise Conflict(f"run {tree.copy.run} has an open dead letter. Redrive or discard it first")
        _require_idle_forks(tree)
        copy, erasures = self._redacted(tree, fields)
        if copy is tree.copy and not folder:
            return None
        if folder := folder or tree.overview.address.rpartition("/")[0]:
            address = self._write_file(copy, folder)
            return self._store.stage(tree, rewrite.archiving(self._keys, copy.root.head, address, erasures), address)
        return self._store.stage(tree, rewrite.redaction(self._keys, copy, erasures))

    def _redacted(self, tree: RunTree, fields: Sequence[str]) -> tuple[RunCopy, list[RewriteCommand]]:
        """Return the redacted copy, and the commands that redact the run's related data.

        If the run holds none of the fields, the result is the tree's own copy and no commands.
        """
        related = outside = None
        if fields and tree.overview.head.redacted:
            related = find_related_data(self._reader, tree.copy)
            outside = erasure.data_in(related)
        if (blanker := blanker_for(fields, [tree.copy], outside)) is None:
            return tree.copy, []
        related = related or find_related_data(self._reader, tree.copy)
        copy = blank(tree.copy, fields, blanker)
        return copy, [*self._cache_deletions(tree), *erasure.redact_related(self._keys, copy, related, blanker)]

    def _cache_deletions(self, tree: RunTree) -> list[RewriteCommand]:
        return [("UNLINK", self._keys.cache + key) for key in cache_entries_of(tree.copy, self._store.code_versions())]

    def _write_file(self, copy: RunCopy, folder: str) -> str:
        data = copy.encode()
        address = files.new_address(folder)
        self._store.mark_orphaned(address, self._now() + _ORPHANED_SECONDS)
        try:
            files.write(address, data)
        except files.ArchiveError:
            self._store.mark_orphaned(address, 0)
            raise
        return address


def _require_idle_forks(tree: RunTree) -> None:
    for fork in tree.forks:
        if fork.letters or not fork.head.status.ended:
            raise Conflict(f"run {fork.head.id}, a fork of {tree.copy.run}, is not finished and needs its journals")
