"""This module finds an ended run's data outside its own keys: in its thread, memory, outboxes and dead letters."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rolemesh_broker.store.archive.copies import RunCopy
from rolemesh_broker.store.archive.reader import BoundedReader
from rolemesh_broker.store.runs import turn_name
from rolemesh_protocol import ids, jsonvalue
from rolemesh_protocol.runs.records import DeadLetter, RunHead

_PAGE = 100
_CLOCK_SLACK = 60
"""A message about a run may appear to be this many seconds older than the run."""


@dataclass(frozen=True, slots=True)
class MemoryItem:
    """A MemoryItem is an item of long-term memory that the run wrote."""

    scope: str
    id: str
    stored: bytes
    """The JSON of its text, run, role and embedding model."""


@dataclass(frozen=True, slots=True)
class PendingWebhookEvent:
    """A PendingWebhookEvent is an event about the run that waits in a webhook's outbox."""

    webhook: str
    position: str
    body: dict[str, Any]


@dataclass(frozen=True, slots=True)
class RelatedData:
    """RelatedData holds everything outside a run's own keys that must be deleted or redacted with the run."""

    turn: bytes | None
    """The run's turn in its thread. It is None if there is none, or if only summaries still cover it."""
    handover: str | None
    """The reason why the thread was handed over to a person. Another run may have given that reason."""
    memory_scopes: list[str]
    """The names of the memory scopes that the run has written to."""
    items: list[MemoryItem]
    webhook_events: list[PendingWebhookEvent]
    invalid_messages: list[DeadLetter]


def find_related_data(reader: BoundedReader, copy: RunCopy) -> RelatedData:
    head = copy.root.head
    keys = reader.keys
    turn = handover = None
    if head.thread:
        if number := reader.read("HGET", keys.turns + head.thread_key, f"n:{turn_name(head)}"):
            turn = reader.read("HGET", keys.turns + head.thread_key, b"t:" + number)
        handover = reader.read("GET", keys.handover + head.thread_key)
    indexed: dict[str, set[str]] = {}
    for member in {*reader.members(keys.remembered + head.id), *copy.remembered}:
        scope, _, name = member.partition(" ")
        indexed.setdefault(scope, set()).add(name)
    items = list(_items(reader, head.id, _with_journalled(reader, copy, indexed)))
    return RelatedData(
        turn,
        handover and handover.decode(),
        sorted({*indexed, *(item.scope for item in items)}),
        items,
        list(_webhook_events(reader, head)),
        list(_invalid_messages(reader, head)),
    )


def _items(reader: BoundedReader, run_id: str, written: dict[str, set[str]]) -> Iterator[MemoryItem]:
    """Yield the memory items that the run wrote, and that no other run has overwritten."""
    for scope in written:
        names = sorted(written[scope])
        for start in range(0, len(names), _PAGE):
            page = names[start : start + _PAGE]
            found = reader.read("HMGET", reader.keys.memories + scope, *(f"i:{name}" for name in page))
            for name, stored in zip(page, found, strict=True):
                if stored and ids.root_of(jsonvalue.loads(stored)[1]) == run_id:
                    yield MemoryItem(scope, name, stored)


def _with_journalled(reader: BoundedReader, copy: RunCopy, indexed: dict[str, set[str]]) -> dict[str, set[str]]:
    """Return the ids of the memory items that the run may have written, by memory scope.

    Release 0.1.0 kept no index of them. Its journals name the namespace and the id, but not the rest of the scope.
    """
    keys = reader.keys
    written = dict(indexed)
    journalled: dict[str, set[str]] = {}
    for entry in (entry for entries in copy.journals.values() for entry in entries):
        verb, _, namespace = entry.name.partition(" ")
        if entry.kind == "checkpoint" and entry.acts and verb == "remember" and isinstance(entry.request, dict):
            journalled.setdefault(namespace, set()).add(entry.request.get("id", ""))
    for namespace, names in journalled.items():
        scopes = [scope for scope in written if scope.partition(":")[0] == namespace]
        for key in scopes or reader.matching(f"{keys.memories}{namespace}:*"):
            scope = key.removeprefix(keys.memories)
            written[scope] = written.get(scope, set()) | names
    return written


def _webhook_events(reader: BoundedReader, head: RunHead) -> Iterator[PendingWebhookEvent]:
    for webhook in reader.members(reader.keys.webhooks):
        position = f"{max(0, int(head.submitted_at - _CLOCK_SLACK)) * 1000}-0"
        while page := reader.read("XRANGE", reader.keys.outbox + webhook, f"({position}", "+", "COUNT", _PAGE):
            for found, fields in page:
                position = found.decode()
                body = jsonvalue.loads(fields[b"body"])
                if _is_about(body, head.id):
                    yield PendingWebhookEvent(webhook, position, body)


def _is_about(body: dict[str, Any], run_id: str) -> bool:
    about = body["data"].get("id" if body["event"] == "run_ended" else "run_id")
    return ids.root_of(about or "") == run_id


def _invalid_messages(reader: BoundedReader, head: RunHead) -> Iterator[DeadLetter]:
    """Yield the invalid messages that name the run. Their text may be malformed, so it is searched and not parsed."""
    run = re.escape(jsonvalue.dumps(head.id).decode()[1:-1]) + r"(?:~\d+)*"
    in_envelope = re.compile(rf'"(?:run_id|child)": ?"{run}"|"(?:offer|msg_id)": ?"{run}\.\d+\.\d+"')
    # These are the words with which triggers.py and commit.lua say that a triggered run did not start.
    in_message = re.compile(rf"\bof run {re.escape(head.id)}(?:~\d+)* (?:did not start|have set off) ")
    names = reader.read("ZRANGEBYSCORE", reader.keys.invalid_message_index, head.submitted_at - _CLOCK_SLACK, "+inf")
    for start in range(0, len(names), _PAGE):
        for stored in filter(None, reader.read("HMGET", reader.keys.dead_letters, *names[start : start + _PAGE])):
            letter = DeadLetter.model_validate(jsonvalue.loads(stored))
            if letter.id.startswith("webhook-"):
                if _is_about(jsonvalue.loads(letter.envelope), head.id):
                    yield letter
            elif in_envelope.search(letter.envelope or "") or in_message.search(letter.message):
                yield letter
