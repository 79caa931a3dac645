"""A process group that cannot outlive the process that started it.

The group's leader is a shell that reads a pipe whose only writer is ours. However we end, the kernel closes
the pipe and the shell kills its group. That needs nothing from the child and nothing particular to Linux.
Only a descendant that moves itself to another group escapes.
"""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

_GUARD = ("/bin/sh", "-c", "trap '' HUP INT TERM; read line; kill -s KILL 0", "rolemesh-guard")

_lifelines: set[int] = set()


def _drop_lifelines() -> None:
    """A fork of this process, such as a multiprocessing pool's, must not keep the groups alive."""
    while _lifelines:
        os.close(_lifelines.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_lifelines)


def kill_forks_on_exit() -> None:
    """Kill each later fork of this process when this process ends, or replaces itself by `exec`."""
    watched, lifeline = os.pipe()
    _lifelines.add(lifeline)

    def watch() -> None:
        with suppress(OSError):  # The fork has closed its descriptors, and so holds none of ours.
            os.read(watched, 1)
            os.kill(os.getpid(), signal.SIGKILL)

    os.register_at_fork(after_in_child=lambda: threading.Thread(target=watch, name="tether", daemon=True).start())


class ProcessGroup:
    """A running command. Call `kill` even after it has exited: that ends what it left behind."""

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
        watched, lifeline = os.pipe()
        _lifelines.add(lifeline)
        with ExitStack() as undo:
            undo.callback(_cut, lifeline)
            try:
                self._guard = subprocess.Popen(
                    _GUARD,
                    stdin=watched,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    env={},
                    process_group=0,
                )
            finally:
                os.close(watched)
            undo.callback(self._guard.wait)
            undo.callback(self._kill_group)
            self.process = subprocess.Popen(
                argv,
                cwd=cwd,
                env=env,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                pass_fds=pass_fds,
                process_group=self._guard.pid,
            )
            self._release = undo.pop_all()

    def kill(self) -> None:
        """SIGKILL the whole group, and wait until it has gone."""
        self._release.close()
        self.process.kill()  # it may have left the group
        self.process.wait()
        wait_until_gone(-self._guard.pid)

    def _kill_group(self) -> None:
        # The guard is not reaped before this, so its number cannot yet belong to another group.
        with suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies
            os.killpg(self._guard.pid, signal.SIGKILL)


def _cut(lifeline: int) -> None:
    if lifeline in _lifelines:
        _lifelines.remove(lifeline)
        os.close(lifeline)


def wait_until_gone(pid: int) -> None:
    """Wait for a dying process, or group if `pid` is negative. Not for long: some inits never reap."""
    deadline = time.monotonic() + 0.5
    with suppress(ProcessLookupError, PermissionError):
        while time.monotonic() < deadline:
            os.kill(pid, 0)
            time.sleep(0.002)
