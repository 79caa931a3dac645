"""A workflow as a graph: what each step waits for, its cycles, what it can reach, and a drawing of it."""

from collections.abc import Callable, Iterable, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any, TypeVar

from rolemesh_protocol.errors import NotFound
from rolemesh_protocol.expressions import Template
from rolemesh_protocol.key_paths import KeyPath
from rolemesh_protocol.mesh.definition import Definition
from rolemesh_protocol.mesh.model import Arbiter, Mesh, Step, UseRole, UseValue, Vote, Workflow
from rolemesh_protocol.wording import listing, shorten, suggestion

_Entry = TypeVar("_Entry")


def dependencies(step: Step, name: str) -> frozenset[str]:
    """The steps that it `needs` or mentions. Its `undo` runs after it, so may mention it."""
    mentioned = _expressions(step).steps
    undoing = Template(step.undo.input).steps - {name} if step.undo else frozenset()
    return mentioned.union(step.needs, undoing)


def _expressions(step: Step) -> Template:
    """All but those of its `undo`."""
    fallback = step.on_error.use if isinstance(step.on_error, UseValue) else None
    question = step.human.question if step.human else None
    return Template([step.input, step.value, step.when, step.for_each, fallback, question])


def named_roles(step: Step) -> list[tuple[KeyPath, str]]:
    """Each role that the step names, and where in the step it is written."""
    named: dict[KeyPath, Any] = {("role",): step.role}
    if step.review:
        named |= {("review", "role"): step.review.role, ("review", "editor"): step.review.editor}
    if step.vote:
        named["vote", "roles"] = step.vote.roles
        named["vote", "by", "role"] = step.vote.by.role if isinstance(step.vote.by, Arbiter) else None
    if step.debate:
        named |= {("debate", "roles"): step.debate.roles, ("debate", "judge"): step.debate.judge}
    if step.plan:
        named |= {("plan", "role"): step.plan.role, ("plan", "allow"): step.plan.allow}
    named["on_error", "role"] = step.on_error.role if isinstance(step.on_error, UseRole) else None
    named["undo", "role"] = step.undo.role if step.undo else None
    found: list[tuple[KeyPath, str]] = []
    for path, names in named.items():
        if isinstance(names, str):
            found.append((path, names))
        elif names:
            found += [((*path, index), name) for index, name in enumerate(names)]
    return found


def find_cycle(waits_for: Mapping[str, Iterable[str]]) -> list[str]:
    """Steps of which each waits for the next, with the first again at the end; or none."""
    try:
        TopologicalSorter({name: sorted(others) for name, others in waits_for.items()}).prepare()
    except CycleError as error:
        return list(reversed(error.args[1]))
    return []


def reachable_roles(mesh: Mesh, workflow: str) -> set[str]:
    """Every role that a run of the workflow, or a child run, can give a task to."""
    workflows = with_child_workflows(mesh, workflow)
    steps = (step for name in workflows for step in mesh.workflows[name].steps.values())
    return with_called_roles(mesh, (role for step in steps for _, role in named_roles(step)))


def with_child_workflows(mesh: Mesh | Definition, workflow: str | None) -> set[str]:
    return _closure([workflow], mesh.workflows, lambda each: (step.workflow for step in each.steps.values()))


def with_called_roles(mesh: Mesh | Definition, roles: Iterable[str | None]) -> set[str]:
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
    first = [ids[name] for name, step in steps.items() if not dependencies(step, name)]
    for number, trigger in enumerate(mesh.workflows[workflow].all_triggers):
        arrow = "-->" if trigger.when is True else "-.->"
        lines.append(f'e{number}>"event {_label(trigger.event)}"] {arrow} {" & ".join(first)}')
    board = mesh.workflows[workflow].board
    for number, (key, spec) in enumerate(board.items()):
        lines.append(f'b{number}[("board.{key}")]')
        for name, step in steps.items():
            roles = {role for _, role in named_roles(step)}
            if spec.owner in roles:
                lines.append(f"{ids[name]} -. writes .-> b{number}")
            elif key in board_keys(step, mesh.workflows[workflow]).union(*(mesh.roles[role].reads for role in roles)):
                lines.append(f"b{number} -. read by .-> {ids[name]}")
    return "flowchart TD\n" + "".join(f"    {line}\n" for line in lines)


def _shape(name: str, step: Step) -> str:
    if step.role:
        opening, closing, notes = "[", "]", [f"role {' or '.join(step.roles)}"]
        if review := step.review:
            notes.append(f"reviewed by {review.role}" + (f", edited by {review.editor}" if review.editor else ""))
    elif vote := step.vote:
        by = f"arbiter {vote.by.role}" if isinstance(vote.by, Arbiter) else vote.by
        opening, closing, notes = "{{", "}}", [f"vote of {listing(vote.roles, most=5)}", f"by {by}"]
    elif debate := step.debate:
        opening, closing = "{{", "}}"
        notes = [f"debate of {listing(debate.roles, most=5)}", f"judged by {debate.judge}"]
    elif plan := step.plan:
        opening, closing, notes = "{{", "}}", [f"plan by {plan.role}", f"using {listing(plan.allow, most=5)}"]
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
    return keys_read(_expressions(step), workflow) if workflow.board else frozenset()


def keys_read(template: Template, workflow: Workflow) -> frozenset[str]:
    return frozenset(workflow.board) if template.whole_board else template.board_keys.intersection(workflow.board)
