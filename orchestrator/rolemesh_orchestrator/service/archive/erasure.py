"""This module builds the commands that delete or redact a run's related data, which lies outside the run's own keys.

Related data is a thread's turn and handover reason, memory items, unsent webhook events and invalid messages.
The commands are the functions of lua/lib/erase.lua. Their names are stored, so "announcement" still stands for a
webhook event, and "stray" for an invalid message.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from rolemesh_broker.store.archive.copies import RunCopy
from rolemesh_broker.store.archive.related import RelatedData
from rolemesh_broker.store.archive.rewrite import RewriteCommand
from rolemesh_broker.store.keys import Keys
from rolemesh_broker.store.runs import turn_name
from rolemesh_protocol.errors import InvalidInput
from rolemesh_protocol.jsonvalue import dumps, fingerprint, loads
from rolemesh_protocol.memory import encode_turn
from rolemesh_protocol.redaction.blanking import MARK, Blanker
from rolemesh_protocol.runs import history
from rolemesh_protocol.runs.records import RunStatus

_DELETED_REASON = "the run that gave the reason was deleted"


def delete_related(copy: RunCopy, related: RelatedData) -> Iterator[RewriteCommand]:
    """Delete the related data. A thread that was handed over stays with the person, but loses the reason's text."""
    head = copy.root.head
    if head.thread and (related.turn or head.status is RunStatus.SUCCEEDED):
        yield "turn", head.thread_key, turn_name(head), ""
    if head.thread:
        yield "chat", head.id
    events = map(history.parse, copy.root.history)
    reasons = {head.handover, *(event.reason for event in events if isinstance(event, history.HandedOver))}
    if related.handover is not None and related.handover in reasons:
        yield "handover", head.thread_key, related.handover, _DELETED_REASON
    yield from (("item", item.scope, item.id, item.stored, "", "") for item in related.items)
    yield from (("announcement", each.webhook, each.position, "") for each in related.webhook_events)
    yield from (("stray", letter.id, "") for letter in related.invalid_messages)


def data_in(related: RelatedData) -> list[Any]:
    """Return the users' values in the related data. Release 0.1.0 redacted runs, but left their related data alone."""
    return [
        loads(related.turn)[2:] if related.turn else None,
        [loads(item.stored)[0] for item in related.items],
        [each.body["data"].get("arguments") for each in related.webhook_events],
    ]


def redact_related(keys: Keys, redacted: RunCopy, related: RelatedData, blanker: Blanker) -> Iterator[RewriteCommand]:
    head = redacted.root.head
    if head.thread and head.status is RunStatus.SUCCEEDED:
        # The turn is encoded again, because the stored turn may be cut off in the middle of a value.
        given, answered = (dumps(redacted.root.value(digest)) for digest in (head.input, head.output))
        turn = encode_turn(head.id, head.workflow, given, answered)
        if turn != related.turn and (related.turn or MARK.encode() in turn):
            yield "turn", head.thread_key, turn_name(head), turn
    if related.handover and (reason := blanker.text(related.handover)) != related.handover:
        yield "handover", head.thread_key, related.handover, reason
    # An item's id may hold a value, so the index is rewritten. It keeps each scope, to save a later search.
    index = keys.remembered + head.id
    yield "UNLINK", index
    yield from (("SADD", index, f"{scope} ") for scope in related.memory_scopes)
    for item in related.items:
        text, run_id, role, _, *thread = loads(item.stored)
        blanked = blanker.text(text)
        name = item.id if blanker.text(item.id) == item.id else fingerprint(blanked)[:12]
        yield "SADD", index, f"{item.scope} {name}"
        if (name, blanked) != (item.id, text):
            yield "item", item.scope, item.id, item.stored, name, dumps([blanked, run_id, role, None, *thread])
    for each in related.webhook_events:
        if (body := _redact_webhook_event(each.body, blanker)) != each.body:
            yield "announcement", each.webhook, each.position, dumps(body)
    for letter in related.invalid_messages:
        texts = {"message": blanker.text(letter.message), "envelope": _redact_envelope(letter.envelope, blanker)}
        yield "stray", letter.id, dumps(letter.model_dump() | texts)


def _redact_webhook_event(body: dict[str, Any], blanker: Blanker) -> dict[str, Any]:
    data = dict(body["data"])
    for name in data.keys() & {"question", "message", "arguments"}:
        data[name] = blanker.data(data[name])
    if data.get("error"):
        data["error"] = data["error"] | {"message": blanker.text(data["error"]["message"])}
    return body | {"data": data}


def _redact_envelope(text: str | None, blanker: Blanker) -> str | None:
    """Redact an invalid message. If it is an undelivered webhook event, it stays valid JSON and still names its run."""
    with suppress(InvalidInput):
        match loads(text or ""):
            case {"event": str(), "data": dict()} as body:
                return dumps(_redact_webhook_event(body, blanker)).decode()
    return text and blanker.text(text)
