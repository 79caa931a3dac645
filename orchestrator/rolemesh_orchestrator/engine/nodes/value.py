"""A value computed from expressions, with no worker."""

from rolemesh_orchestrator.engine.nodes.base import Node
from rolemesh_protocol.errors import RolemeshError
from rolemesh_protocol.expressions import Template
from rolemesh_protocol.runs.states import PlainState


class ValueStep(Node[PlainState]):
    def __init__(self, template: Template) -> None:
        super().__init__(PlainState(kind="value"))
        self._template = template

    def start(self) -> None:
        self.begin()
        try:
            self.succeed(self.run.values.put(self._template.render(self.scope())))
        except RolemeshError as error:
            self.fail(error)
