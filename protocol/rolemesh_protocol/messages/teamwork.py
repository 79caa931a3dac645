"""This module defines the outputs that team patterns expect from roles, and what a task gets besides its input."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from rolemesh_protocol.messages.result import Message


def _drop_our_description(schema: dict[str, Any], model: type[BaseModel]) -> None:
    """Keep the class docstrings of this module out of JSON Schemas. A user's subclass keeps its own."""
    if model.__module__ == __name__:
        schema.pop("description", None)


class PatternOutput(BaseModel):
    """This is the base class of the outputs that reviews, votes, debates and plans expect from roles.

    Unknown fields are dropped, so a reviewer's own text can never become a step's output.

    Models read the JSON Schemas of the subclasses, which include the docstrings of the fields. A change to one of
    those docstrings alters prompts and journal keys, so that recorded calls no longer replay.
    """

    model_config = ConfigDict(
        extra="ignore", use_attribute_docstrings=True, allow_inf_nan=False, json_schema_extra=_drop_our_description
    )


class Finding(PatternOutput):
    """A finding is one fault that a reviewer found in a draft."""

    location: str
    """Where the fault is."""
    kind: str
    """What sort of fault it is."""
    severity: Literal["minor", "major", "critical"]
    """A major or critical fault must be resolved."""
    suggestion: str
    """What to change, in brief. Not a rewrite."""


class Review(PatternOutput):
    """A review is a reviewer's verdict on a draft, with the faults that it found."""

    verdict: Literal["pass", "revise", "reject"]
    findings: list[Finding] = Field(default_factory=list, max_length=100)


class Choice(PatternOutput):
    """A choice names the candidate that the arbiter of a vote picked."""

    index: int
    """That of the chosen candidate."""
    reason: str = ""


class Argument(PatternOutput):
    """An argument is what one debater says in one round."""

    position: str
    """Your answer in a few words. If you agree with another, use exactly its words."""
    argument: str
    """Why."""


class Judgement(PatternOutput):
    """A judgement is the decision with which a judge ends a debate."""

    decision: Annotated[str, Field(pattern=r"\S")]
    reasons: list[str] = Field(default_factory=list)
    confidence: Annotated[float, Field(ge=0, le=1)] | None = None
    open_questions: list[str] = Field(default_factory=list)


class PlanStep(PatternOutput):
    """A plan step is one task that a planner proposes."""

    id: str
    """A name of letters, digits and underscores."""
    role: str
    input: Any = None
    """Plain data. {"$from": ID} stands for an earlier step's output, {"$from": "input"} for the request, and
    an added "path": "a.b" for a part of it."""
    needs: list[str] = Field(default_factory=list)
    """The ids of steps that must end first."""


class Plan(PatternOutput):
    """A plan lists the steps that a planner proposes."""

    steps: list[PlanStep]


class BlackboardValue(Message):
    """This is the state of one blackboard key at the time when a task read it."""

    version: int = 0
    """The version is 0 if the key was never written."""
    present: bool = False
    """Whether the key has a value that has not expired."""
    value: Any = None
    source: str | None = None
    """The path of the task that wrote the value."""
    at: float | None = None
    writable: bool = False


class Feedback(Message):
    """Feedback tells an author what the review of its draft found."""

    findings: tuple[Finding, ...]
    edited: bool = False
    """Whether the reviewed draft was an editor's and not the author's own."""


class Briefing(Message):
    """A briefing is what a task is told besides its input."""

    pinned: tuple[Any, ...] = ()
    board: dict[str, BlackboardValue] = Field(default_factory=dict)
    feedback: tuple[Feedback, ...] = ()
    """The feedback on each draft so far, the latest last."""
    draft: Any = None
    """The draft that the latest feedback is about."""
    expects: dict[str, Any] | None = None
    """The JSON Schema of the output, for a model role that declares no output of its own."""
    insists: bool = False
    """Whether the output must match `expects` for every role, even one that declares its own."""
    roles: tuple[str, ...] = ()
    """The roles that a plan may use."""


NO_BRIEFING = Briefing()


class EmittedEvent(Message):
    """An emitted event is raised by a task, and starts the workflows that have a trigger for its name."""

    name: str
    payload: Any = None


class Effects(Message):
    """Effects are the blackboard writes and events of a task. The orchestrator applies them once, with the result."""

    writes: dict[str, Any] = Field(default_factory=dict)
    events: tuple[EmittedEvent, ...] = ()
