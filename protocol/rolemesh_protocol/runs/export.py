"""An export holds a run and all its child runs in one JSON document."""

from typing import Any, Self

from pydantic import BaseModel, ValidationError

from rolemesh_protocol import jsonvalue
from rolemesh_protocol.errors import InvalidInput
from rolemesh_protocol.messages.envelope import describe_errors
from rolemesh_protocol.messages.waits import Approval
from rolemesh_protocol.runs.calls import JournalEntry
from rolemesh_protocol.runs.records import FORMAT, RunHead
from rolemesh_protocol.runs.states import NodeState, decode_state


class RunExport(BaseModel):
    """This is the part of an export that describes one run."""

    head: RunHead
    nodes: dict[str, dict[str, Any]]
    """The state of each node, by path."""
    values: dict[str, Any]
    """Inputs and outputs, by the digests that the head and the nodes hold."""
    history: list[dict[str, Any]]
    approvals: list[Approval]

    def value(self, digest: str | None) -> Any:
        return None if digest is None else self.values[digest]

    def state(self, path: str) -> NodeState | None:
        """Return the typed state of the node at this path, or None if the run has no such node."""
        return decode_state(jsonvalue.dumps(self.nodes[path])) if path in self.nodes else None

    def states(self) -> dict[str, NodeState]:
        """Return the typed states of all nodes, by path."""
        return {path: decode_state(jsonvalue.dumps(node)) for path, node in self.nodes.items()}


class Export(BaseModel):
    """An export is a whole run, with its children and journals, as it is archived, replayed or handed to a person."""

    format: int
    mesh: str
    run: str
    """The id of the run that was asked for."""
    summary: dict[str, Any]
    """An overview for a person who takes the run over. No code depends on it."""
    runs: dict[str, RunExport]
    journals: dict[str, list[JournalEntry]]
    """The journal of each task, by the task's idempotency key."""
    definition: dict[str, Any] | None
    """The workflows and role policies that the run started with."""

    @property
    def root(self) -> RunExport:
        return self.runs[self.run]

    def encode(self) -> bytes:
        return jsonvalue.dumps(self.model_dump())

    @classmethod
    def decode(cls, data: bytes | str) -> Self:
        fields = jsonvalue.loads(data)
        match fields:
            case {"format": int(version)} if version > FORMAT:
                raise InvalidInput(f"the export has format {version}, and this release reads up to {FORMAT}")
        try:
            export = cls.model_validate(fields)
        except ValidationError as error:
            raise InvalidInput(f"not what `rolemesh runs export` writes: {describe_errors(error)}") from None
        if export.run not in export.runs:
            raise InvalidInput(f"the export lacks its own run, {export.run}")
        return export
