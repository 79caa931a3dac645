"""This module serves /metrics, /healthz and /readyz. It reads nothing from Redis, so an outage delays no response."""

import errno
import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4

from rolemesh_broker.process.listen_address import ListenAddress
from rolemesh_protocol.errors import Misconfigured

Probe = Callable[[], str | None]
"""A probe returns what is wrong, or None if nothing is."""


class PortInUse(Misconfigured):
    """Another program already listens on the port."""


class MonitoringServer(ThreadingTCPServer):
    """This HTTP server starts when it is created. It reports healthy but not ready until its probes are set."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 64

    def __init__(self, address: ListenAddress) -> None:
        self.registry = CollectorRegistry()
        self.unhealthy: Probe = lambda: None
        self.unready: Probe = lambda: "starting"
        self.address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        host = f"[{address.host}]" if ":" in address.host else address.host
        try:
            super().__init__((address.host, address.port), _RequestHandler)
        except (OSError, TypeError) as error:  # A host name that cannot be encoded is a TypeError.
            if getattr(error, "errno", None) == errno.EADDRINUSE:
                raise PortInUse(f"port {address.port} on {host} is in use. Choose another with --port") from None
            raise Misconfigured(f"cannot listen on {host}:{address.port}: {error}. Check --host and --port") from None
        self.url = f"http://{host}:{self.server_address[1]}"
        if address.file:
            address.file.parent.mkdir(exist_ok=True)
            address.file.write_text(f"{os.getpid()} {self.url}\n")
        threading.Thread(target=self.serve_forever, name="endpoint", daemon=True).start()

    def answer(self, path: str) -> tuple[HTTPStatus, bytes]:
        if path == "/metrics":
            return HTTPStatus.OK, generate_latest(self.registry)
        if path not in ("/healthz", "/readyz"):
            return HTTPStatus.NOT_FOUND, b"there is only /metrics, /healthz and /readyz\n"
        if problem := self.unhealthy() or (path == "/readyz" and self.unready()):
            return HTTPStatus.SERVICE_UNAVAILABLE, f"{problem}\n".encode()
        return HTTPStatus.OK, b"ok\n"


class _RequestHandler(BaseHTTPRequestHandler):
    server: MonitoringServer
    timeout = 10

    def handle(self) -> None:
        with suppress(ConnectionError):  # The client has timed out and closed the connection.
            super().handle()

    def do_GET(self) -> None:
        status, body = self.server.answer(self.path.partition("?")[0])
        self.send_response(status)
        self.send_header("Content-Type", CONTENT_TYPE_PLAIN_0_0_4)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, because probes would flood the log."""
