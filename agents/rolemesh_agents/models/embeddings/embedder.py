"""This module embeds texts with one of the mesh's models, which is either hosted or runs in the worker."""

import asyncio
import os
import threading
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from rolemesh_agents.functions.loading import require_variables
from rolemesh_agents.models.catalog import ModelEndpoint
from rolemesh_agents.models.chat import Chat, Provider, UserMessage
from rolemesh_agents.models.embeddings.vectors import packed
from rolemesh_agents.models.gateway import ModelGateway
from rolemesh_agents.models.providers.encoding import encodable
from rolemesh_agents.models.text import clip
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.errors import CallFailed, Code, InvalidInput, Misconfigured
from rolemesh_protocol.mesh.parsing.parser import MeshDocument

if TYPE_CHECKING:
    from rolemesh_agents.models.embeddings.onnx import OnnxModel

TEXT_TOKENS = 500
"""Only this much of a text is embedded, because small models take no more."""

_TEXTS_PER_CALL = 16
_UNBOUNDED = 10**9


class Embedder:
    """An embedder gives the vectors of one embedding model. A worker keeps it for all attempts."""

    def __init__(
        self, document: MeshDocument, name: str, folder: Path, scrub: Callable[[str], str], provider: Provider | None
    ) -> None:
        """`provider` overrides the real model. Raises if a key, a variable or the extra is missing."""
        self._name = name
        self._folder = folder
        self._scrub = scrub
        self._spec = document.mesh.models[name]
        self.identity = jsonvalue.fingerprint(self._spec.model)
        """It is stored with each vector, because vectors of different models cannot be compared."""
        self._endpoint: ModelEndpoint | None = None
        self._local: OnnxModel | None = None
        self._loading = threading.Lock()
        if provider is None:
            require_variables(document, "models", name, self._spec)
            if self._spec.provider != "onnx":
                from rolemesh_agents.models.embeddings.hosted import HostedEmbeddings

                provider = HostedEmbeddings(name, self._spec, os.environ)
            elif not all(map(find_spec, ("onnxruntime", "tokenizers", "huggingface_hub"))):
                raise Misconfigured(f"model '{name}' needs Rolemesh installed with its extra: rolemesh[onnx]")
        if provider:
            # An embedding has no output tokens to reserve, and the window applies to each text, not to the call.
            spec = self._spec.model_copy(update={"max_output_tokens": 0, "context_window": _UNBOUNDED})
            self._endpoint = ModelEndpoint(name, spec, provider)

    async def embed(self, models: ModelGateway, texts: Sequence[str]) -> list[bytes]:
        """The vectors are not journalled, so use this only inside a call that records its own result."""
        vectors: list[bytes] = []
        for start in range(0, len(texts), _TEXTS_PER_CALL):
            batch = [encodable(clip(text, TEXT_TOKENS)) for text in texts[start : start + _TEXTS_PER_CALL]]
            if self._endpoint is None:
                vectors += await asyncio.to_thread(self._embed_locally, batch)
            else:
                reply = await models.call_unrecorded(self._endpoint, Chat("", tuple(map(UserMessage, batch))))
                vectors += await asyncio.to_thread(self._parse, reply.text, len(batch))
        return vectors

    def _parse(self, reply: str, count: int) -> list[bytes]:
        try:
            return packed(jsonvalue.loads(reply), count)
        except (ValueError, InvalidInput):
            message = f"model {self._name} did not give one vector for each text"
            raise CallFailed(Code.PROVIDER_ERROR, message, retryable=True) from None

    def _embed_locally(self, texts: list[str]) -> list[bytes]:
        from rolemesh_agents.models.embeddings.onnx import OnnxModel

        with self._loading:
            try:
                self._local = self._local or OnnxModel(self._spec.model, self._folder)
            except Exception as error:  # noqa: BLE001 - three libraries, each with errors of its own
                message = self._scrub(f"model {self._name} cannot be loaded from {self._spec.model}: {error}")
                raise CallFailed(Code.PROVIDER_ERROR, message, retryable=True) from None
        return packed([self._local.embed(text) for text in texts], len(texts))

    async def close(self) -> None:
        if self._endpoint:
            await self._endpoint.provider.close()
