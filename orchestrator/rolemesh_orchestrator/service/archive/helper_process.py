"""Run the Keeper's work on large runs in a helper process.

Decoding, redacting and even freeing a large run hold the GIL for seconds, so a thread of the leader would stall its
loop. The helper only reads and stages. It changes no run, and its writes are fenced by the leader's epoch.
"""

import os
import pickle
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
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
"""Work that reads more than this is started again in the helper."""

_IDLE_SECONDS = 30


class HelperProcess:
    def __init__(self, policy: ArchivePolicy, connection: Connection, now: Callable[[], float]) -> None:
        self._policy, self._connection, self._now = policy, connection, now
        self._group: ProcessGroup | None = None
        self._used_at = 0.0
        self._closing = Lock()

    def call(self, work: Callable[Concatenate[RewritePreparer, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call a method of Keeper: in this thread if the run is small, and otherwise in the process."""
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
            status = process.returncode
            raise RuntimeError(f"the helper process ended with status {status}. It may lack memory") from None
        self._used_at = time.monotonic()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _started(self) -> subprocess.Popen[bytes]:
        if self._group and self._group.process.poll() is not None:
            self.close()
        command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
        group = self._group or ProcessGroup(command, cwd=Path.cwd(), env=os.environ, stdin=pipe, stdout=pipe, stderr=2)
        self._group = group
        return group.process

    def close_if_idle(self) -> None:
        """That gives its memory back, and with it what is left there of erased runs."""
        if time.monotonic() - self._used_at > _IDLE_SECONDS:
            self.close()

    def close(self) -> None:
        """From any thread."""
        with self._closing:
            group, self._group = self._group, None
        if group:
            group.kill()
            for pipe in filter(None, (group.process.stdin, group.process.stdout)):
                with suppress(OSError):
                    pipe.close()


def _carry_out(policy: ArchivePolicy, url: str, now: float, work: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    offset, connection = now - time.monotonic(), Connection(url, policy.mesh)
    try:
        return work(RewritePreparer(policy, connection, lambda: offset + time.monotonic()), *args, **kwargs)
    except (LeadershipLost, RolemeshError) as error:
        return error
    except Exception:  # noqa: BLE001 - the leader logs it
        return RuntimeError(traceback.format_exc())
    finally:
        connection.close()


def _serve() -> None:
    requests, answers = sys.stdin.buffer, sys.stdout.buffer
    sys.stdout = sys.stderr
    with suppress(EOFError):
        while True:
            pickle.dump(_carry_out(*pickle.load(requests)), answers)
            answers.flush()


if __name__ == "__main__":
    _serve()
