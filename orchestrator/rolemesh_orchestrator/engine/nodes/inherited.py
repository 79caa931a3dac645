"""When a run is forked at a step, the new run inherits the earlier steps of the original run.

It takes only their outcomes, not their nodes, so the workflow may have changed in between.
"""

from rolemesh_orchestrator.engine.tree import Node
from rolemesh_protocol.runs.states import PlainState


class InheritedStep(Node[PlainState]):
    """A step that had already ended in the original run. Its notes hold its whole view."""

    def start(self) -> None:
        raise TypeError(f"{self.path} has already ended")
