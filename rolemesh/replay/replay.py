"""Feed an export to the engine and the attempt runner, under today's mesh.yaml and code. No store is involved."""

import asyncio
import heapq
import math
from collections import deque
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from rolemesh.replay.changes import first_difference
from rolemesh.replay.players import Players, ReachesOutside
from rolemesh.replay.recording import Tape
from rolemesh_broker.process.meshfile import for_client, read_mesh
from rolemesh_orchestrator.engine import commands
from rolemesh_orchestrator.engine.compile import Plan
from rolemesh_orchestrator.engine.lifecycle import Execution
from rolemesh_orchestrator.engine.nodes.task import Task
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.errors import Code, InvalidInput, NotFound
from rolemesh_protocol.mesh.definition import Definition
from rolemesh_protocol.messages import events, ids
from rolemesh_protocol.messages.envelope import Envelope
from rolemesh_protocol.messages.export import Export, RunExport
from rolemesh_protocol.messages.records import RunHead
from rolemesh_protocol.messages.result import NO_USAGE, RESULT, AttemptError, Failure, Result, Usage
from rolemesh_protocol.messages.waits import Approval, Suspension
from rolemesh_protocol.wording import listing

Ended = Result[Any] | AttemptError | Suspension

_OUTSIDE_CAUSES = {
    *(Code.TIMEOUT, Code.QUEUE_TIMEOUT, Code.DEADLINE_EXCEEDED, Code.WORKER_LOST, Code.UNKNOWN_ROLE),
    *(Code.PROVIDER_ERROR, Code.BUDGET_EXCEEDED, Code.CONTEXT_EXCEEDED, Code.LIMIT_TOO_SMALL, Code.MISCONFIGURED),
}
"""Failures that a recording cannot bring about again, and that are taken from it as they were."""


@dataclass(frozen=True)
class Divergence:
    path: str
    what: str

    def __str__(self) -> str:
        return f"{self.path or 'the run'}: {self.what}"


@dataclass
class Replay:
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


class _Stop(Exception):
    """There is nothing to go on with."""


class _Replayer:
    def __init__(self, export: Export, plan: Plan, players: Players, only: str | None) -> None:
        self._export, self._plan, self._players, self._only = export, plan, players, only
        self.result = Replay()
        self._runs: dict[str, tuple[Execution, RunExport | None, str]] = {}
        """With the recording of each, and the path that leads to it."""
        self._inbox: deque[events.Posted] = deque()
        self._due: list[tuple[float, int, str]] = []
        """Tasks and questions, in the order in which they ended in the recording."""
        self._order = count()
        self._tapes: dict[str, Tape] = {}
        self._now = export.root.head.submitted_at

    def _act(self, run_id: str, action: Any) -> Any:
        execution = self._runs[run_id][0]
        execution.run.now = self._now
        result = action(execution)
        while execution.run.commands:
            self._carry_out(execution.run.commands.pop(0), execution)
        return result

    def _recorded(self, run_id: str, path: str) -> tuple[dict[str, Any], RunExport | None, str]:
        _, recording, prefix = self._runs[run_id]
        return recording.nodes.get(path, {}) if recording else {}, recording, prefix + path

    def _start(self, head: RunHead, values: dict[str, bytes], recording: RunExport | None, prefix: str) -> None:
        self._runs[head.id] = (Execution(head, self._plan, values, {}), recording, prefix)
        self._inbox.append(events.Submitted(run_id=head.id))

    def _carry_out(self, command: commands.Command, execution: Execution) -> None:
        run = execution.run
        match command:
            case commands.Enqueue(ticket):
                node = self._recorded(run.id, run.tasks[ticket.task])[0]
                if ticket.choices:
                    execution.assign(ticket.task, node["role"] if node.get("role") in ticket.choices else ticket.role)
                else:
                    self._expect(ticket.task, node)
            case commands.FileApproval(Approval(status="pending", id=approval)) if approval in run.tasks:
                self._expect(approval, self._recorded(run.id, run.tasks[approval])[0])
            case commands.StartChild(head, values) if head.parent:
                node, _, where = self._recorded(run.id, head.parent.path)
                self._start(head, values, self._export.runs.get(node.get("child", "")), f"{where}/")
            case commands.Post(event):
                self._inbox.append(event)
            case commands.Deliver(key, number, settlement):
                self._tapes[key].entries[number].settlement = settlement
            case commands.Recall(path):
                node, recording, _ = self._recorded(run.id, path)
                found = recording and node.get("status") == "succeeded"
                execution.recalled(path, _result_of(node, recording) if recording and found else None, self._now)

    def _expect(self, what: str, node: dict[str, Any]) -> None:
        """What the recording never finished comes last, as something else may end the run first."""
        finished = node.get("status") in ("succeeded", "failed")
        heapq.heappush(self._due, (node["ended_at"] if finished else math.inf, next(self._order), what))

    async def play(self) -> None:
        root = self._export.root
        kept = {"format", "id", "workflow", "priority", "input", "metadata", "traceparent", "submitted_at", "pinned"}
        head = RunHead.model_validate(root.head.model_dump(include=kept | {"inheritance", "forked_from"}))
        self._start(head, {digest: jsonvalue.dumps(value) for digest, value in root.values.items()}, root, "")
        try:
            while self._inbox or self._due:
                if self._inbox:
                    self._deliver(self._inbox.popleft())
                else:
                    await self._take(heapq.heappop(self._due)[2])
        except _Stop:
            return
        if self._only is None:
            self._conclude(head, self._runs[head.id][0].run.values.get(head.output))

    def _conclude(self, head: RunHead, output: Any) -> None:
        result, root = self.result, self._export.root
        result.status, result.output, result.error = head.status, output, head.error
        if root.head.status.ended:
            then = _facts(root.value(root.head.output), root.head.error and root.head.error.code)
            if change := first_difference(then, _facts(output, head.error and head.error.code)):
                result.divergences.append(Divergence("", change))

    def _deliver(self, event: events.Posted) -> None:
        match event:
            case events.Submitted():
                self._act(event.run_id, lambda run: run.submitted(self._now))
                if (
                    (recording := self._runs[event.run_id][1])
                    and recording.head.handover
                    and not recording.head.numbered > 1
                ):
                    self._act(event.run_id, lambda run: run.hand_over(recording.head.handover))
            case events.ChildEnded() | events.ChildWaiting() if event.parent.run_id in self._runs:
                self._act(event.parent.run_id, lambda run: run.child_event(event))
            case events.Cancel():
                self._act(event.run_id, lambda run: run.cancel(gently=event.gently))
            case events.HandOver():
                self._act(self._export.run, lambda run: run.hand_over(event.reason))

    def _diverge(self, where: str, what: str) -> _Stop:
        if self._wanted(where) or not self.result.divergences:
            self.result.divergences.append(Divergence(where, what))
        return _Stop()

    def _wanted(self, where: str) -> bool:
        return self._only is None or f"{where}/".startswith(f"{self._only}/")

    async def _take(self, what: str) -> None:
        run_id = ids.run_of(what)
        run = self._runs[run_id][0].run
        subject = run.nodes.get(run.tasks.get(what, "?"))
        if subject is None or subject.ended:
            return
        node, recording, where = self._recorded(run_id, subject.path)
        if node.get("status") == "cancelled" and not self.result.divergences and self._cut_short(run_id, what, node):
            return
        if not isinstance(subject, Task):
            self._decide(what, recording.value(node.get("approval")) if recording else None, where)
            return
        if not (offered := self._act(run_id, lambda run: run.offer(what))):
            return
        request = Envelope.decode(offered.envelope)
        if recording:
            request = request.model_copy(update={"thread": recording.head.thread})
        ended = await self._attempt(request, subject, node, recording, where)
        if isinstance(ended, AttemptError):
            ended = ended.model_copy(update={"retryable": False})
        self._act(run_id, lambda run: run.offer_event(events.Replied(offered.offer, request.receiver, None, ended)))
        if subject.state.status == "backoff":  # It stepped aside, or wrote to the board out of turn.
            self._now = max(self._now, subject.state.wake_at or 0)
            self._act(run_id, lambda run: run.advance(self._now))
        if where == self._only and subject.ended:
            self.result.status, self.result.error = subject.state.status, subject.state.error
            self.result.output = run.values.get(subject.state.output)
            raise _Stop

    def _cut_short(self, run_id: str, what: str, node: dict[str, Any]) -> bool:
        """The recording's clocks or its owner stopped this, so do the same."""
        self._now = max(self._now, node.get("ended_at", 0))
        for each in self._runs:
            self._act(each, lambda run: run.advance(self._now))
        run = self._runs[run_id][0].run
        if not (self._inbox or run.nodes[run.tasks.get(what, "")].ended or what not in run.tasks):
            if self._export.root.head.status != "cancelled":
                return False
            self._act(self._export.run, lambda run: run.cancel())
        return True

    def _decide(self, approval: str, recorded: dict[str, Any] | None, where: str) -> None:
        run_id = ids.run_of(approval)
        run = self._runs[run_id][0].run
        asked = run.values.get(run.nodes[run.tasks[approval]].state.approval)
        if recorded is None or first_difference(recorded["arguments"], asked["arguments"]):
            about = f"a call to {asked['tool']}" if asked["tool"] else "a question"
            raise self._diverge(where, f"a person is asked about {about} that the recording has no decision on")
        if recorded["status"] == "expired":
            run.nodes[run.tasks[approval]].timer()
            self._act(run_id, Execution.settle)
        elif recorded["status"] in ("pending", "cancelled"):
            raise _Stop
        else:
            fields = {name: recorded[name] for name in ("by", "note", "answer")}
            self._act(
                run_id, lambda run: run.decide(events.Decide(approval=approval, verdict=recorded["status"], **fields))
            )

    async def _attempt(
        self, request: Envelope, task: Task, node: dict[str, Any], recording: RunExport | None, where: str
    ) -> Ended:
        values = task.run.values
        payload, then = values.get(task.state.input), _outcome_of(node, recording) if recording else None
        changed = first_difference(recording.value(node.get("input")), payload) if recording and node else None
        if then and (not self._wanted(where) or node.get("cached")):
            return then
        if then and isinstance(then, AttemptError) and then.code in _OUTSIDE_CAUSES and not self._players.live_model:
            return then
        if task.state.turn == 1 and (changed or not node):
            self._diverge(where, f"its input changed: {changed}" if node else "the recording has no such task")
        key = task.state.key
        if key not in self._tapes:
            journal = self._export.journals.get(node.get("key", ""), [])
            self._tapes[key] = Tape(journal, self._players.live_model, self._players.contract, values.encoded)
        tape, used = self._tapes[key], self._tapes[key].usage
        # As the attempt that gave the recorded outcome, with a journal to load.
        attempt = max(1, node.get("attempt", 1) - (node.get("status") == "failed"))
        again = {"attempt": attempt, "idempotency_key": node.get("key", key), "msg_id": f"{request.task_id}.0"}
        try:
            outcome = await asyncio.create_task(
                self._players.play(
                    request.model_copy(update=again | {"deadline": None}),
                    jsonvalue.loads(jsonvalue.dumps(payload)),
                    tape,
                )
            )
        except ReachesOutside as outside:
            self.result.not_run[request.receiver] = f"its own code {outside}"
            if then is None or changed:
                raise self._diverge(where, f"role {request.receiver} cannot be replayed, as it {outside}") from None
            return then
        self.result.usage += tape.usage - used
        if tape.unrecorded:
            raise self._diverge(where, tape.unrecorded[0]) if then or not node else _Stop()
        said = jsonvalue.loads(outcome.payload)
        if outcome.suspended:
            return Suspension.model_validate(said)
        now = outcome.error or RESULT.validate_python(said)
        if then and (change := first_difference(_facts_of(then), _facts_of(now))):
            self._diverge(where, change + (f" ({outcome.error.message})" if outcome.error else ""))
        return now


def _result_of(node: dict[str, Any], recording: RunExport) -> Result[Any]:
    return RESULT.validate_python(
        {"output": recording.value(node.get("output")), **(recording.value(node.get("notes")) or {})}
    )


def _outcome_of(node: dict[str, Any], recording: RunExport) -> Result[Any] | AttemptError | None:
    if node.get("status") == "failed":
        return AttemptError(code=node["error"]["code"], message=node["error"]["message"])
    return _result_of(node, recording) if node.get("status") == "succeeded" else None


def _facts(output: Any, code: Any) -> dict[str, Any]:
    return {"error": code, "output": output}


def _facts_of(ended: Result[Any] | AttemptError) -> dict[str, Any]:
    return _facts(None, ended.code) if isinstance(ended, AttemptError) else _facts(ended.output, None)


def read_export(path: str | Path) -> Export:
    try:
        return Export.decode(Path(path).read_text("utf-8-sig"))
    except OSError as error:
        raise InvalidInput(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InvalidInput(
            f"{path} is not UTF-8 text. Write it with `rolemesh runs export RUN --output FILE`"
        ) from None
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {error}") from None


def replay(
    export: Export | str | Path,
    mesh_file: str | Path = "mesh.yaml",
    *,
    task: str | None = None,
    live_model: bool = False,
    debug: bool = False,
    whole_process: bool = False,
) -> Replay:
    """Run a recorded run, or only the task at the path `task`, on its recorded model and tool results."""
    recording = export if isinstance(export, Export) else read_export(export)
    document = read_mesh(Path(mesh_file), for_client)
    plan = Plan(Definition.of(document.mesh).encode())
    plan.workflow(recording.root.head.workflow)
    if task is not None and task not in (known := list(_task_paths(recording, recording.root, ""))):
        raise NotFound(f"run {recording.run} has no task at {task!r}. It has: {listing(known)}")
    players = Players(document, Path(mesh_file), live_model=live_model, debug=debug, whole_process=whole_process)
    replayer = _Replayer(recording, plan, players, task)

    async def play() -> None:
        async with players.resources:
            await replayer.play()

    asyncio.run(play())
    return replayer.result


def _task_paths(export: Export, run: RunExport, prefix: str) -> Any:
    for path, node in run.nodes.items():
        if node["kind"] == "task":
            yield prefix + path
        elif child := export.runs.get(node.get("child", "")):
            yield from _task_paths(export, child, f"{prefix}{path}/")
