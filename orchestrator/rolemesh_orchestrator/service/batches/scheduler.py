"""The job scheduler shares the leader's loop fairly among runs.

Everything that the leader does to a run is a job: an inbox event, a timer or an offer. A job runs at once if its run is
loaded and has some of its time slice left. Otherwise the job waits in the run's queue, and the queues are served round
robin. A root run and its child runs share one slice and one queue, so their jobs keep their order.

The queues are not stored. A waiting job's event stays in the inbox, and its timer or ticket stays in the store.
"""

import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from math import inf

import structlog

from rolemesh_orchestrator.engine.execution import Execution
from rolemesh_orchestrator.service.batches.batch import Batch
from rolemesh_orchestrator.service.batches.engine_runner import EngineRunner
from rolemesh_orchestrator.service.batches.poison_jobs import LOAD, MAX_STRIKES, PoisonJobDetector
from rolemesh_orchestrator.service.batches.time_slice import TimeSlice
from rolemesh_orchestrator.service.runs.cache import RunCache
from rolemesh_protocol import ids
from rolemesh_protocol.bounds import MIB
from rolemesh_protocol.errors import Code
from rolemesh_protocol.messages.result import Failure

log = structlog.get_logger()

_LOOK_AHEAD = 200


@dataclass(slots=True)
class LeaderJob:
    """A job is one piece of the leader's work on a run."""

    kind: str
    name: str
    """Together with `kind`, the name identifies the job, and is the same under every leader."""
    runs: tuple[str, ...]
    """The runs that must be loaded first. The job belongs to the first of them."""
    do: Callable[[Batch], bool | None]
    """Does the work, and returns True if some is left for a later slice."""
    give_up: Callable[[Batch, Failure], None]
    """Is called instead of `do` to clean up, once the job has stopped too many leaders."""
    at: float | None = None
    """The run's timers that were due by this time fire before the job, however late both are handled."""
    cancels: bool = False


@dataclass(slots=True)
class _Queue:
    jobs: deque[LeaderJob] = field(default_factory=deque)
    cancellations: int = 0
    rests_until: float = 0


class JobScheduler:
    """The job scheduler runs each job within its run's time slice, and queues the jobs that have to wait."""

    def __init__(self, runs: RunCache, engine: EngineRunner, poison_jobs: PoisonJobDetector) -> None:
        self._runs = runs
        self._engine = engine
        self._poison_jobs = poison_jobs
        self._queues: defaultdict[str, _Queue] = defaultdict(_Queue)
        """The queue of each root run, in the order in which they are served."""
        self._slices: defaultdict[str, TimeSlice] = defaultdict(TimeSlice)

    def submit(self, job: LeaderJob, batch: Batch) -> bool:
        """Run the job or queue it. Return whether it was finished at once."""
        root = ids.root_of(job.runs[0])
        if root not in self._queues and not batch.is_full and self._work_on(job, batch, root):
            return True
        self._queues[root].jobs.append(job)
        self._queues[root].cancellations += job.cancels
        return False

    def run_now(self, job: LeaderJob, batch: Batch) -> None:
        """Finish the job whatever its slice, so that no job of another run overtakes it."""
        while not self._work_on(job, batch, ids.root_of(job.runs[0])):
            pass

    def run_queued(self, batch: Batch, seconds: float) -> None:
        """Give waiting runs their slices for about this long. At least one run is served."""
        ends_at = time.monotonic() + seconds
        for root, queue in list(self._queues.items()):
            if queue.rests_until > batch.now or (root in self._slices and self._slices[root].used_up):
                continue
            time_slice = self._slices[root]
            while queue.jobs and not time_slice.used_up:
                job = queue.jobs[0]
                if job.runs[0] not in self._runs:
                    self._runs.prefetch(later.runs[0] for later in islice(queue.jobs, _LOOK_AHEAD))
                time_slice.cancellation_waits = queue.cancellations > int(job.cancels)
                if self._work_on(job, batch, root):
                    queue.cancellations -= queue.jobs.popleft().cancels
            del self._queues[root]
            if queue.jobs or time_slice.used_up:
                self._queues[root] = queue  # The queue goes to the back.
            if batch.is_full or time.monotonic() >= ends_at:
                return

    def end_batch(self, batch: Batch, now: float) -> None:
        for root, queue in self._queues.items():
            if time_slice := self._slices.get(root):
                queue.rests_until = max(queue.rests_until, now + time_slice.rest) if time_slice.rest else 0
        self._slices.clear()
        self._poison_jobs.end_batch(batch.commit)

    def next_due(self) -> float:
        return min((queue.rests_until for queue in self._queues.values()), default=inf)

    def has_jobs_for(self, run_id: str) -> bool:
        queue = self._queues.get(ids.root_of(run_id))
        return bool(queue and queue.jobs)

    def _work_on(self, job: LeaderJob, batch: Batch, root: str) -> bool:
        """Do the job or its next part, and charge that to the slice. Return whether the job is finished."""
        time_slice = batch.slice = self._slices[root]
        finished = False
        for run_id in job.runs:
            if not self._runs.is_loaded(run_id):
                time_slice.start()
                self._load_part(run_id, batch, cancels=job.cancels)
                break
        else:
            finished = self._do(job, batch)
        if time_slice.stop(batch.count_new_bytes()):
            self._queues.setdefault(root, _Queue())  # The run's further jobs wait for its next slice.
        return finished

    def _load_part(self, run_id: str, batch: Batch, *, cancels: bool) -> None:
        name = f"{run_id} {self._runs.parts_loaded(run_id)}"
        strikes = self._poison_jobs.begin(LOAD, name)
        if strikes is not None and strikes >= MAX_STRIKES:  # The strikes stay, because the run may be needed again.
            self._runs.give_up_loading(run_id, batch.now, _poison_job_failure(run_id, LOAD), cancelled=cancels)
            return
        self._runs.load_part(run_id)
        if strikes is not None:
            self._poison_jobs.passed(LOAD, name)

    def _do(self, job: LeaderJob, batch: Batch) -> bool:
        strikes = self._poison_jobs.begin(job.kind, job.name)
        batch.slice.start()
        if strikes is not None and strikes >= MAX_STRIKES:
            self._give_up(job, batch, strikes)
            finished = True
        else:
            finished = self._fire_earlier_timers(job, batch) and not job.do(batch)
        if strikes is not None:
            self._poison_jobs.passed(job.kind, job.name, wrote_much=batch.commit.size - batch.counted_bytes > MIB)
        return finished

    def _fire_earlier_timers(self, job: LeaderJob, batch: Batch) -> bool:
        """Fire the timers that must come before the job, and return whether all of them have fired."""
        if job.at is None:
            return True
        execution = self._runs.get(job.runs[0], batch.now)
        if execution is None or not execution.has_due_timer(job.at):
            return True
        self._engine.apply(batch, job.runs[0], partial(Execution.advance, until=job.at))
        return not execution.has_due_timer(job.at)

    def _give_up(self, job: LeaderJob, batch: Batch, strikes: int) -> None:
        run_id = job.runs[0]
        error = _poison_job_failure(run_id, job.kind)

        def fail(execution: Execution) -> None:
            if not execution.run.head.status.ended:
                execution.abandon(error, cancelled=job.cancels)

        if strikes >= 2 * MAX_STRIKES:  # Failing the run has stopped leaders too, so its nodes are left unread.
            self._runs.give_up_loading(run_id, batch.now, error, cancelled=job.cancels)
        self._engine.apply(batch, run_id, fail)
        job.give_up(batch, error)


def _poison_job_failure(run_id: str, kind: str) -> Failure:
    log.error("giving up on a run that stops orchestrators", run_id=run_id, job=kind)
    message = (
        f"at least {MAX_STRIKES} orchestrators in a row failed to get past the same {kind} of this run, so it was "
        "stopped to let other runs go on. Look at their logs, and at the memory limits of the orchestrator and Redis"
    )
    return Failure(code=Code.INTERNAL_ERROR, message=message)
