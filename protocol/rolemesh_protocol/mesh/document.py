"""A mesh document is a parsed mesh.yaml that still knows the line of each key, so that messages can point to it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rolemesh_protocol.errors import InvalidMesh
from rolemesh_protocol.key_paths import KeyPath, Mistake, format_path
from rolemesh_protocol.mesh.model import Mesh
from rolemesh_protocol.mesh.secret_values import without_addresses

MAX_MISTAKES_SHOWN = 50


@dataclass(frozen=True)
class MeshDocument:
    """This holds a checked mesh, with the name of its file and the line of each key."""

    mesh: Mesh
    filename: str
    lines: Mapping[KeyPath, int] = field(repr=False)
    unset: tuple[Mistake, ...] = field(default=(), repr=False)
    """The unset variables that this process did not need when it read the file."""

    def locate(self, *path: str | int) -> str:
        """Return the place of a key, like "mesh.yaml:12"."""
        return f"{self.filename}:{line_of(self.lines, path)}"

    def require(self, *prefix: str | int) -> None:
        """Raise InvalidMesh if a variable under this key path was unset. Call this before using the values there."""
        if mistakes := [mistake for mistake in self.unset if mistake.path[: len(prefix)] == prefix]:
            raise report_mistakes(mistakes, self.filename, self.lines, {})


def line_of(lines: Mapping[KeyPath, int], path: KeyPath) -> int:
    """Return the line on which the key is written, or else that of the nearest key that holds it."""
    return next((lines[path[:end]] for end in range(len(path), -1, -1) if path[:end] in lines), 1)


def report_mistakes(
    mistakes: list[Mistake], filename: str, lines: Mapping[KeyPath, int], from_environment: Mapping[KeyPath, str]
) -> InvalidMesh:
    """Make one error that lists the mistakes in line order.

    It quotes no webhook address and no value that came from the environment, because those may be secrets.
    """
    line_by_text = {}
    for mistake in mistakes:
        path, problem, fix = mistake.path, mistake.problem, mistake.fix
        if path in from_environment:
            problem = f"{format_path(path)} cannot use the value that it gets from {from_environment[path]}"
        if path[:1] == ("webhooks",) and any("://" in str(key) for key in path):
            problem, fix = "a webhook's address is written as a key", "Write it like `NAME: {url: ADDRESS}`"
        elif not path or path[0] == "webhooks":
            problem = without_addresses(problem)
        line = mistake.line or line_of(lines, path)
        line_by_text[f"{filename}:{line}: {problem}. {fix}"] = line
    shown = sorted(line_by_text, key=line_by_text.__getitem__)[:MAX_MISTAKES_SHOWN]
    if len(line_by_text) > len(shown):
        shown.append(f"{filename}: and {len(line_by_text) - len(shown):,} more mistakes")
    return InvalidMesh("\n".join(shown))
