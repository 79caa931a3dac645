"""Keep replayed code from reaching outside. It stops Python's own sockets, processes and files, not a C library's."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from typing import Any

_REACHES = {
    **dict.fromkeys(("socket.connect", "socket.sendto", "socket.sendmsg", "socket.getaddrinfo"), "uses the network"),
    **dict.fromkeys(("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.fork"), "starts a process"),
    **dict.fromkeys(("os.remove", "os.rename", "os.mkdir", "os.rmdir", "os.truncate", "os.link"), "changes files"),
    "os.symlink": "changes files",
    "os.kill": "signals a process",
}
_WRITING = os.O_WRONLY | os.O_RDWR


@dataclass
class Seal:
    tried: list[str] = field(default_factory=list)
    """What the code was kept from doing, even if it caught the error."""


_OPEN = Seal()
_here: ContextVar[Seal | None] = ContextVar("seal", default=None)
_everywhere: list[Seal] = []


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if not (event in _REACHES or event in ("open", "sqlite3.connect")):
        return
    seal = _here.get() or next(iter(_everywhere), None)
    if seal is None or seal is _OPEN:
        return
    target = str(arguments[0]) if arguments else ""
    if event == "open":
        harmless = not arguments[2] & _WRITING or isinstance(arguments[0], int) or target == os.devnull
        what = None if harmless else "changes files"
    elif event == "sqlite3.connect":
        what = None if target == ":memory:" or "mode=ro" in target else "opens a database"
    else:
        what = _REACHES[event]
    if what and "__pycache__" not in target:
        seal.tried.append(what)
        raise PermissionError(f"replayed code may not reach outside, and this {what}")


@cache
def _install() -> None:
    sys.addaudithook(_audit)


@contextmanager
def sealed(*, whole_process: bool) -> Iterator[Seal]:
    """Unless it covers the whole process, a thread that the code starts by itself is not covered."""
    _install()
    seal = Seal()
    token = _here.set(seal)
    _everywhere.extend([seal] if whole_process else ())
    try:
        yield seal
    finally:
        _everywhere.clear()
        _here.reset(token)


@contextmanager
def unsealed() -> Iterator[None]:
    """For the calls of `--live-model`."""
    token = _here.set(_OPEN)
    try:
        yield
    finally:
        _here.reset(token)
