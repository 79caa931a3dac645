"""The text of mesh.yaml to a checked Mesh, or to one error that lists its mistakes by line."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rolemesh_protocol.errors import InvalidMesh
from rolemesh_protocol.key_paths import KeyPath, Mistake, format_path, value_at
from rolemesh_protocol.mesh.checks import check_mesh
from rolemesh_protocol.mesh.model import Mesh
from rolemesh_protocol.mesh.parsing.model_errors import validate
from rolemesh_protocol.mesh.parsing.variables import substitute
from rolemesh_protocol.mesh.parsing.yaml_numbers import check_numbers
from rolemesh_protocol.mesh.parsing.yaml_reader import read_yaml
from rolemesh_protocol.mesh.secret_values import without_addresses

MAX_MISTAKES_SHOWN = 50

# A valid entry for each kind of place ("*" is any name). It takes the place of one with the wrong
# shape, so that the rest of the file is still checked.
_STAND_INS: dict[tuple[str, ...], dict[str, Any]] = {
    ("limits", "*"): {},
    ("models", "*"): {"model": "_"},
    ("tools", "*"): {},
    ("mcp_servers", "*"): {},
    ("webhooks", "*"): {"url": ""},
    ("roles", "*"): {},
    ("workflows", "*", "steps", "*"): {"value": None},
    ("workflows", "*"): {"steps": {"_": {"value": None}}},
}


@dataclass(frozen=True)
class MeshDocument:
    mesh: Mesh
    filename: str
    lines: Mapping[KeyPath, int] = field(repr=False)
    unset: tuple[Mistake, ...] = field(default=(), repr=False)
    """The unset variables that were let through when the file was read."""

    def locate(self, *path: str | int) -> str:
        """Like "mesh.yaml:12": where the key is written, or else the nearest key that holds it."""
        return f"{self.filename}:{_line(self.lines, path)}"

    def require(self, *prefix: str | int) -> None:
        """Raises InvalidMesh if a variable under this key path was unset. Call it before using what is there."""
        if mistakes := [mistake for mistake in self.unset if mistake.path[: len(prefix)] == prefix]:
            raise _report(mistakes, self.filename, self.lines, {})


def everything(path: KeyPath) -> bool:
    return True


def parse_mesh(
    text: str,
    *,
    filename: str,
    environ: Mapping[str, str],
    needs: Callable[[KeyPath], bool] = everything,
    workflows: bool = True,
) -> MeshDocument:
    """Raises InvalidMesh.

    `needs` says whether this process uses the value at a key path. An unset variable is a mistake
    only there. Elsewhere the key keeps its default, or stays as written if it has none, and
    `MeshDocument.require` reports it later. A process that uses no `workflows` is spared the time to check them.
    """
    source = read_yaml(text)
    if source.mistakes:
        raise _report(source.mistakes, filename, source.lines, {})
    rewritten = list(check_numbers(source.data, source.rewritten))
    variables = substitute(source.data, environ, needs)
    mesh, misshapen = validate(source.data)
    unknown = set(variables.unresolved)
    if mesh is None:
        unknown |= _replace_entries(source.data, misshapen)
        mesh, _ = validate(source.data)
    mistakes = rewritten + variables.mistakes + misshapen
    if mesh is not None:
        mistakes += check_mesh(mesh, unknown, workflows=workflows)
    if mesh is None or mistakes:
        raise _report(mistakes, filename, source.lines, variables.from_environment)
    return MeshDocument(variables.restore(mesh), filename, source.lines, tuple(variables.tolerated))


def _replace_entries(data: Any, mistakes: list[Mistake]) -> set[KeyPath]:
    entries: dict[KeyPath, Any] = {}
    for mistake in mistakes:
        general = tuple("*" if depth % 2 else key for depth, key in enumerate(mistake.path))
        if place := next((place for place in _STAND_INS if general[: len(place)] == place), None):
            entries[mistake.path[: len(place)]] = _STAND_INS[place]
    for path in sorted(entries, key=len, reverse=True):
        value_at(data, path[:-1])[path[-1]] = entries[path]
    return set(entries)


def _line(lines: Mapping[KeyPath, int], path: KeyPath) -> int:
    return next((lines[path[:end]] for end in range(len(path), -1, -1) if path[:end] in lines), 1)


def _report(
    mistakes: list[Mistake], filename: str, lines: Mapping[KeyPath, int], secret: Mapping[KeyPath, str]
) -> InvalidMesh:
    by_text = {}
    for mistake in mistakes:
        line, problem = mistake.line or _line(lines, mistake.path), mistake.problem
        if mistake.path in secret:
            problem = f"{format_path(mistake.path)} cannot use the value that it gets from {secret[mistake.path]}"
        fix = mistake.fix
        if mistake.path[:1] == ("webhooks",) and any("://" in str(key) for key in mistake.path):
            problem, fix = "a webhook's address is written as a key", "Write it like `NAME: {url: ADDRESS}`"
        elif not mistake.path or mistake.path[0] == "webhooks":
            problem = without_addresses(problem)
        by_text[f"{filename}:{line}: {problem}. {fix}"] = line
    shown = sorted(by_text, key=by_text.__getitem__)[:MAX_MISTAKES_SHOWN]
    if len(by_text) > len(shown):
        shown.append(f"{filename}: and {len(by_text) - len(shown):,} more mistakes")
    return InvalidMesh("\n".join(shown))
