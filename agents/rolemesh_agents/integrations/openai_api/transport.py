"""This module answers an OpenAI client's HTTP requests inside the process, with calls to one model of the mesh.

A streamed request gets its events only once the reply is in the journal. An HTTP stream cannot take text back, as a
fallback would need, and a handler must see the same events in every attempt.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import httpx2
from openai import AsyncOpenAI, OpenAI

from rolemesh_agents.integrations.calls import AgentCalls
from rolemesh_agents.integrations.openai_api import completions, responses
from rolemesh_agents.integrations.openai_api.builder import with_bare_json
from rolemesh_agents.integrations.openai_api.fields import Fields, invalid, refuse, warn_not_sent
from rolemesh_agents.models.chat import Chat, Reply
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.errors import CallFailed, Code, InvalidInput

Answerer = Callable[[httpx2.Request], Awaitable[httpx2.Response]]

_BASE_URL = "http://rolemesh.invalid/v1"
_CLIENT_OPTIONS: dict[str, Any] = {
    "base_url": _BASE_URL,
    # A WebSocket would bypass the transport. With this scheme the SDK fails before it connects.
    "websocket_base_url": "refused://a-websocket-cannot-go-through-the-mesh",
    "max_retries": 0,
    # The SDK would read each of these from the environment.
    **dict.fromkeys(("api_key", "admin_api_key", "organization", "project", "webhook_secret"), "unused"),
}
_USUAL_HEADERS = ("accept", "authorization", "connection", "content-", "host", "openai-", "user-agent", "x-stainless-")


class MeshTransport(httpx2.AsyncBaseTransport, httpx2.BaseTransport):
    """This transport opens no connection, whatever address a request names. It has no timeout of its own."""

    def __init__(self, answer: Answerer) -> None:
        self._answer = answer

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        await request.aread()
        return await self._answer(request)

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:
            message = "a sync OpenAI client would block the event loop. Use the async one, or asyncio.to_thread"
            raise CallFailed(Code.MISCONFIGURED, message)
        request.read()
        return asyncio.run(self.handle_async_request(request))

    def http_client(self, *, sync: bool) -> httpx2.AsyncClient | httpx2.Client:
        return (httpx2.Client if sync else httpx2.AsyncClient)(transport=self, base_url=_BASE_URL, trust_env=False)

    def openai_client(self, *, sync: bool) -> AsyncOpenAI | OpenAI:
        options: dict[str, Any] = _CLIENT_OPTIONS | {"http_client": self.http_client(sync=sync)}
        return OpenAI(**options) if sync else AsyncOpenAI(**options)


async def answer(
    calls: AgentCalls, model: str, request: httpx2.Request, *, prepare: Callable[[dict[str, Any]], None] | None = None
) -> httpx2.Response:
    """A failure ends the attempt, so a client never gets an error to retry.

    `prepare` may change or refuse the request's body. A request that needs it is not the role's answer, and so is not
    streamed to the run's readers.
    """
    is_completion = request.url.path.endswith("/chat/completions")
    api = completions if is_completion else responses
    try:
        body = _read_body(request)
        is_streamed = Fields(body).take("stream", bool, False)
        with_usage = bool(Fields(body).object("stream_options").take("include_usage"))
        if prepare:
            prepare(body)
        chat = api.read_request(body)
    except CallFailed as failure:
        await calls.fail(failure)
    stream = calls.open_stream() if is_streamed and not prepare else None
    reply = with_bare_json(await calls.ask(model, chat, stream=stream, accept_unfinished=True), chat)
    written = api.write_reply(reply, model, reply_id(reply, chat))
    if not is_streamed:
        return httpx2.Response(200, headers={"content-type": "application/json"}, content=jsonvalue.dumps(written))
    if is_completion:
        return _event_stream(completions.write_events(written, with_usage=with_usage), b"data: [DONE]\n\n")
    return _event_stream(responses.write_events(written))


def reply_id(reply: Reply, chat: Chat) -> str:
    """The id is the same in every attempt, and differs from those of the conversation's other replies."""
    return jsonvalue.fingerprint([len(chat.turns), reply.text, [call.id for call in reply.calls]])


def _read_body(request: httpx2.Request) -> Any:
    if request.method != "POST" or not request.url.path.endswith(("/chat/completions", "/responses")):
        refuse(f"{request.method} {request.url.path}", "Only Chat Completions and Responses can be created")
    for name in request.url.params:
        refuse(f"the query parameter `{name}`")
    for name in request.headers:
        if not name.startswith(_USUAL_HEADERS):
            warn_not_sent(f"header {name}")
    try:
        return jsonvalue.loads(request.content)
    except InvalidInput as error:
        invalid(str(error))


def _event_stream(events: Iterable[dict[str, Any]], end: bytes = b"") -> httpx2.Response:
    content = b"".join(
        (f"event: {event['type']}\n".encode() if "type" in event else b"")
        + b"data: "
        + jsonvalue.dumps(event)
        + b"\n\n"
        for event in events
    )
    return httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=content + end)
