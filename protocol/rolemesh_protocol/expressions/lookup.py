"""This module reads keys from data for expressions. No Python attribute of the data is ever reachable."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from jinja2 import StrictUndefined, Undefined
from jinja2.runtime import LoopContext
from jinja2.utils import Namespace

from rolemesh_protocol.wording import kind_of, listing, shorten, suggestion

_LOOP_FIELDS = {"index", "index0", "revindex", "revindex0", "first", "last", "length", "previtem", "nextitem"}


class Missing(StrictUndefined):
    """This stands for a path that the data lacks. Any use of it, except `default` and `is defined`, is an error."""

    __slots__ = ("_depth", "_holder", "_keys", "_root")

    def __init__(self, root: str, keys: Sequence[Any], depth: int, holder: Any) -> None:
        super().__init__()
        self._root, self._keys, self._depth, self._holder = root, keys, depth, holder

    @property
    def _undefined_message(self) -> str:
        root, keys, depth, holder = self._root, self._keys, self._depth, self._holder
        whole, found = _format_path(root, keys), _format_path(root, keys[:depth])
        key = keys[depth]
        advice = ""
        if root == "steps" and depth == 1 and holder.get("status") == "skipped":
            return f"{whole} is missing, because step {keys[0]!r} was skipped. Add `| default(...)`"
        if isinstance(holder, dict):
            known = list(islice(map(str, holder), 200))
            cause = f"has no key {shorten(repr(key))}"
            cause += f" (it has {listing(known, total=len(holder))})" if holder else " (it is empty)"
            advice = suggestion(str(key), known)
        elif isinstance(holder, list) and isinstance(key, int):
            cause = f"is a list of length {len(holder)}"
        else:
            cause = f"is {kind_of(holder)}"
        return f"{whole} is missing: {found} {cause}. {advice or 'If it is optional, add `| default(...)`'}"


def _format_path(root: str, keys: Sequence[Any]) -> str:
    return root + "".join(
        f".{shorten(key)}" if isinstance(key, str) and key.isidentifier() else f"[{shorten(repr(key))}]" for key in keys
    )


def follow(value: Any, root: str, *keys: Any) -> Any:
    """Return the value at these keys, or Missing. `root` is what messages call the starting value."""
    for depth, key in enumerate(keys):
        if isinstance(value, Undefined):
            return value
        if isinstance(key, StrictUndefined):
            return key
        try:
            value = _child(value, key)
        except (LookupError, TypeError, AttributeError):
            return Missing(root, keys, depth, value)
    return value


def key_in(holder: dict[Any, Any], key: Any) -> Any:
    """Return the key to look up. JSON's keys are always text, so the number 7 finds the key "7"."""
    return str(key) if type(key) is int and key.bit_length() < 256 and key not in holder else key


def _child(holder: Any, key: Any) -> Any:
    if isinstance(holder, dict):
        return holder[key_in(holder, key)]
    if isinstance(holder, list | str):
        return holder[key]
    if isinstance(holder, tuple):  # The `groupby` filter gives named tuples.
        return getattr(holder, key) if key in getattr(holder, "_fields", ()) else holder[key]
    if isinstance(holder, LoopContext) and key in _LOOP_FIELDS:
        return getattr(holder, key)
    if isinstance(holder, Namespace) and not key.startswith("_"):
        return getattr(holder, key)
    raise KeyError(key)


def require_present(value: Any) -> Any:
    """Return the value, or raise if it is missing."""
    if isinstance(value, StrictUndefined):
        value._fail_with_undefined_error()
    return value
