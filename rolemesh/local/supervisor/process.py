"""This module supervises an orchestrator or worker: it restarts it, gives up if it cannot start, and stops it."""

import re
import time
from pathlib import Path

from rolemesh.local.channel import AttachRequest, StartFailure
from rolemesh.local.logs import LogReader, write_log
from rolemesh.local.supervisor.forks import Launcher
from rolemesh_protocol.errors import Code

_INVALID_MESH_STATUS = 2
_MAX_FAILED_STARTS = 4
_STABLE_SECONDS = 30


def restart_delay(exits: int) -> float:
    """Seconds to wait after this many exits in a row."""
    return min(0.1 * 2.0 ** min(exits - 1, 5), 2.0)


class _Instance:
    """One operating-system process. Each restart creates a new instance."""

    def __init__(self, name: str, request: AttachRequest, url: str, logs: Path, launcher: Launcher) -> None:
        program = request.programs[name]
        self.mesh = _contents(request.mesh_file)
        self.stderr = LogReader(logs / f"{name}.log")
        self.ready = False
        self._startup_log = LogReader(logs / f"{name}.log")
        self._ready_event = re.compile(f'"event": ?"{program.kind} ready"')
        self._started_at = time.monotonic()
        self.group = launcher.start(name, request, url, logs)

    @property
    def stable(self) -> bool:
        return time.monotonic() - self._started_at > _STABLE_SECONDS

    def poll(self) -> int | None:
        status = self.group.poll()
        if not self.ready:
            self.ready = self.stable or any(map(self._ready_event.search, self._startup_log.read()))
        return status


class SupervisedProcess:
    """An orchestrator or worker. Every restart uses the environment of the command that first asked for it."""

    def __init__(self, name: str, request: AttachRequest, logs: Path) -> None:
        self.name = name
        self.kind = request.programs[name].kind
        self.embedded = request.embedded
        self.failure: StartFailure | None = None
        self.unneeded = False
        """True once no command needs the process. It is then stopped, and not started again."""
        self._request = request
        self._logs = logs
        self._instance: _Instance | None = None
        self._exits = 0
        self._failed_starts = 0
        self._start_at = 0.0
        self._kill_at: float | None = None

    @property
    def pid(self) -> int | None:
        return self._instance.group.pid if self._instance else None

    def has_stale_mesh(self, mesh_file: str) -> bool:
        """Whether the running process has read an earlier version of `mesh_file`."""
        if self._instance is None or self.unneeded or mesh_file != self._request.mesh_file:
            return False
        return self._instance.mesh != _contents(mesh_file)

    def reload(self, *, affected: bool) -> None:
        """After an edit, have the process replaced. If the edit does not affect it, it counts as up to date."""
        self.unneeded |= affected
        if self._instance:
            self._instance.mesh = _contents(self._request.mesh_file)

    def reap(self, *, store_down: bool) -> None:
        """If the process has exited or its grace period is over, kill its process group, and schedule any restart.

        A process cannot start without its store, so an exit while the store is down is not counted as a failure.
        """
        if (instance := self._instance) is None:
            return
        status = instance.poll()
        if status is None and (self._kill_at is None or time.monotonic() < self._kill_at):
            return
        instance.group.kill()
        self._instance = None
        if status is not None and not self.unneeded and not store_down:
            self._on_exit(instance, status)

    def start_if_due(self, url: str, launcher: Launcher) -> None:
        if self._instance or self.unneeded or self.failure or time.monotonic() < self._start_at:
            return
        try:
            self._instance = _Instance(self.name, self._request, url, self._logs, launcher)
        except OSError as error:
            self._schedule_restart(failed_start=True, cause=f": {error}")

    def terminate(self) -> None:
        if self._instance and self._kill_at is None:
            self._instance.group.terminate()
            self._kill_at = time.monotonic() + self._request.grace

    def _on_exit(self, instance: _Instance, status: int) -> None:
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        if status == _INVALID_MESH_STATUS:
            self.failure = StartFailure(Code.INVALID_MESH, instance.stderr.exit_message() or f"{self._title} {how}")
            return
        if instance.stable:
            self._exits = 0
        message = "" if instance.ready else instance.stderr.exit_message()
        self._schedule_restart(
            failed_start=not instance.ready, cause=f": it {how}. See {self._logs}\n{message}".rstrip()
        )
        write_log(f"{self._title} {how}")

    def _schedule_restart(self, *, failed_start: bool, cause: str) -> None:
        self._exits += 1
        self._start_at = time.monotonic() + restart_delay(self._exits)
        self._failed_starts = self._failed_starts + 1 if failed_start else 0
        if self._failed_starts == _MAX_FAILED_STARTS:
            message = f"{self._title} failed to start {_MAX_FAILED_STARTS} times in a row{cause}"
            self.failure = StartFailure(Code.INVALID_MESH, message)

    @property
    def _title(self) -> str:
        return f"The worker {self.name}" if self.kind == "worker" else f"The {self.name}"


def _contents(mesh_file: str) -> bytes | None:
    try:
        return Path(mesh_file).read_bytes()
    except OSError:
        return None
