"""Turning what an expression computed into a JSON value or into text."""

import json
import math
from typing import Any

from jinja2 import Undefined

from rolemesh_protocol.bounds import MAX_NESTING
from rolemesh_protocol.errors import TooLarge
from rolemesh_protocol.expressions.cost import CALL, ITEM, allocate, check_size, spend
from rolemesh_protocol.expressions.lookup import present


class _Copy:
    """Counts as it copies, because a small expression can refer to one large value many times."""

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
        if isinstance(present(value), Undefined):  # `a if b`, with no else
            return None
        what = value if isinstance(value, float) else f"a {type(value).__name__}"
        raise ValueError(f"JSON cannot hold {what}")


def as_json_value(value: Any) -> Any:
    copy = _Copy()
    result = copy.of(value)
    check_size(copy.size)
    return result


def weigh(value: Any) -> int:
    """Roughly the value's length as JSON. Fails if anything in it is missing."""
    copy = _Copy()
    copy.of(value)
    return copy.size


def as_json(value: Any, indent: int | None = None) -> str:
    copy = _Copy()
    result = copy.of(value)
    allocate(copy.size + copy.indents * max(indent or 0, 0) // 2)
    allocate(indent or 0)
    spend(2 * CALL + (0 if indent is None else copy.indents // 4))
    return json.dumps(result, ensure_ascii=False, indent=indent)


def as_text(value: Any) -> str:
    """Text as it is, and anything else as JSON."""
    if isinstance(value, str):
        return value
    if type(value) is int:
        return str(value)
    return str(value) if isinstance(value, Undefined) else as_json(value)
