"""What a command and the supervisor say to each other: lines of JSON on a Unix socket.

The command sends one `Request`, and shuts its side when it leaves. The supervisor answers `Welcome` once the
store is up, and `Failure` if something that the command needs will not run. It sends `DiskState` when
the store's disk fills, and when it has room again. To a command that leaves, it says `Goodbye` if the stack
goes on, and otherwise nothing: the socket closes when it exits.
"""

import json
import socket
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Literal, get_args


@dataclass(frozen=True)
class Program:
    """How to run one child. Its kind decides when it is stopped, and it logs "KIND ready" once it is up."""

    kind: Literal["worker", "orchestrator"]
    argv: list[str]


@dataclass(frozen=True)
class AttachRequest:
    mesh_file: str
    programs: dict[str, Program]
    cwd: str
    env: dict[str, str] = field(repr=False)
    grace: float
    """Seconds between SIGTERM and SIGKILL."""
    embedded: bool = True
    """False when the programs use a store that their environment names."""


@dataclass(frozen=True)
class Attached:
    url: str = field(repr=False)
    supervisor: int
    stale: bool


@dataclass(frozen=True)
class StartFailure:
    code: str
    message: str


@dataclass(frozen=True)
class DiskState:
    full: str | None
    """What to tell the user, or None once the store runs again."""


@dataclass(frozen=True)
class Goodbye:
    pass


Message = AttachRequest | Attached | StartFailure | DiskState | Goodbye
_TYPES: dict[str, type[Message]] = {kind.__name__: kind for kind in get_args(Message)}


class SupervisorChannel:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 18)
        self.ended = False
        """The other side will say no more."""
        self._unread = b""

    def send(self, message: Message, *, timeout: float | None = None) -> None:
        """A peer that has gone is noticed by `receive`."""
        with suppress(OSError):
            self.socket.settimeout(timeout)
            self.socket.sendall(json.dumps([type(message).__name__, asdict(message)]).encode() + b"\n")

    def receive(self, *, wait: bool) -> Message | None:
        """The next message. None if the channel has ended, or if none has come and `wait` is false."""
        while b"\n" not in self._unread:
            try:
                self.socket.setblocking(wait)
                data = self.socket.recv(1 << 16)
            except BlockingIOError:
                return None
            except OSError:
                data = b""
            if not data:
                self.ended = True
                return None
            self._unread += data
        line, _, self._unread = self._unread.partition(b"\n")
        try:
            return _decode(line)
        except (ValueError, LookupError, TypeError):  # another version of Rolemesh
            self.ended = True
            return None


def _decode(line: bytes) -> Message:
    name, fields = json.loads(line)
    if _TYPES[name] is AttachRequest:
        fields["programs"] = {name: Program(**program) for name, program in fields["programs"].items()}
    return _TYPES[name](**fields)
