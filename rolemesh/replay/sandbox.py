"""Keep replayed code, and the threads that it starts, from reaching outside.

Python reports its own sockets, processes and files before it opens them. A C library does not, so the well-known
native drivers are refused as they are imported.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cache, partial, wraps
from typing import Any, ParamSpec, TypeVar
from weakref import WeakKeyDictionary

P = ParamSpec("P")
T = TypeVar("T")

_REACHES = {
    **dict.fromkeys(("socket.connect", "socket.sendto", "socket.sendmsg", "socket.getaddrinfo"), "uses the network"),
    **dict.fromkeys(("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.fork"), "starts a process"),
    **dict.fromkeys(("os.remove", "os.rename", "os.mkdir", "os.rmdir", "os.truncate", "os.link"), "changes files"),
    **dict.fromkeys(("os.symlink", "os.chmod", "os.chown", "os.utime"), "changes files"),
    **dict.fromkeys(("os.kill", "os.killpg"), "signals a process"),
}
_WATCHED = {*_REACHES, "open", "sqlite3.connect", "import"}
_NATIVE = {
    *("psycopg", "psycopg2", "MySQLdb", "pyodbc", "pymssql", "oracledb", "duckdb"),
    *("grpc", "pycurl", "confluent_kafka", "zmq"),
}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


class Sandbox:
    def __init__(self) -> None:
        self.tried: list[str] = []

    @contextmanager
    def closed(self) -> Iterator[list[str]]:
        """Gives what the code was kept from doing, even if it caught the error."""
        _install()
        self.tried = []
        token = _here.set(self)
        try:
            yield self.tried
        finally:
            _here.reset(token)


_OPEN = Sandbox()
_here: ContextVar[Sandbox | None] = ContextVar("seal", default=None)
_threads: WeakKeyDictionary[threading.Thread, Sandbox] = WeakKeyDictionary()
"""They stay sealed after their task, and after the replay."""


def _reach(event: str, arguments: tuple[Any, ...]) -> str | None:
    target = str(arguments[0]) if arguments else ""
    if event == "import":
        return f"imports the native driver {target}" if target.partition(".")[0] in _NATIVE else None
    if event == "sqlite3.connect":
        return None if target == ":memory:" or "mode=ro" in target else "opens a database"
    if event == "open" and (not arguments[2] & _WRITING or isinstance(arguments[0], int) or target == os.devnull):
        return None
    what = _REACHES.get(event, "changes files")
    return None if what == "changes files" and "__pycache__" in target else what


def _current() -> Sandbox | None:
    seal = _here.get() or (_threads.get(threading.current_thread()) if _threads else None)
    return None if seal is _OPEN else seal


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _WATCHED and (seal := _current()) and (what := _reach(event, arguments)):
        seal.tried.append(what)
        raise PermissionError(f"replayed code may not reach outside, and this {what}")


@cache
def _install() -> None:
    """A thread inherits no context, and Python 3.11 does not report its start."""
    start = threading.Thread.start

    @wraps(start)
    def start_sealed(self: threading.Thread) -> None:
        if seal := _current():
            _threads[self] = seal
        start(self)

    threading.Thread.start = start_sealed  # type: ignore[method-assign]
    sys.addaudithook(_audit)


class ContextKeepingExecutor(ThreadPoolExecutor):
    """For the loop, whose threads serve a live model's client and sealed code by turns."""

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        return super().submit(copy_context().run, partial(fn, *args, **kwargs))


def enter_sandbox_permanently() -> None:
    _install()
    _here.set(Sandbox())


@contextmanager
def outside_sandbox() -> Iterator[None]:
    """For the calls of `--live-model`."""
    token = _here.set(_OPEN)
    try:
        yield
    finally:
        _here.reset(token)
