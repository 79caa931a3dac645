"""An orchestrator uses this module to become the leader, and then to read and write the store.

Every write is fenced by the leader's epoch. One commit may be in flight while the leader prepares the next.
Any other use of the store first waits for that commit, and so sees its writes.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rolemesh_broker.process.settings import Settings
from rolemesh_broker.store.connection import Connection, translate_redis_errors
from rolemesh_broker.store.keys import APPROVAL, HEAD
from rolemesh_broker.store.leader.commit import Commit
from rolemesh_broker.store.limits import EncodedNeed
from rolemesh_broker.store.requirements import check_format
from rolemesh_broker.store.runs import as_hash
from rolemesh_broker.store.tenants import DEFAULTS, decode_settings
from rolemesh_broker.store.usage import decode_spent_cap
from rolemesh_protocol import ids, jsonvalue
from rolemesh_protocol.bounds import MIB, SLICE_BYTES
from rolemesh_protocol.caps import SpentCap
from rolemesh_protocol.dispatch.tickets import TICKET, Ticket
from rolemesh_protocol.errors import RolemeshError
from rolemesh_protocol.messages.result import Usage
from rolemesh_protocol.messages.waits import Approval
from rolemesh_protocol.runs.records import FORMAT, BreakerState, DeadLetter, RoleContract, WorkerInfo
from rolemesh_protocol.runs.role_activity import Backoff
from rolemesh_protocol.runs.schedules import ScheduleState

_SMALL_RUN_BYTES = MIB


class LeadershipLost(Exception):
    """Another orchestrator now leads, or the store has lost one of this leader's commits."""


@dataclass(frozen=True, slots=True)
class WorkerCheck:
    """A WorkerCheck lists the live workers, the paused roles, and the workers that were just removed as dead."""

    workers: list[WorkerInfo]
    paused: frozenset[str]
    revoked: list[str]


class LeaderStore:
    """A LeaderStore holds one orchestrator's term as leader, and fences its reads and writes."""

    def __init__(self, connection: Connection, name: str, settings: Settings, *, fields_per_read: int = 500) -> None:
        self._connection = connection
        self.fields_per_read = fields_per_read
        """A run with more fields than this is read in parts."""
        self._in_flight: tuple[Callable[[], Any], Callable[[], None]] | None = None
        self._failure: Exception | None = None
        self.keys = connection.keys
        self._name = name
        self._lifetime = round(settings.failover_timeout * 1000)
        self._steady_gap = round(settings.heartbeat_interval * 3000)
        self.epoch = 0
        self._commits = 0
        self._strikes_to_take_back: list[str] = []
        self._clock_offset = time.time() - time.monotonic()
        self.next_timer: float | None = None
        """The time of the earliest timer, as of the last commit that Redis has confirmed."""

    @property
    def connection(self) -> Connection:
        self.wait_for_commit()
        return self._connection

    def close(self) -> None:
        self._connection.close()

    def now(self) -> float:
        """Estimate Redis's clock. The estimate is never ahead of it."""
        return self._clock_offset + time.monotonic()

    def _set_clock(self, milliseconds: int) -> None:
        self._clock_offset = milliseconds / 1000 - time.monotonic()

    def _elect(self, epoch: int, lifetime: int) -> int:
        return int(self._connection.call("leader/elect", self._name, epoch, lifetime, self._steady_gap, FORMAT))

    def begin_term(self) -> bool:
        """Try to become the leader. Raise Misconfigured if a newer release has changed the store's format."""
        self._failure = None
        check_format(self.connection.read(("GET", self.keys.format))[0])
        if self._strikes_to_take_back:
            self.connection.read(("HDEL", self.keys.strikes, *self._strikes_to_take_back))
            self._strikes_to_take_back = []
        self.epoch = self._elect(0, self._lifetime)
        self._commits = 0
        return bool(self.epoch)

    def renew(self) -> None:
        if epoch := self.epoch:
            self._elect(epoch, self._lifetime)

    def resign(self) -> None:
        epoch, self.epoch = self.epoch, 0
        if epoch:
            self._elect(epoch, 0)

    def commit(self, commit: Commit) -> None:
        self.send(commit, lambda: None)
        self._set_clock(self._confirm_commit())

    def send(self, commit: Commit, on_confirmed: Callable[[], None]) -> None:
        """Send a commit without waiting for it. `on_confirmed` is called once Redis has confirmed it."""
        answer = self.connection.send("leader/commit", self._name, self.epoch, self._commits + 1, *commit.words())
        self._in_flight = answer, on_confirmed

    def wait_for_commit(self) -> None:
        """Wait for the commit in flight. After a commit has failed, this raises for the rest of the term."""
        if self._failure:
            raise self._failure
        if self._in_flight:
            self._confirm_commit()

    def _confirm_commit(self) -> int:
        assert self._in_flight
        wait, on_confirmed = self._in_flight
        self._in_flight = None
        try:
            if (answer := wait()) is None:
                raise LeadershipLost
        except (LeadershipLost, RolemeshError) as failure:
            self._failure = failure
            raise
        self._commits += 1
        self.next_timer = float(answer[1]) if len(answer) > 1 else None
        on_confirmed()
        return int(answer[0])

    def check_workers(self) -> WorkerCheck:
        """Remove the workers whose leases have expired, and list the others."""
        answer = self.connection.call("leader/check_workers", self._name, self.epoch, self._lifetime, self._steady_gap)
        if answer is None:
            raise LeadershipLost
        now, workers, paused, revoked = answer
        self._set_clock(now)
        return WorkerCheck(
            [WorkerInfo.model_validate_json(worker) for worker in workers],
            frozenset(role.decode() for role in paused),
            [worker.decode() for worker in revoked],
        )

    def delete_expired_runs(self, retention: float, most: int) -> int:
        return int(self.connection.call("leader/delete_expired_runs", self._name, self.epoch, retention, most))

    def admit(self, promised: list[list[EncodedNeed]], candidates: list[list[EncodedNeed]]) -> list[dict[str, float]]:
        """Return, for each candidate, the buckets that refuse it and the seconds to wait for each."""
        verdicts = self.connection.call("leader/check_limits", jsonvalue.dumps(promised), jsonvalue.dumps(candidates))
        return [{bucket.decode(): wait / 1000 for bucket, wait in refusals} for refusals in verdicts]

    def strike(self, job: str, passed: Sequence[str], *, survives_outage: bool = False) -> int:
        """Record that `job` starts, unless empty, and that `passed` finished. Return `job`'s unfinished starts.

        If this process loses the store and lives on, it takes the strike back, unless `survives_outage` is set.
        """
        started = [job] if job and not survives_outage else []
        self._strikes_to_take_back = [*started, *passed]
        strikes = self.connection.call("leader/start_job", self._name, self.epoch, job, *passed)
        self._strikes_to_take_back = [] if strikes is None else started
        if strikes is None:
            raise LeadershipLost
        return int(strikes)

    # Reads.

    def strikes(self) -> dict[str, int]:
        (stored,) = self.connection.read(("HGETALL", self.keys.strikes))
        return {job.decode(): int(count) for job, count in stored.items()}

    def small_runs(self, run_ids: Sequence[str]) -> list[dict[bytes, bytes] | None]:
        """Read the hashes of the first of these runs: at least one, and up to a size. None stands for a large run."""
        limits = (self.fields_per_read, _SMALL_RUN_BYTES, SLICE_BYTES)
        found = self.connection.call("leader/read_small_runs", *limits, *run_ids)
        return [None if words is None else as_hash(words) for words in found]

    def large_run(self, run_id: str) -> Iterator[dict[bytes, bytes]]:
        """Yield a run's hash in parts, the head first. A field that is deleted meanwhile is left out."""
        names = [HEAD.encode(), *self.connection.read(("HKEYS", self.keys.run + run_id))[0]]
        start = 0
        while wanted := names[start : start + self.fields_per_read]:
            found = self.connection.call("leader/read_large_run", run_id, SLICE_BYTES, *wanted)
            start += len(found)
            yield {name: data for name, data in zip(wanted, found, strict=False) if data is not None}

    def run_fields(self, run_id: str, names: Sequence[str]) -> list[bytes | None]:
        found: list[bytes | None] = self.connection.read(("HMGET", self.keys.run + run_id, *names))[0]
        return found

    def definition(self, digest: str) -> bytes | None:
        found: bytes | None = self.connection.read(("HGET", self.keys.definitions, digest))[0]
        return found

    def approval(self, approval_id: str) -> Approval | None:
        (stored,) = self.connection.read(("HGET", self.keys.run + ids.run_of(approval_id), APPROVAL + approval_id))
        return Approval.model_validate(jsonvalue.loads(stored)) if stored else None

    def is_thread_free(self, thread: str) -> bool:
        """Whether the thread has no run in its queue, no open question and no handover. Only the leader adds those."""
        keys = self.keys
        (found,) = self.connection.read(
            ("EXISTS", keys.thread + thread, keys.questions + thread, keys.handover + thread)
        )
        return not found

    def due_timers(self, until: float, most: int) -> list[str]:
        (due,) = self.connection.read(("ZRANGEBYSCORE", self.keys.timers, "-inf", until, "LIMIT", 0, most))
        return [run_id.decode() for run_id in due]

    def tickets(self) -> Iterator[tuple[Ticket, bool]]:
        """Yield every ticket, and whether it is an offer that no worker has claimed."""
        client = self.connection.redis
        with translate_redis_errors(self.connection.url):
            for role in map(bytes.decode, client.smembers(self.keys.ticket_roles)):
                unclaimed = set(map(bytes.decode, client.hkeys(self.keys.offers + role)))
                for data in dict(client.hscan_iter(self.keys.tickets + role, count=5000)).values():
                    ticket = TICKET.validate_json(data)
                    yield ticket, ticket.offer in unclaimed

    def backoffs(self) -> dict[str, Backoff]:
        with translate_redis_errors(self.connection.url):
            stored = self.connection.redis.hscan_iter(self.keys.backoffs, count=5000)
            return {digest.decode(): Backoff.model_validate_json(backoff) for digest, backoff in stored}

    def tenants(self) -> Iterator[tuple[str, dict[str, float]]]:
        """Yield each tenant that has settings of its own, with those."""
        with translate_redis_errors(self.connection.url):
            for name, stored in self.connection.redis.hscan_iter(self.keys.tenants, count=5000):
                if name.decode() != DEFAULTS:
                    yield name.decode(), decode_settings(stored)

    def tenant(self, name: str) -> dict[str, float]:
        return decode_settings(self.connection.read(("HGET", self.keys.tenants, name))[0])

    def reporting_roles(self) -> set[str]:
        return {role.decode() for role in self.connection.read(("SMEMBERS", self.keys.reporting_roles))[0]}

    def spent_cap(self, tenant: str, uncommitted: Usage) -> SpentCap | None:
        """Return a cap of which the tenant has nothing left."""
        found = self.connection.call("leader/find_spent_cap", tenant, uncommitted.model_dump_json(exclude_none=True))
        return decode_spent_cap(found) if found else None

    def schedules(self) -> dict[str, ScheduleState]:
        (stored,) = self.connection.read(("HVALS", self.keys.schedules))
        return {state.id: state for state in map(ScheduleState.model_validate_json, stored)}

    def demands(self) -> dict[str, int]:
        roles = [role.decode() for role in self.connection.read(("SMEMBERS", self.keys.ticket_roles))[0]]
        sizes = self.connection.read(*(("SCARD", self.keys.demand + role) for role in roles))
        return dict(zip(roles, sizes, strict=True))

    def breakers(self) -> dict[str, BreakerState]:
        (stored,) = self.connection.read(("HGETALL", self.keys.breakers))
        return {role.decode(): BreakerState.model_validate_json(state) for role, state in stored.items()}

    def cached_sizes(self, keys: Sequence[str]) -> list[int]:
        """Return the size in bytes of each cached result, or 0 if there is none."""
        return self.connection.read(*(("STRLEN", self.keys.cache + key) for key in keys))

    def cached(self, keys: Sequence[str]) -> list[tuple[float, bytes] | None]:
        """Return each cached result with the time at which it was stored, or None if there is none."""
        found = self.connection.read(*(("GET", self.keys.cache + key) for key in keys))
        parts = (entry and entry.partition(b" ") for entry in found)
        return [(float(part[0].partition(b",")[0]), part[2]) if part else None for part in parts]

    def contract(self, role: str) -> RoleContract | None:
        """Return the contract of the role's newest worker, even if that worker has stopped."""
        (stored,) = self.connection.read(("HGET", self.keys.contracts, role))
        return RoleContract.model_validate_json(stored) if stored else None

    def letters(self, letter_ids: Sequence[str]) -> list[DeadLetter]:
        found = self.connection.read(*(("HGET", self.keys.dead_letters, letter) for letter in letter_ids))
        return [DeadLetter.model_validate(jsonvalue.loads(letter)) for letter in found if letter]
