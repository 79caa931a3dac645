"""This module builds a command's request to the supervisor: which programs to run, and in what environment."""

import sys
from collections.abc import Mapping
from pathlib import Path

from rolemesh.local.channel import AttachRequest, Program
from rolemesh.local.env_files import real_environment
from rolemesh.local.folder import folder_beside

ROLEMESH_COMMAND = [sys.executable, "-P", "-m", "rolemesh"]
_DRAIN_SECONDS = 3
_EXIT_SECONDS = 2
_EXTERNAL_STORE_VARIABLES = (
    "ROLEMESH_REDIS_URL",
    "ROLEMESH_REDIS_PASSWORD",
    "ROLEMESH_REDIS_SENTINEL_PASSWORD",
    "ROLEMESH_BROKER_URL",
)


def mesh_programs(mesh_file: Path, *, orchestrator: bool, workers: Mapping[str, int]) -> dict[str, Program]:
    """Return the programs of a mesh, named `orchestrator`, `ROLE.1`, `ROLE.2` and so on.

    Meshes in one folder share a supervisor, so each name starts with `FILE:` unless the file is mesh.yaml.
    """
    prefix = "" if mesh_file.name == "mesh.yaml" else f"{mesh_file.name}:"

    def argv(*words: str) -> list[str]:
        return [*ROLEMESH_COMMAND, *words, "--mesh", str(mesh_file)]

    programs = {f"{prefix}orchestrator": Program("orchestrator", argv("orchestrator"))} if orchestrator else {}
    for role, count in workers.items():
        for number in range(1, count + 1):
            programs[f"{prefix}{role}.{number}"] = Program("worker", argv("worker", role))
    return programs


def request_for(mesh_file: Path, programs: Mapping[str, Program], *, embedded: bool = True) -> AttachRequest:
    """Ask for the programs to run in this process's environment and working directory.

    Unless `embedded`, they use the store that the environment names.
    """
    dropped = _EXTERNAL_STORE_VARIABLES if embedded else ()
    # An empty variable counts as unset, and keeps the value in `.env` from being read.
    env = {name: "" if name in dropped else value for name, value in real_environment().items()}
    if embedded:
        env.pop("ROLEMESH_REDIS_URL", None)  # The supervisor sets it.
        env["ROLEMESH_DATABASE_URL"] = folder_beside(mesh_file).database_url
    env["ROLEMESH_LOG_FORMAT"] = "json"
    env.setdefault("PYTHONUNBUFFERED", "1")  # Otherwise a handler's print() shows only when its worker exits.
    drain = env.get("ROLEMESH_DRAIN")
    env["ROLEMESH_DRAIN"] = drain or f"{_DRAIN_SECONDS}s"
    grace = (_seconds(drain) if drain else _DRAIN_SECONDS) + _EXIT_SECONDS
    return AttachRequest(str(mesh_file), dict(programs), str(Path.cwd()), env, grace, embedded)


def _seconds(drain: str) -> float:
    from rolemesh_protocol.duration import parse_duration  # This loads Pydantic, which is slow.

    try:
        return parse_duration(drain)
    except ValueError:  # The processes will report the invalid value when they start.
        return _DRAIN_SECONDS
