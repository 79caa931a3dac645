"""Get a call past the cluster's limits and its budgets. For a long wait the task steps aside."""

import asyncio
import heapq
import random
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import count

from rolemesh_agents.calls.measurements import Measurement
from rolemesh_agents.calls.tracker import CallTracker, Suspend
from rolemesh_protocol.dispatch.limit_needs import too_small_error
from rolemesh_protocol.dispatch.tickets import LimitNeed
from rolemesh_protocol.duration import format_duration
from rolemesh_protocol.errors import CallFailed, Code
from rolemesh_protocol.mesh.model import Limit, Role
from rolemesh_protocol.runs.calls import Refusal, Reservation

_LONGEST_WAIT = 10.0
_POLL = 0.1
"""Well within the time for which the store keeps a call's place."""

_Place = tuple[float, int, asyncio.Event]


class RateLimited(Exception):
    """The provider has asked for a longer wait than the caller will make."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


class _Queue:
    """This worker's calls for the same buckets. Only the oldest asks the store."""

    def __init__(self) -> None:
        self.places: list[_Place] = []

    def leave(self, place: _Place) -> None:
        self.places.remove(place)
        heapq.heapify(self.places)
        self.wake()

    def wake(self) -> None:
        if self.places:
            self.places[0][2].set()


class Admission:
    def __init__(self, role: Role, limits: Mapping[str, Limit]) -> None:
        self._limits = limits
        self._own_slots = {use.name for use in role.limit_uses if limits[use.name].concurrency}
        self._queues: dict[tuple[str, ...], _Queue] = {}
        self._order = count()

    def with_limits(self, needs: Sequence[LimitNeed], usd: float = 0) -> list[tuple[LimitNeed, Limit]]:
        for need in needs:
            if error := too_small_error(need, self._limits[need.limit], usd):
                raise CallFailed(error.code, str(error))
            if need.limit in self._own_slots:
                message = f"the role and this call both take a slot of limit {need.limit}, which would deadlock"
                raise CallFailed(Code.MISCONFIGURED, message)
        return [(need, self._limits[need.limit]) for need in needs]

    def released(self, reservation: Reservation) -> None:
        if queue := self._queues.get(_buckets(reservation)):
            queue.wake()

    async def admit(self, session: CallTracker, reservation: Reservation, *, longest_hold: float | None = None) -> None:
        """Raises StepAside, Held or CallFailed instead of granting it."""
        waited = session.waited
        failover_timeout = min(_LONGEST_WAIT, (session.request.timeout or _LONGEST_WAIT) / 4) - waited
        began, buckets, place = time.monotonic(), _buckets(reservation), None
        try:
            while True:
                if place is None and buckets in self._queues:
                    place = self._join(buckets, reservation)
                left = failover_timeout - (time.monotonic() - began)
                wait = _POLL * 5
                if place is None or self._queues[buckets].places[0] is place:
                    refusal = await session.ledger.reserve(reservation)
                    if refusal is None:
                        session.readings += (Measurement("limit_passed", need.limit) for need, _ in reservation.needs)
                        return
                    wait = _wait_for(refusal, session, reservation, left, longest_hold)
                    if refusal.reason == "limit":
                        place = place or self._join(buckets, reservation)
                    elif place:  # One run's budget, or one model, must not hold up the others.
                        self._leave(buckets, place)
                        place = None
                if session.stopping.is_set() or left <= 0:
                    raise Suspend(None if session.stopping.is_set() else random.uniform(0.2, 1))
                await _sleep(min(wait, left), place[2] if place else None)
        finally:
            if place:
                self._leave(buckets, place)
            session.readings += (
                Measurement("limit_wait", need.limit, time.monotonic() - began) for need, _ in reservation.needs
            )
            session.waited = max(session.waited, waited + time.monotonic() - began)

    def _join(self, buckets: tuple[str, ...], reservation: Reservation) -> _Place:
        place = (reservation.arrived_at, next(self._order), asyncio.Event())
        heapq.heappush(self._queues.setdefault(buckets, _Queue()).places, place)
        return place

    def _leave(self, buckets: tuple[str, ...], place: _Place) -> None:
        self._queues[buckets].leave(place)
        if not self._queues[buckets].places:
            del self._queues[buckets]


def _buckets(reservation: Reservation) -> tuple[str, ...]:
    return tuple(need.bucket for need, _ in reservation.needs)


async def _sleep(seconds: float, woken: asyncio.Event | None) -> None:
    woken = woken or asyncio.Event()
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await woken.wait()
    woken.clear()


def _wait_for(
    refusal: Refusal, session: CallTracker, reservation: Reservation, left: float, longest_hold: float | None
) -> float:
    """Seconds until it is worth asking again."""
    if refusal.reason == "spent":
        raise _over_budget(refusal, session, reservation)
    if refusal.reason == "budget":
        return random.uniform(_POLL / 2, _POLL * 2)
    if refusal.reason == "held":
        deadline = session.request.deadline
        if longest_hold is not None and refusal.seconds > longest_hold:
            raise RateLimited(refusal.seconds)
        if deadline is not None and time.time() + refusal.seconds >= deadline:
            wait = format_duration(refusal.seconds)
            message = f"model {reservation.model} is rate limited for another {wait}, which is past the deadline"
            raise CallFailed(Code.PROVIDER_ERROR, message, retryable=True, after=refusal.seconds)
        # Spread out, so that the workers do not all come back in the same instant.
        seconds = refusal.seconds + random.uniform(0, min(1, refusal.seconds / 4))
        if seconds > left:
            raise Suspend(seconds)
        return seconds
    if refusal.seconds > _LONGEST_WAIT:
        raise Suspend(min(refusal.seconds, 60) - _LONGEST_WAIT / 2)
    return min(refusal.seconds, _POLL)


def _over_budget(refusal: Refusal, session: CallTracker, reservation: Reservation) -> CallFailed:
    budget = next(budget for budget in reservation.budgets if budget.scope == refusal.scope)
    if refusal.unit == "usd":
        amounts = f"${reservation.usage.usd:,.4f}, and ${refusal.spent:,.4f} of the budget of ${budget.usd:,.4f}"
    else:
        amounts = f"{reservation.usage.tokens:,} tokens, and {refusal.spent:,.0f} of the budget of {budget.tokens:,}"
    run = session.request.run_id.partition("~")[0]
    message = (
        f"a call to model {reservation.model} may use up to {amounts} is spent. "
        f"Lower its max_output_tokens, or raise the budget with `rolemesh runs resume {run} --{refusal.unit} N`"
    )
    return CallFailed(Code.BUDGET_EXCEEDED, message)
