"""A run's stored nodes, as users see them."""

from collections.abc import Mapping
from dataclasses import replace

from rolemesh.client.views import StepInfo, optional_datetime
from rolemesh_protocol import ids
from rolemesh_protocol.runs.states import ChildRunState, NodeState, OnErrorState, Status, TaskState

_SHOWN_AS = {Status.READY: "queued", Status.OFFERED: "queued", Status.BACKOFF: "retrying"}


def shown_status(state: NodeState) -> str:
    return _SHOWN_AS.get(state.status, state.status.value)


def describe_steps(run_id: str, states: Mapping[str, NodeState]) -> list[StepInfo]:
    """Steps in the order in which they began, each followed by what is inside it."""

    def place(path: str) -> tuple[object, ...]:
        step, *inner = path.split("/")
        top = states.get(step)
        began = top and (top.started_at or top.ended_at)
        above = ["/".join([step, *inner[:depth]]) for depth in range(1, len(inner) + 1)]
        begun = [_begun(node) if (node := states.get(each)) else (0, 0) for each in above]
        parts = [(int(part) if part.isdigit() else -1, when, part) for part, when in zip(inner, begun, strict=True)]
        return began or float("inf"), (top and top.order) or float("inf"), step, parts

    return [describe_step(run_id, path, states[path]) for path in sorted(filter(None, states), key=place)]


def _begun(state: NodeState) -> tuple[float, float]:
    """Tasks that began together go by their numbers, not by which ended first."""
    return state.started_at or 0, state.number if isinstance(state, TaskState) else float("inf")


def describe_step(run_id: str, path: str, state: NodeState) -> StepInfo:
    info = StepInfo(
        path,
        state.kind,
        shown_status(state),
        state.error,
        optional_datetime(state.started_at),
        optional_datetime(state.ended_at),
        state.undone,
        state.outdated,
    )
    if isinstance(state, TaskState):
        begun = state.status is Status.RUNNING or (state.status is Status.SUCCEEDED and not state.cached)
        task, attempts = ids.task_id(run_id, state.number), state.attempt - 1 + begun
        return replace(info, role=state.role, task_id=task, attempts=attempts, cached=state.cached, usage=state.usage)
    if isinstance(state, ChildRunState):
        return replace(info, child=state.child, usage=state.usage)
    if isinstance(state, OnErrorState):
        return replace(info, error=state.error or state.handled)
    return info
