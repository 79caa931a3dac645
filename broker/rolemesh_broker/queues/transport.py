"""This module adapts kombu's Redis transport for workers that hold leases.

The transport keeps no copy of unacknowledged messages, because leases replace acknowledgements. It takes several
messages at a time, but only for free slots. An invalid message in the queue does not stop it.
"""

import json
from queue import Empty
from typing import Any
from urllib.parse import urlsplit

from kombu.transport import redis as stock
from kombu.transport import virtual

from rolemesh_broker.queues.heartbeat import ConsumerHeartbeat
from rolemesh_broker.queues.message import MessageHandler
from rolemesh_broker.store.connection import OPTIONS, pool_parameters

# The worker has already popped one message. This script pops the rest of its fair share of the queue.
_POP_SHARE = """#!lua flags=allow-oom
local count = math.min(tonumber(ARGV[2]), math.ceil((redis.call('LLEN', ARGV[1]) + 1) / ARGV[3]) - 1)
return count > 0 and redis.call('RPOP', ARGV[1], count) or {}"""


def shown_url(url: str) -> str:
    """Return a URL without the password. kombu uses this URL only in its logs."""
    return "redis://" + urlsplit(url).netloc.rpartition("@")[2].partition(",")[0]


def transport_options(url: str, handler: MessageHandler, heartbeat: ConsumerHeartbeat) -> dict[str, Any]:
    options = {"url": url, "handler": handler, "heartbeat": heartbeat, "ack_emulation": False, "priority_steps": [0]}
    return options | OPTIONS | {"health_check_interval": 5}


class _FreeSlotsQoS(virtual.QoS):
    channel: Any

    def can_consume(self) -> bool:
        if self.channel.handler.room() > 0:
            return True
        self.channel.heartbeat.beat()
        # A pop that is under way is always read, or its message would be lost.
        return bool(self.channel._in_poll)


class Channel(stock.Channel):
    """This channel connects as the store does, and pops as many messages as its handler has room for."""

    from_transport_options = (*stock.Channel.from_transport_options, "url", "handler", "heartbeat")
    url: str
    handler: MessageHandler
    heartbeat: ConsumerHeartbeat

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.QoS = _FreeSlotsQoS
        self._commands = self._create_client()
        self._pop_share = self._commands.register_script(_POP_SHARE)

    def _connparams(self, asynchronous: bool = False) -> dict[str, Any]:
        """TLS and Sentinel work exactly as they do for the store."""
        given = pool_parameters(self.url)
        heartbeat = self.heartbeat

        class Connection(given.pop("connection_class")):  # type: ignore[misc]
            def connect_check_health(self, *args: Any, **kwargs: Any) -> None:
                with heartbeat.connecting():
                    super().connect_check_health(*args, **kwargs)

        self.connection_class = Connection
        return {**super()._connparams(asynchronous), **given}

    def conn_or_acquire(self, client: Any = None) -> Any:
        return super().conn_or_acquire(client or self._commands)

    def _brpop_start(self, timeout: float | None = None) -> None:
        """Ask for the queue's length together with the message, which saves a round trip if the queue is empty."""
        super()._brpop_start(timeout)
        if self._in_poll:
            (queue,) = self.active_queues
            self._in_poll.send_command("LLEN", queue, check_health=False)

    def _brpop_read(self, **_: Any) -> bool:
        connection = self.client.connection
        try:
            popped, left = connection.read_response(), connection.read_response()
        except BaseException:
            connection.disconnect()  # An answer may be left unread.
            raise
        finally:
            self._in_poll = None
        self.heartbeat.beat()
        if not popped:
            raise Empty
        queue = popped[0].decode()
        room = self.handler.room()
        self._deliver_or_reject(popped[1], queue)
        if room > 1 and left:
            for message in self._pop_share(args=(queue, room - 1, max(1, self.handler.worker_count))):
                self._deliver_or_reject(message, queue)
        return True

    def _deliver_or_reject(self, message: bytes, queue: str) -> None:
        try:
            self.connection._deliver(json.loads(message), queue)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            self.handler.reject(message, f"not a Celery message ({type(error).__name__}: {error})")


class Transport(stock.Transport):
    """This is kombu's Redis transport with the channel above."""

    Channel = Channel
