"""The archiver's heavy work is done in a helper process: all that needs the history database, and all large runs.

Decoding, redacting and even freeing a large run hold the GIL for seconds, so a thread would stall the leader's loop.
The helper process changes no run in Redis, and its writes there are fenced by the leader's epoch.
"""

import os
import pickle
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from math import inf
from pathlib import Path
from subprocess import PIPE, Popen
from threading import Lock
from typing import TYPE_CHECKING, Any, Concatenate, NoReturn, ParamSpec, TypeVar

from rolemesh_broker.database.operation import DatabaseUnavailable
from rolemesh_broker.process.process_group import ProcessGroup
from rolemesh_broker.store.archive.reader import ReadLimitExceeded
from rolemesh_broker.store.connection import Connection
from rolemesh_broker.store.history.caller import NO_DATABASE
from rolemesh_broker.store.leader.store import LeadershipLost
from rolemesh_orchestrator.service.archive.policy import ArchivePolicy
from rolemesh_orchestrator.service.archive.preparer import RewritePreparer
from rolemesh_protocol.bounds import KIB
from rolemesh_protocol.errors import RolemeshError

if TYPE_CHECKING:
    from rolemesh_broker.database.connection import Database

P = ParamSpec("P")
T = TypeVar("T")

IN_THREAD_BYTES = 256 * KIB
"""Work begins in the calling thread. It starts again in the process if it reads more than this, or needs SQL."""

_IDLE_SECONDS = 120


class HelperProcess:
    """This class starts the helper process when it is needed, and passes calls to it through pipes."""

    def __init__(self, policy: ArchivePolicy, connection: Connection, now: Callable[[], float]) -> None:
        self._policy = policy
        self._connection = connection
        self._now = now
        self._group: ProcessGroup | None = None
        self._used_at = 0.0
        self._closing = Lock()

    def call(self, work: Callable[Concatenate[RewritePreparer, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call a method of RewritePreparer: in this thread if the work is light, and otherwise in the process."""
        return self.call_within(inf, work, *args, **kwargs)

    def call_within(
        self, limit: float, work: Callable[Concatenate[RewritePreparer, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Do the same, but raise ReadLimitExceeded if the work has to read more than `limit` bytes."""
        if self._group is None:
            with suppress(ReadLimitExceeded):
                preparer = RewritePreparer(self._policy, self._connection, _not_in_thread, self._now, IN_THREAD_BYTES)
                return work(preparer, *args, **kwargs)
        process = self._started()
        assert process.stdin and process.stdout
        try:
            pickle.dump((self._policy, self._connection.url, self._now(), limit, work, args, kwargs), process.stdin)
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


def _not_in_thread() -> NoReturn:
    """This stands in for opening the database, so that such work starts again in the process."""
    raise ReadLimitExceeded


@cache
def _open_database(url: str | None, mesh: str, archive_url: str | None) -> "Database":
    from rolemesh_broker.database.connection import Database  # The leader does not import SQLAlchemy.

    if url is None:
        raise DatabaseUnavailable(NO_DATABASE)
    return Database(url, mesh, archive_url)


_connect = cache(Connection)


def _carry_out(
    policy: ArchivePolicy, url: str, now: float, limit: float, work: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    clock_offset = now - time.monotonic()
    database = partial(_open_database, policy.database_url, policy.mesh, policy.archive_url)
    try:
        connection = _connect(url, policy.mesh)
        preparer = RewritePreparer(policy, connection, database, lambda: clock_offset + time.monotonic(), limit)
        return work(preparer, *args, **kwargs)
    except (LeadershipLost, ReadLimitExceeded, RolemeshError) as error:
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
