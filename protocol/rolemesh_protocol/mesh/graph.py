"""This module answers questions about a workflow's graph: what a step waits for, and which roles and keys it uses."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any, TypeVar

from rolemesh_protocol.expressions import Template
from rolemesh_protocol.key_paths import KeyPath
from rolemesh_protocol.mesh.definition import Definition
from rolemesh_protocol.mesh.model import Arbiter, Mesh, Step, UseRole, UseValue, Vote, Workflow

_Entry = TypeVar("_Entry")


def dependencies(step: Step, name: str) -> frozenset[str]:
    """Return the steps that this step `needs` or mentions. Its `undo` may mention the step itself, as it runs later."""
    mentioned = _step_expressions(step).steps
    undoing = Template(step.undo.input).steps - {name} if step.undo else frozenset()
    return mentioned.union(step.needs, undoing)


def _step_expressions(step: Step) -> Template:
    """Compile all of the step's expressions except those of its `undo`."""
    fallback = step.on_error.use if isinstance(step.on_error, UseValue) else None
    question = step.human.question if step.human else None
    signal = step.wait_for.signal if step.wait_for else None
    until = step.repeat.until if step.repeat else None
    return Template([step.input, step.value, step.when, step.for_each, step.sleep, fallback, question, signal, until])


def named_roles(step: Step) -> list[tuple[KeyPath, str]]:
    """Return each role that the step names, with its key path inside the step."""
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


def forward_roles(step: Step) -> list[str]:
    """Return the roles that the step names, except the role of its `undo`."""
    return [role for at, role in named_roles(step) if at[0] != "undo"]


def steps_in_order(workflow: Workflow) -> Iterator[tuple[str, list[str]]]:
    """Yield each step's name and dependencies, after the steps that it depends on."""
    waits_for = {name: sorted(dependencies(step, name)) for name, step in workflow.steps.items()}
    return ((name, waits_for[name]) for name in TopologicalSorter(waits_for).static_order())


def step_times(workflow: Workflow, seconds_of: Callable[[Step], float]) -> Iterator[tuple[str, float, float]]:
    """Yield each step's name, start and end, if it starts when its dependencies have ended and takes that long."""
    ends: dict[str, float] = {}
    for name, waits_for in steps_in_order(workflow):
        start = max((ends[other] for other in waits_for), default=0)
        ends[name] = round(start + seconds_of(workflow.steps[name]), 6)
        yield name, start, ends[name]


def find_cycle(waits_for: Mapping[str, Iterable[str]]) -> list[str]:
    """Return a cycle of names that each wait for the next, with the first repeated at the end, or an empty list."""
    try:
        TopologicalSorter({name: sorted(others) for name, others in waits_for.items()}).prepare()
    except CycleError as error:
        return list(reversed(error.args[1]))
    return []


def reachable_roles(mesh: Mesh, workflow: str) -> set[str]:
    """Return every role that a run of the workflow, or one of its child runs, can give a task to."""
    workflows = with_child_workflows(mesh, workflow)
    steps = (step for name in workflows for step in mesh.workflows[name].steps.values())
    return with_called_roles(mesh, (role for step in steps for _, role in named_roles(step)))


def with_child_workflows(mesh: Mesh | Definition, workflow: str | None) -> set[str]:
    """Return this workflow and all that it can start as child runs, at any depth."""
    return _reachable([workflow], mesh.workflows, lambda each: (step.workflow for step in each.steps.values()))


def with_called_roles(mesh: Mesh | Definition, roles: Iterable[str | None]) -> set[str]:
    """Return these roles with their delegates and guard roles, at any depth."""
    return _reachable(roles, mesh.roles, lambda role: (*role.delegates, *role.guard_roles))


def bypassed_by_questions(mesh: Mesh, name: str) -> str | None:
    """Return a role that delegates to this one, at any depth, and has an output guard that this one lacks.

    A delegate's question goes straight to the user, so only its own guards can screen it.
    """
    own = mesh.roles[name].guards.on("output")
    for above, role in mesh.roles.items():
        is_lacking = any(guard not in own for guard in role.guards.on("output"))
        if is_lacking and name in _reachable(role.delegates, mesh.roles, lambda each: each.delegates):
            return above
    return None


def model_chain(mesh: Mesh, name: str) -> list[str]:
    """Return the models to try, in order: this one and then its fallbacks.

    The fallbacks' own fallbacks do not count.
    """
    if name not in mesh.models:
        return []
    return [each for each in dict.fromkeys([name, *mesh.models[name].fallback]) if each in mesh.models]


def _reachable(
    start: Iterable[str | None], entries: Mapping[str, _Entry], leads_to: Callable[[_Entry], Iterable[str | None]]
) -> set[str]:
    """Return the names that `start` leads to. Names with no entry are left out, because the checks report them."""
    found: set[str] = set()
    pending = list(start)
    while pending:
        name = pending.pop()
        if name is not None and name in entries and name not in found:
            found.add(name)
            pending += leads_to(entries[name])
    return found


def vote_key(vote: Vote) -> Template:
    """Compile the expression by which a vote groups answers. A plain `a.b` is short for `{{ output.a.b }}`."""
    if vote.key and "{{" in vote.key:
        return Template(vote.key)
    parts = "".join(f"[{part!r}]" for part in vote.key.split(".")) if vote.key else ""
    return Template(f"{{{{ output{parts} }}}}")


def board_keys(step: Step, workflow: Workflow) -> frozenset[str]:
    """Return the blackboard keys that the step's expressions may read."""
    return keys_read(_step_expressions(step), workflow) if workflow.board else frozenset()


def keys_read(template: Template, workflow: Workflow) -> frozenset[str]:
    return frozenset(workflow.board) if template.whole_board else template.board_keys.intersection(workflow.board)
