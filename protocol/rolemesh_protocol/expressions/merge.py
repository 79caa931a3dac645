"""The `merge` filter joins parts that were written in parallel, and reports clashes instead of overwriting."""

import json
from collections import defaultdict
from typing import Any

from rolemesh_protocol.expressions.cost import CALL, spend
from rolemesh_protocol.expressions.values import as_json_value, as_text, measure
from rolemesh_protocol.wording import kind_of, listing, shorten

_CLASHES_SHOWN = 5
_Values = list[tuple[str | int, Any]]
"""These are the values that the parts have at one place, each with the name or position of its part."""
_Path = tuple[str | dict[str, Any], ...]
"""A path holds keys of objects and, for an item of a list, the fields that identify it."""


def merge(parts: Any, by: Any = None, clashes: str = "fail") -> dict[str, Any]:
    """Return `{value, clashes}` for a list of parts or an object of named parts.

    Objects merge key by key. Lists are joined in order with no repeats, and their objects merge when the
    fields in `by` agree: one field, several, or `{LIST: FIELDS, '*': FIELDS}` by the key that holds the list.
    `[]` compares whole items. With no `by`, objects that have a `name` are matched by it.

    A clash fails the expression, unless `clashes='report'`: then `value` holds the first part's value there.
    """
    if clashes not in ("fail", "report"):
        raise ValueError("merge takes clashes='fail' or clashes='report'")
    parts = as_json_value(parts)
    if not isinstance(parts, dict | list):
        raise TypeError(f"merge expected a list of parts or an object of named parts, and got {kind_of(parts)}")
    found: _Values = list(parts.items()) if isinstance(parts, dict) else list(enumerate(parts))
    merger = _Merger(as_json_value(by))
    value = merger.merge(found, ()) if found else {}
    if merger.clashes and clashes == "fail":
        raise ValueError(_describe(merger.clashes))
    return {"value": value, "clashes": merger.clashes}


class _Merger:
    def __init__(self, by: Any) -> None:
        self.clashes: list[dict[str, Any]] = []
        self._strict = by is not None
        if by is None:
            by = {}
        rules = by if isinstance(by, dict) else {"*": by}
        self._fields = {"*": ["name"]} | {key: _field_names(fields) for key, fields in rules.items()}

    def merge(self, found: _Values, path: _Path) -> Any:
        spend(CALL * len(found) + len(path))
        first = found[0][1]
        if len(found) == 1:
            return first
        alike = [(part, value) for part, value in found if _type(value) == _type(first)]
        if len(alike) < len(found):
            self._clash("type", found, path)
            return self.merge(alike, path) if isinstance(first, dict | list) else first
        if isinstance(first, dict):
            return self._objects(found, path)
        if isinstance(first, list):
            return self._lists(found, path)
        spend(len(found) * measure(first) // 64)
        if any(value != first for _, value in found):
            self._clash("name", found, path)
        return first

    def _objects(self, found: _Values, path: _Path) -> dict[str, Any]:
        fields: defaultdict[str, _Values] = defaultdict(list)
        for part, value in found:
            for key, item in value.items():
                fields[key].append((part, item))
        return {key: self.merge(values, (*path, key)) for key, values in fields.items()}

    def _lists(self, found: _Values, path: _Path) -> list[Any]:
        holder = path[-1] if path and isinstance(path[-1], str) else "*"
        fields = self._fields.get(holder, self._fields["*"])
        groups: dict[tuple[bool, Any], tuple[dict[str, Any], _Values]] = {}
        for part, items in found:
            for item in items:
                identity = self._identity(item, fields, part, path)
                key = bool(identity), _comparable(identity or item)
                groups.setdefault(key, (identity, []))[1].append((part, item))
        return [self.merge(same, (*path, identity)) if identity else same[0][1] for identity, same in groups.values()]

    def _identity(self, item: Any, fields: list[str], part: str | int, path: _Path) -> dict[str, Any]:
        """Return the fields that identify the item, or nothing if the item is compared whole."""
        spend(CALL + len(fields))
        if not isinstance(item, dict):
            return {}
        missing = [field for field in fields if item.get(field) is None]
        if missing and self._strict:  # Otherwise a misspelt field would hide every clash.
            raise ValueError(
                f"merge found an item of {_format_path(path)} in part {part} with no {missing[0]!r} "
                f"(it has {listing(item) or 'nothing'}). Give each list its fields, "
                "like by={'endpoints': ['method', 'path'], 'errors': 'code'}, or [] to compare whole items"
            )
        return {} if missing else {field: item[field] for field in fields}

    def _clash(self, kind: str, found: _Values, path: _Path) -> None:
        values = [{"part": part, "value": value} for part, value in found]
        self.clashes.append({"path": _format_path(path), "kind": kind, "values": values})


def _field_names(fields: Any) -> list[str]:
    names = fields if isinstance(fields, list) else [fields]
    if not all(isinstance(name, str) for name in names):
        raise TypeError("merge takes names of fields, like by='name' or by=['method', 'path']")
    return names


def _type(value: Any) -> str:
    return "a boolean" if isinstance(value, bool) else kind_of(value)


def _comparable(value: Any) -> Any:
    """Return a hashable form that ignores the order of keys and equates 1 with 1.0, but not true with 1."""
    spend(CALL + (measure(value) // 8 if isinstance(value, str | int) else 0))
    if isinstance(value, dict):
        return frozenset((key, _comparable(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(_comparable, value))
    # Numbers become text because their hashes are predictable, and data could make them all collide.
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value)


def _format_path(path: _Path) -> str:
    """Write the path like `entities[User].fields[id].type`."""
    parts = [f".{key}" if isinstance(key, str) else f"[{' '.join(map(as_text, key.values()))}]" for key in path]
    spend(sum(len(part) // 8 + CALL for part in parts))
    return "".join(parts).removeprefix(".") or "(the whole)"


def _describe(clashes: list[dict[str, Any]]) -> str:
    shown = []
    for clash in clashes[:_CLASHES_SHOWN]:
        sides = {_brief(each["value"]): each["part"] for each in reversed(clash["values"])}
        told = [f"{value} in part {shorten(str(part), 30)}" for value, part in reversed(sides.items())]
        shown.append(f"{shorten(clash['path'], 80)} is {' and '.join(told[:3])}")
    more = f"; and {len(clashes) - len(shown):,} more" if len(clashes) > len(shown) else ""
    advice = "Make the parts agree, or write merge(clashes='report') and act on its `clashes`"
    return f"the parts clash: {shorten('; '.join(shown), 1000)}{more}. {advice}"


def _brief(value: Any) -> str:
    return kind_of(value) if isinstance(value, dict | list) else shorten(json.dumps(value, ensure_ascii=False), 40)
