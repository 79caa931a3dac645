"""A role's circuit breaker. While it is open, tasks wait instead of using up their retries, and one at a time probes.

Only a task's first attempt can open it, and only by a retryable error, so bad rows and their retries do not. It stops
holding after a while, so that tasks which always fail do end. It holds for longer while the probes fail on an outage.
"""

from collections import deque
from typing import Literal

from rolemesh_orchestrator.engine.tasks.outage import is_outage
from rolemesh_protocol.errors import Code
from rolemesh_protocol.mesh.model import BreakerPolicy as Policy
from rolemesh_protocol.messages.result import AttemptError
from rolemesh_protocol.runs.records import BreakerState

_HOLD = 120.0
_OUTAGE_HOLD = 3600.0
"""`max_hold` replaces both of these."""

_FIRST_PAUSE = 1.0
_LONGEST_PAUSE = 5.0
_PROOF_OF_RATE = 3
"""Successes in a row that close a breaker which a low success rate opened."""

_PROOF_OF_RECOVERY = 3
"""Attempts in a row that must end on something else before an outage counts as over. One may be a bad row."""


class CircuitBreaker:
    def __init__(self, policy: Policy, state: BreakerState | None = None) -> None:
        self._policy = policy
        self._hold, self._outage_hold = policy.max_hold or _HOLD, policy.max_hold or _OUTAGE_HOLD
        self.state = state
        self._streak = 0
        self._recent: deque[bool] = deque(maxlen=policy.window)
        self._successes = 0
        self._pause = _FIRST_PAUSE
        self._probe_at = 0.0
        self._probes: set[str] = set()
        """The tasks that were offered since it opened, and have not reported."""
        self._since_outage = 0 if state and state.holding else _PROOF_OF_RECOVERY
        """Reports since the last one of an outage. A new leader assumes an outage until its probes show otherwise."""

    @property
    def _in_outage(self) -> bool:
        return self._since_outage < _PROOF_OF_RECOVERY

    def allows(self, now: float) -> Literal["all", "probe", "none"]:
        if self.state is None:
            return "all"
        holding = now < self.state.opened_at + (self._outage_hold if self._in_outage else self._hold)
        if holding != self.state.holding:
            self.state = self.state.model_copy(update={"holding": holding})
        if not holding:
            return "all"
        return "probe" if now >= self._probe_at else "none"

    def holds_through_outage(self, now: float) -> bool:
        """Whether a task that fails on an outage now would be held."""
        return self.state is not None and now < self.state.opened_at + self._outage_hold

    def releases_fallbacks(self, now: float) -> bool:
        """A task that `on_error` can replace gains nothing from the longer hold."""
        return self.state is not None and now >= self.state.opened_at + self._hold

    def probed(self, now: float, task: str = "") -> None:
        self._pause = min(self._pause * 1.5, _LONGEST_PAUSE)
        self._probe_at = now + self._pause
        if self.holds_through_outage(now):
            self._probes.add(task)

    def record(
        self, error: AttemptError | None, *, first: bool, now: float, task: str = "", waits: bool = False
    ) -> None:
        """Note how an attempt ended, or with `waits` that it got as far as waiting for a person or a delegate."""
        succeeded = error is None and not waits
        probe = task in self._probes
        self._probes.discard(task)
        if error and is_outage(error):
            self._since_outage = 0
        elif self._in_outage and self.holds_through_outage(now) and not probe:
            return  # It was offered before the breaker opened, so it says nothing about the outage's end.
        else:
            self._since_outage += 1
        if not (succeeded or (error and _may_affect_other_tasks(error))):
            return
        if self.state is None:
            self._count(error, first=first, now=now)
            return
        self._successes = self._successes + 1 if succeeded else 0
        if self._successes >= self.state.successes_needed:
            self.state = None
        elif succeeded:
            self._probe_at = now

    def _count(self, error: AttemptError | None, *, first: bool, now: float) -> None:
        if error is None:
            self._streak = 0
        if not first:
            return
        self._recent.append(error is None)
        if error is None:
            return
        self._streak += 1
        least, window = self._policy.min_success_rate, self._policy.window
        if self._streak >= self._policy.failures:
            self._open(f"{self._streak} tasks failed in a row", error, 1, now)
        elif least and len(self._recent) == window and (good := sum(self._recent)) < least * window:
            self._open(f"only {good} of the last {window} tasks succeeded", error, _PROOF_OF_RATE, now)

    def _open(self, why: str, error: AttemptError, successes_needed: int, now: float) -> None:
        reason = f"{why}; the last with {error.code}: {error.message:.300}"
        self.state = BreakerState(opened_at=now, reason=reason, successes_needed=successes_needed)
        self._streak, self._successes, self._pause, self._probe_at = 0, 0, _FIRST_PAUSE, now + _FIRST_PAUSE
        self._recent.clear()
        self._probes.clear()


def _may_affect_other_tasks(error: AttemptError) -> bool:
    """A permanent error, a low confidence and a stale write come from one task's own data."""
    return error.retryable and error.code not in (Code.LOW_CONFIDENCE, Code.STALE_WRITE)
