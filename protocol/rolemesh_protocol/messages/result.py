"""This module defines how an attempt ends, in a result or a failure, and the types that all messages share."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated, Any, Generic, Self, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, TypeAdapter

from rolemesh_protocol.bounds import DEFAULT_TASK_TOKENS, MAX_ERROR_CHARS, MAX_TRACEBACK_CHARS
from rolemesh_protocol.cache_keys import RUN_ATTRIBUTES, RunAttribute
from rolemesh_protocol.errors import RolemeshError

T_co = TypeVar("T_co", covariant=True)


class Message(BaseModel):
    """This is the base class of messages. It ignores unknown fields, so old and new processes can run side by side."""

    model_config = ConfigDict(
        frozen=True, extra="ignore", use_attribute_docstrings=True, allow_inf_nan=False, defer_build=True
    )


def readable(text: str, limit: int = MAX_ERROR_CHARS) -> str:
    """Return the text in a form that can always be stored and printed. A long text loses its middle."""
    if len(text) > limit:
        kept = limit // 2 - 30
        text = f"{text[:kept]} [... {len(text) - 2 * kept} characters cut ...] {text[-kept:]}"
    return text.encode("utf-8", "backslashreplace").decode()


def _printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError("an id must be printable")
    return text


Id = Annotated[str, AfterValidator(_printable)]
"""An id is text that can be part of a key in the store."""

Readable = Annotated[str, AfterValidator(readable)]
Tokens = Annotated[int, Field(ge=0, le=10**15)]


class Usage(Message):
    """What was consumed. `usd` is null when no price is known."""

    input_tokens: Tokens = 0
    output_tokens: Tokens = 0
    usd: Annotated[float, Field(ge=0, le=10**12)] | None = None

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: Self) -> Self:
        return self._combine(other, 1)

    def __sub__(self, other: Self) -> Self:
        return self._combine(other, -1)

    def _combine(self, other: Self, sign: int) -> Self:
        priced = self.usd is not None or other.usd is not None
        return type(self)(
            input_tokens=max(0, self.input_tokens + sign * other.input_tokens),
            output_tokens=max(0, self.output_tokens + sign * other.output_tokens),
            usd=max(0, round((self.usd or 0) + sign * (other.usd or 0), 10)) if priced else None,
        )


NO_USAGE = Usage()


# The docstrings of Citation and Handoff reach models in JSON Schemas. A change alters prompts and journal keys.
class Citation(BaseModel):
    """A source, and words copied exactly from it."""

    source: str
    quote: str


class ScopedBudget(Message):
    """A scoped budget caps what one run and its children, or one task and its delegates, may use."""

    scope: str
    tokens: int | None = None
    usd: float | None = None


def default_budget(idempotency_key: str) -> tuple[ScopedBudget]:
    return (ScopedBudget(scope=idempotency_key, tokens=DEFAULT_TASK_TOKENS),)


class Handoff(BaseModel):
    """A stage in brief, for a later step that needs less than its whole output."""

    done: str
    key_outputs: list[str] = Field(default_factory=list)
    open_risks: list[str] = Field(default_factory=list)
    next: list[str] = Field(default_factory=list)


@dataclass(frozen=True)
class Result(Generic[T_co]):
    """A task's output, with what the role has to say about it."""

    output: T_co
    _: KW_ONLY
    confidence: Annotated[float, Field(ge=0, le=1)] | None = None
    evidence: Sequence[Any] = ()
    summary: str | None = None
    warnings: Sequence[str] = ()
    usage: Usage | None = None
    handoff: Handoff | None = None
    effects: Any = None
    """The worker fills this in with the task's blackboard writes and emitted events."""
    reads: Sequence[RunAttribute] = field(default=RUN_ATTRIBUTES, repr=False, compare=False)
    """The worker fills this in with the run attributes that the task read. They become part of the cache key."""


RESULT: TypeAdapter[Result[Any]] = TypeAdapter(Result[Any])


class Failure(Message):
    """A failure says why a step or a run failed."""

    code: Readable
    message: Readable
    step: str | None = None

    @classmethod
    def of(cls, error: RolemeshError, step: str | None = None) -> Self:
        return cls(code=str(error.code), message=str(error), step=step)


class AttemptError(Message):
    """An attempt error says why one attempt failed. It is the payload of an error envelope."""

    code: Readable
    message: Readable
    retryable: bool = False
    after: Annotated[float, Field(ge=0)] | None = None
    """The fewest seconds to wait before the retry."""
    traceback: Annotated[str, AfterValidator(lambda text: readable(text, MAX_TRACEBACK_CHARS))] | None = None
    usage: Usage | None = None
