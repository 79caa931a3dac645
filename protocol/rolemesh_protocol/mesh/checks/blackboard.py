"""The blackboard: its owners, and that a role sees only the keys that it declares."""

from collections.abc import Iterator
from contextlib import suppress

from rolemesh_protocol.errors import ExpressionError
from rolemesh_protocol.expressions import Template
from rolemesh_protocol.key_paths import KeyPath, Mistake, choose, format_path
from rolemesh_protocol.mesh.checks.common import PartialMesh, check_name
from rolemesh_protocol.mesh.graph import keys_read, named_roles
from rolemesh_protocol.mesh.model import Mesh, Step, Workflow


def check_blackboards(draft: PartialMesh) -> Iterator[Mistake]:
    mesh = draft.mesh
    if all(draft.knows("workflows", name) for name in mesh.workflows):
        yield from _check_reads(mesh)
    for name, workflow in mesh.workflows.items():
        for key, spec in workflow.board.items():
            yield from check_name("role", spec.owner, mesh.roles, ("workflows", name, "board", key, "owner"))
        for step_name, step in workflow.steps.items() if workflow.board else ():
            path = ("workflows", name, "steps", step_name)
            yield from _check_cache(mesh, workflow, step, (*path, "cache"))
            with suppress(ExpressionError):  # reported with the step's other expressions
                yield from _check_passing(draft, workflow, step, path)


def _check_reads(mesh: Mesh) -> Iterator[Mistake]:
    keys = dict.fromkeys(key for workflow in mesh.workflows.values() for key in workflow.board)
    for name, role in mesh.roles.items():
        for index, key in enumerate(role.reads):
            if key not in keys:
                at = ("roles", name, "reads", index)
                fix = choose(key, keys, "Define it under a workflow's `board`")
                yield Mistake(at, f"{format_path(at)} names an unknown board key {key!r}", fix)


def _seen_by(mesh: Mesh, workflow: Workflow, role: str) -> set[str]:
    return {key for key, spec in workflow.board.items() if spec.owner == role or key in mesh.roles[role].reads}


def _check_cache(mesh: Mesh, workflow: Workflow, step: Step, path: KeyPath) -> Iterator[Mistake]:
    for role in step.roles:
        if step.cache and role in mesh.roles and (keys := _seen_by(mesh, workflow, role)):
            problem = f"{format_path(path[:-1])} has `cache`, but role {role!r} reads or owns board key {min(keys)!r}"
            yield Mistake(path, problem, "A cached result knows nothing of this run's board: remove `cache`")


def _check_passing(draft: PartialMesh, workflow: Workflow, step: Step, path: KeyPath) -> Iterator[Mistake]:
    given = step.input if step.has("input") else "{{ item }}"
    for at, role in named_roles(step):
        if role not in draft.mesh.roles or not draft.knows("roles", role):
            continue
        place, source = (("undo", "input"), step.undo.input) if step.undo and at[0] == "undo" else (("input",), given)
        templates: dict[KeyPath, Template] = {place: Template(source)}
        if "item" in templates[place].names:
            templates["for_each",] = Template(step.for_each)
        for where, template in templates.items():
            for key in sorted(keys_read(template, workflow) - _seen_by(draft.mesh, workflow, role)):
                problem = f"{format_path((*path, *where))} passes board.{key} to role {role!r}, which does not read it"
                yield Mistake((*path, *where), problem, f"Add {key} to roles.{role}.reads, or leave it out")
