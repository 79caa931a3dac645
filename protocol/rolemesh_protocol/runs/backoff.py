"""When a task is tried again, and how a task that may be killing its workers is set apart."""

from rolemesh_protocol import jsonvalue

MAX_BACKOFF = 60.0

ISOLATE_AFTER_LOSSES = 2
"""From here on the task runs in a child process, where a crash is its own and harms no neighbour."""

ALONE_AFTER_LOSSES = 5
"""From here on nothing else of its role runs at the same time."""

MAX_CRASHES = 3
"""Deaths of a process that held only this task."""

MAX_LOSSES = 20


def backoff(first: float, failures: int, key: str, after: float | None) -> float:
    """Seconds until the next attempt. The jitter comes from the task's key, so the engine needs no randomness."""
    jitter = int(jsonvalue.digest(f"{key}/{failures}".encode())[:8], 16) / 2**32
    ceiling: float = min(first * 2 ** (failures - 1), max(first, MAX_BACKOFF))
    if after is not None:
        return after + jitter * min(after / 10, ceiling)
    return ceiling * (1 + jitter) / 2
