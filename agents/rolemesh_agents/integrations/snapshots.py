"""This module describes a user's data as JSON, and finds and applies the difference between two descriptions."""

from collections.abc import Sized
from dataclasses import fields, is_dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from itertools import count
from pathlib import PurePath
from typing import Any
from uuid import UUID

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

_MAX_DEPTH = 12
_MAX_PARTS = 10_000
"""A larger value is described by its length alone, because snapshots are taken on the event loop."""
_SCALARS = (float, date, time, timedelta, Decimal, Enum, PurePath, UUID)


class _TooLarge(Exception):
    """The value has more parts than a snapshot may have."""


def snapshot(value: Any) -> Any:
    """Describe the data in a value. Any other object, such as a connection, is described only by its class.

    Pydantic's serializer would not do, because it uses up iterators and fails on such objects.
    """
    parts = count(1)

    def describe(part: Any, parents: tuple[int, ...]) -> Any:
        if next(parts) > _MAX_PARTS:
            raise _TooLarge
        if part is None or type(part) in (str, int, bool):
            return part
        if isinstance(part, _SCALARS):
            return to_jsonable_python(part, inf_nan_mode="strings", fallback=repr)
        if id(part) not in parents and len(parents) < _MAX_DEPTH:
            parents = (*parents, id(part))
            if isinstance(part, dict):
                return {str(describe(key, parents)): describe(each, parents) for key, each in part.copy().items()}
            if isinstance(part, list | tuple):
                return [describe(each, parents) for each in list(part)]
            if isinstance(part, set | frozenset):
                return sorted((describe(each, parents) for each in list(part)), key=repr)
            if is_record(part):
                return {name: describe(each, parents) for name, each in public_attributes(part).items()}
        return f"<{type(part).__name__}>"

    try:
        return describe(value, ())
    except _TooLarge:
        return f"<{type(value).__name__} of {len(value) if isinstance(value, Sized) else 'many'} items>"


def is_record(value: Any) -> bool:
    return isinstance(value, BaseModel) or (is_dataclass(value) and not isinstance(value, type))


def public_attributes(value: Any) -> dict[str, Any]:
    names = [*getattr(value, "__dict__", ()), *(each.name for each in (fields(value) if is_dataclass(value) else ()))]
    return {name: getattr(value, name, None) for name in names if not name.startswith("_")}


def difference(old: Any, new: Any) -> dict[str, Any]:
    """Return a patch that turns one snapshot into another. It leaves out the entries that they have in common."""
    if isinstance(old, dict) and isinstance(new, dict):
        changed = {key: difference(old.get(key), new[key]) for key in new if key not in old or old[key] != new[key]}
        return {"changed": changed, "removed": [key for key in old if key not in new]}
    if isinstance(old, list) and isinstance(new, list):
        same = (index for index, (one, other) in enumerate(zip(old, new, strict=False)) if one != other)
        kept = next(same, min(len(old), len(new)))
        return {"kept": kept, "added": new[kept:]}
    return {"value": new}


def patched(old: Any, patch: dict[str, Any]) -> Any:
    if "changed" in patch:
        kept = {key: each for key, each in old.items() if key not in patch["removed"]}
        return kept | {key: patched(old.get(key), each) for key, each in patch["changed"].items()}
    return old[: patch["kept"]] + patch["added"] if "kept" in patch else patch["value"]


def includes(value: Any, patch: dict[str, Any]) -> bool:
    """Whether a snapshot already has what the patch would give it, whatever else it holds."""
    if "changed" in patch:
        if not isinstance(value, dict) or value.keys() & patch["removed"]:
            return False
        return all(key in value and includes(value[key], each) for key, each in patch["changed"].items())
    if "kept" in patch:
        added = patch["added"]
        return isinstance(value, list) and bool(added) and value[patch["kept"] :][: len(added)] == added
    return bool(value == patch["value"])
