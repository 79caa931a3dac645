"""This module parses the text of mesh.yaml into a checked mesh, or raises one error that lists its mistakes."""

from collections.abc import Callable, Mapping
from typing import Any

from rolemesh_protocol.key_paths import KeyPath, Mistake, value_at
from rolemesh_protocol.mesh.checks import check_mesh
from rolemesh_protocol.mesh.document import MeshDocument, report_mistakes
from rolemesh_protocol.mesh.parsing.model_errors import validate
from rolemesh_protocol.mesh.parsing.variables import substitute
from rolemesh_protocol.mesh.parsing.yaml_numbers import check_numbers
from rolemesh_protocol.mesh.parsing.yaml_reader import read_yaml

__all__ = ["MeshDocument", "parse_mesh"]

# These are valid entries for each kind of place, where "*" is any name. One replaces an entry that has the wrong
# shape, so that the rest of the file can still be checked.
_PLACEHOLDERS: dict[tuple[str, ...], dict[str, Any]] = {
    ("limits", "*"): {},
    ("models", "*"): {"model": "_"},
    ("tools", "*"): {},
    ("mcp_servers", "*"): {},
    ("webhooks", "*"): {"url": ""},
    ("roles", "*"): {},
    ("workflows", "*", "steps", "*"): {"value": None},
    ("workflows", "*"): {"steps": {"_": {"value": None}}},
}


def parse_mesh(
    text: str,
    *,
    filename: str,
    environ: Mapping[str, str],
    needs: Callable[[KeyPath], bool] = lambda path: True,
    workflows: bool = True,
) -> MeshDocument:
    """Parse and check mesh.yaml. Raises InvalidMesh.

    `needs` says whether this process uses the value at a key path, and an unset variable is a mistake only there.
    Elsewhere the key keeps its default, or stays as written if it has none, and `MeshDocument.require` reports it
    later. A process that runs no workflows passes `workflows=False` to save the time of checking them.
    """
    source = read_yaml(text)
    if source.mistakes:
        raise report_mistakes(source.mistakes, filename, source.lines, {})
    rewritten = list(check_numbers(source.data, source.rewritten))
    variables = substitute(source.data, environ, needs)
    mesh, shape_mistakes = validate(source.data)
    unknown = set(variables.unresolved)
    if mesh is None:
        unknown |= _replace_invalid_entries(source.data, shape_mistakes)
        mesh, _ = validate(source.data)
    mistakes = rewritten + variables.mistakes + shape_mistakes
    if mesh is not None:
        mistakes += check_mesh(mesh, unknown, workflows=workflows)
    if mesh is None or mistakes:
        raise report_mistakes(mistakes, filename, source.lines, variables.from_environment)
    return MeshDocument(variables.restore(mesh), filename, source.lines, tuple(variables.tolerated))


def _replace_invalid_entries(data: Any, mistakes: list[Mistake]) -> set[KeyPath]:
    """Put a placeholder in the place of each entry that has a mistake, and return the paths of those entries."""
    entries: dict[KeyPath, Any] = {}
    for mistake in mistakes:
        general = tuple("*" if depth % 2 else key for depth, key in enumerate(mistake.path))
        if place := next((place for place in _PLACEHOLDERS if general[: len(place)] == place), None):
            entries[mistake.path[: len(place)]] = _PLACEHOLDERS[place]
    for path in sorted(entries, key=len, reverse=True):
        value_at(data, path[:-1])[path[-1]] = entries[path]
    return set(entries)
