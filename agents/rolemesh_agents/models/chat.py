"""A model call in our own terms. Only providers/ knows any SDK, and the journal stores these."""

from dataclasses import dataclass
from typing import Any, Literal, Protocol

from rolemesh_protocol.messages.result import Usage


@dataclass(frozen=True, slots=True)
class Attachment:
    media_type: str
    data: str
    """Base64."""


@dataclass(frozen=True, slots=True)
class UserMessage:
    """A user message."""

    text: str
    attachments: tuple[Attachment, ...] = ()


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: str
    """As the model wrote them, JSON or not."""


@dataclass(frozen=True, slots=True)
class Reply:
    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    finish: Literal["stop", "length", "refusal"] = "stop"
    usage: Usage | None = None
    """None if the provider reported none."""
    native: Any = None
    """Plain JSON from which the provider sends this reply back as it came, signatures and call ids included."""


@dataclass(frozen=True, slots=True)
class ToolResults:
    """One text for each call of the reply before it, by position."""

    texts: tuple[str, ...]


ChatMessage = UserMessage | Reply | ToolResults


@dataclass(frozen=True, slots=True)
class ToolSchema:
    name: str
    description: str
    parameters: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Chat:
    system: str
    turns: tuple[ChatMessage, ...]
    tools: tuple[ToolSchema, ...] = ()
    schema: dict[str, Any] | None = None
    """Of the answer. `system` already states it, so a provider with no schema mode adds nothing."""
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
    def __init__(self, trouble: FailureKind, message: str, *, after: float | None = None, billed: bool = False) -> None:
        super().__init__(message)
        self.trouble: FailureKind = trouble
        self.after = after
        """A valid Retry-After, in seconds."""
        self.billed = billed
        """The model may have worked on the request, so its reservation counts as spent."""


class Provider(Protocol):
    async def ask(self, chat: Chat) -> Reply:
        """Exactly one request. Raises ProviderError."""

    async def close(self) -> None: ...
