"""Inline JSON Schemas: checking a schema, and checking values against it. Nothing is ever fetched."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any
from urllib.parse import unquote

from jsonschema_rs import ValidationError, ValidationErrorKind

from rolemesh_protocol.errors import InvalidInput, TooLarge
from rolemesh_protocol.key_paths import KeyPath, Mistake, format_path, walk
from rolemesh_protocol.validation.explain import explain
from rolemesh_protocol.validation.keywords import BACKTRACKING_PATTERN, MAX_CHECK_SECONDS, Check, current_check, passes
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


def input_checker(schema: dict[str, Any], name: str = "input") -> Callable[[Any], None]:
    """A function that raises InvalidInput for a value that does not match the schema.

    `name` is what its messages call the value, such as "output", "args" or "answer".
    """
    compiled = cache(lambda: Schema(schema))  # On first use, so that a stored run opens whatever its schema is.

    def check(value: Any) -> None:
        progress = Check()
        token = current_check.set(progress)
        try:
            is_valid = passes(compiled().validator, value)
            if progress.timed_out:
                raise TooLarge(
                    f"{name} takes more than {MAX_CHECK_SECONDS} s to check against its schema. "
                    "Send less at once, or simplify the schema's patterns and references"
                )
            if progress.missing_reference is not None:
                raise InvalidInput(f"the {name} schema refers to {progress.missing_reference!r}, which is not in it")
            if not is_valid:
                path, cause = explain(compiled(), value)
                place = shorten(format_path((name, *path)), 200).encode(errors="backslashreplace").decode()
                raise InvalidInput(f"{place}: {cause}")
        except (ValueError, RecursionError) as error:
            cause = error.message if isinstance(error, ValidationError) else str(error)
            raise InvalidInput(f"{name} cannot be checked against its schema: {shorten(cause, 200)}") from None
        finally:
            current_check.reset(token)

    return check


def is_valid_schema(schema: dict[str, Any]) -> bool:
    try:
        Schema(schema)
    except ValueError:
        return False
    return True


def check_schema(schema: dict[str, Any], path: KeyPath) -> Iterator[Mistake]:
    try:
        compiled = Schema(schema)
    except ValidationError as error:
        yield _invalid(schema, path, error)
        return
    # JSON Schema ignores unknown keywords, so `input: {text: string}` would check nothing.
    for key in schema:
        if key not in _KEYWORDS and not key.startswith(("$", "x-")):
            fix = suggestion(key, _KEYWORDS) or "Describe the value's fields under `properties`"
            yield Mistake((*path, key), f"{shorten(key)!r} in {format_path(path)} is not a JSON Schema keyword", fix)
    for uri in compiled.missing:
        yield _not_found(schema, path, repr(uri))


def _invalid(schema: dict[str, Any], path: KeyPath, error: ValidationError) -> Mistake:
    if isinstance(error.kind, ValidationErrorKind.Referencing):
        return _not_found(schema, path, error.message)
    if isinstance(error.kind, ValidationErrorKind.AnyOf):
        error = error.kind.context[0][0]
    at = (*path, *("pattern" if key == BACKTRACKING_PATTERN else key for key in error.instance_path))
    fix = "Write a schema like {type: object, required: [text]}"
    if isinstance(error.kind, ValidationErrorKind.Enum):
        fix = suggestion(str(error.instance), map(str, error.kind.options)) or fix
    elif "patternProperties" in at[-2:]:
        fix = "Write its patterns with no lookaround or backreference. A `pattern` under `propertyNames` may have them"
    return Mistake(at, f"{format_path(at)} is not valid JSON Schema: {shorten(error.message, 200)}", fix)


def _not_found(schema: dict[str, Any], path: KeyPath, cause: str) -> Mistake:
    """The mistake of the reference that `cause` quotes. The validator does not say where that is written."""
    fix = 'Nothing is fetched: put it under $defs and write "#/$defs/NAME"'
    for at, target in walk(schema, path):
        is_reference = at[-1:] in (("$ref",), ("$dynamicRef",)) and isinstance(target, str)
        if is_reference and any(f"'{part}'" in unquote(cause) for part in unquote(target).split("#") if part):
            return Mistake(at, f"{format_path(at)} refers to {shorten(target)!r}, which is not in this schema", fix)
    return Mistake(
        path, f"{format_path(path)} refers to something that is not in this schema: {shorten(cause, 200)}", fix
    )
