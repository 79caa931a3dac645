"""The forks that are being copied. A large one is written over several commits, and appears with the last."""

from rolemesh_orchestrator.engine.execution import Execution
from rolemesh_orchestrator.engine.fork import Fork
from rolemesh_orchestrator.service.batches.batch import Batch
from rolemesh_protocol.runs.states import encode_state

_NODE_BYTES = 1000
"""What a node counts as in the slice. Encoding it takes far longer than listing it."""


class ForkCopier:
    def __init__(self) -> None:
        self._forks: dict[str | None, Fork] = {}
        self._partly_stored: set[str] = set()

    def get(self, fork_id: str | None) -> Fork | None:
        return self._forks.get(fork_id)

    def copy(self, source: Execution, fork_id: str, batch: Batch) -> bool:
        """Copy for the rest of the time slice. Returns whether the copy is whole."""
        if fork_id not in self._forks:
            self._forks[fork_id] = Fork(source, fork_id)
            batch.commit.discard_fork(fork_id)  # An earlier leader may have begun it.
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

    def adopt(self, execution: Execution, batch: Batch) -> None:
        """Store the rest of the fork with this batch."""
        if execution.run.id in self._partly_stored:
            batch.commit.finish_fork(execution.run.id)
        batch.parts.memory.adopt(execution)
        batch.carry_out(execution)

    def discard(self, fork_id: str | None, batch: Batch) -> None:
        """Forget the copy, and delete what was stored of it unless it was adopted."""
        self._forks.pop(fork_id, None)
        if fork_id:
            self._partly_stored.discard(fork_id)
            batch.commit.discard_fork(fork_id)
