"""What a replay finds, and the comparisons of endings that lead to it."""

from dataclasses import dataclass, field
from typing import Any

from rolemesh.replay.json_diff import first_difference
from rolemesh.replay.recording import Recording
from rolemesh_orchestrator.engine.execution import Execution
from rolemesh_orchestrator.engine.nodes.base import Node
from rolemesh_protocol.messages.result import NO_USAGE, AttemptError, Failure, Result, Usage
from rolemesh_protocol.runs.states import DONE, Status


@dataclass(frozen=True)
class Divergence:
    path: str
    what: str

    def __str__(self) -> str:
        return f"{self.path or 'the run'}: {self.what}"


@dataclass
class ReplayResult:
    status: str = "stopped"
    """`stopped` if the recording ran out."""
    output: Any = None
    error: Failure | None = None
    divergences: list[Divergence] = field(default_factory=list)
    """In the order in which they happened."""
    not_run: dict[str, str] = field(default_factory=dict)
    """Roles whose recorded results were used instead, and why."""
    usage: Usage = NO_USAGE
    """Of live model calls."""

    def diverge(self, path: str, what: str) -> None:
        self.divergences.append(Divergence(path, what))


class StopReplay(Exception):
    """There is nothing to go on with."""


Ending = Result[Any] | AttemptError | Failure


def ending_changed(then: Ending, now: Ending) -> str | None:
    """Errors are compared by code, as their messages hold times and ids."""
    if isinstance(then, Result):
        if isinstance(now, Result):
            return first_difference({"output": then.output}, {"output": now.output})
        return f"it had succeeded, and now fails with {now.code}: {now.message}"
    if isinstance(now, Result):
        return f"it had failed with {then.code}, and now succeeds"
    return None if then.code == now.code else f"it had failed with {then.code}, and now with {now.code}: {now.message}"


def compare_step(result: ReplayResult, recording: Recording | None, step: Node[Any], where: str) -> None:
    """For what the engine works out itself. A difference inside the step has been named already."""
    now = step.state
    then = recording.states.get(step.path) if recording else None
    if not (recording and then and step.ended) or not {then.status, now.status} <= {*DONE, Status.FAILED}:
        return
    if any(f"{each.path}/".startswith(f"{where}/") for each in result.divergences):
        return
    if Status.SKIPPED in (then.status, now.status):
        change = None if then.status is now.status else f"its status changed from {then.status} to {now.status}"
    else:
        before: Ending = then.error or Result(recording.value(then.output))
        change = ending_changed(before, now.error or Result(step.run.values.get(now.output)))
    if change:
        result.diverge(where, change)


def conclude(result: ReplayResult, root: Recording, execution: Execution, only: str | None) -> None:
    run = execution.run
    if only is not None:
        if root.head.status.ended and not result.divergences:
            result.diverge(only, "the replay did not get to this task's end")
        return
    if not run.head.status.ended:
        if root.head.status.ended and not result.divergences:
            result.diverge("", f"it had {root.head.status}, and now gets to no end")
        return
    result.status, result.output, result.error = run.head.status, run.values.get(run.head.output), run.head.error
    steps = execution.workflow.steps
    for path, state in root.states.items():
        if (
            path
            and not path.startswith("!")
            and "/" not in path
            and path not in steps
            and state.status is Status.SUCCEEDED
        ):
            result.diverge(path, "the workflow no longer has this step")
    if root.head.status.ended:
        before = root.head.error or Result(root.value(root.head.output))
        if change := ending_changed(before, result.error or Result(result.output)):
            result.diverge("", change)
