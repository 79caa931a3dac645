"""A definition is the part of a mesh that is stored with a run, so that the run ends under the graph it began with."""

from typing import Self

from rolemesh_protocol import jsonvalue
from rolemesh_protocol.mesh.model import Mesh, RolePolicy, Section, Workflow


class Definition(Section):
    """This holds the workflows and role policies of a mesh. It has no handlers, prompts or secrets."""

    roles: dict[str, RolePolicy]
    workflows: dict[str, Workflow]

    @classmethod
    def of(cls, mesh: Mesh) -> Self:
        policy = set(RolePolicy.model_fields)
        roles = {name: RolePolicy(**role.model_dump(include=policy)) for name, role in mesh.roles.items()}
        return cls(roles=roles, workflows=mesh.workflows)

    def encode(self) -> bytes:
        return jsonvalue.dumps(self.model_dump(exclude_unset=True))

    @classmethod
    def decode(cls, data: bytes) -> Self:
        return cls.model_validate(jsonvalue.loads(data))
