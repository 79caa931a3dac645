"""Which environment variables each process of a mesh reads. The orchestrator reads no provider key."""

import re
from dataclasses import dataclass
from typing import Self

from rolemesh_broker.process.meshfile import for_orchestrator
from rolemesh_protocol.mesh.mistakes import walk
from rolemesh_protocol.mesh.parse import parse_mesh
from rolemesh_protocol.mesh.source import read_yaml
from rolemesh_protocol.mesh.variables import LITERAL_SECTIONS

_MENTION = re.compile(r"(?<!\$)\$\{([A-Za-z_]\w*)", re.ASCII)
_USUAL_KEYS = {
    "openai": ("OPENAI_API_KEY",),
    "anthropic": ("ANTHROPIC_API_KEY",),
    "google": ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
}


@dataclass(frozen=True)
class Variables:
    orchestrator: set[str]
    roles: dict[str, set[str]]

    @classmethod
    def of(cls, text: str, filename: str) -> Self:
        """From the text of a mesh file alone, so that all machines get the same answer. Raises InvalidMesh."""
        mesh = parse_mesh(text, filename=filename, environ={}, needs=lambda _: False).mesh
        orchestrator = {hook.secret_env for hook in mesh.webhooks.values() if hook.secret_env}
        # A handler may ask any model, so each worker gets the keys of all.
        workers = {model.api_key_env for model in mesh.models.values() if model.api_key_env}
        workers |= {server.api_key_env for server in mesh.mcp_servers.values() if server.api_key_env}
        for model in mesh.models.values():
            if not (model.api_key_env or model.base_url):
                workers.update(_USUAL_KEYS.get(model.provider, ()))
        roles = {role: set[str]() for role in mesh.roles}
        for path, value in walk(read_yaml(text).data):
            if isinstance(value, str) and path[0] not in LITERAL_SECTIONS and (names := _MENTION.findall(value)):
                if for_orchestrator(path):
                    orchestrator.update(names)
                if path[0] != "webhooks":
                    (roles[str(path[1])] if path[0] == "roles" else workers).update(names)
        return cls(_named(orchestrator), {role: _named(own | workers) for role, own in roles.items()})


def _named(variables: set[str]) -> set[str]:
    """Without those whose own name is still a ${VARIABLE}."""
    return set(filter(str.isidentifier, variables))
