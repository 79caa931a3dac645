"""This module connects to RabbitMQ, and translates py-amqp's errors into Rolemesh's."""

import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import amqp

from rolemesh_broker.process.settings import without_credentials
from rolemesh_protocol.errors import Misconfigured, Unavailable

TIMEOUT = 10


def is_amqp(url: str) -> bool:
    return urlsplit(url).scheme in ("amqp", "amqps")


@contextmanager
def translate_amqp_errors(url: str) -> Iterator[None]:
    try:
        yield
    except (amqp.AccessRefused, amqp.NotAllowed, amqp.PreconditionFailed) as error:
        raise Misconfigured(
            f"RabbitMQ at {without_credentials(url)} refused: {error}. Check ROLEMESH_BROKER_URL"
        ) from None
    except (amqp.AMQPError, OSError) as error:
        raise Unavailable(f"cannot reach RabbitMQ at {without_credentials(url)}: {error}") from None


class _Connection(amqp.Connection):
    def drain_events(self, timeout: float | None = None) -> None:
        super().drain_events(TIMEOUT if timeout is None else timeout)


def _options(url: str) -> dict[str, Any]:
    parts = urlsplit(url)
    secure = parts.scheme == "amqps"
    given = dict(parse_qsl(parts.query))
    host = parts.hostname or ""
    tls = {name: given.get(f"ssl_{name}") for name in ("ca_certs", "certfile", "keyfile")}
    return {
        "host": f"{f'[{host}]' if ':' in host else host}:{parts.port or (5671 if secure else 5672)}",
        "virtual_host": unquote(parts.path[1:]) or "/",
        "login_method": "PLAIN",
        "userid": unquote(parts.username or "guest"),
        "password": unquote(parts.password or "guest"),
        "ssl": secure and {**tls, "cert_reqs": ssl.CERT_REQUIRED, "server_hostname": host},
    }


class AmqpConnection:
    """An AmqpConnection has one channel. It verifies TLS certificates, and every wait has a timeout."""

    def __init__(self, url: str, *, heartbeat: int = 0) -> None:
        self.connection: Any = _Connection(**_options(url), connect_timeout=5, heartbeat=heartbeat)
        self.socket: Any = None
        try:
            self.connection.connect()
            self.socket = self.connection.sock
            self.socket.settimeout(TIMEOUT)
            self.channel: Any = self.connection.channel()
        except BaseException:
            self.drop()
            raise
        self.channel.auto_decode = False

    def declare(self, queue: str) -> None:
        self.channel.queue_declare(queue, durable=True, auto_delete=False, arguments={"x-queue-type": "quorum"})

    def close(self) -> None:
        with suppress(amqp.AMQPError, OSError):
            self.connection.close()
        self.drop()

    def drop(self) -> None:
        """Close the socket without waiting for RabbitMQ."""
        if self.socket is not None:
            with suppress(OSError):
                socket.socket.shutdown(self.socket, socket.SHUT_RDWR)
        self.connection.collect()
