"""Why a task is suspended, and what it is told when its wait is over."""

from typing import Any, Literal

from rolemesh_protocol.cache_keys import RUN_ATTRIBUTES, RunAttribute
from rolemesh_protocol.messages.result import Failure, Message, Readable


class Question(Message):
    """Something for a person to decide."""

    kind: Literal["tool", "outcome_unknown", "guard", "step", "error", "handover"]
    question: Readable
    tool: Readable | None = None
    arguments: Any = None
    """Exactly what the decision is about: a tool's arguments, a step's input or a guarded value."""
    output_schema: dict[str, Any] | None = None
    """What an answer must match."""
    expires_in: float | None = None


class Delegation(Message):
    role: str
    input: Any = None
    guards: bool = False
    key: str | None = None
    """The idempotency key for the delegate's task."""
    again: bool = False
    """The delegate has failed, and a person has sent the task back. So the delegate goes on from its journal."""


class Wait(Message):
    key: int
    """The journal entry that waits."""
    question: Question | None = None
    delegation: Delegation | None = None


class Suspension(Message):
    """The payload of an event envelope: the attempt has stepped aside, at no cost in retries."""

    waits: tuple[Wait, ...] = ()
    seconds: float | None = None
    """Try again after this long, as a limit or a provider asks."""
    handover: Readable | None = None
    """Why the whole run should go to a person."""


Verdict = Literal["approved", "rejected", "answered", "expired"]


class Settlement(Message):
    """How a wait ended. The orchestrator writes it into the task's journal."""

    verdict: Verdict | None = None
    """Of a question."""
    by: Readable | None = None
    note: Readable | None = None
    output: Any = None
    """A person's answer, or a delegate's output."""
    error: Failure | None = None
    """A delegate's."""
    round: int = 0
    """The waiting task's round when the wait ended."""
    emitted: bool = False
    """The delegate emitted events."""
    reads: tuple[RunAttribute, ...] = RUN_ATTRIBUTES
    """What the delegate read of the run. A failure may depend on all of it."""


class Approval(Question):
    """A question as people see it, before and after it is decided."""

    id: str
    status: Verdict | Literal["pending", "cancelled"] = "pending"
    run_id: str
    workflow: str
    thread: str | None = None
    step: str | None = None
    role: str | None = None
    asked_at: float
    expires_at: float | None = None
    decided_at: float | None = None
    by: Readable | None = None
    note: Readable | None = None
    answer: Any = None
