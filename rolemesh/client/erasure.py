"""This module erases a thread or a tenant. Each step can be repeated, so a failed erasure is simply called again."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from rolemesh.client.base import ask_leader
from rolemesh.client.submission import check_thread
from rolemesh.client.views import RunInfo
from rolemesh_broker.store.archive.copies import AdminRequest, MissingCopy
from rolemesh_broker.store.client.archived import ArchiveClientStore
from rolemesh_broker.store.client.run_list import RunList
from rolemesh_broker.store.erasure import RelatedErasure
from rolemesh_protocol.errors import Conflict, InvalidInput, NotFound, Unavailable
from rolemesh_protocol.tenants import check_tenant

_RUNS_AT_ONCE = 20
_END_SECONDS = 60
"""How long a cancelled run may take to end, as its `undo` steps still run."""
_MAX_PASSES = 20


@dataclass(frozen=True)
class Erased:
    """How many submitted runs and files one call to `erase` removed."""

    runs: int
    files: int


class _Run(Protocol):
    async def cancel(self) -> None: ...

    async def wait(self, timeout: float | None = None) -> RunInfo: ...


class Eraser:
    """An Eraser carries out one erasure. With a thread and no tenant, it erases the thread that has no tenant."""

    def __init__(
        self, store: ArchiveClientStore, handle: Callable[[str], _Run], tenant: str | None, thread: str | None
    ) -> None:
        if tenant is None and thread is None:
            raise InvalidInput("name the thread or the tenant to erase, or both")
        self._store = store
        self._handle = handle
        self._tenant = None if tenant is None else check_tenant(tenant)
        self._thread = None if thread is None else check_thread(thread)
        self._related = RelatedErasure(store.history_database, self._tenant, self._thread)
        self._deleted = 0
        self._found: set[str] = set()
        """The runs to erase. Some are deleted along with another, as an answering run is."""
        self._refusal: Conflict | None = None

    async def erase(self) -> Erased:
        if not (await self._store.counts([])).leader:
            raise Unavailable("no orchestrator is running, so nothing was erased. Start one, and try again")
        files = 0
        # A run that is submitted meanwhile may recall what is about to be erased, so the last pass must find no run.
        for _ in range(_MAX_PASSES):
            deleted_before = self._deleted
            self._refusal = None
            await self._for_each_run(self._cancel)
            await self._for_each_run(self._delete)
            if self._refusal and self._deleted == deleted_before:
                raise Conflict(f"the erasure is not complete: {self._refusal}. Call it again")
            if not self._refusal:
                files += await self._related.remove()
                if not await anext(self._pages(), None):
                    return Erased(len(self._found), files)
        raise Conflict("the erasure is not complete, because new runs keep arriving. Stop them, and call it again")

    async def _pages(self) -> AsyncIterator[list[RunInfo]]:
        """Yield the runs, and then those that a thread's events triggered. No page is empty."""
        for wanted in self._related.filters:
            after = None
            while True:
                listed, after = await RunList(self._store, wanted).page(after, _RUNS_AT_ONCE)
                if runs := [RunInfo.of(each.head) for each in listed if each.head.tenant == self._tenant]:
                    yield runs
                if after is None:
                    break

    async def _for_each_run(self, action: Callable[[RunInfo], Awaitable[None]]) -> None:
        async for runs in self._pages():
            for outcome in await asyncio.gather(*map(action, runs), return_exceptions=True):
                if isinstance(outcome, Conflict):  # For example, the run's fork has to be deleted first.
                    self._refusal = outcome
                elif outcome and not isinstance(outcome, NotFound):
                    raise outcome

    async def _cancel(self, run: RunInfo) -> None:
        self._found.add(run.id)
        if not run.status.ended:
            await self._handle(run.id).cancel()

    async def _delete(self, run: RunInfo) -> None:
        self._found.add(run.id)
        handle = self._handle(run.id)
        if not run.status.ended:
            await handle.cancel()
            try:
                await handle.wait(_END_SECONDS)
            except TimeoutError as error:
                raise Unavailable(f"the erasure is not complete: {error}. Call it again when it has ended") from None
        with suppress(MissingCopy):  # A run whose copy is lost can still be deleted.
            if self._related.needs_file_ids and (export := await self._store.export(run.id)):
                await self._related.note_files_in(export.encode())
        await ask_leader(self._store, AdminRequest(action="delete", run_id=run.id, scrub_later=True))
        self._deleted += 1
