"""Take a role's messages from RabbitMQ, never more than there is room for.

The broker may send as many messages as the window has places that are not unacknowledged. So an acknowledgement
says nothing about the task: it asks for one more. None is held back for long, since the subscription is then
ended and made anew to fit the room. A long task therefore meets neither consumer_timeout nor the delivery limit.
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

_WIDEST = 64
_HOLD_SECONDS = 0.5
_HEARTBEAT = 5


class _Subscription:
    def __init__(self, channel: Any, queue: str, intake: MessageHandler) -> None:
        self._channel, self._queue, self._intake = channel, queue, intake
        self._held: deque[tuple[int, float]] = deque()
        """Unacknowledged deliveries, and when each came."""
        self._window, self._tag, self._since = 0, "", 0.0

    def fit(self) -> None:
        room, now = max(0, self._intake.room()), time.monotonic()
        self._acknowledge(keep=self._window - room)
        too_wide = self._window - len(self._held) > room or (self._held and now - self._held[0][1] > _HOLD_SECONDS)
        too_narrow = 2 * self._window <= min(room, _WIDEST) and now - self._since > _HOLD_SECONDS
        if self._window and (too_wide or too_narrow):
            self._channel.basic_cancel(self._tag)
            self._acknowledge(keep=0)
            self._window, room = 0, self._intake.room()
        if not self._window and room > 0:
            self._window, self._since = min(room, _WIDEST), now
            self._channel.basic_qos(0, self._window, False)
            self._tag = self._channel.basic_consume(self._queue, callback=self._take)

    def _acknowledge(self, keep: int) -> None:
        while len(self._held) > max(0, keep):
            self._channel.basic_ack(self._held.popleft()[0])

    def _take(self, message: Any) -> None:
        self._held.append((message.delivery_tag, time.monotonic()))
        body, task = bytes(message.body or b""), (message.headers or {}).get("task")
        if task == TASK:
            self._intake.deliver(body)
        elif task is None:
            self._intake.reject(body, "a message that names no task")
        else:
            self._intake.reject(body, f"a Celery message for the task {task!r:.200}, not for {TASK}")


class AmqpConsumer:
    def __init__(self, url: str, queue: str, intake: MessageHandler, pulse: ConsumerHeartbeat, woken: int) -> None:
        self._url, self._queue, self._intake, self._pulse, self._woken = url, queue, intake, pulse, woken
        self._trouble: str | None = None

    def run(self, _name: str, on_ready: Callable[[], None]) -> NoReturn:
        while True:
            try:
                with translate_amqp_errors(self._url):
                    self._consume(on_ready)
            except Exception as error:  # noqa: BLE001 - py-amqp raises anything at a message that it cannot parse
                if isinstance(error, Unavailable):
                    self._pulse.heartbeat_interval()
                trouble = str(error) if isinstance(error, RolemeshError) else repr(error)
                if trouble != self._trouble:
                    log.warning("waiting for the broker", error=trouble)
                self._trouble = trouble
            time.sleep(0.25)

    def _consume(self, on_ready: Callable[[], None]) -> NoReturn:
        with self._pulse.connecting():
            link = AmqpConnection(self._url, heartbeat=_HEARTBEAT)
        try:
            link.declare(self._queue)
            subscription = _Subscription(link.channel, self._queue, self._intake)
            subscription.fit()
            self._trouble = None
            on_ready()
            sources = select.poll()
            for source in (link.socket, self._woken):
                sources.register(source, select.POLLIN)
            while True:
                self._pulse.heartbeat_interval()
                decrypted = isinstance(link.socket, ssl.SSLSocket) and link.socket.pending()
                ready = dict(sources.poll(0 if decrypted else 250))
                if self._woken in ready:
                    os.read(self._woken, 4096)
                if decrypted or link.socket.fileno() in ready:
                    link.connection.blocking_read()
                link.connection.heartbeat_tick()
                subscription.fit()
        finally:
            link.drop()
