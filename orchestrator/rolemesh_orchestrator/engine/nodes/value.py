"""A `value` step computes its output from expressions, with no worker."""

from rolemesh_orchestrator.engine.tree import Node
from rolemesh_protocol.errors import RolemeshError
from rolemesh_protocol.expressions import Template
from rolemesh_protocol.runs.states import PlainState


class ValueStep(Node[PlainState]):
    """The node for a `value` step, and for the value of an `on_error` with `use`."""

    def __init__(self, template: Template) -> None:
        super().__init__(PlainState(kind="value"))
        self._template = template

    def start(self) -> None:
        self.begin()
        try:
            self.succeed(self.run.values.put(self._template.render(self.scope())))
        except RolemeshError as error:
            self.fail(error)
