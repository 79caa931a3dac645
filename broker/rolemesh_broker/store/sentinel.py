"""Connections that follow the master that Sentinel names.

redis-py asks Sentinel only when it connects. It would wait out its timeout on a frozen master, and go on writing
to a replaced one until that is demoted. Here one thread keeps asking, and cuts the connections that lead elsewhere.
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

_EVERY = 0.25
_TIMEOUT = 2
_REST = 10
"""Seconds for which a Sentinel that failed is asked only if no other answers."""
_LINGER = 5


class SentinelRefused(redis.AuthenticationError):
    pass


def without_sentinels(url: str) -> str:
    """The URL of the first Sentinel's address, with the master's credentials, database and options."""
    parts = urlsplit(url)
    credentials, at, hosts = parts.netloc.rpartition("@")
    netloc, database = credentials + at + hosts.partition(",")[0], parts.path[1:].partition("/")[2]
    return parts._replace(scheme=parts.scheme.partition("+")[0], netloc=netloc, path=f"/{database}").geturl()


class _Watch:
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
            self._failed_at[redis.Redis.from_pool(pool)] = -_REST
        self._followers: WeakSet[Any] = WeakSet()
        self._lock = threading.Lock()
        self._wanted_at = 0.0
        self._master: tuple[str, int] | None = None
        """Known while the thread runs."""

    def direct(self, follower: Any) -> None:
        """Give a connection the master's address, and watch over it from now on."""
        with self._lock:
            if self._master is None:
                self._master = self._ask()
                threading.Thread(target=self._watch, name="sentinel", daemon=True).start()
            follower.host, follower.port = self._master
            self._followers.add(follower)
            self._wanted_at = time.monotonic()

    def _ask(self) -> tuple[str, int]:
        """A Sentinel that was cut off still names the old master, so the newest configuration wins."""
        answers: list[tuple[int, str, int]] = []
        errors, rested = [], time.monotonic() - _REST
        for sentinel, failed_at in sorted(self._failed_at.items(), key=lambda item: item[1]):
            if answers and failed_at > rested:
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
            time.sleep(_EVERY)
            with suppress(redis.RedisError):  # With no Sentinel there is no failover, so the master stays.
                self._master = self._ask()
            with self._lock:
                connected = [follower for follower in self._followers if follower.is_connected]
                if not connected and time.monotonic() - self._wanted_at > _LINGER:
                    self._master = None
                    for sentinel in self._failed_at:
                        sentinel.close()
                    return
                while connected:
                    with suppress(OSError, RuntimeError, AttributeError, TypeError):  # It has just been closed.
                        connected.pop().cut_unless(self._master)


@cache
def _watch_of(url: str, _pid: int) -> _Watch:
    """A thread does not survive a fork, so each process has its own."""
    return _Watch(url)


def following(base: Any, url: str) -> Any:
    """A subclass of one of redis-py's blocking connections."""

    class Following(base):  # type: ignore[misc]
        def connect_check_health(self, *args: Any, **kwargs: Any) -> None:
            if not self.is_connected:
                _watch_of(url, os.getpid()).direct(self)
            super().connect_check_health(*args, **kwargs)

        def cut_unless(self, master: tuple[str, int]) -> None:
            if (self.host, self.port) != master:
                socket.socket.shutdown(self._sock, socket.SHUT_RDWR)  # SSLSocket's own would first turn TLS off.

    return Following


def following_async(base: Any, url: str) -> Any:
    """A subclass of one of its asyncio connections."""

    class Following(base):  # type: ignore[misc]
        async def connect_check_health(self, *args: Any, **kwargs: Any) -> None:
            if not self.is_connected:
                self._home = asyncio.get_running_loop()
                await asyncio.to_thread(_watch_of(url, os.getpid()).direct, self)
            await super().connect_check_health(*args, **kwargs)

        def cut_unless(self, master: tuple[str, int]) -> None:
            if (self.host, self.port) != master:
                self._home.call_soon_threadsafe(self._writer.transport.abort)

    return Following
