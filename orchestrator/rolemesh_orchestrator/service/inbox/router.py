"""The event router applies each inbox event to its run, and responds to the requests of clients."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from rolemesh_broker.store.leader.inbox import InboxEntry
from rolemesh_broker.store.leader.store import LeaderStore
from rolemesh_orchestrator.engine import resuming
from rolemesh_orchestrator.engine.execution import Execution
from rolemesh_orchestrator.engine.fork import fork_id_for
from rolemesh_orchestrator.service.batches.batch import Batch
from rolemesh_orchestrator.service.batches.engine_runner import EngineRunner
from rolemesh_orchestrator.service.dispatch.dispatcher import Dispatcher
from rolemesh_orchestrator.service.dispatch.tickets import TicketRegistry
from rolemesh_orchestrator.service.inbox import decisions
from rolemesh_orchestrator.service.inbox.answers import UserAnswers
from rolemesh_orchestrator.service.inbox.forks import ForkCopier
from rolemesh_orchestrator.service.runs.cache import RunCache
from rolemesh_protocol import ids
from rolemesh_protocol.bounds import MAX_CHILD_RUNS
from rolemesh_protocol.errors import Code, Conflict, InvalidInput, NotFound, RolemeshError
from rolemesh_protocol.inbox import events
from rolemesh_protocol.messages.result import Failure
from rolemesh_protocol.redaction.exports import refuse_if_redacted
from rolemesh_protocol.runs.records import RunStatus
from rolemesh_protocol.runs.webhook_events import WebhookEvent


@dataclass(frozen=True)
class EventRouter:
    """The event router knows which call of the engine each type of inbox event stands for."""

    store: LeaderStore
    runs: RunCache
    engine: EngineRunner
    tickets: TicketRegistry
    dispatcher: Dispatcher
    skip_schedules: Callable[[float], None]
    forks: ForkCopier = field(default_factory=ForkCopier)

    def route(self, batch: Batch, entry: InboxEntry, event: events.InboxEvent) -> bool:
        """Apply the event, and return whether it needs another time slice.

        InvalidInput is raised for an event that has to be kept as an invalid message.
        """
        apply = self.engine.apply
        match event:
            case events.Started() | events.Replied() | events.Returned() | events.Lost():
                self._offer_event(batch, event)
            case events.Submitted():
                self._submitted(batch, entry, event)
            case events.UsageReported():
                apply(batch, ids.run_of(event.task), lambda run: run.record_model_call(event))
                if scope := event.near_budget:  # The scope is a run's id, or the key of a task with the default budget.
                    warn = partial(Execution.warn_of_budget, scope=scope)
                    if not apply(batch, scope, warn):
                        apply(batch, ids.run_of(event.task), warn)
            case events.ChildEnded() | events.ChildWaiting():
                apply(batch, event.parent.run_id, lambda run: run.child_event(event))
            case events.FirstInThread():
                if event.handover is not None:
                    batch.inherited_handovers.add(event.run_id)
                if not (event.questions and UserAnswers(self.store, self.runs, self.engine).take(batch, event)):
                    apply(batch, event.run_id, lambda run: run.first_in_thread(event))
            case events.UserAsked():
                apply(batch, event.run_id, lambda run: run.user_asked(event))
            case events.HandOver():
                apply(batch, event.run_id, lambda run: run.hand_over(event.reason))
            case events.Decide():
                self._decide(batch, event)
            case events.Signal():
                self._signal(batch, event)
            case events.SkipTime():
                self.skip_schedules(event.seconds)
                for run_id in event.run_ids:
                    apply(batch, run_id, lambda run: run.skip_time(event.seconds))
            case events.Cancel():
                self._cancel(batch, entry, event)
            case events.Resume():
                source = self.runs.get(event.run_id, batch.now)
                fork_id = source and fork_id_for(source.run.head, event)
                if source and fork_id and not self.forks.copy(batch, source, fork_id):
                    return True
                self._resume(batch, event)
            case events.Discard():
                self._discard(batch, event)
            case events.TenantChanged():
                self.dispatcher.set_tenant(event.tenant, self.store.tenant(event.tenant))
            case events.CapReached():
                batch.add_webhook_event(WebhookEvent(event="tenant_cap", at=entry.at, data=event.model_dump()), None)
            case events.MessageRejected():
                batch.add_invalid_message(entry.position, event.cause, event.text, event.role)
        return False

    def give_up(
        self, batch: Batch, entry: InboxEntry, event: events.InboxEvent | InvalidInput | None, error: Failure
    ) -> None:
        """Drop an event whose run had to be ended. Free its ticket, and respond to any client that waits for it."""
        offer = event.offer if isinstance(event, events.Replied | events.Returned | events.Lost) else entry.offer
        if ticket := self.tickets.find_by_offer(offer):
            self.tickets.remove(ticket.task, batch.now)
        refusal = RolemeshError(error.message, code=error.code)
        if isinstance(event, events.Cancel):
            batch.commit.cancellation_seen(event.run_id)
            _respond(batch, event, event.run_id)
        elif isinstance(event, events.Resume):
            self._finish_resume(batch, event, refusal)
        elif isinstance(event, events.ControlRequest):
            _respond(batch, event, refusal)

    def _offer_event(self, batch: Batch, event: events.OfferEvent) -> None:
        ticket = self.tickets.find_by_offer(event.offer)
        if ticket is None:
            if isinstance(event, events.Replied):
                raise InvalidInput(f"a reply to {event.offer!r:.250}, which is not a request that is under way")
            return
        if isinstance(event, events.Replied) and event.sender != ticket.role:
            raise InvalidInput(f"a reply from {event.sender!r:.80} to a request that was sent to {ticket.role}")
        if isinstance(event, events.Started):
            self.tickets.mark_claimed(ticket, batch.now)
        else:
            self.tickets.remove(ticket.task, batch.now)
        self.engine.apply(batch, ids.run_of(ticket.task), lambda run: run.offer_event(event))
        if isinstance(event, events.Replied) and event.fault:
            raise InvalidInput(event.fault)

    def _submitted(self, batch: Batch, entry: InboxEntry, event: events.Submitted) -> None:
        root_id = ids.root_of(event.run_id)
        if root_id != event.run_id and (root := self.runs.get(root_id, batch.now)):
            root.run.head.descendants += 1
            if root.run.head.descendants > MAX_CHILD_RUNS:
                message = f"run {root_id} has started {MAX_CHILD_RUNS:,} child runs in all, which is the limit"
                error = Failure(code=Code.TOO_LARGE, message=message)
                self.engine.apply(batch, event.run_id, lambda run: run.finish(RunStatus.FAILED, error))
                return
        found = self.engine.apply(batch, event.run_id, lambda run: run.submitted(entry.at))
        # A run in a priority stream may be cancelled and deleted while it waits.
        if not found and not entry.is_new_run:
            raise InvalidInput(f"run {event.run_id!r:.250} was submitted, but the store does not hold it")

    def _cancel(self, batch: Batch, entry: InboxEntry, event: events.Cancel) -> None:
        def cancel(execution: Execution) -> None:
            # The run's submission may still wait in a priority stream, but it must come first in the history.
            execution.submitted(min(entry.at, execution.run.head.submitted_at))
            execution.cancel(gently=event.gently)

        found = self.engine.apply(batch, event.run_id, cancel)
        # If the cancellation has yet to reach some tasks, the store goes on refusing claims until the run ends.
        execution = self.runs.get(event.run_id, batch.now)
        if not event.gently and not (execution and execution.is_aborting):
            batch.commit.cancellation_seen(event.run_id)
        _respond(batch, event, event.run_id if found else NotFound(f"there is no run {event.run_id}"))

    def _signal(self, batch: Batch, event: events.Signal) -> None:
        outcome: str | RolemeshError = NotFound(f"there is no run {event.run_id}")

        def signal(execution: Execution) -> None:
            nonlocal outcome
            # This outcome stays if the engine raises an unexpected error below.
            outcome = RolemeshError(f"run {event.run_id} did not take the signal. The orchestrator's log says why")
            try:
                execution.signal(event)
                outcome = event.run_id
            except RolemeshError as refusal:
                outcome = refusal

        self.engine.apply(batch, event.run_id, signal)
        _respond(batch, event, outcome)

    def _resume(self, batch: Batch, event: events.Resume) -> None:
        outcome: str | RolemeshError = NotFound(f"there is no run {event.run_id}")

        def resume(source: Execution) -> None:
            nonlocal outcome
            # This outcome stays if the engine raises an unexpected error below.
            outcome = RolemeshError(f"run {event.run_id} could not be resumed. The orchestrator's log says why")
            try:
                if source.unreadable:
                    raise Conflict(f"run {event.run_id} cannot be resumed: {source.unreadable.message}")
                refuse_if_redacted(source.run.head)
                resumed = resuming.resume(source, event, self.forks.get(event.fork_id))
            except Conflict as conflict:
                outcome = conflict
                return
            outcome = resumed.run.id
            if resumed is not source:
                self.forks.finish(batch.commit, resumed.run.id)
                self.engine.adopt(batch, resumed)

        self.engine.apply(batch, event.run_id, resume)
        self._finish_resume(batch, event, outcome)

    def _finish_resume(self, batch: Batch, event: events.Resume, outcome: str | RolemeshError) -> None:
        if event.fork_id:
            self.forks.discard(batch.commit, event.fork_id)
        _respond(batch, event, outcome)
        if event.parent and isinstance(outcome, RolemeshError):
            child = event.fork_id or event.run_id
            error = Failure.of(outcome)
            batch.commit.post(events.ChildEnded(parent=event.parent, child=child, status=RunStatus.FAILED, error=error))

    def _decide(self, batch: Batch, event: events.Decide) -> None:
        run_id = ids.run_of(event.approval)
        self.engine.apply(batch, run_id, lambda run: run.apply_pending_halt(event.approval))
        approval = batch.approvals.get(event.approval) or self.store.approval(event.approval)
        try:
            if decisions.is_new(approval, event, self.store.contract):
                self.engine.apply(batch, run_id, lambda run: run.decide(event))
        except (NotFound, Conflict, InvalidInput) as error:
            _respond(batch, event, error)
        else:
            _respond(batch, event, run_id)

    def _discard(self, batch: Batch, event: events.Discard) -> None:
        for letter in self.store.letters(event.letters):
            if letter.run_id is None:
                batch.commit.close_invalid_message(letter.id)
            else:
                self.engine.apply(batch, letter.run_id, partial(Execution.discard, task_id=letter.id))
                batch.commit.close_dead_letter(letter.id, letter.role or "", batch.now)
        _respond(batch, event, None)


def _respond(batch: Batch, request: events.ControlRequest, outcome: str | RolemeshError | None) -> None:
    """Give the client that made the request a run's id or an error."""
    if request.request_id is None:
        return
    if isinstance(outcome, RolemeshError):
        batch.commit.answer(request.request_id, events.ControlResponse(error=Failure.of(outcome)))
    else:
        batch.commit.answer(request.request_id, events.ControlResponse(run_id=outcome))
