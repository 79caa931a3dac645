"""This module runs the supervisor, the background process that owns a .rolemesh folder.

It runs the store and the programs that any attached command needs. When no command remains, it stops the workers
first, then the orchestrator, then the store. If the supervisor is killed, each `GroupGuard` ends its processes.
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
from rolemesh.local.folder import StackFolder, StackRecord, open_private
from rolemesh.local.lock import try_lock
from rolemesh.local.logs import rotate_logs, write_log
from rolemesh.local.supervisor.forks import Launcher
from rolemesh.local.supervisor.process import SupervisedProcess
from rolemesh.local.supervisor.store import SupervisedStore

_TICK_SECONDS = 0.1
_SEND_SECONDS = 1


@dataclass(eq=False)
class _AttachedCommand:
    channel: SupervisorChannel
    request: AttachRequest | None = None
    confirmed: bool = False
    failed: bool = False
    disk_full: str | None = None
    """The last state of the disk that was sent to the command."""


class Supervisor:
    """Keeps the running processes in line with the requests of the attached commands."""

    def __init__(self, folder: StackFolder, owner_lock: int, listener: socket.socket) -> None:
        self._folder = folder
        self._listener = listener
        self._commands_lock = open_private(folder.commands_lock)
        self._store = SupervisedStore(folder, owner_lock)
        self._launcher = Launcher()
        self._processes: dict[str, SupervisedProcess] = {}
        self._commands: list[_AttachedCommand] = []
        self._record = StackRecord()
        self._stop_requested = False
        self._selector = selectors.DefaultSelector()
        self._signal_reader, self._signal_writer = socket.socketpair()

    def run(self) -> None:
        """Return once every process has stopped. The last commands stay connected, so that they see this one exit."""
        self._register_events()
        while not self._stop_requested:
            self._receive_requests()
            if self._lock_if_unused():
                break
            self._remove_detached()
            if any(command.request and command.request.embedded for command in self._commands):
                self._store.start_if_due()
            self._reconcile()
            self._start_and_stop()
            self._answer_commands()
            self._sleep()
        else:
            write_log("The supervisor was told to stop by a signal")
        self._stop()

    def _register_events(self) -> None:
        for end in (self._listener, self._signal_reader, self._signal_writer):
            end.setblocking(False)
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._selector.register(self._signal_reader, selectors.EVENT_READ)
        signal.set_wakeup_fd(self._signal_writer.fileno(), warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, _frame: object) -> None:
        if number != signal.SIGCHLD:  # SIGCHLD only wakes the loop.
            self._stop_requested = True

    def _sleep(self) -> None:
        self._selector.select(_TICK_SECONDS)
        with suppress(BlockingIOError):
            self._signal_reader.recv(4096)

    def _receive_requests(self) -> None:
        with suppress(BlockingIOError, ConnectionError):
            while True:
                connection, _ = self._listener.accept()
                self._selector.register(connection, selectors.EVENT_READ)
                self._commands.append(_AttachedCommand(SupervisorChannel(connection)))
        for command in self._commands:
            if isinstance(request := command.channel.receive(wait=False), AttachRequest):
                command.request = request
                command.failed = False
                for name in request.programs:
                    if name in self._processes and self._processes[name].failure:
                        self._processes[name] = SupervisedProcess(name, request, self._folder.logs)
                    elif name in self._processes and request.restart is not None:
                        self._processes[name].reload(affected=name in request.restart)

    def _lock_if_unused(self) -> bool:
        """Take commands.lock if no command is attached or about to connect. The lock then keeps new ones out."""
        return all(command.channel.ended for command in self._commands) and try_lock(self._commands_lock)

    def _remove_detached(self) -> None:
        for command in [command for command in self._commands if command.channel.ended]:
            self._commands.remove(command)
            self._selector.unregister(command.channel.socket)
            command.channel.send(Goodbye(), timeout=_SEND_SECONDS)
            command.channel.socket.close()

    def _reconcile(self) -> None:
        """Match the processes to the requests. A process that is stopping is replaced only after it has exited."""
        requests = [command.request for command in self._commands if command.request]
        needed = {name: request for request in reversed(requests) for name in request.programs}
        for name, process in list(self._processes.items()):
            if name not in needed:
                process.unneeded = True
            process.reap(store_down=process.embedded and self._store.pid is None)
            if process.unneeded and process.pid is None:
                del self._processes[name]
        for name, request in needed.items():
            if name not in self._processes:
                self._processes[name] = SupervisedProcess(name, request, self._folder.logs)

    def _start_and_stop(self) -> None:
        processes = self._processes.values()
        draining = any(process.unneeded and process.kind == "worker" and process.pid for process in processes)
        for process in processes:
            if process.unneeded and (process.kind == "worker" or not draining):
                process.terminate()
            elif (url := self._url(embedded=process.embedded)) is not None:
                process.start_if_due(url, self._launcher)
        pids = {"supervisor": os.getpid(), "store": self._store.pid}
        pids |= {name: process.pid for name, process in self._processes.items()}
        self._write_record({name: pid for name, pid in pids.items() if pid})
        rotate_logs(self._folder.logs)

    def _url(self, *, embedded: bool) -> str | None:
        """Return the store's URL, which is empty for an external store. Return None while the embedded one is down."""
        if not embedded:
            return ""
        return self._store.url if self._store.pid else None

    def _write_record(self, pids: dict[str, int]) -> None:
        if (record := StackRecord(self._store.url, pids)) != self._record:
            with suppress(OSError):  # The next tick tries again.
                self._folder.write_record(record)
                self._record = record

    def _answer_commands(self) -> None:
        for command in self._commands:
            if (request := command.request) is None or command.failed:
                continue
            if not command.confirmed and (url := self._url(embedded=request.embedded)) is not None:
                stale = any(process.has_stale_mesh(request.mesh_file) for process in self._processes.values())
                command.channel.send(Attached(url, os.getpid(), stale), timeout=_SEND_SECONDS)
                command.confirmed = True
            if request.embedded and command.disk_full != self._store.disk_full:
                command.disk_full = self._store.disk_full
                command.channel.send(DiskState(command.disk_full), timeout=_SEND_SECONDS)
            failures = [self._store.failure] if request.embedded else []
            failures += (self._processes[name].failure for name in request.programs)
            if failure := next(filter(None, failures), None):
                command.channel.send(failure, timeout=_SEND_SECONDS)
                command.failed = True

    def _stop(self) -> None:
        self._selector.unregister(self._listener)
        for command in self._commands:
            self._selector.unregister(command.channel.socket)
            command.request = None
        self._reconcile()
        while self._processes:
            self._start_and_stop()
            self._sleep()
            self._reconcile()
        self._launcher.stop()
        self._store.stop()
        self._write_record({})
        self._folder.socket.unlink(missing_ok=True)


def main(folder: str, owner_lock: str, listener: str) -> None:
    """The command that starts the stack has taken the lock and bound the socket, and passes them on."""
    Supervisor(StackFolder(Path(folder)), int(owner_lock), socket.socket(fileno=int(listener))).run()
    os._exit(0)  # Python's own clean-up would close the sockets before the process has ended.


if __name__ == "__main__":
    main(*sys.argv[1:])
