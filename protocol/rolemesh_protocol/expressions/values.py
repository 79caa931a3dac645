"""This module turns what an expression computed into a JSON value or into text."""

import json
import math
from typing import Any

from jinja2 import Undefined

from rolemesh_protocol.bounds import MAX_NESTING
from rolemesh_protocol.errors import TooLarge
from rolemesh_protocol.expressions.cost import CALL, ITEM, allocate, check_size, spend
from rolemesh_protocol.expressions.lookup import require_present


class _MeasuredCopy:
    """This class measures a value as it copies it, because a small expression can repeat one large value many times."""

    def __init__(self) -> None:
        self.size = 0
        self.indents = 0

    def of(self, value: Any, depth: int = 0) -> Any:
        if isinstance(value, str):
            self.size += len(value)
            return value
        if isinstance(value, int):
            self.size += value.bit_length() // 4
            return value
        if value is None or (isinstance(value, float) and math.isfinite(value)):
            return value
        if isinstance(value, dict | list | tuple):
            # The scope wraps payloads in a few more levels. The exact bound applies when one is sent.
            if depth > 2 * MAX_NESTING:
                raise TooLarge(f"it makes a value nested more than {MAX_NESTING} levels deep")
            depth += 1
            self.size += 2 * len(value)
            self.indents += 2 * depth * len(value)
            check_size(self.size)
            spend(ITEM * (len(value) + 2))
            if isinstance(value, dict):
                result = {self.of(as_text(key)): self.of(item, depth) for key, item in value.items()}
                if len(result) < len(value):
                    raise ValueError("two keys of an object are the same in JSON, as 1 and '1' are")
                return result
            return [self.of(item, depth) for item in value]
        if isinstance(require_present(value), Undefined):  # Jinja gives this for `a if b` with no `else`.
            return None
        what = value if isinstance(value, float) else f"a {type(value).__name__}"
        raise ValueError(f"JSON cannot hold {what}")


def as_json_value(value: Any) -> Any:
    copy = _MeasuredCopy()
    result = copy.of(value)
    check_size(copy.size)
    return result


def measure(value: Any) -> int:
    """Return the approximate length of the value as JSON. Raise if anything in it is missing."""
    copy = _MeasuredCopy()
    copy.of(value)
    return copy.size


def as_json(value: Any, indent: int | None = None) -> str:
    copy = _MeasuredCopy()
    result = copy.of(value)
    allocate(copy.size + copy.indents * max(indent or 0, 0) // 2)
    allocate(indent or 0)
    spend(2 * CALL + (0 if indent is None else copy.indents // 4))
    return json.dumps(result, ensure_ascii=False, indent=indent)


def as_text(value: Any) -> str:
    """Return text as it is, and anything else as JSON."""
    if isinstance(value, str):
        return value
    if type(value) is int:
        return str(value)
    return str(value) if isinstance(value, Undefined) else as_json(value)
