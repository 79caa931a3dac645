"""Decide what becomes of an ended run, and prepare it. A copy is safe before any swap refers to it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rolemesh_broker.store.archive import files as shelf
from rolemesh_broker.store.archive import rewrite
from rolemesh_broker.store.archive.copies import RunCopy
from rolemesh_broker.store.archive.reader import BoundedReader
from rolemesh_broker.store.archive.related import find_related_data
from rolemesh_broker.store.archive.rewrite import RewriteCommand
from rolemesh_broker.store.archive.store import ArchiveStore, RunTree, StagedRewrite
from rolemesh_broker.store.connection import Connection
from rolemesh_orchestrator.service.archive import erasure
from rolemesh_orchestrator.service.archive.cache_entries import cache_keys
from rolemesh_protocol.errors import Conflict
from rolemesh_protocol.redaction.exports import blank, blanker_for, is_redacted, refuse_if_redacted

_UNCLAIMED_SECONDS = 600
"""A copy that no run has come to refer to is deleted after this long."""

_RESTORED_SECONDS = 120
"""A run that was brought back is left alone for this long, to be resumed."""


@dataclass(frozen=True)
class ArchivePolicy:
    """What mesh.yaml says about ended runs, and the leader who applies it."""

    mesh: str
    leader: str
    epoch: int
    folder: str | None
    """Where copies go, if there is an archive."""
    archive_after: float
    redact: Sequence[str]
    redact_after: float


class RewritePreparer:
    """For one piece of work. Its methods raise LimitPassed, having written nothing, if they read more than `limit`."""

    def __init__(
        self, policy: ArchivePolicy, connection: Connection, now: Callable[[], float], limit: float = float("inf")
    ) -> None:
        self._policy, self._now, self._keys = policy, now, connection.keys
        self._trees = ArchiveStore(connection, policy.mesh, policy.leader, policy.epoch)
        self._reader = BoundedReader(connection, limit)

    def routine(self, run_id: str) -> StagedRewrite | None:
        """Raises Conflict if the run has to wait. One that is resumed, or has a dead letter, falls due again later."""
        policy, overview = self._policy, self._trees.overview(run_id)
        if overview is None or overview.letters or overview.retention_start is None:
            return None
        age = self._now() - overview.retention_start
        leaves = bool(policy.folder and age >= policy.archive_after and not overview.address)
        if not (leaves or (policy.redact and age >= policy.redact_after)):
            return None
        tree = self._trees.read(run_id, self._reader)
        if tree.overview != overview or (leaves and not all(fork.address for fork in tree.forks)):
            raise Conflict(f"run {run_id} is still in use")
        return self._rewrite(tree, policy.redact, policy.folder if leaves else None)

    def redact(self, run_id: str, fields: Sequence[str]) -> StagedRewrite | None:
        return self._rewrite(self._trees.read(run_id, self._reader), fields, None)

    def delete(self, run_id: str, request_id: str) -> StagedRewrite:
        tree = self._trees.read(run_id, self._reader, ignore_unreadable_copy=True)
        _require_idle_forks(tree)
        erasures = erasure.delete_remnants(tree.copy, find_related_data(self._reader, tree.copy))
        commands = [self._trees.deletion_marker(request_id), *self._uncache(tree), *erasures]
        return self._trees.stage(tree, rewrite.deletion(self._keys, commands))

    def restore(self, run_id: str) -> tuple[StagedRewrite | None, str | None]:
        """With the run that a redrive has forked it from, which is needed too: they share journals and children."""
        tree = self._trees.read(run_id, self._reader)
        head, swap = tree.overview.head, None
        refuse_if_redacted(head)
        if tree.overview.address:
            swap = self._trees.stage(tree, rewrite.restoration(self._keys, tree.copy))
            self._trees.set_due(head.id, self._now() + _RESTORED_SECONDS)
        shares = any(event.get("forked_from") for event in tree.copy.root.history[:1])
        return swap, head.forked_from if shares and self._trees.overview(head.forked_from or "") else None

    def _rewrite(self, tree: RunTree, fields: Sequence[str], folder: str | None) -> StagedRewrite | None:
        if tree.overview.letters:
            raise Conflict(f"run {tree.copy.run} has an open dead letter. Redrive or discard it first")
        _require_idle_forks(tree)
        copy, erasures = self._redacted(tree, fields)
        if copy is tree.copy and not folder:
            return None
        if folder := folder or tree.overview.address.rpartition("/")[0]:
            address = self._shelve(copy, folder)
            return self._trees.stage(tree, rewrite.archiving(self._keys, copy.root.head, address, erasures), address)
        return self._trees.stage(tree, rewrite.redaction(self._keys, copy, erasures))

    def _redacted(self, tree: RunTree, fields: Sequence[str]) -> tuple[RunCopy, list[RewriteCommand]]:
        """The tree's own copy if it holds none of the fields. The commands redact what lies outside the run."""
        remnants, outside = None, None
        if fields and is_redacted(tree.overview.head):
            remnants = find_related_data(self._reader, tree.copy)
            outside = erasure.data_in(remnants)
        if (blanker := blanker_for(fields, [tree.copy], outside)) is None:
            return tree.copy, []
        remnants = remnants or find_related_data(self._reader, tree.copy)
        copy = blank(tree.copy, fields, blanker)
        return copy, [*self._uncache(tree), *erasure.redact_remnants(self._keys, copy, remnants, blanker)]

    def _uncache(self, tree: RunTree) -> list[RewriteCommand]:
        return [("UNLINK", self._keys.cache + key) for key in cache_keys(tree.copy, self._trees.revisions())]

    def _shelve(self, copy: RunCopy, folder: str) -> str:
        data, address = copy.encode(), shelf.new_address(folder)
        self._trees.mark_orphaned(address, self._now() + _UNCLAIMED_SECONDS)
        try:
            shelf.write(address, data)
        except shelf.ArchiveError:
            self._trees.mark_orphaned(address, 0)
            raise
        return address


def _require_idle_forks(tree: RunTree) -> None:
    for fork in tree.forks:
        if fork.letters or not fork.head.status.ended:
            raise Conflict(f"run {fork.head.id}, a fork of {tree.copy.run}, is not finished and needs its journals")
