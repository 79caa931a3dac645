"""These functions describe in words where two JSON values differ."""

from collections.abc import Iterator
from itertools import takewhile, zip_longest
from typing import Any

from rolemesh_protocol import jsonvalue
from rolemesh_protocol.wording import shorten

_CONTEXT = 40
"""How many characters are shown before the first difference between two texts."""

_MISSING = object()


def shown(value: Any) -> str:
    return "nothing" if value is _MISSING else shorten(jsonvalue.dumps(value).decode(), 120)


def differences(old: Any, new: Any, path: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            yield from differences(old.get(key, _MISSING), new.get(key, _MISSING), f"{path}.{key}".lstrip("."))
    elif isinstance(old, list) and isinstance(new, list):
        for index, (old_item, new_item) in enumerate(zip_longest(old, new, fillvalue=_MISSING)):
            yield from differences(old_item, new_item, f"{path}[{index}]")
    elif old != new or isinstance(old, bool) != isinstance(new, bool):
        if isinstance(old, str) and isinstance(new, str):
            same = takewhile(lambda pair: pair[0] == pair[1], zip(old, new, strict=False))
            if (start := sum(1 for _ in same) - _CONTEXT) > 0:
                old, new = f"...{old[start:]}", f"...{new[start:]}"
        where = f"{path}: " if path else ""
        yield f"{where}{shown(old)} became {shown(new)}"


def first_difference(old: Any, new: Any) -> str | None:
    return next(differences(old, new), None)
