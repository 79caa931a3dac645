"""Lists in pages. A cursor names a place in time, so what arrives or leaves meanwhile shifts nothing."""

import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Generic, TypeVar

from rolemesh.client.inspection.events import EventReader
from rolemesh.client.views import RunInfo
from rolemesh_broker.store.client.store import ClientStore, IndexPosition
from rolemesh_protocol import ids
from rolemesh_protocol.errors import InvalidInput
from rolemesh_protocol.messages.waits import Approval
from rolemesh_protocol.runs.records import DeadLetter, RunStatus

T = TypeVar("T")

MAX_PAGE = 1000
CURSOR = r"^([0-9]{1,12}(?:\.[0-9]{1,20})?)-((?:[0-9a-f]{2})+)$"


@dataclass(frozen=True)
class Page(Generic[T]):
    items: list[T]
    next: str | None
    """The cursor of the following page. Under a filter, a page may be short or empty and still have one."""


def _place(cursor: str | None, limit: int, *filters: str | None) -> IndexPosition | None:
    if not 0 < limit <= MAX_PAGE:
        raise InvalidInput(f"a page holds 1 to {MAX_PAGE} entries")
    if not all(text.isprintable() for text in filters if text):
        raise InvalidInput("a filter must be printable text")
    if not cursor:
        return None
    if not (parts := re.fullmatch(CURSOR, cursor)):
        raise InvalidInput(f"{cursor!r:.40} is not a cursor. Give the `next` of the page before")
    return parts[1], bytes.fromhex(parts[2])


def _page(items: list[T], place: IndexPosition | None) -> Page[T]:
    return Page(items, f"{Decimal(place[0]):f}-{place[1].hex()}" if place else None)


class Pager:
    """Each list is newest first."""

    def __init__(self, desk: ClientStore) -> None:
        self._desk = desk

    async def ping(self) -> None:
        """Raises if the store does not answer."""
        await self._desk.heads([""])

    def feed(self, run_id: str) -> EventReader:
        return EventReader(self._desk, run_id)

    async def runs(
        self,
        *,
        status: str | None = None,
        workflow: str | None = None,
        thread: str | None = None,
        search: str | None = None,
        limit: int = 50,
        cursor: str | None = None,
    ) -> Page[RunInfo]:
        """Without their outputs. `search` is any part of an id."""
        if status and status not in set(RunStatus):
            raise InvalidInput(f"{status!r:.40} is not a status. Use one of: {', '.join(RunStatus)}")
        after = _place(cursor, limit, workflow, thread, search)
        fields = {name: value for name, value in (("workflow", workflow), ("thread", thread)) if value}
        heads, place = await self._desk.page_of_runs(status, fields, search or "", after, limit)
        return _page([RunInfo.of(head) for head in heads if not status or head.status == status], place)

    async def approvals(self, *, run: str | None = None, limit: int = 50, cursor: str | None = None) -> Page[Approval]:
        found, place = await self._desk.page_of_approvals(run or "", _place(cursor, limit, run), limit)
        pending = (each for each in found if each.status == "pending")
        return _page([each for each in pending if not run or run in (each.run_id, ids.root_of(each.run_id))], place)

    async def dead_letters(
        self, *, role: str | None = None, code: str | None = None, limit: int = 50, cursor: str | None = None
    ) -> Page[DeadLetter]:
        letters, place = await self._desk.page_of_letters(role, _place(cursor, limit, role), limit)
        return _page([letter for letter in letters if not code or letter.code == code], place)
