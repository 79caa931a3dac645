"""This module encodes vectors as unit-length, little-endian float32, and computes their cosine similarity."""

from typing import Any

import numpy as np

_FLOAT = "<f4"


def packed(rows: Any, count: int) -> list[bytes]:
    """Normalise and encode the rows. Raises ValueError unless they are `count` vectors of one size."""
    try:
        matrix = np.asarray(rows, dtype=np.float64)
    except (TypeError, OverflowError) as error:
        raise ValueError(error) from None
    if matrix.ndim != 2 or len(matrix) != count or not matrix.size or not np.isfinite(matrix).all():
        raise ValueError("not one vector for each text")
    lengths = np.linalg.norm(matrix, axis=1, keepdims=True)
    return [row.tobytes() for row in (matrix / np.maximum(lengths, 1e-12)).astype(_FLOAT)]


def similarities(query: bytes, vectors: list[bytes]) -> list[float]:
    """The cosine similarity of the query to each vector. A vector of another size scores -1."""
    wanted = np.frombuffer(query, _FLOAT)
    return [float(wanted @ np.frombuffer(each, _FLOAT)) if len(each) == len(query) else -1.0 for each in vectors]
