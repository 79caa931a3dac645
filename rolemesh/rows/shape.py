"""What a JSON Schema says about a row: its type, and the names and types of its columns."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
}


@dataclass(frozen=True)
class Shape:
    types: frozenset[str]
    """The types that a row may have. Empty when the schema does not say."""
    columns: dict[str, frozenset[str]]
    """The types of each property that the schema names."""
    required: tuple[str, ...]

    @classmethod
    def of(cls, schema: dict[str, Any] | None) -> Self:
        root = schema or {}
        always = _parts(root, root, ("allOf",))
        required = tuple(dict.fromkeys(name for part in always for name in part.get("required", ())))
        columns = dict.fromkeys(required, frozenset[str]())
        for part in _parts(root, root):
            for name, inner in part.get("properties", {}).items():
                columns[name] = columns.get(name, frozenset()) | _types(inner, root)
        return cls(_types(root, root), columns, required)

    def column_name(self, heading: str) -> str:
        """The property that a heading means: ` Order ID` is `order_id`. Others are only trimmed."""
        heading = heading.strip()
        if heading in self.columns:
            return heading
        alike = [name for name in self.columns if _fold(name) == _fold(heading)]
        return alike[0] if len(alike) == 1 else heading


def _fold(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


def _types(schema: Any, root: dict[str, Any]) -> frozenset[str]:
    found: set[str] = set()
    for part in _parts(schema, root):
        declared = part.get("type", ())
        found.update([declared] if isinstance(declared, str) else declared)
        values = [part["const"]] if "const" in part else part.get("enum", ())
        found.update(_TYPE_NAMES.get(type(value), "null") for value in values)
    return frozenset(found - {"null"})


def _parts(
    schema: Any, root: dict[str, Any], through: tuple[str, ...] = ("allOf", "anyOf", "oneOf")
) -> Iterator[dict[str, Any]]:
    """The schema and those that it combines or refers to, each once."""
    pending, seen = [schema], set[int]()
    while pending:
        part = pending.pop()
        if isinstance(part, dict) and id(part) not in seen:
            seen.add(id(part))
            yield part
            pending += [inner for key in through for inner in part.get(key, ())]
            pending.append(_referred(part.get("$ref", ""), root))


def _referred(reference: str, root: dict[str, Any]) -> Any:
    if not reference.startswith("#/"):
        return None
    target: Any = root
    for key in reference[2:].split("/"):
        target = target.get(key) if isinstance(target, dict) else None
    return target
