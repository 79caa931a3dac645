"""Find what an ended run has left outside its own keys: in its thread, in memory, and among waiting messages."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rolemesh_broker.store.archive.copies import RunCopy
from rolemesh_broker.store.archive.reader import BoundedReader
from rolemesh_protocol import ids, jsonvalue
from rolemesh_protocol.runs.records import DeadLetter, RunHead

_PAGE = 100
_CLOCK_SLACK = 60
"""Seconds by which a message about a run may seem older than the run."""


@dataclass(frozen=True, slots=True)
class MemoryItem:
    shelf: str
    id: str
    stored: bytes
    """The JSON of its text, run, role and embedding model."""


@dataclass(frozen=True, slots=True)
class PendingAnnouncement:
    webhook: str
    position: str
    body: dict[str, Any]


@dataclass(frozen=True, slots=True)
class RelatedData:
    turn: bytes | None
    """None also if it is so old that only summaries cover it."""
    handover: str | None
    """Why its thread is with a person, whichever run gave that reason."""
    memory_collections: list[str]
    """Those that it has written to."""
    items: list[MemoryItem]
    announcements: list[PendingAnnouncement]
    invalid_messages: list[DeadLetter]


def turn_name(head: RunHead) -> str:
    """As `Commit.add_turn` names it."""
    return f"{head.id} {head.submitted_at}"


def find_related_data(reader: BoundedReader, copy: RunCopy) -> RelatedData:
    head, keys = copy.root.head, reader.keys
    turn = handover = None
    if head.thread:
        if number := reader.read("HGET", keys.turns + head.thread, f"n:{turn_name(head)}"):
            turn = reader.read("HGET", keys.turns + head.thread, b"t:" + number)
        handover = reader.read("GET", keys.handover + head.thread)
    indexed: dict[str, set[str]] = {}
    for member in reader.members(keys.remembered + head.id):
        shelf, _, name = member.partition(" ")
        indexed.setdefault(shelf, set()).add(name)
    items = list(_items(reader, head.id, _with_journalled(reader, copy, indexed)))
    return RelatedData(
        turn,
        handover and handover.decode(),
        sorted({*indexed, *(item.shelf for item in items)}),
        items,
        list(_announcements(reader, head)),
        list(_strays(reader, head)),
    )


def _items(reader: BoundedReader, run_id: str, written: dict[str, set[str]]) -> Iterator[MemoryItem]:
    """Those that no other run has written since."""
    for shelf in written:
        names = sorted(written[shelf])
        for start in range(0, len(names), _PAGE):
            page = names[start : start + _PAGE]
            found = reader.read("HMGET", reader.keys.memories + shelf, *(f"i:{name}" for name in page))
            for name, stored in zip(page, found, strict=True):
                if stored and ids.root_of(jsonvalue.loads(stored)[1]) == run_id:
                    yield MemoryItem(shelf, name, stored)


def _with_journalled(reader: BoundedReader, copy: RunCopy, indexed: dict[str, set[str]]) -> dict[str, set[str]]:
    """The ids that the run may have written, by shelf.

    Release 0.1.0 kept no index of them. Its journals name the namespace and the id, but not the scope.
    """
    keys, written = reader.keys, dict(indexed)
    journalled: dict[str, set[str]] = {}
    for entry in (entry for entries in copy.journals.values() for entry in entries):
        verb, _, namespace = entry.name.partition(" ")
        if entry.kind == "checkpoint" and entry.acts and verb == "remember" and isinstance(entry.request, dict):
            journalled.setdefault(namespace, set()).add(entry.request.get("id", ""))
    for namespace, names in journalled.items():
        memory_collections = [shelf for shelf in written if shelf.partition(":")[0] == namespace]
        for key in memory_collections or reader.matching(f"{keys.memories}{namespace}:*"):
            shelf = key.removeprefix(keys.memories)
            written[shelf] = written.get(shelf, set()) | names
    return written


def _announcements(reader: BoundedReader, head: RunHead) -> Iterator[PendingAnnouncement]:
    for webhook in reader.members(reader.keys.webhooks):
        position = f"{max(0, int(head.submitted_at - _CLOCK_SLACK)) * 1000}-0"
        while page := reader.read("XRANGE", reader.keys.outbox + webhook, f"({position}", "+", "COUNT", _PAGE):
            for found, fields in page:
                position, body = found.decode(), jsonvalue.loads(fields[b"body"])
                if _announces(body, head.id):
                    yield PendingAnnouncement(webhook, position, body)


def _announces(body: dict[str, Any], run_id: str) -> bool:
    about = body["data"].get("id" if body["event"] == "run_ended" else "run_id")
    return ids.root_of(about or "") == run_id


def _strays(reader: BoundedReader, head: RunHead) -> Iterator[DeadLetter]:
    """Those that name the run. Their text may be cut short or malformed, so it is searched and not parsed."""
    run = re.escape(jsonvalue.dumps(head.id).decode()[1:-1]) + r"(?:~\d+)*"
    in_envelope = re.compile(rf'"(?:run_id|child)": ?"{run}"|"(?:offer|msg_id)": ?"{run}\.\d+\.\d+"')
    in_message = re.compile(rf"\bof run {re.escape(head.id)}(?:~\d+)* (?:did not start|have set off) ")
    names = reader.read("ZRANGEBYSCORE", reader.keys.invalid_message_index, head.submitted_at - _CLOCK_SLACK, "+inf")
    for start in range(0, len(names), _PAGE):
        for stored in filter(None, reader.read("HMGET", reader.keys.letters, *names[start : start + _PAGE])):
            letter = DeadLetter.model_validate(jsonvalue.loads(stored))
            if letter.id.startswith("webhook-"):
                if _announces(jsonvalue.loads(letter.envelope), head.id):
                    yield letter
            elif in_envelope.search(letter.envelope or "") or in_message.search(letter.message):
                yield letter
