"""A pattern is a plain function of its tasks' results, run again from the top whenever a round of tasks has ended.

A pattern therefore needs little state besides its tasks, and a new leader can continue it from them.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from rolemesh_orchestrator.engine.nodes.suspension import SuspendableTask
from rolemesh_orchestrator.engine.tasks import results
from rolemesh_orchestrator.engine.tasks.spec import Renderable, TaskSpec
from rolemesh_orchestrator.engine.tree import Node
from rolemesh_protocol.errors import Code, RolemeshError
from rolemesh_protocol.messages.envelope import describe_errors
from rolemesh_protocol.messages.result import Failure
from rolemesh_protocol.runs.states import NodeState, PatternState, Status, TaskState

M = TypeVar("M", bound=BaseModel)


@dataclass(frozen=True)
class PatternSpec:
    """What every pattern needs: the step's input, and the task spec for each role."""

    input: Renderable
    role: Callable[[str], TaskSpec]


@dataclass(frozen=True)
class TaskRequest:
    """A task that a pattern asks for."""

    role: str
    input: Any
    briefing: dict[str, Any] | None = None
    continues: Node[Any] | None = None
    """A task whose journal, idempotency key and round this one shares."""


class _Pending(Exception):
    """Raised to leave `decide` while the tasks of a round are under way."""


class TaskFailed(Exception):
    """Raised to leave `decide` when a task that the pattern cannot do without has failed."""

    def __init__(self, error: Failure) -> None:
        self.error = error


def expecting(answer: type[BaseModel], *, insists: bool = True) -> dict[str, Any]:
    """The briefing that tells a role which shape its answer should have. With `insists`, the shape is required."""
    return {"expects": answer.model_json_schema(), "insists": insists}


def is_empty(output: Any) -> bool:
    return output is None or output in ([], {}) or (isinstance(output, str) and not output.strip())


def comparable(value: Any) -> Any:
    """Normalise an answer, so that case, spacing and 1 against 1.0 make no difference."""
    if isinstance(value, dict):
        return {key: comparable(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(comparable, value))
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return " ".join(value.casefold().split()) if isinstance(value, str) else value


class Pattern(Node[PatternState]):
    """The base class of the patterns. A subclass writes `decide` as if `ask` waited for its tasks."""

    defers_effects = True

    def __init__(self, kind: Any, spec: PatternSpec) -> None:
        super().__init__(PatternState(kind=kind))
        self._spec = spec
        self._active: set[str] = set()
        self._to_start: set[str] = set()

    @abstractmethod
    def decide(self) -> None:
        """Call `ask` for each round, and then end the node. Each call must ask for the same rounds as the last."""

    def spec_for(self, key: str, role: str) -> TaskSpec:
        return self._spec.role(role)

    def rebuild(self, key: str, stored: NodeState) -> Node[Any]:
        assert isinstance(stored, TaskState)
        return SuspendableTask(self.spec_for(key, stored.role))

    def handles(self, child: Node[Any]) -> bool:
        return self.tolerates(child.key) or self.failure_is_handled

    def on_restored(self) -> None:
        self._active = {key for key, child in self.children.items() if not child.ended}

    def undo_targets(self) -> list[Node[Any]]:
        return [self] if self.succeeded else []

    @property
    def input(self) -> Any:
        return self.run.values.get(self.state.input)

    def output_of(self, task: Node[Any]) -> Any:
        return self.run.values.get(task.state.output)

    def read(self, task: Node[Any], answer: type[M]) -> M:
        """Parse a task's output. Raises if it does not have the expected shape."""
        try:
            return answer.model_validate(self.output_of(task))
        except ValidationError as error:
            raise self.unusable(task, f"gave no valid {answer.__name__}: {describe_errors(error)}") from None

    def unusable(self, task: Node[Any], fault: str) -> RolemeshError:
        """Note that the task's answer is invalid, and return the error to raise."""
        self.state.unusable = task.key
        return RolemeshError(f"role {task.state.role} {fault}", code=Code.INVALID_OUTPUT)

    def start(self) -> None:
        if self.state.unusable:
            self.children[self.state.unusable].drop()
        elif self.state.stalemate:
            self.after_stalemate()
        self.begin()
        self.state.stalemate = False
        self.state.unusable = self.state.detail = None
        # A failed task is not started again if the pattern has already continued without it.
        failed = (key for key, child in self.children.items() if child.state.status is Status.FAILED)
        self._to_start = {key for key in failed if not self.tolerates(key)}
        self._advance()

    def after_stalemate(self) -> None:
        """Prepare to start again, after the tasks' answers led to no result. By default all tasks are made anew."""
        for child in list(self.children.values()):
            child.drop()

    def on_child_ended(self, child: Node[Any]) -> None:
        self._active.discard(child.key)
        self._advance()

    def _advance(self) -> None:
        if self._active:
            return
        self.mark_changed()
        try:
            self.state.input = self.state.input or self.run.values.put(self._spec.input.render(self.scope()))
            self.decide()
        except _Pending:
            if not self._active:
                self.end_halted()
        except TaskFailed as failed:
            self.fail(failed.error)
        except RolemeshError as error:
            self.state.stalemate = not self.state.unusable
            self.fail(error)

    def ask(self, requests: Mapping[str, TaskRequest], *, late: bool = False) -> dict[str, Node[Any]]:
        """Run one round of tasks, and return those that succeeded. If `late`, start none that has not begun."""
        missing = [] if late else [key for key in requests if key not in self.children]
        if missing and self.state.halt:
            raise _Pending
        # Make all tasks before attaching any, because making one can fail.
        for key, task in [(key, self._task(key, requests[key])) for key in missing]:
            self.add(key, task)
        return self.run_children(list(requests), late=late)

    def ask_one(self, key: str, request: TaskRequest) -> Node[Any]:
        return self.ask({key: request})[key]

    def _task(self, key: str, request: TaskRequest) -> Node[Any]:
        task = SuspendableTask(self.spec_for(key, request.role))
        task.state.input = self.run.values.put(request.input)
        task.state.briefing = self.run.values.put(request.briefing) if request.briefing else None
        if request.continues:
            task.state.key = request.continues.state.key
            task.state.round = request.continues.state.round
        return task

    def add(self, key: str, child: Node[Any]) -> None:
        """Attach a child. It starts with the next call of `run_children` that names it."""
        child.attach(self.run, self, key)
        self._to_start.add(key)

    def _is_due(self, key: str) -> bool:
        return key in self._to_start or self.children[key].state.status is Status.CANCELLED

    def run_children(self, keys: list[str], *, late: bool = False) -> dict[str, Node[Any]]:
        """Start the children that are due, and raise _Pending. If none is due, return those that succeeded."""
        starting = [key for key in keys if not late and self._is_due(key)]
        if starting and not self.state.halt:
            self._to_start.difference_update(starting)
            self._active.update(starting)
            for key in starting:
                self.children[key].start()
        if starting:
            raise _Pending
        ended = [self.children[key] for key in keys if key in self.children]
        for child in ended:
            if child.state.status is Status.FAILED and not self.tolerates(child.key):
                raise TaskFailed(child.state.error)
        return {child.key: child for child in ended if child.succeeded}

    def adopt(self, task: Node[Any], output: str | None = None, **notes: Any) -> None:
        """End with this task's result. Only its effects apply, not those of drafts or of outvoted answers."""
        own = self.run.values.get(task.state.notes) or {}
        stored = self.run.values.put(own | notes) if own or notes else None
        results.apply_effects(task, own)
        self.succeed(output or task.state.output, stored)
