"""A role's circuit breaker. While it is open, tasks wait instead of using up their retries, and one at a time probes.

Only a task's first attempt can open it, and only by a retryable error, so bad rows and their retries do not.
"""

from collections import deque
from typing import Literal

from rolemesh_protocol.mesh.model import Breaker as Policy
from rolemesh_protocol.messages.records import BreakerState
from rolemesh_protocol.messages.result import AttemptError

_FIRST_PAUSE = 1.0
_LONGEST_PAUSE = 5.0
_PROOF_OF_RATE = 3
"""Successes in a row that close a breaker which a low success rate opened."""


class Breaker:
    def __init__(self, policy: Policy, state: BreakerState | None = None) -> None:
        self._policy = policy
        self.state = state
        self._streak = 0
        self._recent: deque[bool] = deque(maxlen=policy.window)
        self._successes = 0
        self._pause = _FIRST_PAUSE
        self._probe_at = 0.0

    def allows(self, now: float) -> Literal["all", "probe", "none"]:
        if self.state and self.state.holding and now >= self.state.opened_at + self._policy.max_hold:
            self.state = self.state.model_copy(update={"holding": False})
        if self.state is None or not self.state.holding:
            return "all"
        return "probe" if now >= self._probe_at else "none"

    def probed(self, now: float) -> None:
        self._pause = min(self._pause * 1.5, _LONGEST_PAUSE)
        self._probe_at = now + self._pause

    def record(self, error: AttemptError | None, *, first: bool, now: float) -> None:
        if self.state:
            self._successes = 0 if error else self._successes + 1
            if self._successes >= self.state.successes_needed:
                self.state = None
            elif error is None:
                self._probe_at = now
            return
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
