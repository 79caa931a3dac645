"""A key path says where a value is inside nested JSON data, such as mesh.yaml. A mistake is reported at one."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rolemesh_protocol.wording import shorten

KeyPath = tuple[str | int, ...]


@dataclass(frozen=True)
class Mistake:
    """A mistake is one thing that is wrong in mesh.yaml, with where it is and how to fix it.

    Only `problem` may quote a value, and only the value at `path`. The report can then leave it out if it is a secret.
    """

    path: KeyPath
    problem: str
    fix: str
    line: int | None = None
    """The line, for a mistake that has no key path, such as a syntax error."""


def format_path(path: KeyPath) -> str:
    """Write the path like `roles.writer.tools[0]`."""
    text = "".join(f"[{key}]" if isinstance(key, int) else f".{shorten(key)}" for key in path)
    return text.removeprefix(".") or "the file"


def walk(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the value and everything inside it, each with its path, in the order written."""
    yield path, value
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from walk(item, (*path, key))


def value_at(data: Any, path: KeyPath) -> Any:
    for key in path:
        data = data[key]
    return data
