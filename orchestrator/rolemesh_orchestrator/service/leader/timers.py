"""The timer poller finds the runs whose stored timers are due. A timer also continues work that a run has paused."""

import time
from dataclasses import dataclass
from functools import partial

from rolemesh_broker.store.leader.store import LeaderStore
from rolemesh_orchestrator.engine.execution import Execution
from rolemesh_orchestrator.service.batches.batch import Batch
from rolemesh_orchestrator.service.batches.engine_runner import EngineRunner
from rolemesh_orchestrator.service.batches.scheduler import JobScheduler, LeaderJob
from rolemesh_orchestrator.service.inbox.buffer import InboxBuffer
from rolemesh_orchestrator.service.runs.cache import RunCache
from rolemesh_protocol.messages.result import Failure

_TIMERS_IN_A_BATCH = 500
_POSTPONE_SECONDS = 5.0
"""A stored timer whose job has to wait is postponed by this much, so that the next poll finds the timers behind it."""


@dataclass(frozen=True)
class TimerPoller:
    """The timer poller schedules a job for each run whose timer is due."""

    store: LeaderStore
    buffer: InboxBuffer
    runs: RunCache
    engine: EngineRunner
    scheduler: JobScheduler

    def fire_due(self, batch: Batch, seconds: float) -> None:
        """Fire the timers that were due before the oldest unhandled event, which may be a reply that came in time."""
        until = min(batch.now, self.buffer.oldest_main_event_at())
        if self.store.next_timer is None or self.store.next_timer > until:
            return
        self.store.wait_for_commit()
        until = min(until, self.buffer.inbox.first_unread())
        due = self.store.due_timers(until, _TIMERS_IN_A_BATCH)
        ends_at = time.monotonic() + seconds
        for index, run_id in enumerate(due):
            if run_id not in self.runs and not self.scheduler.has_jobs_for(run_id):
                self.runs.prefetch(due[index:])
            proceed = partial(self._proceed, run_id)
            job = LeaderJob("timer or paused step", run_id, (run_id,), proceed, partial(_drop_timer, run_id), until)
            if not self.scheduler.submit(job, batch):
                batch.commit.set_timer(run_id, batch.now + _POSTPONE_SECONDS)
            if batch.is_full or time.monotonic() > ends_at:
                break

    def _proceed(self, run_id: str, batch: Batch) -> None:
        """Continue the run's paused work. The scheduler has already fired its due timers, as it does before any job."""
        if self.engine.apply(batch, run_id, Execution.proceed):
            self.runs.timer_fired(run_id)
        else:
            batch.commit.set_timer(run_id, None)


def _drop_timer(run_id: str, batch: Batch, error: Failure) -> None:
    batch.commit.set_timer(run_id, None)
