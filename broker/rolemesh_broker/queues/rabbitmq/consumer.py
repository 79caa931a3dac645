"""This module consumes a role's queue on RabbitMQ, and never takes more messages than the worker has room for.

RabbitMQ sends messages until the prefetch window is full of unacknowledged ones. So an acknowledgement here says
nothing about the task: it only asks for one more message. If one would be delayed for long, the consumer subscribes
again with a window that fits its room. A long task therefore reaches neither consumer_timeout nor the delivery limit.
"""

import os
import select
import ssl
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn

import structlog

from rolemesh_broker.queues.heartbeat import ConsumerHeartbeat
from rolemesh_broker.queues.message import TASK, MessageHandler
from rolemesh_broker.queues.rabbitmq.connection import AmqpConnection, translate_amqp_errors
from rolemesh_protocol.errors import RolemeshError, Unavailable

log = structlog.get_logger()

_MAX_WINDOW = 64
_HOLD_SECONDS = 0.5
_HEARTBEAT = 5


class _Subscription:
    def __init__(self, channel: Any, queue: str, handler: MessageHandler) -> None:
        self._channel = channel
        self._queue = queue
        self._handler = handler
        self._held: deque[tuple[int, float]] = deque()
        """Unacknowledged deliveries, and when each came."""
        self._window = 0
        self._tag = ""
        self._since = 0.0

    def fit(self) -> None:
        """Acknowledge messages or subscribe again, so that RabbitMQ sends only what the handler has room for."""
        room, now = max(0, self._handler.room()), time.monotonic()
        self._acknowledge(keep=self._window - room)
        too_wide = self._window - len(self._held) > room or (self._held and now - self._held[0][1] > _HOLD_SECONDS)
        too_narrow = 2 * self._window <= min(room, _MAX_WINDOW) and now - self._since > _HOLD_SECONDS
        if self._window and (too_wide or too_narrow):
            self._channel.basic_cancel(self._tag)
            self._acknowledge(keep=0)
            self._window, room = 0, self._handler.room()
        if not self._window and room > 0:
            self._window, self._since = min(room, _MAX_WINDOW), now
            self._channel.basic_qos(0, self._window, False)
            self._tag = self._channel.basic_consume(self._queue, callback=self._take)

    def _acknowledge(self, keep: int) -> None:
        while len(self._held) > max(0, keep):
            self._channel.basic_ack(self._held.popleft()[0])

    def _take(self, message: Any) -> None:
        self._held.append((message.delivery_tag, time.monotonic()))
        body, task = bytes(message.body or b""), (message.headers or {}).get("task")
        if task == TASK:
            self._handler.deliver(body)
        elif task is None:
            self._handler.reject(body, "a message that names no task")
        else:
            self._handler.reject(body, f"a Celery message for the task {task!r:.200}, not for {TASK}")


class AmqpConsumer:
    """An AmqpConsumer passes one queue's messages to a handler, and reconnects after any error."""

    def __init__(
        self, url: str, queue: str, handler: MessageHandler, heartbeat: ConsumerHeartbeat, wake_fd: int
    ) -> None:
        self._url = url
        self._queue = queue
        self._handler = handler
        self._heartbeat = heartbeat
        self._wake_fd = wake_fd
        self._last_error: str | None = None

    def run(self, _name: str, on_ready: Callable[[], None]) -> NoReturn:
        while True:
            try:
                with translate_amqp_errors(self._url):
                    self._consume(on_ready)
            except Exception as error:  # noqa: BLE001 - py-amqp raises anything at a message that it cannot parse
                if isinstance(error, Unavailable):
                    self._heartbeat.beat()
                description = str(error) if isinstance(error, RolemeshError) else repr(error)
                if description != self._last_error:
                    log.warning("waiting for the broker", error=description)
                self._last_error = description
            time.sleep(0.25)

    def _consume(self, on_ready: Callable[[], None]) -> NoReturn:
        with self._heartbeat.connecting():
            rabbitmq = AmqpConnection(self._url, heartbeat=_HEARTBEAT)
        try:
            rabbitmq.declare(self._queue)
            subscription = _Subscription(rabbitmq.channel, self._queue, self._handler)
            subscription.fit()
            self._last_error = None
            on_ready()
            sources = select.poll()
            for source in (rabbitmq.socket, self._wake_fd):
                sources.register(source, select.POLLIN)
            while True:
                self._heartbeat.beat()
                decrypted = isinstance(rabbitmq.socket, ssl.SSLSocket) and rabbitmq.socket.pending()
                ready = dict(sources.poll(0 if decrypted else 250))
                if self._wake_fd in ready:
                    os.read(self._wake_fd, 4096)
                if decrypted or rabbitmq.socket.fileno() in ready:
                    rabbitmq.connection.blocking_read()
                rabbitmq.connection.heartbeat_tick()
                subscription.fit()
        finally:
            rabbitmq.drop()
