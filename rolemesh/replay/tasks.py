"""Play one task again, and say how it differs from its recording."""

from dataclasses import dataclass
from typing import Any

from rolemesh.replay.journal import RecordedJournal
from rolemesh.replay.json_diff import first_difference
from rolemesh.replay.recording import Recording
from rolemesh.replay.result import ReplayResult, StopReplay, ending_changed
from rolemesh.replay.roles import ReplayRoles, SandboxViolation
from rolemesh_orchestrator.engine.nodes.task import Task
from rolemesh_protocol import ids, jsonvalue
from rolemesh_protocol.errors import Code
from rolemesh_protocol.messages.envelope import Envelope
from rolemesh_protocol.messages.result import RESULT, AttemptError, Result
from rolemesh_protocol.messages.waits import Settlement, Suspension
from rolemesh_protocol.runs.states import Status, TaskState

_OUTSIDE_CAUSES = {
    *(Code.TIMEOUT, Code.QUEUE_TIMEOUT, Code.DEADLINE_EXCEEDED, Code.WORKER_LOST, Code.UNKNOWN_ROLE),
    *(Code.PROVIDER_ERROR, Code.BUDGET_EXCEEDED, Code.CONTEXT_EXCEEDED, Code.LIMIT_TOO_SMALL, Code.MISCONFIGURED),
    *(Code.JOURNAL_MISMATCH, Code.STALE_WRITE),
}
"""Failures that a recording cannot bring about again, and that are taken from it as they were."""


@dataclass(frozen=True)
class MatchedTask:
    """A task of the replay, and the recorded run that should have one at the same path."""

    task: Task
    recording: Recording | None
    where: str
    """Its path from the top run."""

    @property
    def then(self) -> TaskState | None:
        return self.recording.state(self.task.path, TaskState) if self.recording else None

    @property
    def has_waits_ahead(self) -> bool:
        """The recorded task went on to a delegate, or to a question that stayed open."""
        entries = self.recording.journal(self.then) if self.recording and self.then else []
        waits = {each.key: each for each in entries if each.kind in ("delegation", "question")}.values()
        unsettled = (each for each in waits if each.kind == "delegation" or not each.settlement)
        return any(str(each.number) not in self.task.children for each in unsettled)

    def restore_circumstances(self) -> None:
        """Bring back what no code decides: an input that a person corrected, and who won a race for the board."""
        task, then, recording = self.task, self.then, self.recording
        if not (then and recording) or task.state.turn:
            return
        earlier = {event["input"] for event in recording.events("task_ready", task.path)} - {then.input}
        if task.state.input in earlier:
            task.correct(recording.value(then.input))
        if then.read:
            task.run.board.note_reading(task, then.read)
            read = task.state.read or {}
            for key, cell in read.items():
                if (then.read[key].version, not then.read[key].value) != (cell.version, not cell.value):
                    read[key], task.state.briefed = then.read[key], True
                    task.run.values.put(recording.value(read[key].value))

    def as_recorded(self, request: Envelope) -> Envelope:
        """As the attempt that gave the recorded outcome. The first offer of a task would load no journal."""
        same: dict[str, Any] = {"msg_id": ids.offer_id(request.task_id, 0), "deadline": None}
        if self.recording and (then := self.then):
            head = self.recording.head
            same |= {"run_id": head.id, "task_id": ids.task_id(head.id, then.number), "thread": head.thread}
            same |= {"attempt": max(1, then.attempt - (then.status is Status.FAILED)), "idempotency_key": then.key}
        return request.model_copy(update=same)


class TaskReplayer:
    def __init__(self, players: ReplayRoles, result: ReplayResult, only: str | None) -> None:
        self._players, self._result, self._only = players, result, only
        self._tapes: dict[str, RecordedJournal] = {}
        self._compared: set[str] = set()

    def deliver(self, key: str, number: int, settlement: Settlement) -> None:
        self._tapes[key].entries[number].settlement = settlement

    def _is_chosen(self, where: str) -> bool:
        return self._only is None or f"{where}/".startswith(f"{self._only}/")

    def _leads_to_chosen(self, where: str) -> bool:
        return self._only is not None and self._only.startswith(f"{where}/")

    def _input_changed(self, pair: MatchedTask) -> bool:
        task, change = pair.task, "the recording has no such task"
        if pair.recording and (then := pair.then):
            difference = first_difference(pair.recording.value(then.input), task.run.values.get(task.state.input))
            if difference is None:
                return False
            change = f"its input changed: {difference}"
        if pair.where not in self._compared:
            self._compared.add(pair.where)
            self._result.diverge(pair.where, change)
        return True

    async def play(self, pair: MatchedTask, request: Envelope) -> Result[Any] | AttemptError | Suspension | None:
        """None for a task that was cut short in the recording, and gets no further now."""
        task, where, result = pair.task, pair.where, self._result
        then = pair.recording.outcome(task.path) if pair.recording and pair.then else None
        if not (self._is_chosen(where) or self._leads_to_chosen(where)) and pair.then:
            return then
        changed = self._input_changed(pair)
        from_outside = isinstance(then, AttemptError) and then.code in _OUTSIDE_CAUSES
        if not changed and pair.then and pair.then.cached:
            return then
        if not changed and from_outside and not self._players.live_model and not self._leads_to_chosen(where):
            return then

        if task.state.key not in self._tapes:
            journal = pair.recording.journal(pair.then) if pair.recording and pair.then else []
            journals = pair.recording.journals if pair.recording else {}
            self._tapes[task.state.key] = RecordedJournal(
                journal, self._players.live_model, self._players.contract, journals, task.run.values.encoded
            )
        tape = self._tapes[task.state.key]
        payload, used = jsonvalue.loads(tape.values[task.state.input]) if task.state.input else None, tape.usage
        try:
            outcome = await self._players.play(pair.as_recorded(request), payload, tape, chosen=self._is_chosen(where))
        except SandboxViolation as outside:
            result.not_run[request.receiver] = f"its own code {outside}"
            if changed:
                raise StopReplay from None
            return then
        finally:
            result.usage += tape.usage - used

        if departure := tape.departure:
            if not (then or changed or pair.has_waits_ahead):
                return None
            result.diverge(where, departure)
            raise StopReplay
        said = jsonvalue.loads(outcome.payload)
        if outcome.suspended:
            return Suspension.model_validate(said)
        now = outcome.error or RESULT.validate_python(said)
        if then and (change := ending_changed(then, now)):
            result.diverge(where, change)
        return now.model_copy(update={"retryable": False}) if isinstance(now, AttemptError) else now
