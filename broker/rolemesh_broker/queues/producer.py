"""Publish requests to a broker other than the store. Queues in the store are filled by the commit itself."""

from collections.abc import Sequence

from rolemesh_broker.queues.message import OutgoingEnvelope
from rolemesh_broker.queues.rabbitmq.connection import is_amqp
from rolemesh_broker.queues.rabbitmq.publisher import AmqpPublisher
from rolemesh_broker.store.connection import Connection, StoreChanged
from rolemesh_protocol.errors import RolemeshError, Unavailable


class Producer:
    def __init__(self, url: str, mesh: str) -> None:
        self._sender = AmqpPublisher(url, mesh) if is_amqp(url) else _RedisSender(url, mesh)

    def publish(self, requests: Sequence[OutgoingEnvelope]) -> None:
        self._sender.publish(requests)

    def close(self) -> None:
        self._sender.close()


class _RedisSender:
    def __init__(self, url: str, mesh: str) -> None:
        self._connection = Connection(url, mesh)

    def publish(self, requests: Sequence[OutgoingEnvelope]) -> None:
        words = [word for request in requests for word in (request.role, request.to_celery_message())]
        try:
            try:
                self._connection.call("leader/publish", *words)
            except StoreChanged:  # A broker holds nothing that would have to be read again.
                self._connection.call("leader/publish", *words)
        except RolemeshError as error:
            raise Unavailable(f"cannot publish to the broker: {error}") from None

    def close(self) -> None:
        self._connection.close()
