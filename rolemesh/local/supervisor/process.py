"""One supervised orchestrator or worker: when it is restarted, given up on and stopped."""

import os
import re
import time
from contextlib import ExitStack
from pathlib import Path

from rolemesh.local.channel import AttachRequest, StartFailure
from rolemesh.local.logs import LogReader, open_log, write_log
from rolemesh_broker.process.process_group import ProcessGroup
from rolemesh_protocol.errors import Code

_MISTAKE = 2
_FALSE_STARTS = 4
_SETTLED_SECONDS = 30


def restart_delay(deaths: int) -> float:
    """Seconds to wait after this many deaths in a row."""
    return min(0.1 * 2.0 ** min(deaths - 1, 5), 2.0)


class _Instance:
    """One start of a child."""

    def __init__(self, name: str, request: AttachRequest, url: str, logs: Path) -> None:
        program = request.programs[name]
        self.mesh = _contents(request.mesh_file)
        self.stderr = LogReader(logs / f"{name}.log")
        self.ready = False
        self._opening = LogReader(logs / f"{name}.log")
        self._ready_event = re.compile(f'"event": ?"{program.kind} ready"')
        self._born = time.monotonic()
        with ExitStack() as files:
            files.callback(os.close, stdout := open_log(logs / f"{name}.out"))
            files.callback(os.close, stderr := open_log(logs / f"{name}.log"))
            env = {"ROLEMESH_REDIS_URL": url, **request.env}
            self.group = ProcessGroup(program.argv, cwd=Path(request.cwd), env=env, stdout=stdout, stderr=stderr)

    @property
    def settled(self) -> bool:
        return time.monotonic() - self._born > _SETTLED_SECONDS

    def poll(self) -> int | None:
        status = self.group.process.poll()
        if not self.ready:
            self.ready = self.settled or any(map(self._ready_event.search, self._opening.read()))
        return status


class SupervisedProcess:
    """Runs, through every restart, with the environment of the command that asked for it."""

    def __init__(self, name: str, request: AttachRequest, logs: Path) -> None:
        self.name = name
        self.kind = request.programs[name].kind
        self.embedded = request.embedded
        self.failure: StartFailure | None = None
        self.retired = False
        """Nobody needs it: it is not started again."""
        self._request = request
        self._logs = logs
        self._life: _Instance | None = None
        self._deaths = 0
        self._false_starts = 0
        self._start_at = 0.0
        self._kill_at: float | None = None

    @property
    def pid(self) -> int | None:
        return self._life.group.process.pid if self._life else None

    def predates(self, mesh_file: str) -> bool:
        """Whether it runs on an earlier version of that file."""
        if self._life is None or self.retired or mesh_file != self._request.mesh_file:
            return False
        return self._life.mesh != _contents(mesh_file)

    def reap(self, *, store_down: bool) -> None:
        """If it has exited or overstayed, end its process group and decide what comes next.

        A child cannot start without its store, so an exit while that is down does not count against the child.
        """
        if (life := self._life) is None:
            return
        status = life.poll()
        if status is None and (self._kill_at is None or time.monotonic() < self._kill_at):
            return
        life.group.kill()
        self._life = None
        if status is not None and not self.retired and not store_down:
            self._died(life, status)

    def start_if_due(self, url: str) -> None:
        if self._life or self.retired or self.failure or time.monotonic() < self._start_at:
            return
        try:
            self._life = _Instance(self.name, self._request, url, self._logs)
        except OSError as error:
            self._count_death(false_start=True, cause=f": {error}")

    def terminate(self) -> None:
        if self._life and self._kill_at is None:
            self._life.group.process.terminate()
            self._kill_at = time.monotonic() + self._request.grace

    def _died(self, life: _Instance, status: int) -> None:
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        if status == _MISTAKE:
            self.failure = StartFailure(Code.INVALID_MESH, life.stderr.last_words() or f"{self._title} {how}")
            return
        if life.settled:
            self._deaths = 0
        said = "" if life.ready else life.stderr.last_words()
        self._count_death(false_start=not life.ready, cause=f": it {how}. See {self._logs}\n{said}".rstrip())
        write_log(f"{self._title} {how}")

    def _count_death(self, *, false_start: bool, cause: str) -> None:
        self._deaths += 1
        self._start_at = time.monotonic() + restart_delay(self._deaths)
        self._false_starts = self._false_starts + 1 if false_start else 0
        if self._false_starts == _FALSE_STARTS:
            message = f"{self._title} failed to start {_FALSE_STARTS} times in a row{cause}"
            self.failure = StartFailure(Code.INVALID_MESH, message)

    @property
    def _title(self) -> str:
        return f"The worker {self.name}" if self.kind == "worker" else f"The {self.name}"


def _contents(mesh_file: str) -> bytes | None:
    try:
        return Path(mesh_file).read_bytes()
    except OSError:
        return None
