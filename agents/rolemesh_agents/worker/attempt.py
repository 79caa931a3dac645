"""An attempt that a worker holds."""

import asyncio
from dataclasses import dataclass

from rolemesh_agents.roles.context import Context
from rolemesh_protocol.messages.envelope import Envelope
from rolemesh_protocol.messages.result import AttemptError


@dataclass(slots=True, eq=False)
class ClaimedAttempt:
    """Times are on the worker's monotonic clock."""

    request: Envelope
    ctx: Context
    worker: str
    claimed_at: float
    deadline: float
    stored_payload: bytes | None

    # Written by the handlers' loop.
    task: asyncio.Task[None] | None = None
    begun_at: float | None = None

    # Written by the worker's own thread.
    interrupted: AttemptError | None = None
    """Why it was told to stop."""
    answer_by: float = float("inf")
    """When an interrupted attempt is answered for, stopped or not."""
    answered_at: float | None = None
    """Set while its handler runs on after the answer."""
