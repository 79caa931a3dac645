"""Take each inbox event to its run."""

from functools import partial

from rolemesh_broker.store.leader.inbox import InboxEntry
from rolemesh_broker.store.leader.store import LeaderStore
from rolemesh_orchestrator.engine import resuming as restart
from rolemesh_orchestrator.engine.execution import Execution
from rolemesh_orchestrator.engine.fork import fork_id_for
from rolemesh_orchestrator.service.batches.batch import Batch
from rolemesh_orchestrator.service.inbox import decisions
from rolemesh_orchestrator.service.inbox.forks import ForkCopier
from rolemesh_protocol import ids
from rolemesh_protocol.bounds import MAX_CHILD_RUNS
from rolemesh_protocol.errors import Code, Conflict, InvalidInput, NotFound, RolemeshError
from rolemesh_protocol.inbox import events
from rolemesh_protocol.messages.result import Failure
from rolemesh_protocol.redaction.exports import refuse_if_redacted
from rolemesh_protocol.runs.records import RunStatus


def runs_of(entry: InboxEntry, event: events.InboxEvent | InvalidInput | None) -> tuple[str, ...]:
    """The runs that handling the event needs, its own first. None stands for a parcel that is not yet opened."""
    match event:
        case events.Started() | events.Replied() | events.Returned() | events.Lost():
            return (ids.run_of(ids.task_of(event.offer)),)
        case events.Submitted():
            return (event.run_id, ids.root_of(event.run_id)) if ids.parent_of(event.run_id) else (event.run_id,)
        case events.Cancel() | events.Resume() | events.FirstInThread() | events.HandOver():
            return (event.run_id,)
        case events.UsageReported():
            return (ids.run_of(event.task), event.near_budget) if event.near_budget else (ids.run_of(event.task),)
        case events.ChildEnded() | events.ChildWaiting():
            return (event.parent.run_id,)
        case events.Decide():
            return (ids.run_of(event.approval),)
        case events.Discard():
            return tuple(filter(None, dict.fromkeys(map(ids.run_of, event.letters))))
        case None if run_id := entry.run_id or ids.run_of(ids.task_of(entry.offer)):
            return (run_id,)
        case _:
            return ()


class EventRouter:
    def __init__(self, batch: Batch, store: LeaderStore, forks: ForkCopier) -> None:
        self._batch = batch
        self._store = store
        self._forks = forks

    def route(self, entry: InboxEntry, event: events.InboxEvent) -> bool:
        """Returns whether the event needs another time slice.

        Raises InvalidInput for an event that belongs nowhere, or that is to be kept as a stray.
        """
        act = self._batch.act
        match event:
            case events.Started() | events.Replied() | events.Returned() | events.Lost():
                self._offer_event(event)
            case events.Submitted():
                self._submitted(entry, event)
            case events.UsageReported():
                act(ids.run_of(event.task), lambda run: run.spent(event))
                if scope := event.near_budget:  # A run's id, or else the key of a task with the default budget.
                    warn = partial(Execution.near_budget, scope=scope)
                    if not act(scope, warn):
                        act(ids.run_of(event.task), warn)
            case events.ChildEnded() | events.ChildWaiting():
                act(event.parent.run_id, lambda run: run.child_event(event))
            case events.FirstInThread():
                if event.handover is not None:
                    self._batch.inheriting.add(event.run_id)
                act(event.run_id, lambda run: run.turn(event))
            case events.HandOver():
                act(event.run_id, lambda run: run.hand_over(event.reason))
            case events.Decide():
                self._decide(event)
            case events.Cancel():
                self._cancel(entry, event)
            case events.Resume():
                if self._copy_fork(event):
                    return True
                self._resume(event)
            case events.Discard():
                self._discard(event)
            case events.MessageRejected():
                self._batch.file_stray(entry.position, event.cause, event.text, event.role)
        return False

    def give_up(self, entry: InboxEntry, event: events.InboxEvent | InvalidInput | None, error: Failure) -> None:
        """The event is dropped and its run has been ended. Nobody may be left waiting for it."""
        offer = event.offer if isinstance(event, events.Replied | events.Returned | events.Lost) else entry.offer
        if ticket := self._batch.parts.board.offered_as(offer):
            self._batch.parts.board.remove(ticket.task, self._batch.now)
        refusal = RolemeshError(error.message, code=error.code)
        if isinstance(event, events.Cancel):
            self._batch.commit.cancellation_seen(event.run_id)
            self._answer(event, event.run_id)
        elif isinstance(event, events.Resume):
            self._answer_resume(event, refusal)
        elif isinstance(event, events.ControlRequest):
            self._answer(event, refusal)

    def _offer_event(self, event: events.Started | events.Replied | events.Returned | events.Lost) -> None:
        parts, now = self._batch.parts, self._batch.now
        ticket = parts.board.offered_as(event.offer)
        if ticket is None:
            if isinstance(event, events.Replied):
                raise InvalidInput(f"a reply to {event.offer!r:.250}, which is not a request that is under way")
            return
        if isinstance(event, events.Replied) and event.sender != ticket.role:
            raise InvalidInput(f"a reply from {event.sender!r:.80} to a request that was sent to {ticket.role}")
        if isinstance(event, events.Started):
            parts.dispatcher.claimed(ticket, now)
        else:
            parts.board.remove(ticket.task, now)
        self._batch.act(ids.run_of(ticket.task), lambda run: run.offer_event(event))
        if isinstance(event, events.Replied) and event.fault:
            raise InvalidInput(event.fault)

    def _submitted(self, entry: InboxEntry, event: events.Submitted) -> None:
        root_id = ids.root_of(event.run_id)
        descendants = 0

        def count(root: Execution) -> None:
            nonlocal descendants
            descendants = root.run.head.descendants = root.run.head.descendants + 1

        if root_id != event.run_id:
            self._batch.act(root_id, count)
        if descendants > MAX_CHILD_RUNS:
            message = f"run {root_id} has started {MAX_CHILD_RUNS:,} child runs in all, which is the limit"
            error = Failure(code=Code.TOO_LARGE, message=message)
            self._batch.act(event.run_id, lambda run: run.finish(RunStatus.FAILED, error))
        elif not self._batch.act(event.run_id, lambda run: run.submitted(entry.at)) and not entry.arrival:
            # An arrival may have been cancelled and deleted while it waited.
            raise InvalidInput(f"run {event.run_id!r:.250} was submitted, but the store does not hold it")

    def _cancel(self, entry: InboxEntry, event: events.Cancel) -> None:
        def cancel(execution: Execution) -> None:
            execution.submitted(min(entry.at, execution.run.head.submitted_at))  # It may still be among the arrivals.
            execution.cancel(gently=event.gently)

        found = self._batch.act(event.run_id, cancel)
        # If the cancellation has yet to reach some tasks, the store goes on refusing claims until the run ends.
        execution = self._batch.execution(event.run_id)
        if not event.gently and not (execution and execution.is_aborting):
            self._batch.commit.cancellation_seen(event.run_id)
        self._answer(event, event.run_id if found else NotFound(f"there is no run {event.run_id}"))

    def _copy_fork(self, event: events.Resume) -> bool:
        """Returns whether the event needs a fork that is not yet whole."""
        source = self._batch.execution(event.run_id)
        fork_id = source and fork_id_for(source.run.head, event)
        return bool(source and fork_id and not self._forks.copy(source, fork_id, self._batch))

    def _resume(self, event: events.Resume) -> None:
        outcome: str | RolemeshError = NotFound(f"there is no run {event.run_id}")

        def resume(source: Execution) -> None:
            nonlocal outcome
            outcome = RolemeshError(f"run {event.run_id} could not be resumed. The orchestrator's log says why")
            if source.unreadable:
                outcome = Conflict(f"run {event.run_id} cannot be resumed: {source.unreadable.message}")
                return
            try:
                refuse_if_redacted(source.run.head)
                resumed = restart.resume(source, event, self._forks.get(event.fork_id))
            except Conflict as conflict:
                outcome = conflict
                return
            outcome = resumed.run.id
            if resumed is not source:
                self._forks.adopt(resumed, self._batch)

        self._batch.act(event.run_id, resume)
        self._answer_resume(event, outcome)

    def _answer_resume(self, event: events.Resume, outcome: str | RolemeshError) -> None:
        self._forks.discard(event.fork_id, self._batch)
        self._answer(event, outcome)
        if event.parent and isinstance(outcome, RolemeshError):
            child = event.fork_id or event.run_id
            ended = events.ChildEnded(
                parent=event.parent, child=child, status=RunStatus.FAILED, error=Failure.of(outcome)
            )
            self._batch.commit.post(ended)

    def _decide(self, event: events.Decide) -> None:
        run_id = ids.run_of(event.approval)
        self._batch.act(run_id, lambda run: run.apply_pending_halt(event.approval))
        approval = self._batch.approvals.get(event.approval) or self._store.approval(event.approval)
        try:
            if decisions.is_new(approval, event, self._store.contract):
                self._batch.act(run_id, lambda run: run.decide(event))
        except (NotFound, Conflict, InvalidInput) as error:
            self._answer(event, error)
        else:
            self._answer(event, run_id)

    def _discard(self, event: events.Discard) -> None:
        for letter in self._store.letters(event.letters):
            if letter.run_id is None:
                self._batch.commit.close_invalid_message(letter.id)
            else:
                self._batch.act(letter.run_id, partial(Execution.discard, task_id=letter.id))
                self._batch.commit.close_letter(letter.id, letter.role or "", self._batch.now)
        self._answer(event, None)

    def _answer(self, event: events.ControlRequest, outcome: str | RolemeshError | None) -> None:
        if event.request_id is None:
            return
        if isinstance(outcome, RolemeshError):
            self._batch.commit.answer(event.request_id, events.ControlResponse(error=Failure.of(outcome)))
        else:
            self._batch.commit.answer(event.request_id, events.ControlResponse(run_id=outcome))
