"""This module publishes envelopes to a separate broker. When the queues are in the store, the commit fills them."""

from collections.abc import Sequence

from rolemesh_broker.queues.message import OutgoingEnvelope
from rolemesh_broker.queues.rabbitmq.connection import is_amqp
from rolemesh_broker.queues.rabbitmq.publisher import AmqpPublisher
from rolemesh_broker.store.connection import Connection, StoreChanged
from rolemesh_protocol.errors import RolemeshError, Unavailable


class Producer:
    """A Producer publishes envelopes to Redis or RabbitMQ, depending on the URL."""

    def __init__(self, url: str, mesh: str) -> None:
        self._publisher = AmqpPublisher(url, mesh) if is_amqp(url) else _RedisPublisher(url, mesh)

    def publish(self, requests: Sequence[OutgoingEnvelope]) -> None:
        self._publisher.publish(requests)

    def close(self) -> None:
        self._publisher.close()


class _RedisPublisher:
    def __init__(self, url: str, mesh: str) -> None:
        self._connection = Connection(url, mesh)

    def publish(self, requests: Sequence[OutgoingEnvelope]) -> None:
        words = [word for request in requests for word in (request.role, request.to_celery_message())]
        try:
            try:
                self._connection.call("leader/publish", *words)
            except StoreChanged:  # Nothing was read from the old server, so it is safe to retry.
                self._connection.call("leader/publish", *words)
        except RolemeshError as error:
            raise Unavailable(f"cannot publish to the broker: {error}") from None

    def close(self) -> None:
        self._connection.close()
