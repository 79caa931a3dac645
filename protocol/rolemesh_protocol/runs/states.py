"""What is stored for each node. Inputs and outputs appear only as digests of the run's values."""

from dataclasses import dataclass
from enum import IntEnum, StrEnum
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter
from pydantic_core import SchemaSerializer

from rolemesh_protocol.messages.result import Failure, Usage


class Status(StrEnum):
    NEW = "new"
    READY = "ready"
    OFFERED = "offered"
    RUNNING = "running"
    BACKOFF = "backoff"
    WAITING = "waiting"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    SKIPPED = "skipped"
    CANCELLED = "cancelled"


ENDED = frozenset({Status.SUCCEEDED, Status.FAILED, Status.SKIPPED, Status.CANCELLED})
DONE = frozenset({Status.SUCCEEDED, Status.SKIPPED})
"""Ended in a way that a resumed run keeps."""


class Halt(IntEnum):
    NONE = 0
    DRAIN = 1
    """Nothing new starts; running tasks finish."""
    ABORT = 2
    """Running tasks are stopped too."""


@dataclass(frozen=True, slots=True)
class BlackboardEntry:
    """A key of the blackboard."""

    version: int
    value: str | None
    source: str | None
    at: float


@dataclass(slots=True)
class BaseState:
    status: Status = Status.NEW
    halt: Halt = Halt.NONE
    output: str | None = None
    notes: str | None = None
    """The rest of a result: confidence, evidence, summary and warnings."""
    error: Failure | None = None
    wake_at: float | None = None
    started_at: float | None = None
    ended_at: float | None = None
    order: int = 0
    """The run's clock when the node ended."""
    undone: bool = False
    read: dict[str, BlackboardEntry] | None = None
    """The blackboard's keys as it saw them."""
    outdated: bool = False
    """It was built on a key that has since been corrected."""


@dataclass(slots=True, kw_only=True)
class PlainState(BaseState):
    kind: Literal["value", "stale", "unstarted", "kept"]


@dataclass(slots=True, kw_only=True)
class GraphState(BaseState):
    kind: Literal["graph"]
    corrections: dict[str, str] | None = None
    """Corrected inputs, by path, for tasks that are to be made anew."""
    board: dict[str, BlackboardEntry] | None = None


@dataclass(slots=True, kw_only=True)
class PatternState(BaseState):
    kind: Literal["review", "vote", "debate", "plan"]
    input: str | None = None
    stalemate: bool = False
    """It failed on its tasks' answers, not because a task failed."""
    unusable: str | None = None
    """The key of the task whose answer made no sense. Another try asks it anew."""
    detail: str | None = None
    """What a person needs to see to settle that."""
    rounds_before: int = 0
    """A review's rounds before a person asked for more."""
    time_up: bool = False
    plan: str | None = None


@dataclass(slots=True, kw_only=True)
class ForEachState(BaseState):
    kind: Literal["map"]
    items: str | None = None


@dataclass(slots=True, kw_only=True)
class OnErrorState(BaseState):
    kind: Literal["recover"]
    handled: Failure | None = None
    """The failure that `on_error` dealt with."""


@dataclass(slots=True, kw_only=True)
class TaskState(BaseState):
    kind: Literal["task"]
    role: str
    number: int = 0
    key: str = ""
    """The idempotency key."""
    input: str | None = None
    attempt: int = 1
    turn: int = 0
    """Offers so far. An attempt takes several when an envelope is sent again."""
    failures: int = 0
    losses: int = 0
    """Workers that died while they held the task."""
    crashes: int = 0
    """Processes that died while they held nothing else."""
    errors: tuple[str, ...] = ()
    worker: str | None = None
    queue_by: float | None = None
    held_since: float | None = None
    """Since when its attempts have failed on an outage and used no retry. `queue_timeout` counts from then."""
    usage: Usage | None = None
    cached: bool = False
    cache_key: str | None = None
    """The cache entry that holds its result. Erasing the run deletes that entry."""
    letter: bool = False
    """Whether the task is an open dead letter."""
    briefing: str | None = None
    """What its pattern tells it."""
    briefed: bool = False
    """This attempt has read the blackboard."""
    round: int = 0
    """How often it was started again after it had failed."""
    news: bool = False
    """A wait has ended since its last offer."""
    throttled: bool = False
    """Its attempt stepped aside for a limit, and only goes on."""
    depth_left: int | None = None
    """For a delegate: how many more levels may follow it."""
    budget_scope: str | None = None
    """For a delegate: the key of the task at the top of its chain."""


@dataclass(slots=True, kw_only=True)
class DecisionState(BaseState):
    kind: Literal["decision"]
    approval: str | None = None
    """The digest of its Approval."""


@dataclass(slots=True, kw_only=True)
class ChildRunState(BaseState):
    kind: Literal["child"]
    input: str | None = None
    child: str | None = None
    usage: Usage | None = None
    redrives: str | None = None
    """Dead letters below the child that wait for it to be resumed."""
    waiting: bool = False


@dataclass(slots=True, kw_only=True)
class UndoState(BaseState):
    kind: Literal["unwind"]
    targets: tuple[str, ...] = ()
    """The paths to undo, in order."""
    redriven: tuple[str, ...] = ()
    """Failed undos that wait for their turn to be tried again."""


NodeState = (
    PlainState
    | GraphState
    | ForEachState
    | OnErrorState
    | PatternState
    | TaskState
    | DecisionState
    | ChildRunState
    | UndoState
)

_STATE: TypeAdapter[NodeState] = TypeAdapter(Annotated[NodeState, Field(discriminator="kind")])


_SERIALIZERS: dict[type, SchemaSerializer] = {}
"""By class. Going through the union's serializer takes half as long again."""


def encode_state(state: NodeState) -> bytes:
    kind = type(state)
    if kind not in _SERIALIZERS:
        _SERIALIZERS[kind] = TypeAdapter(kind).serializer
    return _SERIALIZERS[kind].to_json(state, exclude_defaults=True)


def decode_state(data: bytes) -> NodeState:
    return _STATE.validate_json(data)
