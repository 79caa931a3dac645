"""This module holds the result of a replay, and compares how steps and runs end with how they ended before."""

from dataclasses import dataclass, field
from typing import Any

from rolemesh.replay.json_diff import first_difference
from rolemesh.replay.recording import Recording
from rolemesh_orchestrator.engine.execution import Execution
from rolemesh_orchestrator.engine.tree import Node
from rolemesh_protocol.messages.result import NO_USAGE, AttemptError, Failure, Result, Usage
from rolemesh_protocol.runs.paths import PERSON, ROOT, UNDO
from rolemesh_protocol.runs.states import DONE, Status


@dataclass(frozen=True)
class Divergence:
    """One place where the replay differs from the recording."""

    path: str
    what: str

    def __str__(self) -> str:
        return f"{self.path or 'the run'}: {self.what}"


@dataclass
class ReplayResult:
    """How a replay ended, and where it differs from the recording."""

    status: str = "stopped"
    """The run's status, or `stopped` if the replay could not reach an end."""
    output: Any = None
    error: Failure | None = None
    divergences: list[Divergence] = field(default_factory=list)
    """In the order in which they happened."""
    not_run: dict[str, str] = field(default_factory=dict)
    """Roles whose recorded results were used instead, and why."""
    usage: Usage = NO_USAGE
    """The usage of live model calls."""

    def diverge(self, path: str, what: str) -> None:
        self.divergences.append(Divergence(path, what))


class StopReplay(Exception):
    """Raised to end the replay early, as when the recording lacks what is needed to continue."""


Ending = Result[Any] | AttemptError | Failure


def ending_changed(recorded: Ending, now: Ending) -> str | None:
    """Describe how an outcome has changed, if it has. Errors compare by code, as messages hold times and ids."""
    if isinstance(recorded, Result):
        if isinstance(now, Result):
            return first_difference({"output": recorded.output}, {"output": now.output})
        return f"it had succeeded, and now fails with {now.code}: {now.message}"
    if isinstance(now, Result):
        return f"it had failed with {recorded.code}, and now succeeds"
    return (
        None
        if recorded.code == now.code
        else f"it had failed with {recorded.code}, and now with {now.code}: {now.message}"
    )


def compare_step(result: ReplayResult, recording: Recording | None, step: Node[Any], full_path: str) -> None:
    """Note a divergence if the step ends differently, unless one has already been noted inside the step."""
    now = step.state
    recorded = recording.states.get(step.path) if recording else None
    if not (recording and recorded and step.ended) or not {recorded.status, now.status} <= {*DONE, Status.FAILED}:
        return
    if any(f"{each.path}/".startswith(f"{full_path}/") for each in result.divergences):
        return
    if Status.SKIPPED in (recorded.status, now.status):
        change = None if recorded.status is now.status else f"its status changed from {recorded.status} to {now.status}"
    else:
        before: Ending = recorded.error or Result(recording.value(recorded.output))
        change = ending_changed(before, now.error or Result(step.run.values.get(now.output)))
    if change:
        result.diverge(full_path, change)


def conclude(result: ReplayResult, root: Recording, execution: Execution, only: str | None) -> None:
    """Fill in the result when the replay is over, and compare the run's end with the recorded one."""
    run = execution.run
    if only is not None:
        if root.head.status.ended and not result.divergences:
            result.diverge(only, "the replay did not get to this task's end")
        return
    if not run.head.status.ended:
        if root.head.status.ended and not result.divergences:
            result.diverge("", f"it had {root.head.status}, and now gets to no end")
        return
    result.status = run.head.status
    result.output = run.values.get(run.head.output)
    result.error = run.head.error
    steps = execution.workflow.steps
    for path, state in root.states.items():
        is_step = path not in (ROOT, UNDO, PERSON) and "/" not in path
        if is_step and path not in steps and state.status is Status.SUCCEEDED:
            result.diverge(path, "the workflow no longer has this step")
    if root.head.status.ended:
        before = root.head.error or Result(root.value(root.head.output))
        if change := ending_changed(before, result.error or Result(result.output)):
            result.diverge("", change)
