"""This module reads mesh.yaml. A process needs only the environment variables of the settings that it uses."""

import os
from collections.abc import Callable
from pathlib import Path

from rolemesh_protocol.errors import InvalidMesh
from rolemesh_protocol.mesh.model import RolePolicy
from rolemesh_protocol.mesh.parsing.parser import MeshDocument, parse_mesh

SettingFilter = Callable[[tuple[str | int, ...]], bool]
"""A filter takes the path of a setting in mesh.yaml, and returns whether this process uses that setting."""

_DISPATCH_ONLY = ("timeout", "queue_timeout", "retries", "backoff", "breaker", "min_confidence", "max_depth")


def everything(_path: tuple[str | int, ...]) -> bool:
    return True


def for_client(path: tuple[str | int, ...]) -> bool:
    return path == ("name",)


def for_orchestrator(path: tuple[str | int, ...]) -> bool:
    if path[0] in ("models", "tools", "mcp_servers"):
        return False
    return path[0] != "roles" or path[2] in (*RolePolicy.model_fields, "breaker", "memory")


def for_worker(role: str) -> SettingFilter:
    return lambda path: for_client(path) or (path[:2] == ("roles", role) and path[2] not in _DISPATCH_ONLY)


def read_mesh(path: Path, needs: SettingFilter = everything, *, workflows: bool = True) -> MeshDocument:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        raise InvalidMesh(
            f"{path} does not exist. Name the file with --mesh, or start a project with `rolemesh init`"
        ) from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidMesh(f"{path}:{line}: the file is not UTF-8 text. Save it as UTF-8") from None
    except OSError as error:
        raise InvalidMesh(f"{path} cannot be read: {error.strerror}") from None
    return parse_mesh(text, filename=str(path), environ=os.environ, needs=needs, workflows=workflows)
