"""These types describe a model call independently of any provider. Only the `providers` package knows an SDK."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from rolemesh_agents.calls.tool_schema import ToolSchema as ToolSchema
from rolemesh_protocol.mesh.model import ModelSettings
from rolemesh_protocol.messages.result import Usage


@dataclass(frozen=True, slots=True)
class Attachment:
    """An attachment is an image or a PDF. Its `data` is in Base64."""

    media_type: str
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


@dataclass(frozen=True, slots=True)
class _Message:
    cache: dict[str, Any] = field(default_factory=dict, init=False, compare=False, repr=False)
    """What has been worked out from this message. See `cached_by_message`."""


@dataclass(frozen=True, slots=True)
class UserMessage(_Message):
    """This is a message to the model: the task's input, or a request to answer again."""

    text: str
    attachments: tuple[Attachment, ...] = ()


@dataclass(frozen=True, slots=True)
class ToolCall:
    """This is a model's request to call a tool. The arguments are as the model wrote them, JSON or not."""

    name: str
    arguments: str
    id: str = ""
    """The id that an agent framework knows the call by. A provider uses it only where `Reply.native` has none."""


@dataclass(frozen=True, slots=True)
class InputCount:
    """This is a model's own count of the chat that it replied to, beside our estimate of that chat."""

    model: str
    tokens: int
    estimate: int


@dataclass(frozen=True, slots=True)
class Reply(_Message):
    """A reply is one message from the model, with text, tool calls or both."""

    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    finish: Literal["stop", "length", "refusal"] = "stop"
    usage: Usage | None = None
    """The usage that the provider reported, if any."""
    native: Any = None
    """Plain JSON from which the provider sends this reply back as it came, signatures and call ids included."""
    cached_tokens: int = 0
    """How many of the input tokens the provider read from its prompt cache."""
    headers: Mapping[str, str] = field(default_factory=dict, compare=False)
    """The response's HTTP headers, with names in lower case. They tell the provider's quota."""
    input_count: InputCount | None = field(default=None, compare=False)
    """A reply from the journal carries this, which makes the estimates for later turns closer."""
    temperature_dropped: bool = field(default=False, compare=False)
    """Whether the chat's temperature was left out of the request, as it is for many reasoning models."""


@dataclass(frozen=True, slots=True)
class ToolResults(_Message):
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
    must_call: tuple[str, ...] = ()
    """If any tools are named here, the reply has to call one of them."""
    parallel_calls: bool = True
    """Whether one reply may call several tools."""
    stop: tuple[str, ...] = ()
    """The reply ends before any of these texts."""
    settings: ModelSettings = field(default_factory=ModelSettings)
    """A caller gives only its own settings. The gateway adds the model's, so a provider reads them all from here."""
    fixed_system_chars: int | None = None
    """How much of `system` is the same for every task, and so worth a provider's cache. None means all of it."""


FailureKind = Literal["rate_limited", "transient", "unusable", "too_long", "output_limit", "adjusted", "bad_sample"]
"""
rate_limited  wait, with all workers, and ask again
transient     an outage, a timeout or a broken reply: fall back, or retry the attempt
unusable      a bad key, no quota, no such model, a refused request: fall back, or give up
too_long      the context window is exceeded
output_limit  the model cannot write that many tokens: lower a default limit, or else fall back or give up
adjusted      the server refused an optional feature that the provider will now leave out: ask again at once
bad_sample    the server refused what the model wrote, such as a broken tool call: ask again at once, a few times
"""


class ProviderError(Exception):
    """A request to a provider failed. `kind` decides what the gateway does next."""

    def __init__(
        self,
        kind: FailureKind,
        message: str,
        *,
        after: float | None = None,
        billed: bool = False,
        usage: Usage | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.kind: FailureKind = kind
        self.after = after
        """A valid Retry-After, in seconds."""
        self.billed = billed
        """The model may have worked on the request, so its reservation counts as spent."""
        self.usage = usage
        """The whole usage, if the provider reported it. It is then counted instead of the reservation."""
        self.headers = headers or {}
        """The response's HTTP headers, with names in lower case."""


TextListener = Callable[[str], None]
"""A listener gets each new piece of a reply's text. It never blocks."""


class Provider(Protocol):
    """A provider sends chats to one model."""

    async def ask(self, chat: Chat, on_text: TextListener | None = None) -> Reply:
        """Send exactly one request. With `on_text`, the reply is streamed. Raises ProviderError.

        The pieces add up to the start of `Reply.text`, and reasoning that comes in its own field is not among them.
        """

    async def close(self) -> None: ...
