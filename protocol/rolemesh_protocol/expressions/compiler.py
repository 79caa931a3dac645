"""This module compiles one string with Jinja, and turns every failure into ExpressionError or TooLarge."""

from typing import Any

from jinja2 import StrictUndefined, TemplateSyntaxError, meta, nodes, pass_context
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment

from rolemesh_protocol.errors import ExpressionError, TooLarge
from rolemesh_protocol.expressions import operators
from rolemesh_protocol.expressions.conditions import is_true
from rolemesh_protocol.expressions.cost import ITEM, MAX_WORK, allocate, spend, work_left
from rolemesh_protocol.expressions.expression import Expression, Scope, locate
from rolemesh_protocol.expressions.filters import FILTERS, TESTS
from rolemesh_protocol.expressions.lookup import follow, require_present
from rolemesh_protocol.expressions.rewrite import INTERNAL_FILTERS, Rewrite
from rolemesh_protocol.expressions.values import as_json_value, as_text
from rolemesh_protocol.wording import shorten

_RESULT = "_result"
_OPERATORS = {
    "+": operators.add,
    "*": operators.multiply,
    "**": operators.power,
    "%": operators.modulo,
    "//": operators.floor_divide,
}


@pass_context  # This also stops Jinja from evaluating constants while it compiles.
def _print(context: Context, value: Any) -> str:
    text = as_text(value)
    allocate(len(text))
    return text


class _Environment(SandboxedEnvironment):
    intercepted_binops = frozenset(_OPERATORS)

    def __init__(self) -> None:
        super().__init__(undefined=StrictUndefined, finalize=_print, keep_trailing_newline=True, optimized=False)
        self.globals = {}
        self.filters = FILTERS | INTERNAL_FILTERS
        self.tests = {**TESTS, "$true": is_true}

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        return _OPERATORS[operator](require_present(left), require_present(right))

    def getitem(self, obj: Any, argument: Any) -> Any:
        """Look up the `attribute` argument of a filter in one item."""
        spend(ITEM)
        return follow(obj, "(an item)", argument)


_ENVIRONMENT = _Environment()


def compile_jinja(source: str) -> Expression:
    quoted = locate(source)
    rewrite = Rewrite()
    try:
        tree = _ENVIRONMENT.parse(source)
        only = _only_expression(tree)
        finish = require_present if only is not None and _selects_data(only) else as_json_value
        if only is not None:
            tree.body = [nodes.Assign(nodes.Name(_RESULT, "store"), only, lineno=1)]
        tree = rewrite.visit(tree).set_environment(_ENVIRONMENT)
        names = meta.find_undeclared_variables(tree) - rewrite.own_names
        template = _ENVIRONMENT.from_string(tree)
    except (TemplateSyntaxError, ExpressionError) as error:
        raise ExpressionError(f"{quoted}: {_advise(error, source)}") from None
    except (RecursionError, SyntaxError, MemoryError, ValueError):
        raise ExpressionError(f"{quoted}: it is too deeply nested or too long, or repeats an argument") from None

    def render(scope: Scope) -> Any:
        token = work_left.set([MAX_WORK])
        try:
            context = template.new_context(scope, shared=True)  # type: ignore[arg-type]
            if only is None:
                return operators.join("", template.root_render_func(context))
            list(template.root_render_func(context))
            return finish(context.vars[_RESULT])
        except TooLarge as error:
            raise TooLarge(f"{quoted}: {error}") from None
        except Exception as error:  # noqa: BLE001 - Depending on the data, a filter can raise any exception.
            raise ExpressionError(f"{quoted}: {shorten(str(error) or type(error).__name__, 1200)}") from None
        finally:
            work_left.reset(token)

    return Expression(
        render,
        keeps_type=only is not None,
        names=frozenset(names),
        steps=frozenset(rewrite.steps),
        step_fields=frozenset(rewrite.step_fields),
        board_keys=frozenset(rewrite.board_keys if "board" in names else ()),
        whole_board=rewrite.whole_board and "board" in names,
    )


def _advise(error: TemplateSyntaxError | ExpressionError, source: str) -> str:
    if isinstance(error, ExpressionError):
        return str(error)
    message = (error.message or "").rstrip(".")
    message = message.replace("'end of print statement'", "'}}'").replace("'end of statement block'", "'%}'")
    for foreign, ours in (("&&", "and"), ("||", "or"), ("===", "=="), ("??", "| default(...)")):
        if foreign in source:
            return f"{message}. Write `{ours}` for `{foreign}`"
    return f"{message}. Correct it, or put text that is not an expression in {{% raw %}}...{{% endraw %}}"


def _only_expression(tree: nodes.Template) -> nodes.Expr | None:
    """Return the template's expression, if it has exactly one and only whitespace around it."""
    if len(tree.body) != 1 or not isinstance(tree.body[0], nodes.Output):
        return None
    parts = [part for part in tree.body[0].nodes if not (isinstance(part, nodes.TemplateData) and part.data.isspace())]
    return parts[0] if len(parts) == 1 and not isinstance(parts[0], nodes.TemplateData) else None


def _selects_data(node: nodes.Node | None) -> bool:
    """Tell whether the result can only be a constant or a part of the scope, and so is plain JSON already."""
    if isinstance(node, nodes.Getattr | nodes.Getitem):
        return _selects_data(node.node)
    if isinstance(node, nodes.Filter) and node.name in ("default", "d"):
        plain_call = not (node.kwargs or node.dyn_args or node.dyn_kwargs)
        return plain_call and all(map(_selects_data, [node.node, *node.args]))
    if isinstance(node, nodes.List | nodes.Dict):
        return not node.items
    return isinstance(node, nodes.Const) or (isinstance(node, nodes.Name) and node.name != "self")
