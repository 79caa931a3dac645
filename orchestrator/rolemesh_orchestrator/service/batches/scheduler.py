"""Share the leader's loop fairly among runs.

All that the leader does to a run is a job: an event, a timer, an offer. A job is done at once if its run is in memory
and has some of its time slice left. Otherwise it waits in the run's queue, and the queues take turns. A submitted run
and its child runs share one slice and one queue, so their jobs keep their order.

The queues are not stored. A waiting job's event stays in the inbox, and its timer or ticket stays in the store.
"""

import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

import structlog

from rolemesh_orchestrator.engine.execution import Execution
from rolemesh_orchestrator.service.batches.batch import Batch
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
    kind: str
    name: str
    """With `kind`, the same for this job under every leader."""
    runs: tuple[str, ...]
    """The runs that it needs in memory. It belongs to the first."""
    do: Callable[[Batch], bool | None]
    """Returns True if it has more to do in a later slice."""
    give_up: Callable[[Batch, Failure], None] | None = None
    """Tidies up instead of `do`, when the job has stopped too many leaders."""
    at: float | None = None
    """The run's timers that were due by then fire first, however late both are handled."""
    cancels: bool = False


@dataclass(slots=True)
class _Queue:
    jobs: deque[LeaderJob] = field(default_factory=deque)
    cancellations: int = 0
    rests_until: float = 0


class JobScheduler:
    def __init__(self, memory: RunCache, strikes: PoisonJobDetector) -> None:
        self._memory = memory
        self._strikes = strikes
        self._queues: dict[str, _Queue] = {}
        """By submitted run, in the order of their turns."""
        self._slices: defaultdict[str, TimeSlice] = defaultdict(TimeSlice)

    def submit(self, job: LeaderJob, batch: Batch) -> bool:
        """Returns whether the job was done at once."""
        root = ids.root_of(job.runs[0])
        if root not in self._queues and not batch.is_full and self._work_on(job, batch, root):
            return True
        queue = self._queue(root)
        queue.jobs.append(job)
        queue.cancellations += job.cancels
        return False

    def do_now(self, job: LeaderJob, batch: Batch) -> None:
        """For a job that no job of another run may overtake."""
        while not self._work_on(job, batch, ids.root_of(job.runs[0])):
            pass

    def take_turns(self, batch: Batch, seconds: float) -> None:
        """Give waiting runs their slices for about this long. At least one gets its turn."""
        ends_at = time.monotonic() + seconds
        for root, queue in list(self._queues.items()):
            if queue.rests_until > batch.now or (root in self._slices and self._slices[root].used_up):
                continue
            own = self._slices[root]
            while queue.jobs and not own.used_up:
                job = queue.jobs[0]
                if job.runs[0] not in self._memory:
                    self._memory.prefetch(later.runs[0] for later in islice(queue.jobs, _LOOK_AHEAD))
                own.starts_nothing = queue.cancellations > job.cancels
                if self._work_on(job, batch, root):
                    queue.cancellations -= queue.jobs.popleft().cancels
            del self._queues[root]
            if queue.jobs or own.used_up:
                self._queues[root] = queue
            if batch.is_full or time.monotonic() >= ends_at:
                return

    def end_batch(self, batch: Batch, now: float) -> None:
        for root, queue in self._queues.items():
            if own := self._slices.get(root):
                queue.rests_until = max(queue.rests_until, now + own.rest) if own.rest else 0
        self._slices.clear()
        self._strikes.end_batch(batch.commit)

    def next_due(self) -> float:
        return min((queue.rests_until for queue in self._queues.values()), default=float("inf"))

    def has_jobs_for(self, run_id: str) -> bool:
        queue = self._queues.get(ids.root_of(run_id))
        return bool(queue and queue.jobs)

    def _queue(self, root: str) -> _Queue:
        return self._queues.get(root) or self._queues.setdefault(root, _Queue())

    def _work_on(self, job: LeaderJob, batch: Batch, root: str) -> bool:
        """Do the job or its next part, and charge that to the slice. Returns whether the job is finished."""
        own = batch.slice = self._slices[root]
        memory, finished = self._memory, False
        for run_id in job.runs:
            if not memory.is_loaded(run_id):
                own.start()
                self._load_part(run_id, batch, cancels=job.cancels)
                break
        else:
            strikes = self._strikes.begin(job.kind, job.name) if self._strikes.is_noting else None
            own.start()
            if strikes is None:
                finished = self._fire_timers(job, batch) and not job.do(batch)
            else:
                finished = self._do_noted(job, batch, strikes)
        if own.stop(batch.count_new_bytes()):
            self._queue(root)
        return finished

    def _load_part(self, run_id: str, batch: Batch, *, cancels: bool) -> None:
        name = f"{run_id} {self._memory.parts_loaded(run_id)}"
        strikes = self._strikes.begin(LOAD, name)
        if strikes is not None and strikes >= MAX_STRIKES:  # The strikes stay, as the run may be needed again.
            self._memory.give_up_loading(run_id, batch.now, _stopped_leaders(run_id, LOAD), cancelled=cancels)
            return
        self._memory.load_part(run_id)
        if strikes is not None:
            self._strikes.passed(LOAD, name)

    def _do_noted(self, job: LeaderJob, batch: Batch, strikes: int) -> bool:
        if strikes >= MAX_STRIKES:
            self._give_up(job, batch, strikes)
            finished = True
        else:
            finished = self._fire_timers(job, batch) and not job.do(batch)
        large = batch.commit.size - batch.counted_bytes > MIB
        self._strikes.passed(job.kind, job.name, wrote_much=large)
        return finished

    def _fire_timers(self, job: LeaderJob, batch: Batch) -> bool:
        """Returns whether none is left that must come before the job."""
        run_id, until = job.runs[0], job.at
        execution = None if until is None else self._memory.get(run_id, batch.now)
        if until is None or execution is None or not execution.has_due_timer(until):
            return True
        batch.act(run_id, partial(Execution.advance, until=until))
        return not execution.has_due_timer(until)

    def _give_up(self, job: LeaderJob, batch: Batch, strikes: int) -> None:
        run_id = job.runs[0]
        error = _stopped_leaders(run_id, job.kind)

        def fail(execution: Execution) -> None:
            if not execution.run.head.status.ended:
                execution.abandon(error, cancelled=job.cancels)

        if strikes >= 2 * MAX_STRIKES:  # Failing the run has stopped leaders too, so its nodes are left unread.
            self._memory.give_up_loading(run_id, batch.now, error, cancelled=job.cancels)
        batch.act(run_id, fail)
        if job.give_up:
            job.give_up(batch, error)


def _stopped_leaders(run_id: str, kind: str) -> Failure:
    log.error("giving up on a run that stops orchestrators", run_id=run_id, job=kind)
    message = (
        f"at least {MAX_STRIKES} orchestrators in a row failed to get past the same {kind} of this run, so it was "
        "stopped to let other runs go on. Look at their logs, and at the memory limits of the orchestrator and Redis"
    )
    return Failure(code=Code.INTERNAL_ERROR, message=message)
