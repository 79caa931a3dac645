"""This module defines a queue's messages, and the interfaces for sending and handling them on any broker."""

from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from rolemesh_protocol import jsonvalue

TASK = "rolemesh.attempt"

_CELERY_MESSAGE = (
    b'{"headers":{"task":"%b","id":%b},"content-type":"application/json","content-encoding":"binary",'
    b'"properties":{"body_encoding":"base64","delivery_tag":"0","delivery_info":{}},"body":"%b"}'
)


@dataclass(frozen=True, slots=True)
class OutgoingEnvelope:
    """An OutgoingEnvelope is the encoded envelope of one offer, addressed to its role's queue."""

    role: str
    offer: str
    envelope: bytes

    def to_celery_message(self) -> bytes:
        """Encode the message as Celery stores it in a Redis list. The body is the envelope, which kombu passes on."""
        return _CELERY_MESSAGE % (TASK.encode(), jsonvalue.dumps(self.offer), b64encode(self.envelope))


class Publisher(Protocol):
    """A Publisher sends envelopes to a broker that is separate from the store."""

    def publish(self, requests: Sequence[OutgoingEnvelope]) -> None:
        """Raise Unavailable if some envelopes may not have been sent."""


class MessageHandler(Protocol):
    """A MessageHandler takes the messages of a consumer. The worker implements it."""

    worker_count: int
    """How many workers share the queue."""

    def room(self) -> int:
        """Return how many more envelopes the handler can take now."""

    def deliver(self, envelope: bytes) -> None: ...

    def reject(self, message: bytes, cause: str) -> None: ...
