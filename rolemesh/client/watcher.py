"""This module waits for runs to end."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import aclosing

from rolemesh.client.reads import no_such_run, read_runs
from rolemesh.client.views import RunInfo
from rolemesh_broker.store.archive.files import ArchiveError
from rolemesh_broker.store.client.store import ClientStore
from rolemesh_protocol.errors import Unavailable

_RECHECK_SECONDS = 5
_OUTAGE_SECONDS = 60
_RUNS_PER_READ = 200


class RunWatcher:
    """Waits for any number of runs on one subscription to the store.

    The store announces each run that ends. All awaited runs are also read every few seconds, so a missed announcement
    only causes a delay.
    """

    def __init__(self, store: ClientStore) -> None:
        self._store = store
        self._waiters: dict[str, set[asyncio.Future[RunInfo]]] = {}
        self._unchecked: set[str] = set()
        self._has_unchecked = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._reached_at = 0.0

    async def wait(self, run_id: str) -> RunInfo:
        future: asyncio.Future[RunInfo] = asyncio.get_running_loop().create_future()
        self._waiters.setdefault(run_id, set()).add(future)
        self._unchecked.add(run_id)
        self._has_unchecked.set()
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._watch())
        try:
            return await future
        finally:
            self._waiters[run_id].discard(future)
            if not self._waiters[run_id]:
                del self._waiters[run_id]

    async def close(self) -> None:
        self._fail(Unavailable("the client was closed"))
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    def _fail(self, error: BaseException, only: Sequence[str] = ()) -> None:
        for run_id in only or self._waiters:
            for future in self._waiters.get(run_id, ()):
                if not future.done():
                    future.set_exception(error)

    async def _watch(self) -> None:
        """Listen and check while anyone waits. A short outage, such as a restart of the store, is retried."""
        self._reached_at = time.monotonic()
        while self._waiters:
            try:
                async with asyncio.TaskGroup() as group:
                    group.create_task(self._listen())
                    group.create_task(self._check())
            except ExceptionGroup as group_error:
                error = group_error.exceptions[0]
                if not isinstance(error, Unavailable) or time.monotonic() - self._reached_at > _OUTAGE_SECONDS:
                    self._fail(error)
                    return
                await asyncio.sleep(0.25)

    async def _listen(self) -> None:
        recheck_at = 0.0
        async with aclosing(self._store.endings()) as endings:
            async for ended in endings:
                if not self._waiters:  # Otherwise idle time would count towards the length of the next outage.
                    self._reached_at = time.monotonic()
                if time.monotonic() >= recheck_at:
                    ended = list(self._waiters)
                    recheck_at = time.monotonic() + _RECHECK_SECONDS
                self._unchecked.update(run_id for run_id in ended if run_id in self._waiters)
                if self._unchecked:
                    self._has_unchecked.set()

    async def _check(self) -> None:
        while True:
            await self._has_unchecked.wait()
            self._has_unchecked.clear()
            while self._unchecked:
                run_ids = [self._unchecked.pop() for _ in range(min(_RUNS_PER_READ, len(self._unchecked)))]
                await self._read(run_ids)
                self._reached_at = time.monotonic()

    async def _read(self, run_ids: Sequence[str]) -> None:
        """If an archived copy cannot be read, only the callers that wait for that run get the error."""
        try:
            runs = await read_runs(self._store, run_ids)
        except ArchiveError as error:
            if len(run_ids) == 1:
                self._fail(error, run_ids)
            else:
                for run_id in run_ids:
                    await self._read([run_id])
        else:
            for run_id, run in zip(run_ids, runs, strict=True):
                self._resolve(run_id, run)

    def _resolve(self, run_id: str, run: RunInfo | None) -> None:
        for future in self._waiters.get(run_id, ()):
            if future.done():
                continue
            if run is None:
                future.set_exception(no_such_run(run_id))
            elif run.status.ended:
                future.set_result(run)
