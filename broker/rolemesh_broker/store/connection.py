"""Connections to the store, its scripts, and its errors in our own words."""

import asyncio
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.resources import files
from typing import Any
from urllib.parse import urlsplit

import hiredis
import redis
import redis.asyncio
from redis.exceptions import NoScriptError

from rolemesh_broker.process.settings import without_credentials
from rolemesh_broker.store.keys import Keys
from rolemesh_broker.store.sentinel import SentinelRefused, following, following_async, without_sentinels
from rolemesh_protocol.bounds import INLINE_BYTES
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
    """For a connection pool of redis-py."""
    module: Any = redis.asyncio.connection if asynchronous else redis.connection
    sentinel = urlsplit(url).scheme.endswith("+sentinel")
    given = {"connection_class": module.Connection, **module.parse_url(without_sentinels(url) if sentinel else url)}
    if sentinel:
        given["connection_class"] = (following_async if asynchronous else following)(given["connection_class"], url)
    return OPTIONS | {name: value for name, value in given.items() if not name.startswith("sentinel_")}


def script_source(name: str, keys: Keys) -> str:
    """A file of lua/, with its `--include` lines and key names filled in."""

    def read(file: str) -> str:
        text = files(__package__).joinpath("lua", f"{file}.lua").read_text("utf-8")
        return re.sub(r"^--include (\w+)$", lambda match: read(f"lib/{match[1]}"), text, flags=re.MULTILINE)

    source = read(name).replace("INLINE_BYTES", str(INLINE_BYTES))
    return re.sub(r"\bK\.(\w+)", lambda match: f"'{getattr(keys, match[1])}'", source)


@contextmanager
def translate_redis_errors(url: str) -> Iterator[None]:
    try:
        yield
    except SentinelRefused:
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
            "Raise its maxmemory, or shorten `retention` in mesh.yaml"
        ) from None
    except redis.ResponseError as error:
        raise Unavailable(f"Redis at {without_credentials(url)} refused a command: {error}") from None
    except (redis.RedisError, OSError) as error:
        raise Unavailable(f"cannot reach Redis at {without_credentials(url)}: {error}") from None


class _Packer:
    """redis-py converts each word in Python before hiredis does so again, and a commit has thousands."""

    def pack(self, command: str, *words: Any) -> list[bytes]:
        whole: Any = (*command.split(), *words)  # The stub allows a tuple of only one word.
        return [hiredis.pack_command(whole)]


class _Pool(redis.ConnectionPool):
    """A pool reconnects unnoticed. This one tells each thread, once, that it has reached another server.

    So a leader never commits what it read from one master to the next, whose inbox may give the same ids to other
    events, and a worker knows when to compare its leases with the store's.
    """

    def __init__(self, url: str) -> None:
        super().__init__(redis_connect_func=self._identify, command_packer=_Packer(), **pool_parameters(url))
        self._where, self._known = without_credentials(url), threading.local()

    @staticmethod
    def _identify(connection: Any) -> None:
        connection.on_connect()
        connection.send_command("INFO", "server")
        connection.run_id = re.findall(rb"run_id:(\w+)", connection.read_response())

    def get_connection(self, *args: Any, **kwargs: Any) -> Any:
        connection: Any = super().get_connection(*args, **kwargs)
        before, self._known.run_id = getattr(self._known, "run_id", connection.run_id), connection.run_id
        if before != connection.run_id:
            self.release(connection)
            self.disconnect(inuse_connections=False)
            raise StoreChanged(f"Redis at {self._where} has restarted or failed over")
        return connection


class Connection:
    """A blocking connection, for the orchestrator and workers."""

    def __init__(self, url: str, mesh: str) -> None:
        self.url = url
        self.keys = Keys(mesh)
        self.redis: Any = redis.Redis.from_pool(_Pool(url))
        self._scripts: dict[str, Any] = {}

    def _script(self, name: str) -> Any:
        if name not in self._scripts:
            self._scripts[name] = self.redis.register_script(script_source(name, self.keys))
        return self._scripts[name]

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with translate_redis_errors(self.url):
            try:
                yield
            except redis.ReadOnlyError:  # Demoted. Its host name may lead to the new master by now.
                self.redis.connection_pool.disconnect(inuse_connections=False)
                raise

    def call(self, script: str, *args: Any) -> Any:
        return self.send(script, *args)()

    def send(self, script: str, *args: Any) -> Callable[[], Any]:
        """Start a script. The function that this returns awaits the answer, and has to be called once."""
        pool, loaded = self.redis.connection_pool, self._script(script)
        with translate_redis_errors(self.url):
            socket = pool.get_connection()
            try:
                socket.send_command("EVALSHA", loaded.sha, 0, *args)
            except BaseException:
                pool.release(socket)
                raise

        def answer() -> Any:
            with self._writing():
                try:
                    return socket.read_response()
                except NoScriptError:
                    pass
                finally:
                    pool.release(socket)
                return loaded(args=args)

        return answer

    def read(self, *commands: tuple[Any, ...]) -> list[Any]:
        """Several commands in one round trip."""
        pipeline = self.redis.pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        with translate_redis_errors(self.url):
            return list(pipeline.execute())

    def close(self) -> None:
        self.redis.close()


@contextmanager
def cancellable() -> Iterator[None]:
    """redis-py sends inside `asyncio.wait_for`, which on Python 3.11 can swallow a cancellation."""
    task = asyncio.current_task()
    before = task.cancelling() if task else 0
    yield
    if task and task.cancelling() > before:
        raise asyncio.CancelledError


class AsyncConnection:
    """The same for an event loop: clients, and the calls of running attempts."""

    def __init__(self, url: str, mesh: str) -> None:
        self.url = url
        self.keys = Keys(mesh)
        pool = redis.asyncio.BlockingConnectionPool(
            **{"max_connections": 16, "timeout": None, **pool_parameters(url, asynchronous=True)}
        )
        self.redis: Any = redis.asyncio.Redis.from_pool(pool)
        self._scripts: dict[str, Any] = {}

    async def call(self, script: str, *args: Any) -> Any:
        if script not in self._scripts:
            self._scripts[script] = self.redis.register_script(script_source(script, self.keys))
        with translate_redis_errors(self.url), cancellable():
            try:
                return await self._scripts[script](args=args)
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
