"""This package speaks each provider's format. It is cheap to import, as an SDK loads when its provider is opened."""

from collections.abc import Mapping
from importlib.util import find_spec

from rolemesh_agents.models.chat import Provider
from rolemesh_protocol.errors import Misconfigured
from rolemesh_protocol.mesh.model.resources import Model

_USUAL_VARIABLES = {
    "openai": ("OPENAI_API_KEY",),
    "anthropic": ("ANTHROPIC_API_KEY",),
    "google": ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
}
_EXTRAS = {"anthropic": "anthropic", "google": "google.genai"}


def api_key(name: str, spec: Model, environ: Mapping[str, str]) -> str | None:
    """The model's key, or None for a server that was given none."""
    usual = () if spec.base_url else _USUAL_VARIABLES.get(spec.provider, ())
    variables = (spec.api_key_env,) if spec.api_key_env else usual
    for variable in variables:
        if key := environ.get(variable, "").strip():
            if not (key.isascii() and key.isprintable()):
                raise Misconfigured(f"model '{name}': {variable} holds a character that no key has. Copy it again")
            return key
    if variables:
        raise Misconfigured(f"model '{name}' has no key. Set {' or '.join(variables)}")
    return None


def open_provider(name: str, spec: Model, environ: Mapping[str, str]) -> Provider:
    """Open a provider without sending anything. The first call takes a second or more, to import the SDK."""
    if spec.provider == "onnx":
        raise Misconfigured(f"model '{name}' gives only embeddings, and cannot be asked")
    key = api_key(name, spec, environ)
    if spec.provider in _EXTRAS and not _installed(_EXTRAS[spec.provider]):
        raise Misconfigured(f"model '{name}' needs Rolemesh installed with its extra: rolemesh[{spec.provider}]")

    from rolemesh_agents.models.providers.direct import DirectProvider
    from rolemesh_agents.models.providers.http_client import HttpClient

    return DirectProvider(spec, HttpClient(name, spec, key, environ))


def _installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:
        return False
