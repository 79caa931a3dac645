"""This module waits for runs to end."""

import asyncio
from collections.abc import Iterable, Sequence
from functools import partial

from rolemesh.client.reads import no_such_run, read_runs, through_outage
from rolemesh.client.views import RunInfo
from rolemesh_broker.database.operation import DatabaseUnavailable
from rolemesh_broker.store.client.store import ClientStore
from rolemesh_protocol.errors import Unavailable

_RUNS_PER_READ = 200


class RunWatcher:
    """Waits for any number of runs. It reads a run at the start, and again when the store announces its end."""

    def __init__(self, store: ClientStore) -> None:
        self._store = store
        self._waiters: dict[str, set[asyncio.Future[RunInfo]]] = {}
        self._unchecked: set[str] = set()
        self._task: asyncio.Task[None] | None = None

    async def wait(self, run_id: str) -> RunInfo:
        future: asyncio.Future[RunInfo] = asyncio.get_running_loop().create_future()
        self._waiters.setdefault(run_id, set()).add(future)
        self._store.listen_for_endings(self._on_ended)
        self._check([run_id])
        try:
            return await future
        finally:
            self._waiters[run_id].discard(future)
            if not self._waiters[run_id]:
                del self._waiters[run_id]

    async def close(self) -> None:
        self._fail(Unavailable("the client was closed"))
        self._store.listen_for_endings(None)
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    def _fail(self, error: BaseException, only: Sequence[str] = ()) -> None:
        for run_id in only or self._waiters:
            for future in self._waiters.get(run_id, ()):
                if not future.done():
                    future.set_exception(error)

    def _on_ended(self, message: bytes | None) -> None:
        if message is not None:
            self._check(self._waiters.keys() & message.decode().split("\n"))
        elif self._waiters:
            self._check(self._waiters)
        else:  # An idle client does not keep reconnecting to a store that is down.
            self._store.listen_for_endings(None)

    def _check(self, run_ids: Iterable[str]) -> None:
        self._unchecked.update(run_ids)
        if self._unchecked and (self._task is None or self._task.done()):
            self._task = asyncio.create_task(self._read_unchecked())

    async def _read_unchecked(self) -> None:
        while self._unchecked:
            run_ids = [self._unchecked.pop() for _ in range(min(_RUNS_PER_READ, len(self._unchecked)))]
            try:
                await self._read(run_ids)
            except Exception as error:  # noqa: BLE001 - the callers get it
                self._unchecked.clear()
                self._fail(error)

    async def _read(self, run_ids: Sequence[str]) -> None:
        """If a moved run cannot be read, only the callers that wait for that run get the error."""
        # A caller that begins to wait during this read may have resumed its run meanwhile. It gets a read of its own.
        waiters = [list(self._waiters.get(run_id, ())) for run_id in run_ids]
        try:
            runs = await through_outage(partial(read_runs, self._store, run_ids))
        except DatabaseUnavailable as error:
            if len(run_ids) == 1:
                self._fail(error, run_ids)
            else:
                await asyncio.gather(*(self._read([run_id]) for run_id in run_ids))
        else:
            for run_id, run, futures in zip(run_ids, runs, waiters, strict=True):
                _resolve(run_id, run, futures)


def _resolve(run_id: str, run: RunInfo | None, futures: Iterable[asyncio.Future[RunInfo]]) -> None:
    for future in futures:
        if future.done():
            continue
        if run is None:
            future.set_exception(no_such_run(run_id))
        elif run.status.ended:
            future.set_result(run)
