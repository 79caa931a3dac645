"""A role's worker. One thread does all of its talking to the store, apart from the user's code.

So leases are renewed whatever a handler does, and the claims and replies of one moment share one round trip.
"""

import math
import os
import socket
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from queue import Empty, SimpleQueue

import structlog

from rolemesh_agents.calls.measurements import Measurement
from rolemesh_agents.roles.context import Context
from rolemesh_agents.roles.loaded import LoadedRole
from rolemesh_agents.roles.outcome import Outcome
from rolemesh_agents.worker.attempt import ClaimedAttempt
from rolemesh_agents.worker.executor import AttemptExecutor
from rolemesh_agents.worker.in_flight import CANCELLED, HANDED_BACK, UNWANTED, AttemptsInFlight
from rolemesh_broker.process.settings import Settings
from rolemesh_broker.store.connection import Connection, StoreChanged
from rolemesh_broker.store.worker.leases import ExchangeResult, Leases, OfferReport
from rolemesh_broker.store.worker.reconcile import offers_held
from rolemesh_protocol import ids
from rolemesh_protocol.bounds import MAX_ERROR_CHARS, MIB
from rolemesh_protocol.errors import InvalidInput, RolemeshError
from rolemesh_protocol.inbox.events import MessageRejected, Returned
from rolemesh_protocol.messages.envelope import Envelope, NewerEnvelope
from rolemesh_protocol.runs.records import WorkerInfo

log = structlog.get_logger()

_EXCHANGE_BYTES = 4 * MIB
_EXCHANGE_ITEMS = 1000
_REFERENCES = 4
_LONGEST_STUCK = 600


class Worker:
    def __init__(self, role: LoadedRole, settings: Settings, connection: Connection, *, recycles: bool = True) -> None:
        self._role, self._settings, self._recycles = role, settings, recycles
        self._leases = Leases(connection, settings.lease, role.job.contract)
        self._connection, self._store_changed = connection, False
        self._mail: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._stage = AttemptExecutor(
            role, connection.url, lambda *ended: self._mail.put(partial(self._finished, *ended))
        )
        self._held = AttemptsInFlight(role, self._stage.cancel)
        self._waiting: dict[str, Envelope] = {}
        """Delivered, and not yet claimed."""
        # Each counter has one writer: the queue's thread, and the worker's.
        self._delivered = self._released = 0
        self._drain_by: float | None = None
        self._next_beat = 0.0
        self._trouble: str | None = None
        self._started_at = time.time()
        self._info = self._describe(self._new_id())
        self.crew = 1
        self.recycling = False
        """It is leaving to get rid of stuck handlers, and should be started again."""
        self.on_room: Callable[[], None] = lambda: None
        self.on_readings: Callable[[Sequence[Measurement]], None] = lambda _: None
        self.last_loop_at = time.monotonic()
        """When its thread last went round."""

    # What other threads and signal handlers may call.

    def room(self) -> int:
        return 0 if self._drain_by is not None else self._role.spec.concurrency - self._delivered + self._released

    @property
    def draining(self) -> bool:
        return self._drain_by is not None

    def unready(self) -> str | None:
        if self.draining:
            return "draining"
        return "waiting for the store" if self._trouble or not self._next_beat else None

    def deliver(self, envelope: bytes) -> None:
        self._delivered += 1
        self._mail.put(partial(self._receive, envelope))

    def reject(self, message: bytes, cause: str) -> None:
        self._mail.put(partial(self._reject, message, cause))

    def drain(self, seconds: float) -> None:
        """Take nothing new, let attempts finish for this long, and hand back the rest."""
        self._mail.put(partial(self._drain, seconds))

    # The worker's thread.

    def open(self) -> None:
        self._stage.open()

    def run(self) -> None:
        """Until it has drained."""
        held, give_up = self._held, math.inf
        while True:
            self._read_mail()
            now = self.last_loop_at = time.monotonic()
            held.watch_clocks(now)
            if held.stuck and self._recycles and self._drain_by in (None, math.inf):
                self._consider_recycling(now)
            if self._drain_by is not None and now >= self._drain_by:
                held.interrupt(held.active.values(), HANDED_BACK, now)
                give_up = min(give_up, now + self._settings.failover_timeout)
            drained = self._drain_by is not None and not (held.active or held.reports or self._waiting)
            if drained or now >= give_up:
                break
            if self._has_news() or now >= self._next_beat:
                self._exchange()
        self._stage.close(timeout=0.2 if held.stuck else 5)
        try:
            self._leases.exchange(self._info, leave=True)
        except RolemeshError as error:
            log.warning("cannot tell the store that this worker is leaving", error=str(error))

    def _has_news(self) -> bool:
        return self._trouble is None and bool(
            self._held.reports or self._waiting or self._capacity != self._info.capacity
        )

    def _read_mail(self) -> None:
        now = time.monotonic()
        drain_by = self._drain_by if self._drain_by and self._drain_by > now else math.inf
        leaving = self._drain_by is not None and not (self._held.active or self._trouble)
        wait = 0 if self._has_news() or leaving else min(self._next_beat, self._held.next_due, drain_by) - now
        try:
            self._mail.get(timeout=max(0, wait))()
            for _ in range(self._mail.qsize()):
                self._mail.get_nowait()()
        except Empty:
            pass

    def _release(self) -> None:
        self._released += 1
        if self.room() <= 1:
            self.on_room()

    def _finished(self, attempt: ClaimedAttempt, outcome: Outcome | None, stopped: bool) -> None:
        self._held.finished(attempt, outcome, time.monotonic(), stopped=stopped)
        if stopped:
            self._release()
            if outcome and outcome.readings:
                self.on_readings(outcome.readings)

    def _receive(self, data: bytes) -> None:
        try:
            request = Envelope.decode(data)
            if request.receiver != self._role.name or request.msg_type != "request":
                raise InvalidInput(
                    f"a {request.msg_type} envelope for {request.receiver!r:.80} on the queue of role {self._role.name}"
                )
        except NewerEnvelope as newer:
            if newer.msg_id.isprintable():
                self._hand_back(Returned(offer=newer.msg_id, reason="newer"))
            else:
                self._reject(data, str(newer))
        except InvalidInput as error:
            self._reject(data, str(error))
        else:
            offer = request.msg_id
            if offer not in self._waiting and offer not in self._held.active:
                if self._drain_by is None:
                    self._waiting[offer] = request
                    return
                self._hand_back(Returned(offer=offer, reason="draining"))
        self._release()

    def _hand_back(self, event: Returned) -> None:
        if event.offer not in self._held.active:
            self._held.reports.append(OfferReport(event.offer or "?", event.kind, event.encode(), stopped=False))

    def _reject(self, message: bytes, cause: str) -> None:
        text = message[: 2 * MAX_ERROR_CHARS].decode(errors="replace")
        event = MessageRejected(role=self._role.name, cause=cause[:MAX_ERROR_CHARS], text=text)
        self._held.reports.append(OfferReport("", event.kind, event.encode()))

    def _drain(self, seconds: float) -> None:
        self.recycling = False
        self._drain_by = min(time.monotonic() + seconds, self._drain_by or math.inf)
        log.info("draining", running=len(self._held.active), seconds=seconds)

    def _consider_recycling(self, now: float) -> None:
        """A thread cannot be killed, but its process can be replaced. Healthy attempts finish first."""
        ages = [now - (attempt.answered_at or now) for attempt in self._held.stuck.values()]
        stuck = sum(age > self._settings.failover_timeout for age in ages)
        # On a blocked loop no attempt can finish, so there is nothing to wait for.
        blocked = self._stage.blocked_for(now) > self._settings.failover_timeout
        crowded = 2 * stuck >= self._role.spec.concurrency
        if stuck and not self.recycling and (blocked or crowded or not self._held.active or max(ages) > _LONGEST_STUCK):
            log.warning("recycling this worker, as handlers have not stopped", stuck=stuck)
            self.recycling, self._drain_by = True, math.inf
        if stuck and blocked:
            self._drain_by = now

    # The store.

    @property
    def _capacity(self) -> int:
        return 0 if self._drain_by is not None else max(0, self._role.spec.concurrency - len(self._held.stuck))

    def _new_id(self) -> str:
        return f"{self._role.name}@{socket.gethostname()}-{os.getpid()}-{ids.new_id()[:6]}"

    def _describe(self, worker_id: str) -> WorkerInfo:
        return WorkerInfo(
            id=worker_id,
            role=self._role.name,
            host=socket.gethostname(),
            pid=os.getpid(),
            started_at=self._started_at,
            capacity=self._capacity,
            revision=self._role.job.contract.revision,
        )

    def _exchange(self) -> None:
        """What does not land now stays queued for the next try."""
        if self._capacity != self._info.capacity or self._store_changed:
            self._info = self._describe(self._info.id)
        try:
            if self._store_changed:
                self._reconcile()
            reports = _first_reports(self._held.reports)
            # Until an answer has landed its lease stands, and a duplicate of its envelope would be granted.
            claims = _first_claims(self._waiting) if len(reports) == len(self._held.reports) else []
            exchanged = self._leases.exchange(self._info, reports, claims)
        except RolemeshError as error:
            self._store_changed |= isinstance(error, StoreChanged)
            if self._trouble != str(error):
                log.warning("waiting for the store", error=str(error))
            self._trouble, self._next_beat = str(error), time.monotonic() + self._settings.heartbeat_interval / 4
            return
        now, self._trouble = time.monotonic(), None
        if exchanged is None:
            log.warning("this worker was given up for dead, and drops its attempts", worker=self._info.id)
            self._held.interrupt(self._held.active.values(), HANDED_BACK, now)
            self._info, self._next_beat = self._describe(self._new_id()), now
            return
        self._next_beat, self._held.clock, self.crew = (
            now + self._settings.heartbeat_interval,
            exchanged.now - now,
            exchanged.crew,
        )
        for _ in reports:
            self._held.reports.popleft()
        self._begin(claims, exchanged, now)
        for offers, why in ((exchanged.stops, CANCELLED), (exchanged.unwanted, UNWANTED)):
            self._held.interrupt(filter(None, map(self._held.active.get, offers)), why, now)

    def _reconcile(self) -> None:
        """Nothing else would end a lease whose answer was lost. And the id of a lost offer may go to another task."""
        held = self._held
        known = {*held.active, *held.stuck, *(report.offer for report in held.reports)}
        for offer in (offers_held(self._connection, self._info.id) | self._waiting.keys()) - known:
            held.reports.append(OfferReport(offer, Returned.kind, Returned(offer=offer, reason="draining").encode()))
        while self._waiting:
            self._waiting.popitem()
            self._release()
        self._store_changed = False

    def _begin(self, claims: list[Envelope], exchanged: ExchangeResult, now: float) -> None:
        attempts = []
        for request, granted in zip(claims, exchanged.claims, strict=True):
            del self._waiting[request.msg_id]
            if not granted:
                self._release()
                continue
            deadline = math.inf if request.deadline is None else request.deadline - self._held.clock
            payload = granted if isinstance(granted, bytes) else None
            attempts.append(ClaimedAttempt(request, Context(request), self._info.id, now, deadline, payload))
            self._held.add(attempts[-1])
        if attempts:
            self._stage.begin(attempts)


def _first_reports(reports: deque[OfferReport]) -> list[OfferReport]:
    taken, size = [], 0
    for report in islice(reports, _EXCHANGE_ITEMS):
        taken.append(report)
        if (size := size + len(report.body)) > _EXCHANGE_BYTES:
            break
    return taken


def _first_claims(waiting: dict[str, Envelope]) -> list[Envelope]:
    taken, references = [], 0
    for request in islice(waiting.values(), _EXCHANGE_ITEMS):
        taken.append(request)
        if (references := references + bool(request.payload_ref)) == _REFERENCES:
            break
    return taken
