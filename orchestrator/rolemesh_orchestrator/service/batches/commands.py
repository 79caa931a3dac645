"""The engine does no I/O, and returns commands instead. This module executes them."""

from dataclasses import dataclass

from rolemesh_broker.store.leader.store import LeaderStore
from rolemesh_orchestrator.engine import commands
from rolemesh_orchestrator.engine.execution import Execution
from rolemesh_orchestrator.service.batches.batch import Batch
from rolemesh_orchestrator.service.batches.reported_usage import ReportedUsage
from rolemesh_orchestrator.service.batches.triggers import Triggers
from rolemesh_orchestrator.service.dispatch.activity import ActivityRecorder
from rolemesh_orchestrator.service.dispatch.backoffs import Backoffs
from rolemesh_orchestrator.service.dispatch.dispatcher import Dispatcher
from rolemesh_orchestrator.service.dispatch.result_cache import ResultCache
from rolemesh_orchestrator.service.dispatch.role_breakers import RoleBreakers
from rolemesh_orchestrator.service.dispatch.tickets import TicketRegistry
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.errors import RolemeshError
from rolemesh_protocol.inbox.events import FirstInThread, Submitted
from rolemesh_protocol.mesh.model import Mesh
from rolemesh_protocol.messages.result import Failure
from rolemesh_protocol.messages.wait_reasons import WaitReason
from rolemesh_protocol.runs import webhook_events
from rolemesh_protocol.runs.records import RunStatus
from rolemesh_protocol.runs.role_activity import Backoff

_RETRY = WaitReason(kind="retry", message="a retry, after a backoff")


@dataclass(frozen=True)
class CommandExecutor:
    """The command executor turns the engine's commands into changes to dispatch and writes in the batch's commit."""

    mesh: Mesh
    store: LeaderStore
    tickets: TicketRegistry
    dispatcher: Dispatcher
    result_cache: ResultCache
    breakers: RoleBreakers
    triggers: Triggers
    reported: ReportedUsage
    backoffs: Backoffs
    activity: ActivityRecorder

    def execute_pending(self, batch: Batch, execution: Execution) -> None:
        """Execute the run's commands, including those that the engine adds in response."""
        run = execution.run
        while pending := run.commands:
            run.commands = []
            for command in pending:
                self._execute(batch, command, execution)
        batch.commit.size += run.values.written
        run.values.written = 0

    def _execute(self, batch: Batch, command: commands.Command, execution: Execution) -> None:
        commit = batch.commit
        match command:
            case commands.Enqueue(ticket):
                node = execution.task(ticket.task)
                ticket.since = round(batch.now, 3)
                ticket.throttled = bool(node and node.state.throttled)
                ticket.starts_run = execution.run.head.status is RunStatus.QUEUED and not execution.run.head.depth
                self.tickets.add(ticket)
                if ticket.needs and (error := self.dispatcher.never_admitted(ticket)):
                    execution.refuse(ticket.task, error)
            case commands.ReportAttempt(role, first, outcome, task, waits):
                if not waits:
                    self.activity.count_attempt(role, succeeded=outcome is None)
                if breaker := self.breakers.by_role.get(role):
                    before = breaker.state
                    breaker.record(outcome, first=first, now=batch.now, task=task, waits=waits)
                    if breaker.state is not before:
                        batch.held_roles = self.breakers.held_roles(batch.now)
            case commands.Dequeue(task):
                self.tickets.remove(task, batch.now)
            case commands.CountLostAttempt(role):
                self.activity.count_attempt(role, succeeded=False)
            case commands.BeginBackoff(task, role, why, wake_at):
                self.backoffs.begin(task, Backoff(role=role, reason=why or _RETRY, wake_at=wake_at))
            case commands.EndBackoff(task):
                self.backoffs.end(task)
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
                batch.add_dead_letter(letter, execution)
            case commands.CloseDeadLetter(task, role):
                commit.close_dead_letter(task, role, batch.now)
            case commands.CacheResult():
                self.result_cache.put(command, commit, batch.now)
            case commands.FindStaleResult(path, role, task_input):
                execution.stale_result_found(path, *self.result_cache.find_stale(role, task_input))
            case commands.StoreApproval(approval):
                batch.approvals[approval.id] = approval
                commit.save_approval(approval)
                if approval.status == "pending" and approval.kind != "user":
                    batch.add_webhook_event(webhook_events.of_approval(approval), execution)
            case commands.SettleWait(journal, key, settlement):
                commit.settle_wait(execution.run.id, journal, key, settlement)
            case commands.ChargeUsage(role, usage, scopes):
                commit.charge(execution.run.id, role, usage, scopes)
                if command.reported:
                    self.reported.count(batch, execution, role, usage)
            case commands.JoinThread(thread):
                self._join_thread(batch, execution, thread)
            case commands.LeaveThread(thread):
                commit.leave_thread(thread, execution.run.id)
            case commands.AssignThread(thread, str()) if execution.run.id in batch.inherited_handovers:
                commit.extend_handover(thread, self.mesh.retention)
            case commands.AssignThread(thread, reason):
                commit.set_handover(thread, reason, self.mesh.retention)
            case commands.EmitEvent():
                for index, started in enumerate(self.triggers.runs_for(command, execution.run)):
                    if isinstance(started, RolemeshError):
                        cause = Failure.of(started)
                        text = jsonvalue.dumps(command.event.model_dump()).decode()
                        batch.add_invalid_message(f"{command.key[:16]}-{index}", cause.message, text, code=cause.code)
                    else:
                        commit.trigger(*started, self.mesh.max_backlog, self.mesh.retention)
            case commands.AnnounceEnd(head):
                if head.status is not RunStatus.SUCCEEDED:
                    commit.cancellation_seen(head.id)
                batch.add_turn(head, execution.run.values.encoded)
                if self.mesh.webhooks and not head.depth:
                    batch.add_webhook_event(webhook_events.of_run(head), execution)

    def _join_thread(self, batch: Batch, execution: Execution, thread: str) -> None:
        """Start the run in this batch if its thread is free. Otherwise the store posts FirstInThread, a commit later.

        The store's answer holds only until the batch changes a thread, so a batch asks at most once.
        """
        starts_now = not batch.commit.changes_threads and self.store.is_thread_free(thread)
        batch.commit.join_thread(thread, execution.run.id, has_started=starts_now)
        if starts_now:
            execution.first_in_thread(FirstInThread(run_id=execution.run.id))
