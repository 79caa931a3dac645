"""These are the events that the leader reads from its inbox.

Every offer of a task ends in exactly one of Replied, Returned and Lost.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, get_args

from pydantic import ConfigDict, Field, ValidationError

from rolemesh_protocol import jsonvalue
from rolemesh_protocol.caps import CapName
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
    """This is the base class of every inbox event except Replied, which arrives as an envelope."""

    # Inbox events have no published schema, and Pydantic is slow to read the docstrings of fields.
    model_config = ConfigDict(use_attribute_docstrings=False)
    kind: ClassVar[str]

    def encode(self) -> bytes:
        return jsonvalue.dumps(self.model_dump())


class Submitted(PostedEvent):
    """A client has stored a new run."""

    kind = "submitted"
    run_id: Id


class Started(PostedEvent):
    """A worker claimed the offer."""

    kind = "started"
    offer: Id
    worker: Id


class Returned(PostedEvent):
    """The offer ended without using up an attempt."""

    kind = "returned"
    offer: Id
    reason: Literal["withdrawn", "refused", "limited", "newer", "draining"]


class Lost(PostedEvent):
    """The leader revoked the worker's lease on the offer."""

    kind = "lost"
    offer: Id
    worker: Id
    died: bool
    """Whether the worker died. Otherwise it is alive, but did not answer in time."""
    alone: bool = False
    """Whether the worker held no other task."""


class ChildEnded(PostedEvent):
    """A child run has ended, and its parent can continue."""

    kind = "child_ended"
    parent: Parent
    child: Id
    status: RunStatus
    output: Any = None
    error: Failure | None = None
    usage: Usage = NO_USAGE
    warnings: tuple[str, ...] = ()
    handled_failures: int = 0


class ChildWaiting(PostedEvent):
    """A child run has started or stopped waiting for nothing but people, signals or time."""

    kind = "child_waiting"
    parent: Parent
    child: Id
    waiting: bool


class UsageReported(PostedEvent):
    """A model call has ended. Its usage counts even if its attempt has since failed or been lost."""

    kind = "spent"
    task: Id
    model: Id
    usage: Usage
    estimated: bool = False
    """Whether the usage is an estimate, because the provider reported none or the call was lost."""
    seconds: float | None = None
    near_budget: Id | None = None
    """The scope of a budget of which 80% is now spent."""
    call: int | None = None
    """The number of the journal entry that holds the model's reply. None for an embedding, or if no reply came."""


class FirstInThread(PostedEvent):
    """The run is now first in its thread, so it may start."""

    kind = "turn"
    run_id: Id
    handover: str | None = None
    """The reason, if the thread has been handed over to a person."""
    questions: tuple[tuple[Id, int], ...] = ()
    """The thread's oldest open questions for the user: each id, with when it was stored in milliseconds."""


class UserAsked(PostedEvent):
    """A question for the user was opened in this run, in a child run of it, or in the run that this one answered."""

    kind = "user_asked"
    run_id: Id
    approval: Id
    question: str


class HandOver(PostedEvent):
    """The run is to be handed over to a person."""

    kind = "hand_over"
    run_id: Id
    reason: str


class ControlRequest(PostedEvent):
    """This is the base class of the events whose sender may wait for a ControlResponse."""

    request_id: Id | None = None


class Cancel(ControlRequest):
    """This request cancels a run."""

    kind = "cancel"
    run_id: Id
    gently: bool = False
    """Whether running tasks may finish first."""


class Signal(ControlRequest):
    """This request sends a signal to a run."""

    kind = "signal"
    run_id: Id
    name: Id
    key: Id
    """The idempotency key. A run takes one signal for each name and key."""
    value: Any = None


class SkipTime(PostedEvent):
    """This event brings runs' waits nearer to their ends. Only the test harness sends it."""

    kind = "skip_time"
    run_ids: tuple[Id, ...]
    seconds: float


class Redrive(Message):
    """A redrive tries one dead letter's task again, with a corrected input if `corrected` is set."""

    corrected: bool = False
    input: Any = None
    letter: Id | None = None
    """The dead letter's id, if it belongs to an earlier run and the task is tried again in a fork of that run."""


class Resume(ControlRequest):
    """This request continues a run that has ended, or redrives some of its tasks."""

    kind = "resume"
    run_id: Id
    tasks: dict[Id, Redrive] = Field(default_factory=dict)
    fork_id: Id | None = None
    """The id to use if a fork is needed: for a run that has succeeded, or for a child whose parent is a fork."""
    last_fork: Id | None = None
    """The run's last fork, as the sender knew it. Two redrives at once must not make two forks."""
    ended_at: float | None = None
    """The run's end as the sender saw it, or 0 if it saw none. The sender has checked only that end for writes."""
    parent: Parent | None = None
    deadline: float | None = None
    """The deadline of the parent run."""
    budgets: tuple[ScopedBudget, ...] = ()
    """The budgets of the parent run."""
    raised: ScopedBudget | None = None
    """A new budget for the run."""


class Decide(ControlRequest):
    """This request carries a person's decision on an approval."""

    kind = "decide"
    approval: Id
    verdict: Literal["approved", "rejected", "answered"]
    by: Readable
    note: Readable | None = None
    answer: Any = None
    arguments: dict[str, Any] | None = None
    """The arguments to call an approved tool with, instead of those that were asked about."""
    release: bool = False
    """Whether to give a thread that was handed over back to the roles."""


class Discard(ControlRequest):
    """This request deletes dead letters."""

    kind = "discard"
    letters: tuple[Id, ...]


class MessageRejected(PostedEvent):
    """A worker received an invalid message."""

    kind = "rejected"
    role: Id
    cause: str
    text: str


class CapacityChanged(PostedEvent):
    """Workers or pauses have changed, so the leader should dispatch again."""

    kind = "nudge"


class TenantChanged(PostedEvent):
    """A client has changed a tenant's settings in the store."""

    kind = "tenant"
    tenant: Id


class CapReached(PostedEvent):
    """A tenant has spent 80% of a cap, or the cap is used up."""

    kind = "cap"
    tenant: Id
    cap: CapName
    percent: int
    limit: float
    spent: float
    resets_at: float


@dataclass(frozen=True, slots=True)
class Replied:
    """A worker answered an offer with a response, error or event envelope."""

    kind: ClassVar[str] = "replied"
    offer: str
    sender: str
    revision: str | None
    outcome: Result[Any] | AttemptError | Suspension
    fault: str | None = None
    """The reason, if the payload cannot be read. The offer has still ended, so the outcome is then a failed attempt."""


class ControlResponse(Message):
    """This is the leader's answer to a ControlRequest."""

    run_id: str | None = None
    """The run that continues, which may be a fork."""
    error: Failure | None = None


OfferEvent = Started | Replied | Returned | Lost
InboxEvent = (
    OfferEvent
    | Submitted
    | FirstInThread
    | UserAsked
    | HandOver
    | ChildEnded
    | ChildWaiting
    | UsageReported
    | Cancel
    | Signal
    | SkipTime
    | Resume
    | Decide
    | Discard
    | MessageRejected
    | CapacityChanged
    | TenantChanged
    | CapReached
)

_MODELS_BY_KIND: dict[str, Any] = {model.kind: model for model in get_args(InboxEvent) if model is not Replied}
_PAYLOAD_PARSERS: dict[str, Any] = {
    "response": RESULT.validate_python,
    "error": AttemptError.model_validate,
    "event": Suspension.model_validate,
}


def decode_event(kind: str, body: bytes) -> InboxEvent:
    try:
        if kind == Replied.kind:
            return _decode_reply(body)
        if kind == Started.kind:  # This is the commonest event. It holds no user's data, so Pydantic may parse it.
            return Started.model_validate_json(body)
        if kind not in _MODELS_BY_KIND:
            raise InvalidInput(f"unknown kind of event {kind!r:.40}")
        event: InboxEvent = _MODELS_BY_KIND[kind].model_validate(jsonvalue.loads(body))
    except ValidationError as error:
        raise InvalidInput(f"not a valid {kind} event: {describe_errors(error)}") from None
    return event


def _decode_reply(body: bytes) -> Replied:
    try:
        envelope = Envelope.decode(body)
        offer = _offer_answered_by(envelope)
        return Replied(offer, envelope.sender, envelope.revision, _PAYLOAD_PARSERS[envelope.msg_type](envelope.payload))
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
