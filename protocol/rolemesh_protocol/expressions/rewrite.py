"""This module checks a parsed template, and replaces its lookups, calls and loops with strict ones that count work.

The replacements are filters whose names begin with `$`, so no template can call them itself.
"""

from collections.abc import Callable
from typing import Any

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from rolemesh_protocol.errors import ExpressionError
from rolemesh_protocol.expressions import operators
from rolemesh_protocol.expressions.conditions import is_true
from rolemesh_protocol.expressions.cost import CALL, ITEM, spend
from rolemesh_protocol.expressions.filters import FILTERS, MAP_KEEPING_MISSING, TESTS
from rolemesh_protocol.expressions.lookup import follow, require_present
from rolemesh_protocol.expressions.values import measure
from rolemesh_protocol.wording import kind_of, listing, suggestion

_STATEMENTS = (
    nodes.Output,
    nodes.If,
    nodes.For,
    nodes.Assign,
    nodes.AssignBlock,
    nodes.With,
    nodes.FilterBlock,
)
_TEST_ARGUMENT = {"select": 0, "reject": 0, "selectattr": 1, "rejectattr": 1}


def _literal(value: Any) -> Any:
    measure(value)
    return value


def _condition(value: Any) -> Any:
    """Check that the value can be a condition.

    Return it unchanged, as `and` and `or` give back one of their operands.
    """
    is_true(value)
    return value


def _loop(items: Any, work_each: int) -> Any:
    if not isinstance(require_present(items), list | tuple | dict | str):
        raise TypeError(f"a for loop expected a list and got {kind_of(items)}")
    spend(CALL + work_each * len(items))
    return items


INTERNAL_FILTERS: dict[str, Callable[..., Any]] = {
    "$follow": follow,
    "$slice": operators.take_slice,
    "$method": operators.call_method,
    "$function": lambda name, /, *args, **kwargs: operators.FUNCTIONS[name](*map(require_present, args), **kwargs),
    "$add": operators.add_data,
    "$multiply": operators.multiply_data,
    "$compare": operators.compare,
    "$concat": lambda *parts: operators.join("", parts),
    "$condition": _condition,
    "$literal": _literal,
    "$loop": _loop,
    "$map": MAP_KEEPING_MISSING,
}


def _internal(name: str, first: nodes.Node, *args: nodes.Node) -> nodes.Filter:
    return nodes.Filter(first, name, list(args), [], None, None, lineno=1)


def _text_at(arguments: list[nodes.Expr], position: int) -> str | None:
    argument = arguments[position] if position < len(arguments) else None
    return argument.value if isinstance(argument, nodes.Const) and isinstance(argument.value, str) else None


def _has_quoted_text(node: nodes.Node) -> bool:
    """Whether this operand, or a term of this sum, is text in quotes."""
    if isinstance(node, nodes.Add):
        return _has_quoted_text(node.left) or _has_quoted_text(node.right)
    return isinstance(node, nodes.Const) and isinstance(node.value, str)


def _is_placeholder(node: nodes.Node) -> bool:
    """Whether this operand of `or` is text in quotes or null, which shows that `or` chooses a value."""
    is_null = node in (nodes.Const(None), nodes.Name("null", "load"))
    return is_null or _has_quoted_text(node)


def _require(kind: str, name: str | None, known: Any) -> None:
    if name is not None and name not in known:
        advice = suggestion(name, known) or f"Choose from {listing(sorted(known), most=60)}"
        raise ExpressionError(f"there is no {kind} {name!r}. {advice}")


class Rewrite(NodeTransformer):
    """This transformer rewrites one template's syntax tree, and collects the steps and blackboard keys it mentions."""

    def __init__(self) -> None:
        self.steps: set[str] = set()
        self.step_fields: set[tuple[str, str]] = set()
        self.board_keys: set[str] = set()
        self.whole_board = False
        self.own_names: set[str] = set()
        """Variables that the template sets before it reads them."""
        self._read: set[str] = set()

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        if isinstance(node, nodes.Stmt) and not isinstance(node, _STATEMENTS):
            raise ExpressionError("the only statements are if, for, set, with and filter")
        return super().generic_visit(node)

    def visit_Name(self, node: nodes.Name) -> nodes.Node:
        if node.name == "steps":
            raise ExpressionError(
                "`steps` must be followed by a step's name, so that dependencies are known. "
                "Write it like steps.NAME.output"
            )
        if node.ctx == "load":
            if node.name == "null":
                return nodes.Const(None)
            self._read.add(node.name)
            self.whole_board |= node.name == "board"
        return node

    def visit_Assign(self, node: nodes.Assign | nodes.AssignBlock) -> nodes.Node:
        self.generic_visit(node)
        targets = [node.target, *node.target.find_all(nodes.Name)]
        self.own_names |= {each.name for each in targets if isinstance(each, nodes.Name)} - self._read
        return node

    visit_AssignBlock = visit_Assign

    def visit_Getitem(self, node: nodes.Getitem | nodes.Getattr) -> nodes.Node:
        if isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice):
            ends = [end or nodes.Const(None) for end in (node.arg.start, node.arg.stop, node.arg.step)]
            return _internal("$slice", self.visit(node.node), *map(self.visit, ends))
        root: nodes.Node = node
        keys: list[nodes.Expr] = []
        while isinstance(root, nodes.Getattr) or (
            isinstance(root, nodes.Getitem) and not isinstance(root.arg, nodes.Slice)
        ):
            keys.insert(0, nodes.Const(root.attr) if isinstance(root, nodes.Getattr) else self.visit(root.arg))
            root = root.node
        label = root.name if isinstance(root, nodes.Name) else "(...)"
        if label == "steps" and (step := _text_at(keys, 0)) is not None:
            self.steps.add(step)
            if (field := _text_at(keys, 1)) is not None:
                self.step_fields.add((step, field))
        elif label == "board" and (key := _text_at(keys, 0)) is not None:
            self.board_keys.add(key)
            self._read.add(label)
        else:
            root = self.visit(root)
        return _internal("$follow", root, nodes.Const(label), *keys)

    visit_Getattr = visit_Getitem

    def visit_Call(self, node: nodes.Call) -> nodes.Node:
        callee = node.node
        if isinstance(callee, nodes.Getattr):
            _require("method", callee.attr, operators.METHOD_NAMES)
            call = _internal("$method", callee.node, nodes.Const(callee.attr), *node.args)
        elif isinstance(callee, nodes.Name):
            if callee.name in FILTERS or callee.name == "len":
                name = "length" if callee.name == "len" else callee.name
                raise ExpressionError(f"there is no function {callee.name!r}. Write it like `value | {name}`")
            _require("function", callee.name, operators.FUNCTIONS)
            call = _internal("$function", nodes.Const(callee.name), *node.args)
        else:
            raise ExpressionError("only functions and methods can be called")
        call.kwargs, call.dyn_args, call.dyn_kwargs = node.kwargs, node.dyn_args, node.dyn_kwargs  # type: ignore[assignment]
        return self.generic_visit(call)

    def visit_Filter(self, node: nodes.Filter) -> nodes.Node:
        _require("filter", node.name, FILTERS)
        if node.name == "map":
            _require("filter", _text_at(node.args, 0), FILTERS)
        elif node.name in _TEST_ARGUMENT:
            _require("test", _text_at(node.args, _TEST_ARGUMENT[node.name]), TESTS)
            if len(node.args) == _TEST_ARGUMENT[node.name] and node.dyn_args is None:
                node.args.append(nodes.Const("$true"))
        self.generic_visit(node)
        expects_missing = _text_at(node.args, 0) in ("default", "d", "defined", "undefined")
        if expects_missing and isinstance(node.node, nodes.Filter) and node.node.name == "map":
            node.node.name = "$map"
        return node

    def visit_Test(self, node: nodes.Test) -> nodes.Node:
        node.name = "none" if node.name == "null" else node.name
        _require("test", node.name, TESTS)
        return self.generic_visit(node)

    def visit_Compare(self, node: nodes.Compare) -> nodes.Node:
        self.generic_visit(node)
        if len(node.ops) > 2:
            raise ExpressionError("a comparison can have three sides at most. Join more with `and`")
        lefts = [node.expr, node.ops[0].expr]
        tests = [
            _internal("$compare", nodes.Const(each.op), left, each.expr)
            for left, each in zip(lefts, node.ops, strict=False)
        ]
        return tests[0] if len(tests) == 1 else nodes.And(*tests, lineno=1)

    def visit_If(self, node: nodes.If | nodes.CondExpr) -> nodes.Node:
        # `{% if reply %}They said {{ reply }}{% endif %}` asks whether there is a reply, and "no" is one.
        branch = node.body if isinstance(node, nodes.If) else [node.expr1]
        uses_value = any(node.test in (part, *part.find_all(type(node.test))) for part in branch)
        self.generic_visit(node)
        if not uses_value:
            node.test = _internal("$condition", node.test)
        return node

    visit_CondExpr = visit_If

    def visit_Not(self, node: nodes.Not) -> nodes.Node:
        node.node = _internal("$condition", self.visit(node.node))
        return node

    def visit_And(self, node: nodes.And | nodes.Or) -> nodes.Node:
        self.generic_visit(node)
        node.left = _internal("$condition", node.left)
        return node

    def visit_Or(self, node: nodes.Or) -> nodes.Node:
        # In `answer or 'not given'`, the answer "no" is kept as text, which misleads nobody.
        if not _is_placeholder(node.right):
            return self.visit_And(node)
        link = node
        while isinstance(link.left, nodes.Or):
            link.right = self.visit(link.right)
            link = link.left
        self.generic_visit(link)
        return node

    def visit_Add(self, node: nodes.Add | nodes.Mul) -> nodes.Node:
        if _has_quoted_text(node.left) or _has_quoted_text(node.right):
            return self.generic_visit(node)
        name = "$add" if isinstance(node, nodes.Add) else "$multiply"
        return _internal(name, self.visit(node.left), self.visit(node.right))

    visit_Mul = visit_Add

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        return _internal("$concat", *map(self.visit, node.nodes))

    def visit_List(self, node: nodes.List | nodes.Dict | nodes.Tuple) -> nodes.Node:
        self.generic_visit(node)
        return node if isinstance(node, nodes.Tuple) and node.ctx != "load" else _internal("$literal", node)

    visit_Dict = visit_Tuple = visit_List

    def visit_For(self, node: nodes.For) -> nodes.Node:
        if node.recursive:
            raise ExpressionError("a for loop cannot be recursive")
        work_each = sum(
            ITEM + (len(each.data) // 8 if isinstance(each, nodes.TemplateData) else 0)
            for each in node.find_all(nodes.Node)
        )
        self.generic_visit(node)
        if node.test is not None:
            node.test = _internal("$condition", node.test)
        node.iter = _internal("$loop", node.iter, nodes.Const(work_each))
        return node
