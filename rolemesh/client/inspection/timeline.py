"""When a step worked, and when and why it waited, from its run's history."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from rolemesh_protocol.runs.states import DecisionState, NodeState, TaskState

Event = Mapping[str, Any]
Activity = Literal["work", "failure", "queue", "limit", "backoff", "person", "inside"]
"""`failure` is work that failed. `inside` is time that passes in the steps, delegates or child run below."""

_NEXT: dict[str, Activity | None] = {
    "task_ready": "queue",
    "attempt_started": "work",
    "attempt_handed_back": "queue",
    "attempt_lost": "queue",
    "attempt_failed": "backoff",
    "attempt_suspended": "limit",
    "attempt_succeeded": None,
    "attempt_stopped": None,
    "cache_hit": None,
    "dead_letter": None,
    "step_failed": None,
    "step_cancelled": None,
}


class Interval(NamedTuple):
    activity: Activity
    start: float
    end: float


def events_by_path(history: Iterable[Event], paths: Collection[str]) -> dict[str, list[Event]]:
    """For each of these paths, its own events and those of what is directly inside it."""
    found: defaultdict[str, list[Event]] = defaultdict(list)
    for event in history:
        if path := event.get("path"):
            if path in paths:
                found[path].append(event)
            if (above := path.rpartition("/")[0]) in paths:
                found[above].append(event)
    return found


def intervals(
    path: str, state: NodeState, events: Sequence[Event], delays: Mapping[int, float], now: float
) -> list[Interval]:
    """`delays` holds the backoff after each failed attempt. What follows that is a wait in the queue."""
    end = state.ended_at or now
    if not isinstance(state, TaskState):
        whole: Activity = "person" if isinstance(state, DecisionState) else "inside"
        return [Interval(whole, state.started_at, end)] if state.started_at else []
    found: list[Interval] = []
    doing: Activity | None = None
    since = retry_at = 0.0

    def turn(activity: Activity | None, at: float) -> None:
        nonlocal doing, since
        if doing == "backoff" and since < retry_at < at:
            found.extend([Interval("backoff", since, retry_at), Interval("queue", retry_at, at)])
        elif doing and (at > since or doing in ("work", "failure")):
            found.append(Interval(doing, since, max(at, since)))
        doing, since = activity, max(at, since)

    for event in events:
        kind, at = event["type"], event["at"]
        if event["path"] != path:
            if kind == "person_asked":
                turn("person", at)
            elif kind == "task_ready" and doing != "person":
                turn("inside", at)
            elif kind.startswith("approval_") and doing == "person":
                turn("queue", at)
        elif kind == "model_call" and doing == "limit":  # No event says that an attempt went on after a limit.
            turn("work", at - (event.get("seconds") or 0))
        elif kind == "attempt_suspended" and event.get("seconds") is None:
            turn("inside", at)
        elif kind in _NEXT:
            if kind in ("attempt_failed", "attempt_lost") and doing == "work":
                doing = "failure"
            turn(_NEXT[kind], at)
            retry_at = at + delays.get(event.get("attempt", 0), 0)
    turn(None, round(end, 3))  # As the history rounds.
    return found
