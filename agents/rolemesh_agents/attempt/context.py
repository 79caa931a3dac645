"""What a handler may know about the attempt that it is running."""

from datetime import UTC, datetime
from typing import Any

import structlog
from structlog.typing import FilteringBoundLogger

from rolemesh_protocol.messages.envelope import Envelope
from rolemesh_protocol.messages.ids import trace_of

_log: FilteringBoundLogger = structlog.get_logger()


def log_fields(request: Envelope) -> dict[str, Any]:
    """What every log line of an attempt carries."""
    return {
        "trace_id": trace_of(request.traceparent),
        "run_id": request.run_id,
        "task_id": request.task_id,
        "step": request.step,
        "role": request.receiver,
        "attempt": request.attempt,
    }


class Context:
    """Passed to a handler that has a parameter of this type, or one named `ctx`."""

    def __init__(self, request: Envelope) -> None:
        self._request = request
        self.cancelled = False
        """True once the attempt should stop. A sync handler cannot be interrupted, so a long one looks here."""

    @property
    def run_id(self) -> str:
        return self._request.run_id

    @property
    def task_id(self) -> str:
        return self._request.task_id

    @property
    def step(self) -> str:
        return self._request.step

    @property
    def attempt(self) -> int:
        """Counts from 1."""
        return self._request.attempt

    @property
    def idempotency_key(self) -> str:
        """The same for every attempt at this task, and different for every other task."""
        return self._request.idempotency_key or self._request.task_id

    @property
    def deadline(self) -> datetime | None:
        """When the run must have ended."""
        deadline = self._request.deadline
        return None if deadline is None else datetime.fromtimestamp(deadline, UTC)

    @property
    def metadata(self) -> dict[str, Any]:
        """What the submitter attached to the run."""
        return self._request.metadata or {}

    @property
    def log(self) -> FilteringBoundLogger:
        """A structlog logger whose lines name the trace, run, step, role and attempt."""
        return _log.bind(**log_fields(self._request))
