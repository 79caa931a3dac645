"""The rules of mesh.yaml that its model cannot express. Each yields the mistakes that it finds."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass

from rolemesh_protocol.errors import ExpressionError
from rolemesh_protocol.mesh.graph import dependencies, find_cycle
from rolemesh_protocol.mesh.mistakes import KeyPath, Mistake, choose, spell
from rolemesh_protocol.mesh.model import Limit, Mesh, Role, Step, UseRole, UseValue, Workflow
from rolemesh_protocol.mesh.scopes import Visible, check_one_expression, check_template
from rolemesh_protocol.wording import listing

_CAPS = tuple(key for key in Limit.model_fields if key != "burst")
_TOKEN_CAPS = tuple(key for key in _CAPS if key.startswith("tokens_"))

# Each kind of step, and which of the keys that only some kinds take it may have.
_KEYS_BY_KIND = {
    "role": {
        "input",
        "undo",
        "timeout",
        "queue_timeout",
        "retries",
        "cache",
        "on_error: cached",
        "on_error: {role}",
    },
    "value": set(),
    "workflow": {"input", "undo", "on_error: {role}"},
}
_FOR_EACH_KEYS = ("max_parallel", "batch_size", "max_failures")


def check_mesh(mesh: Mesh, unknown: Collection[KeyPath]) -> Iterator[Mistake]:
    """`unknown` are the places whose values this process does not have. They get the benefit of the doubt."""

    def has_cap(limit: str, caps: tuple[str, ...]) -> bool:
        path = ("limits", limit)
        return path in unknown or any(getattr(mesh.limits[limit], cap) or (*path, cap) in unknown for cap in caps)

    for name in mesh.limits:
        if not has_cap(name, _CAPS):
            yield Mistake(("limits", name), f"limit {name!r} caps nothing", f"Give it one of {listing(_CAPS)}")
    for name, role in mesh.roles.items():
        yield from _check_handler(role.handler, ("roles", name, "handler"))
        yield from _check_limit_uses(mesh, role, ("roles", name, "limits"), has_cap, unknown)
    for name, workflow in mesh.workflows.items():
        yield from _check_workflow(mesh, workflow, ("workflows", name))


def _check_handler(handler: str, path: KeyPath) -> Iterator[Mistake]:
    module, _, name = handler.partition(":")
    if module.endswith(".py") or not all(part.isidentifier() for part in f"{module}.{name}".split(".")):
        fix = "Write module:name, like roles:classify for classify() in roles.py"
        yield Mistake(path, f"{spell(path)} is {handler!r}", fix)


def _check_name(kind: str, name: str | None, known: Collection[str], path: KeyPath) -> Iterator[Mistake]:
    if name is not None and name not in known:
        fix = choose(name, known, f"Define it under `{kind}s`")
        yield Mistake(path, f"{spell(path)} names an unknown {kind} {name!r}", fix)


def _check_limit_uses(
    mesh: Mesh,
    role: Role,
    path: KeyPath,
    has_cap: Callable[[str, tuple[str, ...]], bool],
    unknown: Collection[KeyPath],
) -> Iterator[Mistake]:
    visible = Visible(("input",))
    seen = set()
    for index, use in enumerate(role.limit_uses):
        at = (*path, index)
        name_at = at if isinstance(role.limits[index], str) else (*at, "name")
        yield from _check_name("limit", use.name, mesh.limits, name_at)
        yield from check_template(use.key, (*at, "key"), visible)
        yield from check_one_expression(use.tokens, (*at, "tokens"), visible, "{{ input.text | length }}")
        if use.tokens and use.name in mesh.limits and not has_cap(use.name, _TOKEN_CAPS):
            problem = f"{spell(at)} reserves tokens from a limit that does not count them"
            yield Mistake((*at, "tokens"), problem, f"Give the limit {' or '.join(_TOKEN_CAPS)}, or remove `tokens`")
        if (*at, "key") not in unknown:
            if (use.name, use.key) in seen:
                yield Mistake(at, f"{spell(at)} repeats an earlier limit and key", "Name each once")
            seen.add((use.name, use.key))


def _check_workflow(mesh: Mesh, workflow: Workflow, path: KeyPath) -> Iterator[Mistake]:
    if workflow.input is not None:
        from rolemesh_protocol.mesh.inputs import check_schema  # jsonschema is slow to import

        yield from check_schema(workflow.input, (*path, "input"))
    visible = Visible(("input", "steps"), workflow.steps)
    waits_for = {}
    for name, step in workflow.steps.items():
        place = _Place(mesh, step, name, (*path, "steps", name), visible)
        for rule in _STEP_RULES:
            yield from rule(place)
        with suppress(ExpressionError):  # _expressions reports it
            waits_for[name] = dependencies(step, name)
    yield from check_template(workflow.output, (*path, "output"), visible)
    if cycle := find_cycle(waits_for):
        shown = cycle if len(cycle) <= 12 else [*cycle[:6], f"({len(cycle) - 9:,} more)", *cycle[-3:]]
        problem = f"steps wait for each other in a cycle: {' -> '.join(shown)}"
        yield Mistake((*path, "steps", cycle[0]), problem, "Remove one of these mentions or `needs`")


@dataclass(frozen=True)
class _Place:
    mesh: Mesh
    step: Step
    name: str
    path: KeyPath
    visible: Visible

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
            fix = f"Remove it: only a {' or '.join(owners)} step takes that"
            yield place.mistake(key.partition(":")[0], f"is a {kinds[0]} step, but has `{key}`", fix)


def _references(place: _Place) -> Iterator[Mistake]:
    mesh, step, path = place.mesh, place.step, place.path
    yield from _check_name("role", step.role, mesh.roles, (*path, "role"))
    yield from _check_name("workflow", step.workflow, mesh.workflows, (*path, "workflow"))
    if step.undo:
        yield from _check_name("role", step.undo.role, mesh.roles, (*path, "undo", "role"))
    if isinstance(step.on_error, UseRole):
        yield from _check_name("role", step.on_error.role, mesh.roles, (*path, "on_error", "role"))
    for index, other in enumerate(step.needs):
        yield from _check_name("step", other, place.visible.steps, (*path, "needs", index))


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


def _expressions(place: _Place) -> Iterator[Mistake]:
    step, path, visible = place.step, place.path, place.visible
    yield from check_one_expression(step.when, (*path, "when"), visible, "{{ input.amount > 50 }}")
    yield from check_one_expression(step.for_each, (*path, "for_each"), visible, "{{ input.rows }}")
    if place.uses("for_each"):
        visible = visible.plus("item", "index")
    yield from check_template(step.input, (*path, "input"), visible)
    yield from check_template(step.value, (*path, "value"), visible)
    if isinstance(step.on_error, UseValue):
        yield from check_template(step.on_error.use, (*path, "on_error", "use"), visible.plus("error"))
    if step.undo:
        yield from check_template(step.undo.input, (*path, "undo", "input"), visible.plus("output"))


_STEP_RULES = (_kind, _references, _stated_input, _fan_out, _cached_undo, _expressions)
