"""One batch in the making: run the engine on a run, and carry out what it commands."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import structlog

from rolemesh_broker.queues.message import OutgoingEnvelope
from rolemesh_broker.store.leader.commit import Commit
from rolemesh_broker.store.leader.store import LeadershipLost
from rolemesh_orchestrator.engine import commands
from rolemesh_orchestrator.engine.execution import Execution
from rolemesh_orchestrator.service.batches.time_slice import TimeSlice
from rolemesh_orchestrator.service.batches.triggers import Triggers
from rolemesh_orchestrator.service.dispatch.breaker import CircuitBreaker
from rolemesh_orchestrator.service.dispatch.dispatcher import Dispatcher
from rolemesh_orchestrator.service.dispatch.result_cache import ResultCache
from rolemesh_orchestrator.service.dispatch.role_pools import RolePools
from rolemesh_orchestrator.service.dispatch.tickets import TicketRegistry
from rolemesh_orchestrator.service.runs.cache import RunCache
from rolemesh_protocol import ids, jsonvalue
from rolemesh_protocol.bounds import MAX_ERROR_CHARS, MIB
from rolemesh_protocol.errors import Code, RolemeshError, Unavailable
from rolemesh_protocol.inbox.events import Submitted
from rolemesh_protocol.memory import SPARE_TURNS, encode_turn
from rolemesh_protocol.mesh.guarded_text import GuardedText, guards_of
from rolemesh_protocol.mesh.model import Mesh
from rolemesh_protocol.messages.result import Failure, Usage
from rolemesh_protocol.messages.waits import Approval
from rolemesh_protocol.runs import webhook_events as announcements
from rolemesh_protocol.runs.records import DeadLetter, RunHead, RunStatus
from rolemesh_protocol.runs.webhook_events import WebhookEvent

log = structlog.get_logger()

_FULL_BYTES = 16 * MIB


@dataclass(frozen=True)
class Parts:
    """What the leader keeps from one batch to the next."""

    mesh: Mesh
    memory: RunCache
    board: TicketRegistry
    dispatcher: Dispatcher
    cache: ResultCache
    pools: RolePools
    triggers: Triggers
    breakers: Mapping[str, CircuitBreaker]
    revisions: dict[str, str]
    """That of each role's newest live worker."""


class Batch:
    def __init__(self, parts: Parts, commit: Commit, now: float) -> None:
        self.parts = parts
        self.commit = commit
        self.now = now
        self.approvals: dict[str, Approval] = {}
        """Those that this batch has changed."""
        self.inheriting: set[str] = set()
        """Runs that go to a person because their thread was with one. It may have been released since."""
        self.letters: list[DeadLetter] = []
        self.reported: list[tuple[str, Usage]] = []
        self.outgoing: list[OutgoingEnvelope] = []
        self.slice = TimeSlice()
        """That of the job in hand."""
        self.counted_bytes = 0
        """The commit's size when the last job ended."""
        self.is_full = False
        self._held_roles = self._find_held_roles()

    def count_new_bytes(self) -> int:
        """What the commit has grown by since the last call."""
        new = self.commit.size - self.counted_bytes
        if new:
            self.counted_bytes += new
            self.is_full = self.counted_bytes >= _FULL_BYTES
        return new

    def execution(self, run_id: str) -> Execution | None:
        return self.parts.memory.get(run_id, self.now)

    def _find_held_roles(self) -> frozenset[str]:
        breakers = self.parts.breakers
        return frozenset(role for role in breakers if breakers[role].holds_through_outage(self.now))

    def act(self, run_id: str, action: Callable[[Execution], object]) -> bool:
        """Returns whether the run exists. A fault in the engine fails this run and no other."""
        execution = self.parts.memory.get(run_id, self.now)
        if execution is None:
            return False
        execution.run.slice_is_over = self.slice.engine_must_pause
        execution.run.held_roles = self._held_roles
        try:
            action(execution)
            self.carry_out(execution)
        except (LeadershipLost, Unavailable):
            raise
        except Exception as error:
            log.exception("the engine failed on a run", run_id=run_id)
            execution.abandon(Failure(code=Code.INTERNAL_ERROR, message=f"a fault in Rolemesh: {error!r}"))
            self.carry_out(execution)
        return True

    def carry_out(self, execution: Execution) -> None:
        run = execution.run
        while run.commands:
            pending, run.commands = run.commands, []
            for command in pending:
                self._carry_out(command, execution)
        self.commit.size += run.values.written
        run.values.written = 0

    def _carry_out(self, command: commands.Command, execution: Execution) -> None:
        parts, commit, now = self.parts, self.commit, self.now
        match command:
            case commands.Enqueue(ticket):
                node = execution.task(ticket.task)
                ticket.since, ticket.throttled = round(now, 3), bool(node and node.state.throttled)
                parts.board.add(ticket)
                if ticket.needs and (error := parts.dispatcher.impossible(ticket)):
                    execution.refuse(ticket.task, error)
            case commands.ReportAttempt(role, first, outcome, task, waits):
                if breaker := parts.breakers.get(role):
                    before = breaker.state
                    breaker.record(outcome, first=first, now=now, task=task, waits=waits)
                    if breaker.state is not before:
                        self._held_roles = self._find_held_roles()
            case commands.Dequeue(task):
                parts.board.remove(task, now)
            case commands.WithdrawOffer(role, offer):
                commit.withdraw(role, offer)
            case commands.StopAttempt(worker, offer):
                commit.stop(worker, offer)
            case commands.RevokeLease(worker, offer):
                commit.revoke(worker, offer)
            case commands.PostEvent(event):
                commit.post(event)
            case commands.StartChild(head, values):
                commit.save_run(head, {}, values.items(), ())
                commit.index_run(head, None)
                commit.post(Submitted(run_id=head.id))
            case commands.StoreDeadLetter(letter):
                self._file(letter, execution, trace_id=ids.trace_of(execution.run.head.traceparent))
            case commands.CloseDeadLetter(task, role):
                commit.close_letter(task, role, now)
            case commands.CacheResult():
                parts.cache.remember(command, commit, now)
            case commands.FindStaleResult(path, role, task_input):
                execution.recalled(path, *parts.cache.recall(role, parts.revisions.get(role), task_input))
            case commands.StoreApproval(approval):
                self.approvals[approval.id] = approval
                commit.save_approval(approval)
                if approval.status == "pending":
                    self.announce(announcements.of_approval(approval), execution)
            case commands.SettleWait(journal, key, settlement):
                commit.deliver(journal, key, settlement)
            case commands.ChargeUsage(role, usage, scopes):
                commit.charge(execution.run.id, role, usage, scopes)
                if command.reported:
                    self.reported.append((role, usage))
            case commands.JoinThread(thread):
                commit.join_thread(thread, execution.run.id)
            case commands.LeaveThread(thread):
                commit.leave_thread(thread, execution.run.id)
            case commands.AssignThread(thread, str()) if execution.run.id in self.inheriting:
                commit.renew_thread(thread, parts.mesh.retention)
            case commands.AssignThread(thread, reason):
                commit.assign_thread(thread, reason, parts.mesh.retention)
            case commands.EmitEvent():
                for index, started in enumerate(parts.triggers.runs_for(command, execution.run)):
                    if isinstance(started, RolemeshError):
                        cause = Failure.of(started)
                        text = jsonvalue.dumps(command.event.model_dump()).decode()
                        self.file_stray(f"{command.key[:16]}-{index}", cause.message, text, code=cause.code)
                    else:
                        commit.trigger(*started, parts.mesh.max_backlog, parts.mesh.retention)
            case commands.AnnounceEnd(head):
                if head.status is not RunStatus.SUCCEEDED:
                    commit.cancellation_seen(head.id)
                self._add_turn(head, execution.run.values.encoded)
                if parts.mesh.webhooks and not head.depth:
                    self.announce(announcements.of_run(head), execution)

    def _add_turn(self, head: RunHead, values: Mapping[str, bytes]) -> None:
        mesh = self.parts.mesh
        if head.thread and not head.depth and head.status is RunStatus.SUCCEEDED and (most := mesh.max_thread_turns):
            turn = encode_turn(head.id, head.workflow, values[head.input], values.get(head.output or "", b"null"))
            self.commit.add_turn(head.thread, head, turn, most + SPARE_TURNS, mesh.retention)

    def announce(self, announcement: WebhookEvent, execution: Execution | None) -> None:
        """`execution` is the run that the announcement is about. A stray message has none."""
        mesh = self.parts.mesh
        webhooks = [name for name, webhook in mesh.webhooks.items() if announcement.event in webhook.events]
        if webhooks and execution:
            guarded = GuardedText(execution.plan.definition, execution.run.head.workflow, guards_of(mesh))
            announcement = announcements.without_guarded_text(announcement, guarded)
        for name in webhooks:
            self.commit.announce(name, jsonvalue.dumps(announcement.model_dump()))

    def file_stray(
        self, position: str, cause: str, text: str, role: str | None = None, *, code: str = Code.INVALID_MESSAGE
    ) -> None:
        """Keep a message that belongs to no task."""
        letter = DeadLetter(
            id=f"message-{position}",
            kind="message",
            at=self.now,
            code=code,
            message=cause,
            role=role,
            envelope=text[: 2 * MAX_ERROR_CHARS],
        )
        self._file(letter, None)

    def _file(self, letter: DeadLetter, execution: Execution | None, **fields: str) -> None:
        self.commit.save_dead_letter(letter)
        self.letters.append(letter)
        self.announce(announcements.of_dead_letter(letter), execution)
        attempt = letter.attempts[-1].attempt if letter.attempts else None
        where = {"run_id": letter.run_id, "step": letter.step, "role": letter.role, "attempt": attempt}
        log.warning("dead letter", id=letter.id, code=letter.code, message=letter.message, **where, **fields)
