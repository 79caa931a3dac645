"""This module runs one agent, with those that it hands off to and those that it uses as tools.

The SDK takes a run's model from `RunConfig`, but has no such setting for tools. So each agent runs as a copy whose
`get_all_tools` returns journalled tools, and whose hand-offs lead to further copies.
"""

import copy
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from agents import (
    Agent,
    FunctionTool,
    Handoff,
    ItemHelpers,
    ModelSettings,
    RunConfig,
    RunContextWrapper,
    Runner,
    RunResult,
    Tool,
    ToolErrorFormatterArgs,
    UserError,
)
from agents.run_config import CallModelData
from agents.sandbox import SandboxAgent
from agents.tool_context import ToolContext

from rolemesh_agents.calls.call_quota import DEFAULT_MODEL_CALLS
from rolemesh_agents.integrations.calls import AgentCalls
from rolemesh_agents.integrations.openai_agents import default_client
from rolemesh_agents.integrations.openai_agents.copies import extended
from rolemesh_agents.integrations.openai_agents.mcp_servers import journalled_server
from rolemesh_agents.integrations.openai_agents.model import MeshModel
from rolemesh_agents.integrations.openai_agents.tools import JournalledTool, resolved, runs_agent
from rolemesh_agents.models.chat import Chat, Reply
from rolemesh_protocol.conversion.declared_type import ANY_JSON
from rolemesh_protocol.errors import CallFailed
from rolemesh_protocol.messages.result import Usage


def _without_timeout(settings: ModelSettings | None) -> ModelSettings:
    """After a timeout the SDK would ask again, while the first call is still being paid for."""
    never = ModelSettings(timeout=1e9)  # None would not override an agent's own timeout.
    return settings.resolve(never) if settings else never


class _AgentCopy:
    """This extends a copy of an agent."""

    original: Agent[Any]
    mesh_run: "AgentRun"

    def clone(self, **changes: Any) -> Agent[Any]:
        return self.original.clone(**changes)

    async def get_all_tools(self, run_context: RunContextWrapper[Any]) -> list[Tool]:
        tools = await super().get_all_tools(run_context)  # type: ignore[misc]
        return await self.mesh_run.begin_turn(self.original, tools)


class AgentRun:
    """This class holds the copies and the stream of one run."""

    def __init__(self, calls: AgentCalls, model: str, config: RunConfig) -> None:
        self._calls = calls
        self._model = model
        self._user_config = config
        self._agents: dict[int, Agent[Any]] = {}
        self._tools: dict[int, tuple[FunctionTool, FunctionTool]] = {}
        """Each of the user's tools and its copy. Keeping the first stops its id from being reused."""
        self._tool_errors: dict[str, Exception] = {}
        self._stream = calls.open_stream()
        self._holds_text = False
        """Whether a guardrail may yet refuse the text, which is then streamed only at the end."""

    async def run(self, agent: Agent[Any], prompt: Any, **options: Any) -> RunResult:
        try:
            with default_client.routed_to(self._calls, self._model):
                result = await Runner.run(self._copy_of(agent), prompt, run_config=self._config(self._ask), **options)
        except UserError as error:
            if isinstance(error.__cause__, CallFailed):  # The SDK wraps what a tool raises.
                raise error.__cause__ from None
            raise
        if self._stream:
            self._stream.finish(result.final_output)
        return result

    def _config(self, ask: Callable[[Chat], Awaitable[Reply]]) -> RunConfig:
        config = copy.copy(self._user_config)
        config.model = MeshModel(self._calls, self._model, ask)
        config.tool_error_formatter = self._note_error
        if config.model_settings and config.model_settings.timeout:
            config.model_settings = _without_timeout(config.model_settings)
        return config

    async def _ask(self, chat: Chat) -> Reply:
        return await self._calls.ask(self._model, chat, stream=None if self._holds_text else self._stream)

    async def _note_error(self, failure: ToolErrorFormatterArgs[Any]) -> str | None:
        if failure.error:
            self._tool_errors[failure.call_id] = failure.error
        formatter = self._user_config.tool_error_formatter
        return await resolved(formatter(failure)) if formatter else None

    def _copy_of(self, agent: Agent[Any]) -> Agent[Any]:
        if isinstance(agent, _AgentCopy):  # It is the `last_agent` of an earlier result.
            agent = agent.original
        if id(agent) not in self._agents:
            copied = self._agents[id(agent)] = extended(agent, _AgentCopy, mesh_run=self)
            if agent.model_settings.timeout:
                copied.model_settings = _without_timeout(agent.model_settings)
            copied.mcp_servers = [journalled_server(server, self._calls) for server in agent.mcp_servers]
            copied.handoffs = [self._handoff(each) for each in agent.handoffs]
        return self._agents[id(agent)]

    def _handoff(self, target: Agent[Any] | Handoff[Any, Any]) -> Agent[Any] | Handoff[Any, Any]:
        if not isinstance(target, Handoff):
            return self._copy_of(target)

        async def hand_off(context: RunContextWrapper[Any], arguments: str) -> Agent[Any]:
            return self._copy_of(await target.on_invoke_handoff(context, arguments))

        copied = copy.copy(target)
        copied.on_invoke_handoff = hand_off
        return copied

    async def begin_turn(self, agent: Agent[Any], tools: list[Tool]) -> list[Tool]:
        """Return the tools that the agent gets in place of these. The model refuses any that is no function tool."""
        if isinstance(agent, SandboxAgent):
            await self._calls.refuse("SandboxAgent")
        config = self._user_config
        guardrails = agent.input_guardrails or agent.output_guardrails or config.input_guardrails
        if (guardrails or config.output_guardrails) and self._calls.role.stream != "drafts":
            self._holds_text = True
        return [self._journalled(tool) if isinstance(tool, FunctionTool) else tool for tool in tools]

    def _journalled(self, tool: FunctionTool) -> FunctionTool:
        if id(tool) not in self._tools:
            wrap_call = (
                self._call_agent_tool
                if runs_agent(tool)
                else partial(default_client.inside_tool, self._calls, self._model)
            )
            self._tools[id(tool)] = (tool, JournalledTool(tool, self._calls, self._tool_errors, wrap_call).as_tool())
        return self._tools[id(tool)][1]

    async def _call_agent_tool(self, context: ToolContext[Any], invoke: Callable[[], Awaitable[Any]]) -> Any:
        """`as_tool` does not expose its agent, and always runs the original. Only its `RunConfig` can be chosen.

        That configuration learns the agent from its input filter. If the agent has tools or hand-offs, the model runs
        a copy of it to the end, and gives the original the copy's answer as its only reply.
        """
        seen: list[CallModelData[Any]] = []
        results: list[RunResult] = []

        async def record_input(data: CallModelData[Any]) -> Any:
            seen.append(data)
            own_filter = self._user_config.call_model_input_filter
            if own_filter and not _has_tools_or_handoffs(data.agent):
                return await resolved(own_filter(data))
            return data.model_data

        async def ask(chat: Chat) -> Reply:
            data = seen[-1]
            if not _has_tools_or_handoffs(data.agent):
                return await self._calls.ask(self._model, chat)
            inner = AgentRun(self._calls, self._model, self._user_config)
            copied = inner._copy_of(data.agent)
            copied.input_guardrails = []  # The original runs its guardrails.
            copied.output_guardrails = []
            turns = max_turns(self._calls)
            results.append(await inner.run(data.agent, data.model_data.input, context=data.context, max_turns=turns))
            return _as_reply(results[-1])

        config = context.run_config = self._config(ask)
        config.call_model_input_filter = record_input
        config.model_settings = _without_timeout(config.model_settings)
        output = await invoke()
        took_turns = results and len(results[-1].raw_responses) > 1 and context.tool_call_id not in self._tool_errors
        if took_turns and output not in (results[-1].final_output, _as_reply(results[-1]).text):
            # An extractor has made this output from the last message alone, and may have needed the others.
            await self._calls.refuse(f"`custom_output_extractor` on {context.tool_name}, whose agent calls tools")
        return output


def max_turns(calls: AgentCalls) -> int:
    """The role's `max_tool_calls` bounds a run for which the user has chosen no `max_turns`."""
    return (calls.role.max_tool_calls or DEFAULT_MODEL_CALLS) + 1


def _has_tools_or_handoffs(agent: Agent[Any]) -> bool:
    return bool(agent.tools or agent.mcp_servers or agent.handoffs)


def _as_reply(result: RunResult) -> Reply:
    used = result.context_wrapper.usage
    text = result.final_output
    if not isinstance(text, str):
        text = ItemHelpers.text_message_outputs(result.new_items[-1:]) or ANY_JSON.dump(text).decode()
    return Reply(text, usage=Usage(input_tokens=used.input_tokens, output_tokens=used.output_tokens))
