"""This module works out from a run's history when a node worked, and when and why it waited."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from rolemesh_protocol.runs import history
from rolemesh_protocol.runs.history import HistoryEvent
from rolemesh_protocol.runs.paths import parent_path
from rolemesh_protocol.runs.states import DecisionState, NodeState, Status, TaskState

Activity = Literal["work", "failure", "queue", "limit", "backoff", "person", "inside"]
"""`failure` is work that failed. `inside` is time that passes in the steps, delegates or child run below the node."""

_ACTIVITY_AFTER: dict[type[HistoryEvent], Activity | None] = {
    history.TaskReady: "queue",
    history.AttemptStarted: "work",
    history.AttemptHandedBack: "queue",
    history.AttemptLost: "queue",
    history.AttemptFailed: "backoff",
    history.AttemptSuspended: "limit",
    history.AttemptSucceeded: None,
    history.AttemptStopped: None,
    history.CacheHit: None,
    history.DeadLetterStored: None,
}


class Interval(NamedTuple):
    """A stretch of time during which a node did one thing."""

    activity: Activity
    start: float
    end: float


def events_by_path(events: Iterable[HistoryEvent], paths: Collection[str]) -> dict[str, list[HistoryEvent]]:
    """For each of these paths, return its own events and those of the nodes directly inside it."""
    found: defaultdict[str, list[HistoryEvent]] = defaultdict(list)
    for event in events:
        if path := history.path_of(event):
            if path in paths:
                found[path].append(event)
            if (above := parent_path(path)) in paths:
                found[above].append(event)
    return found


def intervals(
    path: str, state: NodeState, events: Sequence[HistoryEvent], backoffs: Mapping[int, float], now: float
) -> list[Interval]:
    """`backoffs` holds the seconds of backoff after each failed attempt. Any wait beyond that is time in the queue."""
    end = state.ended_at or now
    if not isinstance(state, TaskState):
        whole: Activity = "person" if isinstance(state, DecisionState) else "inside"
        return [Interval(whole, state.started_at, end)] if state.started_at else []
    found: list[Interval] = []
    current: Activity | None = None
    since = retry_at = 0.0

    def switch_to(activity: Activity | None, at: float) -> None:
        nonlocal current, since
        if current == "backoff" and since < retry_at < at:
            found.extend([Interval("backoff", since, retry_at), Interval("queue", retry_at, at)])
        elif current and (at > since or current in ("work", "failure")):
            found.append(Interval(current, since, max(at, since)))
        current = activity
        since = max(at, since)

    for event in events:
        is_own = history.path_of(event) == path  # Any other event is about a question or a delegate of the task.
        match event:
            case history.PersonAsked() if not is_own:
                switch_to("person", event.at)
            case history.TaskReady() if not is_own and current != "person":
                switch_to("inside", event.at)
            case history.ApprovalClosed() if not is_own and current == "person":
                switch_to("queue", event.at)
            case history.ModelCall() if is_own and current == "limit":  # No event marks the end of a wait for a limit.
                switch_to("work", event.at - (event.seconds or 0))
            case history.AttemptSuspended(seconds=None) if is_own:
                switch_to("inside", event.at)
            case history.StepEnded(status=Status.FAILED | Status.CANCELLED) if is_own:
                switch_to(None, event.at)
            case _ if is_own and type(event) in _ACTIVITY_AFTER:
                if isinstance(event, history.AttemptFailed | history.AttemptLost) and current == "work":
                    current = "failure"
                switch_to(_ACTIVITY_AFTER[type(event)], event.at)
                if isinstance(event, history.AttemptFailed):
                    retry_at = event.at + backoffs.get(event.attempt, 0)
    switch_to(None, round(end, 3))  # The history rounds its times in the same way.
    return found
