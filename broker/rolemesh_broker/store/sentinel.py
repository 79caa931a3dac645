"""This module makes redis-py's connections follow the master that Sentinel names.

redis-py asks Sentinel only when it connects. It would wait for its timeout on a frozen master, and keep writing to a
replaced master until that is demoted. Here, one thread polls Sentinel and closes the connections to any other server.
"""

import asyncio
import os
import socket
import threading
import time
from contextlib import suppress
from functools import cache
from typing import Any
from urllib.parse import unquote, urlsplit
from weakref import WeakSet

import redis

_POLL_SECONDS = 0.25
_TIMEOUT = 2
_AVOID_SECONDS = 10
"""After a Sentinel fails, it is asked only as a last resort for this long."""
_IDLE_SECONDS = 5
"""The polling thread ends when no connection has needed it for this long."""


class SentinelRefused(redis.AuthenticationError):
    """Sentinel, rather than the master, refused the password."""


def without_sentinels(url: str) -> str:
    """Return a plain Redis URL with the first Sentinel's address and the master's credentials, database and options."""
    parts = urlsplit(url)
    credentials, at, hosts = parts.netloc.rpartition("@")
    netloc = credentials + at + hosts.partition(",")[0]
    database = parts.path[1:].partition("/")[2]
    return parts._replace(scheme=parts.scheme.partition("+")[0], netloc=netloc, path=f"/{database}").geturl()


class _MasterWatcher:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        given = redis.connection.parse_url(without_sentinels(url))  # type: ignore[no-untyped-call]
        options = {name: value for name, value in given.items() if name.startswith(("ssl_", "connection_class"))}
        options |= {"username": given.get("sentinel_username"), "password": given.get("sentinel_password")}
        options |= {"socket_timeout": _TIMEOUT, "socket_connect_timeout": _TIMEOUT, "protocol": 2}
        self._service = unquote(parts.path.split("/")[1])
        self._failed_at: dict[Any, float] = {}
        for host in parts.netloc.rpartition("@")[2].split(","):
            address = urlsplit(f"//{host}")
            pool = redis.ConnectionPool(host=address.hostname, port=address.port or 26379, **options)
            self._failed_at[redis.Redis.from_pool(pool)] = -_AVOID_SECONDS
        self._connections: WeakSet[Any] = WeakSet()
        self._lock = threading.Lock()
        self._last_used_at = 0.0
        self._master: tuple[str, int] | None = None
        """The master's address, or None while the polling thread is not running."""

    def register(self, connection: Any) -> None:
        """Give a connection the master's address, and close it later if the master changes."""
        with self._lock:
            if self._master is None:
                self._master = self._find_master()
                threading.Thread(target=self._watch, name="sentinel", daemon=True).start()
            connection.host, connection.port = self._master
            self._connections.add(connection)
            self._last_used_at = time.monotonic()

    def _find_master(self) -> tuple[str, int]:
        """Trust the newest configuration, because a partitioned Sentinel still names the old master."""
        answers: list[tuple[int, str, int]] = []
        errors = []
        for sentinel, failed_at in sorted(self._failed_at.items(), key=lambda item: item[1]):
            if answers and time.monotonic() - failed_at < _AVOID_SECONDS:
                break
            try:
                epoch = int(sentinel.sentinel_master(self._service)["config-epoch"])
                host, port = sentinel.sentinel_get_master_addr_by_name(self._service)
                answers.append((epoch, host.decode() if isinstance(host, bytes) else host, port))
            except (redis.RedisError, OSError, TypeError) as error:
                self._failed_at[sentinel] = time.monotonic()
                errors.append(error)
        if answers:
            return max(answers)[1:]
        if any(isinstance(error, redis.AuthenticationError) for error in errors):
            raise SentinelRefused
        raise redis.ConnectionError(f"no Sentinel names a master for {self._service!r}: {'; '.join(map(str, errors))}")

    def _watch(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            with suppress(redis.RedisError):  # With no Sentinel there is no failover, so the master stays.
                self._master = self._find_master()
            with self._lock:
                connected = [connection for connection in self._connections if connection.is_connected]
                if not connected and time.monotonic() - self._last_used_at > _IDLE_SECONDS:
                    self._master = None
                    for sentinel in self._failed_at:
                        sentinel.close()
                    return
                while connected:
                    with suppress(OSError, RuntimeError, AttributeError, TypeError):  # It was closed meanwhile.
                        connected.pop().close_unless_master(self._master)


@cache
def _watcher_for(url: str, _pid: int) -> _MasterWatcher:
    """Return this process's watcher. The pid is part of the cache key, because a thread does not survive a fork."""
    return _MasterWatcher(url)


def connection_class(base: Any, url: str) -> Any:
    """Subclass one of redis-py's blocking connection classes so that it follows the master."""

    class SentinelConnection(base):  # type: ignore[misc]
        def connect_check_health(self, *args: Any, **kwargs: Any) -> None:
            if not self.is_connected:
                _watcher_for(url, os.getpid()).register(self)
            super().connect_check_health(*args, **kwargs)

        def close_unless_master(self, master: tuple[str, int]) -> None:
            if (self.host, self.port) != master:
                socket.socket.shutdown(self._sock, socket.SHUT_RDWR)  # SSLSocket.shutdown would turn TLS off first.

    return SentinelConnection


def async_connection_class(base: Any, url: str) -> Any:
    """Subclass one of redis-py's asyncio connection classes so that it follows the master."""

    class SentinelConnection(base):  # type: ignore[misc]
        async def connect_check_health(self, *args: Any, **kwargs: Any) -> None:
            if not self.is_connected:
                self._event_loop = asyncio.get_running_loop()
                await asyncio.to_thread(_watcher_for(url, os.getpid()).register, self)
            await super().connect_check_health(*args, **kwargs)

        def close_unless_master(self, master: tuple[str, int]) -> None:
            if (self.host, self.port) != master:
                self._event_loop.call_soon_threadsafe(self._writer.transport.abort)

    return SentinelConnection
