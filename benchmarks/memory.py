"""Measures memory over many two-step runs with a 1 KB payload, under a short retention.

Growth is from the median of the second quarter of the runs to that of the last. The store holds as many runs as
end within one retention period, so its size varies with the speed, and it may grow more than a process. If no run
were deleted, it would grow by 130%.
"""

import asyncio
import os
import sys
from statistics import median

import psutil

from benchmarks.clusters import cluster_of
from benchmarks.report import conclude, options
from rolemesh import AsyncClient
from tests.support.processes import until

SAMPLES = 200
STORE = "store (used_memory)"
PROCESS_GROWTH = 0.05
STORE_GROWTH = 0.25
STEPS = {"a": {"role": "a"}, "b": {"role": "b", "input": "{{ steps.a.output }}"}}
MESH = {
    "roles": {name: {"handler": "handlers:echo", "concurrency": 500} for name in STEPS},
    "workflows": {"pair": {"steps": STEPS, "output": "{{ steps.b.output }}"}},
}


async def drive(cluster, pids, batch):
    """Return the MiB that each process uses after each batch of runs."""
    levels = {name: [] for name in (*pids, STORE)}
    async with AsyncClient(cluster.mesh.name, cluster.store.url) as client:
        for _ in range(SAMPLES):
            payloads = [os.urandom(500).hex() for _ in range(batch)]
            runs = await client.submit_many("pair", payloads)
            if await asyncio.gather(*(run.result(120) for run in runs)) != payloads:
                raise SystemExit("an output is wrong")
            for name, pid in pids.items():
                levels[name].append(psutil.Process(pid).memory_info().rss / 2**20)
            levels[STORE].append(cluster.redis.info("memory")["used_memory"] / 2**20)
    return levels


def main(runs, retention):
    batch = max(1, runs // SAMPLES)
    with cluster_of(MESH | {"retention": retention}) as cluster:
        started = cluster.up()
        pids = {"orchestrator": started["orchestrator"].pid, "client": os.getpid()}
        levels = asyncio.run(drive(cluster, pids | {f"worker {name}": started[name].pid for name in STEPS}, batch))
        until(lambda: not cluster.redis.exists(cluster.keys.runs))
        keys_left = cluster.redis.dbsize()
    quarter = SAMPLES // 4
    rows = []
    targets = {}
    for name, seen in levels.items():
        medians = [median(seen[at : at + quarter]) for at in range(0, SAMPLES, quarter)]
        growth = medians[3] / medians[1] - 1
        allowed = STORE_GROWTH if name == STORE else PROCESS_GROWTH
        rows.append((name, *(f"{level:.1f}" for level in (*medians, max(seen))), f"{growth:+.1%}"))
        targets[f"{name} grows by at most {allowed:.0%}"] = growth <= allowed
    return conclude(
        f"Resident MiB over {batch * SAMPLES:,} runs kept for {retention} s. Keys left once all expired: {keys_left}",
        [("Process", *(f"To {batch * quarter * part:,}" for part in (1, 2, 3, 4)), "Peak", "Growth"), *rows],
        targets,
    )


if __name__ == "__main__":
    sys.exit(main(**vars(options(__doc__, runs=(100_000, "runs in all"), retention=(5, "seconds that a run is kept")))))
