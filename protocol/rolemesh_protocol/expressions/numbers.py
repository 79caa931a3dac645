"""This module converts values to numbers, and refuses text that is used where a number seems to be meant.

An untyped column of a table gives text. Python would compare, add and repeat such text with no error.
"""

import math
import re
from collections.abc import Sequence
from decimal import MAX_PREC, ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_UP, Context, Decimal
from itertools import pairwise
from typing import Any, NoReturn

from rolemesh_protocol.expressions.cost import CALL, MAX_DIGITS, check_bits, spend
from rolemesh_protocol.wording import kind_of, shorten

_NO_DEFAULT: Any = object()
_PLAIN = re.compile(r"[+-]?(?:\d++(?:\.\d*+)?|\.\d++)(?:[eE][+-]?\d{1,9})?")
_GROUPED = re.compile(r"[+-]?\d{1,3}(?:,\d{3})+(?:\.\d+)?")
_DECIMAL = re.compile(r"[+-]?\d+(?:[.,]\d+)?")
_ROUNDINGS = {"common": ROUND_HALF_UP, "ceil": ROUND_CEILING, "floor": ROUND_FLOOR}
_EXACT = Context(prec=MAX_PREC)


def _exact(value: Any) -> Decimal | None:
    """Return the number as it is written, so that 0.29 is not 0.28999... Return None if it is not clearly a number."""
    if isinstance(value, str):
        return Decimal(value.strip()) if _PLAIN.fullmatch(value.strip()) else None
    if isinstance(value, float):
        return Decimal(repr(value)) if math.isfinite(value) else None
    if isinstance(value, int):
        spend(value.bit_length() // 4)
        return Decimal(value)
    return None


def _unreadable(name: str, value: Any, default: Any) -> Any:
    """Return the default for a value that holds no number. An amount such as "1,200.00" or "$75" always raises."""
    has_digits = isinstance(value, str) and re.search(r"\d", value) is not None
    if default is not _NO_DEFAULT and not has_digits:
        return default
    shown = repr(shorten(value, 40)) if isinstance(value, str) else kind_of(value)
    if has_digits:
        fix = "Remove any unit or separator first, like `| replace(',', '')`"
    else:
        fix = f"Say what such a value counts as, like `| {name}(0)`"
    raise ValueError(f"`{name}` cannot read {shown} as a number. {fix}")


def to_float(value: Any, default: Any = _NO_DEFAULT) -> Any:
    number = _exact(value)
    if number is None:
        return _unreadable("float", value, default)
    result = float(number)
    is_whole = number == number.to_integral_value()
    if not math.isfinite(result) or (is_whole and number not in (Decimal(result), Decimal(repr(result)))):
        raise ValueError(f"`float` would lose digits of {shorten(str(value), 40)}. Use `| int`, or keep it as text")
    return result


def to_int(value: Any, default: Any = _NO_DEFAULT, base: int = 10) -> Any:
    """Drop the fraction of a number. Text with a fraction is refused, because its point may separate thousands."""
    if isinstance(value, int):
        return int(value)
    if isinstance(value, str) and base != 10:
        try:
            return int(value, base)
        except ValueError:
            return _unreadable("int", value, default)
    number = _exact(value)
    if number is None:
        return _unreadable("int", value, default)
    check_bits(number.adjusted() * 3.322)
    spend(2 * max(number.adjusted(), 0))
    if isinstance(value, str) and (number != number.to_integral_value() or re.search(r"[1-9]0*+\.000\s*$", value)):
        raise ValueError(f"`int` would cut {shorten(value, 40)!r} at its point. To do that, write `| float | int`")
    return int(number)


def round_number(value: Any, precision: int = 0, method: str = "common") -> int | float:
    """Round the number as it is written, and a half away from zero, as a spreadsheet does."""
    if method not in _ROUNDINGS:
        raise ValueError("the method of `round` must be 'common', 'ceil' or 'floor'")
    if abs(precision) > MAX_DIGITS:
        check_bits(abs(precision) * 4)
    number = None if isinstance(value, str) else _exact(value)
    if number is None:
        raise TypeError(f"`round` expected a number and got {kind_of(value)}. Convert it with `| float`")
    spend(CALL + abs(precision))
    rounded = number.quantize(Decimal(1).scaleb(-precision), _ROUNDINGS[method], _EXACT)
    return int(rounded) if isinstance(value, int) else float(rounded)


def read_as_number(value: Any) -> Decimal | None:
    """Return the number that a person would read in this text, or None if the value is not such text."""
    if not isinstance(value, str) or len(value) > 40 or not (text := value.strip())[-1:].isdigit():
        return None
    if _GROUPED.fullmatch(text):
        return Decimal(text.replace(",", ""))
    return Decimal(text.replace(",", ".")) if _DECIMAL.fullmatch(text) else None


def refuse_text(text: str, consequence: str, conversion: str = "convert it with `| float` or `| int`") -> NoReturn:
    raise TypeError(
        f"{text!r} is text, so {consequence}. Give the field or column a type in the `input` schema, or {conversion}"
    )


def check_text_order(values: Sequence[Any]) -> None:
    """Refuse numbers written as text if they sort differently as text, as "10" and "9" do.

    Equal numbers may come in any order in a longer list, but of two, such as "5" and "5.0", neither is the greater.
    """
    numbers = {}
    for value in values:
        if value == "":  # An empty cell.
            continue
        if (number := read_as_number(value)) is None:
            return
        spend(CALL)
        numbers[value] = number
    for first, second in pairwise(sorted(numbers)):
        if numbers[first] > numbers[second] or (len(values) == 2 and numbers[first] == numbers[second]):
            refuse_text(first, f"it would count as less than {second!r}")
