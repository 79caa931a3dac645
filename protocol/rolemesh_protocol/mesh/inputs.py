"""Inline JSON Schemas: checking a schema, and checking values against it. Nothing is ever fetched."""

import json
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from jsonschema import Draft202012Validator, SchemaError, ValidationError
from jsonschema.exceptions import best_match
from jsonschema.protocols import Validator
from jsonschema.validators import validator_for
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from rolemesh_protocol.errors import InvalidInput
from rolemesh_protocol.mesh.mistakes import KeyPath, Mistake, spell, walk
from rolemesh_protocol.wording import kind_of, shorten, suggestion

# The keywords that jsonschema has no function of their own for.
_OTHER_KEYWORDS = (
    *(
        "title",
        "description",
        "default",
        "examples",
        "deprecated",
        "readOnly",
        "writeOnly",
        "definitions",
        "id",
    ),
    *("then", "else", "minContains", "maxContains", "contentEncoding", "contentMediaType", "contentSchema"),
    *("exclusiveMinimum", "exclusiveMaximum", "discriminator"),
)


def input_checker(schema: dict[str, Any], name: str = "input") -> Callable[[Any], None]:
    """A function that raises InvalidInput for a value that does not match the schema.

    `name` is what its messages call the value, such as "output", "args" or "answer".
    """
    validator = _dialect(schema)(schema, registry=Registry())

    def check(value: Any) -> None:
        try:
            error = best_match(islice(validator.iter_errors(value), 20))
        except Unresolvable as unresolvable:
            raise InvalidInput(f"the {name} schema refers to {unresolvable.ref!r}, which is not in it") from None
        except RecursionError:
            raise InvalidInput(f"{name} is nested too deeply, or its schema refers to itself") from None
        except OverflowError:
            raise InvalidInput(f"{name} holds a number too large to check against its schema") from None
        if error is not None:
            raise InvalidInput(f"{shorten(spell((name, *error.absolute_path)), 200)}: {_cause(error)}")

    return check


def check_schema(schema: dict[str, Any], path: KeyPath) -> Iterator[Mistake]:
    dialect = _dialect(schema)
    try:
        dialect.check_schema(schema)
    except SchemaError as invalid:
        error = invalid.context[0] if invalid.context else invalid
        at = (*path, *error.absolute_path)
        choices: Any = error.validator_value if error.validator == "enum" else []
        fix = suggestion(str(error.instance), choices) or "Write a schema like {type: object, required: [text]}"
        yield Mistake(at, f"{spell(at)} is not valid JSON Schema: {_cause(error)}", fix)
        return
    # JSON Schema ignores unknown keywords, so `input: {text: string}` would check nothing.
    keywords = [*dialect.VALIDATORS, *_OTHER_KEYWORDS]
    for key in schema:
        if key not in keywords and not key.startswith(("$", "x-")):
            fix = suggestion(key, keywords) or "Describe the value's fields under `properties`"
            yield Mistake((*path, key), f"{shorten(key)!r} in {spell(path)} is not a JSON Schema keyword", fix)
    yield from _check_references(schema, path)


def _check_references(schema: dict[str, Any], path: KeyPath) -> Iterator[Mistake]:
    places = {id(value): place for place, value in walk(schema, path) if isinstance(value, dict)}
    root = Resource.from_contents(schema, default_specification=DRAFT202012)
    pending = [(root, Registry().resolver_with_root(root))]
    while pending:
        resource, resolver = pending.pop()
        if not isinstance(resource.contents, dict):
            continue
        pending += [(inner, resolver.in_subresource(inner)) for inner in resource.subresources()]
        for keyword in resource.contents.keys() & {"$ref", "$dynamicRef"}:
            target = str(resource.contents[keyword])
            try:
                resolver.lookup(target)
            except (Unresolvable, ValueError, TypeError):
                at = (*places.get(id(resource.contents), path), keyword)
                problem = f"{spell(at)} refers to {shorten(target)!r}, which is not in this schema"
                yield Mistake(at, problem, 'Nothing is fetched: put it under $defs and write "#/$defs/NAME"')


def _dialect(schema: dict[str, Any]) -> type[Validator]:
    if not isinstance(schema.get("$schema"), str):
        return Draft202012Validator
    return validator_for(schema, default=Draft202012Validator)


def _cause(error: ValidationError | SchemaError) -> str:
    """jsonschema's message, which begins with the whole value as Python writes it, made short."""
    rest = error.message.removeprefix(repr(error.instance))
    if rest == error.message:
        return shorten(rest, 200)
    shown = json.dumps(error.instance, ensure_ascii=False, default=kind_of)
    return shorten(shown) + shorten(rest, 200)
