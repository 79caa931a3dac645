"""This module checks an agent of the OpenAI Agents SDK, and runs it for an agent role or a handler."""

import typing
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import agents
from agents import Agent, AgentOutputSchema, AgentOutputSchemaBase, Handoff, RunConfig, RunResult
from agents.sandbox import SandboxAgent
from agents.tracing.processors import default_processor

from rolemesh_agents.integrations.calls import AgentCalls
from rolemesh_agents.integrations.instances import instances_of
from rolemesh_agents.integrations.openai_agents.model import request_fields
from rolemesh_agents.integrations.openai_agents.run import AgentRun, max_turns
from rolemesh_agents.integrations.openai_api import responses
from rolemesh_agents.models.chat import UserMessage
from rolemesh_protocol.errors import CallFailed, Code, InvalidInput, InvalidMesh

_TRIPWIRES = (agents.InputGuardrailTripwireTriggered, agents.OutputGuardrailTripwireTriggered)
_TOOL_TRIPWIRES = (agents.ToolInputGuardrailTripwireTriggered, agents.ToolOutputGuardrailTripwireTriggered)


class OpenAIAgentsAdapter:
    """This adapter knows in advance only the agents that `handoffs` names directly. The SDK hides all others."""

    def __init__(self, agent: Agent[Any]) -> None:
        self._agent = agent
        known = list(_with_handoffs(agent, set()))
        for each in known:
            _check(each)
        hides_agents = any(isinstance(target, Handoff) for each in known for target in each.handoffs)
        hints = tuple(map(_output_type, known))
        self.output_type: Any = Any if hides_agents or Any in hints else typing.Union[hints]  # noqa: UP007

    @property
    def may_have_more_tools(self) -> bool:
        return any(getattr(agent, "mcp_servers", None) for agent in instances_of(Agent))

    async def run(self, calls: AgentCalls, model: str, prompt: Any, **options: Any) -> RunResult:
        config = options.pop("run_config", None) or RunConfig()
        if isinstance(config, dict):
            config = RunConfig(**config)
        stateful = {name: options.get(name) for name in ("session", "auto_previous_response_id")}
        for name, value in (stateful | {"sandbox": config.sandbox, "input_queue": config.input_queue}).items():
            if value not in (None, False):
                await calls.refuse(f"`{name}`")
        if isinstance(prompt, agents.RunState):
            await calls.refuse("a `RunState`")
        if not _tracing_is_set_up(config):
            config = replace(config, tracing_disabled=True)
        return await AgentRun(calls, model, config).run(self._agent, [] if prompt is None else prompt, **options)

    async def answer(self, calls: AgentCalls, model: str, message: UserMessage, earlier: Any) -> tuple[Any, Any]:
        """The conversation goes on with the agent that answered last."""
        agent, items = earlier or (self._agent, [])
        config = RunConfig(tool_not_found_behavior="return_error_to_model")
        config.tracing_disabled = not _tracing_is_set_up(config)
        rejected: list[agents.RunErrorHandlerInput[Any]] = []
        options = {"max_turns": max_turns(calls), "error_handlers": {"invalid_final_output": rejected.append}}
        try:
            result = await AgentRun(calls, model, config).run(agent, [*items, _user_item(message)], **options)
        except agents.ModelBehaviorError:
            if not rejected:
                raise
            so_far = rejected[-1].run_data
            return InvalidInput("it is not JSON that matches the schema"), (so_far.last_agent, so_far.history)
        except _TRIPWIRES as error:
            name = error.guardrail_result.guardrail.get_name()
            raise CallFailed(Code.BLOCKED, f"the agent's guardrail {name} stopped it") from None
        except _TOOL_TRIPWIRES as error:
            raise CallFailed(
                Code.BLOCKED, f"the tool guardrail {error.guardrail.get_name()} stopped the agent"
            ) from None
        except agents.MaxTurnsExceeded:
            why = f"the agent has taken {max_turns(calls)} turns, which is one more than max_tool_calls"
            raise CallFailed(Code.TOO_MANY_CALLS, why) from None
        return result.final_output, (result.last_agent, result.to_input_list())


def _with_handoffs(agent: Agent[Any], seen: set[int]) -> Iterator[Agent[Any]]:
    seen.add(id(agent))
    yield agent
    for target in agent.handoffs:
        if isinstance(target, Agent) and id(target) not in seen:
            yield from _with_handoffs(target, seen)


def _check(agent: Agent[Any]) -> None:
    """Translate a request with the agent's tools and settings, so that `check` refuses what a run would."""
    if isinstance(agent, SandboxAgent):
        raise InvalidMesh(f"the agent {agent.name} is a SandboxAgent, which Rolemesh can neither meter nor replay")
    try:
        fields = request_fields(agent.model_settings, agent.tools)
        responses.read_request(fields | {"input": "", "prompt": agent.prompt, "tool_choice": None, "text": None})
    except CallFailed as failure:
        raise InvalidMesh(f"in the agent {agent.name}, {failure}") from None


def _output_type(agent: Agent[Any]) -> Any:
    declared = agent.output_type
    if isinstance(declared, AgentOutputSchema):
        return declared.output_type or str
    return Any if isinstance(declared, AgentOutputSchemaBase) else declared or str


def _user_item(message: UserMessage) -> dict[str, Any]:
    parts = [{"type": "input_text", "text": message.text}]
    for attached in message.attachments:
        url = attached.url
        is_image = attached.media_type.startswith("image/")
        parts.append(
            {"type": "input_image", "image_url": url} if is_image else {"type": "input_file", "file_data": url}
        )
    return {"role": "user", "content": parts if message.attachments else message.text}


def _tracing_is_set_up(config: RunConfig) -> bool:
    """By default the SDK uploads every run to OpenAI, with the key that is meant for its model."""
    if config.tracing or agents.get_current_trace():
        return True
    return default_processor() not in agents.get_trace_processors()
