"""This module publishes envelopes to RabbitMQ."""

import threading
from collections.abc import Sequence
from queue import SimpleQueue
from typing import Any

import amqp

from rolemesh_broker.queues.message import TASK, OutgoingEnvelope
from rolemesh_broker.queues.rabbitmq.connection import AmqpConnection, translate_amqp_errors
from rolemesh_broker.store.keys import Keys
from rolemesh_protocol.errors import RolemeshError, Unavailable


class AmqpPublisher:
    """An AmqpPublisher sends from a thread, so the leader waits neither for confirms nor for a broker that is down."""

    def __init__(self, url: str, mesh: str) -> None:
        self._url = url
        self._queue = Keys(mesh).queue
        self._unsent: SimpleQueue[Sequence[OutgoingEnvelope] | None] = SimpleQueue()
        self._failures: SimpleQueue[str] = SimpleQueue()
        self._rabbitmq: AmqpConnection | None = None
        self._declared: set[str] = set()
        self._unconfirmed: set[int] = set()
        self._sent = 0
        self._thread = threading.Thread(target=self._run, name="publisher", daemon=True)
        self._thread.start()

    def publish(self, requests: Sequence[OutgoingEnvelope]) -> None:
        """Queue the envelopes for sending. Then raise Unavailable if earlier ones were not confirmed."""
        self._unsent.put(requests)
        if failures := [self._failures.get() for _ in range(self._failures.qsize())]:
            raise Unavailable(f"cannot publish to the broker: {failures[-1]}")

    def close(self) -> None:
        self._unsent.put(None)
        self._thread.join(2)

    def _run(self) -> None:
        while True:
            batches = [self._unsent.get() for _ in range(max(1, self._unsent.qsize()))]
            if requests := [request for batch in batches for request in batch or ()]:
                self._send_or_report(requests)
            if None in batches:
                break
        if self._rabbitmq:
            self._rabbitmq.close()

    def _send_or_report(self, requests: list[OutgoingEnvelope]) -> None:
        """Retry once on a new connection, because the old one may have died or a queue may have been deleted."""
        while True:
            fresh = self._rabbitmq is None
            try:
                with translate_amqp_errors(self._url):
                    return self._send(requests)
            except Exception as error:  # noqa: BLE001 - without this thread nothing would be published again
                rabbitmq, self._rabbitmq = self._rabbitmq, None
                if rabbitmq:
                    rabbitmq.drop()
                if fresh:
                    return self._failures.put(str(error) if isinstance(error, RolemeshError) else repr(error))

    def _open(self) -> AmqpConnection:
        self._rabbitmq = rabbitmq = AmqpConnection(self._url)
        self._declared, self._unconfirmed, self._sent = set(), set(), 0
        rabbitmq.channel.events["basic_ack"].add(self._confirmed)
        rabbitmq.channel.events["basic_nack"].add(_refused)
        rabbitmq.channel.confirm_select()
        return rabbitmq

    def _send(self, requests: list[OutgoingEnvelope]) -> None:
        """Write all messages, then wait for their confirms. py-amqp raises if no queue takes a message."""
        rabbitmq = self._rabbitmq or self._open()
        for role in {request.role for request in requests} - self._declared:
            rabbitmq.declare(self._queue + role)
            self._declared.add(role)
        for request in requests:
            message = amqp.Message(
                request.envelope,
                content_type="application/json",
                content_encoding="binary",
                delivery_mode=2,
                application_headers={"task": TASK, "id": request.offer},
            )
            self._sent += 1
            self._unconfirmed.add(self._sent)
            rabbitmq.channel.basic_publish(message, routing_key=self._queue + request.role, mandatory=True)
        while self._unconfirmed:
            rabbitmq.connection.drain_events()

    def _confirmed(self, number: int, and_earlier: bool) -> None:
        self._unconfirmed -= {each for each in self._unconfirmed if each <= number} if and_earlier else {number}


def _refused(*_: Any) -> None:
    raise Unavailable("RabbitMQ did not accept a message")
