"""Connections to the store, its scripts, and its errors in our own words."""

import asyncio
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from typing import Any

import redis
import redis.asyncio

from rolemesh_broker.process.settings import redact
from rolemesh_broker.store.keys import Keys
from rolemesh_protocol.bounds import INLINE_BYTES
from rolemesh_protocol.errors import Misconfigured, Overloaded, Unavailable

OPTIONS: dict[str, Any] = {
    "socket_timeout": 10,
    "socket_connect_timeout": 5,
    "socket_keepalive": True,
    "protocol": 2,
}
"""redis-py verifies the certificate and host name of a rediss:// URL, and retries nothing."""


def script_source(name: str, keys: Keys) -> str:
    """A file of lua/, with its `--include` lines and key names filled in."""

    def read(file: str) -> str:
        text = files(__package__).joinpath("lua", f"{file}.lua").read_text("utf-8")
        return re.sub(r"^--include (\w+)$", lambda match: read(match[1]), text, flags=re.MULTILINE)

    source = read(name).replace("INLINE_BYTES", str(INLINE_BYTES))
    return re.sub(r"\bK\.(\w+)", lambda match: f"'{getattr(keys, match[1])}'", source)


@contextmanager
def translated(url: str) -> Iterator[None]:
    try:
        yield
    except redis.AuthenticationError:
        raise Misconfigured(
            f"Redis at {redact(url)} refused the password. Check ROLEMESH_REDIS_PASSWORD or the URL"
        ) from None
    except redis.OutOfMemoryError:
        raise Overloaded(
            f"Redis at {redact(url)} is full, so it takes no new runs. Accepted runs go on. "
            "Raise its maxmemory, or shorten `retention` in mesh.yaml"
        ) from None
    except redis.ResponseError as error:
        raise Unavailable(f"Redis at {redact(url)} refused a command: {error}") from None
    except (redis.RedisError, OSError) as error:
        raise Unavailable(f"cannot reach Redis at {redact(url)}: {error}") from None


class Connection:
    """A blocking connection, for the orchestrator and workers."""

    def __init__(self, url: str, mesh: str) -> None:
        self.url = url
        self.keys = Keys(mesh)
        self.redis: Any = redis.Redis.from_url(url, **OPTIONS)
        self._scripts: dict[str, Any] = {}

    def call(self, script: str, *args: Any) -> Any:
        if script not in self._scripts:
            self._scripts[script] = self.redis.register_script(script_source(script, self.keys))
        with translated(self.url):
            return self._scripts[script](args=args)

    def read(self, *commands: tuple[Any, ...]) -> list[Any]:
        """Several commands in one round trip."""
        pipeline = self.redis.pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        with translated(self.url):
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
        pool = redis.asyncio.BlockingConnectionPool.from_url(url, max_connections=16, timeout=None, **OPTIONS)
        self.redis: Any = redis.asyncio.Redis.from_pool(pool)
        self._scripts: dict[str, Any] = {}

    async def call(self, script: str, *args: Any) -> Any:
        if script not in self._scripts:
            self._scripts[script] = self.redis.register_script(script_source(script, self.keys))
        with translated(self.url), cancellable():
            return await self._scripts[script](args=args)

    async def read(self, *commands: tuple[Any, ...]) -> list[Any]:
        pipeline = self.redis.pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        with translated(self.url), cancellable():
            return list(await pipeline.execute())

    async def close(self) -> None:
        await self.redis.aclose()
