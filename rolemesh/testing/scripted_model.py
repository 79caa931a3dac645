"""A model that says what a test tells it to."""

from collections import deque
from typing import Any

from rolemesh_agents.models.chat import Chat, ProviderError, Reply, ToolCall
from rolemesh_agents.models.tokens import estimate, estimate_text
from rolemesh_protocol.conversion.declared_type import ANY_JSON
from rolemesh_protocol.messages.result import Usage


def tool_call(name: str, /, **arguments: Any) -> ToolCall:
    """A reply that calls a tool or a delegate. Put several in a list to call them at once."""
    return ToolCall(name, ANY_JSON.dump(arguments).decode())


class ScriptedModel:
    """Gives its replies in order. Each is text, a value to send as JSON, a `tool_call`, or a function of the chat.

    A function in last place answers every further call.
    """

    def __init__(self, *replies: Any) -> None:
        self._replies = deque(replies)
        self.chats: list[Chat] = []
        """What it was asked."""

    def add(self, *replies: Any) -> None:
        self._replies += replies

    async def ask(self, chat: Chat) -> Reply:
        self.chats.append(chat)
        if not self._replies:
            raise ProviderError("unusable", f"the scripted model has no reply for its call number {len(self.chats)}")
        reply = self._replies[0] if len(self._replies) == 1 and callable(self._replies[0]) else self._replies.popleft()
        reply = reply(chat) if callable(reply) else reply
        calls = reply if isinstance(reply, list) and reply else [reply]
        if all(isinstance(call, ToolCall) for call in calls):
            return Reply(calls=tuple(calls), usage=_usage(chat, "".join(call.arguments for call in calls)))
        text = reply if isinstance(reply, str) else ANY_JSON.dump(reply).decode()
        return Reply(text, usage=_usage(chat, text))

    async def close(self) -> None:
        """It holds nothing."""


class UnscriptedModel(ScriptedModel):
    """Keeps a test from calling a real model by accident."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    async def ask(self, chat: Chat) -> Reply:
        advice = f'Pass models={{"{self._name}": ScriptedModel(...)}} to the Harness, or live=True to call the real one'
        raise ProviderError("unusable", f"model {self._name} is not scripted. {advice}")


def _usage(chat: Chat, text: str) -> Usage:
    return Usage(input_tokens=estimate(chat), output_tokens=estimate_text(text))
