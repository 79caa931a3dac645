"""What the orchestrator finds in its inbox.

Every offer of a task ends in exactly one of Replied, Returned and Lost.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, get_args

from pydantic import ConfigDict, Field, ValidationError

from rolemesh_protocol import jsonvalue
from rolemesh_protocol.errors import Code, InvalidInput
from rolemesh_protocol.messages.envelope import ORCHESTRATOR, Envelope, describe_errors
from rolemesh_protocol.messages.result import (
    NO_USAGE,
    RESULT,
    AttemptError,
    Failure,
    Id,
    Message,
    Readable,
    Result,
    ScopedBudget,
    Usage,
)
from rolemesh_protocol.messages.waits import Suspension
from rolemesh_protocol.runs.records import Parent, RunStatus


class PostedEvent(Message):
    """An event that is not an envelope."""

    model_config = ConfigDict(use_attribute_docstrings=False)  # It has no published schema, and they are slow to read.
    kind: ClassVar[str]

    def encode(self) -> bytes:
        return jsonvalue.dumps(self.model_dump())


class Submitted(PostedEvent):
    kind = "submitted"
    run_id: Id


class Started(PostedEvent):
    """A worker claimed the offer."""

    kind = "started"
    offer: Id
    worker: Id


class Returned(PostedEvent):
    """The offer came back without using an attempt."""

    kind = "returned"
    offer: Id
    reason: Literal["withdrawn", "refused", "limited", "newer", "draining"]


class Lost(PostedEvent):
    """The lease was revoked."""

    kind = "lost"
    offer: Id
    worker: Id
    died: bool
    """Otherwise the worker lives, but did not answer in time."""
    alone: bool = False
    """The worker held no other task."""


class ChildEnded(PostedEvent):
    kind = "child_ended"
    parent: Parent
    child: Id
    status: RunStatus
    output: Any = None
    error: Failure | None = None
    usage: Usage = NO_USAGE
    warnings: tuple[str, ...] = ()


class ChildWaiting(PostedEvent):
    """A child run now waits for a person and nothing else, or no longer does."""

    kind = "child_waiting"
    parent: Parent
    child: Id
    waiting: bool


class UsageReported(PostedEvent):
    """A model call was settled. That counts whatever has become of its attempt."""

    kind = "spent"
    task: Id
    model: Id
    usage: Usage
    estimated: bool = False
    """The provider reported no usage, or the call was lost."""
    seconds: float | None = None
    near_budget: Id | None = None
    """The scope of a budget of which 80% is now spent."""
    call: int | None = None
    """The number of the journal entry that holds the model's reply. None for an embedding, or if no reply came."""


class FirstInThread(PostedEvent):
    """The run is now first in its thread."""

    kind = "turn"
    run_id: Id
    handover: str | None = None
    """Why the thread is with a person, if it is."""


class HandOver(PostedEvent):
    kind = "hand_over"
    run_id: Id
    reason: str


class ControlRequest(PostedEvent):
    """An event whose sender may wait for an Answer."""

    request_id: Id | None = None


class Cancel(ControlRequest):
    kind = "cancel"
    run_id: Id
    gently: bool = False
    """Let running tasks finish."""


class Redrive(Message):
    """One dead letter to try again."""

    corrected: bool = False
    input: Any = None
    letter: Id | None = None
    """The dead letter's id, if an earlier run filed it and the task is now tried again in that run's fork."""


class Resume(ControlRequest):
    kind = "resume"
    run_id: Id
    tasks: dict[Id, Redrive] = Field(default_factory=dict)
    fork_id: Id | None = None
    """The id for a fork: of a run that has succeeded, or of a child whose parent is a fork."""
    last_fork: Id | None = None
    """The run's last fork, as the sender knew it. Two redrives at once must not make two forks."""
    parent: Parent | None = None
    deadline: float | None = None
    """The parent's."""
    budgets: tuple[ScopedBudget, ...] = ()
    """The parent's."""
    raised: ScopedBudget | None = None


class Decide(ControlRequest):
    kind = "decide"
    approval: Id
    verdict: Literal["approved", "rejected", "answered"]
    by: Readable
    note: Readable | None = None
    answer: Any = None
    release: bool = False
    """Give a thread that was handed over back to the roles."""


class Discard(ControlRequest):
    kind = "discard"
    letters: tuple[Id, ...]


class MessageRejected(PostedEvent):
    """A worker was sent something that it cannot use."""

    kind = "rejected"
    role: Id
    cause: str
    text: str


class CapacityChanged(PostedEvent):
    """Workers or pauses have changed."""

    kind = "nudge"


@dataclass(frozen=True, slots=True)
class Replied:
    """A response, error or event envelope."""

    kind: ClassVar[str] = "replied"
    offer: str
    sender: str
    revision: str | None
    outcome: Result[Any] | AttemptError | Suspension
    fault: str | None = None
    """Why its payload cannot be read. The offer has ended all the same, so the outcome is then a failed attempt."""


class ControlResponse(Message):
    """What became of a Request."""

    run_id: str | None = None
    """The run that goes on."""
    error: Failure | None = None


OfferEvent = Started | Replied | Returned | Lost
RunEvent = Submitted | FirstInThread | HandOver | ChildEnded | ChildWaiting | UsageReported
InboxEvent = OfferEvent | RunEvent | Cancel | Resume | Decide | Discard | MessageRejected | CapacityChanged

_POSTED: dict[str, Any] = {model.kind: model for model in get_args(InboxEvent) if model is not Replied}
_PAYLOADS: dict[str, Any] = {
    "response": RESULT.validate_python,
    "error": AttemptError.model_validate,
    "event": Suspension.model_validate,
}


def decode_event(kind: str, body: bytes) -> InboxEvent:
    try:
        if kind == Replied.kind:
            return _reply(body)
        if kind == Started.kind:  # The commonest, and it holds no user's data.
            return Started.model_validate_json(body)
        if kind not in _POSTED:
            raise InvalidInput(f"unknown kind of event {kind!r:.40}")
        event: InboxEvent = _POSTED[kind].model_validate(jsonvalue.loads(body))
    except ValidationError as error:
        raise InvalidInput(f"not a valid {kind} event: {describe_errors(error)}") from None
    return event


def _reply(body: bytes) -> Replied:
    try:
        envelope = Envelope.decode(body)
        offer = _offer_answered_by(envelope)
        return Replied(offer, envelope.sender, envelope.revision, _PAYLOADS[envelope.msg_type](envelope.payload))
    except (InvalidInput, ValidationError) as error:
        cause = describe_errors(error) if isinstance(error, ValidationError) else str(error)
    head = Envelope.decode_head(body)
    fault = f"the worker's reply cannot be read: {cause}"
    failed = AttemptError(code=Code.INVALID_OUTPUT, message=fault, retryable=True)
    return Replied(_offer_answered_by(head), head.sender, None, failed, fault)


def _offer_answered_by(envelope: Envelope) -> str:
    if envelope.receiver != ORCHESTRATOR:
        raise InvalidInput(f"the envelope is addressed to {envelope.receiver!r:.80}, not to the orchestrator")
    if envelope.reply_to is None or envelope.msg_type == "request":
        raise InvalidInput(f"this {envelope.msg_type} envelope answers no request")
    return envelope.reply_to
