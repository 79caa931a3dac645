"""A running attempt uses this module for its journal, and for the limits and budgets of its calls."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from rolemesh_broker.store.connection import AsyncConnection
from rolemesh_broker.store.history.access import History
from rolemesh_broker.store.keys import HEAD, VALUE
from rolemesh_broker.store.limits import encode_call_needs
from rolemesh_broker.store.runs import as_hash
from rolemesh_broker.store.usage import decode_spent_cap, encode_payer
from rolemesh_protocol import ids, jsonvalue
from rolemesh_protocol.errors import Unavailable
from rolemesh_protocol.files.store import FileStore
from rolemesh_protocol.memory import MemoryStore
from rolemesh_protocol.messages.envelope import Envelope
from rolemesh_protocol.messages.waits import Settlement
from rolemesh_protocol.packing import Packer, is_packed, unpack
from rolemesh_protocol.runs.calls import (
    UNKNOWN_TURN,
    EntriesLost,
    JournalEntry,
    LeaseLost,
    Place,
    Receipt,
    Refusal,
    Reservation,
    unanswered_key,
)
from rolemesh_protocol.runs.records import RoleContract, RunHead

_LONGEST_HOLD = 86400


async def _retry_until_available(call: Callable[[], Awaitable[Any]]) -> Any:
    """Retry through an outage of Redis. The attempt's timeout ends the wait."""
    while True:
        try:
            return await call()
        except Unavailable:
            await asyncio.sleep(0.2)


def _encode_receipt(receipt: Receipt) -> bytes:
    quota = receipt.quota
    fields = {
        "usage": receipt.usage and receipt.usage.model_dump(exclude_none=True),
        "estimated": receipt.estimated,
        "seconds": receipt.seconds,
        "call": receipt.call,
        "cached_tokens": quota.cached_tokens,
        "refused": quota.refused,
        "counted": quota.counted,
        "readings": {measure: _without_none(each._asdict()) for measure, each in quota.readings.items()},
    }
    return jsonvalue.dumps(_without_none(fields))


def _without_none(fields: dict[str, Any]) -> dict[str, Any]:
    """Lua decodes JSON's null as a value that is true."""
    return {name: value for name, value in fields.items() if value is not None}


def _note_turn(place: Place, turn: list[bytes]) -> None:
    """Turns are kept only once a tenant's call was refused. Until then, such a call must get to ask."""
    place.turn = float(turn[0]) if turn else UNKNOWN_TURN if place.tenant else 0


class RedisAttemptStore:
    """This class implements the AttemptStore protocol on Redis, for one attempt."""

    strict = False

    def __init__(
        self, connection: AsyncConnection, worker: str, request: Envelope, history: History | None = None
    ) -> None:
        """`history` is shared by a worker's attempts, so that they share one subscription."""
        self._history = history
        self._connection = connection
        self._worker = worker
        self._request = request
        self.offer = request.msg_id
        """The offer whose lease the writes need. A warm handler goes on under a later one."""
        self._journal = request.idempotency_key or request.task_id
        self._last_stored = 0
        """The highest entry that this attempt has read from its journal or written to it."""

    async def _call(self, script: str, *args: Any) -> Any:
        return await _retry_until_available(lambda: self._connection.call(script, *args))

    async def _read(self, *command: Any) -> Any:
        return (await _retry_until_available(lambda: self._connection.read(command)))[0]

    @property
    def memory(self) -> MemoryStore:
        from rolemesh_broker.store.worker.memory import RedisMemoryStore  # Only a role with memory loads this.

        return RedisMemoryStore(
            self._connection.keys, self._call, self._read, lambda: (self._worker, self.offer), self._request
        )

    @property
    def files(self) -> FileStore:
        from rolemesh_broker.store.files.transfer import DatabaseFileStore  # Only a role that uses files loads this.

        assert self._history
        return DatabaseFileStore(self._history, self._request.tenant, self._request.thread, outlasts_outages=True)

    async def journal(self, key: str | None = None) -> list[JournalEntry]:
        (words,) = await self._call("read_hashes", self._connection.keys.journal + (key or self._journal))
        entries = JournalEntry.decode_all(as_hash(words))
        if entries and not key:
            self._last_stored = entries[-1].number
        return entries

    async def write(self, entries: Sequence[tuple[int, bytes]], receipt: Receipt | None = None) -> None:
        settled = (receipt.id, _encode_receipt(receipt)) if receipt else ("", b"")
        journal, root_run, *words = self.write_words(entries)
        named = (self._worker, self.offer, journal, root_run, *settled, self._last_stored)
        if not (reply := await self._call("worker/write_journal", *named, *words)):
            raise LeaseLost
        if reply == b"lost":
            self._last_stored = 0
            raise EntriesLost
        self._last_stored = max([self._last_stored, *(number for number, _ in entries)])

    async def write_unanswered(self, entry: JournalEntry) -> None:
        journal, root_run, *words = self.write_words([(entry.number, entry.encode())])
        place = (unanswered_key(journal), root_run)
        if not await self._call("worker/write_journal", self._worker, self.offer, *place, "", b"", 0, *words):
            raise LeaseLost

    def write_words(self, entries: Sequence[tuple[int, bytes]]) -> list[Any]:
        """Return what a script needs to write these entries. See lua/lib/journal.lua."""
        packer = Packer()
        words = [word for number, data in entries for word in (number, packer.pack_entry(data))]
        pieces = (word for piece in packer.pieces.items() for word in piece)
        return [self._journal, ids.root_of(self._request.run_id), len(packer.pieces), *pieces, *words]

    async def settlements(self, numbers: Sequence[int]) -> dict[int, Settlement]:
        """Return how the waits of these entries ended, for those that have."""
        key = self._connection.keys.journal + self._journal
        stored = zip(numbers, await self._read("HMGET", key, *(f"s:{number}" for number in numbers)), strict=True)
        found = {}
        for number, data in stored:
            if data and is_packed(data):
                data = unpack(await self._call("read_field", key, f"s:{number}") or b"")
            if data:
                found[number] = Settlement.model_validate(jsonvalue.loads(data))
        return found

    async def reserve(self, reservation: Reservation) -> Refusal | None:
        request = self._request
        call: dict[str, Any] = {"needs": encode_call_needs(reservation)}
        if reservation.model:
            call |= {
                "model": reservation.model,
                "task": request.task_id,
                "run": ids.root_of(request.run_id),
                "usage": reservation.usage.model_dump(exclude_none=True),
                "budgets": [budget.model_dump(exclude_none=True) for budget in reservation.budgets],
                "payer": encode_payer(request.tenant, request.workflow, request.receiver, reservation.model),
                "may_shrink": reservation.may_shrink,
            }
        place = reservation.place
        caller = {"arrived": round(reservation.arrived_at * 1000), "priority": place.priority, "tenant": place.tenant}
        args = (
            self._worker,
            self.offer,
            reservation.id,
            jsonvalue.dumps(call),
            jsonvalue.dumps(_without_none(caller)),
        )
        match await self._call("worker/reserve_call", *args):
            case [b"granted", *turn]:
                _note_turn(place, turn)
                return None
            case [b"spent", scope, unit, spent]:
                return Refusal("spent", 0, scope.decode(), unit.decode(), float(spent))
            case [b"reserved" | b"capped" | b"unpriced" as reason, *cap]:
                return Refusal(reason.decode(), cap=decode_spent_cap(cap))
            case [b"budget"]:
                return Refusal("budget")
            case [b"limit", milliseconds, bucket, cap, *turn]:
                _note_turn(place, turn)
                return Refusal("limit", milliseconds / 1000, bucket.decode(), cap.decode())
            case [b"held" | b"quota" as reason, milliseconds, *turn]:
                _note_turn(place, turn)
                return Refusal(reason.decode(), milliseconds / 1000)
            case _:
                raise LeaseLost

    async def hold_back(self, model: str, seconds: float | None) -> int:
        wait = "" if seconds is None else round(min(seconds, _LONGEST_HOLD) * 1000)
        return int(await self._call("worker/hold_model", model, wait))

    async def has_run_ended(self) -> bool:
        head = await self._read("HGET", self._connection.keys.run + self._request.run_id, HEAD)
        return not head or RunHead.model_validate_json(head).status.ended

    async def value(self, digest: str) -> Any:
        key = self._connection.keys.run + self._request.run_id
        return jsonvalue.loads(unpack(await self._call("read_field", key, VALUE + digest)))

    async def contract(self, role: str) -> RoleContract | None:
        stored = await self._read("HGET", self._connection.keys.contracts, role)
        return RoleContract.model_validate_json(stored) if stored else None
