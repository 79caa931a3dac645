"""A workflow as a graph: what each step waits for, its cycles, what it can reach, and a drawing of it."""

from collections.abc import Callable, Iterable, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import TypeVar

from rolemesh_protocol.errors import NotFound
from rolemesh_protocol.expressions import Template
from rolemesh_protocol.mesh.model import Mesh, Step, Undo, UseRole, UseValue, Vote, Workflow
from rolemesh_protocol.wording import listing, shorten, suggestion

_Entry = TypeVar("_Entry")


def dependencies(step: Step, name: str) -> frozenset[str]:
    """The steps that it `needs` or mentions. Its `undo` runs after it, so may mention it."""
    fallback = step.on_error.use if isinstance(step.on_error, UseValue) else None
    question = step.human.question if step.human else None
    mentioned = Template([step.input, step.value, step.when, step.for_each, fallback, question]).steps
    undoing = Template(step.undo.input).steps - {name} if step.undo else frozenset()
    return mentioned.union(step.needs, undoing)


def find_cycle(waits_for: Mapping[str, Iterable[str]]) -> list[str]:
    """Steps of which each waits for the next, with the first again at the end; or none."""
    try:
        TopologicalSorter({name: sorted(others) for name, others in waits_for.items()}).prepare()
    except CycleError as error:
        return list(reversed(error.args[1]))
    return []


def reachable_roles(mesh: Mesh, workflow: str) -> set[str]:
    """Every role that a run of the workflow, or a child run, can give a task to."""
    workflows = _closure([workflow], mesh.workflows, lambda each: (step.workflow for step in each.steps.values()))
    named: list[str | None] = []
    for name in workflows:
        for step in mesh.workflows[name].steps.values():
            named.append(step.role)
            named += [other.role for other in (step.undo, step.on_error) if isinstance(other, Undo | UseRole)]
    return with_called_roles(mesh, named)


def with_called_roles(mesh: Mesh, roles: Iterable[str | None]) -> set[str]:
    """These roles, their delegates and guard roles, and theirs in turn."""
    return _closure(roles, mesh.roles, lambda role: (*role.delegates, *role.guard_roles))


def model_chain(mesh: Mesh, name: str) -> list[str]:
    """The models to try, in order: this one, then its own fallbacks but not theirs."""
    if name not in mesh.models:
        return []
    return [each for each in dict.fromkeys([name, *mesh.models[name].fallback]) if each in mesh.models]


def _closure(
    start: Iterable[str | None], entries: Mapping[str, _Entry], leads_to: Callable[[_Entry], Iterable[str | None]]
) -> set[str]:
    """Names with no entry are left out: the checks report them."""
    found: set[str] = set()
    pending = list(start)
    while pending:
        name = pending.pop()
        if name is not None and name in entries and name not in found:
            found.add(name)
            pending += leads_to(entries[name])
    return found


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
    elif step.human:
        opening, closing, notes = "[/", "/]", ["human"]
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
    elif step.on_error in ("continue", "cached", "human"):
        notes.append(f"on error: {step.on_error}")
    return f'{opening}"{"<br>".join([name, *notes])}"{closing}'


def _label(expression: str) -> str:
    text = shorten(" ".join(expression.strip().removeprefix("{{").removesuffix("}}").split()))
    return "".join(f"#{ord(letter)};" if letter in '"#&<>`%$\\' else letter for letter in text)


def vote_key(vote: Vote) -> Template:
    """A plain `a.b` is short for `{{ output.a.b }}`."""
    if vote.key and "{{" in vote.key:
        return Template(vote.key)
    parts = "".join(f"[{part!r}]" for part in vote.key.split(".")) if vote.key else ""
    return Template(f"{{{{ output{parts} }}}}")


def board_keys(step: Step, workflow: Workflow) -> frozenset[str]:
    """The blackboard's keys that the step's expressions may read."""
    if not workflow.board:
        return frozenset()
    question = step.human.question if step.human else None
    template = Template([step.input, step.value, step.when, step.for_each, question])
    return frozenset(workflow.board if "board" in template.names else ())
