"""This module lets a client use the runs that have moved to the history database as if they were still in Redis.

A run can move or return between any two reads. So each method reads Redis first, then the run's copy if it has a
marker, and then Redis again if it has none.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from rolemesh_broker.database import archive
from rolemesh_broker.database.moved_runs import ReadCopy, ReadHeads
from rolemesh_broker.database.operation import DatabaseUnavailable
from rolemesh_broker.store.archive.copies import (
    AdminRequest,
    RunCopy,
    decode_copy,
    is_short_form,
    redriven_from,
)
from rolemesh_broker.store.client.exposed import ExposedStore
from rolemesh_broker.store.client.store import ClientStore
from rolemesh_broker.store.exports import ExportBuilder
from rolemesh_broker.store.history.access import TIMEOUT_SECONDS
from rolemesh_broker.store.history.markers import Marker
from rolemesh_protocol import ids, jsonvalue
from rolemesh_protocol.bounds import MIB
from rolemesh_protocol.errors import NotFound, Unavailable
from rolemesh_protocol.inbox.events import ControlRequest, ControlResponse, Decide, Discard, Resume
from rolemesh_protocol.messages.waits import Approval
from rolemesh_protocol.redaction.exports import refuse_if_redacted
from rolemesh_protocol.runs.calls import JournalEntry
from rolemesh_protocol.runs.export import Export, RunExport
from rolemesh_protocol.runs.records import DeadLetter, RunHead

T = TypeVar("T")

_CACHE_BYTES = 32 * MIB
_MIN_CACHED_COPIES = 4
_MAX_CACHED_COPIES = 256
_COPIES_AT_ONCE = 8
_SECONDS_PER_MIB = 0.25
_HOLD_SECONDS = 120
_RUNS_PER_DISCARD = 20
"""Discarding a dead letter brings its run back into Redis, so only this many runs are handled together."""


def _deep_copy(value: Any) -> Any:
    """Copy a cached JSON value, because callers change the values that they get."""
    return jsonvalue.loads(jsonvalue.dumps(value))


class ArchiveClientStore(ClientStore):
    """This ClientStore falls back to the history database, or to the file in which format 1 archived a run."""

    def __init__(self, url: str, mesh: str, database_url: str | None) -> None:
        super().__init__(url, mesh, database_url)
        self.exposed = ExposedStore(self._connection)
        self._copies: OrderedDict[tuple[str, Marker | str], tuple[RunCopy, int]] = OrderedDict()
        """The recently read copies and their sizes, by run and location. The least recently used comes first."""

    async def _location(self, root_id: str) -> Marker | str | None:
        """Return the run's marker, or the address of its file, or None if it has neither."""
        address, marker = await self._read(*self._location_commands(root_id))
        return Marker.decode(marker) if marker else (address or b"").decode() or None

    async def _read_copy(self, root_id: str, location: Marker | str) -> tuple[RunCopy, int]:
        data: bytes | None
        if isinstance(location, str):
            data = await asyncio.to_thread(archive.read, location)
        else:
            timeout = TIMEOUT_SECONDS + _SECONDS_PER_MIB * location.mebibytes
            data = await self.history_database.call(ReadCopy(run_id=root_id), timeout)
        size = len(data or b"")
        decode = partial(decode_copy, root_id, data)
        return await asyncio.to_thread(decode) if size > MIB else decode(), size

    async def _copy(self, run_id: str) -> RunCopy | None:
        root_id = ids.root_of(run_id)
        if (location := await self._location(root_id)) is None:
            return None
        copies = self._copies
        key = root_id, location
        try:
            found = copies.get(key) or await self._read_copy(root_id, location)
        except DatabaseUnavailable:
            if await self._location(root_id) != location:  # The run was restored, redacted or deleted meanwhile.
                return await self._copy(run_id)
            raise
        copies[key] = found
        copies.move_to_end(key)
        while len(copies) > _MAX_CACHED_COPIES or (
            len(copies) > _MIN_CACHED_COPIES and sum(size for _, size in copies.values()) > _CACHE_BYTES
        ):
            copies.popitem(last=False)
        return found[0]

    async def _from_copies(self, run_ids: Iterable[str], take: Callable[[str, RunCopy], T]) -> dict[str, T]:
        """Return what `take` finds in the copy of each of these runs that has one."""
        found: dict[str, T] = {}
        for chunk in _chunks(list(dict.fromkeys(run_ids)), _COPIES_AT_ONCE):
            copies = zip(chunk, await asyncio.gather(*map(self._copy, chunk)), strict=True)
            found |= {run_id: take(run_id, copy) for run_id, copy in copies if copy}
        return found

    async def _archived(self, run_id: str) -> RunExport | None:
        copy = await self._copy(run_id)
        return copy.runs.get(run_id) if copy else None

    async def _live_or_archived(
        self, run_id: str, live: Callable[[], Awaitable[T]], archived: Callable[[RunExport], T]
    ) -> T:
        if found := await live():
            return found
        run = await self._archived(run_id)
        return archived(run) if run else await live()  # The run may have just been restored.

    async def heads(self, run_ids: Sequence[str]) -> list[RunHead | None]:
        heads = dict(zip(run_ids, await super().heads(run_ids), strict=True))
        if missing := [run_id for run_id, head in heads.items() if head is None]:
            are_moved = await self.are_moved([ids.root_of(run_id) for run_id in missing])
            if moved := [run_id for run_id, is_moved in zip(missing, are_moved, strict=True) if is_moved]:
                heads.update(zip(moved, await self.history_database.call(ReadHeads(run_ids=moved)), strict=True))
        for run_id in (run_id for run_id in missing if heads[run_id] is None):
            run = await self._archived(run_id)
            heads[run_id] = run.head.model_copy() if run else (await super().heads([run_id]))[0]
        return [heads[run_id] for run_id in run_ids]

    async def values(self, wanted: Sequence[tuple[str, str | None]]) -> list[Any]:
        with suppress(NotFound):
            return await super().values(wanted)
        digests: dict[str, list[str]] = {}
        for run_id, digest in wanted:
            if digest:
                digests.setdefault(run_id, []).append(digest)

        def take(run_id: str, copy: RunCopy) -> dict[str | None, Any]:
            values = copy.runs[run_id].values if run_id in copy.runs else {}
            return {digest: values[digest] for digest in digests[run_id] if digest in values}

        moved = await self._from_copies(digests, take)
        others = [(run_id, digest) for run_id, digest in wanted if digest not in moved.get(run_id, ())]
        try:
            live = iter(await super().values(others))
        except NotFound:
            if any(await self.are_moved([ids.root_of(run_id) for run_id in digests.keys() - moved.keys()])):
                return await self.values(wanted)  # One more of the runs has just moved.
            raise
        return [
            _deep_copy(moved[run][digest]) if digest in moved.get(run, ()) else next(live) for run, digest in wanted
        ]

    async def nodes(self, run_id: str) -> dict[str, bytes]:
        live = await super().nodes(run_id)
        # The scan is incomplete if the run moved during it, so the run's copy is always looked for.
        if run := await self._archived(run_id):
            return {path: jsonvalue.dumps(node) for path, node in run.nodes.items()}
        return live or await super().nodes(run_id)

    async def node(self, run_id: str, path: str) -> bytes | None:
        live = partial(super().node, run_id, path)
        return await self._live_or_archived(
            run_id, live, lambda r: jsonvalue.dumps(r.nodes[path]) if path in r.nodes else None
        )

    async def history(self, run_id: str, start: int) -> list[dict[str, Any]]:
        return await self._live_or_archived(
            run_id, partial(super().history, run_id, start), lambda r: _deep_copy(r.history[start:])
        )

    async def _read_run(self, run_id: str) -> RunExport | None:
        live = await super()._read_run(run_id)
        if live and live.values and live.history:
            return live
        run = await self._archived(run_id)
        return run.model_copy(deep=True) if run else await super()._read_run(run_id)

    async def export(self, run_id: str) -> Export | None:
        if (copy := await self._copy(run_id)) is None:
            live = await super().export(run_id)
            if (copy := await self._copy(run_id)) is None:  # An export is incomplete if the run moved during it.
                return live
        builder = ExportBuilder(self._mesh, run_id)
        while builder.pending:
            builder.add([copy.runs.get(each) for each in builder.pending])
        if run_id not in builder.runs:
            return None
        journals = {key: copy.journals[key] for key in builder.journal_keys() if copy.journals.get(key)}
        definition = await self.definition(builder.runs[run_id].head.definition or "")
        return builder.build(journals, definition).model_copy(deep=True)

    async def journal(self, run_id: str, key: str) -> list[JournalEntry]:
        if live := await super().journal(run_id, key):
            return live
        if copy := await self._copy(run_id):
            return [entry.model_copy(deep=True) for entry in copy.journals.get(key, ())]
        return await super().journal(run_id, key)

    async def letters(self, letter_ids: Sequence[str]) -> list[DeadLetter]:
        letters = {letter.id: letter for letter in await super().letters(letter_ids)}
        short = {letter.id: ids.root_of(letter.run_id or "") for letter in letters.values() if is_short_form(letter)}
        for whole in (await self._from_copies(short.values(), lambda _, copy: copy.letters)).values():
            letters |= {letter.id: letter.model_copy(deep=True) for letter in whole if letter.id in short}
        if restored := [letter_id for letter_id in short if is_short_form(letters[letter_id])]:
            letters |= {letter.id: letter for letter in await super().letters(restored)}
        return list(letters.values())

    async def approvals(self, approval_ids: Sequence[str]) -> list[Approval]:
        found = {approval.id: approval for approval in await super().approvals(approval_ids)}
        for missing in set(approval_ids) - found.keys():
            if run := await self._archived(ids.run_of(missing)):
                found |= {approval.id: approval for approval in run.approvals}
        return [found[each] for each in approval_ids if each in found]

    async def redacted_fields(self) -> list[str]:
        """Return the fields that the leader's mesh.yaml redacts."""
        fields: list[str] = jsonvalue.loads((await self._read(("GET", self._keys.redact)))[0] or b"[]")
        return fields

    async def request(self, event: ControlRequest) -> ControlResponse | None:
        """Bring the runs that the request is about back into Redis first, because the leader works only there."""
        if isinstance(event, Resume):
            return await self._request_in_redis(event, await self._with_originals(ids.root_of(event.run_id)))
        if isinstance(event, Decide):
            root_id = ids.root_of(ids.run_of(event.approval))
            (head,) = await super().heads([root_id])
            return await self._request_in_redis(event, [] if head and not head.status.ended else [root_id])
        if isinstance(event, Discard):
            return await self._discard(event)
        return await super().request(event)

    async def _with_originals(self, root_id: str) -> list[str]:
        """Return the runs that redrives have forked this run from, the earliest first, and then the run itself."""
        chain = [root_id]
        (head,) = await self.heads(chain)
        while head and head.status.ended and (original := redriven_from(head)):
            (head,) = await self.heads([original])
            if head:
                refuse_if_redacted(head)
                chain.insert(0, original)
        return chain

    async def _discard(self, event: Discard) -> ControlResponse | None:
        by_run: dict[str, list[str]] = {}
        for letter in await super().letters(event.letters):
            by_run.setdefault(ids.root_of(letter.run_id or ""), []).append(letter.id)
        response: ControlResponse | None = ControlResponse()
        for chunk in _chunks(list(by_run), _RUNS_PER_DISCARD):
            part = Discard(request_id=ids.new_id(), letters=tuple(each for run_id in chunk for each in by_run[run_id]))
            response = await self._request_in_redis(part, list(filter(None, chunk)))
            if response is None or response.error:
                break
        return response

    async def _request_in_redis(self, event: ControlRequest, root_ids: Sequence[str]) -> ControlResponse | None:
        """Restore those of the runs that have moved, and keep them all in Redis until the leader has answered."""
        try:
            for root_id in root_ids:
                if await self._call("client/hold_run", root_id, _HOLD_SECONDS):
                    restore = AdminRequest(request_id=ids.new_id(), action="restore", run_id=root_id)
                    response = await self.admin_request(restore)
                    if response is None or response.error:
                        return response
            return await super().request(event)
        finally:
            with suppress(Unavailable):
                await self._read(*(("DEL", self._keys.held + root_id) for root_id in root_ids))

    async def admin_request(self, request: AdminRequest) -> ControlResponse | None:
        """Send the request and return the leader's response. With no leader, store nothing and return None."""
        if not await self._call("client/admin_request", jsonvalue.dumps(request.model_dump())):
            return None
        return await self._wait_for_response(request.request_id, "The request stays stored until one does")


def _chunks(items: list[str], size: int) -> Iterator[list[str]]:
    return (items[start : start + size] for start in range(0, len(items), size))
