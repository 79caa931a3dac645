"""This module sends a chat through `pydantic_ai.direct`, streamed or not."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import structlog
from pydantic_ai import messages as ai
from pydantic_ai.direct import model_request, model_request_stream
from pydantic_ai.exceptions import ModelAPIError, ModelConnectionError
from pydantic_ai.models import ModelRequestParameters, StreamedResponse
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.tools import ToolDefinition

from rolemesh_agents.models.chat import Chat, Reply, TextListener
from rolemesh_agents.models.prices import Pricing
from rolemesh_agents.models.providers import failures
from rolemesh_agents.models.providers.direct import sdks
from rolemesh_agents.models.providers.direct.messages import Transcript, is_commentary
from rolemesh_agents.models.providers.direct.schemas import is_closed
from rolemesh_agents.models.providers.direct.settings import dropped_settings, merged, sdk_settings
from rolemesh_agents.models.providers.direct.transport import SDK_CALL, SdkCall
from rolemesh_agents.models.providers.encoding import encodable
from rolemesh_agents.models.providers.exchange import Exchange
from rolemesh_agents.models.providers.schema_mode import SchemaMode
from rolemesh_agents.models.providers.usage import priced
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.errors import InvalidMesh
from rolemesh_protocol.mesh.model.resources import Model

log = structlog.get_logger()

_SCHEMA_BESIDE_TOOLS = ("openai", "azure", "anthropic", "bedrock", "google", "google-cloud")
"""At other providers, the grammar for the schema may rule out tool calls."""


class DirectProvider:
    """This provider asks any chat model that Pydantic AI has."""

    def __init__(self, name: str, spec: Model, environ: Mapping[str, str]) -> None:
        self._name = name
        self._spec = spec
        self._pricing = Pricing(spec)
        self._schema_mode = SchemaMode(spec)
        self._model, self._http = sdks.connect(name, spec, environ)
        self._warned_of_temperature = False
        if spec.seed is not None and "seed" in self._model.unsupported_settings:
            raise InvalidMesh(f"model '{name}': provider {spec.provider} does not take seed. Remove it")

    async def ask(self, chat: Chat, on_text: TextListener | None = None) -> Reply:
        async def send(with_schema: bool) -> Reply:
            return await self._http.call(chat, partial(self._exchange, chat, with_schema, on_text))

        return await self._schema_mode.ask(chat, self._takes_schema(chat), send)

    async def close(self) -> None:
        await self._http.aclose()

    def _takes_schema(self, chat: Chat) -> bool:
        system = self._model.system
        if chat.schema is None or chat.schema.get("type") != "object" or chat.must_call:
            return False
        if chat.tools and not chat.must_answer and system not in _SCHEMA_BESIDE_TOOLS:
            return False
        keeps_schema = system.startswith("google") or is_closed(chat.schema)
        return keeps_schema and self._model.profile.get("supports_json_schema_output", False)

    async def _exchange(self, chat: Chat, with_schema: bool, on_text: TextListener | None, exchange: Exchange) -> Reply:
        transcript = Transcript(chat, self._model, self._http.origin)
        dropped: list[str] = []
        call = SdkCall(self._http, partial(self._edit_body, chat, dropped))
        token = SDK_CALL.set(call)
        try:
            response = await self._request(chat, transcript.messages, with_schema, on_text)
        except Exception as error:
            if call.refusal:
                raise call.refusal from None
            if not exchange.begun and isinstance(error, ModelConnectionError):
                raise self._http.error("transient", f"cannot get its credentials now: {error}") from None
            if exchange.is_stream:
                exchange.reported = _error_event(error)
            raise
        finally:
            SDK_CALL.reset(token)
            call.end()
        used = response.usage
        has_ended = response.finish_reason or (response.provider_details or {}).get("finish_reason")
        # Anthropic counts the input when a stream starts, and the output only when it ends.
        if has_ended and used.input_tokens and (used.output_tokens or not response.parts):
            counts = used.input_tokens, used.output_tokens, used.cache_read_tokens, used.cache_write_tokens
            exchange.usage = priced(self._pricing, *counts)
        return replace(
            transcript.read(response),
            usage=exchange.usage,
            cached_tokens=used.cache_read_tokens,
            temperature_dropped="temperature" in dropped,
        )

    async def _request(
        self, chat: Chat, messages: list[ai.ModelMessage], with_schema: bool, on_text: TextListener | None
    ) -> ai.ModelResponse:
        if self._model.system == "bedrock":
            from rolemesh_agents.models.providers.direct.bedrock import allow_a_thread_for_each_call

            allow_a_thread_for_each_call()
        longest = chat.settings.max_output_tokens or self._spec.output_limit(chat.settings.thinking)
        settings = sdk_settings(chat, self._model, longest)
        options: dict[str, Any] = {
            "model_settings": settings,
            "model_request_parameters": _parameters(chat, with_schema, caches="cache" in settings),
            "instrument": False,
        }
        if on_text is None:
            return await model_request(self._model, messages, **options)
        async with model_request_stream(self._model, messages, **options) as stream:
            await _forward_text(stream, on_text)
        return stream.get()

    def _edit_body(self, chat: Chat, dropped: list[str], content: bytes) -> bytes:
        """Add `extra_body`. Note in `dropped` the chat's settings that the request lacks, and refuse it for those."""
        dropped[:] = dropped_settings(chat, self._model, content)
        # Reasoning models ignore the temperature, and meshes that set one have always run on them.
        if refused := [name for name in dropped if name != "temperature"]:
            what = f"does not take {' or '.join(refused)}, or not with the call's other settings. Change or remove it"
            raise self._http.error("unusable", what)
        if dropped and not self._warned_of_temperature:
            self._warned_of_temperature = True
            log.warning("model ignores a setting", model=self._name, setting="temperature")
        extra = chat.settings.extra_body
        return jsonvalue.dumps(merged(json.loads(content), encodable(extra))) if extra else content


def _parameters(chat: Chat, with_schema: bool, *, caches: bool) -> ModelRequestParameters:
    system = chat.system
    cut = chat.fixed_system_chars if caches and chat.fixed_system_chars is not None else len(system)
    # The cache's breakpoint goes before the dynamic part. Pydantic AI keeps the two parts apart.
    parts = [
        ai.InstructionPart(encodable(system[:cut])),
        ai.InstructionPart(encodable(system[cut:].removeprefix("\n\n")), dynamic=True),
    ]
    tools = [
        ToolDefinition(
            name=tool.name,
            description=encodable(tool.description),
            parameters_json_schema=encodable(tool.parameters),
            strict=None if is_closed(tool.parameters) else False,
        )
        for tool in chat.tools
    ]
    return ModelRequestParameters(
        instruction_parts=[part for part in parts if part.content.strip()],
        function_tools=tools,
        output_mode="native" if with_schema else "text",
        output_object=OutputObjectDefinition(encodable(chat.schema), name="answer") if with_schema else None,
    )


async def _forward_text(stream: StreamedResponse, on_text: TextListener) -> None:
    answer_parts: set[int] = set()
    async for event in stream:
        text = ""
        if isinstance(event, ai.PartStartEvent) and isinstance(event.part, ai.TextPart):
            if not is_commentary(event.part):
                answer_parts.add(event.index)
                text = event.part.content
        elif isinstance(event, ai.PartDeltaEvent) and isinstance(event.delta, ai.TextPartDelta):
            text = event.delta.content_delta if event.index in answer_parts else ""
        if text:
            on_text(text)


def _error_event(error: Exception) -> dict[str, Any] | None:
    """The error that a provider sent in mid-stream, as far as Pydantic AI passed it on."""
    if not isinstance(error, ModelAPIError):
        return None
    known = {"message": error.message, "code": error.provider_error_code, "type": error.provider_error_type}
    return known | failures.error_in(error.body)
