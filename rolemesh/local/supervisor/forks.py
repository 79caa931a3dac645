"""This module starts the supervisor's processes: as forks of a fork server, or else as new interpreters."""

import os
import signal
import site
import sys
import time
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import NamedTuple, Self

from rolemesh.local.channel import AttachRequest
from rolemesh.local.folder import open_private
from rolemesh.local.programs import ROLEMESH_COMMAND
from rolemesh_broker.process.process_group import GroupGuard, ProcessGroup, wait_until_gone


class Preload(NamedTuple):
    """The fork server prepares for these commands, and sends no answer."""

    mesh_file: Path
    command_lines: list[list[str]]


class Fork(NamedTuple):
    """The fork server runs this command in the given process group, and answers with its pid or an OSError."""

    argv: list[str]
    env: dict[str, str]
    group: int
    stdout: Path
    stderr: Path


class Poll(NamedTuple):
    """The fork server answers with this fork's exit status, or None while it runs."""

    pid: int


class _Inherited(NamedTuple):
    """A fork gets these from its server. Once one has changed, a new fork needs a new server."""

    env: dict[str, str]
    cwd: str
    cwd_inode: int
    """It changes when the folder is deleted and made again."""
    packages_changed_at: int
    """Python reads the paths of editable packages only as it starts, and a library may have been upgraded."""

    @classmethod
    def of(cls, request: AttachRequest) -> Self:
        changes = (folder.stat().st_mtime_ns for folder in map(Path, site.getsitepackages()) if folder.is_dir())
        return cls(request.env, request.cwd, Path(request.cwd).stat().st_ino, max(changes, default=0))


class _ForkServer:
    """The supervisor's end of one fork server, which has the environment and the working directory of one command."""

    def __init__(self, request: AttachRequest) -> None:
        self.inherited = _Inherited.of(request)
        self.forks = 0
        """The number of forks that have not been killed."""
        self._preloaded_for: AttachRequest | None = None
        self._connection, theirs = Pipe()
        with theirs:
            argv = [sys.executable, "-P", "-m", f"{__package__}.fork_server", str(theirs.fileno())]
            self.group = ProcessGroup(
                argv, cwd=Path(request.cwd), env=request.env, stdout=2, stderr=2, pass_fds=[theirs.fileno()]
            )

    def preload(self, request: AttachRequest) -> None:
        if request is not self._preloaded_for:
            self._preloaded_for = request
            self._connection.send(Preload(Path(request.mesh_file), [each.argv for each in request.programs.values()]))

    def ask(self, request: Fork | Poll) -> int | None:
        """Raises OSError if the server has gone, or cannot fork."""
        self._connection.send(request)
        try:
            answer: int | OSError | None = self._connection.recv()
        except EOFError:
            raise ConnectionError("its fork server has exited. See supervisor.log") from None
        if isinstance(answer, OSError):
            raise answer
        return answer

    def kill(self) -> None:
        self.group.kill()
        self._connection.close()


class ForkedGroup:
    """A fork in a process group of its own. Like a ProcessGroup, it cannot outlive the supervisor."""

    def __init__(self, server: _ForkServer, argv: list[str], env: dict[str, str], stdout: Path, stderr: Path) -> None:
        self._server = server
        self._status: int | None = None
        self._guard = GroupGuard()
        try:
            pid = server.ask(Fork(argv, env, self._guard.id, stdout, stderr))
        except OSError:
            self._guard.kill_group()
            raise
        assert pid
        self.pid = pid
        server.forks += 1

    def poll(self) -> int | None:
        """Return the exit status, or None while the fork runs. It counts as killed if its fork server has gone."""
        if self._status is None:
            try:
                self._status = self._server.ask(Poll(self.pid))
            except OSError:
                self._status = -signal.SIGKILL
        return self._status

    def terminate(self) -> None:
        self._signal(signal.SIGTERM)

    def kill(self) -> None:
        """SIGKILL the whole group, and wait until it has gone."""
        self._guard.kill_group()
        self._signal(signal.SIGKILL)  # The fork may have left the group.
        while self.poll() is None:
            time.sleep(0.002)
        wait_until_gone(-self._guard.id)
        self._server.forks -= 1

    def _signal(self, number: int) -> None:
        if self.poll() is None:  # The server has not reaped the fork, so its pid cannot belong to another process.
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


class Launcher:
    """The launcher starts programs. Commands with the same environment and working directory share a fork server."""

    def __init__(self) -> None:
        self._servers: list[_ForkServer] = []

    def start(self, name: str, request: AttachRequest, url: str, logs: Path) -> ForkedGroup | ProcessGroup:
        argv = request.programs[name].argv
        env = {"ROLEMESH_REDIS_URL": url, **request.env}
        stdout, stderr = logs / f"{name}.out", logs / f"{name}.log"
        # On macOS, system libraries crash in a fork. A command of another virtual environment needs its own Python.
        with open_private(stdout) as out, open_private(stderr) as log:
            if sys.platform == "linux" and argv[: len(ROLEMESH_COMMAND)] == ROLEMESH_COMMAND:
                return ForkedGroup(self._server_for(request), argv, env, stdout, stderr)
            return ProcessGroup(argv, cwd=Path(request.cwd), env=env, stdout=out.fileno(), stderr=log.fileno())

    def stop(self) -> None:
        while self._servers:
            self._servers.pop().kill()

    def _server_for(self, request: AttachRequest) -> _ForkServer:
        inherited = _Inherited.of(request)
        for server in self._servers:
            if server.inherited == inherited and server.group.poll() is None:
                break
        else:
            for unused in [server for server in self._servers if not server.forks]:
                self._servers.remove(unused)
                unused.kill()
            server = _ForkServer(request)
            self._servers.append(server)
        server.preload(request)
        return server
