"""This module opens the socket that the server listens on."""

import errno
import socket
from contextlib import suppress

from rolemesh_broker.process.monitoring_server import PortInUse
from rolemesh_protocol.errors import Misconfigured

DEFAULT_PORT = 8700
_PORTS_TO_TRY = 100


def url_of(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def listen(host: str, port: int | None) -> socket.socket:
    """Listen on `port`. If it is None, use the first free port from the default upwards."""
    for candidate in range(DEFAULT_PORT, DEFAULT_PORT + _PORTS_TO_TRY) if port is None else ():
        with suppress(PortInUse):
            return listen(host, candidate)
    try:
        listener = socket.create_server((host, port or 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:  # A host name that cannot be encoded is a TypeError.
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise PortInUse(f"port {port} on {host} is in use. Choose another for the API") from None
        raise Misconfigured(f"cannot listen on {host}:{port}: {error}. Check the host and the port") from None
    # asyncio sets this option only on the sockets that it creates itself.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
