"""This module keeps waiting handlers warm, so that they go on from where they are instead of being replayed.

A warm handler's offer has been answered, so it holds no slot and no lease. It goes on only under a new offer that names
it, and that the worker has claimed like any other. In every other case it is evicted: it is cancelled, and its task
is replayed from the journal. Only the handlers' loop uses this module.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

from rolemesh_agents.roles import outcome
from rolemesh_agents.roles.outcome import Outcome
from rolemesh_agents.roles.waiting import WaitingHandler
from rolemesh_agents.worker.attempt import ClaimedAttempt
from rolemesh_broker.store.worker.attempts import RedisAttemptStore
from rolemesh_protocol import ids
from rolemesh_protocol.bounds import MAX_WARM_BYTES, MAX_WARM_HANDLERS
from rolemesh_protocol.messages.waits import Settlement, Suspension, WarmHandler

_CLEANUP_SECONDS = 1
"""How long a replay, or the worker's exit, waits for an evicted handler's `finally` blocks."""


@dataclass(slots=True, eq=False)
class HandlerRun:
    """This is one call of a handler's function. It lasts for several offers if the handler is kept warm."""

    attempt: ClaimedAttempt
    """The latest offer's attempt."""
    store: RedisAttemptStore
    task: asyncio.Task[None]
    answered: bool = False


@dataclass(frozen=True, slots=True)
class _Kept:
    number: int
    run: HandlerRun
    handler: WaitingHandler
    waits: list[int]
    expiry: asyncio.TimerHandle

    def is_continued_by(self, attempt: ClaimedAttempt, channel: str) -> bool:
        was, request = self.run.attempt, attempt.request
        named = request.warm is not None and (request.warm.channel, request.warm.number) == (channel, self.number)
        same_deadline_and_budgets = (request.deadline, request.budgets) == (was.request.deadline, was.request.budgets)
        return named and same_deadline_and_budgets and attempt.worker == was.worker


class WarmHandlers:
    """These are a worker's warm handlers, by task and oldest first. `answer` answers an attempt's offer."""

    def __init__(self, seconds: float, concurrency: int, answer: Callable[[ClaimedAttempt, Outcome], None]) -> None:
        self.channel = ids.new_id()
        self._seconds = seconds
        self._concurrency = concurrency
        self._answer = answer
        self._kept: dict[str, _Kept] = {}
        self._numbers = count(1)
        self._evicted: dict[asyncio.Task[None], str] = {}
        """The handlers that have been cancelled and have not ended yet, with their tasks' ids."""
        self._memory_limit: int | None = None

    def keep(self, run: HandlerRun, handler: WaitingHandler, suspension: Suspension) -> bool:
        attempt, expires = run.attempt, time.time() + self._seconds
        only_long_sleeps = all(wait.sleep and wait.sleep.until > expires for wait in suspension.waits)
        sleeps_on = only_long_sleeps and suspension.seconds is None
        # Text that was streamed belongs to this offer, so the next one has to stream it again.
        if not self._seconds or sleeps_on or attempt.ctx.cancelled or handler.streams.in_use:
            return False
        task_id, number = attempt.request.task_id, next(self._numbers)
        self.evict(task_id)
        self._make_room()
        expiry = handler.tracker.loop.call_later(self._seconds, self.evict, task_id)
        self._kept[task_id] = _Kept(number, run, handler, [wait.key for wait in suspension.waits], expiry)
        handler.tracker.hold(on_wake=partial(self.evict, task_id))
        warm = WarmHandler(channel=self.channel, number=number, seconds=self._seconds)
        ended = outcome.suspended(suspension.model_copy(update={"warm": warm}))
        measurements, handler.tracker.measurements = handler.tracker.measurements, []
        journal = run.store.write_words(handler.journal.take_unsaved())
        run.answered = True
        attempt.task = None
        self._answer(attempt, replace(ended, measurements=measurements, journal=journal))
        return True

    def _make_room(self) -> None:
        """As many handlers as may run can always stay. More stay only while the process has not grown by much."""
        if len(self._kept) < min(self._concurrency, MAX_WARM_HANDLERS):
            return
        import psutil

        resident = psutil.Process().memory_info().rss
        self._memory_limit = self._memory_limit or resident + MAX_WARM_BYTES
        most = MAX_WARM_HANDLERS if resident < self._memory_limit else min(self._concurrency, MAX_WARM_HANDLERS)
        while len(self._kept) >= most:
            self.evict(next(iter(self._kept)))

    async def resume(self, attempt: ClaimedAttempt) -> bool:
        """Let the task's warm handler go on under this attempt's offer. False means that the task has to be run."""
        request = attempt.request
        kept = self._kept.get(request.task_id)
        if kept and kept.is_continued_by(attempt, self.channel):
            if request.settlements is None:
                settlements = await kept.run.store.settlements(kept.waits)
            else:
                settlements = {int(key): Settlement.model_validate(each) for key, each in request.settlements.items()}
            if self._kept.get(request.task_id) is kept and self._resume(kept, attempt, settlements):
                return True
        self.evict(request.task_id)
        if ending := [task for task, task_id in self._evicted.items() if task_id == request.task_id]:
            await asyncio.wait(ending, timeout=_CLEANUP_SECONDS)
        return False

    def _resume(self, kept: _Kept, attempt: ClaimedAttempt, settlements: dict[int, Settlement]) -> bool:
        run, handler = kept.run, kept.handler
        attempt.ctx = run.attempt.ctx
        if attempt.interrupted:  # The worker's thread may have told the other `ctx`.
            attempt.ctx.cancelled = True
            return False
        del self._kept[attempt.request.task_id]
        kept.expiry.cancel()
        run.attempt = attempt
        run.answered = False
        attempt.task = run.task
        attempt.begun_at = time.monotonic()
        run.store.offer = handler.streams.offer = attempt.request.msg_id
        handler.journal.resume(settlements)
        handler.tracker.resume()
        return True

    def evict(self, task_id: str) -> None:
        if kept := self._kept.pop(task_id, None):
            kept.expiry.cancel()
            self._evicted[kept.run.task] = task_id
            kept.run.task.add_done_callback(self._evicted.pop)
            kept.handler.tracker.evict()

    def drain(self) -> None:
        """Evict every handler, and keep no more."""
        self._seconds = 0
        for task_id in list(self._kept):
            self.evict(task_id)

    async def close(self) -> None:
        self.drain()
        if self._evicted:
            await asyncio.wait(list(self._evicted), timeout=_CLEANUP_SECONDS)
