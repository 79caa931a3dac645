"""This module turns a run's stored node states into the StepInfo values that users see."""

from collections.abc import Mapping
from functools import partial
from math import inf

from rolemesh.client.views import StepInfo, optional_datetime
from rolemesh_protocol import ids
from rolemesh_protocol.runs.states import ChildRunState, NodeState, OnErrorState, Status, TaskState

_SHOWN_AS = {Status.READY: "queued", Status.OFFERED: "queued", Status.BACKOFF: "retrying"}


def shown_status(state: NodeState) -> str:
    return _SHOWN_AS.get(state.status, state.status.value)


def describe_steps(run_id: str, states: Mapping[str, NodeState]) -> list[StepInfo]:
    """Return the steps in the order in which they began, each followed by the nodes inside it."""

    def sort_key(path: str) -> tuple[object, ...]:
        step, *inner = path.split("/")
        top = states.get(step)
        began = top and (top.started_at or top.ended_at)
        key: list[object] = [began or inf, (top and top.order) or inf, step]
        prefix = step
        for part in inner:
            prefix = f"{prefix}/{part}"
            index = int(part) if part.isdigit() else -1
            key.append((index, _start_order(states[prefix]) if prefix in states else (0, 0), part))
        return tuple(key)

    return [describe_step(run_id, path, states[path]) for path in sorted(filter(None, states), key=sort_key)]


def _start_order(state: NodeState) -> tuple[float, float]:
    """Tasks that began together are ordered by their numbers, and not by which ended first."""
    return state.started_at or 0, state.number if isinstance(state, TaskState) else inf


def describe_step(run_id: str, path: str, state: NodeState) -> StepInfo:
    describe = partial(
        StepInfo,
        path=path,
        kind=state.kind,
        status=shown_status(state),
        error=state.error,
        started_at=optional_datetime(state.started_at),
        ended_at=optional_datetime(state.ended_at),
        undone=state.undone,
        outdated=state.outdated,
    )
    if isinstance(state, TaskState):
        begun = state.status is Status.RUNNING or (state.status is Status.SUCCEEDED and not state.cached)
        attempts = state.attempt if begun else state.attempt - 1
        task = ids.task_id(run_id, state.number)
        return describe(role=state.role, task_id=task, attempts=attempts, cached=state.cached, usage=state.usage)
    if isinstance(state, ChildRunState):
        return describe(child=state.child, usage=state.usage)
    if isinstance(state, OnErrorState):
        return describe(error=state.error or state.handled)
    return describe()
