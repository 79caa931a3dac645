"""One thing wrong with mesh.yaml, and the key paths that say where."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from rolemesh_protocol.wording import listing, shorten, suggestion

KeyPath = tuple[str | int, ...]


@dataclass(frozen=True)
class Mistake:
    """Only `problem` may quote a value, and only the one at `path`: it is withheld if that is a secret."""

    path: KeyPath
    problem: str
    fix: str
    line: int | None = None
    """For a mistake that no key path leads to."""


def format_path(path: KeyPath) -> str:
    text = "".join(f"[{key}]" if isinstance(key, int) else f".{shorten(key)}" for key in path)
    return text.removeprefix(".") or "the file"


def choose(name: str, known: Collection[str], otherwise: str = "") -> str:
    """The fix for a name that is not among the known ones."""
    return suggestion(name, known) or (f"Choose from {listing(known)}" if known else otherwise)


def walk(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """The value and all that is inside it, in the order written."""
    yield path, value
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from walk(item, (*path, key))


def value_at(data: Any, path: KeyPath) -> Any:
    for key in path:
        data = data[key]
    return data
