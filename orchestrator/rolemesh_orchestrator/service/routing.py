"""Take each inbox event to its run."""

from collections.abc import Callable
from functools import partial

from rolemesh_broker.store.inbox import Entry
from rolemesh_broker.store.leader import Leadership
from rolemesh_orchestrator.engine import restart
from rolemesh_orchestrator.engine.lifecycle import Execution
from rolemesh_orchestrator.service import decisions
from rolemesh_orchestrator.service.archive.redaction import refuse_if_redacted
from rolemesh_orchestrator.service.batch import Batch
from rolemesh_protocol.bounds import MAX_CHILD_RUNS
from rolemesh_protocol.errors import Code, Conflict, InvalidInput, NotFound, RolemeshError
from rolemesh_protocol.messages import events, ids
from rolemesh_protocol.messages.records import RunStatus
from rolemesh_protocol.messages.result import Failure


def run_of(event: events.Event) -> str | None:
    match event:
        case events.Started() | events.Replied() | events.Returned() | events.Lost():
            return ids.run_of(ids.task_of(event.offer))
        case events.Submitted() | events.Cancel() | events.Resume() | events.Turn() | events.HandOver():
            return event.run_id
        case events.Spent():
            return ids.run_of(event.task)
        case events.ChildEnded() | events.ChildWaiting():
            return event.parent.run_id
        case _:
            return None


class Router:
    def __init__(self, batch: Batch, store: Leadership) -> None:
        self._batch = batch
        self._store = store

    def route(self, entry: Entry, event: events.Event) -> None:
        """Raises InvalidInput for an event that belongs nowhere, or that is to be kept as a stray."""
        match event:
            case events.Started() | events.Replied() | events.Returned() | events.Lost():
                self._offer_event(entry, event)
            case events.Submitted():
                self._submitted(entry, event)
            case events.Spent():
                self._act(entry, ids.run_of(event.task), lambda run: run.spent(event))
                if scope := event.near_budget:  # A run's id, or else the key of a task with the default budget.
                    warn = partial(Execution.near_budget, scope=scope)
                    if not self._batch.act(scope, warn):
                        self._batch.act(ids.run_of(event.task), warn)
            case events.ChildEnded() | events.ChildWaiting():
                self._act(entry, event.parent.run_id, lambda run: run.child_event(event))
            case events.Turn():
                if event.handover is not None:
                    self._batch.inheriting.add(event.run_id)
                self._act(entry, event.run_id, lambda run: run.turn(event))
            case events.HandOver():
                self._act(entry, event.run_id, lambda run: run.hand_over(event.reason))
            case events.Decide():
                self._decide(entry, event)
            case events.Cancel():
                self._cancel(entry, event)
            case events.Resume():
                self._resume(event)
            case events.Discard():
                self._discard(event)
            case events.Rejected():
                self._batch.file_stray(entry.position, event.cause, event.text, event.role)

    def _act(self, entry: Entry, run_id: str, action: Callable[[Execution], object]) -> bool:
        """Timers that were due before the event fire before it, however late both are handled."""

        def in_order(execution: Execution) -> None:
            execution.advance(entry.at)
            action(execution)

        return self._batch.act(run_id, in_order)

    def _offer_event(
        self, entry: Entry, event: events.Started | events.Replied | events.Returned | events.Lost
    ) -> None:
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
        self._act(entry, ids.run_of(ticket.task), lambda run: run.offer_event(event))
        if isinstance(event, events.Replied) and event.fault:
            raise InvalidInput(event.fault)

    def _submitted(self, entry: Entry, event: events.Submitted) -> None:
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

    def _cancel(self, entry: Entry, event: events.Cancel) -> None:
        if not event.gently:
            self._batch.commit.cancellation_seen(event.run_id)
        # It may still be among the arrivals.
        self._batch.act(event.run_id, lambda run: run.submitted(min(entry.at, run.run.head.submitted_at)))
        found = self._act(entry, event.run_id, lambda run: run.cancel(gently=event.gently))
        self._answer(event, event.run_id if found else NotFound(f"there is no run {event.run_id}"))

    def _resume(self, event: events.Resume) -> None:
        outcome: str | RolemeshError = NotFound(f"there is no run {event.run_id}")

        def resume(source: Execution) -> None:
            nonlocal outcome
            outcome = RolemeshError(f"run {event.run_id} could not be resumed. The orchestrator's log says why")
            try:
                refuse_if_redacted(source.run.head)
                resumed = restart.resume(source, event)
            except Conflict as conflict:
                outcome = conflict
                return
            outcome = resumed.run.id
            if resumed is not source:
                self._batch.parts.memory.adopt(resumed)
                self._batch.carry_out(resumed)

        self._batch.act(event.run_id, resume)
        self._answer(event, outcome)
        if event.parent and isinstance(outcome, RolemeshError):
            child = event.fork_id or event.run_id
            ended = events.ChildEnded(
                parent=event.parent, child=child, status=RunStatus.FAILED, error=Failure.of(outcome)
            )
            self._batch.commit.post(ended)

    def _decide(self, entry: Entry, event: events.Decide) -> None:
        run_id = ids.run_of(event.approval)
        self._act(entry, run_id, lambda _: None)  # It may have expired first.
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
                self._batch.commit.close_stray(letter.id)
            else:
                self._batch.act(letter.run_id, partial(Execution.discard, task_id=letter.id))
                self._batch.commit.close_letter(letter.id, letter.role or "", self._batch.now)
        self._answer(event, None)

    def _answer(self, event: events.Request, outcome: str | RolemeshError | None) -> None:
        if event.request_id is None:
            return
        if isinstance(outcome, RolemeshError):
            self._batch.commit.answer(event.request_id, events.Answer(error=Failure.of(outcome)))
        else:
            self._batch.commit.answer(event.request_id, events.Answer(run_id=outcome))
