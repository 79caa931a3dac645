"""These are the operators, functions and methods of expressions. Each accounts for its cost before it runs."""

import math
import operator
import re
import string
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jinja2.runtime import LoopContext
from jinja2.utils import Namespace

from rolemesh_protocol.expressions.conditions import read_as_boolean
from rolemesh_protocol.expressions.cost import CALL, ITEM, allocate, check_bits, check_size, spend, spend_on_hashing
from rolemesh_protocol.expressions.lookup import follow, key_in, require_present
from rolemesh_protocol.expressions.numbers import check_text_order, read_as_number, refuse_text
from rolemesh_protocol.expressions.values import as_text, measure
from rolemesh_protocol.wording import kind_of, suggestion


def add(left: Any, right: Any) -> Any:
    if isinstance(left, str | list | tuple) and isinstance(right, str | list | tuple):
        allocate(len(left) + len(right))
    return left + right


def multiply(left: Any, right: Any) -> Any:
    for repeated, times in ((left, right), (right, left)):
        if isinstance(repeated, str | list | tuple) and isinstance(times, int):
            allocate(measure(repeated) * times)
    if isinstance(left, int) and isinstance(right, int):
        check_bits(left.bit_length() + right.bit_length() - 1)
        spend(left.bit_length() * right.bit_length() >> 16)
    return left * right


def add_data(left: Any, right: Any) -> Any:
    """Evaluate a `+` that has no quoted text as an operand. Nothing shows that joining is meant, so "1" + "2" fails."""
    if isinstance(left, str) and read_as_number(left) is not None and read_as_number(right) is not None:
        refuse_text(left, f"`+` would join it to {right!r}, which `~` is for")
    return add(require_present(left), require_present(right))


def multiply_data(left: Any, right: Any) -> Any:
    """Evaluate a `*` that has no quoted text as an operand. Nothing shows that repeating is meant, so "2" * 3 fails."""
    for each in (left, right):
        if isinstance(each, str) and read_as_number(each) is not None:
            refuse_text(each, "`*` would repeat it")
    return multiply(require_present(left), require_present(right))


def floor_divide(left: Any, right: Any) -> Any:
    _spend_on_division(left, right)
    return left // right


def _spend_on_division(left: Any, right: Any) -> None:
    if isinstance(left, int) and isinstance(right, int):
        spend(left.bit_length() * (right.bit_length() + 256) >> 15)


def power(base: Any, exponent: Any) -> Any:
    if isinstance(base, int) and isinstance(exponent, int) and abs(base) > 1 and exponent > 0:
        bits = math.log2(abs(base)) * min(exponent, 10**9)
        check_bits(bits)
        spend(int(bits) // 8)
    return base**exponent


def modulo(left: Any, right: Any) -> Any:
    if not isinstance(left, str):
        _spend_on_division(left, right)
        return left % right
    spend(CALL * left.count("%") + len(left) // 8)
    fields = re.findall(r"%(?:\(([^()]*)\))?([-+ #\d.*]*)(.?)", left)
    if any("*" in flags or kind == "(" for _, flags, kind in fields):
        raise ValueError("write each width of a format as a number, and each key without brackets")
    if isinstance(right, dict) and any(key for key, _, _ in fields):
        right = {key: _printable(follow(right, "the arguments", key)) for key, _, _ in fields if key}
        values = [right[key] for key, _, _ in fields if key]
    else:
        values = [_printable(each) for each in (right if isinstance(right, tuple) else [right])]
        right = tuple(values)
    allocate(len(left) + measure(values) + sum(_widths(flags) for _, flags, _ in fields))
    return left % right


def _printable(value: Any) -> Any:
    return value if type(value) in (int, float) else as_text(value)


def _widths(spec: str) -> int:
    return sum(map(int, re.findall(r"\d+", spec)))


def compare(name: str, left: Any, right: Any) -> Any:
    require_present(left)
    require_present(right)
    if name in ("in", "notin"):
        return _contains(right, left) == (name == "in")
    if isinstance(left, str | list | tuple | dict) and type(left) is type(right):
        spend(measure(min(left, right, key=len)) // 64)
        if isinstance(left, str) and name not in ("eq", "ne"):
            check_text_order([left, right])
    elif isinstance(left, str):
        check_lookalike(left, right)
    elif isinstance(right, str):
        check_lookalike(right, left)
    return getattr(operator, {"lteq": "le", "gteq": "ge"}.get(name, name))(left, right)


def check_lookalike(text: Any, other: Any) -> None:
    """Raise if text is compared with the value that it spells, as "5" with 5 or "TRUE" with true."""
    if isinstance(other, bool):
        if read_as_boolean(text) is other:
            refuse_text(text, f"it never equals {kind_of(other)}", "compare it with text")
    elif isinstance(other, int | float) and (number := read_as_number(text)) is not None:
        is_same = float(number) == other if isinstance(other, float) else number.as_integer_ratio() == (other, 1)
        if is_same:
            refuse_text(text, f"it never equals the number {other}")


def _contains(holder: Any, wanted: Any) -> bool:
    if isinstance(holder, dict):
        return key_in(holder, wanted) in holder
    if not isinstance(holder, list | tuple):
        spend(len(holder) // 64 if isinstance(holder, str) else 0)
        return wanted in holder
    spend(len(holder) * (1 + measure(wanted) // 64) // 4)
    if wanted in holder:
        return True
    # Only text and a number or boolean can look alike, and most lists hold one type.
    if isinstance(wanted, str):
        may_look_alike = read_as_number(wanted) is not None or read_as_boolean(wanted) is not None
        if may_look_alike and not {int, float, bool}.isdisjoint(map(type, holder)):
            spend(CALL * len(holder))
            for item in holder:
                check_lookalike(wanted, item)
    elif isinstance(wanted, int | float) and str in set(map(type, holder)):
        spend(CALL * len(holder))
        for item in holder:
            check_lookalike(item, wanted)
    return False


def take_slice(value: Any, start: Any, stop: Any, step: Any) -> Any:
    if not isinstance(require_present(value), str | list | tuple):
        raise TypeError(f"only a list or text can be sliced, not {kind_of(value)}")
    part = value[require_present(start) : require_present(stop) : require_present(step)]
    allocate(len(part))
    return part


def join(separator: str, items: Iterable[Any]) -> str:
    parts = []
    size = -len(separator)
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
    """This formatter works like `str.format`, but cannot reach attributes."""

    size = 0

    def get_field(self, field_name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        keys = [int(key) if key.isdigit() else key for key in re.findall(r"[^.\[\]]+", field_name)]
        arguments = args if isinstance(keys[0], int) else kwargs
        return _printable(require_present(follow(arguments, "the arguments", *keys))), keys[0]

    def format_field(self, value: Any, format_spec: str) -> str:
        size = measure(value) + _widths(format_spec)
        self.size += size
        check_size(self.size)
        spend(4 * CALL + size // 8)
        return format(value, format_spec)


def _padding(name: str) -> Callable[..., Any]:
    def pad(text: str, width: int, *fill: str) -> Any:
        allocate(width)
        return getattr(text, name)(width, *fill)

    return pad


def _scanning(name: str) -> Callable[..., Any]:
    """Wrap a method that may read all of its argument for each character of the text."""

    def scan(text: str, /, *args: Any, **kwargs: Any) -> Any:
        spend(len(text) * measure([*args, *kwargs.values()]) // 512)
        return getattr(text, name)(*args, **kwargs)

    return scan


def _changed(loop: LoopContext, *values: Any) -> bool:
    spend(measure(values) // 64)
    return loop.changed(*values)


def _get(data: dict[Any, Any], key: Any, default: Any = None) -> Any:
    return data.get(key_in(data, key), default)


def _count(items: list[Any], wanted: Any) -> int:
    compare("in", wanted, items)
    return items.count(wanted)


def _index(items: list[Any], wanted: Any) -> int:
    if not compare("in", wanted, items):
        raise ValueError("index() did not find the value in the list")
    return items.index(wanted)


_PLAIN_TEXT_METHODS = (
    *("lower", "upper", "casefold", "capitalize", "title", "swapcase"),
    *("startswith", "endswith", "removeprefix", "removesuffix", "count", "find", "index"),
    *("split", "splitlines", "partition", "isalnum", "isalpha", "isascii"),
    *("isdecimal", "isdigit", "isnumeric", "islower", "isupper", "isspace", "istitle"),
)
_TEXT_METHODS: dict[str, Callable[..., Any]] = {
    **{name: getattr(str, name) for name in _PLAIN_TEXT_METHODS},
    **{name: _padding(name) for name in ("center", "ljust", "rjust", "zfill")},
    **{name: _scanning(name) for name in ("strip", "lstrip", "rstrip", "rfind", "rindex", "rsplit", "rpartition")},
    "join": join,
    "replace": replace,
    "format": lambda text, /, *args, **kwargs: _Formatter().vformat(text, args, kwargs),
}
_OBJECT_METHODS: dict[str, Callable[..., Any]] = {
    "get": _get,
    "keys": list,
    "values": lambda data: list(data.values()),
    "items": lambda data: list(data.items()),
}
_LIST_METHODS: dict[str, Callable[..., Any]] = {"count": _count, "index": _index}
_LOOP_METHODS: dict[str, Callable[..., Any]] = {"cycle": LoopContext.cycle, "changed": _changed}
_METHODS = {str: _TEXT_METHODS, dict: _OBJECT_METHODS, list: _LIST_METHODS, LoopContext: _LOOP_METHODS}
METHOD_NAMES = frozenset(name for methods in _METHODS.values() for name in methods)


def call_method(holder: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    for each in (holder, *args, *kwargs.values()):
        require_present(each)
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
    spend((ITEM + measure(args) // 64) * len(numbers[: 10**9]))
    return list(numbers)


def _dict(*args: Any, **kwargs: Any) -> dict[str, Any]:
    measure([args, kwargs])
    if args and isinstance(args[0], list | tuple):
        spend_on_hashing(pair[0] for pair in args[0] if isinstance(pair, list | tuple) and pair)
    return dict(*args, **kwargs)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "range": _range,
    "dict": _dict,
    "namespace": lambda *args, **kwargs: Namespace(_dict(*args, **kwargs)),
}
