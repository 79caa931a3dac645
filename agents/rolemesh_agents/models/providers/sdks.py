"""This module builds Pydantic AI's model for each provider, on top of our HTTP client."""

from typing import Any

from pydantic_ai.messages import ModelMessage
from pydantic_ai.models import Model as SdkModel
from pydantic_ai.profiles import ModelProfile

from rolemesh_agents.models.providers.http_client import HttpClient
from rolemesh_agents.models.providers.messages import ReplyFormat
from rolemesh_protocol.mesh.model.resources import Model

_NO_KEY = "unset"
"""This placeholder keeps an SDK from looking for a key. Our HTTP client sends the real one."""
_OPENAI_HOSTS = ("api.openai.com", ".openai.azure.com")


class _Verbatim:
    """This mixin stops Pydantic AI from adding its own notes and framing to the prompt."""

    def prepare_messages(
        self, messages: list[ModelMessage], model_request_parameters: Any = None
    ) -> list[ModelMessage]:
        return messages


def connect(spec: Model, http: HttpClient) -> tuple[SdkModel[Any], ReplyFormat]:
    profile = ModelProfile(
        may_tokenize_special_tokens_in_content=False, native_output_requires_schema_in_instructions=False
    )
    if spec.schema_mode:
        profile["supports_json_schema_output"] = True
    if spec.provider == "anthropic":
        return _anthropic(spec, http, profile), ReplyFormat()
    if spec.provider == "google":
        return _google(spec, http, profile), ReplyFormat()
    return _openai(spec, http, profile)


def _openai(spec: Model, http: HttpClient, profile: ModelProfile) -> tuple[SdkModel[Any], ReplyFormat]:
    from openai import AsyncOpenAI
    from pydantic_ai.models.openai import OpenAIResponsesModel, OpenAIResponsesModelSettings
    from pydantic_ai.profiles.openai import OpenAIModelProfile
    from pydantic_ai.providers.openai import OpenAIProvider

    from rolemesh_agents.models.providers.completions import CompletionsFormat, CompletionsModel, post_directly

    class ChatModel(_Verbatim, CompletionsModel): ...

    class ResponsesModel(_Verbatim, OpenAIResponsesModel): ...

    client = AsyncOpenAI(api_key=_NO_KEY, base_url=http.address, http_client=http, max_retries=0)
    post_directly(client, http)
    provider = OpenAIProvider(openai_client=client)
    hosted = http.address.host.endswith(_OPENAI_HOSTS)
    if spec.provider == "openai-compatible" and not hosted:
        # Nothing is assumed from the model's name, and most such servers honour only `max_tokens`.
        generic = OpenAIModelProfile(
            supports_json_schema_output=True,
            openai_chat_supports_max_completion_tokens=False,
            openai_supports_strict_tool_definition=False,
        )
        return ChatModel(spec.model, provider=provider, profile=lambda _: generic), CompletionsFormat()
    if (provider.model_profile(spec.model) or {}).get("openai_chat_function_tools_require_reasoning_off"):
        # These models take tools only through the Responses API.
        settings = OpenAIResponsesModelSettings(openai_store=False)
        return ResponsesModel(spec.model, provider=provider, profile=profile, settings=settings), ReplyFormat()
    return ChatModel(spec.model, provider=provider, profile=profile), CompletionsFormat()


def _anthropic(spec: Model, http: HttpClient, profile: ModelProfile) -> SdkModel[Any]:
    from anthropic import AsyncAnthropic
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    class Claude(_Verbatim, AnthropicModel): ...

    # With no timeout of its own, the SDK insists on streaming a long reply.
    client = AsyncAnthropic(
        api_key=_NO_KEY, base_url=http.address, http_client=http, max_retries=0, timeout=spec.timeout
    )
    return Claude(spec.model, provider=AnthropicProvider(anthropic_client=client), profile=profile)


def _google(spec: Model, http: HttpClient, profile: ModelProfile) -> SdkModel[Any]:
    from pydantic_ai.models.google import GoogleModel
    from pydantic_ai.providers.google import GoogleProvider

    class Gemini(_Verbatim, GoogleModel): ...

    provider = GoogleProvider(api_key=_NO_KEY, base_url=str(http.address), http_client=http)
    return Gemini(spec.model, provider=provider, profile=profile)
