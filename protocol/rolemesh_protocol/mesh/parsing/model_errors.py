"""This module validates mesh.yaml against its Pydantic model, and rewrites the errors in the file's own terms."""

import json
import re
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from rolemesh_protocol.key_paths import KeyPath, Mistake, format_path, value_at, walk
from rolemesh_protocol.mesh.model import Mesh
from rolemesh_protocol.mesh.parsing.field_types import ROOT, FieldType, field_type_at
from rolemesh_protocol.mesh.secret_values import VARIABLE_KEYS, may_hold_secret, not_a_variable
from rolemesh_protocol.wording import kind_of, listing, shorten, suggestion

_NAME_RULE = "A name is up to 64 ASCII letters, digits and _, and does not begin with a digit"
_BOUNDS = {
    "greater_than": "more than",
    "greater_than_equal": "at least",
    "less_than": "less than",
    "less_than_equal": "at most",
}
# Users often write the key that another tool has for the same setting.
_SYNONYMS = {
    **dict.fromkeys(["depends_on", "dependencies", "after", "requires"], "needs"),
    **dict.fromkeys(["if", "condition"], "when"),
    **dict.fromkeys(["with", "args"], "input"),
    "agent": "role",
    "agents": "roles",
    "tasks": "steps",
    "timeout": "deadline",
    **dict.fromkeys(["system", "system_prompt", "instructions"], "prompt"),
    **dict.fromkeys(["api_base", "endpoint", "url"], "base_url"),
    "max_tokens": "max_output_tokens",
    "mcpServers": "mcp_servers",
}
_SECRET_KEYS = ("api_key", "apikey", "apiKey", "key", "token", "secret", "password")


def validate(data: Any) -> tuple[Mesh | None, list[Mistake]]:
    """Return the mesh, or else the mistakes in its shape."""
    found = {mistake.path: mistake for mistake in _booleans_for_numbers(data)}
    try:
        mesh = Mesh.model_validate(data)
    except ValidationError as error:
        details = error.errors(include_url=False)
    else:
        return (None if found else mesh), list(found.values())
    # Each member of a union reports an error. One that accepted the value's type is the most specific, so it wins.
    details.sort(key=lambda detail: detail["type"].endswith(("_type", "_parsing", "literal_error")))
    for detail in details:
        if mistake := _explain(detail, data):
            found.setdefault(mistake.path, mistake)
    return None, list(found.values())


def _booleans_for_numbers(data: Any) -> Iterator[Mistake]:
    """Report each boolean that stands where a number should, because Pydantic would read true as 1."""
    for path, value in walk(data):
        if isinstance(value, bool):
            expected = field_type_at(data, path)
            if int in expected.options or float in expected.options:
                yield _wrong_type(path, expected, value)


def _explain(detail: ErrorDetails, data: Any) -> Mistake | None:
    """Turn one Pydantic error into a mistake. Return None if it is about a union member that the user did not mean."""
    kind = detail["type"]
    path: KeyPath = ()
    expected, value = ROOT, data
    parts = iter(detail["loc"])
    for key in parts:
        section = expected.section(value)
        if key == "[key]" and path[-1:] == (detail["input"],):
            return _invalid_name(path)
        if len(expected.options) > 1:  # In a union, this part of the location names a member and not a key.
            inner = next(parts, None)
            if isinstance(value, list) and expected.takes_list:
                if inner is None and kind.endswith("_type"):
                    return None
            elif section is None:
                kind = kind if inner is None else "union_type"
                break
            elif key != section.__name__:
                return None
            if inner is None:
                break
            key = inner
        if section and kind in ("missing", "extra_forbidden"):
            keys = list(section.model_fields)
            if key not in value:
                misspelt = any(_suggest_key(each, keys) == suggestion(str(key), keys) for each in value.keys() - keys)
                return None if misspelt else Mistake((*path, key), f"{format_path(path)} has no {key!r}", "Add it")
            if key not in keys:
                fix = _secret_advice(str(key), keys) or _suggest_key(str(key), keys)
                if key in ("schedule", "cron") and "triggers" in keys:
                    fix = 'A schedule is a trigger. Write it like `triggers: [{cron: "0 3 * * *"}]`'
                fix = fix or f"The keys here are {listing(keys, most=30)}"
                return Mistake((*path, key), f"unknown key {shorten(str(key))!r} in {format_path(path)}", fix)
        if not isinstance(value, dict | list) or (isinstance(value, dict) and key not in value):
            break
        expected, value, path = expected.child(value, key), value_at(value, (key,)), (*path, key)
    return _wrong_value(path, expected, value_at(data, path), kind, detail)


def _invalid_name(path: KeyPath) -> Mistake:
    name = str(path[-1])
    valid = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")
    example = f". Try {valid!r}" if valid.isidentifier() and len(valid) <= 64 else ""
    return Mistake(path, f"{shorten(name)!r} in {format_path(path[:-1])} is not a name", _NAME_RULE + example)


def _secret_advice(key: str, keys: list[str]) -> str:
    advice = "Keep secrets out of this file: put it in an environment variable, and name that in"
    if key in _SECRET_KEYS and (instead := [each for each in VARIABLE_KEYS if each in keys]):
        return f"{advice} `{instead[0]}`"
    return f"{advice} a model's `api_key_env`" if key == "api_key" else ""


def _suggest_key(key: str, keys: list[str]) -> str:
    return suggestion(_SYNONYMS.get(key, key), keys) or suggestion(key, keys)


def _wrong_value(path: KeyPath, expected: FieldType, value: Any, kind: str, detail: ErrorDetails) -> Mistake | None:
    problem = _describe_value(path, value)
    if kind in _BOUNDS:
        (bound,) = detail["ctx"].values()
        return Mistake(path, problem, f"It must be {_BOUNDS[kind]} {float(bound):,.12g}".replace("1e+12", "10^12"))
    if kind == "string_pattern_mismatch" and path[-1] in VARIABLE_KEYS and value:
        return not_a_variable(path)
    if kind == "string_too_short":
        return Mistake(path, f"{format_path(path)} is empty", "Fill it in")
    if kind == "string_too_long" and path[2:3] == ("triggers",):
        return Mistake(path, problem, f"It must be at most {detail['ctx']['max_length']} characters")
    if kind == "string_pattern_mismatch" and path[0] == "roles" and path[2:] == ("model",):
        return Mistake(path, problem, "Name an entry of `models` here, and give the provider's own name there")
    if kind in ("string_pattern_mismatch", "string_too_long"):
        return Mistake(path, problem, _NAME_RULE)
    if kind == "string_unicode":
        return Mistake(path, f"{format_path(path)} holds half of a surrogate pair", "Write the character itself")
    if kind == "too_short":
        least = detail["ctx"]["min_length"]
        if len(value) >= least:  # Pydantic counts only the valid entries.
            return None
        problem = f"{format_path(path)} has only {len(value)}" if value else f"{format_path(path)} is empty"
        return Mistake(path, problem, "Add at least one entry" if least == 1 else f"Give it at least {least} entries")
    if kind == "too_long":
        return Mistake(
            path, f"{format_path(path)} has {len(value):,} entries", f"The most is {detail['ctx']['max_length']}"
        )
    if kind == "value_error":
        # The model's validators say what is wrong with the value, and then how to write it.
        return Mistake(path, problem, str(detail["ctx"]["error"]).rpartition(". ")[2])
    return _wrong_type(path, expected, value)


def _wrong_type(path: KeyPath, expected: FieldType, value: Any) -> Mistake:
    fix = f"It must be {expected.describe()}"
    if isinstance(value, str):
        if meant := suggestion(value, [each for each in expected.literals if isinstance(each, str)]):
            fix = meant
        elif expected.takes_list and str not in expected.options:
            fix += ": put it in [ ]"
        elif "{{" in value or "${" in value:
            fix += ", not an expression or a variable"
    elif value is None and expected.has_default:
        fix += ". Fill it in, or remove the key"
    elif isinstance(value, int | float) and expected.options == (str,):
        fix += ": put it in quotes"
    elif isinstance(value, list) and fix.endswith("an object"):
        fix += ": write `name:` before each entry, with no dash"
    elif fix.endswith("an object") and (section := expected.section({})):
        fix += f". Its keys are {listing(section.model_fields, most=30)}"
    return Mistake(path, _describe_value(path, value), fix)


def _describe_value(path: KeyPath, value: Any) -> str:
    if value is None:
        return f"{format_path(path)} is empty"
    hidden = isinstance(value, dict | list) or may_hold_secret(path)
    shown = kind_of(value) if hidden else json.dumps(value, ensure_ascii=False)
    return f"{format_path(path)} is {shorten(shown)}"
