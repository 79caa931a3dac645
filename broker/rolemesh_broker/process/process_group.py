"""This module runs a command in a process group that cannot outlive the process that started it.

The group's leader is a shell that reads from a pipe. Only this process holds the pipe's write end. However this
process ends, the kernel closes the pipe, and the shell then kills its group. That works on any POSIX system, and needs
no help from the command. Only a descendant that moves itself to another group escapes.
"""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

_GUARD = ("/bin/sh", "-c", "trap '' HUP INT TERM; read line; kill -s KILL 0", "rolemesh-guard")

_write_ends: set[int] = set()


def _close_write_ends() -> None:
    """A fork of this process, such as a multiprocessing pool's, must not keep the groups alive."""
    while _write_ends:
        os.close(_write_ends.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_write_ends)


def kill_forks_on_exit() -> None:
    """Kill each later fork of this process when this process ends, or replaces itself by `exec`."""
    read_end, write_end = os.pipe()
    _write_ends.add(write_end)

    def watch() -> None:
        with suppress(OSError):  # The fork has closed its descriptors, and so holds none of ours.
            os.read(read_end, 1)
            os.kill(os.getpid(), signal.SIGKILL)

    os.register_at_fork(after_in_child=lambda: threading.Thread(target=watch, name="watch-parent", daemon=True).start())


class GroupGuard:
    """A GroupGuard is the shell that leads a new process group. `id` is the number of that group."""

    def __init__(self) -> None:
        read_end, self._write_end = os.pipe()
        _write_ends.add(self._write_end)
        try:
            self._shell = subprocess.Popen(
                _GUARD, stdin=read_end, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env={}, process_group=0
            )
        except BaseException:
            _close_write_end(self._write_end)
            raise
        finally:
            os.close(read_end)
        self.id = self._shell.pid

    def kill_group(self) -> None:
        if self._shell.returncode is not None:
            return
        # The shell is not reaped before this, so its number cannot yet belong to another group.
        with suppress(ProcessLookupError, PermissionError):  # macOS refuses to signal a group of zombies.
            os.killpg(self.id, signal.SIGKILL)
        self._shell.wait()
        _close_write_end(self._write_end)


class ProcessGroup:
    """A ProcessGroup runs one command. Call `kill` even after the command has exited, to end its descendants."""

    def __init__(
        self,
        argv: Sequence[str],
        *,
        cwd: Path,
        env: Mapping[str, str],
        stdout: int,
        stderr: int,
        stdin: int = subprocess.DEVNULL,
        pass_fds: Sequence[int] = (),
    ) -> None:
        self._guard = GroupGuard()
        try:
            self.process = subprocess.Popen(
                argv,
                cwd=cwd,
                env=env,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                pass_fds=pass_fds,
                process_group=self._guard.id,
            )
        except BaseException:
            self._guard.kill_group()
            raise
        self.pid = self.process.pid

    def poll(self) -> int | None:
        return self.process.poll()

    def terminate(self) -> None:
        self.process.terminate()

    def kill(self) -> None:
        """SIGKILL the whole group, and wait until it has gone."""
        self._guard.kill_group()
        self.process.kill()  # The command may have left the group.
        self.process.wait()
        wait_until_gone(-self._guard.id)


def _close_write_end(write_end: int) -> None:
    if write_end in _write_ends:
        _write_ends.remove(write_end)
        os.close(write_end)


def wait_until_gone(pid: int) -> None:
    """Wait briefly for a process to end, or a group if `pid` is negative. Some init processes never reap zombies."""
    deadline = time.monotonic() + 0.5
    with suppress(ProcessLookupError, PermissionError):
        while time.monotonic() < deadline:
            os.kill(pid, 0)
            time.sleep(0.002)
