"""This module puts every agent that a run may start on the mesh, and refuses any other request to a model.

A tool delegates by calling another agent's `run`, and Pydantic AI passes nothing on to that agent. So each agent in
the process is overridden for as long as the run lasts. An override holds only in the run's own context.
"""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import Context, copy_context
from functools import lru_cache
from typing import Any

from pydantic_ai import AbstractToolset, Agent, CombinedToolset, FunctionToolset, UserError, models
from pydantic_ai.agent import AbstractAgent

from rolemesh_agents.integrations.instances import instances_of
from rolemesh_agents.integrations.pydantic_ai.current_run import CURRENT_RUN, AgentRun, agent_code, in_agent_code
from rolemesh_agents.integrations.pydantic_ai.durability import RolemeshDurability
from rolemesh_agents.integrations.pydantic_ai.model import MESH_MODEL
from rolemesh_protocol.errors import CallFailed, Code


class _OnlyThroughTheMesh:
    """This is a value for Pydantic AI's setting ALLOW_MODEL_REQUESTS. It is false in an agent's own code.

    That setting is the only thing that all of Pydantic AI's models consult before a request.
    """

    def __bool__(self) -> bool:
        if not in_agent_code():
            return True
        message = (
            "the agent's code asked a model of its own, which Rolemesh can neither meter nor replay. "
            "Create an agent that a tool runs when its module is imported, or run it with ctx.run_agent"
        )
        CURRENT_RUN.get().calls.fail_soon(CallFailed(Code.MISCONFIGURED, message))
        return False


@contextmanager
def on_the_mesh(agent: AbstractAgent[Any, Any], run: AgentRun) -> Iterator[None]:
    """Inside this block, the agent and those that it starts make their calls through the mesh. Raises UserError."""
    if models.ALLOW_MODEL_REQUESTS is True:
        models.ALLOW_MODEL_REQUESTS = _OnlyThroughTheMesh()  # type: ignore[assignment]
    with ExitStack() as stack:
        for variable, value in _all_overridden(len(sys.modules), next(reversed(sys.modules.values()))).items():
            stack.callback(variable.reset, variable.set(value))
        stack.enter_context(overridden(agent))
        stack.enter_context(agent_code(run))
        yield


def overridden(agent: AbstractAgent[Any, Any]) -> AbstractContextManager[None]:
    """Entering this raises UserError if one of the agent's capabilities cannot run durably."""
    own = agent.effective_root_capability.capabilities
    if any(isinstance(capability, RolemeshDurability) for capability in own):
        return agent.override(model=MESH_MODEL)
    return agent.override(model=MESH_MODEL, capabilities=[*own, RolemeshDurability()])


def _all_agents() -> list[Agent[Any, Any]]:
    """An agent whose constructor has failed, or is still running, lacks its attributes and is left out."""
    found = instances_of(Agent)
    return [agent for agent in found if hasattr(agent, "toolsets") and hasattr(agent, "effective_root_capability")]


def all_toolsets() -> list[AbstractToolset[Any]]:
    return [leaf for agent in _all_agents() for toolset in agent.toolsets for leaf in _leaves(toolset)]


def all_tool_names() -> set[str]:
    return {name for toolset in all_toolsets() if isinstance(toolset, FunctionToolset) for name in toolset.tools}


def _leaves(toolset: AbstractToolset[Any]) -> list[AbstractToolset[Any]]:
    if isinstance(toolset, CombinedToolset):
        return [leaf for inner in toolset.toolsets for leaf in _leaves(inner)]
    return [toolset]


@lru_cache(maxsize=1)
def _all_overridden(*_imported: object) -> Context:
    """The context variables that override all agents. They are found again only after a module has been imported."""

    def override_all() -> Context:
        with ExitStack() as stack:
            for agent in _all_agents():
                with suppress(UserError, AttributeError):  # If a run starts this agent, its first request is refused.
                    stack.enter_context(overridden(agent))
            return copy_context()

    return Context().run(override_all)
