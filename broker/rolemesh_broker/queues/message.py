"""What goes into a queue, and who takes it out, whichever the broker."""

from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from rolemesh_protocol import jsonvalue

TASK = "rolemesh.attempt"

_ON_REDIS = (
    b'{"headers":{"task":"%b","id":%b},"content-type":"application/json","content-encoding":"binary",'
    b'"properties":{"body_encoding":"base64","delivery_tag":"0","delivery_info":{}},"body":"%b"}'
)


@dataclass(frozen=True, slots=True)
class OutgoingEnvelope:
    role: str
    offer: str
    envelope: bytes

    def to_celery_message(self) -> bytes:
        """As Celery keeps a message in a list. The body is the envelope itself, which kombu never decodes."""
        return _ON_REDIS % (TASK.encode(), jsonvalue.dumps(self.offer), b64encode(self.envelope))


class Publisher(Protocol):
    def publish(self, requests: Sequence[OutgoingEnvelope]) -> None:
        """Raises Unavailable if some may not have been sent."""


class MessageHandler(Protocol):
    """The worker, as its queue sees it."""

    crew: int
    """How many workers share the queue."""

    def room(self) -> int: ...

    def deliver(self, envelope: bytes) -> None: ...

    def reject(self, message: bytes, cause: str) -> None: ...
