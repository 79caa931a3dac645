"""This is the worker's liveness probe. An unreachable store does not fail it, because a restart would not help."""

import threading
import time

from rolemesh_agents.worker.worker import Worker
from rolemesh_broker.queues.consumer import RoleConsumer

LONGEST_STALL = 60.0
"""This is well past the timeouts of all the calls that either thread makes in one pass of its loop."""


def unhealthy(
    worker: Worker, consumer: RoleConsumer, gave_up: threading.Event, longest_stall: float = LONGEST_STALL
) -> str | None:
    """Why the worker should be restarted, or None."""
    if gave_up.is_set():
        return "the queue's consumer has ended"
    if (stuck := time.monotonic() - worker.last_loop_at) > longest_stall:
        return f"the worker's thread has been stuck for {stuck:.0f} s"
    if not worker.draining and (stalled := consumer.stalled_for()) > longest_stall:
        return f"the queue's consumer has not asked for work in {stalled:.0f} s"
    return None
