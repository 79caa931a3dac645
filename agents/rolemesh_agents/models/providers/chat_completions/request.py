"""This module writes a chat as the body of a Chat Completions request."""

from collections.abc import Iterator
from typing import Any

from rolemesh_agents.models.chat import Attachment, Chat, Reply, ToolResults, ToolSchema, UserMessage
from rolemesh_agents.models.providers.chat_completions.dialect import Dialect
from rolemesh_agents.models.providers.chat_completions.strict import for_openai
from rolemesh_agents.models.providers.encoding import encode
from rolemesh_agents.models.providers.history import sendable_call
from rolemesh_protocol.mesh.model.resources import ModelSettings

Json = dict[str, Any]


def encode_body(fields: Json, chat: Chat, dialect: Dialect, origin: str) -> bytes:
    """Encode a body that has these fields and the chat's messages."""
    messages = b",".join(_messages(chat, dialect, origin))
    return b"".join((encode(fields).removesuffix(b"}"), b',"messages":[', messages, b"]}"))


def _messages(chat: Chat, dialect: Dialect, origin: str) -> Iterator[bytes]:
    """Only a reply from `origin` goes back in its native form: signatures mean nothing to another model."""
    if chat.system:
        yield encode({"role": "system", "content": chat.system})
    taken_ids: set[str] = set()
    call_ids: tuple[str, ...] = ()
    for turn in chat.turns:
        if isinstance(turn, UserMessage):
            yield encode({"role": "user", "content": _user_content(turn)})
        elif isinstance(turn, ToolResults):
            yield from _tool_messages(turn, call_ids)
        else:
            message = _assistant_message(turn, origin, taken_ids)
            call_ids = tuple(call["id"] for call in message.get("tool_calls", ()))
            if call_ids and dialect.needs_reasoning_content:
                message.setdefault("reasoning_content", "")
            yield encode(message)


def _tool_messages(results: ToolResults, call_ids: tuple[str, ...]) -> list[bytes]:
    """Results are most of a long conversation, and each turn sends them again. So they are encoded only once."""
    cached_for, messages = results.cache.get(__name__, (None, []))
    if cached_for != call_ids:
        pairs = zip(call_ids, results.texts, strict=True)
        messages = [encode({"role": "tool", "tool_call_id": call_id, "content": text}) for call_id, text in pairs]
        results.cache[__name__] = call_ids, messages
    return list(messages)


def _user_content(message: UserMessage) -> str | list[Json]:
    if not message.attachments:
        return message.text
    text = [{"type": "text", "text": message.text}] if message.text else []
    return [*text, *map(_attachment, message.attachments)]


def _attachment(attachment: Attachment) -> Json:
    url = attachment.url
    if attachment.media_type == "application/pdf":
        return {"type": "file", "file": {"file_data": url, "filename": "filename.pdf"}}
    return {"type": "image_url", "image_url": {"url": url}}


def _assistant_message(reply: Reply, origin: str, taken_ids: set[str]) -> Json:
    if isinstance(reply.native, dict) and reply.native.get("origin") == origin:
        native = reply.native["reply"]
        message = {"role": "assistant", "content": native["content"], **native["fields"]}
        calls = native["calls"]
    else:
        message = {"role": "assistant", "content": reply.text or None}
        calls = [(call.name, call.arguments, call.id, None) for call in reply.calls]
    for name, arguments, call_id, extra in calls:
        call = sendable_call(name, arguments, call_id, taken_ids)
        function = {"name": call.name, "arguments": call.arguments}
        message.setdefault("tool_calls", []).append(
            {"id": call.id, "type": "function", "function": function, **(extra or {})}
        )
    if not calls and message["content"] is None:
        message["content"] = ""
    return message


def tool_fields(chat: Chat, dialect: Dialect) -> Json:
    if not chat.tools:
        return {}
    tools = chat.tools
    choice: str | Json = "none" if chat.must_answer else "auto"
    if chat.must_call and not chat.must_answer:
        # Every server can require a call of some tool, but llama.cpp and others ignore a choice by name.
        tools = tuple(tool for tool in tools if tool.name in chat.must_call)
        choice = "required"
        if dialect.is_openai and len(chat.must_call) == 1:
            tools = chat.tools  # The prompt's prefix then stays the same, and so stays cached.
            choice = {"type": "function", "function": {"name": chat.must_call[0]}}
    fields: Json = {"tools": [_tool(tool, dialect) for tool in tools], "tool_choice": choice}
    if not chat.parallel_calls:
        fields["parallel_tool_calls"] = False
    return fields


def _tool(tool: ToolSchema, dialect: Dialect) -> Json:
    function = {"name": tool.name, "description": tool.description, **_schema("parameters", tool.parameters, dialect)}
    return {"type": "function", "function": function}


def response_format(schema: Json, dialect: Dialect) -> Json:
    return {"type": "json_schema", "json_schema": {"name": "answer", **_schema("schema", schema, dialect)}}


def _schema(field: str, schema: Json, dialect: Dialect) -> Json:
    if not dialect.is_openai:
        return {field: schema}
    schema, strict = for_openai(schema)
    return {field: schema, "strict": True} if strict else {field: schema}


def setting_fields(settings: ModelSettings, dialect: Dialect) -> Json:
    fields: Json = {name: getattr(settings, name) for name in ("temperature", "top_p", "seed")}
    if dialect.fixed_temperature and settings.thinking != "off":
        del fields["temperature"]
    if settings.thinking:
        fields |= dialect.thinking(settings.thinking)
    return {name: value for name, value in fields.items() if value is not None}
