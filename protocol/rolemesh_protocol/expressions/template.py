"""A template is a JSON value whose strings may hold expressions."""

from functools import lru_cache
from typing import Any

from rolemesh_protocol.errors import ExpressionError
from rolemesh_protocol.expressions.conditions import is_true
from rolemesh_protocol.expressions.expression import Expression, Render, Scope, locate
from rolemesh_protocol.expressions.paths import compile_path


class Template:
    """A template is compiled once and rendered many times. A result may share parts with the scope or the source."""

    __slots__ = ("_render", "board_keys", "keeps_type", "names", "source", "step_fields", "steps", "whole_board")

    def __init__(self, source: Any) -> None:
        """Raises ExpressionError for an expression that no data could make right."""
        found: list[Expression] = []
        self._render = _compile(source, found)
        self.source = source
        self.keeps_type = isinstance(source, str) and bool(found) and found[0].keeps_type
        """Whether the source is exactly one {{ }}."""
        self.names = frozenset(name for each in found for name in each.names)
        """The variables that it reads from the scope."""
        self.steps = frozenset(step for each in found for step in each.steps)
        """The steps that it mentions."""
        self.step_fields = frozenset(pair for each in found for pair in each.step_fields)
        """Each (step, field) that it mentions."""
        self.board_keys = frozenset(key for each in found for key in each.board_keys)
        """The blackboard's keys that it mentions."""
        self.whole_board = any(each.whole_board for each in found)
        """Whether it uses `board` without naming a key, and so may read any."""

    def render(self, scope: Scope) -> Any:
        """Return a plain JSON value. Raises ExpressionError or TooLarge, and nothing else."""
        return self._render(scope)

    def test(self, scope: Scope) -> bool:
        """Whether the condition holds. Raises as `render` does, and also for text such as "FALSE"."""
        value = self._render(scope)
        try:
            return is_true(value)
        except ExpressionError as error:
            raise ExpressionError(f"{locate(self.source)}: {error}") from None


def _compile(source: Any, found: list[Expression]) -> Render:
    before = len(found)
    if isinstance(source, str):
        if "{{" in source or "{%" in source or ("{#" in source and "#}" in source):
            found.append(_expression(source))
            return found[-1].render
    elif isinstance(source, dict):
        fields = [(key, _compile(value, found)) for key, value in source.items()]
        if len(found) > before:
            return lambda scope: {key: render(scope) for key, render in fields}
    elif isinstance(source, list):
        items = [_compile(value, found) for value in source]
        if len(found) > before:
            return lambda scope: [render(scope) for render in items]
    return lambda scope: source


@lru_cache(maxsize=4096)
def _expression(source: str) -> Expression:
    return compile_path(source, on_miss=lambda scope: _jinja(source).render(scope)) or _jinja(source)


@lru_cache(maxsize=4096)
def _jinja(source: str) -> Expression:
    # A mesh that has only plain paths never pays for importing Jinja.
    from rolemesh_protocol.expressions.compiler import compile_jinja

    return compile_jinja(source)
