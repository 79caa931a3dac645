"""Whether a worker has stopped consuming. A store that is away is no reason, since a restart would not help."""

import threading
import time

from rolemesh_agents.worker.worker import Worker
from rolemesh_broker.queues.consumer import RoleConsumer

LONGEST_STALL = 60.0
"""Well past the timeouts of all the calls that either thread makes in one turn."""


def unhealthy(worker: Worker, consumer: RoleConsumer, gave_up: threading.Event) -> str | None:
    if gave_up.is_set():
        return "the queue's consumer has ended"
    if (stuck := time.monotonic() - worker.last_loop_at) > LONGEST_STALL:
        return f"the worker's thread has been stuck for {stuck:.0f} s"
    if not worker.draining and (stalled := consumer.stalled_for()) > LONGEST_STALL:
        return f"the queue's consumer has not asked for work in {stalled:.0f} s"
    return None
