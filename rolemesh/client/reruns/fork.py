"""What a fork from a step keeps of its original, and which writes it would repeat."""

from dataclasses import dataclass

from rolemesh.client.reruns.writes import RunWrites
from rolemesh_orchestrator.engine.compiler import CompiledMesh
from rolemesh_orchestrator.engine.execution import Execution
from rolemesh_orchestrator.engine.nodes.inherited import KEPT_WRITES
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.errors import Conflict, InvalidInput, NotFound
from rolemesh_protocol.runs.export import Export
from rolemesh_protocol.runs.records import Inheritance, KeptStep
from rolemesh_protocol.runs.states import DONE, decode_state
from rolemesh_protocol.wording import listing, suggestion


@dataclass(frozen=True)
class PreparedFork:
    inheritance: Inheritance
    values: list[bytes]
    writes: list[str]


def prepare_fork(export: Export, step: str, step_input: bytes | None) -> PreparedFork:
    source, head = export.root, export.root.head
    if not head.status.ended:
        raise Conflict(f"run {head.id} is still {head.status}. Fork it when it has ended")
    if export.definition is None or "" not in source.nodes:
        raise InvalidInput(f"run {head.id} never began, so it has no steps to reuse. Submit it again")
    values = {digest: jsonvalue.dumps(value) for digest, value in source.values.items()}
    states = {path: decode_state(jsonvalue.dumps(node)) for path, node in source.nodes.items()}
    execution = Execution(head.model_copy(), CompiledMesh(jsonvalue.dumps(export.definition)), values, states)
    graph, writes = execution.graph, RunWrites(export, head.id)
    if step not in graph.steps:
        advice = suggestion(step, graph.steps) or f"It has: {listing(graph.steps)}"
        raise NotFound(f"run {head.id} has no step {step!r}. {advice}")
    if step_input is not None and graph.steps[step].build().state.kind != "task":
        raise InvalidInput(f"only a plain role step takes another input. Change the run's input to change {step}'s")

    undone = {path.partition("/")[0] for path, state in states.items() if state.undone}
    again = {step, *undone, *(name for name, node in graph.children.items() if node.state.status not in DONE)}
    again |= {later.key for name in again for later in graph.after(name)}
    blobs, kept = [step_input] if step_input else [], {}
    for name in graph.children.keys() - again:
        view = {**graph.view_of(name), KEPT_WRITES: writes.under(name)}
        blobs += (output := jsonvalue.dumps(view.pop("output", None)), notes := jsonvalue.dumps(view))
        skipped = graph.children[name].state.status == "skipped"
        kept[name] = KeptStep(skipped=skipped, output=jsonvalue.digest(output), notes=jsonvalue.digest(notes))
    cells = {
        key: cell for key, cell in (graph.state.board or {}).items() if (cell.source or "").partition("/")[0] in kept
    }
    blobs += (values[cell.value] for cell in cells.values() if cell.value)
    inheritance = Inheritance(
        step=step,
        step_input=jsonvalue.digest(step_input) if step_input else None,
        steps=kept,
        board={key: (cell.version, cell.value, cell.source, cell.at) for key, cell in cells.items()},
    )
    return PreparedFork(inheritance, blobs, writes.under(*(name for name in graph.steps if name in again)))
