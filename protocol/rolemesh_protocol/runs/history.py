"""The events of a run's history: the engine records them, and clients, metrics and traces read them.

An event is stored, exported and shown to users as one flat JSON object with `at`, `type` and the event's fields.
`to_stored` makes that object, and `parse` turns it back into an event. Users' data appears only as a digest of one of
the run's values.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, TypeVar, dataclass_transform

from rolemesh_protocol.messages.result import Usage
from rolemesh_protocol.runs.records import RunStatus
from rolemesh_protocol.runs.states import ENDED, Status

_LEFT_OUT_IF_NULL = frozenset({"forked_from", "code", "message", "call"})


@dataclass(slots=True)
class HistoryEvent:
    """The base class of all events. `parse` also returns it for a type that only a later release knows."""

    _type: ClassVar[str] = "unknown"
    _stored_fields: ClassVar[tuple[str, ...]] = ()
    at: float = field(default=0, kw_only=True)

    @property
    def type(self) -> str:
        """The name under which the event is stored, such as `task_ready`."""
        return self._type.format(self)

    def to_stored(self) -> dict[str, Any]:
        stored = {"at": self.at, "type": self.type}
        for name in self._stored_fields:
            value = getattr(self, name)
            if value is not None or name not in _LEFT_OUT_IF_NULL:
                stored[name] = value
        return stored


E = TypeVar("E", bound=HistoryEvent)

EVENT_CLASSES: dict[str, type[HistoryEvent]] = {}
"""The class of each stored type."""

_STATUSES: dict[str, str] = {}
"""The status that a type such as `step_failed` stands for."""


@dataclass_transform()
def _stored_as(name: str, statuses: Iterable[str] = ()) -> Callable[[type[E]], type[E]]:
    """Declare an event. If it has `statuses`, its `status` is stored as the end of its type, and not as a field."""

    def declare(cls: type[E]) -> type[E]:
        cls = dataclass(slots=True)(cls)
        cls._type = f"{name}_{{0.status}}" if statuses else name
        cls._stored_fields = tuple(each.name for each in fields(cls) if each.name not in ("at", "status"))
        types = {f"{name}_{status}": status for status in statuses}
        _STATUSES.update(types)
        EVENT_CLASSES.update(dict.fromkeys(types or [name], cls))
        return cls

    return declare


def parse(stored: Mapping[str, Any]) -> HistoryEvent:
    """Read a stored event. Its values are not validated, because redaction may have replaced any text in it."""
    name = stored["type"]
    cls = EVENT_CLASSES.get(name, HistoryEvent)
    arguments = {each: stored.get(each) for each in cls._stored_fields}
    if name in _STATUSES:
        arguments["status"] = _STATUSES[name]
    return cls(**arguments, at=stored["at"])


def path_of(event: HistoryEvent) -> str | None:
    """The path of the node that the event is about, or None if it is about the whole run."""
    return event.path if isinstance(event, NodeEvent | ModelCall) else None


# Events about the whole run.


@_stored_as("run_submitted")
class RunSubmitted(HistoryEvent):
    """An orchestrator took up the run. `forked_from` is set on a copy that was made to redrive a dead letter."""

    workflow: str
    forked_from: str | None = None


@_stored_as("run", [status for status in RunStatus if status.ended])
class RunEnded(HistoryEvent):
    """The run succeeded, failed or was cancelled. Unless it succeeded, `code` and `message` say why."""

    status: RunStatus
    code: str | None = None
    message: str | None = None


@_stored_as("run_resumed")
class RunResumed(HistoryEvent):
    """The run had ended, and was started again."""


@_stored_as("run_forked")
class RunForked(HistoryEvent):
    """The run was copied, so that a redrive could go on in the run `fork`."""

    fork: str


@_stored_as("steps_kept")
class StepsKept(HistoryEvent):
    """The run is a fork from a step, and took over the outcomes of these steps from its original."""

    steps: list[str]
    forked_from: str | None


@_stored_as("cancel_requested")
class CancelRequested(HistoryEvent):
    """A client or the parent run asked to cancel the run."""


@_stored_as("handed_over")
class HandedOver(HistoryEvent):
    """The run's work was stopped, so that a person can give its output."""

    reason: str


@_stored_as("budget_warning")
class BudgetWarning(HistoryEvent):
    """80% of a budget has been spent. `scope` is a run's id, or the key of a task with the default budget."""

    scope: str


@_stored_as("model_call")
class ModelCall(HistoryEvent):
    """A model call was charged. `path` is null if the task that made it has since left the run."""

    path: str | None
    estimated: bool
    """Whether the tokens are an estimate, because the provider reported none or the call was lost."""
    model: str
    input_tokens: int
    output_tokens: int
    usd: float | None
    seconds: float | None
    """Null if no reply came."""
    call: int | None = None
    """The number of the entry in the task's journal that holds the reply. Events of version 0.1.0 have none."""

    @property
    def usage(self) -> Usage:
        return Usage(input_tokens=self.input_tokens, output_tokens=self.output_tokens, usd=self.usd)


# Events about one node.


@dataclass(slots=True)
class NodeEvent(HistoryEvent):
    """The base class of the events about one node of the run's tree."""

    path: str


@_stored_as("step", ENDED)
class StepEnded(NodeEvent):
    """A step of the workflow, or of a plan, succeeded, failed, was skipped or was cancelled."""

    status: Status


@_stored_as("task_ready")
class TaskReady(NodeEvent):
    """A task was queued for its role. `input` is a digest."""

    task: str
    role: str
    input: str | None


@_stored_as("cache_hit")
class CacheHit(NodeEvent):
    """A task's result came from the cache, so it had no attempt."""


@_stored_as("stale_result_used")
class StaleResultUsed(NodeEvent):
    """A step with `on_error: cached` failed, and used the result that was cached at `stored_at`."""

    stored_at: float


@_stored_as("dead_letter")
class DeadLetterStored(NodeEvent):
    """A task failed for good, and became a dead letter."""

    task: str
    code: str
    message: str


@_stored_as("dead_letter_discarded")
class DeadLetterDiscarded(NodeEvent):
    """A task's dead letter was discarded."""

    task: str


@_stored_as("child_started")
class ChildStarted(NodeEvent):
    """A step started or resumed the child run with the id `child`."""

    child: str | None


@_stored_as("undone")
class Undone(NodeEvent):
    """The step's `undo` reversed the work at this path."""


@_stored_as("event_emitted")
class EventEmitted(NodeEvent):
    """A task emitted an event, which may trigger other runs. `payload` is a digest."""

    name: str
    payload: str


# Events about one attempt of a task.


@_stored_as("attempt_started")
class AttemptStarted(NodeEvent):
    """A worker began an attempt, or went on with one that was suspended."""

    attempt: int
    worker: str | None


@dataclass(slots=True)
class AttemptEnded(NodeEvent):
    """The base class of the events with which an attempt leaves its worker."""

    attempt: int

    @property
    def outcome(self) -> str:
        """One of `succeeded`, `suspended`, `handed_back`, `failed`, `stopped` and `lost`."""
        return self.type.removeprefix("attempt_")


@_stored_as("attempt_succeeded")
class AttemptSucceeded(AttemptEnded):
    """The attempt returned a result."""


@_stored_as("attempt_suspended")
class AttemptSuspended(AttemptEnded):
    """The attempt waits without a worker: for a person or a delegate, or for `seconds` because of a limit."""

    seconds: float | None


@_stored_as("attempt_handed_back")
class AttemptHandedBack(AttemptEnded):
    """The worker returned the task unfinished. That uses no retry."""


@_stored_as("attempt_failed")
class AttemptFailed(AttemptEnded):
    """The attempt ended with an error."""

    code: str
    message: str


@_stored_as("attempt_stopped")
class AttemptStopped(AttemptEnded):
    """The attempt ended with an error after it was told to stop, as when its run is cancelled."""

    code: str
    message: str


@_stored_as("attempt_lost")
class AttemptLost(AttemptEnded):
    """The process that ran the attempt died or fell silent. `offer` is the number of the offer that it held."""

    code: str
    message: str
    offer: int


# Events about questions for people.


@_stored_as("person_asked")
class PersonAsked(NodeEvent):
    """A question for a person was opened. `approval` is its id."""

    approval: str
    kind: str
    tool: str | None


@_stored_as("approval", ["approved", "rejected", "answered", "expired", "cancelled"])
class ApprovalClosed(NodeEvent):
    """A question was approved, rejected or answered by the person `by`, or it expired or was cancelled."""

    status: str
    approval: str
    by: str | None


# Events about the blackboard.


@_stored_as("board_read")
class BoardRead(NodeEvent):
    """A task or a step's expression read these versions of the blackboard's keys."""

    versions: dict[str, int]


@_stored_as("board_written")
class BoardWritten(NodeEvent):
    """A task wrote a new version of a key."""

    key: str
    version: int


@_stored_as("board_corrected")
class BoardCorrected(NodeEvent):
    """A task changed a key that others had read. `outdated` holds the first 50 paths that built on the old value."""

    key: str
    outdated: list[str]


# Events about patterns.


@_stored_as("review_ended")
class ReviewEnded(NodeEvent):
    """A review ended. `role` is the author's."""

    role: str
    rounds: int
    revisions: int
    passed: bool


@_stored_as("vote_ended")
class VoteEnded(NodeEvent):
    """A vote chose the answer of the role `chosen`."""

    chosen: str
    dissent: list[str]
    """The roles that answered otherwise."""
    dropped: list[str]
    """For each answer that did not count, the reason."""


@_stored_as("debate_ended")
class DebateEnded(NodeEvent):
    """A debate was judged. `ended` says why the argument stopped: `agreement`, `silence`, `time` or `rounds`."""

    ended: str
    speeches: int


@_stored_as("plan_accepted")
class PlanAccepted(NodeEvent):
    """A planner's plan passed its checks. `plan` is a digest."""

    plan: str
