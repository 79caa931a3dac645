"""The fixed shapes in which roles answer one another, and what a task is told besides its input."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from rolemesh_protocol.messages.result import Message


class PatternOutput(BaseModel):
    """Fields that a role adds are dropped, so a reviewer's own text can never become an output."""

    model_config = ConfigDict(extra="ignore", use_attribute_docstrings=True, allow_inf_nan=False)


class Finding(PatternOutput):
    location: str
    """Where the fault is."""
    kind: str
    """What sort of fault it is."""
    severity: Literal["minor", "major", "critical"]
    """A major or critical fault must be resolved."""
    suggestion: str
    """What to change, in brief. Not a rewrite."""


class Review(PatternOutput):
    verdict: Literal["pass", "revise", "reject"]
    findings: list[Finding] = Field(default_factory=list, max_length=100)


class Choice(PatternOutput):
    index: int
    """That of the chosen candidate."""
    reason: str = ""


class Argument(PatternOutput):
    position: str
    """Your answer in a few words. If you agree with another, use exactly its words."""
    argument: str
    """Why."""


class Judgement(PatternOutput):
    decision: Annotated[str, Field(pattern=r"\S")]
    reasons: list[str] = Field(default_factory=list)
    confidence: Annotated[float, Field(ge=0, le=1)] | None = None
    open_questions: list[str] = Field(default_factory=list)


class PlanStep(PatternOutput):
    id: str
    """A name of letters, digits and underscores."""
    role: str
    input: Any = None
    """Plain data. {"$from": ID} stands for an earlier step's output, {"$from": "input"} for the request, and
    an added "path": "a.b" for a part of it."""
    needs: list[str] = Field(default_factory=list)
    """The ids of steps that must end first."""


class Plan(PatternOutput):
    steps: list[PlanStep]


class BlackboardValue(Message):
    """A key of the blackboard, as a task read it."""

    version: int = 0
    """0 if it was never written."""
    present: bool = False
    """False also once it has expired."""
    value: Any = None
    source: str | None = None
    """The path of the task that wrote it."""
    at: float | None = None
    writable: bool = False


class Feedback(Message):
    """Why an author is asked again."""

    findings: tuple[Finding, ...]
    edited: bool = False
    """The reviewed draft was an editor's, not the author's own."""


class Briefing(Message):
    pinned: tuple[Any, ...] = ()
    board: dict[str, BlackboardValue] = Field(default_factory=dict)
    feedback: tuple[Feedback, ...] = ()
    """One for each revision so far, this one last."""
    draft: Any = None
    """What the last feedback is about."""
    expects: dict[str, Any] | None = None
    """A JSON Schema for a model role that declares no output."""
    insists: bool = False
    """Any role's output must match `expects`."""
    roles: tuple[str, ...] = ()
    """The roles that a plan may use."""


NO_BRIEFING = Briefing()


class EmittedEvent(Message):
    name: str
    payload: Any = None


class Effects(Message):
    """What a result asks of the orchestrator. It takes effect once, with the result."""

    writes: dict[str, Any] = Field(default_factory=dict)
    events: tuple[EmittedEvent, ...] = ()
