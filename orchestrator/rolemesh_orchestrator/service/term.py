"""One term as leader: read a batch of events, decide, commit it all at once, then publish.

Nothing is published before it is committed. After any error the term is over and its memory is thrown away.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain

import structlog

from rolemesh_broker.process.settings import Settings
from rolemesh_broker.queues.producer import Outgoing, Publisher
from rolemesh_broker.store.commit import Commit
from rolemesh_broker.store.inbox import Entry, Inbox
from rolemesh_broker.store.leader import Leadership, Survey
from rolemesh_broker.store.totals import Totals
from rolemesh_orchestrator.engine.compile import Plan
from rolemesh_orchestrator.engine.lifecycle import Execution
from rolemesh_orchestrator.engine.nodes.unwind import UNWIND
from rolemesh_orchestrator.service.batch import Batch, Parts
from rolemesh_orchestrator.service.board import Board
from rolemesh_orchestrator.service.breaker import Breaker
from rolemesh_orchestrator.service.cache import Cache
from rolemesh_orchestrator.service.demand import Demand, RoleLoad
from rolemesh_orchestrator.service.dispatch import Dispatcher
from rolemesh_orchestrator.service.memory import Memory
from rolemesh_orchestrator.service.observers import Committed, Observer, Sample, tell
from rolemesh_orchestrator.service.pools import Pools
from rolemesh_orchestrator.service.routing import Router, run_of
from rolemesh_orchestrator.service.triggers import Triggers
from rolemesh_protocol.bounds import MIB
from rolemesh_protocol.errors import Code, InvalidInput, RolemeshError, Unavailable
from rolemesh_protocol.mesh.model import Mesh
from rolemesh_protocol.messages import ids
from rolemesh_protocol.messages.events import Event, Nudge, decode_event
from rolemesh_protocol.messages.records import Catalogue
from rolemesh_protocol.messages.tickets import Ticket

log = structlog.get_logger()

_BATCH_SECONDS = 0.05
_REFILL_SECONDS = 0.005
"""A larger batch costs less for each event, but one that has freed slots for a backlog ends after this long."""

_BATCH_BYTES = 64 * MIB
_TIMERS = 500
_SWEEP = 500


class Term:
    def __init__(
        self,
        mesh: Mesh,
        plan: Plan,
        store: Leadership,
        publisher: Publisher,
        settings: Settings,
        observers: Sequence[Observer] = (),
    ) -> None:
        self._observers, self._surveyed = observers, Survey([], frozenset(), [])
        self._mesh, self._store, self._publisher, self._settings = mesh, store, publisher, settings
        self._saved_breakers = store.breakers()
        breakers = {
            name: Breaker(role.breaker, self._saved_breakers.get(name))
            for name, role in mesh.roles.items()
            if role.breaker
        }
        dispatcher, cache = Dispatcher(mesh.limits, breakers, store.admit), Cache(store, mesh.retention)
        pools = Pools()
        board = Board(dispatcher, cache, pools)
        self._parts = Parts(mesh, Memory(store, plan), board, dispatcher, cache, pools, Triggers(mesh), breakers, {})
        self._events: deque[tuple[Entry, Event | InvalidInput | None]] = deque()
        self._staffed_at: dict[str, float] = {}
        self._next_survey = self._next_sweep = 0.0

        commit = Commit(store.connection.keys)
        commit.set_catalogue(
            Catalogue(roles=tuple(mesh.roles), workflows=tuple(mesh.workflows), max_backlog=mesh.max_backlog)
        )
        commit.set_webhooks(mesh.webhooks, mesh.retention)
        store.commit(commit)
        self._began = store.now()
        # The last leader may have died between committing an offer and publishing it.
        offered_at = self._began - settings.patience + settings.beat
        for ticket, unclaimed in sorted(store.tickets(), key=lambda found: found[0].since):
            self._parts.board.restore(ticket, unclaimed=unclaimed, offered_at=offered_at)
        self._demand = Demand(self._parts, store.demands(), self._began)
        self._inbox = Inbox(store.connection)

    def close(self) -> None:
        for observer in self._observers:
            observer.term_ended()
        self._inbox.close()

    def step(self, also: Callable[[Commit], None] | None = None) -> None:
        """`also` adds to the commit."""
        store, parts = self._store, self._parts
        if not self._events:
            self._events.extend((entry, None if entry.parcel else _decode(entry, entry.body)) for entry in self._read())
        newest = self._events[-1][0].at if self._events else 0
        batch = Batch(parts, Commit(store.connection.keys), max(store.now(), newest))
        nudged = self._handle_events(batch)
        if nudged or batch.now >= self._next_survey:
            self._survey(batch)
        if self._inbox.caught_up and not self._events:
            self._fire_timers(batch)
            self._keep_house(batch)
        self._check_cache(batch)
        outgoing = self._offer(batch)
        self._save_breakers(batch.commit)
        loads = self._demand.save(batch.commit, self._surveyed, batch.now)
        news, sample = (parts.memory.news(), self._sample(loads)) if self._observers else ([], None)
        parts.memory.save(batch.commit)
        parts.board.save(batch.commit)
        if also:
            also(batch.commit)
        if batch.commit:
            store.commit(batch.commit)
        self._publish(outgoing)
        if self._observers:
            tell(self._observers, Committed(news, batch.letters, batch.reported, sample))
        parts.memory.committed(batch.now)
        parts.cache.committed()
        if batch.now >= self._next_sweep and not self._events:
            more = store.sweep(self._mesh.retention, _SWEEP) == _SWEEP
            self._next_sweep = batch.now if more else batch.now + 1

    def _sample(self, loads: dict[str, RoleLoad] | None) -> Sample | None:
        if loads is None:
            return None
        totals = Totals.read(self._store.connection, self._mesh.roles, self._mesh.limits, self._store.now())
        return Sample(loads, self._parts.dispatcher.waiting(), totals)

    def _read(self) -> list[Entry]:
        parts, store = self._parts, self._store
        due = min(self._next_survey, self._next_sweep, parts.dispatcher.next_due(), store.next_timer or float("inf"))
        return self._inbox.read(0 if parts.cache.has_work(parts.revisions) else max(0, due - store.now()))

    def _handle_events(self, batch: Batch) -> bool:
        """Returns whether workers or pauses have changed."""
        memory, router = self._parts.memory, Router(batch, self._store)
        began, size, nudged = time.monotonic(), 0, False
        entry, parcels = None, []
        look_at = _REFILL_SECONDS
        while self._events and size + memory.loaded_bytes < _BATCH_BYTES:
            if (spent := time.monotonic() - began) > look_at:
                if spent > _BATCH_SECONDS or self._parts.dispatcher.has_slots_to_refill():
                    break
                look_at = spent + _REFILL_SECONDS
            entry, event = self._events.popleft()
            body = self._inbox.body(entry)
            size += len(body)
            if entry.parcel:
                parcels.append(entry.parcel)
            event = event or _decode(entry, body)
            try:
                if isinstance(event, InvalidInput):
                    raise event
                if (run_id := run_of(event)) and run_id not in memory:
                    later = (run_of(e) for _, e in self._events if e and not isinstance(e, InvalidInput))
                    memory.prefetch(chain([run_id], filter(None, later)))
                router.route(entry, event)
                nudged = nudged or isinstance(event, Nudge)
            except InvalidInput as error:
                batch.file_stray(entry.position, str(error), body[:MIB].decode(errors="replace"))
        if entry:
            batch.commit.consume(entry.position, parcels)
        return nudged

    def _survey(self, batch: Batch) -> None:
        survey, parts = self._store.survey(), self._parts
        self._surveyed, self._next_survey = survey, batch.now + self._settings.beat / 4
        for worker in survey.revoked:
            log.warning("worker lost", worker=worker)
        parts.dispatcher.staff(survey.workers, survey.paused)
        parts.revisions.clear()
        for info in sorted(survey.workers, key=lambda info: info.started_at):
            parts.revisions[info.role], self._staffed_at[info.role] = info.revision, batch.now

    def _fire_timers(self, batch: Batch) -> None:
        memory, earliest = self._parts.memory, self._store.next_timer
        if earliest is None or earliest > batch.now:
            return
        due = self._store.due_timers(batch.now, _TIMERS)
        for index, run_id in enumerate(due):
            if memory.loaded_bytes > _BATCH_BYTES:
                break
            if run_id not in memory:
                memory.prefetch(iter(due[index:]))
            if batch.act(run_id, lambda run: run.advance(batch.now)):
                memory.timer_fired(run_id)
            else:
                batch.commit.set_timer(run_id, None)

    def _keep_house(self, batch: Batch) -> None:
        parts, patience = self._parts, self._settings.patience
        for ticket in parts.dispatcher.overdue(batch.now - patience, batch.now):
            batch.commit.withdraw(ticket.role, ticket.offer or "")
        for role, tickets in list(parts.board.by_role.items()):
            if role not in self._mesh.roles and batch.now - self._staffed_at.get(role, self._began) > 2 * patience:
                message = f"role {role} is no longer in mesh.yaml, and none of its workers is left"
                error = RolemeshError(message, code=Code.UNKNOWN_ROLE)
                for task in [task for task, ticket in tickets.items() if not ticket.offer][:_TIMERS]:
                    batch.act(ids.run_of(task), partial(Execution.refuse, task_id=task, error=error))
                    parts.board.remove(task, batch.now)

    def _check_cache(self, batch: Batch) -> None:
        parts = self._parts
        for ticket, result in parts.cache.check(parts.revisions, batch.now):
            if result is None:
                parts.dispatcher.add(ticket)
            else:
                parts.board.remove(ticket.task, batch.now)
                batch.act(ids.run_of(ticket.task), partial(Execution.cache_hit, task_id=ticket.task, result=result))

    def _offer(self, batch: Batch) -> list[Outgoing]:
        parts = self._parts
        outgoing: list[Outgoing] = []

        def offer(execution: Execution, ticket: Ticket) -> None:
            if request := execution.offer(ticket.task):
                ticket.offer = request.offer
                parts.board.changed(ticket)
                undo = execution.run.tasks[ticket.task].startswith(UNWIND)
                needs = parts.dispatcher.terms(ticket)
                batch.commit.offer(ticket.role, request.offer, request.expires, needs, sent=batch.now, undo=undo)
                outgoing.append(Outgoing(ticket.role, request.offer, request.envelope))

        for ticket, role in parts.pools.assign(partial(parts.dispatcher.room_for, now=batch.now)):
            parts.board.remove(ticket.task, batch.now)
            batch.act(ids.run_of(ticket.task), partial(Execution.assign, task_id=ticket.task, role=role))
        chosen = parts.dispatcher.choose(batch.now)
        for index, ticket in enumerate(chosen):
            run_id = ids.run_of(ticket.task)
            if run_id not in parts.memory:
                parts.memory.prefetch(ids.run_of(later.task) for later in chosen[index:])
            batch.act(run_id, partial(offer, ticket=ticket))
            if ticket.offer is None:
                parts.board.remove(ticket.task, batch.now)
        return outgoing

    def _save_breakers(self, commit: Commit) -> None:
        states = {role: breaker.state for role, breaker in self._parts.breakers.items() if breaker.state}
        for role in states.keys() | self._saved_breakers.keys():
            if (state := states.get(role)) != self._saved_breakers.get(role):
                commit.set_breaker(role, state)
                if state is None:
                    log.info("breaker closed", role=role)
                else:
                    event = "breaker opened" if state.holding else "breaker stopped holding"
                    log.warning(event, role=role, reason=state.reason)
        self._saved_breakers = states

    def _publish(self, outgoing: list[Outgoing]) -> None:
        try:
            if outgoing:
                self._publisher.publish(outgoing)
        except Unavailable as error:
            log.warning("publishing failed; the requests will be sent again", error=str(error))


def _decode(entry: Entry, body: bytes) -> Event | InvalidInput:
    try:
        return decode_event(entry.kind, body)
    except InvalidInput as error:
        return error
