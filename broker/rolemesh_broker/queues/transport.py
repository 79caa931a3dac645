"""kombu's Redis transport, cut down to what leases leave for it to do.

It keeps no copy of unacknowledged messages, takes messages only into free slots and several at a time, and
survives anything that is pushed to its queue.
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

# One message is already in hand. Leave the other workers their share of the rest.
_POP_SHARE = """#!lua flags=allow-oom
local count = math.min(tonumber(ARGV[2]), math.ceil((redis.call('LLEN', ARGV[1]) + 1) / ARGV[3]) - 1)
return count > 0 and redis.call('RPOP', ARGV[1], count) or {}"""


def shown_url(url: str) -> str:
    """kombu's URL is only for its logs, so it holds no password."""
    return "redis://" + urlsplit(url).netloc.rpartition("@")[2].partition(",")[0]


def transport_options(url: str, intake: MessageHandler, pulse: ConsumerHeartbeat) -> dict[str, Any]:
    options = {"url": url, "intake": intake, "pulse": pulse, "ack_emulation": False, "priority_steps": [0]}
    return options | OPTIONS | {"health_check_interval": 5}


class _Room(virtual.QoS):
    channel: Any

    def can_consume(self) -> bool:
        if self.channel.intake.room() > 0:
            return True
        self.channel.pulse.heartbeat_interval()
        # A pop that is under way is always read, or its message would be lost.
        return bool(self.channel._in_poll)


class Channel(stock.Channel):
    from_transport_options = (*stock.Channel.from_transport_options, "url", "intake", "pulse")
    url: str
    intake: MessageHandler
    pulse: ConsumerHeartbeat

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.QoS = _Room
        self._commands = self._create_client()
        self._pop_share = self._commands.register_script(_POP_SHARE)

    def _connparams(self, asynchronous: bool = False) -> dict[str, Any]:
        """TLS and Sentinel work exactly as they do for the store."""
        given, pulse = pool_parameters(self.url), self.pulse

        class Connection(given.pop("connection_class")):  # type: ignore[misc]
            def connect_check_health(self, *args: Any, **kwargs: Any) -> None:
                with pulse.connecting():
                    super().connect_check_health(*args, **kwargs)

        self.connection_class = Connection
        return {**super()._connparams(asynchronous), **given}

    def conn_or_acquire(self, client: Any = None) -> Any:
        return super().conn_or_acquire(client or self._commands)

    def _brpop_start(self, timeout: float | None = None) -> None:
        """The queue's length comes with the message, which spares a quiet worker the asking for more."""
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
        self.pulse.heartbeat_interval()
        if not popped:
            raise Empty
        queue, room = popped[0].decode(), self.intake.room()
        self._hand_over(popped[1], queue)
        if room > 1 and left:
            for message in self._pop_share(args=(queue, room - 1, max(1, self.intake.crew))):
                self._hand_over(message, queue)
        return True

    def _hand_over(self, message: bytes, queue: str) -> None:
        try:
            self.connection._deliver(json.loads(message), queue)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            self.intake.reject(message, f"not a Celery message ({type(error).__name__}: {error})")


class Transport(stock.Transport):
    Channel = Channel
