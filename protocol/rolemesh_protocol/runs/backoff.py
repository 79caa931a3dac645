"""This module computes the delay before a retry. It uses only stored data, so a run's reader gets the same delay."""

from rolemesh_protocol import jsonvalue

MAX_BACKOFF = 60.0


def backoff(first: float, failures: int, key: str, after: float | None) -> float:
    """Seconds until the next attempt. The delay starts at `first`, and doubles with each failure.

    `after` is a delay that the error asked for. The jitter comes from `key`, so the engine needs no randomness.
    """
    jitter = int(jsonvalue.digest(f"{key}/{failures}".encode())[:8], 16) / 2**32
    ceiling: float = min(first * 2 ** (failures - 1), max(first, MAX_BACKOFF))
    if after is not None:
        return after + jitter * min(after / 10, ceiling)
    return ceiling * (1 + jitter) / 2
