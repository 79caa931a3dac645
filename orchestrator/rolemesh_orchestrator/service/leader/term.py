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
from rolemesh_broker.queues.message import OutgoingEnvelope, Publisher
from rolemesh_broker.store.leader.commit import Commit
from rolemesh_broker.store.leader.inbox import InboxEntry
from rolemesh_broker.store.leader.store import LeadershipLost, LeaderStore, WorkerCheck
from rolemesh_broker.store.leader.totals import StoreTotals
from rolemesh_orchestrator.engine.compiler import CompiledMesh
from rolemesh_orchestrator.engine.execution import Execution
from rolemesh_orchestrator.service.batches.batch import Batch, Parts
from rolemesh_orchestrator.service.batches.poison_jobs import PoisonJobDetector
from rolemesh_orchestrator.service.batches.scheduler import JobScheduler, LeaderJob
from rolemesh_orchestrator.service.batches.triggers import Triggers
from rolemesh_orchestrator.service.dispatch.breaker import CircuitBreaker
from rolemesh_orchestrator.service.dispatch.demand import DemandMeter, RoleLoad
from rolemesh_orchestrator.service.dispatch.dispatcher import Dispatcher
from rolemesh_orchestrator.service.dispatch.result_cache import ResultCache
from rolemesh_orchestrator.service.dispatch.role_pools import RolePools
from rolemesh_orchestrator.service.dispatch.tickets import TicketRegistry
from rolemesh_orchestrator.service.inbox.buffer import InboxBuffer
from rolemesh_orchestrator.service.inbox.forks import ForkCopier
from rolemesh_orchestrator.service.inbox.router import EventRouter, runs_of
from rolemesh_orchestrator.service.leader.offers import OfferMaker
from rolemesh_orchestrator.service.observers import CommittedBatch, MeshSnapshot, Observer, notify
from rolemesh_orchestrator.service.runs.cache import RunCache
from rolemesh_protocol.bounds import MIB
from rolemesh_protocol.errors import InvalidInput, RolemeshError, Unavailable
from rolemesh_protocol.inbox.events import Cancel, CapacityChanged, InboxEvent, Submitted
from rolemesh_protocol.mesh.guarded_text import guards_of
from rolemesh_protocol.mesh.model import Mesh
from rolemesh_protocol.messages.result import Failure
from rolemesh_protocol.runs.records import Catalogue

log = structlog.get_logger()

_BATCH_SECONDS = 0.05
_REFILL_SECONDS = 0.005
"""A larger batch costs less for each event, but one that has freed slots for a backlog ends after this long."""

_TIMERS = 500
_POSTPONE_SECONDS = 5.0
"""A stored timer whose job has to wait is moved on by this much, so that the timers behind it are found."""

_SWEEP = 500


class Term:
    def __init__(
        self,
        mesh: Mesh,
        plan: CompiledMesh,
        store: LeaderStore,
        publisher: Publisher | None,
        settings: Settings,
        observers: Sequence[Observer] = (),
    ) -> None:
        self._observers, self._surveyed = observers, WorkerCheck([], frozenset(), [])
        self._mesh, self._store, self._publisher, self._settings = mesh, store, publisher, settings
        self._saved_breakers = store.breakers()
        breakers = {
            name: CircuitBreaker(role.breaker, self._saved_breakers.get(name))
            for name, role in mesh.roles.items()
            if role.breaker
        }
        dispatcher, cache = Dispatcher(mesh.limits, breakers, store.admit), ResultCache(store, mesh.retention)
        pools = RolePools()
        board = TicketRegistry(dispatcher, cache, pools)
        self._parts = Parts(mesh, RunCache(store, plan), board, dispatcher, cache, pools, Triggers(mesh), breakers, {})
        self._staffed_at: dict[str, float] = {}
        self._next_survey = self._next_sweep = 0.0

        commit = Commit(store.keys)
        commit.set_catalogue(
            Catalogue(
                roles=tuple(mesh.roles),
                workflows=tuple(mesh.workflows),
                max_backlog=mesh.max_backlog,
                guards=guards_of(mesh),
            )
        )
        commit.set_webhooks(mesh.webhooks, mesh.retention)
        store.commit(commit)
        self._began = store.now()
        # The last leader may have died between committing an offer and publishing it.
        offered_at = self._began - settings.failover_timeout + settings.heartbeat_interval
        for ticket, unclaimed in sorted(store.tickets(), key=lambda found: found[0].since):
            self._parts.board.restore(ticket, unclaimed=unclaimed, offered_at=offered_at)
        self._demand = DemandMeter(self._parts, store.demands(), self._began)
        self._scheduler = JobScheduler(self._parts.memory, PoisonJobDetector(store))
        self._offers = OfferMaker(self._parts, self._scheduler)
        self._forks = ForkCopier()
        self._unhandled = InboxBuffer(store.connection)

    def close(self) -> None:
        with suppress(LeadershipLost, RolemeshError):
            self._store.wait_for_commit()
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
        self._fire_timers(batch)
        if caught_up := unhandled.caught_up:
            self._keep_house(batch)
        unhandled.ask()
        self._scheduler.take_turns(batch, _BATCH_SECONDS)
        self._offers.make(batch)
        if also:
            also(batch.commit)
        self._commit(batch)
        if batch.now >= self._next_sweep and caught_up:
            more = store.delete_expired_runs(self._mesh.retention, _SWEEP) == _SWEEP
            self._next_sweep = batch.now if more else batch.now + 1

    def _commit(self, batch: Batch) -> None:
        """While there are events at hand, the store writes this batch as the next one is made."""
        store, parts, commit, outgoing = self._store, self._parts, batch.commit, batch.outgoing
        self._scheduler.end_batch(batch, store.now())
        self._unhandled.save(commit)
        self._save_breakers(commit)
        loads = self._demand.save(commit, self._surveyed, batch.now)
        news, sample = (parts.memory.news(), self._sample(loads)) if self._observers else ([], None)
        parts.memory.save(commit, batch.carry_out)
        parts.board.save(commit)
        if not self._publisher:
            for request in outgoing:
                commit.publish(request.role, request.to_celery_message())
        gone = parts.memory.trim(batch.now, self._scheduler.has_jobs_for)
        parts.cache.committed()

        def landed() -> None:
            if self._observers:
                notify(self._observers, CommittedBatch(news, batch.letters, batch.reported, sample))
            for run in gone:
                run.release()

        if commit:
            store.send(commit, landed)
        else:
            store.wait_for_commit()
            landed()
        if self._publisher and outgoing:
            store.wait_for_commit()
            _publish(self._publisher, outgoing)
        elif not self._unhandled.at_hand():
            store.wait_for_commit()

    def _sample(self, loads: dict[str, RoleLoad] | None) -> MeshSnapshot | None:
        if loads is None:
            return None
        totals = StoreTotals.read(self._store.connection, self._mesh.roles, self._mesh.limits, self._store.now())
        return MeshSnapshot(loads, self._parts.dispatcher.waiting(), totals)

    def _time_to_spare(self) -> float:
        parts, store = self._parts, self._store
        due = min(self._next_survey, self._next_sweep, parts.dispatcher.next_due(), store.next_timer or float("inf"))
        due = min(due, self._scheduler.next_due())
        return 0 if parts.cache.has_work(parts.revisions) else max(0, due - store.now())

    def _handle_events(self, batch: Batch) -> bool:
        """Returns whether workers or pauses have changed."""
        memory, scheduler = self._parts.memory, self._scheduler
        began, nudged = time.monotonic(), False
        look_at = _REFILL_SECONDS
        for stream, entry, event in self._unhandled.take():
            handle = partial(self._handle_event, stream, entry, event)
            if runs := runs_of(entry, event):
                if runs[0] not in memory and not scheduler.has_jobs_for(runs[0]):
                    memory.prefetch(chain(runs, self._unhandled.runs()))
                drop = partial(self._drop_event, stream, entry, event)
                cancels = type(event) is Cancel and not event.gently
                if entry.arrival:
                    scheduler.submit(LeaderJob("submission", runs[0], runs, handle, drop), batch)
                elif type(event) is Submitted and len(runs) == 1:  # The runs of a thread must keep their order.
                    scheduler.do_now(LeaderJob("submission", runs[0], runs, handle, drop), batch)
                else:
                    scheduler.submit(LeaderJob("event", entry.position, runs, handle, drop, entry.at, cancels), batch)
            else:
                handle(batch)
                nudged = nudged or type(event) is CapacityChanged
            if not (entry.arrival or self._unhandled.has_news):  # New runs get a turn, however long the news took.
                began, look_at = time.monotonic(), _REFILL_SECONDS
            elif batch.is_full:
                break
            elif (spent := time.monotonic() - began) > look_at:
                if spent > _BATCH_SECONDS or self._parts.dispatcher.has_slots_to_refill():
                    break
                look_at = spent + _REFILL_SECONDS
        return nudged

    def _handle_event(
        self, stream: str, entry: InboxEntry, event: InboxEvent | InvalidInput | None, batch: Batch
    ) -> bool:
        """Returns whether the event needs another time slice."""
        event = event or self._unhandled.open(entry)
        try:
            if isinstance(event, InvalidInput):
                raise event
            if EventRouter(batch, self._store, self._forks).route(entry, event):
                return True
        except InvalidInput as error:
            batch.file_stray(entry.position, str(error), self._unhandled.body(entry)[:MIB].decode(errors="replace"))
        self._unhandled.handled(stream, entry, batch.commit)
        return False

    def _drop_event(
        self, stream: str, entry: InboxEntry, event: InboxEvent | InvalidInput | None, batch: Batch, error: Failure
    ) -> None:
        EventRouter(batch, self._store, self._forks).give_up(entry, event, error)
        self._unhandled.handled(stream, entry, batch.commit)

    def _survey(self, batch: Batch) -> None:
        check_workers, parts = self._store.check_workers(), self._parts
        self._surveyed, self._next_survey = check_workers, batch.now + self._settings.heartbeat_interval / 4
        for worker in check_workers.revoked:
            log.warning("worker lost", worker=worker)
        parts.dispatcher.staff(check_workers.workers, check_workers.paused)
        parts.revisions.clear()
        for info in sorted(check_workers.workers, key=lambda info: info.started_at):
            parts.revisions[info.role], self._staffed_at[info.role] = info.revision, batch.now

    def _fire_timers(self, batch: Batch) -> None:
        """Only those that were due before the first unhandled event, which may be an answer that came in time."""
        memory, earliest = self._parts.memory, self._store.next_timer
        until = min(batch.now, self._unhandled.first_at_hand())
        if earliest is None or earliest > until:
            return
        self._store.wait_for_commit()
        until = min(until, self._unhandled.first_unread())
        due = self._store.due_timers(until, _TIMERS)
        ends_at = time.monotonic() + _BATCH_SECONDS
        for index, run_id in enumerate(due):
            if run_id not in memory and not self._scheduler.has_jobs_for(run_id):
                memory.prefetch(iter(due[index:]))
            forget = partial(_forget_timer, run_id)
            job = LeaderJob("timer or paused step", run_id, (run_id,), partial(_proceed, run_id), forget, until)
            if not self._scheduler.submit(job, batch):
                batch.commit.set_timer(run_id, batch.now + _POSTPONE_SECONDS)
            if batch.is_full or time.monotonic() > ends_at:
                break

    def _keep_house(self, batch: Batch) -> None:
        parts, failover_timeout = self._parts, self._settings.failover_timeout
        for ticket in parts.dispatcher.overdue(batch.now - failover_timeout, batch.now):
            batch.commit.withdraw(ticket.role, ticket.offer or "")
        for role in list(parts.board.by_role):
            if (
                role not in self._mesh.roles
                and batch.now - self._staffed_at.get(role, self._began) > 2 * failover_timeout
            ):
                self._offers.refuse_unknown_role(role, batch)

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


def _proceed(run_id: str, batch: Batch) -> None:
    """The run's due timers have fired. Go on with whatever it has paused."""
    if batch.act(run_id, Execution.proceed):
        batch.parts.memory.timer_fired(run_id)
    else:
        batch.commit.set_timer(run_id, None)


def _forget_timer(run_id: str, batch: Batch, error: Failure) -> None:
    batch.commit.set_timer(run_id, None)


def _publish(publisher: Publisher, outgoing: list[OutgoingEnvelope]) -> None:
    try:
        publisher.publish(outgoing)
    except Unavailable as error:
        log.warning("publishing failed; the requests will be sent again", error=str(error))
