"""This module is a scriptable OpenAI Chat Completions server, over real HTTP on loopback.

    with Provider(lambda request: answer({"city": "Oslo"})) as provider:
        ...  # base_url: provider.url

A script returns a Response, or a string for a plain reply. It runs on the server's loop, so a slow one must be async.
"""

import asyncio
import inspect
import json
import threading
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

Tokens = tuple[int, int]
"""The numbers of input tokens and of output tokens."""


@dataclass
class Request:
    path: str
    headers: dict[str, str]
    """The headers, with their names in lower case."""
    raw: bytes
    body: dict[str, Any]
    time: float
    """The time of arrival, by time.monotonic()."""
    status: int | None = None
    usage: Tokens = (0, 0)
    """What was billed, whether or not the reply reported it."""

    @property
    def model(self) -> str:
        return self.body.get("model", "")

    @property
    def messages(self) -> list[dict[str, Any]]:
        return self.body["messages"]

    @property
    def turn(self) -> int:
        """How many replies the conversation already holds."""
        return sum(message["role"] == "assistant" for message in self.messages)

    @property
    def tokens(self) -> int:
        return sum(self.usage)

    @property
    def input_tokens(self) -> int:
        return max(1, len(self.raw) // 4)


@dataclass(frozen=True)
class Response:
    message: dict[str, Any] | None = None
    """The assistant's message. Without one, `body` is sent as it is."""
    finish_reason: str | None = "stop"
    usage: Tokens | Literal["counted"] | None = "counted"
    """`counted` is four bytes a token. None reports nothing, and bills the count."""
    body: bytes = b""
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)
    delay: float = 0
    delivery: Literal["whole", "broken", "silent", "trickle"] = "whole"


Script = Callable[[Request], Response | str | Awaitable[Response | str]]


def reply(message: dict[str, Any], **options: Any) -> Response:
    """Options are the fields of Response, such as usage=(10, 5), finish_reason="length" or delay=0.1."""
    return Response({"role": "assistant", **message}, **options)


def text(content: str | None, *, extra: Mapping[str, Any] | None = None, **options: Any) -> Response:
    return reply({"content": content, **(extra or {})}, **options)


def answer(value: Any, **options: Any) -> Response:
    return text(json.dumps(value, ensure_ascii=False), **options)


def call(name: str, arguments: Any = "{}", *, id: str | None = "call_1", **extra: Any) -> dict[str, Any]:
    """One tool call. A string is sent as it is, and any other value as its JSON."""
    written = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return {"id": id, "type": "function", "function": {"name": name, "arguments": written}, **extra}


def calls(
    *made: dict[str, Any], content: str | None = None, extra: Mapping[str, Any] | None = None, **options: Any
) -> Response:
    return text(content, extra={"tool_calls": made, **(extra or {})}, **{"finish_reason": "tool_calls", **options})


def refusal(reason: str = "I cannot help with that.", **options: Any) -> Response:
    return text(None, extra={"refusal": reason}, **options)


def raw(body: Any, **options: Any) -> Response:
    """Bytes as they are, or any other value as its JSON: a non-completion, or another provider's format."""
    return Response(body=body if isinstance(body, bytes) else json.dumps(body).encode(), **options)


def error(
    status: int, message: str = "It failed.", *, code: Any = None, type: str | None = None, **options: Any
) -> Response:
    return raw({"error": {"message": message, "type": type, "param": None, "code": code}}, status=status, **options)


def broken(response: Response | None = None) -> Response:
    """Send half of the body, and then close the connection."""
    return replace(response or text("Hello."), delivery="broken")


def silent() -> Response:
    """Send the headers, and then nothing until the client disconnects."""
    return text("Hello.", delivery="silent")


def trickle() -> Response:
    """Send one byte each second."""
    return text("Hello.", delivery="trickle")


def in_turn(*responses: Response | str) -> Script:
    """One response for each request, in order; the last one repeats."""
    left = list(responses)
    return lambda request: left.pop(0) if len(left) > 1 else left[0]


class Provider:
    """A Provider answers each request with its `script`, which a test may replace at any time.

    It enforces `rpm` and `tpm` over a sliding `window` of seconds.
    """

    def __init__(
        self, script: Script = lambda _: "Hello.", *, rpm: int | None = None, tpm: int | None = None, window: float = 60
    ) -> None:
        self.script, self.rpm, self.tpm, self.window = script, rpm, tpm, window
        self.requests: list[Request] = []
        self.in_flight = self.most_in_flight = 0
        self._admitted: list[Request] = []
        self._faults: list[Exception] = []
        self._ready = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        assert self._ready.wait(10), "the provider did not start"
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join(10)
        if self._faults:
            raise self._faults[0]

    @property
    def tokens(self) -> int:
        """The total of the tokens that were billed."""
        return sum(request.tokens for request in self.requests)

    async def _serve(self) -> None:
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        server = await asyncio.start_server(self._connection, "127.0.0.1", 0, backlog=2048)
        self.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
        self._ready.set()
        await self._stop.wait()
        server.close()

    async def _connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while await self._exchange(reader, writer):
                pass
        except (ConnectionError, asyncio.IncompleteReadError, asyncio.CancelledError):
            pass
        finally:
            writer.close()

    async def _exchange(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bool:
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").strip().split("\r\n")
        headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
        data = await reader.readexactly(int(headers.get("content-length", 0)))
        request = Request(first.split()[1], headers, data, json.loads(data or b"{}"), time.monotonic())
        self.requests.append(request)
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            response = self._over_quota(request) or await self._scripted(request)
            body = _bill(request, response)
            if response.delay:
                await asyncio.sleep(response.delay)
            return await _deliver(response, body, reader, writer)
        finally:
            self.in_flight -= 1

    async def _scripted(self, request: Request) -> Response:
        try:
            response = self.script(request)
            if inspect.isawaitable(response):
                response = await response
        except Exception as fault:  # noqa: BLE001 - raised again in the test's thread, on exit
            self._faults.append(fault)
            return error(500, f"the script raised {fault!r}")
        return text(response) if isinstance(response, str) else response

    def _over_quota(self, request: Request) -> Response | None:
        if self.rpm is None and self.tpm is None:
            return None
        recent = self._admitted = [other for other in self._admitted if other.time > request.time - self.window]
        tokens = request.input_tokens + sum(other.tokens if other.status else other.input_tokens for other in recent)
        if (self.rpm is not None and len(recent) >= self.rpm) or (self.tpm is not None and tokens > self.tpm):
            wait = recent[0].time + self.window - request.time if recent else self.window
            return error(429, "Slow down.", code="rate_limit_exceeded", headers={"Retry-After": f"{wait:.3f}"})
        recent.append(request)
        return None


def _bill(request: Request, response: Response) -> bytes:
    request.status = response.status
    if response.message is None:
        return response.body
    longest = request.body.get("max_tokens") or request.body.get("max_completion_tokens") or 10**9
    counted = request.input_tokens, min(longest, len(json.dumps(response.message)) // 4)
    request.usage = read, written = response.usage if isinstance(response.usage, tuple) else counted
    choice = {"index": 0, "message": response.message, "finish_reason": response.finish_reason}
    body = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": request.model, "choices": [choice]}
    if response.usage is not None:
        body["usage"] = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    return json.dumps(body).encode()


async def _deliver(response: Response, body: bytes, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bool:
    """Send the response, and return whether the connection can carry another request."""
    headers = {"Content-Type": "application/json", "Content-Length": len(body), **response.headers}
    lines = [f"HTTP/1.1 {response.status} Scripted", *(f"{name}: {value}" for name, value in headers.items())]
    sent = {"whole": body, "broken": body[: len(body) // 2]}.get(response.delivery, b"")
    writer.write("\r\n".join([*lines, "", ""]).encode() + sent)
    await writer.drain()
    if response.delivery == "silent":
        await reader.read()
    elif response.delivery == "trickle":
        for byte in body:
            if reader.at_eof():
                break
            writer.write(bytes([byte]))
            await writer.drain()
            await asyncio.sleep(1)
    return response.delivery == "whole"
