"""A call must be admitted under limits, the run's budgets and the tenant's caps. A long wait suspends the task."""

import asyncio
import random
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count

from rolemesh_agents.calls.call_queue import CallQueue, Waiter
from rolemesh_agents.calls.journal import Journal
from rolemesh_agents.calls.measurements import Measurement
from rolemesh_agents.calls.tracker import CallTracker, Suspend
from rolemesh_protocol.caps import SpentCap, format_amount
from rolemesh_protocol.dispatch.limit_needs import too_small_error
from rolemesh_protocol.dispatch.tickets import LimitNeed
from rolemesh_protocol.duration import format_duration
from rolemesh_protocol.errors import CallFailed, Code
from rolemesh_protocol.mesh.model import Limit, Role
from rolemesh_protocol.messages.envelope import Envelope
from rolemesh_protocol.messages.wait_reasons import WaitReason, limit_reason
from rolemesh_protocol.runs.calls import UNKNOWN_TURN, AttemptStore, Place, Receipt, Refusal, Reservation

_LONGEST_WAIT = 10.0
_FIRST_CALLS_EXTRA_WAIT = 0.2
"""The first call of a queue waits this share longer. If it left, its place in line would hold up the others."""
_BUDGET_POLL_SECONDS = 0.1
_LONGEST_SLEEP = 1.0
"""The store keeps the first call's place in line only if that call asks this often. See lua/lib/limits.lua."""


class RateLimited(Exception):
    """The provider, or its quota, asks for a longer wait than the caller accepts."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


class LimitQueues:
    """These queues order a worker's calls that wait for the same limits. Only the first call polls the store."""

    def __init__(self, role: Role, limits: Mapping[str, Limit]) -> None:
        self._limits = limits
        self._held_by_role = {use.name for use in role.limit_uses if limits[use.name].concurrency}
        self._queues: dict[tuple[str, ...], CallQueue] = {}
        self._sent_ahead: set[Waiter] = set()
        """The calls that are out of their queue, to ask the store together with its first call."""
        self._order = count()
        self._last_refusals: dict[str, str] = {}
        """The reason for which a call was last refused, by the id of its provider's quota."""

    def with_limits(
        self, needs: Sequence[LimitNeed], usd: float, fewest: int | None, output: int
    ) -> list[tuple[LimitNeed, Limit]]:
        """Pair each need with its limit. Raises CallFailed for a call that could never be admitted."""
        for need in needs:
            if error := too_small_error(need, self._limits[need.limit], usd, fewest, output):
                raise CallFailed(error.code, str(error))
            if need.limit in self._held_by_role:
                message = f"the role and this call both take a slot of limit {need.limit}, which would deadlock"
                raise CallFailed(Code.MISCONFIGURED, message)
        return [(need, self._limits[need.limit]) for need in needs]

    def first(self, reservation: Reservation) -> Waiter | None:
        queue = self._queues.get(_buckets(reservation))
        return queue.first() if queue else None

    def may_ask(self, reservation: Reservation, waiter: Waiter | None) -> bool:
        """A call that has not joined a queue may ask if no call is waiting."""
        return waiter in self._sent_ahead or self.first(reservation) is waiter

    def join(self, reservation: Reservation) -> Waiter:
        place = reservation.place
        waiter = Waiter(reservation.arrived_at, next(self._order), asyncio.Event(), (-place.priority, place.tenant))
        self._queues.setdefault(_buckets(reservation), CallQueue()).add(waiter)
        return waiter

    def leave(self, reservation: Reservation, waiter: Waiter, turn: float = UNKNOWN_TURN) -> None:
        """A call that was granted gives its tenant's next turn. After any other, the tenant's next call has to ask."""
        if waiter in self._sent_ahead:
            self._sent_ahead.remove(waiter)
        else:
            self._queues[_buckets(reservation)].set_turn(waiter, turn)
            self._remove(reservation, waiter)

    def send_ahead(self, reservation: Reservation) -> None:
        """Let two more calls ask, because the limits have room. One call for each round trip would not empty a queue.

        The store answers them in order, and keeps each behind any call that it has refused.
        """
        for _ in range(2):
            if waiter := self.first(reservation):
                self._sent_ahead.add(waiter)
                waiter.woken.set()
                self._remove(reservation, waiter)

    def _remove(self, reservation: Reservation, waiter: Waiter) -> None:
        buckets = _buckets(reservation)
        self._queues[buckets].remove(waiter)
        if not self.first(reservation):
            del self._queues[buckets]
        self.wake_first(reservation)

    def note_turn(self, reservation: Reservation, waiter: Waiter) -> None:
        """Put a refused call's tenant where the store says that it belongs."""
        queue = self._queues.setdefault(_buckets(reservation), CallQueue())
        if waiter in self._sent_ahead:
            self._sent_ahead.remove(waiter)
            queue.add(waiter)
        queue.set_turn(waiter, reservation.place.turn)
        if self.first(reservation) is not waiter:
            self.wake_first(reservation)

    def note_refusal(self, reservation: Reservation, refusal: Refusal) -> None:
        self._last_refusals[reservation.quota.id] = refusal.reason

    def waits_for_quota(self, reservation: Reservation) -> bool:
        """Whether it is the provider's quota that holds up this call's queue, and not a limit of mesh.yaml."""
        return self._last_refusals.get(reservation.quota.id) == "quota"

    def wake_first(self, reservation: Reservation) -> None:
        if waiter := self.first(reservation):
            waiter.woken.set()


@dataclass
class Admission:
    """Admission reserves limits and budgets before each of one attempt's calls, and settles them afterwards."""

    queues: LimitQueues
    request: Envelope
    store: AttemptStore
    journal: Journal
    tracker: CallTracker
    _reservations: int = 0
    _waited: float = 0
    """The seconds that this attempt has waited for limits so far."""

    def new_reservation(
        self, needs: Sequence[LimitNeed], usd: float = 0, fewest: int | None = None, output: int = 0
    ) -> Reservation:
        """Only a model call has the other arguments, which `too_small_error` describes."""
        self._reservations += 1
        arrived_at = self.request.ready_at or time.time()
        limited = self.queues.with_limits(needs, usd, fewest, output)
        place = Place(self.request.tenant, self.request.priority)
        return Reservation(str(self._reservations), limited, arrived_at, place=place)

    async def admit(self, reservation: Reservation, *, longest_hold: float | None = None) -> None:
        """Wait until the store grants the reservation. Raises Suspend, RateLimited or CallFailed if it does not."""
        waited_before, began = self._waited, time.monotonic()
        longest_wait = min(_LONGEST_WAIT, (self.request.timeout or _LONGEST_WAIT) / 4)
        give_up_at = began + longest_wait - waited_before
        limits = [need.limit for need, _ in reservation.needs]
        waiter = refusal = None
        next_turn = UNKNOWN_TURN
        has_room = waited_as_first = False
        try:
            while True:
                if waiter is None and self.queues.first(reservation):
                    waiter = self.queues.join(reservation)
                left = give_up_at - time.monotonic()
                wait = left
                if self.queues.may_ask(reservation, waiter):
                    refusal = await self.store.reserve(reservation)
                    if refusal is None:
                        next_turn = reservation.place.turn
                        has_room = not waited_as_first and next_turn <= 0  # Tenants that take turns go one by one.
                        self.tracker.measurements += (Measurement("limit_passed", limit) for limit in limits)
                        return
                    wait = self._retry_delay(refusal, reservation, left, longest_hold)
                    if refusal.reason in ("limit", "quota"):
                        self.queues.note_refusal(reservation, refusal)
                        waiter = waiter or self.queues.join(reservation)
                        self.queues.note_turn(reservation, waiter)
                        waited_as_first = self.queues.first(reservation) is waiter
                        left += longest_wait * _FIRST_CALLS_EXTRA_WAIT
                    elif waiter:  # One run's budget, or one model's 429, must not hold up the other calls.
                        self.queues.leave(reservation, waiter)
                        waiter = None
                if self.tracker.stopping:
                    raise Suspend(None)
                if left <= 0:
                    raise Suspend(random.uniform(0.2, 1), _reason(refusal, reservation))
                await self.tracker.sleep(min(wait, left), waiter.woken if waiter else asyncio.Event())
        finally:
            if waiter:
                self.queues.leave(reservation, waiter, next_turn)
                if has_room:
                    self.queues.send_ahead(reservation)
            seconds = time.monotonic() - began
            self.tracker.measurements += (Measurement("limit_wait", limit, seconds) for limit in limits)
            if waiter and reservation.model and self.queues.waits_for_quota(reservation):
                self.tracker.measurements.append(Measurement("quota_wait", reservation.model, seconds))
            self._waited = max(self._waited, waited_before + seconds)

    async def settle(self, reservation: Reservation, receipt: Receipt) -> None:
        """Save the journal and release the reservation in one step, and then wake the next call."""
        for measure, reading in receipt.quota.readings.items():
            if reading.per_minute and reservation.model:
                self.tracker.measurements.append(Measurement("quota", reservation.model, reading.per_minute, measure))
        await self.journal.save(receipt)
        self.queues.wake_first(reservation)

    def _retry_delay(
        self, refusal: Refusal, reservation: Reservation, left: float, longest_hold: float | None
    ) -> float:
        """The seconds until it is worth asking again. `left` is how long the call may still wait on this worker."""
        if refusal.reason == "spent":
            raise self._over_budget(refusal, reservation)
        if refusal.cap and refusal.reason != "reserved":
            raise self._over_cap(refusal.cap, reservation, is_priced=refusal.reason != "unpriced")
        if refusal.reason in ("budget", "reserved"):
            return random.uniform(_BUDGET_POLL_SECONDS / 2, _BUDGET_POLL_SECONDS * 2)
        if refusal.reason in ("held", "quota") and longest_hold is not None and refusal.seconds > longest_hold:
            raise RateLimited(refusal.seconds)
        if refusal.reason == "held":
            if self.request.deadline is not None and time.time() + refusal.seconds >= self.request.deadline:
                wait = format_duration(refusal.seconds)
                message = f"model {reservation.model} is rate limited for another {wait}, which is past the deadline"
                raise CallFailed(Code.PROVIDER_ERROR, message, retryable=True, after=refusal.seconds)
            # The jitter keeps the workers from all coming back in the same instant.
            seconds = refusal.seconds + random.uniform(0, min(1, refusal.seconds / 4))
            if seconds > left:
                raise Suspend(seconds, _reason(refusal, reservation))
            return seconds
        # A learned quota may allow more at any moment, and a large call has to keep its place in line.
        if refusal.reason == "limit" and refusal.seconds > _LONGEST_WAIT:
            raise Suspend(min(refusal.seconds, 60) - _LONGEST_WAIT / 2, _reason(refusal, reservation))
        return min(refusal.seconds, _LONGEST_SLEEP)

    def _over_cap(self, cap: SpentCap, reservation: Reservation, *, is_priced: bool) -> CallFailed:
        tenant, model, most = self.request.tenant or "", reservation.model, reservation.usage
        if not is_priced:
            message = (
                f"model {model} has no known price, so {cap.cap} of tenant {tenant} cannot hold. Give it a `price`"
            )
            return CallFailed(Code.MISCONFIGURED, message)
        amount = format_amount(cap.cap, most.tokens if cap.cap == "tokens_per_day" else most.usd or 0)
        why = f"a call to model {model} may use up to {amount}"
        return CallFailed(Code.BUDGET_EXCEEDED, cap.explain(tenant, self.request.run_id, why))

    def _over_budget(self, refusal: Refusal, reservation: Reservation) -> CallFailed:
        budget = next(budget for budget in reservation.budgets if budget.scope == refusal.scope)
        if refusal.unit == "usd":
            amounts = f"${reservation.usage.usd:,.4f}, and ${refusal.spent:,.4f} of the budget of ${budget.usd:,.4f}"
        else:
            amounts = (
                f"{reservation.usage.tokens:,} tokens, and {refusal.spent:,.0f} of the budget of {budget.tokens:,}"
            )
        run = self.request.run_id.partition("~")[0]
        message = (
            f"a call to model {reservation.model} may use up to {amounts} is spent. "
            f"Lower its max_output_tokens, or raise the budget with `rolemesh runs resume {run} --{refusal.unit} N`"
        )
        return CallFailed(Code.BUDGET_EXCEEDED, message)


def _reason(refusal: Refusal | None, reservation: Reservation) -> WaitReason:
    """Say what a call waits for. It has no refusal if it has never been first in its worker's queue."""
    model = reservation.model
    if refusal is None and reservation.needs:
        limit = reservation.needs[0][0].limit
        return WaitReason(kind="limit", name=limit, message=f"its turn at limit {limit}")
    if refusal is None or refusal.reason == "quota":
        return WaitReason(kind="quota", name=model, message=f"the provider's quota for model {model}")
    if refusal.reason == "held":
        message = f"model {model}, whose provider has asked for a pause"
        return WaitReason(kind="quota", name=model, message=message, until=time.time() + refusal.seconds)
    if refusal.reason == "limit":
        return limit_reason(refusal.scope, refusal.unit, refusal.seconds)
    if refusal.cap:
        message = f"the calls in flight that have reserved the rest of its tenant's {refusal.cap.cap}"
        return WaitReason(kind="budget", name=refusal.cap.cap, message=message)
    return WaitReason(kind="budget", message="the calls in flight that have reserved the rest of its budget")


def _buckets(reservation: Reservation) -> tuple[str, ...]:
    return (reservation.quota.id, *(need.bucket for need, _ in reservation.needs))
