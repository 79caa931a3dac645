"""Operators, functions and methods, each of which accounts for its cost before it runs."""

import math
import operator
import re
import string
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jinja2.runtime import LoopContext
from jinja2.utils import Namespace

from rolemesh_protocol.expressions.lookup import follow, present
from rolemesh_protocol.expressions.meter import CALL, ITEM, allocate, check_bits, check_size, spend
from rolemesh_protocol.expressions.values import as_text, weigh
from rolemesh_protocol.wording import kind_of, suggestion


def add(left: Any, right: Any) -> Any:
    if isinstance(left, str | list | tuple) and isinstance(right, str | list | tuple):
        allocate(len(left) + len(right))
    return left + right


def multiply(left: Any, right: Any) -> Any:
    for repeated, times in ((left, right), (right, left)):
        if isinstance(repeated, str | list | tuple) and isinstance(times, int):
            allocate(weigh(repeated) * times)
    if isinstance(left, int) and isinstance(right, int):
        check_bits(left.bit_length() + right.bit_length() - 1)
        spend(left.bit_length() * right.bit_length() >> 16)
    return left * right


def power(base: Any, exponent: Any) -> Any:
    if isinstance(base, int) and isinstance(exponent, int) and abs(base) > 1 and exponent > 0:
        bits = math.log2(abs(base)) * min(exponent, 10**9)
        check_bits(bits)
        spend(int(bits) // 8)
    return base**exponent


def modulo(left: Any, right: Any) -> Any:
    if not isinstance(left, str):
        return left % right
    fields = re.findall(r"%(?:\(([^()]*)\))?([-+ #\d.*]*)(.?)", left)
    spend(CALL * len(fields))
    if any("*" in flags or kind == "(" for _, flags, kind in fields):
        raise ValueError("write each width of a format as a number, and each key without brackets")
    if isinstance(right, dict) and any(key for key, _, _ in fields):
        right = {key: _printable(follow(right, "the arguments", key)) for key, _, _ in fields if key}
        values = [right[key] for key, _, _ in fields if key]
    else:
        values = [_printable(each) for each in (right if isinstance(right, tuple) else [right])]
        right = tuple(values)
    allocate(len(left) + weigh(values) + sum(_widths(flags) for _, flags, _ in fields))
    return left % right


def _printable(value: Any) -> Any:
    return value if type(value) in (int, float) else as_text(value)


def _widths(spec: str) -> int:
    return sum(map(int, re.findall(r"\d+", spec)))


def compare(name: str, left: Any, right: Any) -> Any:
    present(left)
    present(right)
    if name in ("in", "notin"):
        if isinstance(right, str):
            spend(len(right) // 64)
        elif isinstance(right, list | tuple):
            spend(len(right) * (1 + weigh(left) // 64) // 4)
        return (left in right) == (name == "in")
    if isinstance(left, str | list | tuple | dict) and type(left) is type(right):
        spend(weigh(min(left, right, key=len)) // 64)
    return getattr(operator, {"lteq": "le", "gteq": "ge"}.get(name, name))(left, right)


def cut(value: Any, start: Any, stop: Any, step: Any) -> Any:
    if not isinstance(present(value), str | list | tuple):
        raise TypeError(f"only a list or text can be sliced, not {kind_of(value)}")
    part = value[present(start) : present(stop) : present(step)]
    allocate(len(part))
    return part


def join(separator: str, items: Iterable[Any]) -> str:
    parts, size = [], -len(separator)
    for item in items:
        parts.append(as_text(item))
        size += len(parts[-1]) + len(separator)
        check_size(size)
    allocate(size)
    spend(ITEM * len(parts))
    return separator.join(parts)


def replace(text: str, old: str, new: str, count: int = -1) -> str:
    found = text.count(old)
    allocate(len(text) + (found if count < 0 else min(found, count)) * (len(new) - len(old)))
    return text.replace(old, new, count)


class _Formatter(string.Formatter):
    """str.format with no way to reach attributes."""

    size = 0

    def get_field(self, field_name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        keys = [int(key) if key.isdigit() else key for key in re.findall(r"[^.\[\]]+", field_name)]
        arguments = args if isinstance(keys[0], int) else kwargs
        return _printable(present(follow(arguments, "the arguments", *keys))), keys[0]

    def format_field(self, value: Any, format_spec: str) -> str:
        size = weigh(value) + _widths(format_spec)
        self.size += size
        check_size(self.size)
        spend(4 * CALL + size // 8)
        return format(value, format_spec)


def _padding(name: str) -> Callable[..., Any]:
    def pad(text: str, width: int, *fill: str) -> Any:
        allocate(width)
        return getattr(text, name)(width, *fill)

    return pad


def _count(items: list[Any], wanted: Any) -> int:
    compare("in", wanted, items)
    return items.count(wanted)


def _index(items: list[Any], wanted: Any) -> int:
    if not compare("in", wanted, items):
        raise ValueError("index() did not find the value in the list")
    return items.index(wanted)


_PLAIN_TEXT_METHODS = (
    *("lower", "upper", "casefold", "capitalize", "title", "swapcase", "strip", "lstrip", "rstrip"),
    *("startswith", "endswith", "removeprefix", "removesuffix", "count", "find", "rfind", "index", "rindex"),
    *("split", "rsplit", "splitlines", "partition", "rpartition", "isalnum", "isalpha", "isascii"),
    *("isdecimal", "isdigit", "isnumeric", "islower", "isupper", "isspace", "istitle"),
)
_METHODS: dict[type, dict[str, Callable[..., Any]]] = {
    str: {
        **{name: getattr(str, name) for name in _PLAIN_TEXT_METHODS},
        **{name: _padding(name) for name in ("center", "ljust", "rjust", "zfill")},
        "join": join,
        "replace": replace,
        "format": lambda text, /, *args, **kwargs: _Formatter().vformat(text, args, kwargs),
    },
    dict: {
        "get": dict.get,
        "keys": list,
        "values": lambda data: list(data.values()),
        "items": lambda data: list(data.items()),
    },
    list: {"count": _count, "index": _index},
    LoopContext: {"cycle": LoopContext.cycle, "changed": LoopContext.changed},
}
METHOD_NAMES = frozenset(name for methods in _METHODS.values() for name in methods)


def call_method(holder: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    for each in (holder, *args, *kwargs.values()):
        present(each)
    methods = next((methods for kind, methods in _METHODS.items() if isinstance(holder, kind)), {})
    if name not in methods:
        raise TypeError(f"{kind_of(holder)} has no method {name}(). {suggestion(name, methods)}".strip(". "))
    spend(CALL + (len(holder) // 8 if isinstance(holder, str) else 0))
    result = methods[name](holder, *args, **kwargs)
    if name != "get" and isinstance(result, list):
        spend(ITEM * len(result))
    return result


def _range(*args: int) -> list[int]:
    numbers = range(*args)
    spend(ITEM * len(numbers[: 10**9]))
    return list(numbers)


def _dict(*args: Any, **kwargs: Any) -> dict[str, Any]:
    weigh([args, kwargs])
    return dict(*args, **kwargs)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "range": _range,
    "dict": _dict,
    "namespace": lambda *args, **kwargs: Namespace(_dict(*args, **kwargs)),
}
