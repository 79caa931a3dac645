"""This module runs an embedding model inside the worker. Every function here blocks, so call it in a thread."""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

_FILES = ("onnx/model_quantized.onnx", "onnx/model.onnx", "model.onnx")
_MAX_TOKENS = 512


def _fetch(model: str, folder: Path, name: str) -> str | None:
    if (folder / model).is_dir():
        return str(folder / model / name) if (folder / model / name).is_file() else None
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return str(hf_hub_download(model, name))
    except EntryNotFoundError:
        return None


class OnnxModel:
    """This is a sentence-transformers model in ONNX format, from a folder or from Hugging Face."""

    def __init__(self, model: str, folder: Path) -> None:
        tokenizer = _fetch(model, folder, "tokenizer.json")
        weights = tokenizer and next(filter(None, (_fetch(model, folder, name) for name in _FILES)), None)
        if not weights:
            raise FileNotFoundError(f"found no tokenizer.json with one of {', '.join(_FILES)}")
        self._tokenizer = Tokenizer.from_file(tokenizer)
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(_MAX_TOKENS)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # The worker already runs several tasks at once.
        self._session = onnxruntime.InferenceSession(weights, options, providers=["CPUExecutionProvider"])
        self._inputs = [each.name for each in self._session.get_inputs()]

    def embed(self, text: str) -> Any:
        """The mean of the tokens' vectors. There is no batching, as it would change a quantised model's result."""
        tokens = self._tokenizer.encode(text)
        given = {"input_ids": tokens.ids, "attention_mask": tokens.attention_mask, "token_type_ids": tokens.type_ids}
        output = self._session.run(None, {name: np.array([given[name]], np.int64) for name in self._inputs})[0][0]
        return output.mean(axis=0) if output.ndim == 2 else output
