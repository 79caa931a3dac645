"""Which of the variables in mesh.yaml each process reads. Provider keys are not among them."""

import re
from dataclasses import dataclass
from typing import Self

from rolemesh_broker.process.meshfile import for_client, for_orchestrator
from rolemesh_protocol.mesh.mistakes import walk
from rolemesh_protocol.mesh.parse import parse_mesh
from rolemesh_protocol.mesh.source import read_yaml
from rolemesh_protocol.mesh.variables import LITERAL_SECTIONS

_MENTION = re.compile(r"(?<!\$)\$\{([A-Za-z_]\w*)", re.ASCII)


@dataclass(frozen=True)
class Variables:
    orchestrator: set[str]
    api: set[str]
    roles: dict[str, set[str]]

    @classmethod
    def of(cls, text: str, filename: str) -> Self:
        """From the text of a mesh file alone, so that all machines get the same answer. Raises InvalidMesh."""
        mesh = parse_mesh(text, filename=filename, environ={}, needs=lambda _: False).mesh
        orchestrator = {hook.secret_env for hook in mesh.webhooks.values() if hook.secret_env}
        workers, api = set[str](), set[str]()
        roles = {role: set[str]() for role in mesh.roles}
        for path, value in walk(read_yaml(text).data):
            if isinstance(value, str) and path[0] not in LITERAL_SECTIONS and (names := _MENTION.findall(value)):
                if for_orchestrator(path):
                    orchestrator.update(names)
                if for_client(path):
                    api.update(names)
                if path[0] != "webhooks":
                    (roles[str(path[1])] if path[0] == "roles" else workers).update(names)
        roles = {role: own | workers for role, own in roles.items()}
        return cls(set(filter(str.isidentifier, orchestrator)), api, roles)
