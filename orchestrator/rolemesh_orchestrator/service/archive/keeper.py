"""Decide what becomes of an ended run, and prepare it. A copy is safe before any swap refers to it."""

from collections.abc import Callable, Iterator, Sequence

from rolemesh_broker.store.archive import shelf
from rolemesh_broker.store.archive.copies import Chore, Copy
from rolemesh_broker.store.archive.trees import Swap, Tree, Trees
from rolemesh_orchestrator.service.archive.redaction import redact, refuse_if_redacted
from rolemesh_orchestrator.service.archive.traces import cache_keys
from rolemesh_protocol.errors import Conflict, InvalidInput
from rolemesh_protocol.mesh.model import Mesh
from rolemesh_protocol.messages import ids

_UNCLAIMED_SECONDS = 600
"""A copy that no run has come to refer to is deleted after this long."""

_RESTORED_SECONDS = 120
"""A run that was brought back is left alone for this long, to be resumed."""


class Keeper:
    def __init__(self, mesh: Mesh, trees: Trees, now: Callable[[], float]) -> None:
        self._mesh, self._trees, self._now = mesh, trees, now
        self._folder = shelf.folder_for(mesh.archive.url, mesh.name) if mesh.archive else None

    def routine(self, run_id: str) -> Swap | None:
        """Raises Conflict if the run has to wait. One that is resumed, or has a dead letter, falls due again later."""
        mesh, entrance = self._mesh, self._trees.entrance(run_id)
        if entrance is None or entrance.letters or entrance.quiet_since is None:
            return None
        age = self._now() - entrance.quiet_since
        leaves = bool(mesh.archive and age >= mesh.archive.after and not entrance.address)
        if not (leaves or (mesh.redact and age >= mesh.redact_after)):
            return None
        tree = self._trees.read(run_id)
        if tree.entrance != entrance or (leaves and not all(fork.address for fork in tree.forks)):
            raise Conflict(f"run {run_id} is still in use")
        return self._rewrite(tree, mesh.redact, self._folder if leaves else None)

    def chore(self, chore: Chore) -> Iterator[Swap]:
        """Each swap is to be applied before the next is asked for."""
        if (root := ids.root_of(chore.run_id)) != chore.run_id:
            raise InvalidInput(f"run {chore.run_id} is a child run. Name {root} instead")
        if chore.action == "restore":
            yield from self._restore(root)
        elif chore.action == "redact":
            if swap := self._rewrite(self._trees.read(root), chore.fields, None):
                yield swap
        else:
            tree = self._trees.read(root, even_unreadable=True)
            _require_idle_forks(tree)
            yield self._trees.deletion(tree, cache_keys(tree.copy, self._trees.revisions()))

    def _restore(self, run_id: str) -> Iterator[Swap]:
        """With the runs that redrives have forked it from, whose journals and children it shares."""
        tree = self._trees.read(run_id)
        while True:
            head = tree.entrance.head
            refuse_if_redacted(head)
            if tree.entrance.address:
                yield self._trees.to_redis(tree, tree.copy)
                self._trees.look_again(head.id, self._now() + _RESTORED_SECONDS)
            shares = any(event.get("forked_from") for event in tree.copy.root.history[:1])
            if not (shares and head.forked_from and self._trees.entrance(head.forked_from)):
                return
            tree = self._trees.read(head.forked_from)

    def _rewrite(self, tree: Tree, fields: Sequence[str], folder: str | None) -> Swap | None:
        if tree.entrance.letters:
            raise Conflict(f"run {tree.copy.run} has an open dead letter. Redrive or discard it first")
        _require_idle_forks(tree)
        copy = redact(tree.copy, fields)
        if copy is tree.copy and not folder:
            return None
        cached = () if copy is tree.copy else cache_keys(tree.copy, self._trees.revisions())
        if folder := folder or tree.entrance.address.rpartition("/")[0]:
            return self._trees.to_archive(tree, copy.root.head, self._shelve(copy, folder), cached)
        return self._trees.to_redis(tree, copy, cached)

    def _shelve(self, copy: Copy, folder: str) -> str:
        address = shelf.new_address(folder)
        self._trees.mark_litter(address, self._now() + _UNCLAIMED_SECONDS)
        try:
            shelf.write(address, copy.encode())
        except shelf.ArchiveError:
            self._trees.mark_litter(address, 0)
            raise
        return address


def _require_idle_forks(tree: Tree) -> None:
    for fork in tree.forks:
        if fork.letters or not fork.head.status.ended:
            raise Conflict(f"run {fork.head.id}, a fork of {tree.copy.run}, is not finished and needs its journals")
