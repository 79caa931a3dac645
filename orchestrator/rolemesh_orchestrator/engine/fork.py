"""A fork is a copy of an ended run. A redrive continues in the copy, and leaves the original as it is."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rolemesh_orchestrator.engine.execution import Execution
from rolemesh_orchestrator.engine.tree import Node
from rolemesh_protocol.inbox.events import Resume
from rolemesh_protocol.messages.result import NO_USAGE
from rolemesh_protocol.runs import history
from rolemesh_protocol.runs.records import RunHead, RunStatus
from rolemesh_protocol.runs.states import NodeState, TaskState


def fork_id_for(head: RunHead, event: Resume) -> str | None:
    """The id of the fork in which a resumed run continues, or None if the run itself continues."""
    return event.fork_id if head.status.ended and (event.parent or head.status is RunStatus.SUCCEEDED) else None


class Fork:
    """A copy that is being made. Exhaust `steps` over as many time slices as it takes, and then call `finish`."""

    def __init__(self, source: Execution, fork_id: str) -> None:
        run = source.run
        fresh = {"submitted_at": run.now, "started_at": None, "usage": NO_USAGE, "descendants": 0, "last_fork": None}
        head = run.head.model_copy(update={"id": fork_id, "forked_from": run.id, **fresh})
        self.execution = Execution(head, source.compiled_mesh, dict(run.values.encoded), {})
        self.steps = self._copy(list(run.nodes.values()))

    def _copy(self, nodes: list[Node[Any]]) -> Iterator[None]:
        run = self.execution.run
        states: dict[str, NodeState] = {}
        for node in nodes:
            state = node.state
            states[node.path] = replace(state, letter=False) if isinstance(state, TaskState) else replace(state)
            yield
        yield from self.execution.restore(states)
        for node in run.nodes.values():
            run.changes.paths.add(node.path)
            yield
        for digest, data in run.values.encoded.items():
            run.values.unsaved.append(digest)
            run.values.written += len(data)
            yield

    def finish(self, source: Execution) -> Execution:
        for _ in self.steps:
            pass
        run = self.execution.run
        run.now = source.run.now
        run.slice_is_over = source.run.slice_is_over
        run.is_traced = source.run.is_traced
        run.record(history.RunSubmitted(run.head.workflow, forked_from=source.run.id))
        return self.execution
