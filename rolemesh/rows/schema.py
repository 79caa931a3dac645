"""This module extracts from a JSON Schema the type of a row, and the names and types of its columns."""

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
_COMBINATIONS = ("allOf", "anyOf", "oneOf")
_FORMATS = {"date", "date-time", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid"}


@dataclass(frozen=True)
class Column:
    """What the schema says about one property."""

    types: frozenset[str] = frozenset()
    """Empty when the schema does not say."""
    format: str | None = None
    """The standard format that any text must have, such as `date`."""
    choices: tuple[str, ...] = ()
    """The only texts that are allowed, if the schema lists them."""
    is_open: bool = False
    """Whether one of the schema's alternatives has no type, so that other types may be valid too."""

    @classmethod
    def of(cls, schemas: list[Any], root: dict[str, Any]) -> Self:
        parts = [part for schema in schemas for part in _subschemas(schema, root)]
        types = frozenset[str]().union(*(_types(schema, root) for schema in schemas))
        leaves = [part for part in parts if not part.keys() & {*_COMBINATIONS, "$ref"}]
        untyped = [part for part in leaves if not part.keys() & {"type", "enum", "const"}]
        textual = untyped + [part for part in leaves if "string" in _types(part, root)]
        formats = {part.get("format") for part in textual}
        format = formats.pop() if len(formats) == 1 and formats <= _FORMATS else None
        listed = [_allowed_values(part) for part in textual]
        choices = {value for values in listed for value in values if isinstance(value, str)} if all(listed) else ()
        return cls(types, format, tuple(choices), bool(types and untyped))

    @property
    def takes_text(self) -> bool:
        return not self.types or "string" in self.types

    @property
    def takes_numbers(self) -> bool:
        return not self.takes_text and bool(self.types & {"integer", "number"})

    def takes_blank(self, text: str) -> bool:
        """Whether a blank cell is a value here. Otherwise the row lacks the property."""
        return self.takes_text and not self.format and (not self.choices or text in self.choices)


@dataclass(frozen=True)
class RowSchema:
    """What the schema says about a whole row."""

    types: frozenset[str]
    """The types that a row may have. Empty when the schema does not say."""
    columns: dict[str, Column]
    """Each property that the schema names."""
    required: tuple[str, ...]

    @classmethod
    def of(cls, schema: dict[str, Any] | None) -> Self:
        root = schema or {}
        always = _subschemas(root, root, ("allOf",))
        required = tuple(dict.fromkeys(name for part in always for name in part.get("required", ())))
        schemas: dict[str, list[Any]] = {name: [] for name in required}
        for part in _subschemas(root, root):
            for name, inner in part.get("properties", {}).items():
                schemas.setdefault(name, []).append(inner)
        columns = {name: Column.of(inner, root) for name, inner in schemas.items()}
        return cls(_types(root, root), columns, required)

    def column_name(self, heading: str) -> str:
        """The property that a heading means: ` Order ID` is `order_id`. Any other heading is only trimmed."""
        heading = heading.strip()
        if heading in self.columns:
            return heading
        alike = [name for name in self.columns if _fold(name) == _fold(heading)]
        return alike[0] if len(alike) == 1 else heading


def _fold(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


def _types(schema: Any, root: dict[str, Any]) -> frozenset[str]:
    found: set[str] = set()
    for part in _subschemas(schema, root):
        declared = part.get("type", ())
        found.update([declared] if isinstance(declared, str) else declared)
        found.update(_TYPE_NAMES.get(type(value), "null") for value in _allowed_values(part))
    return frozenset(found - {"null"})


def _allowed_values(schema: dict[str, Any]) -> list[Any]:
    return [schema["const"]] if "const" in schema else list(schema.get("enum", ()))


def _subschemas(schema: Any, root: dict[str, Any], keys: tuple[str, ...] = _COMBINATIONS) -> Iterator[dict[str, Any]]:
    """Yield the schema and all that it combines or refers to, each once."""
    pending = [schema]
    seen = set[int]()
    while pending:
        part = pending.pop()
        if isinstance(part, dict) and id(part) not in seen:
            seen.add(id(part))
            yield part
            pending += [inner for key in keys for inner in part.get(key, ())]
            pending.append(_resolve(part.get("$ref", ""), root))


def _resolve(reference: str, root: dict[str, Any]) -> Any:
    if not reference.startswith("#/"):
        return None
    target: Any = root
    for key in reference[2:].split("/"):
        target = target.get(key) if isinstance(target, dict) else None
    return target
