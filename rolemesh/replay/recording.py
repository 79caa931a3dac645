"""A recording is one run of an export. This module reads exports, and looks up what their nodes did."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from rolemesh_protocol.errors import InvalidInput
from rolemesh_protocol.messages.result import RESULT, AttemptError, Result
from rolemesh_protocol.messages.waits import Approval
from rolemesh_protocol.runs import history
from rolemesh_protocol.runs.calls import JournalEntry
from rolemesh_protocol.runs.export import Export, RunExport
from rolemesh_protocol.runs.paths import ROOT, parent_path
from rolemesh_protocol.runs.records import RunStatus
from rolemesh_protocol.runs.states import ChildRunState, DecisionState, NodeState, Status, TaskState

S = TypeVar("S", bound=NodeState)
E = TypeVar("E", bound=history.HistoryEvent)
_AGAIN = "Write it again with `rolemesh runs export RUN --output FILE`"


def read_export(path: str | Path) -> Export:
    try:
        export = Export.decode(Path(path).read_text("utf-8-sig"))
        for run in export.runs.values():
            _check(run)
    except OSError as error:
        raise InvalidInput(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InvalidInput(f"{path} is not UTF-8 text. {_AGAIN}") from None
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {error}. {_AGAIN}") from None
    return export


def _check(run: RunExport) -> None:
    try:
        holders = [run.head, *run.states().values()]
    except ValidationError:
        raise InvalidInput(f"a step of run {run.head.id} is damaged") from None
    named = {getattr(each, name, None) for each in holders for name in ("input", "output", "notes", "approval")}
    if named - {None} - run.values.keys():
        raise InvalidInput(f"run {run.head.id} lacks some of its values")


class Recording:
    """One run of an export, with its states and history events by path."""

    def __init__(self, export: Export, run_id: str) -> None:
        run = export.runs[run_id]
        self._export = export
        self.head = run.head
        self.value = run.value
        self.states = run.states()
        self.journals = export.journals
        self._approvals = {approval.id: approval for approval in run.approvals}
        events = [history.parse(stored) for stored in run.history]
        self._events: defaultdict[str | None, list[history.HistoryEvent]] = defaultdict(list)
        for event in events:
            self._events[history.path_of(event)].append(event)
        self.began = run.head.due_at
        """When the run was last started or resumed. Its deadline counts from then."""
        for event, following in pairwise(events):
            could_resume = isinstance(event, history.RunEnded) and event.status is not RunStatus.SUCCEEDED
            if could_resume and following.at <= (run.head.ended_at or following.at):
                self.began = following.at

    def events(self, kind: type[E], path: str | None = None) -> list[E]:
        return [event for event in self._events[path] if isinstance(event, kind)]

    def state(self, path: str, kind: type[S]) -> S | None:
        state = self.states.get(path)
        return state if isinstance(state, kind) else None

    def child(self, path: str) -> "Recording | None":
        state = self.state(path, ChildRunState)
        return Recording(self._export, state.child) if state and state.child in self._export.runs else None

    def journal(self, task: TaskState) -> list[JournalEntry]:
        return self.journals.get(task.key, [])

    def outcome(self, path: str) -> Result[Any] | AttemptError | None:
        state = self.states.get(path)
        if state and state.status is Status.FAILED and state.error:
            return AttemptError(code=state.error.code, message=state.error.message)
        if state and state.status is Status.SUCCEEDED:
            return RESULT.validate_python({"output": self.value(state.output), **(self.value(state.notes) or {})})
        return None

    def take_decision(self, path: str) -> Approval | None:
        """The recorded question at this path. An approved retry has left the tree, so each is taken once by its id."""
        if (state := self.state(path, DecisionState)) and state.approval:
            return Approval.model_validate(self.value(state.approval))
        for closed in self.events(history.ApprovalClosed, path):
            if closed.status == "approved" and closed.approval in self._approvals:
                return self._approvals.pop(closed.approval)
        return None

    def decision_on(self, call: Approval, task: str) -> Approval | None:
        """The last recorded question about the same tool call in the task at this path, wherever it came."""
        paths = (path for path in self.states if parent_path(path) == task)
        asked = [state.approval for path in paths if (state := self.state(path, DecisionState)) and state.approval]
        for recorded in (Approval.model_validate(self.value(each)) for each in reversed(asked)):
            if (recorded.kind, recorded.tool, recorded.arguments) == ("tool", call.tool, call.arguments):
                return recorded
        return None

    @property
    def handover_before_start(self) -> str | None:
        """Why its thread was with a person, if the run was handed over before its graph had started."""
        graph = self.states.get(ROOT)
        handovers = self.events(history.HandedOver)
        return handovers[-1].reason if handovers and graph and graph.started_at is None else None

    @property
    def cancelled_at(self) -> float | None:
        requests = self.events(history.CancelRequested)
        return requests[-1].at if requests and self.head.status == "cancelled" else None

    def task_paths(self) -> Iterator[str]:
        for path, state in self.states.items():
            if isinstance(state, TaskState):
                yield path
            elif child := self.child(path):
                yield from (f"{path}/{inner}" for inner in child.task_paths())
