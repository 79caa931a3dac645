"""This module gives the SDK a model whose calls go through the mesh."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import cache
from typing import Any

from agents import (
    AgentOutputSchemaBase,
    FunctionTool,
    Handoff,
    Model,
    ModelResponse,
    ModelSettings,
    ModelTracing,
    Tool,
    TResponseInputItem,
    Usage,
    generation_span,
)
from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseStreamEvent
from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from rolemesh_agents.integrations.calls import AgentCalls
from rolemesh_agents.integrations.openai_agents.default_client import note_metered
from rolemesh_agents.integrations.openai_api import responses
from rolemesh_agents.integrations.openai_api.builder import with_bare_json
from rolemesh_agents.integrations.openai_api.fields import refuse, warn_not_sent
from rolemesh_agents.integrations.openai_api.transport import reply_id
from rolemesh_agents.models.chat import Chat, Reply
from rolemesh_protocol.errors import CallFailed

_SAME_IN_REQUEST = (
    *("temperature", "top_p", "frequency_penalty", "presence_penalty", "parallel_tool_calls", "truncation"),
    *("metadata", "store", "top_logprobs", "context_management", "prompt_cache_retention", "prompt_cache_options"),
)


class MeshModel(Model):
    """The SDK speaks the Responses API, so this model builds such a request and has `responses` translate it."""

    def __init__(self, calls: AgentCalls, name: str, ask: Callable[[Chat], Awaitable[Reply]]) -> None:
        self._calls = calls
        self._name = name
        self._ask = ask

    async def get_response(self, *args: Any, **kwargs: Any) -> ModelResponse:
        response = await self._respond(*args, **kwargs)
        output: list[Any] = [
            (ResponseOutputMessage if item["type"] == "message" else ResponseFunctionToolCall).model_validate(item)
            for item in response["output"]
        ]
        counts = {name: response["usage"][name] for name in ("input_tokens", "output_tokens", "total_tokens")}
        return ModelResponse(output, Usage(requests=1, **counts), response_id=None)

    async def stream_response(self, *args: Any, **kwargs: Any) -> AsyncIterator[ResponseStreamEvent]:
        for event in responses.write_events(await self._respond(*args, **kwargs)):
            yield _events().validate_python(event)

    async def _respond(
        self,
        system_instructions: str | None,
        input: str | list[TResponseInputItem],
        model_settings: ModelSettings,
        tools: list[Tool],
        output_schema: AgentOutputSchemaBase | None,
        handoffs: list[Handoff],
        tracing: ModelTracing,
        *,
        previous_response_id: str | None,
        conversation_id: str | None,
        prompt: Any,
    ) -> dict[str, Any]:
        body = {
            "instructions": system_instructions,
            "input": input,
            "previous_response_id": previous_response_id,
            "conversation": conversation_id,
            "prompt": prompt,
        }
        try:
            chat = responses.read_request(body | request_fields(model_settings, tools, handoffs, output_schema))
        except CallFailed as failure:
            await self._calls.fail(failure)
        with generation_span(model=self._name, disabled=tracing.is_disabled()):
            note_metered()
            reply = with_bare_json(await self._ask(chat), chat)
        return responses.write_reply(reply, self._name, reply_id(reply, chat))


@cache
def _events() -> TypeAdapter[ResponseStreamEvent]:
    return TypeAdapter(ResponseStreamEvent)


def request_fields(
    settings: ModelSettings,
    tools: Sequence[Tool] = (),
    handoffs: Sequence[Handoff] = (),
    output: AgentOutputSchemaBase | None = None,
) -> dict[str, Any]:
    """The fields of a Responses request that come from an agent. Raises CallFailed."""
    if settings.extra_query:
        refuse("the model setting `extra_query`")
    for name in settings.extra_headers or ():
        warn_not_sent(f"header {name}")
    offered = [*map(_tool_field, tools)]
    offered += (_function(each.tool_name, each.tool_description, each.input_json_schema) for each in handoffs)
    choice: Any = settings.tool_choice
    if choice not in (None, "auto", "none", "required"):
        choice = {"type": "function", "name": choice} if isinstance(choice, str) else {"type": "mcp"}
    schema = None if output is None or output.is_plain_text() else output.json_schema()
    return {
        **{name: getattr(settings, name) for name in _SAME_IN_REQUEST},
        "tools": offered,
        "tool_choice": choice,
        "max_output_tokens": settings.max_tokens,
        "include": settings.response_include,
        "reasoning": to_jsonable_python(settings.reasoning),
        "text": {"verbosity": settings.verbosity, "format": schema and {"type": "json_schema", "schema": schema}},
        **(settings.extra_args or {}),
        **to_jsonable_python(settings.extra_body or {}),
    }


def _tool_field(tool: Tool) -> dict[str, Any]:
    """Raises CallFailed for any tool but a plain function tool."""
    if not isinstance(tool, FunctionTool):
        refuse(f"the tool {type(tool).__name__}", "Only function tools and MCP servers can be metered and replayed")
    if tool.defer_loading or tool.qualified_name != tool.name:
        refuse(f"`defer_loading` or `tool_namespace` on the tool {tool.name}")
    if "direct" not in (tool.allowed_callers or ["direct"]):
        refuse(f"`allowed_callers` on the tool {tool.name}")
    return _function(tool.name, tool.description, tool.params_json_schema)


def _function(name: str, description: str, parameters: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "name": name, "description": description, "parameters": parameters}
