"""These checks make sure that each blackboard key has an owner, and that a role sees only the keys it declares."""

from collections.abc import Iterator
from contextlib import suppress

from rolemesh_protocol.errors import ExpressionError
from rolemesh_protocol.expressions import Template
from rolemesh_protocol.key_paths import KeyPath, Mistake, format_path
from rolemesh_protocol.mesh.checks.common import PartialMesh, check_name
from rolemesh_protocol.mesh.graph import keys_read, named_roles
from rolemesh_protocol.mesh.model import Mesh, Step, Workflow


def check_blackboards(partial: PartialMesh) -> Iterator[Mistake]:
    mesh = partial.mesh
    if all(partial.knows("workflows", name) for name in mesh.workflows):
        yield from _check_reads(mesh)
    for name, workflow in mesh.workflows.items():
        for key, spec in workflow.board.items():
            yield from check_name("role", spec.owner, mesh.roles, ("workflows", name, "board", key, "owner"))
        if not workflow.board:
            continue
        for step_name, step in workflow.steps.items():
            path = ("workflows", name, "steps", step_name)
            yield from _check_cache(mesh, workflow, step, (*path, "cache"))
            with suppress(ExpressionError):  # The workflow checks report an invalid expression.
                yield from _check_passed_keys(partial, workflow, step, path)


def _check_reads(mesh: Mesh) -> Iterator[Mistake]:
    keys = dict.fromkeys(key for workflow in mesh.workflows.values() for key in workflow.board)
    for name, role in mesh.roles.items():
        for index, key in enumerate(role.reads):
            yield from check_name("board key", key, keys, ("roles", name, "reads", index))


def keys_seen_by(mesh: Mesh, workflow: Workflow, role: str) -> set[str]:
    """Return the keys of the workflow's blackboard that the role owns or reads."""
    return {key for key, spec in workflow.board.items() if spec.owner == role or key in mesh.roles[role].reads}


def _check_cache(mesh: Mesh, workflow: Workflow, step: Step, path: KeyPath) -> Iterator[Mistake]:
    for role in step.roles:
        if step.cache and role in mesh.roles and (keys := keys_seen_by(mesh, workflow, role)):
            problem = f"{format_path(path[:-1])} has `cache`, but role {role!r} reads or owns board key {min(keys)!r}"
            yield Mistake(path, problem, "A cached result knows nothing of this run's board: remove `cache`")


def _check_passed_keys(partial: PartialMesh, workflow: Workflow, step: Step, path: KeyPath) -> Iterator[Mistake]:
    """Check that no expression passes a role a blackboard key that the role may not see."""
    given = step.input if step.has("input") else "{{ item }}"
    for at, role in named_roles(step):
        if role not in partial.mesh.roles or not partial.knows("roles", role):
            continue
        templates: dict[KeyPath, Template] = {("input",): Template(given)}
        if step.undo and at[0] == "undo":
            templates = {("undo", "input"): Template(step.undo.input)}
        if any("item" in template.names for template in templates.values()):
            templates["for_each",] = Template(step.for_each)
        for where, template in templates.items():
            for key in sorted(keys_read(template, workflow) - keys_seen_by(partial.mesh, workflow, role)):
                problem = f"{format_path((*path, *where))} passes board.{key} to role {role!r}, which does not read it"
                yield Mistake((*path, *where), problem, f"Add {key} to roles.{role}.reads, or leave it out")
