"""This module converts a chat to Pydantic AI's messages, and a response to a Reply."""

import base64
import hashlib
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pydantic import TypeAdapter
from pydantic_ai import messages as ai
from pydantic_ai.models import Model as SdkModel

from rolemesh_agents.models.chat import Chat, ChatMessage, Reply, ToolCall, ToolResults, UserMessage
from rolemesh_agents.models.providers import failures
from rolemesh_agents.models.providers.encoding import encodable
from rolemesh_agents.models.providers.history import as_written, sendable_call
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.errors import InvalidInput

_RESPONSE = TypeAdapter(ai.ModelResponse)
_MEASUREMENTS = {"timestamp", "request_timestamp", "duration", "usage"}


class Transcript:
    """A transcript is one chat as messages for one model. It also reads the model's response to them."""

    def __init__(self, chat: Chat, model: SdkModel[Any], origin: str) -> None:
        self._model = model
        self._origin = origin
        self._output_limit = chat.settings.max_output_tokens
        self._is_claude = model.system == "anthropic" or "claude" in model.model_name
        self._checks_prefix = bool(model.profile.get("anthropic_binds_thinking_blocks"))
        self._prefix = hashlib.sha256()
        """A digest of the conversation so far. Claude refuses a thinking block if what came before it has changed."""
        if self._checks_prefix:
            self._prefix.update(ascii((chat.system, chat.tools, chat.must_call, chat.must_answer)).encode())
        self._call_ids: set[str] = set()
        self.messages = list(self._convert(chat.turns))

    def read(self, response: ai.ModelResponse) -> Reply:
        """Raises Unfinished unless the provider gave a reason that is known to end a reply."""
        details = response.provider_details or {}
        if response.finish_reason in ("length", "content_filter"):
            finish = failures.finish(response.finish_reason)
        elif reason := details.get("finish_reason"):
            finish = "stop" if response.finish_reason in ("stop", "tool_call") else failures.finish(str(reason))
            failures.require_a_call(reason, response.tool_calls)
        elif self._model.system == "snowflake" and response.usage.output_tokens:
            # Snowflake gives no reason for Claude. Its usage comes last, and so shows that the reply has ended.
            finish = "length" if response.usage.output_tokens >= (self._output_limit or math.inf) else "stop"
        else:
            raise failures.Unfinished("it has no finish reason")
        texts = [part for part in response.parts if isinstance(part, ai.TextPart)]
        answer = [part.content for part in texts if not is_commentary(part)]
        if texts and not (answer or response.tool_calls) and finish == "stop":
            raise failures.Unfinished("it has commentary, but no final answer")
        native = {
            "origin": self._origin,
            "reply": _RESPONSE.dump_python(response, mode="json", exclude=_MEASUREMENTS),
        }
        if self._is_claude:
            native["prefix"] = self._prefix.hexdigest()[:16]
        return Reply(
            text="".join(answer) or str(details.get("refusal") or ""),
            calls=tuple(ToolCall(call.tool_name, self._arguments(call)) for call in response.tool_calls),
            finish=finish,
            native=native,
        )

    def _arguments(self, call: ai.ToolCallPart) -> str:
        """Anthropic and Bedrock send an object, but stream it as text. Both must give the same arguments."""
        if isinstance(call.args, str) and self._model.system in ("anthropic", "bedrock"):
            try:
                return as_written(jsonvalue.loads(call.args))
            except InvalidInput:
                pass
        return as_written(call.args or {})

    def _convert(self, turns: tuple[ChatMessage, ...]) -> Iterator[ai.ModelMessage]:
        calls: list[ai.ToolCallPart] = []
        for turn in turns:
            sent: object = turn
            if isinstance(turn, UserMessage):
                yield ai.ModelRequest([_user_prompt(turn)])
            elif isinstance(turn, ToolResults):
                pairs = zip(calls, encodable(turn.texts), strict=True)
                yield ai.ModelRequest([ai.ToolReturnPart(one.tool_name, text, one.tool_call_id) for one, text in pairs])
            else:
                response = self._response(turn)
                calls = response.tool_calls
                sent = (turn.text, [(call.name, call.arguments) for call in turn.calls], len(response.parts))
                yield response
            if self._is_claude:
                self._prefix.update(ascii(sent).encode())

    def _response(self, reply: Reply) -> ai.ModelResponse:
        """Only a reply from this model goes back in its native form: signatures mean nothing to another."""
        native = reply.native
        if isinstance(native, dict) and native.get("origin") == self._origin and "parts" in native["reply"]:
            response = _RESPONSE.validate_json(jsonvalue.dumps(encodable(native["reply"])))
            # Version 0.1.0 recorded no prefix.
            changed = native["prefix"] != self._prefix.hexdigest()[:16] if "prefix" in native else self._checks_prefix
            if changed:
                response.parts = [part for part in response.parts if not isinstance(part, ai.ThinkingPart)]
        else:
            text = [ai.TextPart(encodable(reply.text))] if reply.text else []
            response = ai.ModelResponse([*text, *map(self._plain_call, reply.calls)])
        parts = [self._sendable(part) if isinstance(part, ai.ToolCallPart) else part for part in response.parts]
        return replace(response, parts=parts)

    def _plain_call(self, call: ToolCall) -> ai.ToolCallPart:
        """An id that another provider or a framework made is replaced, unless this provider will take it."""
        length = self._model.profile.get("tool_call_id_length")
        fits = re.fullmatch(rf"[A-Za-z0-9]{{{length}}}" if length else r"[A-Za-z0-9_-]{1,40}", call.id)
        return ai.ToolCallPart(encodable(call.name), encodable(call.arguments), call.id if fits else "")

    def _sendable(self, part: ai.ToolCallPart) -> ai.ToolCallPart:
        call = sendable_call(part.tool_name, as_written(part.args), part.tool_call_id, self._call_ids)
        return replace(part, tool_name=call.name, args=call.arguments, tool_call_id=call.id)


def is_commentary(part: ai.TextPart) -> bool:
    """In the Responses API, a model may say what it is about to do before it gives its answer."""
    return (part.provider_details or {}).get("phase") == "commentary"


def _user_prompt(message: UserMessage) -> ai.UserPromptPart:
    files = [ai.BinaryContent(base64.b64decode(one.data), media_type=one.media_type) for one in message.attachments]
    text: str = encodable(message.text)
    return ai.UserPromptPart([*filter(None, [text]), *files] if files else text)
