"""A workflow as a graph: what each step waits for, its cycles, and a drawing of it."""

from collections.abc import Iterable, Mapping
from graphlib import CycleError, TopologicalSorter

from rolemesh_protocol.errors import NotFound
from rolemesh_protocol.expressions import Template
from rolemesh_protocol.mesh.model import Mesh, Step, UseRole, UseValue
from rolemesh_protocol.wording import listing, shorten, suggestion


def dependencies(step: Step, name: str) -> frozenset[str]:
    """The steps that it `needs` or mentions. Its `undo` runs after it, so may mention it."""
    fallback = step.on_error.use if isinstance(step.on_error, UseValue) else None
    mentioned = Template([step.input, step.value, step.when, step.for_each, fallback]).steps
    undoing = Template(step.undo.input).steps - {name} if step.undo else frozenset()
    return mentioned.union(step.needs, undoing)


def find_cycle(waits_for: Mapping[str, Iterable[str]]) -> list[str]:
    """Steps of which each waits for the next, with the first again at the end; or none."""
    try:
        TopologicalSorter({name: sorted(others) for name, others in waits_for.items()}).prepare()
    except CycleError as error:
        return list(reversed(error.args[1]))
    return []


def mermaid(mesh: Mesh, workflow: str) -> str:
    """The workflow as a Mermaid flowchart."""
    if workflow not in mesh.workflows:
        advice = suggestion(workflow, mesh.workflows) or f"It has {listing(mesh.workflows) or 'none'}"
        raise NotFound(f"the mesh has no workflow {workflow!r}. {advice}")
    steps = mesh.workflows[workflow].steps
    # Names such as `end` are Mermaid's keywords, so they appear only inside quoted labels.
    ids = {name: f"s{number}" for number, name in enumerate(steps)}
    lines = [ids[name] + _shape(name, step) for name, step in steps.items()]
    for name, step in steps.items():
        arrow = "-->" if step.when is True else "-.->"
        lines += [f"{ids[other]} {arrow} {ids[name]}" for other in sorted(dependencies(step, name))]
        if isinstance(step.on_error, UseRole):
            lines.append(f'{ids[name]} -. on error .-> {ids[name]}_fallback["role {step.on_error.role}"]')
        if step.undo:
            lines.append(f'{ids[name]} -. undo .-> {ids[name]}_undo["role {step.undo.role}"]')
    return "flowchart TD\n" + "".join(f"    {line}\n" for line in lines)


def _shape(name: str, step: Step) -> str:
    if step.role:
        opening, closing, notes = "[", "]", [f"role {step.role}"]
    elif step.workflow:
        opening, closing, notes = "[[", "]]", [f"workflow {step.workflow}"]
    else:
        opening, closing, notes = "([", "])", ["value"]
    if isinstance(step.for_each, list):
        notes.append(f"for each of {len(step.for_each)} items")
    elif step.for_each is not None:
        notes.append(f"for each of {_label(step.for_each)}")
    if step.when is not True:
        notes.append(f"when {_label(step.when or 'false')}")
    if step.run_if != "all_succeeded":
        notes.append(f"run if: {step.run_if}")
    if isinstance(step.on_error, UseValue):
        notes.append("on error: use a value")
    elif step.on_error in ("continue", "cached"):
        notes.append(f"on error: {step.on_error}")
    return f'{opening}"{"<br>".join([name, *notes])}"{closing}'


def _label(expression: str) -> str:
    text = shorten(" ".join(expression.strip().removeprefix("{{").removesuffix("}}").split()))
    return "".join(f"#{ord(letter)};" if letter in '"#&<>`%$\\' else letter for letter in text)
