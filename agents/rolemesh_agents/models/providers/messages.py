"""This module converts a chat to Pydantic AI's messages, and a response to a Reply with its token counts."""

import base64
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, Literal

from pydantic import TypeAdapter
from pydantic_ai import messages as ai

from rolemesh_agents.models.chat import Chat, Reply, ToolCall, ToolResults, UserMessage
from rolemesh_agents.models.providers.http_client import encodable
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.errors import InvalidInput

_RESPONSE = TypeAdapter(ai.ModelResponse)
_FINISHES: dict[str | None, Literal["stop", "length", "refusal"]] = {
    "length": "length",
    "model_length": "length",
    "content_filter": "refusal",
}


@dataclass(frozen=True, slots=True)
class TokenCounts:
    """These are the tokens that a provider reported for one request."""

    input: int
    output: int
    cached: int = 0
    cache_written: int = 0


class ReplyFormat:
    """A format reads a reply and restores it. This one keeps Pydantic AI's response, with its signatures."""

    def read(self, response: ai.ModelResponse, body: Any) -> tuple[Reply, TokenCounts]:
        """Raises ValueError if the reply is not finished."""
        if response.finish_reason == "error" or not (response.parts or response.finish_reason):
            raise ValueError("the model did not finish")
        reply = Reply(
            text="".join(part.content for part in response.parts if isinstance(part, ai.TextPart)),
            calls=tuple(ToolCall(call.tool_name, as_written(call.args or {})) for call in response.tool_calls),
            finish=finish(response.finish_reason),
            native=_RESPONSE.dump_python(response, mode="json", exclude={"timestamp", "usage"}),
        )
        used = response.usage
        return reply, TokenCounts(
            used.input_tokens, used.output_tokens, used.cache_read_tokens, used.cache_write_tokens
        )

    def restore(self, native: Any) -> ai.ModelResponse:
        return _RESPONSE.validate_json(jsonvalue.dumps(native))


def finish(reason: str | None) -> Literal["stop", "length", "refusal"]:
    return _FINISHES.get(reason, "stop")


def as_written(arguments: Any) -> str:
    if arguments is None or isinstance(arguments, str):
        return arguments or ""
    try:
        return jsonvalue.dumps(arguments).decode()
    except InvalidInput:
        return repr(arguments)


def to_sdk_messages(chat: Chat, reply_format: ReplyFormat, origin: str) -> Iterator[ai.ModelMessage]:
    """Only a reply from `origin` goes back in its native form: signatures mean nothing to another model."""
    ids: set[str] = set()
    calls: list[ai.ToolCallPart] = []
    for turn in chat.turns:
        if isinstance(turn, UserMessage):
            files = [
                ai.BinaryContent(base64.b64decode(one.data), media_type=one.media_type) for one in turn.attachments
            ]
            text: str = encodable(turn.text)
            yield ai.ModelRequest([ai.UserPromptPart([*filter(None, [text]), *files] if files else text)])
        elif isinstance(turn, ToolResults):
            pairs = zip(calls, encodable(turn.texts), strict=True)
            yield ai.ModelRequest([ai.ToolReturnPart(call.tool_name, text, call.tool_call_id) for call, text in pairs])
        else:
            own = isinstance(turn.native, dict) and turn.native.get("origin") == origin
            response = reply_format.restore(encodable(turn.native["reply"])) if own else plain(turn)
            parts = [_sendable(part, ids) if isinstance(part, ai.ToolCallPart) else part for part in response.parts]
            response = replace(response, parts=parts)
            calls = response.tool_calls
            yield response


def plain(reply: Reply) -> ai.ModelResponse:
    text = [ai.TextPart(encodable(reply.text))] if reply.text else []
    calls = [ai.ToolCallPart(encodable(call.name), encodable(call.arguments), "") for call in reply.calls]
    return ai.ModelResponse([*text, *calls])


def _sendable(call: ai.ToolCallPart, taken: set[str]) -> ai.ToolCallPart:
    """Give the call a unique id, and arguments that a server will parse. Only earlier calls affect the result."""
    call_id = call.tool_call_id
    if not call_id or call_id in taken:
        # Nine letters and digits is the one form that every server accepts.
        call_id = next(new for number in count(len(taken)) if (new := f"call{number:05}") not in taken)
    taken.add(call_id)
    arguments = call.args
    if not isinstance(arguments, dict):
        try:
            parsed = jsonvalue.loads(arguments or "")
        except InvalidInput:
            parsed = None
        if not isinstance(parsed, dict):
            arguments = "{}"
        elif (cleaned := encodable(parsed)) != parsed:
            arguments = cleaned
    return replace(call, tool_name=call.tool_name or "unnamed", args=arguments, tool_call_id=call_id)
