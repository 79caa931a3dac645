"""The detached process that owns a .rolemesh folder.

It runs the store and whatever any attached command needs, and stops when no command remains: workers
first, then the orchestrator, then the store. If it is killed, its children's tethers end them.
"""

import os
import selectors
import signal
import socket
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rolemesh.local.channel import Attached, AttachRequest, DiskState, Goodbye, SupervisorChannel
from rolemesh.local.folder import StackFolder, StackRecord
from rolemesh.local.lock import try_lock
from rolemesh.local.logs import rotate_logs, write_log
from rolemesh.local.supervisor.process import SupervisedProcess
from rolemesh.local.supervisor.store import SupervisedStore

_TICK_SECONDS = 0.1
_SEND_SECONDS = 1


@dataclass(eq=False)
class _Command:
    channel: SupervisorChannel
    request: AttachRequest | None = None
    welcomed: bool = False
    failed: bool = False
    disk_full: str | None = None
    """What it was last told of the disk."""


class Supervisor:
    def __init__(self, folder: StackFolder, owner_lock: int, listener: socket.socket) -> None:
        self._folder = folder
        self._listener = listener
        self._commands_lock = folder.open_commands_lock()
        self._store = SupervisedStore(folder, owner_lock)
        self._children: dict[str, SupervisedProcess] = {}
        self._commands: list[_Command] = []
        self._record = StackRecord()
        self._signalled = False
        self._selector = selectors.DefaultSelector()
        self._wakeup, self._waker = socket.socketpair()

    def run(self) -> None:
        """Return once all has stopped. The last commands stay connected, to see this process exit."""
        self._watch()
        while not self._signalled:
            self._hear_commands()
            if self._abandoned():
                break
            self._dismiss_leavers()
            if any(command.request and command.request.embedded for command in self._commands):
                self._store.start_if_due()
            self._assign()
            self._tend()
            self._answer_commands()
            self._sleep()
        else:
            write_log("The supervisor was told to stop by a signal")
        self._stop()

    def _watch(self) -> None:
        for end in (self._listener, self._wakeup, self._waker):
            end.setblocking(False)
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._selector.register(self._wakeup, selectors.EVENT_READ)
        signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, _frame: object) -> None:
        self._signalled |= number != signal.SIGCHLD

    def _sleep(self) -> None:
        self._selector.select(_TICK_SECONDS)
        with suppress(BlockingIOError):
            self._wakeup.recv(4096)

    def _hear_commands(self) -> None:
        with suppress(BlockingIOError, ConnectionError):
            while True:
                connection, _ = self._listener.accept()
                self._selector.register(connection, selectors.EVENT_READ)
                self._commands.append(_Command(SupervisorChannel(connection)))
        for command in self._commands:
            if isinstance(request := command.channel.receive(wait=False), AttachRequest):
                command.request = request
                for name in request.programs:
                    if name in self._children and self._children[name].failure:
                        self._children[name] = SupervisedProcess(name, request, self._folder.logs)

    def _abandoned(self) -> bool:
        """The lock also counts commands that have yet to connect, and once taken it keeps new ones out."""
        return all(command.channel.ended for command in self._commands) and try_lock(self._commands_lock)

    def _dismiss_leavers(self) -> None:
        for command in [command for command in self._commands if command.channel.ended]:
            self._commands.remove(command)
            self._selector.unregister(command.channel.socket)
            command.channel.send(Goodbye(), timeout=_SEND_SECONDS)
            command.channel.socket.close()

    def _assign(self) -> None:
        """Match the children to the needs. One that is on its way out is replaced after it has gone."""
        requests = [command.request for command in self._commands if command.request]
        needed = {name: request for request in reversed(requests) for name in request.programs}
        for name, child in list(self._children.items()):
            child.retired |= name not in needed
            child.reap(store_down=child.embedded and self._store.pid is None)
            if child.retired and child.pid is None:
                del self._children[name]
        for name, request in needed.items():
            if name not in self._children:
                self._children[name] = SupervisedProcess(name, request, self._folder.logs)

    def _tend(self) -> None:
        children = self._children.values()
        draining = any(child.retired and child.kind == "worker" and child.pid for child in children)
        for child in children:
            if child.retired and (child.kind == "worker" or not draining):
                child.terminate()
            elif (url := self._url(embedded=child.embedded)) is not None:
                child.start_if_due(url)
        pids = {"supervisor": os.getpid(), "store": self._store.pid}
        pids |= {name: child.pid for name, child in self._children.items()}
        self._publish({name: pid for name, pid in pids.items() if pid})
        rotate_logs(self._folder.logs)

    def _url(self, *, embedded: bool) -> str | None:
        """None while the embedded store is needed and is not running."""
        if not embedded:
            return ""
        return self._store.url if self._store.pid else None

    def _publish(self, pids: dict[str, int]) -> None:
        if (record := StackRecord(self._store.url, pids)) != self._record:
            with suppress(OSError):  # tried again at the next tick
                self._folder.write_record(record)
                self._record = record

    def _answer_commands(self) -> None:
        for command in self._commands:
            if (request := command.request) is None or command.failed:
                continue
            if not command.welcomed and (url := self._url(embedded=request.embedded)) is not None:
                stale = any(child.predates(request.mesh_file) for child in self._children.values())
                command.channel.send(Attached(url, os.getpid(), stale), timeout=_SEND_SECONDS)
                command.welcomed = True
            if request.embedded and command.disk_full != self._store.disk_full:
                command.disk_full = self._store.disk_full
                command.channel.send(DiskState(command.disk_full), timeout=_SEND_SECONDS)
            failures = [self._store.failure] if request.embedded else []
            failures += (self._children[name].failure for name in request.programs)
            if failure := next(filter(None, failures), None):
                command.channel.send(failure, timeout=_SEND_SECONDS)
                command.failed = True

    def _stop(self) -> None:
        self._selector.unregister(self._listener)
        for command in self._commands:
            self._selector.unregister(command.channel.socket)
            command.request = None
        self._assign()
        while self._children:
            self._tend()
            self._sleep()
            self._assign()
        self._store.stop()
        self._publish({})
        self._folder.socket.unlink(missing_ok=True)


def main(folder: str, owner_lock: str, listener: str) -> None:
    """The command that starts the stack has taken the lock and bound the socket, and passes them on."""
    supervisor = Supervisor(StackFolder(Path(folder)), int(owner_lock), socket.socket(fileno=int(listener)))
    supervisor.run()
    os._exit(0)  # the interpreter's own clean-up would close the sockets before the process has ended


if __name__ == "__main__":
    main(*sys.argv[1:])
