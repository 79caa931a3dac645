"""This module translates a Chat Completions request to a `Chat`, and a `Reply` to a completion or its chunks."""

from collections.abc import Iterator
from typing import Any

from rolemesh_agents.integrations.openai_api.builder import ChatBuilder, read_content, read_schema
from rolemesh_agents.integrations.openai_api.fields import Fields, invalid, refuse
from rolemesh_agents.models.chat import Chat, Reply, ToolCall, UserMessage
from rolemesh_protocol.messages.result import Usage

_REFUSED = ("audio", "function_call", "functions", "prediction", "web_search_options")
_FINISH_REASONS = {"stop": "stop", "length": "length", "refusal": "content_filter"}


def read_request(body: Any) -> Chat:
    """Raises CallFailed for a request that is not valid, or that asks for what the mesh cannot meter or replay."""
    request = Fields(body)
    for name in _REFUSED:
        request.allow_only(name)
    request.allow_only("n", 1)
    request.allow_only("logprobs", False)
    request.allow_only("modalities", ["text"])
    request.skip_with_warning("verbosity")
    builder = ChatBuilder()
    for message in request.objects("messages"):
        _add_message(message, builder)
    stop = request.take("stop") or []
    stop = stop if isinstance(stop, list) else [stop]
    if not all(isinstance(each, str) for each in stop):
        invalid("stop must be text, or a list of texts")
    max_tokens = request.left.pop("max_completion_tokens", request.take("max_tokens"))
    schema = read_schema(request.object("response_format"))
    return builder.build(request, schema, max_tokens, request.take("reasoning_effort"), tuple(stop))


def _add_message(message: Fields, builder: ChatBuilder) -> None:
    role = message.take("role", str)
    content = read_content(message, "content")
    if role == "tool":
        builder.add_result(message.take("tool_call_id", str), content)
        message.skip("name")
    else:
        refusal = message.take("refusal", str, "")
        builder.add_message(role, UserMessage(content.text or refusal, content.attachments), message.path)
    for call in message.objects("tool_calls") if role == "assistant" else ():
        if (kind := call.take("type", str, "function")) != "function":
            refuse(f"a tool call of the type {kind!r:.80} ({call.path})")
        function = call.object("function")
        builder.add_call(
            ToolCall(function.take("name", str), function.take("arguments", str, ""), call.take("id", str))
        )
    message.skip("annotations", "parsed")
    message.skip_with_warning("name", "reasoning", "reasoning_content")
    message.close()


def write_reply(reply: Reply, model: str, reply_id: str) -> dict[str, Any]:
    """The completion is the same in every attempt, so it has no time."""
    refused = reply.finish == "refusal"
    message: dict[str, Any] = {
        "role": "assistant",
        "content": None if refused or (reply.calls and not reply.text) else reply.text,
        "refusal": reply.text if refused and reply.text else None,
    }
    if reply.calls:
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in reply.calls
        ]
    reason = "tool_calls" if reply.calls and reply.finish == "stop" else _FINISH_REASONS[reply.finish]
    usage = reply.usage or Usage()
    return {
        "id": f"chatcmpl-{reply_id}",
        "object": "chat.completion",
        "created": 0,
        "model": model,
        "choices": [{"index": 0, "message": message, "finish_reason": "stop" if message["refusal"] else reason}],
        "usage": {
            "prompt_tokens": usage.input_tokens,
            "completion_tokens": usage.output_tokens,
            "total_tokens": usage.tokens,
        },
    }


def write_events(completion: dict[str, Any], *, with_usage: bool) -> Iterator[dict[str, Any]]:
    """The chunks in which a streamed request gets this completion."""
    choice = completion["choices"][0]
    delta = dict(choice["message"])
    if "tool_calls" in delta:
        delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(delta["tool_calls"])]
    chunk = completion | {"object": "chat.completion.chunk", "usage": None}
    yield chunk | {"choices": [{"index": 0, "delta": {"role": delta.pop("role")}, "finish_reason": None}]}
    yield chunk | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
    if with_usage:
        yield chunk | {"choices": [], "usage": completion["usage"]}
