"""This module checks that a JSON Schema written in mesh.yaml is itself valid."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from jsonschema_rs import ValidationError, ValidationErrorKind

from rolemesh_protocol.key_paths import KeyPath, Mistake, format_path, walk
from rolemesh_protocol.validation.keywords import BACKTRACKING_PATTERN
from rolemesh_protocol.validation.schema import Schema
from rolemesh_protocol.wording import shorten, suggestion

_KEYWORDS = (
    *("type", "enum", "const", "format", "pattern", "minLength", "maxLength"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "minItems", "maxItems", "uniqueItems"),
    *("contains", "minContains", "maxContains", "required", "dependentRequired", "dependentSchemas", "dependencies"),
    *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("minProperties", "maxProperties", "allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
    *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "definitions", "id"),
    *("contentEncoding", "contentMediaType", "contentSchema", "discriminator"),
)


def check_schema(schema: dict[str, Any], path: KeyPath) -> Iterator[Mistake]:
    try:
        compiled = Schema(schema)
    except ValidationError as error:
        yield _invalid_schema(schema, path, error)
        return
    # JSON Schema ignores unknown keywords, so `input: {text: string}` would check nothing.
    for key in schema:
        if key not in _KEYWORDS and not key.startswith(("$", "x-")):
            fix = suggestion(key, _KEYWORDS) or "Describe the value's fields under `properties`"
            yield Mistake((*path, key), f"{shorten(key)!r} in {format_path(path)} is not a JSON Schema keyword", fix)
    for uri in compiled.missing:
        yield _broken_reference(schema, path, repr(uri))


def _invalid_schema(schema: dict[str, Any], path: KeyPath, error: ValidationError) -> Mistake:
    if isinstance(error.kind, ValidationErrorKind.Referencing):
        return _broken_reference(schema, path, error.message)
    if isinstance(error.kind, ValidationErrorKind.AnyOf):
        error = error.kind.context[0][0]
    at = (*path, *("pattern" if key == BACKTRACKING_PATTERN else key for key in error.instance_path))
    fix = "Write a schema like {type: object, required: [text]}"
    if isinstance(error.kind, ValidationErrorKind.Enum):
        fix = suggestion(str(error.instance), map(str, error.kind.options)) or fix
    elif "patternProperties" in at[-2:]:
        fix = "Write its patterns with no lookaround or backreference. A `pattern` under `propertyNames` may have them"
    return Mistake(at, f"{format_path(at)} is not valid JSON Schema: {shorten(error.message, 200)}", fix)


def _broken_reference(schema: dict[str, Any], path: KeyPath, cause: str) -> Mistake:
    """Find the broken reference that `cause` quotes, because the validator does not say where it is written."""
    fix = 'Nothing is fetched: put it under $defs and write "#/$defs/NAME"'
    for at, target in walk(schema, path):
        is_reference = at[-1:] in (("$ref",), ("$dynamicRef",)) and isinstance(target, str)
        if is_reference and any(f"'{part}'" in unquote(cause) for part in unquote(target).split("#") if part):
            return Mistake(at, f"{format_path(at)} refers to {shorten(target)!r}, which is not in this schema", fix)
    return Mistake(
        path, f"{format_path(path)} refers to something that is not in this schema: {shorten(cause, 200)}", fix
    )
