"""Publish requests to the roles' queues."""

from collections.abc import Sequence
from typing import Any, Protocol

import kombu
from kombu.exceptions import KombuError

from rolemesh_broker.queues.message import TASK, Outgoing
from rolemesh_broker.queues.rabbitmq.link import is_amqp
from rolemesh_broker.queues.rabbitmq.sender import Sender
from rolemesh_broker.queues.transport import Transport, connection_options
from rolemesh_broker.store.connection import translated
from rolemesh_broker.store.keys import Keys
from rolemesh_protocol.errors import Unavailable

__all__ = ["TASK", "Outgoing", "Producer", "Publisher"]


class Publisher(Protocol):
    def publish(self, requests: Sequence[Outgoing]) -> None:
        """Raises Unavailable if some may not have been sent."""


class Producer:
    """The body of each Celery message is the envelope itself, which kombu never decodes."""

    def __init__(self, url: str, mesh: str) -> None:
        self._sender = Sender(url, mesh) if is_amqp(url) else _RedisSender(url, mesh)

    def publish(self, requests: Sequence[Outgoing]) -> None:
        self._sender.publish(requests)

    def close(self) -> None:
        self._sender.close()


class _RedisSender:
    def __init__(self, url: str, mesh: str) -> None:
        self._url = url
        self._queue = Keys(mesh).queue
        self._producer: Any = None

    def publish(self, requests: Sequence[Outgoing]) -> None:
        try:
            with translated(self._url):
                self._publish(requests)
        except (Unavailable, KombuError) as error:
            self.close()
            raise Unavailable(f"cannot publish to the broker: {error.__cause__ or error}") from None

    def _publish(self, requests: Sequence[Outgoing]) -> None:
        if self._producer is None:
            url, options = connection_options(self._url)
            connection = kombu.Connection(url, transport=Transport, transport_options=options)
            connection.ensure_connection(max_retries=0)
            self._producer = kombu.Producer(connection.default_channel, auto_declare=False)
        with self._producer.batch():
            for request in requests:
                self._producer.publish(
                    request.envelope,
                    routing_key=self._queue + request.role,
                    content_type="application/json",
                    content_encoding="binary",
                    headers={"task": TASK, "id": request.offer},
                )

    def close(self) -> None:
        producer, self._producer = self._producer, None
        if producer is not None:
            producer.connection.collect()
