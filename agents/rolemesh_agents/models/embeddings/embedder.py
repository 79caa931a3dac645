"""Texts to vectors, by any of the mesh's models that gives embeddings."""

import asyncio
import threading
from collections.abc import Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

from rolemesh_agents.calls.tracker import CallTracker
from rolemesh_agents.models.chat import Chat, UserMessage
from rolemesh_agents.models.embeddings.vectors import packed
from rolemesh_agents.models.gateway import ModelEndpoint
from rolemesh_agents.models.providers.http_client import encodable
from rolemesh_agents.models.text import clip
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.errors import CallFailed, Code, InvalidInput, Misconfigured

if TYPE_CHECKING:
    from rolemesh_agents.models.embeddings.onnx import OnnxModel
    from rolemesh_agents.roles.overrides import Kit

TEXT_TOKENS = 500
"""Of a longer text the start is embedded. Small models take no more."""

_TEXTS_A_CALL = 16
_UNBOUNDED = 10**9


class Embedder:
    def __init__(self, kit: "Kit", name: str) -> None:
        """Raises if a key, a variable or the extra is missing."""
        self._kit, self._name, self._spec = kit, name, kit.mesh.models[name]
        self.identity = jsonvalue.fingerprint(self._spec.model)
        """Vectors of different models cannot be compared."""
        self._endpoint: ModelEndpoint | None = None
        self._local: OnnxModel | None = None
        self._loading = threading.Lock()
        if (provider := kit.stand_ins.models.get(name)) is None:
            kit.require("models", name, self._spec)
            if self._spec.provider != "onnx":
                from rolemesh_agents.models.embeddings.hosted import HostedEmbeddings

                provider = HostedEmbeddings(name, self._spec, kit.environ)
            elif not all(map(find_spec, ("onnxruntime", "tokenizers", "huggingface_hub"))):
                raise Misconfigured(f"model '{name}' needs Rolemesh installed with its extra: rolemesh[onnx]")
        if provider:
            # No reply to reserve for, and the window is for each text, not for the call.
            spec = self._spec.model_copy(update={"max_output_tokens": 0, "context_window": _UNBOUNDED})
            self._endpoint = ModelEndpoint(name, spec, provider)

    async def embed(self, session: CallTracker, texts: Sequence[str]) -> list[bytes]:
        """Only within a call in flight, whose result the journal keeps."""
        vectors: list[bytes] = []
        for start in range(0, len(texts), _TEXTS_A_CALL):
            some = [encodable(clip(text, TEXT_TOKENS)) for text in texts[start : start + _TEXTS_A_CALL]]
            if self._endpoint is None:
                vectors += await asyncio.to_thread(self._embed_here, some)
                continue
            reply = await self._kit.desk.ask_unrecorded(
                session, self._endpoint, Chat("", tuple(map(UserMessage, some)))
            )
            vectors += await asyncio.to_thread(self._read, reply.text, len(some))
        return vectors

    def _read(self, reply: str, count: int) -> list[bytes]:
        try:
            return packed(jsonvalue.loads(reply), count)
        except (ValueError, InvalidInput):
            message = f"model {self._name} did not give one vector for each text"
            raise CallFailed(Code.PROVIDER_ERROR, message, retryable=True) from None

    def _embed_here(self, texts: list[str]) -> list[bytes]:
        from rolemesh_agents.models.embeddings.onnx import OnnxModel

        with self._loading:
            try:
                self._local = self._local or OnnxModel(self._spec.model, self._kit.folder)
            except Exception as error:  # noqa: BLE001 - three libraries, each with errors of its own
                message = self._kit.scrub(f"model {self._name} cannot be loaded from {self._spec.model}: {error}")
                raise CallFailed(Code.PROVIDER_ERROR, message, retryable=True) from None
        return packed([self._local.embed(text) for text in texts], len(texts))

    async def close(self) -> None:
        if self._endpoint:
            await self._endpoint.provider.close()
