"""This module is the provider for servers that speak Chat Completions."""

from dataclasses import replace
from functools import partial
from typing import Any

import structlog

from rolemesh_agents.models.chat import Chat, ProviderError, Reply, TextListener
from rolemesh_agents.models.prices import Pricing
from rolemesh_agents.models.providers.chat_completions import request
from rolemesh_agents.models.providers.chat_completions.cut_prompt import was_cut
from rolemesh_agents.models.providers.chat_completions.dialect import Dialect
from rolemesh_agents.models.providers.chat_completions.reply import read_counts, read_reply
from rolemesh_agents.models.providers.chat_completions.stream import read_stream
from rolemesh_agents.models.providers.exchange import Exchange
from rolemesh_agents.models.providers.failures import BadRequest, Finish
from rolemesh_agents.models.providers.http_client import HttpClient
from rolemesh_agents.models.providers.schema_mode import SchemaMode
from rolemesh_agents.models.providers.usage import priced
from rolemesh_protocol.mesh.model.resources import Model

log = structlog.get_logger()


class CompletionsProvider:
    """This provider sends each chat as one Chat Completions request."""

    def __init__(self, spec: Model, http: HttpClient) -> None:
        self._spec = spec
        self._http = http
        self._url = http.url_of("chat/completions")
        self._pricing = Pricing(spec)
        self._schema_mode = SchemaMode(spec)
        self._dialect = Dialect.of(spec)
        self._gives_reasons = self._dialect.is_openai
        """Whether the server is known to give a finish reason for each whole reply. A few servers never give one."""
        if self._dialect.fixed_temperature and spec.temperature is not None and spec.thinking != "off":
            log.warning("temperature is not sent, because this reasoning model refuses it", model=spec.model)

    async def ask(self, chat: Chat, on_text: TextListener | None = None) -> Reply:
        # On other servers, the schema's grammar would rule out tool calls.
        allows_schema = self._dialect.is_openai or chat.must_answer or not chat.tools
        applies = allows_schema and (chat.schema or {}).get("type") == "object"
        return await self._schema_mode.ask(chat, applies, partial(self._send, chat, on_text))

    async def close(self) -> None:
        await self._http.aclose()

    async def _send(self, chat: Chat, on_text: TextListener | None, with_schema: bool) -> Reply:
        dialect = self._dialect
        body: dict[str, Any] = {}

        async def work(exchange: Exchange) -> Reply:
            body.update(self._body(chat, dialect, with_schema, stream=on_text is not None))
            await self._http.post_json(exchange, self._url, request.encode_body(body, chat, dialect, self._http.origin))
            if exchange.is_stream:
                return self._reply(chat, exchange, await read_stream(exchange, on_text))
            reply = self._reply(chat, exchange, exchange.body)
            if on_text and reply.text:
                on_text(reply.text)  # This server cannot stream.
            return reply

        try:
            reply = await self._http.call(chat, work)
            return replace(reply, temperature_dropped="temperature" not in body)
        except BadRequest as error:
            refusal = error
        ours = {name: value for name, value in body.items() if name not in chat.settings.extra_body}
        corrected = dialect.corrected(str(refusal), ours)
        if corrected is None:
            raise refusal
        self._dialect = corrected
        raise ProviderError("adjusted", str(refusal), headers=refusal.headers)

    def _body(self, chat: Chat, dialect: Dialect, with_schema: bool, *, stream: bool) -> dict[str, Any]:
        body: dict[str, Any] = {
            "model": self._spec.model,
            **request.tool_fields(chat, dialect),
            "stream": stream,
            dialect.length_field: self._output_limit(chat),
            **request.setting_fields(chat.settings, dialect),
        }
        if with_schema and chat.schema:
            body["response_format"] = request.response_format(chat.schema, dialect)
        if chat.stop:
            body["stop"] = chat.stop
        if stream and dialect.takes_stream_options:
            body["stream_options"] = {"include_usage": True}
        for name, value in chat.settings.extra_body.items():
            mergeable = isinstance(value, dict) and name in ("chat_template_kwargs", "reasoning")
            body[name] = body.get(name, {}) | value if mergeable else value
        return body

    def _output_limit(self, chat: Chat) -> int:
        return chat.settings.max_output_tokens or self._spec.max_output_tokens

    def _reply(self, chat: Chat, exchange: Exchange, body: Any) -> Reply:
        counts = read_counts(body)
        exchange.usage = priced(self._pricing, counts.input, counts.output, counts.cached, counts.cache_written)
        is_ollama = isinstance(body, dict) and body.get("system_fingerprint") == "fp_ollama"
        by_count: Finish = "length" if counts.output >= self._output_limit(chat) else "stop"
        reply = read_reply(body, self._http.origin, None if self._gives_reasons or is_ollama else by_count)
        self._gives_reasons |= body["choices"][0].get("finish_reason") == "stop"
        if was_cut(chat, counts, self._spec.context_window, is_ollama=is_ollama):
            what = (
                f"cut the prompt, and read only {counts.input:,} tokens of it. Shorten the input, or give "
                "the server a larger context window. For Ollama, set OLLAMA_CONTEXT_LENGTH and restart it"
            )
            raise self._http.error("too_long", what, billed=True)
        return replace(reply, usage=exchange.usage, cached_tokens=counts.cached)
