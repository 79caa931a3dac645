"""This module records what one model call did on the network."""

import json
from collections.abc import AsyncIterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import httpx2

from rolemesh_agents.models.providers.failures import Unfinished
from rolemesh_protocol.bounds import MIB
from rolemesh_protocol.messages.result import Usage

MAX_RESPONSE_BYTES = 64 * MIB
"""This is enough for a stream of 128,000 tokens, each in an event of its own."""
TOO_LARGE = f"it is larger than {MAX_RESPONSE_BYTES // MIB} MiB"
_STREAM_TYPES = ("text/event-stream", "application/vnd.amazon.eventstream")


@dataclass
class Exchange:
    """An exchange is one call's request and response. A provider adds what it learns from the reply."""

    extra_headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The `headers` of the call's settings, and those that an SDK may write. Their values are secret."""
    begun: bool = False
    """The request has been handed to the transport."""
    sent: bool = False
    """The whole request has left for the provider, which may bill it."""
    response: httpx2.Response | None = None
    content: bytes = b""
    """The response's body, unless it is an event stream."""
    fault: Exception | None = None
    """The original error, which an SDK may have wrapped in another."""
    reported: dict[str, Any] | None = None
    """An error object that came inside the reply, as in mid-stream."""
    usage: Usage | None = None
    """The whole usage, which is counted even if the reply is then refused."""

    @cached_property
    def body(self) -> Any:
        """The content as JSON, or None."""
        try:
            return json.loads(self.content.decode("utf-8-sig", "replace"))
        except (ValueError, RecursionError):
            return None

    @property
    def is_stream(self) -> bool:
        if self.response is None or not self.response.is_success:
            return False
        return str(self.response.headers.get("content-type")).lower().startswith(_STREAM_TYPES)

    @property
    def headers(self) -> dict[str, str]:
        """The response's headers, with names in lower case."""
        return dict(self.response.headers.items()) if self.response else {}

    async def chunks(self) -> AsyncIterator[bytes]:
        """The response's body as it arrives, up to the bound on its size."""
        assert self.response is not None
        size = 0
        try:
            async for chunk in self.response.aiter_bytes():
                size += len(chunk)
                if size > MAX_RESPONSE_BYTES:
                    raise Unfinished(TOO_LARGE)
                yield chunk
        except (httpx2.HTTPError, Unfinished) as fault:
            self.fault = fault
            raise


EXCHANGE: ContextVar[Exchange] = ContextVar("exchange")
"""The current call's exchange, for requests that an SDK sends."""
