"""This module copies runs for forks. A large copy is written over several commits, and appears with the last."""

from rolemesh_broker.store.leader.commit import Commit
from rolemesh_orchestrator.engine.execution import Execution
from rolemesh_orchestrator.engine.fork import Fork
from rolemesh_orchestrator.service.batches.batch import Batch
from rolemesh_protocol.runs.states import encode_state

_NODE_BYTES = 1000
"""A copied node counts as this many bytes of the time slice, because encoding it later takes longer than copying it."""


class ForkCopier:
    """The fork copier keeps the unfinished copies from one time slice to the next."""

    def __init__(self) -> None:
        self._forks: dict[str | None, Fork] = {}
        self._partly_stored: set[str] = set()

    def get(self, fork_id: str | None) -> Fork | None:
        return self._forks.get(fork_id)

    def copy(self, batch: Batch, source: Execution, fork_id: str) -> bool:
        """Copy for the rest of the time slice. Return whether the copy is complete."""
        if fork_id not in self._forks:
            self._forks[fork_id] = Fork(source, fork_id)
            batch.commit.discard_fork(fork_id)  # An earlier leader may have stored a part of the copy.
        fork = self._forks[fork_id]
        run = fork.execution.run
        for _ in fork.steps:
            if batch.slice.is_over(run.values.written + _NODE_BYTES * len(run.changes.paths)):
                break
        else:
            return True
        nodes = {path: encode_state(run.nodes[path].state) for path in run.changes.paths}
        values = {digest: run.values.encoded[digest] for digest in run.values.unsaved}
        if nodes or values:
            batch.commit.save_fork_part(fork_id, nodes, values)
            self._partly_stored.add(fork_id)
        run.changes.paths.clear()
        run.values.unsaved.clear()
        run.values.written = 0
        return False

    def finish(self, commit: Commit, fork_id: str) -> None:
        """Make the stored parts of the copy visible as a run. The run cache saves the rest with the same commit."""
        if fork_id in self._partly_stored:
            commit.finish_fork(fork_id)

    def discard(self, commit: Commit, fork_id: str) -> None:
        """Forget the copy, and delete its stored parts unless `finish` has made a run of them."""
        self._forks.pop(fork_id, None)
        self._partly_stored.discard(fork_id)
        commit.discard_fork(fork_id)
