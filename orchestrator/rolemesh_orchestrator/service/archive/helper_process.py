"""The rewrites of large runs are prepared in a helper process.

Decoding, redacting and even freeing a large run hold the GIL for seconds, so a thread would stall the leader's loop.
The helper process only reads and stages. It changes no run, and its writes are fenced by the leader's epoch.
"""

import os
import pickle
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from subprocess import PIPE, Popen
from threading import Lock
from typing import Any, Concatenate, ParamSpec, TypeVar

from rolemesh_broker.process.process_group import ProcessGroup
from rolemesh_broker.store.archive.reader import ReadLimitExceeded
from rolemesh_broker.store.connection import Connection
from rolemesh_broker.store.leader.store import LeadershipLost
from rolemesh_orchestrator.service.archive.preparer import ArchivePolicy, RewritePreparer
from rolemesh_protocol.bounds import KIB
from rolemesh_protocol.errors import RolemeshError

P = ParamSpec("P")
T = TypeVar("T")

IN_THREAD_BYTES = 256 * KIB
"""Work begins in the calling thread. If it reads more than this, it is started again in the helper process."""

_IDLE_SECONDS = 30


class HelperProcess:
    """This class starts the helper process when a large run needs it, and passes calls to it through pipes."""

    def __init__(self, policy: ArchivePolicy, connection: Connection, now: Callable[[], float]) -> None:
        self._policy = policy
        self._connection = connection
        self._now = now
        self._group: ProcessGroup | None = None
        self._used_at = 0.0
        self._closing = Lock()

    def call(self, work: Callable[Concatenate[RewritePreparer, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call a method of RewritePreparer: in this thread if the run is small, and otherwise in the process."""
        with suppress(ReadLimitExceeded):
            return work(RewritePreparer(self._policy, self._connection, self._now, IN_THREAD_BYTES), *args, **kwargs)
        process = self._started()
        assert process.stdin and process.stdout
        try:
            pickle.dump((self._policy, self._connection.url, self._now(), work, args, kwargs), process.stdin)
            process.stdin.flush()
            outcome: T | Exception = pickle.load(process.stdout)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            self.close()
            message = f"the helper process ended with status {process.returncode}. It may lack memory"
            raise RuntimeError(message) from None
        self._used_at = time.monotonic()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _started(self) -> Popen[bytes]:
        if self._group and self._group.process.poll() is not None:
            self.close()
        command = [sys.executable, "-P", "-m", __name__]
        group = self._group or ProcessGroup(command, cwd=Path.cwd(), env=os.environ, stdin=PIPE, stdout=PIPE, stderr=2)
        self._group = group
        return group.process

    def close_if_idle(self) -> None:
        """End an idle process. That frees its memory, which may still hold data of erased runs."""
        if time.monotonic() - self._used_at > _IDLE_SECONDS:
            self.close()

    def close(self) -> None:
        """End the process. Any thread may call this."""
        with self._closing:
            group, self._group = self._group, None
        if group:
            group.kill()
            for pipe in filter(None, (group.process.stdin, group.process.stdout)):
                with suppress(OSError):
                    pipe.close()


def _carry_out(policy: ArchivePolicy, url: str, now: float, work: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    clock_offset = now - time.monotonic()
    try:
        with closing(Connection(url, policy.mesh)) as connection:
            return work(RewritePreparer(policy, connection, lambda: clock_offset + time.monotonic()), *args, **kwargs)
    except (LeadershipLost, RolemeshError) as error:
        return error
    except Exception:  # noqa: BLE001 - the leader logs it
        return RuntimeError(traceback.format_exc())


def _serve() -> None:
    answers = sys.stdout.buffer
    sys.stdout = sys.stderr  # A stray print must not corrupt the answers.
    with suppress(EOFError):
        while True:
            pickle.dump(_carry_out(*pickle.load(sys.stdin.buffer)), answers)
            answers.flush()


if __name__ == "__main__":
    _serve()
