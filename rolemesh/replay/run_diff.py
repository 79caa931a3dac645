"""This module compares two exported runs, step by step."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from rolemesh.replay.json_diff import differences
from rolemesh_protocol.messages.result import NO_USAGE, Usage
from rolemesh_protocol.runs.export import RunExport
from rolemesh_protocol.runs.paths import step_of

RUN = "(run)"
_CHANGES_SHOWN = 20


@dataclass(frozen=True)
class DiffSide:
    """How one step, or the whole run, ended in one of the two runs."""

    status: str
    output: Any
    error: Any
    usage: Usage
    seconds: float | None
    input: Any = None
    """Set only for the whole run."""

    @property
    def compared(self) -> dict[str, Any]:
        return {"input": self.input, "status": self.status, "error": self.error, "output": self.output}


@dataclass(frozen=True)
class StepDiff:
    """One step in both runs. A side is None if that run has no such step."""

    id: str
    """The step's name, or `(run)`."""
    a: DiffSide | None
    b: DiffSide | None
    changes: list[str]
    """The first differences in status, error and output."""


def _sides(run: RunExport) -> dict[str, DiffSide]:
    used: dict[str, Usage] = {}
    for path, node in run.nodes.items():
        if "usage" in node:
            step = step_of(path)
            used[step] = used.get(step, NO_USAGE) + Usage.model_validate(node["usage"])
    sides = {}
    for path, node in sorted(run.nodes.items(), key=lambda item: item[1].get("order", 0)):
        if path and "/" not in path:
            seconds = node["ended_at"] - node["started_at"] if {"started_at", "ended_at"} <= node.keys() else None
            output = run.value(node.get("output"))
            error = node.get("error") or node.get("handled")
            sides[path] = DiffSide(node.get("status", "new"), output, error, used.get(path, NO_USAGE), seconds)
    head = run.head
    whole = head.ended_at - head.submitted_at if head.ended_at else None
    error = head.error.model_dump() if head.error else None
    return sides | {RUN: DiffSide(head.status, run.value(head.output), error, head.usage, whole, run.value(head.input))}


def compare(first: RunExport, second: RunExport) -> Iterator[StepDiff]:
    left, right = _sides(first), _sides(second)
    for name in sorted({**left, **right}, key=lambda name: name == RUN):
        a, b = left.get(name), right.get(name)
        if a and b:
            yield StepDiff(name, a, b, list(islice(differences(a.compared, b.compared), _CHANGES_SHOWN)))
        else:
            yield StepDiff(name, a, b, [f"only in {(first if a else second).head.id}"])
