"""Measures how many tasks of a deep backlog start ahead of a new run of high priority."""

import random
import time
from statistics import median

from benchmarks.clusters import MeteredCluster, cluster_of, single_step
from benchmarks.report import spread
from benchmarks.speed.section import Section, Target

SLOTS = 4
SHORTEST = 0.2
LONGEST = 0.6


def overtakers(starts, submitted, began):
    return sum(submitted < start < began for start in starts)


def _urgent(cluster, attempt_log):
    """The tasks that started while an urgent run waited, and the seconds that it waited."""
    run = cluster.client.submit("queue_up", {"attempt_log": str(attempt_log), "seconds": 0}, priority=9)
    submitted = time.time()
    began = run.result(600)
    return overtakers(map(float, attempt_log.read_text().split()), submitted, began), max(0, began - submitted)


def priority(effort):
    queued = effort.size(50_000)
    rng = random.Random(0)
    with cluster_of(single_step("queue_up", concurrency=SLOTS), MeteredCluster) as cluster:
        cluster.up()
        attempt_log = cluster.folder / "attempt_log"
        jobs = [{"attempt_log": str(attempt_log), "seconds": rng.uniform(SHORTEST, LONGEST)} for _ in range(queued)]
        cluster.client.submit_many("queue_up", jobs)
        at_once = _urgent(cluster, attempt_log)
        settled = []
        for _ in range(3 * effort.rounds):
            time.sleep(rng.uniform(SHORTEST, LONGEST))
            settled.append(_urgent(cluster, attempt_log))
        left = queued - (len(attempt_log.read_text().split()) - 1 - len(settled))
    if left <= 0:
        raise SystemExit("the backlog ran out before the last urgent run. Use a larger --scale")
    ahead, waits = zip(*settled, strict=True)
    rows = [
        ("Submitted", "Tasks that start before it", "Seconds until it starts"),
        (f"Once the backlog is queued, {len(settled)} times", spread(ahead), spread(waits, 2)),
        ("Straight after the backlog, once", at_once[0], f"{at_once[1]:.2f}"),
    ]
    return Section(
        "Priority",
        f"A run of priority 9 behind {queued:,} runs of one task, which take {SHORTEST} to {LONGEST} s each on a "
        f"worker with {SLOTS} slots. Tasks are counted from when its submission returns. Straight after the "
        "backlog, the orchestrator is still taking that up.",
        [rows],
        [Target("Queued tasks that start before it", median(ahead), 0, "{:g}")],
    )
