"""One trial: release the runs in as many waves as there are faults, hit each wave, repair, and gather evidence."""

import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from random import Random

from benchmarks.chaos import observations as evidence
from benchmarks.chaos.faults import ALL_FAULTS, FAULTS, schedule
from benchmarks.chaos.fleet import Fleet
from benchmarks.chaos.workload import AttemptLog, Load, plan_runs
from tests.support.cluster import Cluster

LEASE = "2s"


def run_trial(
    folder, *, seed, runs, faults, kinds=tuple(FAULTS), failover_timeout=30, env=None, store=None, broker=None
):
    """The evidence, and how many faults of each kind landed. It gives up after `patience` seconds without progress.

    `store` is a Replicated that has yet to be started, and `broker` a running RabbitMQ.
    """
    for name in ("mesh.yaml", "roles.py"):
        shutil.copy(Path(__file__).with_name(name), folder)
    random = Random(seed)
    jobs, names, diary = plan_runs(random, runs), schedule(random, faults, kinds), AttemptLog(folder)
    env = {"ROLEMESH_LEASE": LEASE, **({"ROLEMESH_BROKER_URL": broker.url} if broker else {}), **(env or {})}
    with Cluster(folder / "mesh.yaml", env=env, store=store) as cluster:
        fleet, load = Fleet(cluster, broker), Load(cluster.client, jobs, diary)
        fleet.wait(fleet.whole, 60)
        with ThreadPoolExecutor() as threads:
            loading = threads.submit(load.run)
            try:
                landed = _storm(fleet, load, diary, names, runs, random, failover_timeout)
                load.allowed = runs
                if "lose-writes" in landed:
                    load.repeat()
                _settle(fleet, runs, failover_timeout)
            finally:
                load.stop()
            loading.result()
        return _gather(fleet, jobs, load.acknowledged, diary, failover_timeout), landed


def _unfinished(cluster):
    return sum(count for status, count in cluster.client.status().runs.items() if not status.ended)


def _storm(fleet, load, diary, names, runs, random, failover_timeout):
    """A fault lands only just after a handler has started, and only while runs are unfinished."""
    landed, wave = Counter(), max(1, runs * 9 // 10 // len(names))

    def strike(fault, chance, since):
        return len(diary.read(since)) > chance.randrange(wave) and _unfinished(fleet.cluster) and fault(fleet, chance)

    for name in names:
        chance = Random(random.random())
        load.allowed += wave
        for _ in range(failover_timeout):
            if fleet.wait(partial(strike, ALL_FAULTS[name], chance, len(diary.read())), 1):
                landed[name] += 1
                break
            if _unfinished(fleet.cluster) < wave // 2:  # The wave has passed with no victim in reach.
                load.allowed += max(1, wave // 2)
        else:
            break
        fleet.wait(lambda: False, chance.uniform(0, fleet.lease / 2))
    return landed


def _settle(fleet, runs, failover_timeout):
    def ended():
        return sum(count for status, count in fleet.cluster.client.status().runs.items() if status.ended)

    while (before := ended()) < runs and fleet.wait(lambda: ended() > before, failover_timeout):
        pass


def _gather(fleet, jobs, acknowledged, diary, failover_timeout):
    cluster = fleet.cluster
    fleet.wait(fleet.whole, 60)
    fleet.wait(lambda: not evidence.leftover_keys(cluster), 0 if _unfinished(cluster) else failover_timeout)
    leftovers = evidence.leftover_keys(cluster)
    fleet.wait(lambda: cluster.redis.zcard(cluster.keys.workers) == 2 * len(cluster.mesh.roles), failover_timeout)
    fleet.stop(30)
    return evidence.Observations(
        jobs=jobs,
        runs={run_id: evidence.read_run(cluster.client, run_id) for run_id in acknowledged},
        histories=evidence.read_histories(cluster),
        diary=diary.read(),
        letters=[(letter.run_id, letter.step, letter.code) for letter in cluster.client.dead_letters()],
        leftovers=leftovers + evidence.leftover_workers(cluster) + evidence.leftover_processes(cluster),
        crashes=fleet.crashes,
    )
