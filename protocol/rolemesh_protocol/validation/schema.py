"""This module compiles a JSON Schema, and adds the keywords that bound the time of a check."""

import re
from functools import cached_property, lru_cache
from typing import Any
from urllib.parse import quote

import jsonschema_rs as rs

from rolemesh_protocol.validation.keywords import (
    BACKTRACKING_PATTERN,
    FORMATS,
    IN_TIME,
    KEYWORDS,
    MISSING_REFERENCE,
    without_surrogates,
)

Pointer = tuple[str | int, ...]
"""A pointer lists the keys that lead to a part of a schema or of a value."""

_BASE_URI = "schema:///"

_OLD_DRAFTS: dict[str, tuple[int, type[rs.Validator]]] = {
    "draft-04": (rs.Draft4, rs.Draft4Validator),
    "draft-06": (rs.Draft6, rs.Draft6Validator),
    "draft-07": (rs.Draft7, rs.Draft7Validator),
    "2019-09": (rs.Draft201909, rs.Draft201909Validator),
}
_DATA_KEYWORDS = ("const", "enum", "default", "examples", "dependentRequired")
_SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas", "dependencies")
_PER_ITEM_KEYWORDS = (
    *("items", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
)
_CLASS_OR_ESCAPE = re.compile(r"\[(?:\\.|[^\\\]])*+\]?|\\.", re.DOTALL)
_WORD = r"\p{L}\p{M}\p{N}_"
_ESCAPES = {r"\w": f"[{_WORD}]", r"\W": f"[^{_WORD}]", r"\<": "<", r"\>": ">"}
"""The validator would read an escaped angle bracket as the edge of a word."""


class Schema:
    """This is a compiled JSON Schema, with validators for the whole and, on demand, for its parts."""

    def __init__(self, source: dict[str, Any]) -> None:
        """Raises ValueError, usually a `jsonschema_rs.ValidationError`, for a schema that is not valid."""
        self.source: dict[str, Any] = without_surrogates(source)
        # An unknown `$schema` is read as the latest draft, and is never fetched.
        dialect = self.source.pop("$schema") if isinstance(self.source.get("$schema"), str) else ""
        latest = (rs.Draft202012, rs.Draft202012Validator)
        self._draft, self._class = next((each for name, each in _OLD_DRAFTS.items() if name in dialect), latest)
        self.missing: set[str] = set()
        """The other documents that the schema refers to."""
        self._bounded = self._with_time_checks(self.source)
        self.validator = self._compile(self._bounded, base_uri=_BASE_URI)
        self._parts: dict[Pointer, rs.Validator] = {}

    def part(self, pointer: Pointer) -> rs.Validator:
        """Return the validator for one subschema."""
        if pointer not in self._parts:
            fragment = "".join("/" + quote(str(key).replace("~", "~0").replace("/", "~1")) for key in pointer)
            self._parts[pointer] = self._compile({"$ref": f"{_BASE_URI}#{fragment}"}, registry=self._registry)
        return self._parts[pointer]

    def rule(self, keyword: str, setting: Any) -> rs.Validator:
        """Return the validator for one keyword that holds no subschema."""
        return self._compile(self._with_time_checks({keyword: setting}))

    @cached_property
    def _registry(self) -> rs.Registry:
        return rs.Registry([(_BASE_URI, self._bounded)], draft=self._draft, retriever=self._placeholder)

    def _placeholder(self, uri: str) -> dict[str, str]:
        """Return a placeholder for a document that the validator would otherwise fetch."""
        uri = uri.removeprefix(_BASE_URI)
        self.missing.add(uri)
        return {MISSING_REFERENCE: uri}

    def _compile(self, schema: dict[str, Any], **options: Any) -> rs.Validator:
        return self._class(
            schema,
            retriever=self._placeholder,
            keywords=KEYWORDS,
            formats=FORMATS,
            validate_formats=True,
            pattern_options=rs.RegexOptions(),
            **options,
        )

    def _with_time_checks(self, schema: Any) -> Any:
        """Return a copy that reads the clock at each item and each reference. Every subschema keeps its pointer."""
        if isinstance(schema, list):
            return [self._with_time_checks(each) for each in schema]
        if not isinstance(schema, dict):
            return schema
        result = {}
        for keyword, setting in schema.items():
            if keyword in _SCHEMA_MAP_KEYWORDS and isinstance(setting, dict):
                setting = {name: self._with_time_checks(each) for name, each in setting.items()}
            elif keyword not in _DATA_KEYWORDS:
                setting = self._with_time_checks(setting)
            if keyword in _PER_ITEM_KEYWORDS and isinstance(setting, dict) and setting.keys() - {"type"}:
                setting[IN_TIME] = True
            result[keyword] = setting
        if isinstance(result.get("pattern"), str):
            result.update(_pattern_keyword(result.pop("pattern")))
        # Before 2019, a reference turns off the keywords beside it.
        is_movable = self._draft in (rs.Draft201909, rs.Draft202012) or len(result) == 1
        if isinstance(result.get("$ref"), str) and is_movable and isinstance(result.get("allOf", []), list):
            # An added keyword runs after its neighbours, and `allOf` makes this one run first.
            result["allOf"] = [*result.get("allOf", []), {IN_TIME: True}, {"$ref": result.pop("$ref")}]
        return result


@lru_cache(maxsize=1024)
def _pattern_keyword(pattern: str) -> dict[str, str]:
    """Return the keyword that runs this pattern. The linear-time engine is used if it supports the pattern."""
    widened = _CLASS_OR_ESCAPE.sub(_widen, pattern)
    try:
        rs.Draft202012Validator({"pattern": widened}, pattern_options=rs.RegexOptions())
    except ValueError:
        return {BACKTRACKING_PATTERN: pattern}
    return {"pattern": widened}


def _widen(match: re.Match[str]) -> str:
    """Make `\\w` match letters of any script, as it does in Python and in Pydantic."""
    if match[0].startswith("["):
        return re.sub(r"\\.", lambda escape: _WORD if escape[0] == r"\w" else escape[0], match[0])
    return _ESCAPES.get(match[0], match[0])
