"""This module substitutes ${NAME} and ${NAME:-default} in mesh.yaml.

It runs after the YAML is parsed, so that a variable's value cannot change the structure of the file.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rolemesh_protocol.key_paths import KeyPath, Mistake, format_path, value_at, walk
from rolemesh_protocol.mesh.model import Mesh, Section
from rolemesh_protocol.mesh.parsing.field_types import FieldType, field_type_at
from rolemesh_protocol.mesh.secret_values import VARIABLE_KEYS, may_hold_secret
from rolemesh_protocol.wording import shorten

LITERAL_SECTIONS = ("workflows",)
"""Nothing is substituted under these top-level keys."""

_PROMPT_KEYS = (("instructions",), ("roles", "prompt"))
"""Nothing is substituted in these keys either, as a model reads them as written. The paths omit entries' names."""

_VARIABLE = re.compile(
    r"(?P<escaped>\$\$\{)"
    r"|\$\{(?P<name>[A-Za-z_][A-Za-z0-9_]*)(?::-(?P<default>(?:(?!\$\{)[^}])*))?\}"
    r"|(?P<malformed>\$\{(?!\{))"
)
_PLACEHOLDER = "_"


@dataclass
class Substitution:
    """This records what substitution did at each key path, and the mistakes that it found."""

    from_environment: dict[KeyPath, str] = field(default_factory=dict)
    """The text as written, for each value that now holds something from the environment."""
    unresolved: set[KeyPath] = field(default_factory=set)
    """The paths at which a variable had no value."""
    as_written: dict[KeyPath, str] = field(default_factory=dict)
    """The text of each unresolved value that has no default. The data holds a placeholder that passes validation."""
    mistakes: list[Mistake] = field(default_factory=list)
    tolerated: list[Mistake] = field(default_factory=list)
    """The unset variables that this process does not need."""

    def restore(self, mesh: Mesh) -> Mesh:
        """Put the text as written back in the place of each placeholder."""
        for path, written in self.as_written.items():
            mesh = _replaced(mesh, path, written)
        return mesh


def substitute(data: Any, environ: Mapping[str, str], needs: Callable[[KeyPath], bool]) -> Substitution:
    """Substitute variables in `data`, in place."""
    result = Substitution()
    dropped: set[KeyPath] = set()
    for path, written in list(walk(data)):
        if not (isinstance(written, str) and "${" in written and path) or _is_literal(path):
            continue
        expected = field_type_at(data, path)
        holder = value_at(data, path[:-1])
        if not expected.takes_scalar:
            continue
        matches = list(_VARIABLE.finditer(written))
        unset = [m["name"] for m in matches if m["name"] and m["default"] is None and m["name"] not in environ]
        malformed = any(match["malformed"] for match in matches)
        if malformed:
            problem = f"{format_path(path)} has a malformed variable" + (
                "" if may_hold_secret(path) else f": {shorten(written)}"
            )
            fix = "Write ${NAME} or ${NAME:-default}, or $${ for the text ${"
            result.mistakes.append(Mistake(path, problem, fix))
        elif unset:
            problem = f"{format_path(path)} needs the environment variable {unset[0]}, which is not set"
            fix = f"Set it, or write ${{{unset[0]}:-default}}"
            if may_hold_secret(path) and path[-1] in VARIABLE_KEYS:
                fix = "If it holds the secret itself, write its name with no ${ }"
            (result.mistakes if needs(path) else result.tolerated).append(Mistake(path, problem, fix))

        if malformed or unset:
            result.unresolved.add(path)
            if str in expected.options and (expected.default is None or not expected.has_default):
                result.as_written[path] = written
                holder[path[-1]] = _PLACEHOLDER
            else:
                dropped.add(_nearest_optional(data, path))
            continue
        if any(match["name"] and environ.get(match["name"]) for match in matches):
            result.from_environment[path] = written
        text = _VARIABLE.sub(lambda m: "${" if m["escaped"] else environ.get(m["name"]) or m["default"] or "", written)
        if not text and expected.has_default:
            del holder[path[-1]]
        else:
            holder[path[-1]] = _typed(text, expected)
    for path in sorted(dropped, key=len, reverse=True):
        del value_at(data, path[:-1])[path[-1]]
        result.as_written = {at: text for at, text in result.as_written.items() if at[: len(path)] != path}
    result.unresolved |= dropped
    return result


def _is_literal(path: KeyPath) -> bool:
    return path[0] in LITERAL_SECTIONS or path[::2] in _PROMPT_KEYS


def _nearest_optional(data: Any, path: KeyPath) -> KeyPath:
    """Return the nearest optional key to leave out when this value is missing.

    For example, half a `price` is no price.
    """
    return next(path[:end] for end in range(len(path), 0, -1) if field_type_at(data, path[:end]).has_default)


def _typed(text: str, expected: FieldType) -> Any:
    """Convert the text to an integer or boolean if the field takes one.

    Pydantic would not, where text is also allowed.
    """
    if int in expected.options and re.fullmatch(r"[0-9]{1,20}", text):
        return int(text)
    if expected.takes_boolean and text.lower() in ("true", "false"):
        return text.lower() == "true"
    return text


def _replaced(value: Any, path: KeyPath, new: str) -> Any:
    if not path:
        return new
    key, rest = path[0], path[1:]
    if isinstance(value, Section):
        return value.model_copy(update={str(key): _replaced(getattr(value, str(key)), rest, new)})
    if isinstance(key, int):
        return (*value[:key], _replaced(value[key], rest, new), *value[key + 1 :])
    return {**value, key: _replaced(value[key], rest, new)}
