"""This module consumes a role's queue, and passes each envelope to a MessageHandler. On Redis it runs Celery."""

import os
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

import kombu
from celery import Celery, bootsteps
from celery.backends.base import DisabledBackend
from celery.loaders.base import BaseLoader
from celery.worker.consumer import Consumer

from rolemesh_broker.queues.heartbeat import ConsumerHeartbeat
from rolemesh_broker.queues.message import TASK, MessageHandler
from rolemesh_broker.queues.rabbitmq.connection import AmqpConnection, is_amqp, translate_amqp_errors
from rolemesh_broker.queues.rabbitmq.consumer import AmqpConsumer
from rolemesh_broker.queues.transport import Transport, shown_url, transport_options
from rolemesh_broker.store.connection import Connection
from rolemesh_broker.store.keys import Keys

_SURVIVES_RESTARTS = {
    "broker_channel_error_retry": True,
    "broker_connection_max_retries": None,
    "broker_connection_retry_on_startup": True,
    "worker_enable_remote_control": False,
    "worker_enable_prefetch_count_reduction": False,
    # Celery holds no task of ours to cancel. Left unset, it warns on each reconnection.
    "worker_cancel_long_running_tasks_on_connection_loss": True,
}


class _Loader(BaseLoader):
    def read_configuration(self, env: str = "") -> None:
        return None


class _App(Celery):
    """This app ignores the CELERY_* variables, which would override its settings. They are for the user's own app."""

    def connection_for_read(self, *_: Any, **__: Any) -> Any:
        options = self.conf.broker_transport_options
        return kombu.Connection(shown_url(options["url"]), transport=Transport, transport_options=options)

    connection_for_write = connection_for_read

    def _get_backend(self) -> Any:
        return DisabledBackend(self)


class _Consumer(Consumer):
    """This consumer makes a dead letter of each message that Celery would drop as unknown or invalid."""

    @property
    def _handler(self) -> MessageHandler:
        handler: MessageHandler = self.app.conf.broker_transport_options["handler"]
        return handler

    def on_unknown_task(self, body: Any, message: Any, exc: Any) -> None:
        self._handler.reject(_body(message), f"a Celery message for the task {exc}, not for {TASK}")

    def on_unknown_message(self, body: Any, message: Any) -> None:
        self._handler.reject(_body(message), "a Celery message that names no task")

    def on_decode_error(self, message: Any, exc: Any) -> None:
        self._handler.reject(_body(message), f"a Celery message that cannot be decoded: {exc}")

    def ensure_connected(self, conn: Any) -> Any:
        """Celery waits up to 32 s between tries, which would leave a role idle long after its broker is back."""
        return conn.ensure_connection(max_retries=None, interval_start=0.2, interval_step=0.2, interval_max=1)


def _body(message: Any) -> bytes:
    body = message.body
    return body if isinstance(body, bytes) else str(body).encode(errors="backslashreplace")


def check_broker(url: str, mesh: str, role: str) -> None:
    """Raise Unavailable or Misconfigured unless the role's queue can be reached."""
    if is_amqp(url):
        with translate_amqp_errors(url), closing(AmqpConnection(url)) as connection:
            connection.declare(Keys(mesh).queue + role)
    else:
        with closing(Connection(url, mesh)) as connection:
            connection.read(("PING",))


class RoleConsumer:
    """A RoleConsumer takes messages from one role's queue whenever its handler has room for them."""

    def __init__(self, url: str, mesh: str, role: str, handler: MessageHandler) -> None:
        wake_fd, self._wake = os.pipe()
        os.set_blocking(self._wake, False)
        self._heartbeat = ConsumerHeartbeat()
        kind = AmqpConsumer if is_amqp(url) else _CeleryWorker
        self._consumer = kind(url, Keys(mesh).queue + role, handler, self._heartbeat, wake_fd)

    def run(self, name: str, on_ready: Callable[[], None]) -> None:
        """Consume for as long as the process lives. Returns only if Celery gives up."""
        self._consumer.run(name, on_ready)

    def wake(self) -> None:
        """Tell the consumer that its handler has room again. Any thread may call this."""
        with suppress(BlockingIOError):
            os.write(self._wake, b".")

    def stalled_for(self) -> float:
        """Return the seconds for which the consumer has been stuck, or has had room but not polled a live broker.

        A broker that freezes during a command counts as a stall until the 10 s timeout. Any thread may call this.
        """
        return self._heartbeat.stalled_for()


class _CeleryWorker:
    def __init__(
        self, url: str, queue: str, handler: MessageHandler, heartbeat: ConsumerHeartbeat, wake_fd: int
    ) -> None:
        self._app: Any = _App("rolemesh", set_as_current=False, fixups=[], loader=_Loader)
        self._app.conf.update(
            broker_transport_options=transport_options(url, handler, heartbeat),
            task_queues=[kombu.Queue(queue, no_ack=True, no_declare=True)],
            **_SURVIVES_RESTARTS,
        )

        def strategy(*_: Any, **__: Any) -> Callable[..., None]:
            """Pass messages straight to the handler, because Celery's pools can neither await nor cancel."""
            return lambda message, *_: handler.deliver(_body(message))

        self._app.task(name=TASK, Strategy=strategy, shared=False, lazy=False)(_attempt)

        class Wakeable(bootsteps.StartStopStep):
            def register_with_event_loop(self, _consumer: Any, hub: Any) -> None:
                hub.add_reader(wake_fd, os.read, wake_fd, 4096)

        self._app.steps["consumer"].add(Wakeable)

    def run(self, name: str, on_ready: Callable[[], None]) -> None:
        self._app.WorkController(
            hostname=name,
            pool_cls="solo",
            concurrency=1,
            consumer_cls=_Consumer,
            without_gossip=True,
            without_mingle=True,
            without_heartbeat=True,
            ready_callback=lambda _consumer: on_ready(),
        ).start()


def _attempt(envelope: str) -> None:
    raise TypeError(f"{TASK} runs only in a Rolemesh worker, under a lease")
