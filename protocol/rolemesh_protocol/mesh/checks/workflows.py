"""Workflows and their steps."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from rolemesh_protocol.bounds import KIB, MAX_METADATA_BYTES
from rolemesh_protocol.errors import ExpressionError
from rolemesh_protocol.key_paths import KeyPath, Mistake, format_path
from rolemesh_protocol.mesh.checks.common import PartialMesh, check_inline_schema, check_name
from rolemesh_protocol.mesh.checks.expressions import ExpressionScope, check_one_expression, check_template
from rolemesh_protocol.mesh.checks.patterns import check_patterns
from rolemesh_protocol.mesh.checks.roles import check_output_field
from rolemesh_protocol.mesh.graph import dependencies, find_cycle, model_chain, named_roles, reachable_roles
from rolemesh_protocol.mesh.model import Budget, Mesh, Step, UseRole, UseValue, Workflow
from rolemesh_protocol.wording import listing

_TASK_KEYS = {"input", "undo", "timeout", "queue_timeout", "retries", "on_error: human", "on_error: {role}"}
# Each kind of step, and which of the keys that only some kinds take it may have.
_KEYS_BY_KIND = {
    "role": _TASK_KEYS | {"min_confidence", "review", "cache", "on_error: cached"},
    "value": set(),
    "workflow": {"input", "undo", "on_error: human", "on_error: {role}"},
    "human": {"input", "on_error: {role}"},
    "vote": _TASK_KEYS | {"min_confidence"},
    "debate": _TASK_KEYS,
    "plan": _TASK_KEYS,
}
_FOR_EACH_KEYS = ("max_parallel", "batch_size", "max_failures")


def check_workflows(draft: PartialMesh) -> Iterator[Mistake]:
    for name, workflow in draft.mesh.workflows.items():
        yield from _check_workflow(draft.mesh, workflow, ("workflows", name))
        if workflow.budget:
            yield from _check_budget(draft, name, workflow.budget)


def _check_budget(draft: PartialMesh, workflow: str, budget: Budget) -> Iterator[Mistake]:
    mesh, path = draft.mesh, ("workflows", workflow, "budget")
    if budget.tokens is None:
        if budget.usd is None:
            yield Mistake(path, f"{format_path(path)} caps nothing", "Give it tokens or usd, or remove it")
        return
    first_choices = filter(None, (mesh.roles[role].model for role in reachable_roles(mesh, workflow)))
    for name in sorted({name for first in first_choices for name in model_chain(mesh, first)}):
        if mesh.models[name].max_output_tokens > budget.tokens and draft.knows("models", name, "max_output_tokens"):
            at = (*path, "tokens")
            problem = f"{format_path(at)} is {budget.tokens:,}, less than models.{name}.max_output_tokens"
            yield Mistake(at, problem, "Each call reserves that much: raise the budget, or lower max_output_tokens")


def _check_workflow(mesh: Mesh, workflow: Workflow, path: KeyPath) -> Iterator[Mistake]:
    yield from check_inline_schema(workflow.input, (*path, "input"))
    yield from _check_pinned(workflow, (*path, "pinned"))
    yield from _check_triggers(workflow, (*path, "triggers"))
    visible = ExpressionScope(("input", "steps"), workflow.steps, workflow.board)
    if workflow.board:
        visible = visible.plus("board")
    waits_for = {}
    for name, step in workflow.steps.items():
        place = _Place(mesh, step, name, (*path, "steps", name), visible)
        for rule in _STEP_RULES:
            yield from rule(place)
        yield from check_patterns(mesh, step, place.path)
        with suppress(ExpressionError):  # _expressions reports it
            waits_for[name] = dependencies(step, name)
    yield from check_template(workflow.output, (*path, "output"), visible)
    if cycle := find_cycle(waits_for):
        shown = cycle if len(cycle) <= 12 else [*cycle[:6], f"({len(cycle) - 9:,} more)", *cycle[-3:]]
        problem = f"steps wait for each other in a cycle: {' -> '.join(shown)}"
        yield Mistake((*path, "steps", cycle[0]), problem, "Remove one of these mentions or `needs`")


def _check_pinned(workflow: Workflow, path: KeyPath) -> Iterator[Mistake]:
    text = json.dumps(workflow.pinned, ensure_ascii=False, separators=(",", ":"))
    if len(text.encode(errors="replace")) > MAX_METADATA_BYTES:
        problem = f"{format_path(path)} is larger than {MAX_METADATA_BYTES // KIB} KiB"
        yield Mistake(path, problem, "Every task carries it: shorten it, and pass documents as input")


def _check_triggers(workflow: Workflow, path: KeyPath) -> Iterator[Mistake]:
    visible = ExpressionScope(("event",))
    for index, written in enumerate(workflow.triggers):
        at = (*path, index)
        if not isinstance(written, str):
            yield from check_one_expression(written.when, (*at, "when"), visible, "{{ event.amount > 50 }}")
            yield from check_template(written.input, (*at, "input"), visible)


@dataclass(frozen=True)
class _Place:
    mesh: Mesh
    step: Step
    name: str
    path: KeyPath
    visible: ExpressionScope

    def uses(self, key: str) -> bool:
        return self.step.has(key) and (key in ("value", "input") or getattr(self.step, key) is not None)

    def mistake(self, key: str, problem: str, fix: str) -> Mistake:
        return Mistake((*self.path, key), f"step {self.name!r} {problem}", fix)


def _kind(place: _Place) -> Iterator[Mistake]:
    kinds = [kind for kind in _KEYS_BY_KIND if place.uses(kind)]
    if len(kinds) != 1:
        problem = f"has {' and '.join(kinds)}" if kinds else "does nothing"
        yield Mistake(place.path, f"step {place.name!r} {problem}", f"Give it exactly one of {listing(_KEYS_BY_KIND)}")
        return
    on_error = place.step.on_error
    used = [key for key in Step.model_fields if place.uses(key)]
    used.append("on_error: {role}" if isinstance(on_error, UseRole) else f"on_error: {on_error}")
    for key in used:
        owners = [kind for kind, keys in _KEYS_BY_KIND.items() if key in keys]
        if owners and kinds[0] not in owners:
            fix = f"Remove it: only a {' or '.join(', '.join(owners).rsplit(', ', 1))} step takes that"
            yield place.mistake(key.partition(":")[0], f"is a {kinds[0]} step, but has `{key}`", fix)


def _references(place: _Place) -> Iterator[Mistake]:
    mesh, step, path = place.mesh, place.step, place.path
    for at, role in named_roles(step):
        yield from check_name("role", role, mesh.roles, (*path, *at))
    yield from check_name("workflow", step.workflow, mesh.workflows, (*path, "workflow"))
    for index, other in enumerate(step.needs):
        yield from check_name("step", other, place.visible.steps, (*path, "needs", index))


def _answers(place: _Place) -> Iterator[Mistake]:
    step, path = place.step, place.path
    if step.human:
        yield from check_inline_schema(step.human.output, (*path, "human", "output"))
    if step.min_confidence is not None:
        for role in dict.fromkeys(step.vote.roles if step.vote else step.roles):
            yield from check_output_field(place.mesh, role, "confidence", (*path, "min_confidence"))


def _stated_input(place: _Place) -> Iterator[Mistake]:
    if place.step.needs and not any(map(place.uses, ("input", "value", "for_each"))):
        first = place.step.needs[0]
        fix = f'Say what it gets: input: "{{{{ steps.{first}.output }}}}" or input: "{{{{ input }}}}"'
        yield place.mistake("needs", "has `needs` but no `input`", fix)


def _fan_out(place: _Place) -> Iterator[Mistake]:
    if not place.uses("for_each"):
        for key in filter(place.uses, _FOR_EACH_KEYS):
            yield place.mistake(key, f"has `{key}` but no `for_each`", f"Add `for_each`, or remove `{key}`")
    elif place.uses("max_failures") and place.step.on_error == "fail":
        problem = "has `max_failures`, but its first failure already fails it"
        yield place.mistake("max_failures", problem, "Add `on_error: continue`, or remove `max_failures`")


def _cached_undo(place: _Place) -> Iterator[Mistake]:
    if place.uses("undo"):
        fix = "A cached result may have been undone, so remove one of them"
        if place.uses("cache"):
            yield place.mistake("cache", "has both `cache` and `undo`", fix)
        if place.step.on_error == "cached":
            yield place.mistake("on_error", "has both `on_error: cached` and `undo`", fix)


def _cached_team(place: _Place) -> Iterator[Mistake]:
    step = place.step
    if len(step.roles) > 1:
        fix = "Results are kept by role, so name one role, or remove it"
        if place.uses("cache"):
            yield place.mistake("cache", "has both `cache` and a list of roles", fix)
        if step.on_error == "cached":
            yield place.mistake("on_error", "has both `on_error: cached` and a list of roles", fix)
    elif step.roles and step.review and step.on_error == "cached":
        fix = "A cached draft may have failed its review, so remove one of them"
        yield place.mistake("on_error", "has both `on_error: cached` and `review`", fix)


def _expressions(place: _Place) -> Iterator[Mistake]:
    step, path, visible = place.step, place.path, place.visible
    yield from check_one_expression(step.when, (*path, "when"), visible, "{{ input.amount > 50 }}")
    yield from check_one_expression(step.for_each, (*path, "for_each"), visible, "{{ input.rows }}")
    if place.uses("for_each"):
        visible = visible.plus("item", "index")
    yield from check_template(step.input, (*path, "input"), visible)
    yield from check_template(step.value, (*path, "value"), visible)
    if step.human:
        yield from check_template(step.human.question, (*path, "human", "question"), visible)
    if isinstance(step.on_error, UseValue):
        yield from check_template(step.on_error.use, (*path, "on_error", "use"), visible.plus("error"))
    if step.undo:
        yield from check_template(step.undo.input, (*path, "undo", "input"), visible.plus("output"))


_STEP_RULES = (_kind, _references, _answers, _stated_input, _fan_out, _cached_undo, _cached_team, _expressions)
