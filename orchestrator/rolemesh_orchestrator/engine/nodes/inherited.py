"""A step that a fork takes over from its original. Only its outcome comes along, so the workflow may have changed."""

from typing import TYPE_CHECKING, Any

from rolemesh_orchestrator.engine.nodes.base import Node
from rolemesh_protocol.runs.records import Inheritance
from rolemesh_protocol.runs.states import BlackboardEntry, PlainState, Status

if TYPE_CHECKING:
    from rolemesh_orchestrator.engine.nodes.graph import Graph

KEPT_WRITES = "!writes"
"""Among its notes, for a later fork: what the step wrote in the original."""


class InheritedStep(Node[PlainState]):
    def __init__(self) -> None:
        super().__init__(PlainState(kind="kept"))

    def start(self) -> None:
        raise TypeError(f"{self.path} has already ended")

    def view(self) -> dict[str, Any]:
        values = self.run.values
        output = {} if self.state.status is Status.SKIPPED else {"output": values.get(self.state.output)}
        return {name: note for name, note in values.get(self.state.notes).items() if name != KEPT_WRITES} | output


def inherit(graph: "Graph", inheritance: Inheritance) -> None:
    """A step is kept only if all that it depends on in this workflow is kept too."""
    kept = inheritance.steps.keys() & graph.steps.keys()
    dropped = list(graph.steps.keys() - kept)
    while dropped:
        later = kept.intersection(graph.steps[dropped.pop()].dependents)
        kept -= later
        dropped += later
    for name in kept:
        node, step = InheritedStep(), inheritance.steps[name]
        node.state.status = Status.SKIPPED if step.skipped else Status.SUCCEEDED
        node.state.output, node.state.notes = step.output, step.notes
        node.place(graph.run, graph, name)
    graph.state.board = {key: BlackboardEntry(*cell) for key, cell in inheritance.board.items()} or None
    if inheritance.step_input:
        graph.state.corrections = {inheritance.step: inheritance.step_input}
    graph.run.record("steps_kept", steps=sorted(kept), forked_from=graph.run.head.forked_from)
