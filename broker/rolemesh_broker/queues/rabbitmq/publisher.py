"""Publish from a thread, so that the orchestrator waits neither for confirms nor for a broker that is down."""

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
    def __init__(self, url: str, mesh: str) -> None:
        self._url, self._queue = url, Keys(mesh).queue
        self._unsent: SimpleQueue[Sequence[OutgoingEnvelope] | None] = SimpleQueue()
        self._failures: SimpleQueue[str] = SimpleQueue()
        self._link: AmqpConnection | None = None
        self._declared: set[str] = set()
        self._unconfirmed: set[int] = set()
        self._sent = 0
        self._thread = threading.Thread(target=self._run, name="publisher", daemon=True)
        self._thread.start()

    def publish(self, requests: Sequence[OutgoingEnvelope]) -> None:
        """Raises Unavailable if earlier requests were not confirmed. These are tried all the same."""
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
        if self._link:
            self._link.close()

    def _send_or_report(self, requests: list[OutgoingEnvelope]) -> None:
        """An old connection may have died, or its queue been deleted, so a new one gets a try too."""
        while True:
            fresh = self._link is None
            try:
                with translate_amqp_errors(self._url):
                    return self._send(requests)
            except Exception as error:  # noqa: BLE001 - without this thread nothing would be published again
                link, self._link = self._link, None
                if link:
                    link.drop()
                if fresh:
                    return self._failures.put(str(error) if isinstance(error, RolemeshError) else repr(error))

    def _open(self) -> AmqpConnection:
        self._link = link = AmqpConnection(self._url)
        self._declared, self._unconfirmed, self._sent = set(), set(), 0
        link.channel.events["basic_ack"].add(self._confirmed)
        link.channel.events["basic_nack"].add(_refused)
        link.channel.confirm_select()
        return link

    def _send(self, requests: list[OutgoingEnvelope]) -> None:
        """All are written before any confirm is awaited. py-amqp raises for one that no queue takes."""
        link = self._link or self._open()
        for role in {request.role for request in requests} - self._declared:
            link.declare(self._queue + role)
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
            link.channel.basic_publish(message, routing_key=self._queue + request.role, mandatory=True)
        while self._unconfirmed:
            link.connection.drain_events()

    def _confirmed(self, number: int, and_earlier: bool) -> None:
        self._unconfirmed -= {each for each in self._unconfirmed if each <= number} if and_earlier else {number}


def _refused(*_: Any) -> None:
    raise Unavailable("RabbitMQ did not accept a message")
