"""The server's socket."""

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
    """Unless a port is asked for, on the first free one from the default up."""
    for candidate in range(DEFAULT_PORT, DEFAULT_PORT + _PORTS_TO_TRY) if port is None else ():
        with suppress(PortInUse):
            return listen(host, candidate)
    try:
        listener = socket.create_server((host, port or 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:  # A host name that cannot be encoded is a TypeError.
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise PortInUse(f"port {port} on {host} is in use. Choose another for the API") from None
        raise Misconfigured(f"cannot listen on {host}:{port}: {error}. Check the host and the port") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio does not, for a socket that it is given.
    return listener
