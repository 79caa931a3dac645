"""These checks make sure that expressions compile, and mention only the names that will be defined for them."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

from rolemesh_protocol.errors import ExpressionError
from rolemesh_protocol.expressions import Template
from rolemesh_protocol.key_paths import KeyPath, Mistake, format_path, walk
from rolemesh_protocol.mesh.checks.common import PartialMesh
from rolemesh_protocol.mesh.model import Tool
from rolemesh_protocol.wording import choose, listing, suggestion

STEP_FIELDS = (
    *("output", "status", "confidence", "summary", "evidence", "errors", "stale"),
    *("handoff", "plan", "findings", "dissent", "outdated"),
)

_PER_ITEM = "It exists only in the work of a step with for_each, and not in its `when` or `for_each`"
_WHERE_DEFINED = {
    "item": _PER_ITEM,
    "index": _PER_ITEM,
    "board": "It exists only in a workflow that has a `board`",
    "event": "It exists only in triggers. The run gets the event as its input",
    "error": "It exists only in on_error.use",
    "output": "It exists only in undo.input and repeat.until. Elsewhere write steps.NAME.output",
    "round": "It exists only in the work of a step with `repeat`",
    "previous": "It exists only in the work of a step with `repeat`",
}


@dataclass(frozen=True)
class ExpressionScope:
    """A scope lists the variables, steps and blackboard keys that the expressions at one place can use."""

    names: tuple[str, ...]
    steps: Collection[str] = ()
    board: Collection[str] = ()

    def plus(self, *names: str) -> "ExpressionScope":
        return replace(self, names=(*self.names, *names))


def check_template(value: Any, path: KeyPath, scope: ExpressionScope) -> Iterator[Mistake]:
    """Check every expression anywhere inside the value."""
    for place, text in walk(value, path):
        if not isinstance(text, str):
            continue
        try:
            template = Template(text)
        except ExpressionError as error:
            quoted, _, cause = str(error).rpartition("`: ")
            problem, _, fix = cause.partition(". ")
            yield Mistake(place, f"{format_path(place)}, {quoted}`: {problem}", fix or "Rewrite it")
        else:
            yield from _check_mentions(template, place, scope)


def check_one_expression(value: Any, path: KeyPath, scope: ExpressionScope, example: str) -> Iterator[Mistake]:
    """Check a value that must give a boolean, number or list. Any text around its {{ }} would make it give text."""
    mistakes = list(check_template(value, path, scope))
    yield from mistakes
    if isinstance(value, str) and not mistakes and not Template(value).keeps_type:
        problem = "has text around its {{ }}, so it always gives text" if "{{" in value else "is plain text"
        yield Mistake(path, f"{format_path(path)} {problem}", f'Write exactly one expression, like "{example}"')


def check_approval(tool: Tool, path: KeyPath) -> Iterator[Mistake]:
    at = (*path, "approval", "when")
    yield from check_one_expression(tool.approval_rule.when, at, ExpressionScope(("args",)), "{{ args.amount > 50 }}")


def check_prompt_suffixes(partial: PartialMesh) -> Iterator[Mistake]:
    for name, role in partial.mesh.roles.items():
        yield from check_template(
            role.prompt_suffix, ("roles", name, "prompt_suffix"), ExpressionScope(("input", "metadata", "tenant"))
        )


def _check_mentions(template: Template, path: KeyPath, scope: ExpressionScope) -> Iterator[Mistake]:
    for name in sorted(template.names.difference(scope.names)):
        if name in scope.steps:
            fix = f"Did you mean steps.{name}.output?"
        elif "steps" in scope.names and name in _WHERE_DEFINED:
            fix = _WHERE_DEFINED[name]
        else:
            fix = suggestion(name, scope.names) or f"Expressions here see only {listing(scope.names)}"
        yield Mistake(path, f"{format_path(path)} uses {name!r}, which is not defined there", fix)
    if "board" in scope.names:
        for key in sorted(template.board_keys.difference(scope.board)):
            yield Mistake(path, f"{format_path(path)} mentions an unknown board key {key!r}", choose(key, scope.board))
    if "steps" not in scope.names:
        return
    for step in sorted(template.steps):
        if step not in scope.steps:
            yield Mistake(path, f"{format_path(path)} mentions an unknown step {step!r}", choose(step, scope.steps))
    for step, field in sorted(template.step_fields):
        if field not in STEP_FIELDS:
            fix = suggestion(field, STEP_FIELDS) or (
                f"Did you mean steps.{step}.output.{field}? A step has {listing(STEP_FIELDS)}"
            )
            yield Mistake(path, f"{format_path(path)} reads steps.{step}.{field}, which no step has", fix)
