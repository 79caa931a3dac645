"""These types describe a model call independently of any provider. Only the `providers` package knows an SDK."""

from dataclasses import dataclass
from typing import Any, Literal, Protocol

from rolemesh_agents.calls.tool_schema import ToolSchema as ToolSchema
from rolemesh_protocol.messages.result import Usage


@dataclass(frozen=True, slots=True)
class Attachment:
    """An attachment is an image or a PDF. Its `data` is in Base64."""

    media_type: str
    data: str


@dataclass(frozen=True, slots=True)
class UserMessage:
    """This is a message to the model: the task's input, or a request to answer again."""

    text: str
    attachments: tuple[Attachment, ...] = ()


@dataclass(frozen=True, slots=True)
class ToolCall:
    """This is a model's request to call a tool. The arguments are as the model wrote them, JSON or not."""

    name: str
    arguments: str


@dataclass(frozen=True, slots=True)
class Reply:
    """A reply is one message from the model, with text, tool calls or both."""

    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    finish: Literal["stop", "length", "refusal"] = "stop"
    usage: Usage | None = None
    """The usage that the provider reported, if any."""
    native: Any = None
    """Plain JSON from which the provider sends this reply back as it came, signatures and call ids included."""


@dataclass(frozen=True, slots=True)
class ToolResults:
    """This message holds one text for each tool call of the reply before it, in the same order."""

    texts: tuple[str, ...]


ChatMessage = UserMessage | Reply | ToolResults


@dataclass(frozen=True, slots=True)
class Chat:
    """A chat is one whole request to a model."""

    system: str
    turns: tuple[ChatMessage, ...]
    tools: tuple[ToolSchema, ...] = ()
    schema: dict[str, Any] | None = None
    """The answer's JSON Schema. `system` already states it, so a provider with no schema mode adds nothing."""
    must_answer: bool = False
    """No more tool calls are wanted, so the schema can be enforced even where it would rule them out."""


FailureKind = Literal["rate_limited", "transient", "unusable", "too_long", "adjusted"]
"""
rate_limited  wait, with all workers, and ask again
transient     an outage, a timeout or a broken reply: fall back, or retry the attempt
unusable      a bad key, no quota, no such model, a refused request: fall back, or give up
too_long      the context window is exceeded
adjusted      the server refused an optional feature that the provider will now leave out: ask again at once
"""


class ProviderError(Exception):
    """A request to a provider failed. `kind` decides what the gateway does next."""

    def __init__(self, kind: FailureKind, message: str, *, after: float | None = None, billed: bool = False) -> None:
        super().__init__(message)
        self.kind: FailureKind = kind
        self.after = after
        """A valid Retry-After, in seconds."""
        self.billed = billed
        """The model may have worked on the request, so its reservation counts as spent."""


class Provider(Protocol):
    """A provider sends chats to one model."""

    async def ask(self, chat: Chat) -> Reply:
        """Send exactly one request. Raises ProviderError."""

    async def close(self) -> None: ...
