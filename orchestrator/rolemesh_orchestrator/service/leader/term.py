"""A term is one orchestrator's time as the leader. It repeats one step: read events, decide, and commit a batch.

No envelope is published before its batch is committed, and no commit is sent before the previous one is confirmed.
Any error ends the term, and all of its state is discarded. The next term starts again from the store.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from math import inf

import structlog

from rolemesh_broker.process.settings import Settings
from rolemesh_broker.queues.message import Publisher
from rolemesh_broker.store.leader.commit import Commit
from rolemesh_broker.store.leader.memory_use import MemoryUse
from rolemesh_broker.store.leader.store import LeadershipLost, LeaderStore, WorkerCheck
from rolemesh_broker.store.leader.totals import StoreTotals
from rolemesh_orchestrator.service.batches.batch import Batch
from rolemesh_orchestrator.service.batches.commands import CommandExecutor
from rolemesh_orchestrator.service.batches.engine_runner import EngineRunner
from rolemesh_orchestrator.service.batches.poison_jobs import PoisonJobDetector
from rolemesh_orchestrator.service.batches.reported_usage import ReportedUsage
from rolemesh_orchestrator.service.batches.scheduler import JobScheduler
from rolemesh_orchestrator.service.batches.triggers import Triggers
from rolemesh_orchestrator.service.dispatch.activity import ActivityRecorder
from rolemesh_orchestrator.service.dispatch.backoffs import Backoffs
from rolemesh_orchestrator.service.dispatch.backpressure import Backpressure
from rolemesh_orchestrator.service.dispatch.demand import DemandMeter, RoleLoad
from rolemesh_orchestrator.service.dispatch.dispatcher import Dispatcher
from rolemesh_orchestrator.service.dispatch.result_cache import ResultCache
from rolemesh_orchestrator.service.dispatch.role_breakers import RoleBreakers
from rolemesh_orchestrator.service.dispatch.role_pools import RolePools
from rolemesh_orchestrator.service.dispatch.shares import Shares
from rolemesh_orchestrator.service.dispatch.tickets import TicketRegistry
from rolemesh_orchestrator.service.inbox.buffer import InboxBuffer
from rolemesh_orchestrator.service.inbox.consumer import InboxConsumer
from rolemesh_orchestrator.service.inbox.router import EventRouter
from rolemesh_orchestrator.service.leader.offers import OfferMaker
from rolemesh_orchestrator.service.leader.schedules import SchedulePoller
from rolemesh_orchestrator.service.leader.timers import TimerPoller
from rolemesh_orchestrator.service.observers import CommittedBatch, MeshSnapshot, Observer, notify
from rolemesh_orchestrator.service.runs.cache import RunCache
from rolemesh_protocol.errors import RolemeshError, Unavailable
from rolemesh_protocol.files.value import file_ids
from rolemesh_protocol.mesh.guarded_text import guards_of
from rolemesh_protocol.mesh.model import Mesh
from rolemesh_protocol.runs.exposed import exposed_in
from rolemesh_protocol.runs.records import Catalogue

log = structlog.get_logger()

_EXPIRED_RUNS_IN_A_STEP = 500
_LONGEST_WAIT = 0.1
"""Within this many seconds, an idle leader notices that it has been told to stop."""


class Term:
    """A term creates the leader's services from the stored state, and calls them in order for each batch."""

    def __init__(
        self,
        mesh: Mesh,
        runs: RunCache,
        store: LeaderStore,
        publisher: Publisher | None,
        settings: Settings,
        observers: Sequence[Observer] = (),
        batch_seconds: float = 0.05,
    ) -> None:
        """Start a term with an empty run cache. Events, timers and queued jobs each get `batch_seconds` of a batch."""
        self._mesh = mesh
        self._runs = runs
        self._store = store
        self._publisher = publisher
        self._settings = settings
        self._observers = observers
        self._batch_seconds = batch_seconds
        self._next_worker_check = self._next_expiry = self._next_memory_check = 0.0
        self._workers = WorkerCheck([], frozenset(), [])
        self._worker_seen_at: dict[str, float] = {}
        """For each role, the last time at which it had a live worker."""

        self._breakers = RoleBreakers(mesh.roles, store.breakers())
        shares = Shares(mesh.tenants)
        for tenant, changes in store.tenants():
            shares.set(tenant, changes)
        self._backpressure = Backpressure(has_database=settings.history_url is not None)
        dispatcher = Dispatcher(mesh.limits, self._breakers.by_role, store.admit, shares, self._backpressure)
        self._dispatcher = dispatcher
        self._result_cache = result_cache = ResultCache(store, mesh.retention)
        pools = RolePools(shares)
        self._tickets = tickets = TicketRegistry(dispatcher, result_cache, pools)
        _store_catalogue(mesh, store)
        self._began = store.now()
        # The last leader may have died before it published an offer, so unclaimed offers time out after one heartbeat.
        tickets.restore(store.tickets(), self._began - settings.failover_timeout + settings.heartbeat_interval)
        self._backoffs = backoffs = Backoffs(store.backoffs())
        self._activity = ActivityRecorder()
        self._demand = DemandMeter(
            mesh.roles, tickets, dispatcher, result_cache, backoffs, store.demands(), self._began
        )

        reported = ReportedUsage(store, shares)
        triggers = Triggers(mesh)
        self._commands = CommandExecutor(
            mesh, store, tickets, dispatcher, result_cache, self._breakers, triggers, reported, backoffs, self._activity
        )
        engine = EngineRunner(runs, self._commands)
        self._scheduler = scheduler = JobScheduler(runs, engine, PoisonJobDetector(store))
        self._offers = OfferMaker(tickets, dispatcher, result_cache, pools, runs, engine, scheduler, reported)
        self.buffer = InboxBuffer(store.connection, shares)
        self._schedules = SchedulePoller(mesh, store)
        router = EventRouter(store, runs, engine, tickets, dispatcher, self._schedules.skip_time)
        self._consumer = InboxConsumer(self.buffer, router, runs, scheduler, dispatcher.has_slots_to_refill)
        self._timers = TimerPoller(store, self.buffer, runs, engine, scheduler)

    def close(self) -> None:
        with suppress(LeadershipLost, RolemeshError):
            self._store.wait_for_commit()
        for observer in self._observers:
            observer.term_ended()
        self.buffer.inbox.close()

    def step(self, before_commit: Callable[[Commit], None] | None = None) -> None:
        """Build and commit one batch. `before_commit` may add writes of its own."""
        self.buffer.fill(min(self._seconds_until_due(), _LONGEST_WAIT))
        now = max(self._store.now(), self.buffer.newest)
        batch = Batch(self._mesh, Commit(self._store.keys), now, self._breakers.held_roles(now))
        if now >= self._next_memory_check:
            self._check_memory(batch)
        capacity_changed = self._consumer.consume(batch, self._batch_seconds)
        if capacity_changed or now >= self._next_worker_check:
            self._check_workers(now)
        self._timers.fire_due(batch, self._batch_seconds)
        if caught_up := self.buffer.is_caught_up():
            self._offers.withdraw_unclaimed(batch, self._settings.failover_timeout)
            self._refuse_removed_roles(batch)
        self._schedules.fire_due(batch)
        self.buffer.read_ahead()
        self._scheduler.run_queued(batch, self._batch_seconds)
        self._offers.make_offers(batch)
        if before_commit:
            before_commit(batch.commit)
        self._commit(batch)
        if caught_up and now >= self._next_expiry:
            deleted = self._store.delete_expired_runs(self._mesh.retention, _EXPIRED_RUNS_IN_A_STEP)
            self._next_expiry = now if deleted == _EXPIRED_RUNS_IN_A_STEP else now + 1

    def _seconds_until_due(self) -> float:
        """Return how long the loop may wait for an inbox event before it has other work."""
        if self._result_cache.has_work():
            return 0
        due = min(self._next_worker_check, self._next_expiry, self._dispatcher.next_due(), self._scheduler.next_due())
        return max(0, min(due, self._schedules.next_due, self._store.next_timer or inf) - self._store.now())

    def _check_memory(self, batch: Batch) -> None:
        backpressure = self._backpressure
        is_first_check = not self._next_memory_check
        backpressure.update(MemoryUse.read(self._store.connection), self._dispatcher.attempts, batch.now)
        self._next_memory_check = batch.now + backpressure.seconds_to_next_measurement()
        if backpressure.holds_new_runs != self.buffer.holds_new_runs:
            self.buffer.holds_new_runs = backpressure.holds_new_runs
            event = "holding new runs" if backpressure.holds_new_runs else "starting new runs again"
            log.warning(event, used_memory=backpressure.memory.used, maxmemory=backpressure.memory.cap)
        elif not is_first_check:
            return
        batch.commit.set_backpressure(backpressure.reason())

    def _check_workers(self, now: float) -> None:
        self._workers = found = self._store.check_workers()
        self._next_worker_check = now + self._settings.heartbeat_interval / 4
        for worker in found.revoked:
            log.warning("worker lost", worker=worker)
        self._dispatcher.set_workers(found.workers, found.paused)
        self._result_cache.set_workers(found.workers)
        self._worker_seen_at.update((worker.role, now) for worker in found.workers)

    def _refuse_removed_roles(self, batch: Batch) -> None:
        """Fail the tasks of each role that has left mesh.yaml and has had no worker for two failover timeouts."""
        for role in [role for role in self._tickets.by_role if role not in self._mesh.roles]:
            if batch.now - self._worker_seen_at.get(role, self._began) > 2 * self._settings.failover_timeout:
                self._offers.refuse_unknown_role(batch, role)

    def _commit(self, batch: Batch) -> None:
        """Send the batch to the store. If more events are buffered, the next batch is built while the store writes."""
        commit = batch.commit
        self._scheduler.end_batch(batch, self._store.now())
        self.buffer.save(commit)
        self._breakers.save(commit)
        loads = self._demand.save(commit, self._workers, batch.now)
        if loads is not None:
            self._activity.save(commit, loads, batch.now)
        report = self._report(batch, loads) if self._observers else None
        self._runs.save(commit, partial(self._commands.execute_pending, batch))
        self._tickets.save(commit)
        self._backoffs.save(commit, batch.now)
        if not self._publisher:
            for envelope in batch.outgoing:
                commit.publish(envelope.role, envelope.to_celery_message())
        evicted = self._runs.evict(batch.now, self._scheduler.has_jobs_for)
        self._result_cache.end_batch()

        def after_commit() -> None:
            if report:
                notify(self._observers, report)
            for run in evicted:
                run.release()

        if commit:
            self._store.send(commit, after_commit)
        else:
            self._store.wait_for_commit()
            after_commit()
        if self._publisher and batch.outgoing:
            self._store.wait_for_commit()
            try:
                self._publisher.publish(batch.outgoing)
            except Unavailable as error:
                log.warning("publishing failed; the requests will be sent again", error=str(error))
        elif not self.buffer.has_events():
            self._store.wait_for_commit()

    def _report(self, batch: Batch, loads: dict[str, RoleLoad] | None) -> CommittedBatch:
        snapshot = None
        if loads is not None:
            totals = StoreTotals.read(self._store.connection, self._mesh.roles, self._mesh.limits, self._store.now())
            waiting = self._dispatcher.waiting_by_limit()
            snapshot = MeshSnapshot(loads, waiting, totals, self._backpressure.memory, self.buffer.holds_new_runs)
        return CommittedBatch(
            self._runs.unsaved_updates(), batch.dead_letters, batch.reported_usage, snapshot, batch.firings
        )


def _store_catalogue(mesh: Mesh, store: LeaderStore) -> None:
    """Tell clients and workers, through the store, what this leader's mesh.yaml defines."""
    catalogue = Catalogue(
        roles=tuple(mesh.roles),
        workflows=tuple(mesh.workflows),
        max_backlog=mesh.max_backlog,
        guards=guards_of(mesh),
        limits=mesh.limits,
        streams={name: role.stream for name, role in mesh.roles.items() if role.stream},
        evidence=tuple(name for name, role in mesh.roles.items() if role.evidence == "required"),
        files=tuple(sorted(file_ids(repr(mesh).encode()))),
    )
    commit = Commit(store.keys)
    commit.set_catalogue(catalogue)
    commit.set_exposed(exposed_in(mesh))
    commit.set_tenant_defaults(mesh.tenants)
    commit.set_webhooks(mesh.webhooks, mesh.retention)
    store.commit(commit)
