"""What goes into a queue, and who takes it out, whichever the broker."""

from dataclasses import dataclass
from typing import Protocol

TASK = "rolemesh.attempt"


@dataclass(frozen=True, slots=True)
class Outgoing:
    role: str
    offer: str
    envelope: bytes


class Intake(Protocol):
    """The worker, as its queue sees it."""

    crew: int
    """How many workers share the queue."""

    def room(self) -> int: ...

    def deliver(self, envelope: bytes) -> None: ...

    def reject(self, message: bytes, cause: str) -> None: ...
