"""This module connects to Redis, runs the Lua scripts, and translates redis-py's errors into Rolemesh's."""

import asyncio
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.resources import files
from typing import Any
from urllib.parse import urlsplit

import hiredis
import redis
import redis.asyncio
from redis.exceptions import NoScriptError

from rolemesh_broker.process.settings import without_credentials
from rolemesh_broker.store import sentinel
from rolemesh_broker.store.keys import Keys
from rolemesh_protocol.bounds import INLINE_BYTES, MAX_USAGE_TOTALS
from rolemesh_protocol.errors import Misconfigured, Overloaded, Unavailable

OPTIONS: dict[str, Any] = {
    "socket_timeout": 10,
    "socket_connect_timeout": 5,
    "socket_keepalive": True,
    "protocol": 2,
}
"""redis-py verifies the certificate and host name of a rediss:// URL, and retries nothing."""


class StoreChanged(Unavailable):
    """Redis has restarted or failed over, so the caller's last writes may be undone. The command was not sent."""


def pool_parameters(url: str, *, asynchronous: bool = False) -> dict[str, Any]:
    """Return the arguments of a redis-py connection pool for this URL."""
    module: Any = redis.asyncio.connection if asynchronous else redis.connection
    uses_sentinel = urlsplit(url).scheme.endswith("+sentinel")
    plain_url = sentinel.without_sentinels(url) if uses_sentinel else url
    given = {"connection_class": module.Connection, **module.parse_url(plain_url)}
    if uses_sentinel:
        subclass = sentinel.async_connection_class if asynchronous else sentinel.connection_class
        given["connection_class"] = subclass(given["connection_class"], url)
    return OPTIONS | {name: value for name, value in given.items() if not name.startswith("sentinel_")}


def script_source(name: str, keys: Keys) -> str:
    """Return a script of lua/, with its key names filled in and each `--include` replaced by that file of lua/lib/."""

    def read(file: str) -> str:
        text = files(__package__).joinpath("lua", f"{file}.lua").read_text("utf-8")
        return re.sub(r"^--include (\w+)$", lambda match: read(f"lib/{match[1]}"), text, flags=re.MULTILINE)

    source = read(name).replace("INLINE_BYTES", str(INLINE_BYTES)).replace("MAX_USAGE_TOTALS", str(MAX_USAGE_TOTALS))
    return re.sub(r"\bK\.(\w+)", lambda match: f"'{getattr(keys, match[1])}'", source)


@contextmanager
def translate_redis_errors(url: str) -> Iterator[None]:
    try:
        yield
    except sentinel.SentinelRefused:
        raise Misconfigured(
            f"Sentinel at {without_credentials(url)} refused the password. Check ROLEMESH_REDIS_SENTINEL_PASSWORD"
        ) from None
    except redis.AuthenticationError:
        raise Misconfigured(
            f"Redis at {without_credentials(url)} refused the password. Check ROLEMESH_REDIS_PASSWORD or the URL"
        ) from None
    except redis.OutOfMemoryError:
        raise Overloaded(
            f"Redis at {without_credentials(url)} is full, so it takes no new runs. Accepted runs go on. "
            "Try again later, or raise its maxmemory. `rolemesh status` says what the runs wait for"
        ) from None
    except redis.ResponseError as error:
        raise Unavailable(f"Redis at {without_credentials(url)} refused a command: {error}") from None
    except (redis.RedisError, OSError) as error:
        raise Unavailable(f"cannot reach Redis at {without_credentials(url)}: {error}") from None


def _script_loader(client: Any, keys: Keys) -> Callable[[str], Any]:
    return cache(lambda name: client.register_script(script_source(name, keys)))


class _Packer:
    """This packer passes a command straight to hiredis. redis-py first converts each word in Python, which is slow."""

    def pack(self, command: str, *words: Any) -> list[bytes]:
        whole: Any = (*command.split(), *words)  # hiredis's type stub allows only a tuple of one word.
        return [hiredis.pack_command(whole)]


class _Pool(redis.ConnectionPool):
    """This pool raises StoreChanged once in each thread, when it has reconnected to a different Redis process.

    A leader therefore never commits to a new master what it read from the old one, whose inbox may have used the same
    ids for other events. A worker learns that it must compare its leases with the store's.
    """

    def __init__(self, url: str) -> None:
        super().__init__(redis_connect_func=self._identify, command_packer=_Packer(), **pool_parameters(url))
        self._shown_url = without_credentials(url)
        self._thread = threading.local()

    @staticmethod
    def _identify(connection: Any) -> None:
        connection.on_connect()
        connection.send_command("INFO", "server")
        connection.run_id = re.findall(rb"run_id:(\w+)", connection.read_response())

    def get_connection(self, *args: Any, **kwargs: Any) -> Any:
        connection: Any = super().get_connection(*args, **kwargs)
        before = getattr(self._thread, "run_id", connection.run_id)
        self._thread.run_id = connection.run_id
        if before != connection.run_id:
            self.release(connection)
            self.disconnect(inuse_connections=False)
            raise StoreChanged(f"Redis at {self._shown_url} has restarted or failed over")
        return connection


class Connection:
    """A Connection is a blocking connection pool for one mesh. The orchestrator and workers use it."""

    def __init__(self, url: str, mesh: str) -> None:
        self.url = url
        self.keys = Keys(mesh)
        self.redis: Any = redis.Redis.from_pool(_Pool(url))
        self._script = _script_loader(self.redis, self.keys)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with translate_redis_errors(self.url):
            try:
                yield
            except redis.ReadOnlyError:  # The server is now a replica. Its host name may lead to the new master.
                self.redis.connection_pool.disconnect(inuse_connections=False)
                raise

    def call(self, script: str, *args: Any) -> Any:
        return self.send(script, *args)()

    def send(self, script: str, *args: Any) -> Callable[[], Any]:
        """Start a script, and return a function that waits for its result. That function must be called once."""
        pool = self.redis.connection_pool
        loaded = self._script(script)
        with translate_redis_errors(self.url):
            socket = pool.get_connection()
            try:
                socket.send_command("EVALSHA", loaded.sha, 0, *args)
            except BaseException:
                pool.release(socket)
                raise

        def wait() -> Any:
            with self._writing():
                try:
                    return socket.read_response()
                except NoScriptError:
                    pass
                finally:
                    pool.release(socket)
                return loaded(args=args)

        return wait

    def read(self, *commands: tuple[Any, ...]) -> list[Any]:
        """Send several commands in one round trip, and return their replies."""
        pipeline = self.redis.pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        with translate_redis_errors(self.url):
            return list(pipeline.execute())

    def close(self) -> None:
        self.redis.close()


@contextmanager
def cancellable() -> Iterator[None]:
    """Raise a cancellation that was lost in the block. redis-py uses `asyncio.wait_for`, which can lose one in 3.11."""
    task = asyncio.current_task()
    before = task.cancelling() if task else 0
    try:
        yield
    except Exception as error:  # A caller that retries after this error would never stop.
        if task and task.cancelling() > before:
            raise asyncio.CancelledError from error
        raise
    if task and task.cancelling() > before:
        raise asyncio.CancelledError


class AsyncConnection:
    """An AsyncConnection is an asyncio connection pool for one mesh. Clients and running attempts use it."""

    def __init__(self, url: str, mesh: str) -> None:
        self.url = url
        self.mesh = mesh
        self.keys = Keys(mesh)
        pool = redis.asyncio.BlockingConnectionPool(
            **{"max_connections": 16, "timeout": None, **pool_parameters(url, asynchronous=True)}
        )
        self.redis: Any = redis.asyncio.Redis.from_pool(pool)
        self._script = _script_loader(self.redis, self.keys)

    async def call(self, script: str, *args: Any) -> Any:
        with translate_redis_errors(self.url), cancellable():
            try:
                return await self._script(script)(args=args)
            except redis.ReadOnlyError:
                await self.redis.connection_pool.disconnect(inuse_connections=False)
                raise

    async def read(self, *commands: tuple[Any, ...]) -> list[Any]:
        pipeline = self.redis.pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        with translate_redis_errors(self.url), cancellable():
            return list(await pipeline.execute())

    async def close(self) -> None:
        await self.redis.aclose()
