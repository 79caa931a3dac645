"""The commands for lua/erase.lua that delete or redact what a run has left outside its own keys."""

from collections.abc import Iterator
from typing import Any

from rolemesh_broker.store.archive.copies import RunCopy
from rolemesh_broker.store.archive.related import RelatedData, turn_name
from rolemesh_broker.store.archive.rewrite import RewriteCommand
from rolemesh_broker.store.keys import Keys
from rolemesh_protocol.errors import InvalidInput
from rolemesh_protocol.jsonvalue import dumps, fingerprint, loads
from rolemesh_protocol.memory import encode_turn
from rolemesh_protocol.redaction.blanking import MARK, Blanker
from rolemesh_protocol.runs.records import RunStatus

_DELETED_REASON = "the run that gave the reason was deleted"


def delete_remnants(copy: RunCopy, remnants: RelatedData) -> Iterator[RewriteCommand]:
    """A thread that is with a person stays so."""
    head = copy.root.head
    if head.thread and (remnants.turn or head.status is RunStatus.SUCCEEDED):
        yield "turn", head.thread, turn_name(head), ""
    reasons = {head.handover, *(event["reason"] for event in copy.root.history if event["type"] == "handed_over")}
    if remnants.handover is not None and remnants.handover in reasons:
        yield "handover", head.thread, remnants.handover, _DELETED_REASON
    yield from (("item", item.shelf, item.id, item.stored, "", "") for item in remnants.items)
    yield from (("announcement", each.webhook, each.position, "") for each in remnants.announcements)
    yield from (("stray", letter.id, "") for letter in remnants.invalid_messages)


def data_in(remnants: RelatedData) -> list[Any]:
    """Where to look for a field besides the run. Release 0.1.0 redacted runs and left their remnants as they were."""
    return [
        loads(remnants.turn)[2:] if remnants.turn else None,
        [loads(item.stored)[0] for item in remnants.items],
        [each.body["data"].get("arguments") for each in remnants.announcements],
    ]


def redact_remnants(keys: Keys, redacted: RunCopy, remnants: RelatedData, blanker: Blanker) -> Iterator[RewriteCommand]:
    head = redacted.root.head
    if head.thread and head.status is RunStatus.SUCCEEDED:
        # It is made anew, because the stored turn may be cut off in the middle of a value.
        given, answered = (dumps(redacted.root.value(digest)) for digest in (head.input, head.output))
        turn = encode_turn(head.id, head.workflow, given, answered)
        if turn != remnants.turn and (remnants.turn or MARK.encode() in turn):
            yield "turn", head.thread, turn_name(head), turn
    if remnants.handover and (reason := blanker.text(remnants.handover)) != remnants.handover:
        yield "handover", head.thread, remnants.handover, reason
    # An id may hold a value, so the index is written anew. It keeps each shelf, which saves searching for it.
    index = keys.remembered + head.id
    yield "UNLINK", index
    yield from (("SADD", index, f"{shelf} ") for shelf in remnants.memory_collections)
    for item in remnants.items:
        text, run_id, role, _ = loads(item.stored)
        blanked = blanker.text(text)
        name = item.id if blanker.text(item.id) == item.id else fingerprint(blanked)[:12]
        yield "SADD", index, f"{item.shelf} {name}"
        if (name, blanked) != (item.id, text):
            yield "item", item.shelf, item.id, item.stored, name, dumps([blanked, run_id, role, None])
    for each in remnants.announcements:
        if (body := _announcement(each.body, blanker)) != each.body:
            yield "announcement", each.webhook, each.position, dumps(body)
    for letter in remnants.invalid_messages:
        texts = {"message": blanker.text(letter.message), "envelope": _envelope(letter.envelope, blanker)}
        yield "stray", letter.id, dumps(letter.model_dump() | texts)


def _announcement(body: dict[str, Any], blanker: Blanker) -> dict[str, Any]:
    data = dict(body["data"])
    for name in data.keys() & {"question", "message", "arguments"}:
        data[name] = blanker.data(data[name])
    if data.get("error"):
        data["error"] = data["error"] | {"message": blanker.text(data["error"]["message"])}
    return body | {"data": data}


def _envelope(text: str | None, blanker: Blanker) -> str | None:
    """An announcement that a webhook did not take must stay valid JSON, and go on naming its run."""
    try:
        match loads(text or ""):
            case {"event": str(), "data": dict()} as body:
                return dumps(_announcement(body, blanker)).decode()
    except InvalidInput:
        pass
    return text and blanker.text(text)
