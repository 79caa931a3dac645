"""This module wraps Jinja's filters and tests, so that they fail on missing values and account for their cost."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

from jinja2 import Environment, is_undefined, pass_context
from jinja2 import filters as jinja
from jinja2 import tests as jinja_tests
from jinja2.runtime import Context
from markupsafe import Markup

from rolemesh_protocol.expressions import operators
from rolemesh_protocol.expressions.cost import CALL, ITEM, allocate, check_bits, spend, spend_on_hashing
from rolemesh_protocol.expressions.lookup import require_present
from rolemesh_protocol.expressions.merge import merge
from rolemesh_protocol.expressions.numbers import check_text_order, round_number, to_float, to_int
from rolemesh_protocol.expressions.values import as_json, as_text, measure
from rolemesh_protocol.wording import kind_of

Function = Callable[..., Any]


def _center(value: str, width: int = 80) -> str:
    allocate(width)
    return value.center(width)


def _indent(value: str, width: int | str = 4, first: bool = False, blank: bool = False) -> str:
    allocate(len(value) + (len(value.splitlines()) + 1) * (len(width) if isinstance(width, str) else width))
    return jinja.do_indent(value, width, first, blank)


def _replace(value: str, old: Any, new: Any, count: int | None = None) -> str:
    return operators.replace(value, as_text(old), as_text(new), -1 if count is None else count)


def _trim(value: str, chars: str | None = None) -> Any:
    return operators.call_method(value, "strip", chars)


def _batch(value: Any, linecount: int, fill_with: Any = None) -> Any:
    if fill_with is not None:
        allocate((measure(fill_with) + 2) * linecount)
    return jinja.do_batch(value, linecount, fill_with)


def _slice(value: Any, slices: int, fill_with: Any = None) -> Any:
    spend(CALL * max(slices, 0))
    return jinja.sync_do_slice(value, slices, fill_with)


def _attributes(environment: Environment, value: Any, attribute: Any) -> list[Any]:
    return [require_present(item) for item in map(jinja.make_attrgetter(environment, attribute), value)]


def _join(environment: Environment, value: Any, d: Any = "", attribute: Any = None) -> str:
    return operators.join(as_text(d), _attributes(environment, value, attribute))


def _sum(environment: Environment, value: Any, attribute: Any = None, start: Any = 0) -> Any:
    items = _attributes(environment, value, attribute)
    if isinstance(start, list | tuple):  # This flattens lists, which sum() would do in quadratic time.
        if not all(isinstance(item, list | tuple) for item in items):
            raise TypeError("sum(start=[]) can only add lists")
        spend(sum(map(len, items)))
        return list(chain(start, *items))
    return sum(items, start)


def _comparing(name: str) -> Function:
    """Wrap a filter that compares items, or one attribute of each. Its cost grows with the size of what it compares."""
    function = jinja.FILTERS[name]
    position = {"groupby": 0, "sort": 2}.get(name, 1)

    def apply(environment: Environment, value: Any, /, *args: Any, **kwargs: Any) -> Any:
        attribute = args[position] if len(args) > position else kwargs.get("attribute")
        spend(ITEM * len(value))
        for each in attribute.split(",") if name == "sort" and isinstance(attribute, str) else [attribute]:
            keys = [key for key in map(jinja.make_attrgetter(environment, each), value) if not is_undefined(key)]
            spend(measure(keys) // 8)
            if name == "unique":
                spend_on_hashing(keys)
            elif name == "groupby":
                spend(4 * CALL * len(keys))
            else:
                check_text_order(keys)
        return function(environment, value, *args, **kwargs)

    return apply


def _dictsort(value: Any, case_sensitive: bool = False, by: Any = "key", reverse: bool = False) -> Any:
    keys = list(value.values() if by == "value" else value)
    spend(measure(keys) // 8)
    if by == "value":
        check_text_order(keys)
    return jinja.do_dictsort(value, case_sensitive, by, reverse)


def _wordwrap(
    environment: Environment,
    value: str,
    width: int = 79,
    break_long_words: bool = True,
    wrapstring: str | None = None,
    break_on_hyphens: bool = True,
) -> str:
    longest = max(map(len, value.split()), default=0)
    spend(ITEM * len(value) + longest**2 // max(width, 1) // 256)
    lines = jinja.do_wordwrap(environment, value, width, break_long_words, "\n", break_on_hyphens)
    return lines if wrapstring is None else operators.replace(lines, "\n", wrapstring)


def _striptags(value: str) -> str:
    spend(len(value) * (1 + value.count("<") // 256))
    return jinja.do_striptags(value)


def _format(value: str, /, *args: Any, **kwargs: Any) -> Any:
    if args and kwargs:
        raise TypeError("format takes arguments either by position or by name")
    return operators.modulo(value, kwargs or args)


def _urlencode(value: Any) -> str:
    spend(measure(value))
    if isinstance(value, dict | list):
        pairs = value.items() if isinstance(value, dict) else value
        return jinja.do_urlencode([(as_text(key), as_text(item)) for key, item in pairs])
    return jinja.do_urlencode(as_text(value))


# Each of the next five functions prepares the input of one group of filters, and charges for reading it.
def _as_is(value: Any) -> Any:
    return value


def _number(value: Any) -> Any:
    spend(len(value) // 8 if isinstance(value, str) else 0)
    return value


def _text(value: Any) -> str:
    text = as_text(value)
    spend(len(text) // 8)
    return text


def _words(value: Any) -> str:
    text = as_text(value)
    spend(2 * len(text))
    return text


def _items(value: Any) -> Any:
    if not isinstance(value, list | tuple | dict | str):
        raise TypeError(f"a filter expected a list and got {kind_of(value)}")
    spend(2 * ITEM * len(value))
    return value


_FILTERS_BY_INPUT: dict[Function, str] = {
    _as_is: "count first last length merge tojson urlencode",
    _number: "abs filesizeformat float int round",
    _text: "capitalize center e escape forceescape format indent lower replace safe string trim truncate upper",
    _words: "striptags title wordcount wordwrap",
    _items: "batch dictsort groupby items join list map max min reject rejectattr reverse select selectattr "
    "slice sort sum unique",
}
_REPLACEMENTS: dict[str, Function] = {
    "batch": _batch,
    "center": _center,
    "format": _format,
    "indent": _indent,
    "join": _join,
    "list": list,
    "merge": merge,
    "replace": _replace,
    "round": round_number,
    "float": to_float,
    "int": to_int,
    "trim": _trim,
    **{name: _comparing(name) for name in ("groupby", "max", "min", "sort", "unique")},
    "dictsort": _dictsort,
    "slice": _slice,
    "striptags": _striptags,
    "sum": _sum,
    "tojson": as_json,
    "urlencode": _urlencode,
    "wordwrap": _wordwrap,
}
# Jinja passes these filters the environment or the context as their first argument.
_TAKE_ENVIRONMENT = {
    *("first", "groupby", "join", "last", "max", "min", "sort", "sum", "truncate", "unique", "wordwrap")
}
_TAKE_CONTEXT = {"map", "reject", "rejectattr", "select", "selectattr"}


def _filter(name: str, prepare: Function, *, keep_missing: bool = False) -> Function:
    function = _REPLACEMENTS.get(name) or jinja.FILTERS[name]

    @pass_context
    def apply(context: Context, value: Any, /, *args: Any, **kwargs: Any) -> Any:
        spend(CALL)
        for each in (value, *args, *kwargs.values()):
            require_present(each)
        args = (prepare(value), *args)
        if name in _TAKE_CONTEXT:
            args = (context, *args)
        elif name in _TAKE_ENVIRONMENT:
            args = (context.environment, *args)
        result = function(*args, **kwargs)
        if isinstance(result, Iterator):
            return list(result if keep_missing else map(require_present, result))
        if type(result) is int:
            check_bits(result.bit_length())
        return str(result) if isinstance(result, Markup) else result

    return apply


def _test(function: Function) -> Function:
    @pass_context
    def apply(context: Context, /, *args: Any, **kwargs: Any) -> Any:
        spend(CALL)
        return function(*map(require_present, args), **kwargs)

    return apply


def _is_boolean(boolean: bool, value: Any) -> bool:
    operators.check_lookalike(value, boolean)
    return value is boolean


FILTERS: dict[str, Function] = {
    **{name: _filter(name, read) for read, names in _FILTERS_BY_INPUT.items() for name in names.split()},
    "default": jinja.do_default,
    "d": jinja.do_default,
}
MAP_KEEPING_MISSING = _filter("map", _items, keep_missing=True)

_COMPARISONS = {
    "in": "in",
    "eq": "eq == equalto",
    "ne": "ne !=",
    "gt": "gt > greaterthan",
    "ge": "ge >=",
    "lt": "lt < lessthan",
    "le": "le <=",
}
_TYPE_TESTS = "none boolean integer float string mapping number sequence iterable"
TESTS: dict[str, Function] = {
    **{name: _test(getattr(jinja_tests, f"test_{name}")) for name in _TYPE_TESTS.split()},
    **{
        alias: _test(partial(operators.compare, name))
        for name, aliases in _COMPARISONS.items()
        for alias in aliases.split()
    },
    "true": _test(partial(_is_boolean, True)),
    "false": _test(partial(_is_boolean, False)),
    "defined": jinja_tests.test_defined,
    "undefined": jinja_tests.test_undefined,
    "divisibleby": _test(lambda value, num: operators.modulo(value, num) == 0),
    "even": _test(lambda value: operators.modulo(value, 2) == 0),
    "odd": _test(lambda value: operators.modulo(value, 2) == 1),
    "lower": _test(lambda value: _text(value).islower()),
    "upper": _test(lambda value: _text(value).isupper()),
    # Jinja's `sameas` compares identity, which is not deterministic, so this one compares type and value.
    "sameas": _test(lambda value, other: type(value) is type(other) and operators.compare("eq", value, other)),
}
