"""The shape of mesh.yaml."""

from rolemesh_protocol.mesh.model.base import Name, Section
from rolemesh_protocol.mesh.model.limits import Budget, Limit, Limited, LimitUse
from rolemesh_protocol.mesh.model.memory import Namespace, RoleMemory
from rolemesh_protocol.mesh.model.mesh import Mesh
from rolemesh_protocol.mesh.model.patterns import Arbiter, BoardKey, Debate, Planning, ReviewRule, Trigger, Vote
from rolemesh_protocol.mesh.model.resources import Approval, McpServer, Model, Price, Tool, Webhook
from rolemesh_protocol.mesh.model.roles import Breaker, Guard, Guards, Role, RolePolicy
from rolemesh_protocol.mesh.model.workflows import Human, Step, Undo, UseRole, UseValue, Workflow

__all__ = [
    "Approval",
    "Arbiter",
    "BoardKey",
    "Breaker",
    "Budget",
    "Debate",
    "Guard",
    "Guards",
    "Human",
    "Limit",
    "LimitUse",
    "Limited",
    "McpServer",
    "Mesh",
    "Model",
    "Name",
    "Namespace",
    "Planning",
    "Price",
    "ReviewRule",
    "Role",
    "RoleMemory",
    "RolePolicy",
    "Section",
    "Step",
    "Tool",
    "Trigger",
    "Undo",
    "UseRole",
    "UseValue",
    "Vote",
    "Webhook",
    "Workflow",
]
