"""What becomes of ready tasks in a batch: a cached result, a role, an offer or a refusal. Each is a job."""

from collections.abc import Callable
from functools import partial
from itertools import islice

from rolemesh_broker.queues.message import OutgoingEnvelope
from rolemesh_orchestrator.engine.execution import Execution
from rolemesh_orchestrator.engine.nodes.undo import UNDO
from rolemesh_orchestrator.service.batches.batch import Batch, Parts
from rolemesh_orchestrator.service.batches.scheduler import JobScheduler, LeaderJob
from rolemesh_protocol import ids
from rolemesh_protocol.dispatch.tickets import Ticket
from rolemesh_protocol.errors import Code, RolemeshError
from rolemesh_protocol.messages.result import Failure

_REFUSALS = 500


class OfferMaker:
    def __init__(self, parts: Parts, scheduler: JobScheduler) -> None:
        self._parts = parts
        self._scheduler = scheduler

    def make(self, batch: Batch) -> None:
        parts = self._parts
        for ticket, result in parts.cache.check(parts.revisions, batch.now):
            if result is None:
                parts.dispatcher.add(ticket)
            else:
                self._replace(ticket, partial(Execution.cache_hit, task_id=ticket.task, result=result), batch)

        def give(ticket: Ticket, role: str) -> bool:
            return self._replace(ticket, partial(Execution.assign, task_id=ticket.task, role=role), batch)

        parts.pools.assign(partial(parts.dispatcher.room_for, now=batch.now), give)
        chosen = parts.dispatcher.choose(batch.now)
        for index, ticket in enumerate(chosen):
            if ids.run_of(ticket.task) not in parts.memory:
                parts.memory.prefetch(ids.run_of(later.task) for later in islice(chosen, index, None))
            self._submit(ticket, partial(self._offer, ticket), batch)

    def refuse_unknown_role(self, role: str, batch: Batch) -> None:
        message = f"role {role} is no longer in mesh.yaml, and none of its workers is left"
        error = RolemeshError(message, code=Code.UNKNOWN_ROLE)
        waiting = (ticket for ticket in self._parts.board.by_role[role].values() if not ticket.offer)
        for ticket in list(islice(waiting, _REFUSALS)):
            if not self._scheduler.has_jobs_for(ids.run_of(ticket.task)):  # They may include this refusal.
                self._replace(ticket, partial(Execution.refuse, task_id=ticket.task, error=error), batch)

    def _submit(self, ticket: Ticket, do: Callable[[Batch], None], batch: Batch) -> bool:
        job = LeaderJob("task", ticket.task, (ids.run_of(ticket.task),), do, partial(self._drop, ticket))
        return self._scheduler.submit(job, batch)

    def _replace(self, ticket: Ticket, action: Callable[[Execution], None], batch: Batch) -> bool:
        """Remove the ticket, and tell its task why. Returns whether that was done at once."""

        def do(batch: Batch) -> None:
            if self._parts.board.holds(ticket):
                self._parts.board.remove(ticket.task, batch.now)
                batch.act(ids.run_of(ticket.task), action)

        return self._submit(ticket, do, batch)

    def _drop(self, ticket: Ticket, batch: Batch, error: Failure) -> None:
        self._parts.board.remove(ticket.task, batch.now)

    def _offer(self, ticket: Ticket, batch: Batch) -> None:
        parts = self._parts

        def offer(execution: Execution) -> None:
            if request := execution.offer(ticket.task):
                ticket.offer = request.offer
                parts.board.changed(ticket)
                undo = execution.run.tasks[ticket.task].startswith(UNDO)
                needs = parts.dispatcher.terms(ticket)
                batch.commit.offer(ticket.role, request.offer, request.expires, needs, sent=batch.now, undo=undo)
                batch.outgoing.append(OutgoingEnvelope(ticket.role, request.offer, request.envelope))
                batch.commit.size += len(request.envelope)

        if parts.board.holds(ticket):
            batch.act(ids.run_of(ticket.task), offer)
            if ticket.offer is None:
                parts.board.remove(ticket.task, batch.now)
