"""This module works out what a fork from a step keeps of its original, and which writes it would repeat."""

from dataclasses import dataclass

from rolemesh.client.reruns.writes import RunWrites, steps_after, workflow_steps
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.errors import Conflict, InvalidInput, NotFound
from rolemesh_protocol.mesh.model import Step
from rolemesh_protocol.runs.export import Export
from rolemesh_protocol.runs.paths import ROOT, step_of
from rolemesh_protocol.runs.records import Inheritance, KeptStep
from rolemesh_protocol.runs.states import DONE, GraphState, Status
from rolemesh_protocol.runs.step_views import KEPT_WRITES, step_view
from rolemesh_protocol.wording import suggest_or_list


@dataclass(frozen=True)
class PreparedFork:
    """What must be stored with a new run to make it a fork, and the writes that it would repeat."""

    inheritance: bytes
    """The Inheritance, as JSON."""
    values: list[bytes]
    """The values whose digests the inheritance holds."""
    writes: list[str]


def prepare_fork(export: Export, step: str, step_input: bytes | None) -> PreparedFork:
    original = export.root
    head = original.head
    if not head.status.ended:
        raise Conflict(f"run {head.id} is still {head.status}. Fork it when it has ended")
    states = original.states()
    graph = states.get(ROOT)
    if export.definition is None or not isinstance(graph, GraphState):
        raise InvalidInput(f"run {head.id} never began, so it has no steps to reuse. Submit it again")
    steps = workflow_steps(export, head.id)
    if step not in steps:
        advice = suggest_or_list(step, steps)
        raise NotFound(f"run {head.id} has no step {step!r}. {advice}")
    if step_input is not None and not is_single_task(steps[step]):
        raise InvalidInput(f"only a plain role step takes another input. Change the run's input to change {step}'s")

    reached = steps.keys() & states.keys()
    undone = {step_of(path) for path, state in states.items() if state.undone}
    rerun = {step, *undone, *(name for name in reached if states[name].status not in DONE)}
    rerun |= steps_after(steps, rerun)

    writes = RunWrites(export, head.id)
    values = [step_input] if step_input else []
    kept = {}
    for name in reached - rerun:
        view = {**step_view(name, states.get, original.value), KEPT_WRITES: writes.under(name)}
        output = jsonvalue.dumps(view.pop("output", None))
        notes = jsonvalue.dumps(view)
        values += (output, notes)
        skipped = states[name].status is Status.SKIPPED
        kept[name] = KeptStep(skipped=skipped, output=jsonvalue.digest(output), notes=jsonvalue.digest(notes))
    cells = {key: cell for key, cell in (graph.board or {}).items() if step_of(cell.source or "") in kept}
    values += (jsonvalue.dumps(original.value(cell.value)) for cell in cells.values() if cell.value)
    inheritance = Inheritance(
        step=step,
        step_input=jsonvalue.digest(step_input) if step_input else None,
        steps=kept,
        board={key: (cell.version, cell.value, cell.source, cell.at) for key, cell in cells.items()},
    )
    repeated = writes.under(*(name for name in steps if name in rerun))
    return PreparedFork(jsonvalue.dumps(inheritance.model_dump()), values, repeated)


def is_single_task(step: Step) -> bool:
    """Whether the step runs as one task, with no `for_each`, `on_error`, `repeat` or `review` around it."""
    return bool(step.roles) and step.for_each is None and step.on_error == "fail" and not (step.review or step.repeat)
