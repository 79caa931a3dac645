"""These Pydantic models define the sections and keys of mesh.yaml."""

from rolemesh_protocol.mesh.model.base import Name, Section
from rolemesh_protocol.mesh.model.limits import Budget, Limit, LimitedSection, LimitUse
from rolemesh_protocol.mesh.model.memory import Namespace, RoleMemory
from rolemesh_protocol.mesh.model.mesh import Mesh
from rolemesh_protocol.mesh.model.patterns import Arbiter, BoardKey, Debate, PlanRule, ReviewRule, Trigger, Vote
from rolemesh_protocol.mesh.model.resources import ApprovalRule, McpServer, Model, Price, Tool, Webhook
from rolemesh_protocol.mesh.model.roles import BreakerPolicy, Guard, Guards, Role, RolePolicy
from rolemesh_protocol.mesh.model.workflows import Human, Step, Undo, UseRole, UseValue, Workflow

__all__ = [
    "ApprovalRule",
    "Arbiter",
    "BoardKey",
    "BreakerPolicy",
    "Budget",
    "Debate",
    "Guard",
    "Guards",
    "Human",
    "Limit",
    "LimitUse",
    "LimitedSection",
    "McpServer",
    "Mesh",
    "Model",
    "Name",
    "Namespace",
    "PlanRule",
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
