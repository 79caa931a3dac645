"""Measures the seconds until work resumes after kill -9, with default settings.

A worker: until its task starts again on the role's other worker.
The leader: until a run submitted just after its death has succeeded under the standby.
With --long: one task that blocks for ten minutes, with an idle worker beside it, must start once.
"""

import sys
import time

from benchmarks.clusters import cluster_of, single_step
from benchmarks.report import conclude, options, spread
from tests.support.processes import until

TARGET_SECONDS = 15


def starts(attempt_log):
    """The time and process id of each attempt."""
    lines = attempt_log.read_text().split("\n")[:-1] if attempt_log.exists() else []
    return [(float(at), int(pid)) for at, pid in map(str.split, lines)]


def lose_worker(cluster, attempt_log):
    cluster.worker("sleep")
    run = cluster.client.submit("sleep", {"attempt_log": str(attempt_log), "seconds": 1})
    ((_, pid),) = until(lambda: starts(attempt_log))
    died = time.time()
    next(process for process in cluster.processes if process.pid == pid).kill()
    run.result(60)
    return starts(attempt_log)[1][0] - died


def lose_leader(cluster, attempt_log):
    cluster.orchestrator()
    (leader,) = [process for process in cluster.processes if process.status is None and process.events("leading")]
    died = time.time()
    leader.kill()
    cluster.client.submit("sleep", {"attempt_log": str(attempt_log), "seconds": 0}).result(60)
    return time.time() - died


def deaths(rounds):
    faults = {"a worker": lose_worker, "the leader": lose_leader}
    seconds = {name: [] for name in faults}
    with cluster_of(single_step("sleep")) as cluster:
        cluster.up()
        for number in range(rounds):
            for name, fault in faults.items():
                seconds[name].append(fault(cluster, cluster.folder / f"{fault.__name__}-{number}"))
    return conclude(
        f"Recovery with default settings, {rounds} rounds",
        [("kill -9 of", "Seconds until work resumes"), *((name, spread(seen, 1)) for name, seen in seconds.items())],
        {f"within {TARGET_SECONDS} s of losing {name}": max(seen) <= TARGET_SECONDS for name, seen in seconds.items()},
    )


def long_task(seconds):
    with cluster_of(single_step("sleep", timeout=seconds + 60)) as cluster:
        cluster.up()
        cluster.worker("sleep")
        attempt_log = cluster.folder / "attempt_log"
        run = cluster.client.submit("sleep", {"attempt_log": str(attempt_log), "seconds": seconds}).wait(seconds + 120)
        count = len(starts(attempt_log))
    return conclude(
        "One long task and two workers, with default settings but for the role's timeout",
        [("Seconds", "Starts", "Run"), (seconds, count, run.status)],
        {"it runs once, and succeeds": count == 1 and run.output == seconds},
    )


if __name__ == "__main__":
    args = options(
        __doc__,
        rounds=(3, "deaths of each kind"),
        long=(False, "run the long task instead"),
        seconds=(600, "the length of the long task"),
    )
    sys.exit(long_task(args.seconds) if args.long else deaths(args.rounds))
