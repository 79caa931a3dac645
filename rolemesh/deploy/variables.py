"""This module finds which environment variables of mesh.yaml each process reads. Provider keys are not among them."""

import re
from dataclasses import dataclass
from typing import Self

from rolemesh_broker.process.mesh_file import for_client, for_orchestrator
from rolemesh_protocol.key_paths import walk
from rolemesh_protocol.mesh.parsing.parser import parse_mesh
from rolemesh_protocol.mesh.parsing.variables import LITERAL_SECTIONS
from rolemesh_protocol.mesh.parsing.yaml_reader import read_yaml

_MENTION = re.compile(r"(?<!\$)\$\{([A-Za-z_]\w*)", re.ASCII)


@dataclass(frozen=True)
class ProcessVariables:
    """The names of the variables that the orchestrator, the API and the workers of each role need."""

    orchestrator: set[str]
    api: set[str]
    roles: dict[str, set[str]]

    @classmethod
    def of(cls, text: str, filename: str) -> Self:
        """Use only the text of the mesh file, so that all machines get the same answer. Raises InvalidMesh."""
        mesh = parse_mesh(text, filename=filename, environ={}, needs=lambda _: False).mesh
        orchestrator = {hook.secret_env for hook in mesh.webhooks.values() if hook.secret_env}
        api = set[str]()
        roles = {role: set[str]() for role in mesh.roles}
        for path, value in walk(read_yaml(text).data):
            if isinstance(value, str) and path[0] not in LITERAL_SECTIONS and (names := _MENTION.findall(value)):
                if for_orchestrator(path):
                    orchestrator.update(names)
                if for_client(path):
                    api.update(names)
                if path[0] == "roles":
                    roles[str(path[1])].update(names)
                elif path[0] != "webhooks":
                    roles = {role: own.union(names) for role, own in roles.items()}
        return cls(set(filter(str.isidentifier, orchestrator)), api, roles)
