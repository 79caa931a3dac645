"""What webhooks are told. Inputs and outputs stay in the store, except what a person is asked to decide on."""

from typing import Any, Literal

from rolemesh_protocol import jsonvalue
from rolemesh_protocol.bounds import KIB
from rolemesh_protocol.mesh.guarded import WITHHELD, GuardedWork
from rolemesh_protocol.messages.records import DeadLetter, RunHead
from rolemesh_protocol.messages.result import Message
from rolemesh_protocol.messages.waits import Approval

_ARGUMENT_BYTES = 8 * KIB


class Announcement(Message):
    event: Literal["approval", "dead_letter", "run_ended"]
    at: float
    data: dict[str, Any]


def of_approval(approval: Approval) -> Announcement:
    """Large arguments are left out rather than cut, so that nobody decides on a part of them."""
    fields = {"id", "kind", "run_id", "workflow", "thread", "step", "role", "question", "tool", "expires_at"}
    if len(jsonvalue.dumps(approval.arguments)) <= _ARGUMENT_BYTES:
        fields.add("arguments")
    return Announcement(event="approval", at=approval.asked_at, data=approval.model_dump(include=fields))


def of_letter(letter: DeadLetter) -> Announcement:
    fields = {"id", "kind", "run_id", "workflow", "step", "role", "code", "message"}
    return Announcement(event="dead_letter", at=letter.at, data=letter.model_dump(include=fields))


def of_run(head: RunHead) -> Announcement:
    data = head.model_dump(mode="json", include={"id", "workflow", "thread", "status", "error", "usage"})
    return Announcement(event="run_ended", at=head.ended_at or 0, data=data)


def without_unpassed_text(announcement: Announcement, guarded: GuardedWork) -> Announcement:
    """The announcement about a run, less any text that a guard of that run may not have passed."""
    data = dict(announcement.data)
    match announcement.event, data:
        case "approval", {"kind": "guard" | "error" | "handover" as kind}:
            if kind != "guard" and not guarded.hides_errors(data["step"]):
                return announcement
            data["question"] = WITHHELD
            data.pop("arguments", None)
        case "dead_letter", _ if guarded.hides_errors(data["step"]):
            data["message"] = WITHHELD
        case "run_ended", {"error": {"step": str(step)}} if guarded.hides_errors(step):
            data["error"] = data["error"] | {"message": WITHHELD}
        case _:
            return announcement
    return announcement.model_copy(update={"data": data | {"withheld": True}})
