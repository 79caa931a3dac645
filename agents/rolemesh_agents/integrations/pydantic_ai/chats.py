"""This module translates Pydantic AI's request to a `Chat`, and a `Reply` to its response."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import structlog
from pydantic_ai import messages as ai
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.settings import ToolOrOutput
from pydantic_ai.usage import RequestUsage

from rolemesh_agents.models.chat import (
    Attachment,
    Chat,
    ChatMessage,
    Reply,
    ToolCall,
    ToolResults,
    ToolSchema,
    UserMessage,
)
from rolemesh_agents.models.settings import call_settings
from rolemesh_protocol.jsonvalue import as_text
from rolemesh_protocol.mesh.model import ModelSettings

log = structlog.get_logger()

_THINKING = {False: "off", True: "medium", "minimal": "low", "xhigh": "high", "max": "high"}
_PASSED_ON = {
    *("max_tokens", "temperature", "top_p", "seed", "extra_body"),
    *("tool_choice", "parallel_tool_calls", "stop_sequences"),
}
_KEPT_BY_PROVIDER = ("openai_previous_response_id", "openai_conversation_id", "openai_native_tools")
"""These settings have the provider keep the conversation, or run tools."""


class Unsupported(Exception):
    """The request uses a feature that the mesh cannot meter or replay. The message names it."""


def to_chat(messages: Sequence[ai.ModelMessage], settings: dict[str, Any], request: ModelRequestParameters) -> Chat:
    """The messages and the request must have been prepared by the model. Raises Unsupported or CallFailed."""
    requests = [message for message in messages if isinstance(message, ai.ModelRequest)]
    system = [part.content for each in requests for part in each.parts if isinstance(part, ai.SystemPromptPart)]
    if request.instruction_parts is not None:
        system += (part.content for part in request.instruction_parts)
    elif requests and requests[-1].instructions:
        system.append(requests[-1].instructions)
    offered, must_call = _tool_choice(settings.get("tool_choice"), request)
    tools = [*request.declared_function_tools, *request.output_tools]
    return Chat(
        "\n\n".join(filter(None, system)),
        tuple(_turns(messages)),
        tuple(ToolSchema(tool.name, tool.description or "", tool.parameters_json_schema) for tool in tools),
        request.output_object.json_schema if request.output_object and request.output_mode == "native" else None,
        must_answer=bool(tools) and not offered,
        must_call=offered if must_call else (),
        parallel_calls=settings.get("parallel_tool_calls") is not False,
        stop=tuple(settings.get("stop_sequences") or ()),
        settings=_settings(settings, request),
    )


def to_response(reply: Reply, model: str) -> ai.ModelResponse:
    parts: list[ai.ModelResponsePart] = [ai.TextPart(reply.text)] if reply.text else []
    parts += (ai.ToolCallPart(call.name, call.arguments, call.id) for call in reply.calls)
    usage = RequestUsage()
    if reply.usage:
        usage = RequestUsage(input_tokens=reply.usage.input_tokens, output_tokens=reply.usage.output_tokens)
    return ai.ModelResponse(parts, usage=usage, model_name=model, finish_reason="tool_call" if reply.calls else "stop")


def _tool_choice(choice: Any, request: ModelRequestParameters) -> tuple[tuple[str, ...], bool]:
    """The tools that the reply may call, and whether it has to call one."""
    functions = tuple(tool.name for tool in request.declared_function_tools)
    outputs = tuple(tool.name for tool in request.output_tools)
    if choice == "required":
        return functions, True
    if isinstance(choice, list) and choice:
        return tuple(choice), True
    if isinstance(choice, ToolOrOutput):
        functions = tuple(choice.function_tools)
    elif choice in ("none", []):
        functions = ()
    return functions + outputs, not request.allow_text_output


def _settings(settings: dict[str, Any], request: ModelRequestParameters) -> ModelSettings:
    for name in settings.keys() - _PASSED_ON:
        if name in _KEPT_BY_PROVIDER and settings[name]:
            raise Unsupported(f"the setting {name}")
        _warn_once_of(name)
    return call_settings(
        max_output_tokens=settings.get("max_tokens"),
        thinking=None if request.thinking is None else _THINKING.get(request.thinking, request.thinking),
        **{name: settings.get(name) for name in ("temperature", "top_p", "seed", "extra_body")},
    )


@cache
def _warn_once_of(setting: str) -> None:
    log.warning("the agent's model setting is not used: set it on the model in mesh.yaml", setting=setting)


def _turns(messages: Sequence[ai.ModelMessage]) -> Iterator[ChatMessage]:
    calls: Sequence[ToolCall] = ()
    parts: list[ai.ModelRequestPart] = []
    for message in messages:
        if isinstance(message, ai.ModelRequest):
            parts += message.parts
        elif (reply := _reply(message)).text or reply.calls:
            yield from _answers(parts, calls)
            yield reply
            calls = reply.calls
            parts = []
    yield from _answers(parts, calls)


def _reply(response: ai.ModelResponse) -> Reply:
    """Reasoning is left out. The mesh restores it for its own replies, and another model's means nothing here."""
    for part in response.parts:
        if not isinstance(part, ai.TextPart | ai.ToolCallPart | ai.ThinkingPart):
            raise Unsupported(f"a history with a part of the kind {part.part_kind}")
    calls = (ToolCall(call.tool_name, as_text(call.args or "{}"), call.tool_call_id) for call in response.tool_calls)
    return Reply(response.text or "", tuple(calls))


def _answers(parts: Iterable[ai.ModelRequestPart], calls: Sequence[ToolCall]) -> Iterator[ChatMessage]:
    """The messages between two replies: the results of the first one's calls, and then all that the user said."""
    results: dict[str, str] = {}
    content: list[ai.UserContent] = []
    for part in parts:
        if isinstance(part, ai.ToolReturnPart):
            results[part.tool_call_id], files = part.model_response_str_and_user_content()
            content += files
        elif isinstance(part, ai.UserPromptPart):
            content += [part.content] if isinstance(part.content, str) else part.content
        elif not isinstance(part, ai.SystemPromptPart):
            raise Unsupported(f"a message with a part of the kind {part.part_kind}")
    if calls:
        yield ToolResults(tuple(results.get(call.id, "The tool was not run.") for call in calls))
    if content:
        yield _user_message(content)


def _user_message(content: Iterable[ai.UserContent]) -> UserMessage:
    texts: list[str] = []
    attachments: list[Attachment] = []
    for item in content:
        if isinstance(item, str | ai.TextContent):
            texts.append(item if isinstance(item, str) else item.content)
        elif isinstance(item, ai.BinaryContent):
            if item.is_image or item.media_type == "application/pdf":
                attachments.append(Attachment(item.media_type, item.base64))
            elif item.media_type.startswith("text/"):
                texts.append(item.data.decode(errors="replace"))
            else:
                raise Unsupported(f"content of the type {item.media_type}")
        elif not isinstance(item, ai.CachePoint):
            raise Unsupported(f"{type(item).__name__} (pass the file as BinaryContent instead)")
    return UserMessage("\n\n".join(texts), tuple(attachments))
