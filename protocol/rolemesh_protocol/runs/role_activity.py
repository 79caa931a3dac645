"""These are the records that the leader keeps of each role for clients: its tasks in backoff, and its last hour."""

from datetime import datetime
from typing import Literal

from pydantic import TypeAdapter

from rolemesh_protocol.messages.result import Message
from rolemesh_protocol.messages.wait_reasons import WaitReason

MINUTES_KEPT = 60

ActivityMeasure = Literal["backlog", "succeeded", "failed"]


class Backoff(Message):
    """A backoff is the time in which a task has no ticket, because it waits for a retry or for a limit."""

    role: str
    reason: WaitReason
    wake_at: float


class BackoffGroup(Message):
    """This counts the tasks of one role that are in backoff for the same reason."""

    reason: WaitReason
    tasks: int

    @property
    def backlog(self) -> int:
        """A task that a limit has suspended is ready to work, unlike one that waits for a retry."""
        return 0 if self.reason.kind == "retry" else self.tasks


BACKOFF_GROUPS = TypeAdapter(list[BackoffGroup])


class RoleActivity(Message):
    """What one role did in each minute of the last hour, oldest first. The last minute is still under way."""

    role: str
    since: datetime
    backlog: list[int]
    """The largest backlog of each minute."""
    succeeded: list[int]
    failed: list[int]
    """These two count attempts. An attempt that was lost with its worker has failed."""
