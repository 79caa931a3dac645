"""This module translates LangChain's messages and settings to a `Chat`, and a `Reply` to its message.

LangChain writes tools and settings in the form of Chat Completions, so the reader of that API does most of the work.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ChatMessage, SystemMessage, ToolMessage

from rolemesh_agents.integrations.openai_api.completions import read_request
from rolemesh_agents.integrations.openai_api.fields import Fields, refuse
from rolemesh_agents.models.chat import Chat, Reply, ToolCall
from rolemesh_agents.models.extract import parsed_if_json
from rolemesh_protocol.jsonvalue import as_text

_ROLES = {"human": "user", "HumanMessageChunk": "user"}
_LEFT_OUT = ("reasoning", "tool_call", "tool_call_chunk", "invalid_tool_call")
"""Calls are read from the message's own fields. The mesh restores the reasoning of its own replies."""


def to_chat(messages: Sequence[BaseMessage], options: Mapping[str, Any]) -> Chat:
    """No message's id is read, because LangChain makes them at random. Raises CallFailed."""
    request = Fields({**options, "messages": [_message(message) for message in messages]})
    request.skip("strict")
    request.skip_with_warning("cache_control")
    extra_body = request.take("extra_body", dict, {})
    return read_request(extra_body | request.left)


def to_message(reply: Reply, model: str) -> AIMessage:
    calls = [_parsed(call) for call in reply.calls]
    usage = reply.usage and {
        "input_tokens": reply.usage.input_tokens,
        "output_tokens": reply.usage.output_tokens,
        "total_tokens": reply.usage.tokens,
    }
    return AIMessage(
        reply.text,
        tool_calls=[call for call in calls if call["type"] == "tool_call"],
        invalid_tool_calls=[call for call in calls if call["type"] != "tool_call"],
        usage_metadata=usage,
        response_metadata={"model_name": model, "finish_reason": "tool_calls" if reply.calls else "stop"},
    )


def _parsed(call: ToolCall) -> dict[str, Any]:
    """LangChain's own parser lets a list or NaN through, which would fail the attempt later."""
    named = {"id": call.id, "name": call.name}
    if isinstance(arguments := parsed_if_json(call.arguments), dict):
        return named | {"type": "tool_call", "args": arguments}
    return named | {"type": "invalid_tool_call", "args": call.arguments, "error": "They are not one JSON object."}


def _message(message: BaseMessage) -> dict[str, Any]:
    content = _content(message)
    if isinstance(message, AIMessage):
        calls = [
            {"id": call["id"], "function": {"name": call["name"], "arguments": as_text(call["args"] or "{}")}}
            for call in (*message.tool_calls, *message.invalid_tool_calls)
        ]
        return {"role": "assistant", "content": content, "tool_calls": calls}
    if isinstance(message, ToolMessage):
        return {"role": "tool", "content": content, "tool_call_id": message.tool_call_id}
    if isinstance(message, SystemMessage):
        return {"role": "system", "content": content}
    role = message.role if isinstance(message, ChatMessage) else message.type
    return {"role": _ROLES.get(role, role), "content": content}


def _content(message: BaseMessage) -> str | list[dict[str, Any]]:
    if isinstance(message.content, str):
        return message.content
    return [_part(block) for block in message.content_blocks if block["type"] not in _LEFT_OUT]


def _part(block: Mapping[str, Any]) -> dict[str, Any]:
    kind = block["type"]
    if kind in ("text", "text-plain") and "text" in block:
        return {"type": "text", "text": block["text"]}
    if kind not in ("image", "file"):
        kind = block["value"].get("type") if kind == "non_standard" else kind
        refuse(f"content of the type {kind!r:.80}", "Send text, images or PDFs")
    url = f"data:{block.get('mime_type')};base64,{block['base64']}" if "base64" in block else block.get("url")
    return {"type": "input_file", "file_data": url}
