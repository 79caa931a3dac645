"""This package speaks each provider's format. It is cheap to import, as an SDK loads when its provider is opened."""

from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module

from rolemesh_agents.models.chat import Provider
from rolemesh_agents.models.providers.chat_completions.dialect import speaks_completions
from rolemesh_agents.models.providers.keys import api_key
from rolemesh_protocol.errors import Misconfigured
from rolemesh_protocol.mesh.model.resources import Model

_COMPATIBLE_APIS = {
    "huggingface": ("https://router.huggingface.co/v1", "HF_TOKEN"),
    "ollama": ("http://localhost:11434/v1", "OLLAMA_API_KEY"),
    "xai": ("https://api.x.ai/v1", "XAI_API_KEY"),
}
"""These are asked through our own Chat Completions.

The SDKs of Hugging Face and xAI cannot send through our HTTP client, and Pydantic AI does not notice a cut prompt.
"""


def open_provider(name: str, spec: Model, environ: Mapping[str, str]) -> Provider:
    """Open a provider without sending anything. One that needs an SDK takes a second or more to import it."""
    if spec.provider == "onnx":
        raise Misconfigured(f"model '{name}' gives only embeddings, and cannot be asked")
    if spec.provider in _COMPATIBLE_APIS:
        spec = _as_compatible(spec, environ)
    if speaks_completions(spec):
        from rolemesh_agents.models.providers.chat_completions.provider import CompletionsProvider
        from rolemesh_agents.models.providers.http_client import HttpClient

        return CompletionsProvider(spec, HttpClient(name, spec, api_key(name, spec, environ), environ))

    from rolemesh_agents.models.providers.direct.provider import DirectProvider

    return DirectProvider(name, spec, environ)


def import_provider(spec: Model) -> None:
    """Import the slow modules that `open_provider` will need. An unknown or missing SDK is skipped."""
    import_module("rolemesh_agents.models.providers.chat_completions.provider")
    if not (spec.provider in ("onnx", *_COMPATIBLE_APIS) or speaks_completions(spec)):
        import_module("rolemesh_agents.models.providers.direct.provider")
        with suppress(ImportError):
            import_module(f"pydantic_ai.models.{spec.provider}")


def _as_compatible(spec: Model, environ: Mapping[str, str]) -> Model:
    address, variable = _COMPATIBLE_APIS[spec.provider]
    changes: dict[str, str | None] = {"provider": "openai-compatible"}
    if not spec.base_url:
        is_ollama = spec.provider == "ollama"
        changes["base_url"] = environ.get("OLLAMA_BASE_URL") or address if is_ollama else address
        if not spec.api_key_env and (environ.get(variable) or not is_ollama):
            changes["api_key_env"] = variable
    return spec.model_copy(update=changes)
