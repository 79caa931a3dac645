"""These checks apply to entries of several sections of mesh.yaml."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rolemesh_protocol.key_paths import KeyPath, Mistake, format_path
from rolemesh_protocol.mesh.model import Mesh, Section, Step
from rolemesh_protocol.wording import choose, listing

_WHERE_DEFINED = {"MCP server": "`mcp_servers`", "namespace": "`memories`", "board key": "a workflow's `board`"}


@dataclass(frozen=True)
class PartialMesh:
    """In this mesh, the `unknown` paths hold placeholders for unset variables or for entries of the wrong shape."""

    mesh: Mesh
    unknown: Collection[KeyPath]

    def knows(self, *path: str | int) -> bool:
        return not any(path[:end] in self.unknown for end in range(len(path) + 1))


def cache_settings(step: Step) -> dict[str, str]:
    """Return the keys through which the step uses cached results, each with the way that messages quote it."""
    settings = {"cache": "`cache`"} if step.cache else {}
    if step.on_error == "cached":
        settings["on_error"] = "`on_error: cached`"
    return settings


def check_import(reference: str | None, path: KeyPath, example: str = "classify") -> Iterator[Mistake]:
    """Check that the reference has the form `module:name`."""
    if reference is None:
        return
    module, _, name = reference.partition(":")
    if module.endswith(".py") or not all(part.isidentifier() for part in f"{module}.{name}".split(".")):
        fix = f"Write module:name, like {path[0]}:{example} for {example} in {path[0]}.py"
        yield Mistake(path, f"{format_path(path)} is {reference!r}", fix)


def check_name(kind: str, name: str | None, known: Collection[str], path: KeyPath) -> Iterator[Mistake]:
    """Check that the name is among the known ones. `kind` is what messages call it, such as "role"."""
    if name is not None and name not in known:
        fix = choose(name, known, "Define it under " + _WHERE_DEFINED.get(kind, f"`{kind}s`"))
        yield Mistake(path, f"{format_path(path)} names an unknown {kind} {name!r}", fix)


def check_names(kind: str, names: Sequence[str], known: Collection[str], path: KeyPath) -> Iterator[Mistake]:
    """Check that each name is known, and appears only once."""
    seen = set()
    for index, name in enumerate(names):
        at = (*path, index)
        yield from check_name(kind, name, known, at)
        if name in seen and name in known:
            yield Mistake(at, f"{format_path(at)} repeats {name!r}", "Name each once")
        seen.add(name)


def check_one_of(entry: Section, keys: Sequence[str], path: KeyPath) -> Iterator[Mistake]:
    """Check that the entry has exactly one of these keys."""
    given = [key for key in keys if getattr(entry, key) not in (None, ())]
    if len(given) != 1:
        problem = " and ".join(given) or f"no {' or '.join(keys)}"
        yield Mistake(path, f"{format_path(path)} has {problem}", f"Give it exactly one of {listing(keys)}")


def check_only_with(entry: Section, owner: str, keys: Sequence[str], path: KeyPath) -> Iterator[Mistake]:
    """Check that the entry has these keys only if it also has the key `owner`."""
    if not getattr(entry, owner):
        for key in keys:
            if entry.has(key) and getattr(entry, key) is not None:
                fix = f"Remove it: it goes only with `{owner}`"
                yield Mistake((*path, key), f"{format_path(path)} has `{key}` but no `{owner}`", fix)


def check_inline_schema(schema: dict[str, Any] | None, path: KeyPath) -> Iterator[Mistake]:
    if schema is not None:
        from rolemesh_protocol.mesh.checks.schemas import check_schema  # Only a mesh with a schema loads the validator.

        yield from check_schema(schema, path)
