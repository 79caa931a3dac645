"""This module rewrites an output's JSON Schema, so that its `evidence` takes the numbers of passages."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, Self

from rolemesh_agents.guards.splitting import MAX_PASSAGE_BYTES
from rolemesh_protocol.conversion.declared_type import DeclaredType

Schema = dict[str, Any]

_MAX_LISTED = 100
"""Up to this many valid numbers are listed, because more providers enforce `enum` than `maximum`."""
_COPIED = ("source", "quote")
_COMPOSING = {"$ref", "allOf", "anyOf", "oneOf", "prefixItems"}
_ANNOTATIONS = {"type", "title", "description", "maxLength"}


class CitationSchema:
    """This class knows what one output type asks of its citations."""

    def __init__(self, output: Schema, evidence: Schema, citation: Schema) -> None:
        self._output = output
        self._evidence = evidence
        self._citation = citation
        self._fields: Schema = citation.get("properties", {})
        source, quote = (_resolved(self._fields.get(name, {}), output) for name in _COPIED)
        self._source = DeclaredType(json_schema=source if source.keys() - {"type", "title", "description"} else None)
        self._quote = DeclaredType(json_schema=quote if quote.keys() - _ANNOTATIONS else None)
        self.max_quote_chars: int = quote.get("maxLength") or MAX_PASSAGE_BYTES
        self.allows_source = lru_cache(maxsize=256)(self._source.accepts)

    @classmethod
    def of(cls, declared: DeclaredType) -> Self | None:
        """It is None if code cannot fill in all of this output's citations. The model then writes them."""
        output = declared.schema
        evidence = _resolved(output["properties"]["evidence"], output)
        citation = _resolved(evidence.get("items", {}), output)
        copied = [_resolved(citation.get("properties", {}).get(name, {}), output) for name in _COPIED]
        if any(_COMPOSING & schema.keys() for schema in (evidence, citation, *copied)):
            return None
        expected = zip((evidence, citation, *copied), ("array", "object", "string", "string"), strict=True)
        if any(schema.get("type", kind) != kind for schema, kind in expected):
            return None
        if not _takes_copies(citation) or any("format" in schema for schema in copied):
            return None
        if declared.adapter and _has_citation_validator(declared.adapter.core_schema):
            return None
        found = cls(output, evidence, citation)
        _root, *inner = _objects_in(found.for_model())
        has_other_citations = any(_fields_to_copy(schema.get("properties")) for schema in inner)
        return None if has_other_citations else found

    def allows_quote(self, quote: str) -> bool:
        return self._quote.accepts(quote)

    def for_model(self, passages: int = 0) -> Schema:
        """The output's schema as the model fills it. Given how many passages there are, it allows no other number."""
        item: Schema = {"type": "integer"}
        evidence = self._evidence | {"type": "array", "minItems": max(1, self._evidence.get("minItems", 0))}
        evidence.pop("default", None)
        if passages:
            is_few = passages <= _MAX_LISTED
            item |= {"enum": list(range(1, passages + 1))} if is_few else {"minimum": 1, "maximum": passages}
        if others := {name: field for name, field in self._fields.items() if name not in _COPIED}:
            required = [name for name in self._citation.get("required", ()) if name not in _COPIED]
            item = {"type": "object", "properties": {"passage": item, **others}, "required": ["passage", *required]}
        elif passages:  # A weak model may otherwise repeat a number until it is cut off.
            evidence.setdefault("maxItems", max(passages, evidence["minItems"]))
        schema = self._output | {"properties": self._output["properties"] | {"evidence": evidence | {"items": item}}}
        schema["required"] = list(dict.fromkeys([*schema.get("required", ()), "evidence"]))
        return _without_unused_definitions(schema)


def _takes_copies(citation: Schema) -> bool:
    """Whether a citation is whole with `source`, `quote` and its other declared fields, none of them `passage`."""
    declared = citation.get("properties") or dict.fromkeys(_COPIED)
    return "passage" not in declared and {*_COPIED, *citation.get("required", ())} <= declared.keys()


def _has_citation_validator(core_schema: Any) -> bool:
    """Whether a Pydantic validator judges a citation's source or quote. No schema says what it would accept."""
    for node in _objects_in(core_schema):
        innermost = node
        while isinstance(innermost.get("schema"), dict):
            innermost = innermost["schema"]
        fields = innermost.get("fields")
        if innermost.get("type") == "dataclass-args":
            fields = {field["name"]: field for field in innermost["fields"]}
        copied = _fields_to_copy(fields)
        if copied and any(str(each.get("type")).startswith("function-") for each in (node, *_objects_in(copied))):
            return True
    return False


def _fields_to_copy(fields: Any) -> list[Any]:
    """The fields `source` and `quote`, if both are there."""
    return [fields[name] for name in _COPIED] if isinstance(fields, dict) and fields.keys() >= {*_COPIED} else []


def _objects_in(value: Any) -> Iterator[Schema]:
    """Every object in a schema, the outermost first."""
    if isinstance(value, dict):
        yield value
        yield from _objects_in(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _objects_in(item)


def _resolved(schema: Any, root: Schema) -> Schema:
    """Follow a reference to `$defs`, and take the one choice of an optional value."""
    if not isinstance(schema, dict):
        return {}
    choices = [choice for choice in schema.get("anyOf", ()) if choice != {"type": "null"}]
    if len(choices) == 1:
        return _resolved(choices[0], root)
    definition = root.get("$defs", {}).get(schema.get("$ref", "").removeprefix("#/$defs/"))
    if isinstance(definition, dict):
        return definition | {keyword: value for keyword, value in schema.items() if keyword != "$ref"}
    return schema


def _without_unused_definitions(schema: Schema) -> Schema:
    rest = {keyword: value for keyword, value in schema.items() if keyword != "$defs"}
    text = json.dumps(schema, ensure_ascii=False)
    used = {
        name: definition
        for name, definition in schema.get("$defs", {}).items()
        if any(f'"#/$defs/{name}{end}' in text for end in '"/')
    }
    return {"$defs": used} | rest if used else rest
