"""Where two JSON values differ, in words."""

from collections.abc import Iterator
from typing import Any

from rolemesh_protocol import jsonvalue
from rolemesh_protocol.wording import shorten

_AROUND = 40
_MISSING = object()


def shown(value: Any) -> str:
    return "nothing" if value is _MISSING else shorten(jsonvalue.dumps(value).decode(), 120)


def differences(old: Any, new: Any, path: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            yield from differences(old.get(key, _MISSING), new.get(key, _MISSING), f"{path}.{key}".lstrip("."))
    elif isinstance(old, list) and isinstance(new, list):
        for index in range(max(len(old), len(new))):
            sides = (side[index] if index < len(side) else _MISSING for side in (old, new))
            yield from differences(next(sides), next(sides), f"{path}[{index}]")
    elif old != new or isinstance(old, bool) != isinstance(new, bool):
        if isinstance(old, str) and isinstance(new, str):
            shared = next(
                (at for at, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), min(len(old), len(new))
            )
            if (start := shared - _AROUND) > 0:
                old, new = f"...{old[start:]}", f"...{new[start:]}"
        yield f"{f'{path}: ' if path else ''}{shown(old)} became {shown(new)}"


def first_difference(old: Any, new: Any) -> str | None:
    return next(differences(old, new), None)
