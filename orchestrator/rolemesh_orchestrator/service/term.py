"""One term as leader: read a batch of events, decide, and commit it all at once.

Nothing is published before it is committed, and nothing is committed before the last commit has landed. After any
error the term is over and its memory is thrown away.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain

import structlog

from rolemesh_broker.process.settings import Settings
from rolemesh_broker.queues.message import Outgoing, Publisher
from rolemesh_broker.store.commit import Commit
from rolemesh_broker.store.leader import Deposed, Leadership, Survey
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
from rolemesh_orchestrator.service.unhandled import Unhandled
from rolemesh_protocol.bounds import MIB
from rolemesh_protocol.errors import Code, InvalidInput, RolemeshError, Unavailable
from rolemesh_protocol.mesh.model import Mesh
from rolemesh_protocol.messages import ids
from rolemesh_protocol.messages.events import Nudge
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
        publisher: Publisher | None,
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
        self._staffed_at: dict[str, float] = {}
        self._next_survey = self._next_sweep = 0.0

        commit = Commit(store.keys)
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
        self._unhandled = Unhandled(store.connection)

    def close(self) -> None:
        with suppress(Deposed, RolemeshError):
            self._store.land()
        for observer in self._observers:
            observer.term_ended()
        self._unhandled.close()

    def step(self, also: Callable[[Commit], None] | None = None) -> None:
        """`also` adds to the commit."""
        store, parts, unhandled = self._store, self._parts, self._unhandled
        unhandled.fill(self._time_to_spare())
        batch = Batch(parts, Commit(store.keys), max(store.now(), unhandled.newest))
        nudged = self._handle_events(batch)
        if nudged or batch.now >= self._next_survey:
            self._survey(batch)
        if caught_up := unhandled.caught_up:
            self._fire_timers(batch)
            self._keep_house(batch)
        unhandled.ask()
        self._check_cache(batch)
        outgoing = self._offer(batch)
        if also:
            also(batch.commit)
        self._commit(batch, outgoing)
        if batch.now >= self._next_sweep and caught_up:
            more = store.sweep(self._mesh.retention, _SWEEP) == _SWEEP
            self._next_sweep = batch.now if more else batch.now + 1

    def _commit(self, batch: Batch, outgoing: list[Outgoing]) -> None:
        """While there are events at hand, the store writes this batch as the next one is made."""
        store, parts, commit = self._store, self._parts, batch.commit
        self._save_breakers(commit)
        loads = self._demand.save(commit, self._surveyed, batch.now)
        news, sample = (parts.memory.news(), self._sample(loads)) if self._observers else ([], None)
        parts.memory.save(commit)
        parts.board.save(commit)
        if not self._publisher:
            for request in outgoing:
                commit.publish(request.role, request.on_redis())
        gone = parts.memory.trim(batch.now)
        parts.cache.committed()

        def landed() -> None:
            if self._observers:
                tell(self._observers, Committed(news, batch.letters, batch.reported, sample))
            for run in gone:
                run.release()

        if commit:
            store.send(commit, landed)
        else:
            store.land()
            landed()
        if self._publisher and outgoing:
            store.land()
            _publish(self._publisher, outgoing)
        elif not self._unhandled.at_hand():
            store.land()

    def _sample(self, loads: dict[str, RoleLoad] | None) -> Sample | None:
        if loads is None:
            return None
        totals = Totals.read(self._store.connection, self._mesh.roles, self._mesh.limits, self._store.now())
        return Sample(loads, self._parts.dispatcher.waiting(), totals)

    def _time_to_spare(self) -> float:
        parts, store = self._parts, self._store
        due = min(self._next_survey, self._next_sweep, parts.dispatcher.next_due(), store.next_timer or float("inf"))
        return 0 if parts.cache.has_work(parts.revisions) else max(0, due - store.now())

    def _handle_events(self, batch: Batch) -> bool:
        """Returns whether workers or pauses have changed."""
        memory, router = self._parts.memory, Router(batch, self._store)
        began, size, nudged = time.monotonic(), 0, False
        positions: dict[str, str] = {}
        parcels = []
        look_at = _REFILL_SECONDS
        for stream, entry, body, event in self._unhandled.take():
            positions[stream] = entry.position
            size += len(body)
            if entry.parcel:
                parcels.append(entry.parcel)
            try:
                if isinstance(event, InvalidInput):
                    raise event
                if (run_id := run_of(event)) and run_id not in memory:
                    memory.prefetch(chain([run_id], self._unhandled.runs()))
                router.route(entry, event)
                nudged = nudged or type(event) is Nudge
            except InvalidInput as error:
                batch.file_stray(entry.position, str(error), body[:MIB].decode(errors="replace"))
            if not (entry.arrival or self._unhandled.has_news):  # New runs get a turn, however long the news took.
                began, look_at = time.monotonic(), _REFILL_SECONDS
            elif size + memory.loaded_bytes >= _BATCH_BYTES:
                break
            elif (spent := time.monotonic() - began) > look_at:
                if spent > _BATCH_SECONDS or self._parts.dispatcher.has_slots_to_refill():
                    break
                look_at = spent + _REFILL_SECONDS
        batch.commit.consume(positions, parcels)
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
        """Only those that were due before the first unread event, which may be an answer that came in time."""
        memory, earliest = self._parts.memory, self._store.next_timer
        if earliest is None or earliest > batch.now:
            return
        self._store.land()
        until = min(batch.now, self._unhandled.first_unread())
        due = self._store.due_timers(until, _TIMERS)
        for index, run_id in enumerate(due):
            if memory.loaded_bytes > _BATCH_BYTES:
                break
            if run_id not in memory:
                memory.prefetch(iter(due[index:]))
            if batch.act(run_id, lambda run: run.advance(until)):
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


def _publish(publisher: Publisher, outgoing: list[Outgoing]) -> None:
    try:
        publisher.publish(outgoing)
    except Unavailable as error:
        log.warning("publishing failed; the requests will be sent again", error=str(error))
