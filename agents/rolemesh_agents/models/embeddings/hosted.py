"""This module makes an OpenAI-compatible /embeddings endpoint a provider, so that limits and budgets apply to it."""

import asyncio
from collections.abc import Mapping

from rolemesh_agents.models.chat import Chat, Reply, TextListener, UserMessage
from rolemesh_agents.models.providers.encoding import encode
from rolemesh_agents.models.providers.exchange import Exchange
from rolemesh_agents.models.providers.failures import Unfinished
from rolemesh_agents.models.providers.http_client import HttpClient
from rolemesh_agents.models.providers.keys import api_key
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.mesh.model import Model
from rolemesh_protocol.messages.result import Usage


class HostedEmbeddings:
    """This provider embeds each message of the chat. Its reply's text is the list of their vectors, as JSON."""

    def __init__(self, name: str, spec: Model, environ: Mapping[str, str]) -> None:
        self._spec = spec
        self._http = HttpClient(name, spec, api_key(name, spec, environ), environ)
        self._url = self._http.url_of("embeddings")

    async def ask(self, chat: Chat, on_text: TextListener | None = None) -> Reply:
        texts = [turn.text for turn in chat.turns if isinstance(turn, UserMessage)]

        async def work(exchange: Exchange) -> Reply:
            body = {"model": self._spec.model, "input": texts, **self._spec.extra_body}
            await self._http.post_json(exchange, self._url, encode(body))
            return await asyncio.to_thread(_reply, exchange)

        return await self._http.call(chat, work)

    async def close(self) -> None:
        await self._http.aclose()


def _reply(exchange: Exchange) -> Reply:
    try:
        rows = sorted(exchange.body["data"], key=lambda row: row.get("index", 0))
        vectors = jsonvalue.dumps([row["embedding"] for row in rows]).decode()
        tokens = (exchange.body.get("usage") or {}).get("prompt_tokens")
        return Reply(vectors, usage=Usage(input_tokens=tokens) if tokens else None)
    except Exception:  # noqa: BLE001 - a malformed body fails in many ways
        raise Unfinished("it has no embeddings") from None
